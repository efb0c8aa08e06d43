"""Decides where each stack that a loop gives is written: over which old one, or in which memory."""

import collections
import dataclasses
from collections.abc import Iterator, Mapping

import jax
import jax.numpy as jnp

from jax_offload._core.compat import HOST
from jax_offload._graph.dataflow import Value, downstream
from jax_offload._memory.placement import TINY
from jax_offload._schedule.demand import Body, Demand, Slice
from jax_offload._schedule.leaves import LeafOperation
from jax_offload._schedule.plan import Loop, earlier
from jax_offload._schedule.stacks import stacked


@dataclasses.dataclass
class Homes:
    old: dict[Value, Value]  # the stack that a new one overwrites
    tags: dict[Value, str]  # of those that get room of their own in host memory

    @classmethod
    def of(cls, demand: Demand, replaced: Mapping[Value, Value]) -> "Homes":
        """`replaced` has the arguments that results must overwrite, whatever they come from."""
        homes, plan = cls({}, {}), demand.plan
        on_host = set(plan.on_host)
        for loop in sorted(demand.bodies, key=lambda loop: len(earlier([loop]))):
            body = demand.bodies[loop]
            given = {x: replaced[x] for x in body.results if _is_free(demand, x, replaced.get(x))}
            body.unread = [
                old for x, old in given.items() if (old, plan.layered[x].axis) not in body.read
            ]
            taken = {*homes.old.values(), *replaced.values()}
            pairs = [
                (new, old)
                for new, old in _candidates(demand, loop)
                if new not in given and old not in taken
                # A momentum that is on the device would follow its gradient to the host.
                if not (new in plan.results and root_of(old, homes.old) in homes.tags)
            ]
            homes.old |= given
            homes.old |= matched(pairs, plan.results)
            on_host.update(x for x in body.results if homes.old.get(x) in on_host)
            homes._follow_jit(demand, body.results.keys() - on_host - given.keys())
            for value in (x for x in body.results if x not in homes.old):
                if value in plan.stacks.activations or _is_offloaded_by_the_model(loop, value):
                    homes.tags |= {value: "activations"} if can_park(value) else {}
                elif value in plan.layered and (
                    value.aval.memory_space == HOST or _is_for_host_weights(demand, value, on_host)
                ):
                    homes.tags[value] = "gradients"
        return homes

    def _follow_jit(self, demand: Demand, on_device: set[Value]) -> None:
        """jit gives each result the first donated argument of its type, whatever it comes from."""
        plan, alike = demand.plan, collections.defaultdict(list)
        for value in dict.fromkeys(plan.flow.results):
            old = self.old.get(value)
            if (
                value in on_device
                and old
                and old.argument is not None
                and old.aval.memory_space != HOST
            ):
                alike[old.aval, plan.layered[value].axis].append(value)
        for values in alike.values():
            olds = sorted((self.old[x] for x in values), key=lambda x: x.argument or 0)
            self.old.update(zip(values, olds, strict=True))


def root_of(value: Value, olds: Mapping[Value, Value]) -> Value:
    while value in olds:
        value = olds[value]
    return value


def _is_free(demand: Demand, new: Value, old: Value | None) -> bool:
    """An update of a whole leaf may write over its gradient, which XLA would then copy."""
    if old is None or new not in demand.plan.layered:
        return False
    return old in demand.plan.on_host or any(x.is_sliced for x in demand.uses.get(old, ()))


def matched(pairs: list[tuple[Value, Value]], results: set[Value]) -> dict[Value, Value]:
    """The first pairs win, but a result gives way to one that has no other old stack."""
    olds, owners = collections.defaultdict[Value, list[Value]](list), dict[Value, Value]()
    placed = set[Value]()
    for new, old in pairs:
        olds[new].append(old)
        if old not in owners and new not in placed:
            owners[old] = new
            placed.add(new)

    def finds_one(new: Value, tried: set[Value]) -> bool:
        for old in olds[new]:
            if old not in tried:
                tried.add(old)
                if old not in owners or (owners[old] in results and finds_one(owners[old], tried)):
                    owners[old] = new
                    return True
        return False

    for new in [x for x in olds if x in results and x not in placed]:
        finds_one(new, set())
    return {new: old for old, new in owners.items()}


def _candidates(demand: Demand, loop: Loop) -> list[tuple[Value, Value]]:
    """The `forerunners` that may be overwritten.

    XLA copies host weights that are returned too, and so the new ones stay on the host.
    """
    plan, ended = demand.plan, earlier([loop])
    return [
        (new, old)
        for new, old in forerunners(demand, loop)
        if (old not in plan.results or old in plan.on_host)
        and old not in plan.flow.closed_over
        and (old.source is None or old not in plan.stacks.weights)
        and (new in plan.results or all(use.unit in ended for use in demand.uses[old]))
    ]


def forerunners(demand: Demand, loop: Loop) -> list[tuple[Value, Value]]:
    """Each new stack with each old one of its type from which it comes, the nearest first.

    The old one is read along the very axis by which the new one is written.
    """
    plan, body, found = demand.plan, demand.bodies[loop], []
    for new in (x for x in body.results if x in plan.layered):
        axis = plan.layered[new].axis
        for distance, (old, k) in _ancestors(body, (new, axis)):
            if k == axis and is_alike(old, new):
                found.append(((distance, new.source.position if new.source else 0), new, old))
    return [(new, old) for _, new, old in sorted(found, key=lambda x: x[0])]


def is_alike(a: Value, b: Value) -> bool:
    """Whether they have one type, in whichever memory they are."""
    types = [
        (x.shape, x.dtype, x.sharding.spec, x.manual_axis_type)
        for x in (a.aval, b.aval)
        if isinstance(x, jax.core.ShapedArray)
    ]
    return len(types) == 2 and types[0] == types[1]


def _ancestors(body: Body, item: Slice) -> Iterator[tuple[int, Slice]]:
    """The slices that the loop reads for this one."""
    pending, seen = [(0, item)], {item}
    for distance, item in pending:
        if item in body.read:
            yield distance, item
        operands = body.operands(item)
        if operands and (node := body.computed[item][0]).operation.has_state:
            k = node.operation.replaced[node.outputs.index(item[0])]
            operands = [] if k is None else [(node.inputs[k], item[1])]
        pending += [(distance + 1, x) for x in operands if x not in seen]
        seen.update(operands)


def _is_offloaded_by_the_model(loop: Loop, value: Value) -> bool:
    """As by a policy of jax.checkpoint."""
    return bool(loop.scan and value in stacked(loop.scan) and value.aval.memory_space == HOST)


def can_copy(value: Value) -> bool:
    """Whether our copies take its type."""
    if not isinstance(value.aval, jax.core.ShapedArray):
        return False
    dtype = value.aval.dtype
    is_special = jnp.issubdtype(dtype, jax.dtypes.extended) or dtype == jax.dtypes.float0
    return not is_special and jax.dtypes.itemsize_bits(dtype) >= 8


def can_park(stack: Value) -> bool:
    """XLA's own copies fail on a stack of one layer."""
    layers, least = (
        stack.aval.shape[0],
        1 if jnp.issubdtype(stack.aval.dtype, jnp.inexact) else TINY,
    )
    return can_copy(stack) and layers > 1 and stack.aval.size > least * layers


def _is_for_host_weights(demand: Demand, value: Value, on_host: set[Value]) -> bool:
    """Whether it is their gradient, and all that use it can take it from host memory."""
    plan = demand.plan
    if value in plan.results or not plan.layered[value].is_large:
        return False
    for unit, is_sliced in demand.uses[value]:
        if not (
            is_sliced or (not isinstance(unit, Loop) and isinstance(unit.operation, LeafOperation))
        ):
            return False
    following = downstream(
        [value],
        lambda node: all(x in plan.layered and plan.layered[x].is_large for x in node.outputs),
    )
    met = (x for y in following for node in y.users for x in node.inputs)
    return any(x in on_host and jnp.issubdtype(x.aval.dtype, jnp.inexact) for x in met)

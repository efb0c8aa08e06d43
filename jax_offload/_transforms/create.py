"""Runs a model's `init` one leaf at a time, and puts each leaf where it will live."""

import collections
import dataclasses
from collections.abc import Callable, Hashable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import jax
import numpy as np
from jax.extend.core import jaxpr_as_fun
from jax.sharding import Sharding

from jax_offload._core import trees
from jax_offload._core.compat import DEVICE, plain_sharding
from jax_offload._core.jaxprs import open_consts
from jax_offload._core.program_cache import structural_key
from jax_offload._core.sharding import addressable_bytes
from jax_offload._core.types import Arrays, Leaf, PyTree
from jax_offload._graph.axis_rules import part_of
from jax_offload._graph.dataflow import (
    Dataflow,
    Environment,
    Node,
    Value,
    downstream,
    is_zero,
    slicing_of,
    upstream,
)
from jax_offload._memory import capacity, pinned, placement
from jax_offload._memory.placement import TINY
from jax_offload._memory.to_host import read_by_layer
from jax_offload._state.allocate import slots_p
from jax_offload._transforms.arguments import trace

_SMALL = 16 * TINY  # elements
_KEY_MAKERS = ("random_seed", "random_split", "random_fold_in")


def create(
    init: Callable[..., PyTree], args: Sequence[PyTree], shapes: Sequence[PyTree], device_bytes: int
) -> PyTree:
    traced = trace(init, args, [f"args[{k}]" for k in range(len(args))])
    flow = Dataflow(traced.jaxpr, inline=True)
    made = traced.results([jax.ShapeDtypeStruct(x.aval.shape, x.aval.dtype) for x in flow.results])
    places = [plain_sharding(x.sharding) for x in _targets(made, shapes)]
    pairs = list(zip(flow.results, places, strict=True))
    if pins := [(x.aval, place) for x, place in pairs if place.memory_kind == "pinned_host"]:
        pinned.await_frees()
        needed = sum(addressable_bytes(x.shape, x.dtype, place) for x, place in pins)
        capacity.require_room_for_weights(needed, places)
    pieces, room = _Pieces(flow, traced.arguments), device_bytes // 4
    leaves: dict[int, Any] = {}
    waiting = collections.deque[tuple[Future[jax.Array], int]]()
    # Those for the host come first, and are gone before any is made that stays on the device. That
    # would lie above their gap, and split the room that the step's temporaries need in one piece.
    with ThreadPoolExecutor(pinned.THREADS) as pool:
        for k in sorted(range(len(pairs)), key=lambda k: places[k].memory_kind != "pinned_host"):
            value, place = pairs[k]
            shape, dtype, nbytes = (
                value.aval.shape,
                value.aval.dtype,
                value.nbytes // place.num_devices,
            )
            stays = place.memory_kind != "pinned_host"
            while waiting and (stays or sum(size for _, size in waiting) + nbytes > room):
                waiting.popleft()[0].result()
            if _is_new_state(value):
                leaves[k] = pool.submit(pinned.zeros, shape, dtype, place, True)
            elif stays:
                leaves[k] = pieces.whole(value, place)
            elif nbytes > room and (stack := pieces.by_layer(value)):
                leaves[k] = read_by_layer("A result of init", stack, place, dtype)
            else:
                array = [pieces.whole(value, place.with_memory_kind("device"))]
                leaves[k] = pool.submit(_pin_and_free, array, place)
                waiting.append((leaves[k], nbytes))
    done = (leaves[k] for k in range(len(pairs)))
    return traced.results([x.result() if isinstance(x, Future) else x for x in done])


def _pin_and_free(held: Arrays, place: Sharding) -> jax.Array:
    array = held.pop()
    return pinned.place(array, place, array.dtype, tag="weights")


def _targets(made: PyTree, shapes: Sequence[PyTree]) -> list[jax.ShapeDtypeStruct]:
    """For each array that `init` gives, its place among the step's arguments."""

    def arrays(tree: PyTree) -> list[Leaf]:
        return [x for x in jax.tree.leaves(tree) if isinstance(x, jax.ShapeDtypeStruct)]

    def types(tree: PyTree) -> list[tuple[tuple[int, ...], np.dtype]]:
        return [(x.shape, x.dtype) for x in arrays(tree)]

    several = [shapes[: len(made)]] if isinstance(made, tuple | list) else []
    for target in (*several, *shapes[:1]):
        if types(target) == types(made):
            return arrays(target)
    paths, wanted = trees.named_leaves("result", made)[0], types([*several, shapes[:1]][0])
    pairs = zip(paths, types(made), wanted, strict=False)
    cause = next(
        (
            f"its {path} is {x[1]}{list(x[0])} where the step takes {y[1]}{list(y[0])}"
            for path, x, y in pairs
            if x != y
        ),
        f"it gives {len(types(made))} arrays where the step takes {len(wanted)}",
    )
    raise ValueError(
        f"init must give the step's first argument, or a tuple of its first few, but {cause}."
    )


def _is_new_state(value: Value) -> bool:
    while (node := value.source) and node.name in ("device_put", "sharding_constraint", "reshard"):
        value = node.inputs[node.outputs.index(value)]
    is_slot = node is not None and node.eqn.primitive is slots_p
    return is_slot or (
        is_zero(value) and value.aval.size > _SMALL and pinned.can_pin(value.aval.dtype)
    )


class _Pieces:
    """Small values, such as keys, are computed once. Like leaves then share a compiled program."""

    def __init__(self, flow: Dataflow, arguments: Sequence[Leaf]) -> None:
        self._compiled: dict[Hashable, Callable[..., Arrays]] = {}
        self.known = Environment(flow.closed_over)
        self.known.write(flow.arguments, arguments)
        nodes = flow.live_nodes()
        large = downstream(x for node in nodes for x in node.outputs if x.aval.size > _SMALL)
        self.early = {node for node in nodes if large.isdisjoint(node.outputs)}
        wanted = [
            *flow.results,
            *(x for node in nodes if node not in self.early for x in node.inputs),
        ]
        small = list(dict.fromkeys(x for x in wanted if x.source in self.early))
        done = self._derive_keys(upstream(small, set()))
        small = [x for x in small if x.source not in done]
        self.known.write(small, self._run(upstream(small, done), lambda arrays: arrays.read(small)))

    def _derive_keys(self, nodes: Sequence[Node]) -> set[Node]:
        """In one program, each layer's hashes would take a second to compile. Alone, they share."""
        keys = [x for node in nodes if node.name in _KEY_MAKERS for x in node.outputs]
        done = set[Node]()
        for node in upstream(keys, done):
            self.known.compute(node)
        return done

    def _run(
        self,
        nodes: Sequence[Node],
        results: Callable[[Environment], Arrays],
        sharding: Sharding | None = None,
    ) -> Arrays:
        def function() -> Arrays:
            arrays = Environment(self.known)
            for node in nodes:
                arrays.compute(node)
            return [
                jax.device_put(x, DEVICE) if jax.typeof(x).memory_space != DEVICE else x
                for x in results(arrays)
            ]

        return self._call(function, sharding)

    def _call(
        self, function: Callable[..., Arrays], sharding: Sharding | None, *args: Leaf
    ) -> Arrays:
        jaxpr, consts = open_consts(jax.make_jaxpr(function)(*args))
        key = structural_key(jaxpr), sharding
        if key not in self._compiled:
            self._compiled[key] = jax.jit(jaxpr_as_fun(jaxpr), out_shardings=sharding)
        return self._compiled[key](*consts, *args)

    def whole(self, value: Value, sharding: Sharding) -> jax.Array:
        """In memory of its own, which can be donated."""
        if value in self.known or value.literal is not None:
            array = jax.numpy.array(self.known[value], copy=True)
            return jax.device_put(array, sharding)
        return self._run(upstream([value], set(self.early)), lambda x: [x[value]], sharding)[0]

    def by_layer(self, value: Value) -> "_Stack | None":
        """None unless each of its layers can be computed alone, as those of a `vmap` can."""
        parts, slicings = value.aval.shape[0], dict[Node, Any]()
        pending: list[tuple[Value, int]] = [(value, 0)]
        for x, axis in pending:
            if x in self.known or x.source is None:
                continue
            slicing = slicing_of(x, axis, parts)
            if slicing is None or slicings.setdefault(x.source, slicing) != slicing:
                return None
            operands = zip(x.source.inputs, slicing.operands, strict=True)
            pending += [(y, k) for y, k in operands if k is not None and (y, k) not in pending]
        return _Stack(value.aval.shape, value.aval.dtype, lambda i: self._layer(value, slicings, i))

    def _layer(self, value: Value, slicings: Mapping[Node, Any], i: int) -> jax.Array:
        def function(index: jax.Array) -> Arrays:
            whole, slices, done = Environment(self.known), Environment(), set(self.early)
            for node in sorted(slicings, key=lambda x: x.position):
                way, operands = slicings[node], []
                for x, axis in zip(node.inputs, way.operands, strict=True):
                    is_sliced = axis is not None and x in slices
                    for earlier in () if is_sliced else upstream([x], done):
                        whole.compute(earlier)
                    operands.append(
                        slices[x] if is_sliced else part_of(whole[x], axis, way.parts, index)
                    )
                slices.write(node.outputs, node.operation.one_slice(way, index, operands))
            return [
                slices[value]
                if value in slices
                else part_of(whole[value], 0, value.aval.shape[0], index)
            ]

        device = jax.sharding.make_single_device_sharding(placement.default_device())
        return self._call(function, device, np.int32(i))[0]


@dataclasses.dataclass(frozen=True)
class _Stack:
    shape: tuple[int, ...]
    dtype: np.dtype
    layer: Callable[[int], jax.Array]

    def __getitem__(self, i: int) -> np.ndarray:
        return np.asarray(self.layer(i))[0]

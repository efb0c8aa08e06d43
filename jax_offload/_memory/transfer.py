"""Copies arrays between host and device beside other work: each whole, or one layer of a stack.

A transfer is a `copy_start` and a `copy_done`, and its copies run beside whatever XLA schedules
between the two; see ffi/memory/transfer.h. Like a step, each stays one primitive until it is
lowered, since only then is it known whether its operands are split over Auto mesh axes.
"""

import functools
import itertools
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir
from jaxlib.mlir import ir

from jax_offload._core import simulator
from jax_offload._core.abi import Direction
from jax_offload._core.barriers import barrier, refuse_second_derivative
from jax_offload._core.compat import (
    DEVICE,
    HOST,
    accept_unreduced,
    can_be_put,
    is_on_host,
    lower_with_devices,
)
from jax_offload._core.custom_call import call, platform_in, primitive, row_major, spans_devices
from jax_offload._core.per_device import viewing
from jax_offload._core.types import Arrays, Aval, Batched, Dims, Lowered, PyTree
from jax_offload._memory import auto_axes, placement, xla_copies
from jax_offload._memory.auto_axes import Role
from jax_offload._memory.layers import Axes, layer_type, stack_type, stacked
from jax_offload._memory.placement import TINY


class Transfer(NamedTuple):
    """Holds copies under way. Put `token` in barriers with the work that they should run beside."""

    direction: Direction
    tag: str  # under which `stats` counts what goes to the host
    place: int | jax.Array  # the layer's index; outside the stacks, nothing is copied
    stacks: Arrays  # in host memory
    layers: Arrays  # in device memory
    token: jax.Array | None  # None if there is nothing to move
    axes: Axes  # vmap puts its own in front
    parts: int | None = None  # with it a layer keeps its axis, and is one of so many equal parts
    is_exchange: bool = False  # a store, or the fetch that follows it into the same `layers`


NO_TRANSFER = Transfer(Direction.TO_DEVICE, "", 0, [], [], None, ())

reserve_p, copy_start_p, copy_done_p = map(primitive, ["reserve", "copy_start", "copy_done"])
placeholders_p, claim_p = primitive("placeholders"), primitive("claim")


def reserve(
    layer: jax.Array, length: int, *, on_host: bool | None = None, axis: int = 0
) -> jax.Array:
    """A stack with room for `length` arrays like `layer`. On a GPU it is in host memory."""
    if on_host is None:
        # Under vmap a scan may have to broadcast a key or a counter, which it cannot on the host.
        small = layer.size <= TINY and not jnp.issubdtype(layer.dtype, jnp.inexact)
        on_host = placement.is_for_gpu(jax.typeof(layer).sharding) and not small
    return reserve_p.bind(layer, length=length, axis=axis, on_host=on_host)[0]


def filled(stacks: Sequence[jax.Array]) -> list[jax.Array]:
    """The same stacks. Without a device_put in the jaxpr, jit ignores every memory space."""
    return [jax.device_put(x, HOST) if is_on_host(x) and can_be_put(x) else x for x in stacks]


def claim(arrays: Arrays, after: jax.Array) -> Arrays:
    """Host arrays that a store will overwrite whole, once `after`, an int32 scalar, exists.

    If anything still needs an old one, XLA copies it here, and not between the start and the wait.
    """
    return claim_p.bind(*arrays, after, axes=(None,) * len(arrays))


def copy_start(
    direction: Direction,
    index: int | jax.Array | None,
    stacks: Sequence[jax.Array],
    layers: Sequence[jax.Array] = (),
    *,
    tag: str = "",
    after: jax.Array | None = None,
    axes: Axes = (),
    parts: int | None = None,
    is_exchange: bool = False,
) -> Transfer:
    """Starts to copy layer `index` of each stack, or each whole array if there is no index.

    A fetch is given `layers` only in an exchange.

    Unless the index is traced, the copy starts once `after`, an int32 scalar, exists.
    """
    if not stacks:
        return NO_TRANSFER
    for stack in stacks:
        if jax.dtypes.itemsize_bits(stack.dtype) < 8:  # XLA packs them, and handlers cannot tell
            raise TypeError(
                f"jax_offload cannot move {stack.dtype} to or from host memory. Keep it in int8."
            )
    if index is None:
        index, axes = 0, (None,) * len(stacks)
    axes = axes or (0,) * len(stacks)
    transfer = Transfer(direction, tag, index, list(stacks), [], None, axes, parts, is_exchange)
    last = index if not isinstance(index, int) else jnp.int32(index) if after is None else after
    *moving, token = copy_start_p.bind(*stacks, *layers, last, **_params(transfer))
    return transfer._replace(layers=moving, token=token)


def copy_done(transfer: Transfer) -> Arrays:
    """The fetched layers, or the stacks with the layers in them."""
    if transfer.token is None:
        return []
    arrays = *transfer.stacks, *transfer.layers, transfer.token, jnp.int32(transfer.place)
    return copy_done_p.bind(*arrays, **_params(transfer))


def _claimed(transfer: Transfer, earlier: Arrays) -> jax.Array:
    """Makes the transfer's token follow the earlier arrays, for the simulator."""
    assert transfer.token is not None
    mesh = max((jax.typeof(x).sharding.mesh for x in transfer.stacks), key=lambda x: x.size)
    if mesh.size > 1 and not mesh.manual_axes:  # a call takes only what every device has
        with viewing(mesh):
            return call("claim", [transfer.token], [x.sum() for x in earlier])[0]
    return call("claim", [transfer.token], earlier)[0]


def exchange_done(store: Transfer, fetch: Transfer) -> tuple[Arrays, Arrays]:
    """The stacks with the old layers in them, and the new layers."""
    if simulator.is_on() and store.token is not None and fetch.token is not None:
        store = store._replace(token=_claimed(store, [fetch.token]))
    stacks = copy_done(store)
    return stacks, copy_done(fetch._replace(stacks=stacks))


def placeholders(stacks: Arrays, like: Arrays, first: int, axes: Axes, parts: int | None) -> Arrays:
    """What an exchange stores before its `first` layer, at an index outside the stacks.

    We copy nothing there, so any arrays `like` a layer will do. XLA would write them over the first
    layer before that is fetched, so it is given the first layer itself.
    """
    return placeholders_p.bind(*stacks, *like, jnp.int32(first), axes=axes, parts=parts)


def only_if(needed: jax.Array | None, index: int | jax.Array) -> int | jax.Array:
    """An index at which nothing is copied unless `needed`. XLA's own copies do not heed that."""
    return index if needed is None else jnp.where(needed, index, -1)


def during(
    transfers: Sequence[Transfer], work: Callable[[PyTree], PyTree], inputs: PyTree
) -> tuple[PyTree, list[Transfer]]:
    """What `work(inputs)` gives, and the transfers, which start before it and end after it."""
    inputs, tokens = barrier((inputs, [transfer.token for transfer in transfers]))
    results, tokens = barrier((work(inputs), tokens))
    return results, [t._replace(token=x) for t, x in zip(transfers, tokens, strict=True)]


def beside(
    transfers: Sequence[Transfer], work: Callable[[PyTree], PyTree], inputs: PyTree
) -> tuple[PyTree, list[Arrays]]:
    """What `work(inputs)` gives, and the `copy_done` of each transfer, which ran meanwhile."""
    if not any(transfer.stacks for transfer in transfers):
        return work(inputs), [[] for _ in transfers]
    results, transfers = during(transfers, work, inputs)
    copied: list[Arrays] = []
    for before, transfer in itertools.pairwise([NO_TRANSFER, *transfers]):
        if not set(map(id, before.stacks)).isdisjoint(map(id, transfer.stacks)):
            # XLA would copy a stack that is written while a fetch may still read it.
            copied[-1], token = barrier((copied[-1], transfer.token))
            transfer = transfer._replace(token=token)
        stores_a_part = transfer.parts and transfer.direction == Direction.TO_HOST
        if simulator.is_on() and stores_a_part and transfer.token is not None:
            # So may one inside `work`, and the CPU backend heeds no barrier.
            read = [x for x in jax.tree.leaves(results) if jnp.issubdtype(x.dtype, jnp.number)]
            transfer = transfer._replace(
                token=_claimed(transfer, [*read, *itertools.chain(*copied)])
            )
        copied.append(copy_done(transfer))
    return results, copied


def _params(transfer: Transfer) -> dict[str, Hashable]:
    return dict(
        direction=transfer.direction,
        tag=transfer.tag,
        fixed_index=transfer.place if isinstance(transfer.place, int) else -1,
        axes=transfer.axes,
        parts=transfer.parts,
        is_exchange=int(transfer.is_exchange),
    )


@reserve_p.def_abstract_eval
def _reserve_types(layer: Aval, *, length: int, axis: int, on_host: bool) -> list[Aval]:
    return [stack_type(layer, axis, length).update(memory_space=HOST if on_host else DEVICE)]


@copy_start_p.def_abstract_eval
def _start_types(*operands: Aval, axes: Axes, parts: int | None, **_: object) -> list[Aval]:
    if len(operands) > len(axes) + 1:  # it is given its layers
        return [*operands[len(axes) :]]
    return [*map(layer_type, operands, axes, [parts] * len(axes)), operands[-1]]


@copy_done_p.def_abstract_eval
def _done_types(*operands: Aval, direction: Direction, axes: Axes, **_: object) -> list[Aval]:
    return list(
        operands[len(axes) : -2] if direction == Direction.TO_DEVICE else operands[: len(axes)]
    )


def _empty_stack(layer: jax.Array, *, length: int, axis: int, on_host: bool) -> list[jax.Array]:
    stack = jax.lax.empty(stacked(layer.shape, axis, length), layer.dtype)
    if simulator.is_on():  # the CPU backend shares one constant, and copies it when it is written
        (stack,) = call("claim", [stack])
    # XLA allocates an empty array directly in the memory that it is moved to.
    return [jax.device_put(stack, HOST) if on_host else stack]


def _call_start(
    *operands: jax.Array,
    direction: Direction,
    axes: Axes,
    parts: int | None,
    on_gpu: bool,
    **params: Any,
) -> Arrays:
    stacks, last, count = operands[: len(axes)], operands[-1], len(axes)
    layers = row_major(operands[count:-1])
    if on_gpu and params["is_exchange"] and direction == Direction.TO_HOST:
        # Outside a loop XLA merges equal placeholders, and would part them after the start.
        layers = call("claim", barrier(layers), [*stacks, last])
    # Behind a barrier, XLA cannot compute a layer once more for the copy_done.
    layers = barrier(layers)
    fetched = () if layers else zip(stacks, axes, strict=True)
    fresh = [(layer_type(jax.typeof(x), axis, parts).shape, x.dtype) for x, axis in fetched]
    return layers + call(
        "copy_start",
        [],
        [*stacks, *layers, last],
        [*fresh, ((), jnp.dtype("int32"))],
        direction=direction,
        axes=_attribute(axes),
        stacks=0,
        layers=count + bool(fresh),
        index=count + len(layers),
        token=2 * count + 1,
        **params,
    )


def _call_done(
    *operands: jax.Array, direction: Direction, axes: Axes, parts: int | None, **params: Any
) -> Arrays:
    *arrays, token, index = operands

    def done(stacks: Arrays, layers: Arrays, axes: Axes) -> Arrays:
        fetches, count = direction == Direction.TO_DEVICE, len(axes)
        written, read = (layers, stacks) if fetches else (stacks, layers)
        return call(
            "copy_done",
            written,
            [*read, token, index],
            direction=direction,
            axes=_attribute(axes),
            stacks=count if fetches else 0,
            layers=0 if fetches else count,
            token=2 * count,
            index=2 * count + 1,
            **params,
        )

    stacks, layers = arrays[: len(axes)], arrays[len(axes) :]
    if direction == Direction.TO_DEVICE:
        return done(stacks, layers, axes)
    # A call for each stack, for the reason that _fused/launch.py claims each array alone.
    return [done([x], [y], (axis,))[0] for x, y, axis in zip(stacks, layers, axes, strict=True)]


def _attribute(axes: Axes) -> tuple[int, ...]:
    return tuple(-1 if axis is None else axis for axis in axes)


def _call_claim(*operands: jax.Array, axes: Axes, on_gpu: bool = False) -> Arrays:
    *arrays, after = operands
    return [call("claim", [x], [after])[0] if on_gpu else x for x in arrays]


def _our_placeholders(*operands: jax.Array, axes: Axes, **_: object) -> Arrays:
    return list(operands[len(axes) : -1])


def _roles(bound: Primitive, operands: int, params: dict[str, Any]) -> tuple[list[Role], ...]:
    """Gives the roles of the operands, and those of the results."""
    axes = params["axes"] if "axes" in params else (params["axis"],)
    stacks, layers = (
        [Role(k, axis, is_stack, bool(params.get("parts"))) for k, axis in enumerate(axes)]
        for is_stack in (True, False)
    )
    if bound is reserve_p:
        return layers, stacks
    if bound is claim_p:
        return stacks, stacks
    if bound is copy_start_p:
        return [*stacks, *layers][: operands - 1], layers
    return [*stacks, *layers], layers if params["direction"] == Direction.TO_DEVICE else stacks


def _lower(
    bound: Primitive,
    ours: Callable[..., Arrays],
    xlas: Callable[..., Arrays],
    ctx: mlir.LoweringRuleContext,
    *operands: ir.Value,
    **params: Any,
) -> Lowered:
    on_gpu, body = platform_in(ctx) == "cuda", functools.partial(ours, **params)
    body = functools.partial(body, on_gpu=on_gpu) if bound in (copy_start_p, claim_p) else body
    types_in: Sequence[Aval] = ctx.avals_in
    types_out: Sequence[Aval] = ctx.avals_out
    mesh = max((x.sharding.mesh for x in types_in), key=lambda mesh: mesh.size)
    if any(mesh.shape[axis] > 1 for axis in mesh.auto_axes) or (
        spans_devices(ctx) and not mesh.explicit_axes
    ):
        # No type shows the shards, and a plain custom call would gather them.
        if not auto_axes.can_partition(ctx):
            body = functools.partial(xlas, **params)
        elif bound is reserve_p:
            # JAX drops a device_put from the code that it lowers for the compiler.
            body = functools.partial(body, on_host=False)
            roles = _roles(bound, 1, params)
            stacks = auto_axes.lower(ctx.replace(), body, operands, *roles, is_new=False)
            return mlir.lower_fun(lambda *xs: filled(xs))(ctx.replace(avals_in=types_out), *stacks)
        elif bound is not placeholders_p:
            roles = _roles(bound, len(operands), params)
            return auto_axes.lower(ctx, body, operands, *roles, is_new=bool(params.get("tag")))
    elif mesh.explicit_axes and mesh.size > 1:
        in_specs, out_specs = ([x.sharding.spec for x in types] for types in (types_in, types_out))
        body = jax.shard_map(
            body, mesh=mesh, in_specs=tuple(in_specs), out_specs=out_specs, check_vma=False
        )
    return mlir.lower_fun(body)(ctx, *operands)


def _batch_reserve(
    operands: Arrays, dims: Sequence[int], *, axis: int, **params: object
) -> Batched:
    return reserve_p.bind(jnp.moveaxis(operands[0], dims[0], 0), axis=axis + 1, **params), [0]


def _batch_transfer(
    bound: Primitive, operands: Arrays, dims: Dims, *, axes: Axes, **params: object
) -> Batched:
    """The mapped axis goes in front, as in a scan's carry: XLA cannot transpose a host array."""
    scalars = 2 if bound is copy_done_p else 1
    arrays, out = list(operands[:-scalars]), list[int | None]()
    for i in range(len(axes)):
        pair = range(i, len(arrays), len(axes))  # the stack, and its layer if there is one yet
        rows = [arrays[k].shape[dim] for k in pair if (dim := dims[k]) is not None]
        for k in pair if rows else ():
            arrays[k] = batching.bdim_at_front(arrays[k], dims[k], rows[0])
        out.append(0 if rows else None)
    axes = tuple(
        axis if axis is None else axis + (dim is not None)
        for axis, dim in zip(axes, out, strict=True)
    )
    results = bound.bind(*arrays, *operands[-scalars:], axes=axes, **params)
    return results, [*out, None] if bound is copy_start_p else out


placeholders_p.def_abstract_eval(_our_placeholders)
claim_p.def_abstract_eval(_call_claim)
_LOWERINGS: list[tuple[Primitive, Callable[..., Arrays], Callable[..., Arrays]]] = [
    (reserve_p, _empty_stack, xla_copies.reserve),
    (copy_start_p, _call_start, xla_copies.start),
    (copy_done_p, _call_done, xla_copies.done),
    (placeholders_p, _our_placeholders, xla_copies.placeholders),
    (claim_p, _call_claim, _call_claim),
]
for _bound, _ours, _xlas in _LOWERINGS:
    mlir.register_lowering(_bound, functools.partial(_lower, _bound, _ours, _xlas))
    lower_with_devices(_bound)
batching.primitive_batchers[reserve_p] = _batch_reserve
for _bound in (copy_start_p, copy_done_p, placeholders_p, claim_p):
    batching.primitive_batchers[_bound] = functools.partial(_batch_transfer, _bound)
for _bound, *_ in _LOWERINGS:
    ad.primitive_jvps[_bound] = refuse_second_derivative
    accept_unreduced(_bound)

"""Transfers by XLA's own host copies, for split arrays whose shards our calls cannot be given."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp

from jax_offload._core.abi import Direction
from jax_offload._core.barriers import barrier
from jax_offload._core.compat import DEVICE, HOST, is_on_host
from jax_offload._core.types import Arrays
from jax_offload._memory.layers import Axes, stacked


def reserve(layer: jax.Array, *, length: int, axis: int, **_: object) -> list[jax.Array]:
    """XLA cannot split an empty array. It moves these zeros to where their updates come from."""
    zeros = jnp.expand_dims(jnp.zeros_like(layer), axis)
    return [jnp.broadcast_to(zeros, stacked(layer.shape, axis, length))]


def _first_of(
    stack: jax.Array, index: jax.Array, axis: int, parts: int | None
) -> tuple[jax.Array, int]:
    """Where a layer begins, and its extent. An index outside the stack means the nearest layer.

    That is harmless, since a loop has fetched that layer by then, and stores it again later. An
    exchange has not: see `placeholders`.
    """
    parts = parts or stack.shape[axis]
    extent = stack.shape[axis] // parts
    return jnp.clip(index, 0, parts - 1) * extent, extent


def _fetch(stacks: Sequence[jax.Array], index: jax.Array, axes: Axes, parts: int | None) -> Arrays:
    def fetch(stack: jax.Array, axis: int | None) -> jax.Array:
        if axis is None:  # XLA would start every whole copy at once
            return barrier((stack, index))[0]
        layer = jax.lax.dynamic_slice_in_dim(stack, *_first_of(stack, index, axis, parts), axis)
        return layer if parts else layer.squeeze(axis)

    return jax.device_put(list(map(fetch, stacks, axes)), DEVICE)


def start(*operands: jax.Array, axes: Axes, parts: int | None, **_: object) -> Arrays:
    """The layers that an exchange is given are still to be stored, so it fetches at its end."""
    *layers, index = operands[len(axes) :]
    return [*(layers or _fetch(operands, index, axes, parts)), index]


def placeholders(*operands: jax.Array, axes: Axes, parts: int | None) -> Arrays:
    return _fetch(operands, operands[-1], axes, parts)


def done(
    *operands: jax.Array,
    direction: Direction,
    axes: Axes,
    parts: int | None,
    fixed_index: int,
    is_exchange: bool,
    **_: object,
) -> list[jax.Array]:
    stacks, layers = operands[: len(axes)], operands[len(axes) : -2]
    # A traced index is also the token, by which a store follows the fetches from its stack.
    index = operands[-2 if fixed_index < 0 else -1]
    if direction == Direction.TO_DEVICE:
        return _fetch(stacks, index, axes, parts) if is_exchange else list(layers)

    def store(stack: jax.Array, layer: jax.Array, axis: int | None) -> jax.Array:
        layer = jax.device_put(layer, HOST) if is_on_host(stack) else layer
        if axis is None:
            return layer
        first, _ = _first_of(stack, index, axis, parts)
        return jax.lax.dynamic_update_index_in_dim(stack, layer, first, axis)

    return list(map(store, stacks, layers, axes))

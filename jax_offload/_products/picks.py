"""Turns the gradient of picking one element in each row from a scatter into a comparison.

A cross entropy with integer labels has such a gradient. XLA cannot fuse a scatter, so it would
write the logits' whole gradient in float32, and read it again to round it.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import ClosedJaxpr, JaxprEqn

from jax_offload._core.jaxprs import as_call_of
from jax_offload._products.sites import replaced, sites_in


def with_comparisons(jaxpr: ClosedJaxpr) -> ClosedJaxpr:
    """Only a scatter into a new array is replaced, since any other may touch little memory."""
    equations = dict(sites_in(jaxpr))
    new = {id(x.outvars[0]) for x in equations.values() if x.primitive.name == "broadcast_in_dim"}
    scatters = (x for x in equations.items() if x[1].primitive.name == "scatter-add")
    picks = {site for site, x in scatters if id(x.invars[0]) in new and _has_one_in_each_row(x)}
    return replaced(jaxpr, picks, lambda _, eqn: [as_call_of(_compared(eqn), eqn)])


def _has_one_in_each_row(scatter: JaxprEqn) -> bool:
    """As from `take_along_axis` on the last axis, where the indices have the rows' own order."""
    types: list[Any] = [x.aval for x in scatter.invars]
    (operand, indices, updates), axes = types, scatter.params["dimension_numbers"]
    last, rows = operand.ndim - 1, operand.shape[:-1]
    return (
        axes.scatter_dims_to_operand_dims == (last,)
        and last in axes.inserted_window_dims
        and all(n == 1 or k in axes.operand_batching_dims for k, n in enumerate(rows))
        and all(list(x) == sorted(x) for x in axes[-2:])
        and indices.size == updates.size
        and operand.size == updates.size * operand.shape[last] > 0
        and jnp.issubdtype(operand.dtype, jnp.floating)
        and not operand.weak_type
        and not any(operand.sharding.spec.partitions[last:])
        and not any(x.sharding.mesh.manual_axes for x in types)  # a shard_map has types of its own
    )


def wide_indices(indices: jax.Array, mode: Any, length: int) -> jax.Array:
    """A scatter's indices as its `mode` takes them, in a type that can hold the axis's `length`."""
    wide = indices.astype(jnp.int32) if indices.dtype.itemsize < 4 else indices
    return jnp.clip(wide, 0, length - 1) if mode == jax.lax.GatherScatterMode.CLIP else wide


def _compared(scatter: JaxprEqn) -> Any:
    def compared(operand: jax.Array, indices: jax.Array, updates: jax.Array) -> jax.Array:
        shape, last = operand.shape, operand.ndim - 1
        wide = wide_indices(indices, scatter.params["mode"], shape[last])
        columns = jax.lax.broadcasted_iota(wide.dtype, shape, last)
        wide, updates = (x.reshape(*shape[:-1], 1) for x in (wide, updates))
        return jnp.where(columns == wide, operand + updates, operand)

    return compared

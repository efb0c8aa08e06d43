"""Adds half-precision rows into a table by way of float32, as an embedding's gradient does.

XLA adds each such number in a loop that starts again whenever another thread was faster. Common
tokens then take tens of milliseconds, and each addition rounds. A GPU adds float32 by itself.
"""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import ClosedJaxpr, JaxprEqn
from jax.interpreters import mlir
from jaxlib.mlir import ir

from jax_offload._core.custom_call import primitive
from jax_offload._core.sharding import split_axes
from jax_offload._core.types import Arrays, Lowered
from jax_offload._graph import axis_rules
from jax_offload._graph.axis_rules import Slicing
from jax_offload._graph.operations import Equation
from jax_offload._products.picks import wide_indices
from jax_offload._products.primitives import can_call_a_kernel, define
from jax_offload._products.sites import replaced, sites_in

_LEAST_ROWS = 256  # Fewer rows cannot collide often enough to repay the added kernels.

row_sums_p = primitive("row_sums")
row_sums_p.def_abstract_eval(lambda table, *_, **__: [table])


def with_row_sums(jaxpr: ClosedJaxpr) -> ClosedJaxpr:
    scatters = (x for x in sites_in(jaxpr) if x[1].primitive is jax.lax.scatter_add_p)
    sites = {site for site, eqn in scatters if _adds_half_rows(eqn)}
    return replaced(jaxpr, sites, lambda _, eqn: [eqn.replace(primitive=row_sums_p)])


def _adds_half_rows(scatter: JaxprEqn) -> bool:
    types: list[Any] = [x.aval for x in scatter.invars]
    (table, indices, rows), axes = types, scatter.params["dimension_numbers"]
    return (
        table.dtype in (jnp.bfloat16, jnp.float16)
        and axes == jax.lax.ScatterDimensionNumbers((rows.ndim - 1,), (0,), (0,))
        and table.shape[1:] == rows.shape[-1:]
        and table.size > 0
        and indices.size >= _LEAST_ROWS
        and not scatter.params["unique_indices"]
        and not any(split_axes(x.sharding.spec) or x.sharding.mesh.manual_axes for x in types)
    )


def _scattered(table: jax.Array, indices: jax.Array, rows: jax.Array, **params: Any) -> Arrays:
    return [jax.lax.scatter_add_p.bind(table, indices, rows, **params)]


def _in_float32(
    table: jax.Array, indices: jax.Array, rows: jax.Array, *, mode: Any, **_: Any
) -> Arrays:
    """The sums take as many rows as the table or the `rows` have, whichever are fewer."""
    length, count = len(table), indices.size
    rows = rows.reshape(count, -1).astype(jnp.float32)
    at = wide_indices(indices.reshape(count), mode, length)
    at = jnp.where((at >= 0) & (at < length), at, length).astype(jnp.int32)
    if count >= length:
        return [table.astype(jnp.float32).at[at].add(rows, mode="drop").astype(table.dtype)]
    # Each sum is made in the place of its first row.
    places = jnp.arange(count, dtype=jnp.int32)
    firsts = jnp.full(length + 1, count, jnp.int32).at[at].min(places)[at]
    sums = jax.ops.segment_sum(rows, firsts, count).astype(table.dtype)
    once = jnp.where((firsts == places) & (at < length), at, length + places)
    return [table.at[once].add(sums, mode="drop", unique_indices=True)]


def _lower(ctx: mlir.LoweringRuleContext, *operands: ir.Value, **params: Any) -> Lowered:
    rule = _in_float32 if can_call_a_kernel(ctx) else _scattered
    return mlir.lower_fun(rule)(ctx, *operands, **params)


@dataclasses.dataclass(frozen=True, eq=False)
class RowSums(Equation):
    """To a scheduler it is the scatter that it replaces."""

    @property
    def name(self) -> str:
        return jax.lax.scatter_add_p.name

    def slicings(self, parts: int) -> list[Slicing]:
        return axis_rules.slicings(self.eqn.replace(primitive=jax.lax.scatter_add_p), parts)


define(row_sums_p, _scattered, RowSums)
mlir.register_lowering(row_sums_p, _lower)

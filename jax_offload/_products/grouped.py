"""`lax.ragged_dot` and its gradients as grouped products. XLA would make each one dense.

On Hopper, 16-bit operands go to JAX's own kernels. Elsewhere each group is padded to whole blocks
of rows, and the blocks are one batched product.
"""

import dataclasses
import enum
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.extend.core import ClosedJaxpr, JaxprEqn, Var
from jax.interpreters import mlir
from jaxlib.mlir import ir

from jax_offload._core.custom_call import primitive
from jax_offload._core.sharding import split_axes
from jax_offload._core.types import Arrays, Aval, Lowered
from jax_offload._graph.axis_rules import Slicing, sum_dtype
from jax_offload._graph.operations import Equation
from jax_offload._memory.placement import default_device
from jax_offload._products.primitives import HOPPER, can_call_a_kernel, capability_of, define
from jax_offload._products.sites import Site, replaced, sites_in

# The fastest of those tried on an H100. The weights' gradient needs a width that its block divides.
_TILE = dict(block_m=128, block_n=192, block_k=64, max_concurrent_steps=4, grid_block_n=8)

grouped_p = primitive("grouped_product")


class Form(enum.Enum):
    """By its dimension numbers: the summed axes, the ragged one, and that of the groups."""

    ROWS = ((1,), (1,)), (0,), (0,)  # [m, k] and [groups, k, n]
    TRANSPOSED = ((1,), (2,)), (0,), (0,)  # [m, k] and [groups, n, k], as in the rows' gradient
    SUMMED = ((0,), (0,)), (0,), ()  # [m, k] and [m, n], as in the weights' gradient


def _form_of(eqn: JaxprEqn) -> Form | None:
    numbers = eqn.params["ragged_dot_dimension_numbers"]
    summed, batch = (tuple(map(tuple, x)) for x in numbers.dot_dimension_numbers)
    key = summed, tuple(numbers.lhs_ragged_dimensions), tuple(numbers.rhs_group_dimensions)
    form = next((x for x in Form if x.value == key), None)
    types: list[Any] = [x.aval for x in eqn.invars]
    has_ranks = [x.ndim for x in types] == [2, 2 if form is Form.SUMMED else 3, 1]
    is_plain = eqn.params["group_offset"] is None and not any(batch) and all(x.size for x in types)
    is_split = any(split_axes(x.sharding.spec) for x in types)
    return form if has_ranks and is_plain and not is_split else None


def with_grouped_products(jaxpr: ClosedJaxpr) -> ClosedJaxpr:
    """A product takes its weights either way round, so their transposes are left out."""
    equations = dict(sites_in(jaxpr))
    ragged = (x for x in equations.items() if x[1].primitive.name == "ragged_dot_general")
    forms = {site: form for site, eqn in ragged if (form := _form_of(eqn))}
    transposes = [x for x in equations.values() if x.params.get("permutation") == (0, 2, 1)]
    giving = {id(x.outvars[0]): x for x in transposes}
    taking = {id(x.invars[0]): x for x in transposes}

    def replace(site: Site, eqn: JaxprEqn) -> list[JaxprEqn]:
        (left, right, sizes), (result,), form, after = eqn.invars, eqn.outvars, forms[site], []
        if form is not Form.SUMMED and (transpose := giving.get(id(right))):
            right, form = transpose.invars[0], Form.TRANSPOSED if form is Form.ROWS else Form.ROWS
        elif form is Form.SUMMED and (transpose := taking.get(id(result))):
            left, right, result = right, left, Var(transpose.outvars[0].aval)
            after = [transpose.replace(invars=[result], outvars=eqn.outvars)]
        params = {"form": form, "precision": eqn.params["precision"]}
        params["dtype"] = getattr(result.aval, "dtype", None)
        operands = [left, right, sizes]
        return [
            eqn.replace(primitive=grouped_p, invars=operands, outvars=[result], params=params),
            *after,
        ]

    return replaced(jaxpr, forms, replace)


@grouped_p.def_abstract_eval
def _types(left: Aval, right: Aval, sizes: Aval, *, form: Form, dtype: Any, **_: Any) -> list[Aval]:
    shape: tuple[int, ...] = left.shape[0], right.shape[2 if form is Form.ROWS else 1]
    shape = (sizes.size, left.shape[1], shape[1]) if form is Form.SUMMED else shape
    whole = left.sharding.update(spec=jax.P())
    return [left.update(shape=shape, dtype=dtype, weak_type=False, sharding=whole)]


def bounds(sizes: jax.Array, rows: int, first: Any = 0) -> tuple[jax.Array, jax.Array]:
    """Where each group starts and ends, among so many rows from the `first` on."""
    ends = jnp.cumsum(sizes.astype(jnp.int32))
    return jnp.clip(ends - sizes.astype(jnp.int32) - first, 0, rows), jnp.clip(
        ends - first, 0, rows
    )


class _Blocks(NamedTuple):
    """Every group, padded to whole blocks of rows."""

    groups: jax.Array  # of each block
    rows: jax.Array  # for each place in each block, the row that it holds, or one past the last
    places: jax.Array  # for each row, the other way round

    @classmethod
    def of(cls, sizes: jax.Array, rows: int) -> "_Blocks":
        """A block is about half a mean group, which weighs padding against copies of weights."""
        (starts, ends), size = (
            bounds(sizes, rows),
            1 << max(0, (rows // len(sizes)).bit_length() - 2),
        )
        count, needed = rows // size + min(len(sizes), rows), -((starts - ends) // size)
        last_blocks, each_row = jnp.cumsum(needed), jnp.arange(rows)
        shifts = (last_blocks - needed) * size - starts  # from a row to its place

        def group_of(limits: jax.Array, at: jax.Array) -> jax.Array:
            found = jnp.searchsorted(limits, at, side="right", method="compare_all")
            return jnp.minimum(found, len(sizes) - 1)

        groups = group_of(last_blocks, jnp.arange(count))
        held = jnp.arange(count * size).reshape(count, size) - shifts[groups, None]
        places = each_row + shifts[group_of(ends, each_row)]
        return cls(
            groups,
            jnp.where(held < ends[groups, None], held, rows),
            jnp.where(each_row < ends[-1], places, count * size),
        )


def rows_of(x: jax.Array, rows: jax.Array) -> jax.Array:
    return x.at[rows].get(mode="fill", fill_value=0)


def in_blocks(
    left: jax.Array, right: jax.Array, sizes: jax.Array, *, form: Form, precision: Any, dtype: Any
) -> Arrays:
    blocks = _Blocks.of(sizes, len(left))

    def product(other: jax.Array, summed: tuple[int, int], dtype: Any) -> jax.Array:
        numbers = ((summed[:1], summed[1:]), ((0,), (0,)))
        return jax.lax.dot_general(rows_of(left, blocks.rows), other, numbers, precision, dtype)

    if form is Form.SUMMED:
        parts = product(rows_of(right, blocks.rows), (1, 1), sum_dtype(dtype))
        return [jax.ops.segment_sum(parts, blocks.groups, len(sizes), True).astype(dtype)]
    padded = product(right[blocks.groups], (2, 1 if form is Form.ROWS else 2), dtype)
    return [rows_of(padded.reshape(-1, padded.shape[2]), blocks.places)]


def _on_hopper(
    left: jax.Array, right: jax.Array, sizes: jax.Array, *, form: Form, **_: Any
) -> Arrays:
    """The kernels may read rows beyond the last group, and do not write those.

    So those rows become zeros of the last group, which takes the kernels no longer. All forms mask
    alike, so that a product and its gradients share one copy, and no result needs another pass.
    """
    from jax.experimental.pallas.ops.gpu.ragged_dot_mgpu import ragged_dot
    from jax.experimental.pallas.ops.gpu.transposed_ragged_dot_mgpu import transposed_ragged_dot

    starts, ends = bounds(sizes, len(left))
    options: dict[str, Any] = {"group_sizes": ends - starts, **_TILE}

    def masked(x: jax.Array) -> jax.Array:
        return jnp.where(jnp.arange(len(x))[:, None] < ends[-1], x, 0)

    if form is Form.SUMMED:
        width = "block_m" if right.shape[1] % _TILE["block_n"] else "block_n"
        options |= {"block_n": _TILE[width], "grid_block_n": 4}
        return [transposed_ragged_dot(masked(left), masked(right), **options)]
    options["group_sizes"] = ends.at[-1].set(len(left)) - starts
    return [ragged_dot(masked(left), right, transpose_rhs=form is Form.TRANSPOSED, **options)]


def suits_hopper(left: Aval, right: Aval, dtype: Any) -> bool:
    is_half = left.dtype == right.dtype == dtype and dtype in (jnp.bfloat16, jnp.float16)
    return is_half and not any(n % _TILE["block_m"] for n in (*left.shape, *right.shape[1:]))


def _lower(ctx: mlir.LoweringRuleContext, *operands: ir.Value, **params: Any) -> Lowered:
    types: Sequence[Any] = ctx.avals_in
    has_kernels = can_call_a_kernel(ctx) and capability_of(default_device()) == HOPPER
    rule = (
        _on_hopper
        if has_kernels and suits_hopper(types[0], types[1], params["dtype"])
        else in_blocks
    )
    return mlir.lower_fun(rule)(ctx, *operands, **params)


@dataclasses.dataclass(frozen=True, eq=False)
class Grouped(Equation):
    @property
    def name(self) -> str:
        return "ragged_dot_general"

    def slicings(self, parts: int) -> list[Slicing]:
        """By rows, whatever groups they are in."""
        if self.eqn.params["form"] is Form.SUMMED:
            return [Slicing(parts, [0, 0, None], [None])]
        return [Slicing(parts, [0, None, None], [0])]

    def one_slice(self, slicing: Slicing, index: jax.Array, operands: Arrays) -> Arrays:
        left, right, sizes = operands
        starts, ends = bounds(sizes, len(left), index * len(left))
        (result,) = self.whole([left, right, ends - starts])
        return [result.astype(sum_dtype(result.dtype)) if slicing.results[0] is None else result]


define(grouped_p, in_blocks, Grouped)
mlir.register_lowering(grouped_p, _lower)

"""Two primitives: one rounds an array to float8 with a scale, and one multiplies two such arrays.

cuBLAS takes float8 matrices only with the summed axis last. An activation is summed over its
features in the forward pass and over its tokens in a weight's gradient, so it is rounded to both
orders at once. An order that nothing reads is not written.
"""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.extend.core import JaxprEqn
from jax.interpreters import mlir, partial_eval
from jaxlib.mlir import ir

from jax_offload._core import extension
from jax_offload._core.barriers import barrier
from jax_offload._core.custom_call import primitive
from jax_offload._core.types import Arrays, Aval, Lowered
from jax_offload._graph import axis_rules
from jax_offload._graph.axis_rules import Slicing, sum_dtype
from jax_offload._graph.operations import Equation
from jax_offload._products.primitives import can_call_a_kernel, define

_FLOAT8 = jnp.dtype(jnp.float8_e4m3fn)
_LARGEST = 448.0  # as in ffi/products/quantize.cu
_LEAST_MAXIMUM = 2.0**-117  # so that the scale and its inverse are normal numbers

# Hopper's fast sums have fewer bits than float32, too few for a weight's gradient over all tokens.
FAST, ACCURATE = (jax.lax.Precision.DEFAULT,) * 2, (jax.lax.Precision.HIGHEST,) * 2

quantize_p, product_p = primitive("quantize"), primitive("float8_product")


class Matrices(NamedTuple):
    """An array's axes, as those of a batch of matrices."""

    batch: tuple[int, ...]
    rows: tuple[int, ...]
    columns: tuple[int, ...]

    def order(self, is_transposed: bool) -> tuple[int, ...]:
        first, second = (self.columns, self.rows) if is_transposed else (self.rows, self.columns)
        return *self.batch, *first, *second


def _largest_magnitude(x: jax.Array) -> jax.Array:
    """XLA finds it in the kernel that computes `x`, which saves a pass over memory.

    Magnitudes have the order of their bits, and there NaN is the largest. Among numbers XLA could
    lose a NaN, or take the maximum before it has rounded `x`.
    """
    bits = jax.lax.bitcast_convert_type(jnp.abs(x), f"uint{8 * x.dtype.itemsize}")
    largest = jax.lax.bitcast_convert_type(
        bits.astype(jnp.uint32).max().astype(bits.dtype), x.dtype
    )
    return jnp.maximum(largest.astype(jnp.float32), _LEAST_MAXIMUM)


def quantized(x: jax.Array, *, axes: Matrices, transposed: Sequence[bool]) -> Arrays:
    """It in float8, once for each of `transposed`, and then the scale."""
    largest = _largest_magnitude(x)
    rounded = (x.astype(jnp.float32) * (_LARGEST / largest)).astype(_FLOAT8)
    return [*(rounded.transpose(axes.order(k)) for k in transposed), largest * (1 / _LARGEST)]


def _by_our_kernel(x: jax.Array, *, axes: Matrices, transposed: Sequence[bool]) -> Arrays:
    batch, rows, columns = (math.prod(x.shape[k] for k in group) for group in axes)
    shapes = {False: (batch, rows, columns), True: (batch, columns, rows)}
    types = [jax.ShapeDtypeStruct(shapes[k] if k in transposed else (0,), _FLOAT8) for k in shapes]
    matrices, largest = x.transpose(axes.order(False)).reshape(shapes[False]), _largest_magnitude(x)
    copies = jax.ffi.ffi_call(extension.PREFIX + "quantize", types)(matrices, largest)
    shaped = (copies[k].reshape([x.shape[i] for i in axes.order(k)]) for k in transposed)
    return [*shaped, largest * (1 / _LARGEST)]


@quantize_p.def_abstract_eval
def _quantized_types(x: Aval, *, axes: Matrices, transposed: Sequence[bool]) -> list[Aval]:
    def permuted(order: Sequence[int], dtype: Any) -> Aval:
        spec = x.sharding.spec.update(partitions=[x.sharding.spec.partitions[k] for k in order])
        shape, sharding = tuple(x.shape[k] for k in order), x.sharding.update(spec=spec)
        return x.update(shape=shape, dtype=jnp.dtype(dtype), weak_type=False, sharding=sharding)

    return [*(permuted(axes.order(k), _FLOAT8) for k in transposed), permuted((), jnp.float32)]


def _lower_quantize(ctx: mlir.LoweringRuleContext, x: ir.Value, **params: Any) -> Lowered:
    rule = _by_our_kernel if can_call_a_kernel(ctx) else quantized
    return mlir.lower_fun(rule)(ctx, x, **params)


def _without_unused_orders(used: Sequence[bool], *rest: Any) -> tuple[list[bool], JaxprEqn | None]:
    eqn: JaxprEqn = rest[-1]  # newer versions of JAX first say which operands are live
    if not any(used):
        return [False], None
    wanted = [k for k, is_used in enumerate(used[:-1]) if is_used]
    params = eqn.params | {"transposed": tuple(eqn.params["transposed"][k] for k in wanted)}
    return [True], eqn.replace(outvars=[eqn.outvars[k] for k in (*wanted, -1)], params=params)


class Quantize(Equation):
    def tilings(self, parts: int) -> list[Slicing]:
        """Along any axis, with a scale for each tile."""
        orders = list(map(self.eqn.params["axes"].order, self.eqn.params["transposed"]))
        return [
            Slicing(parts, [k], [*(order.index(k) for order in orders), None]) for k in orders[0]
        ]

    def one_slice(self, slicing: Slicing, index: jax.Array, operands: Arrays) -> Arrays:
        return self.whole(operands)


@product_p.def_abstract_eval
def _product_types(left: Aval, right: Aval, *_: Aval, **params: Any) -> list[Aval]:
    """Its operands are two float8 arrays and their scales, and its parameters are a dot's."""
    wide = (x.update(dtype=params["preferred_element_type"]) for x in (left, right))
    return [jax.lax.dot_general_p.abstract_eval(*wide, **params)[0]]


def multiplied(left: jax.Array, right: jax.Array, *scales: jax.Array, **params: Any) -> Arrays:
    exact: dict[str, Any] = params | {"precision": None, "preferred_element_type": jnp.float32}
    sums = jax.lax.dot_general(left.astype(jnp.float32), right.astype(jnp.float32), **exact)
    return [(sums * scales[0] * scales[1]).astype(params["preferred_element_type"])]


def _by_cublas(left: jax.Array, right: jax.Array, *scales: jax.Array, **params: Any) -> Arrays:
    """XLA makes one call of this pattern, and gives it the scales in float32, as they are.

    float16 could not hold a scale, if XLA were told to keep every rounding.
    """
    wanted = params["preferred_element_type"]
    dtype = jnp.bfloat16 if wanted.itemsize == 2 else jnp.float32
    # Without the barrier XLA would join products that share an operand, and lose the pattern.
    pairs = zip((left, right), barrier(scales), strict=True)
    left, right = (x.astype(dtype) * scale.astype(dtype) for x, scale in pairs)
    result = jax.lax.dot_general(left, right, **params | {"preferred_element_type": dtype})
    # XLA would fuse a GELU that follows, and then fail. A weight's gradient may be added to a sum.
    return [(result if params["precision"] == ACCURATE else barrier(result)).astype(wanted)]


@dataclasses.dataclass(frozen=True, eq=False)
class Product(Equation):
    """To a scheduler it is a dot with two more operands."""

    @property
    def name(self) -> str:
        return "dot_general"

    def slicings(self, parts: int) -> list[Slicing]:
        dot = self.eqn.replace(primitive=jax.lax.dot_general_p, invars=self.eqn.invars[:2])
        ways = axis_rules.slicings(dot, parts)
        return [x._replace(operands=[*x.operands, None, None]) for x in ways]

    def one_slice(self, slicing: Slicing, index: jax.Array, operands: Arrays) -> Arrays:
        dtype = self.eqn.params["preferred_element_type"]
        dtype = sum_dtype(dtype) if slicing.results[0] is None else dtype
        params = self.eqn.params | {"preferred_element_type": dtype}
        return Equation(self.eqn.replace(params=params)).whole(operands)


define(quantize_p, quantized, Quantize)
define(product_p, multiplied, Product)
partial_eval.dce_rules[quantize_p] = _without_unused_orders
mlir.register_lowering(quantize_p, _lower_quantize)
mlir.register_lowering(product_p, mlir.lower_fun(multiplied))
mlir.register_lowering(product_p, mlir.lower_fun(_by_cublas), platform="cuda")

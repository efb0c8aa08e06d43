"""Fetches what a call of `remat` offloaded, one call ahead.

Each call's backward pass is traced alone, and knows nothing of the one before it. But they are
lowered in order, into one function. So each leaves a barrier in front of its work, its mark, and
the next one moves its own start up to that barrier.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.interpreters import ad, batching, mlir
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import stablehlo as hlo

from jax_offload._core.abi import Direction
from jax_offload._core.barriers import Tree, refuse_second_derivative
from jax_offload._core.compat import accept_unreduced, is_ref, lowering_notes, still_unreduced
from jax_offload._core.custom_call import primitive
from jax_offload._core.trees import chosen, merged
from jax_offload._core.types import Arrays, Aval, Batched, Dims, Lowered, MaybeArrays
from jax_offload._memory.layers import layer_type
from jax_offload._memory.transfer import Transfer, copy_done, copy_start

_prefetch_p = primitive("prefetch")


def prefetch(stacks: Sequence[jax.Array], tree: Tree) -> tuple[list[jax.Array], Tree]:
    """The one layer of each stack, and `tree`, with which the call's backward pass begins."""
    leaves, structure = jax.tree.flatten(tree)
    which = list(map(is_ref, leaves))
    refs, arrays = chosen(leaves, which)
    results = _prefetch_p.bind(*stacks, *arrays, axes=(0,) * len(stacks))
    leaves = merged(which, refs, results[len(stacks) :])
    return results[: len(stacks)], jax.tree.unflatten(structure, leaves)


@_prefetch_p.def_abstract_eval
def _types(*operands: Aval, axes: tuple[int, ...]) -> list[Aval]:
    return [*map(layer_type, operands, axes), *operands[len(axes) :]]


def _exist_at(mark: ir.Operation, stacks: Sequence[ir.Value]) -> bool:
    makers = [stack.owner for stack in stacks if isinstance(stack.owner, ir.OpView | ir.Operation)]
    return all(x.operation.block != mark.block or x.is_before_in_block(mark) for x in makers)


def _lower(ctx: mlir.LoweringRuleContext, *operands: ir.Value, axes: tuple[int, ...]) -> Lowered:
    count = len(axes)
    stacks, gated = operands[:count], list(operands[count:])
    stack_types, layer_types = ctx.avals_in[:count], ctx.avals_out[:count]
    token_type = jax.core.ShapedArray((), jnp.int32)

    def emit(
        function: Callable[..., Arrays | MaybeArrays],
        values: Lowered,
        types: Sequence[Aval],
        result_types: Sequence[Aval],
    ) -> Lowered:
        return mlir.lower_fun(function)(
            ctx.replace(avals_in=types, avals_out=result_types), *values
        )

    def start(*values: jax.Array) -> MaybeArrays:
        transfer = copy_start(Direction.TO_DEVICE, 0, values[:-1], after=values[-1], axes=axes)
        return [*transfer.layers, transfer.token]

    def finish(*values: jax.Array) -> list[jax.Array]:
        stacks, layers = list(values[:count]), list(values[count:-1])
        return copy_done(Transfer(Direction.TO_DEVICE, "", 0, stacks, layers, values[-1], axes))

    if not count:
        return still_unreduced(ctx, gated)
    # Nothing here lists the function's operations, which would take time quadratic in the depth.
    notes, key = lowering_notes(ctx), (_prefetch_p, ir.InsertionPoint.current.block)
    mark: Any = notes[key] if key in notes and _exist_at(notes[key], stacks) else None
    own: Any = None if mark else hlo.OptimizationBarrierOp(gated).operation
    ahead = mark or own
    # JAX can only append to a block, so the start is made in an empty one and then moved.
    scratch = ir.Module.create()
    with ir.InsertionPoint(scratch.body):
        # A start has no operand that says when, so it is given a zero that exists only then.
        zero = mlir.ir_constant(np.int32(0))
        *held, zero = hlo.OptimizationBarrierOp([*ahead.operands, zero]).results
        *layers, token = emit(
            start, [*stacks, zero], [*stack_types, token_type], [*layer_types, token_type]
        )
        *held, token = hlo.OptimizationBarrierOp([*held, token]).results
    for operation in list(scratch.body.operations):
        operation.move_before(ahead)
    for i, value in enumerate(held):
        ahead.operands[i] = value
    notes[key] = own = own or hlo.OptimizationBarrierOp(gated).operation
    *after, token = hlo.OptimizationBarrierOp([*own.results, token]).results
    fetched = emit(
        finish, [*stacks, *layers, token], [*stack_types, *layer_types, token_type], layer_types
    )
    return still_unreduced(ctx, [*fetched, *after])


def _batch(operands: Arrays, dims: Dims, *, axes: tuple[int, ...]) -> Batched:
    axes = tuple(axis + (dim is not None) for axis, dim in zip(axes, dims, strict=False))
    mapped = zip(operands[: len(axes)], dims, strict=False)
    stacks = [x if dim is None else jnp.moveaxis(x, dim, 0) for x, dim in mapped]
    results = _prefetch_p.bind(*stacks, *operands[len(axes) :], axes=axes)
    return results, [dim and 0 if i < len(axes) else dim for i, dim in enumerate(dims)]


mlir.register_lowering(_prefetch_p, _lower, cacheable=False)
batching.primitive_batchers[_prefetch_p] = _batch
ad.primitive_jvps[_prefetch_p] = refuse_second_derivative
accept_unreduced(_prefetch_p)

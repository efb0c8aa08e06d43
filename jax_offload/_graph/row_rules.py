"""Axis rules for the primitives of models: lookups, convolutions, pooling and attention.

Each rule lists the ways to compute an equation in parts. A way gives the sliced axis of every
operand and of every result, as `axis_rules.Axes` does.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import TypeAlias

from jax.extend.core import JaxprEqn

Way: TypeAlias = tuple[Sequence[int | None], Sequence[int | None]]

ATTENTION = ("dot_product_attention_fwd_wrapper", "dot_product_attention_bwd_wrapper")
_BTNH = 0  # cuDNN's layout with the tokens before the heads


def _operand_shapes(eqn: JaxprEqn) -> list[tuple[int, ...]]:
    return [getattr(x.aval, "shape", ()) for x in eqn.invars]


def _result_rank(eqn: JaxprEqn) -> int:
    return getattr(eqn.outvars[0].aval, "ndim", 0)


def _along(eqn: JaxprEqn, axis: int, result_axis: int) -> Way:
    return [axis] * len(eqn.invars), [result_axis] * len(eqn.outvars)


def _except_along(name: str) -> Callable[[JaxprEqn], Iterator[Way]]:
    def rule(eqn: JaxprEqn) -> Iterator[Way]:
        rank = _result_rank(eqn)
        mixed = eqn.params.get(name, -1) % max(rank, 1)
        return (_along(eqn, k, k) for k in range(rank) if k != mixed)

    return rule


def _removing(eqn: JaxprEqn) -> Iterator[Way]:
    removed = eqn.params["axes"] if "axes" in eqn.params else [eqn.params["axis"]]
    kept = [k for k in range(len(_operand_shapes(eqn)[0])) if k not in removed]
    return (_along(eqn, k, axis) for axis, k in enumerate(kept))


def _stack(eqn: JaxprEqn) -> Iterator[Way]:
    kept = [axis for axis in range(_result_rank(eqn)) if axis != eqn.params["axis"]]
    return (_along(eqn, k, axis) for k, axis in enumerate(kept))


def _tile(eqn: JaxprEqn) -> Iterator[Way]:
    return (_along(eqn, k, k) for k, copies in enumerate(eqn.params["reps"]) if copies == 1)


def _window(eqn: JaxprEqn) -> Iterator[Way]:
    steps = ["window_dimensions", "window_strides", "base_dilation", "window_dilation"]
    for k, padding in enumerate(eqn.params["padding"]):
        if not any(padding) and all(eqn.params[x][k] == 1 for x in steps if x in eqn.params):
            yield _along(eqn, k, k)


def _convolution(eqn: JaxprEqn) -> Iterator[Way]:
    """The gradient of a kernel has the batch in the place of the features, and sums over it."""
    left, right, result = eqn.params["dimension_numbers"]
    if eqn.params["batch_group_count"] == 1:
        yield [left[0], None], [result[0]]
    if eqn.params["feature_group_count"] == 1:
        yield [left[1], right[1]], [None]


def _gather(eqn: JaxprEqn) -> Iterator[Way]:
    """Each lookup stands alone, and so does each place along an axis that all of them take whole.

    For lookups, the table is sliced too only if there is one for each row.
    """
    numbers = eqn.params["dimension_numbers"]
    tables = dict(
        zip(numbers.start_indices_batching_dims, numbers.operand_batching_dims, strict=True)
    )
    lookups = [k for k in range(_result_rank(eqn)) if k not in numbers.offset_dims]
    yield from (([tables.get(k), k], [axis]) for k, axis in enumerate(lookups))
    table, sizes = _operand_shapes(eqn)[0], eqn.params["slice_sizes"]
    dropped = *numbers.collapsed_slice_dims, *numbers.operand_batching_dims
    window = (k for k in range(len(table)) if k not in dropped)
    for k, axis in zip(window, numbers.offset_dims, strict=True):
        if sizes[k] == table[k] and k not in numbers.start_index_map:
            yield [k, None], [axis]


def _scatter(eqn: JaxprEqn) -> Iterator[Way]:
    numbers, (table, _, updates) = eqn.params["dimension_numbers"], _operand_shapes(eqn)
    writes = [k for k in range(len(updates)) if k not in numbers.update_window_dims]
    rows = zip(numbers.scatter_indices_batching_dims, numbers.operand_batching_dims, strict=True)
    yield from (([axis, k, writes[k]], [axis]) for k, axis in rows)
    dropped = *numbers.inserted_window_dims, *numbers.operand_batching_dims
    window = (k for k in range(len(table)) if k not in dropped)
    for axis, k in zip(window, numbers.update_window_dims, strict=True):
        if updates[k] == table[axis] and axis not in numbers.scatter_dims_to_operand_dims:
            yield [axis, None, k], [axis]


def _random_bits(eqn: JaxprEqn) -> Iterator[Way]:
    """Each key draws its own. With other generators than threefry, the first key draws for all."""
    keys = eqn.invars[0].aval
    is_threefry = str(getattr(keys, "dtype", "")) == "key<fry>"
    return (_along(eqn, k, k) for k in range(len(_operand_shapes(eqn)[0]) if is_threefry else 0))


def _attention(eqn: JaxprEqn) -> Iterator[Way]:
    """Attention splits by rows or by heads, unless it has dropout or pages.

    Dropout draws by position. With offsets it splits only by heads, since the statistics of all
    rows' examples then follow each other with no gap.
    """
    shapes, is_backward = _operand_shapes(eqn), eqn.primitive.name == ATTENTION[1]
    (has_bias, has_bias_gradient), bias = eqn.params["variadic_args"], shapes[3]
    if eqn.params["dropout_rate"] or not all(0 in shape for shape in shapes[8:10]):
        return
    heads = 2 if eqn.params["layout"] == _BTNH else 1
    has_offsets = 0 not in shapes[6]
    for axis, in_statistics in [(0, 0), (heads, 1)][has_offsets:]:
        in_bias = in_statistics if has_bias and bias[in_statistics] == shapes[0][axis] else None
        lengths = [0 if axis == 0 and 0 not in shape else None for shape in shapes[4:6]]
        operands = [axis, axis, axis, in_bias, *lengths, None, None, None, None]
        if not is_backward:
            yield operands, [axis, in_statistics][: len(eqn.outvars)]
        elif in_bias is not None or not has_bias_gradient:
            results = [axis, axis, axis, in_bias][: len(eqn.outvars)]
            yield [*operands, in_statistics, axis, axis], results


_RULES: dict[str, Callable[[JaxprEqn], Iterator[Way]]] = {
    **dict.fromkeys(ATTENTION, _attention),
    **dict.fromkeys(["argmax", "argmin", "unstack"], _removing),
    **dict.fromkeys(
        ["cumlogsumexp", "cummax", "cummin", "cumprod", "cumsum", "top_k"], _except_along("axis")
    ),
    **dict.fromkeys(
        ["reduce_window_max", "reduce_window_min", "reduce_window_sum", "select_and_scatter_add"],
        _window,
    ),
    **dict.fromkeys(["scatter", "scatter-add"], _scatter),
    "conv_general_dilated": _convolution,
    "gather": _gather,
    "random_bits": _random_bits,
    "sort": _except_along("dimension"),
    "stack": _stack,
    "tile": _tile,
}


def is_known(name: str) -> bool:
    return name in _RULES


def independent_axes(eqn: JaxprEqn) -> list[Way]:
    """Lists the axes along which the work is independent. A primitive with no rule has none."""
    rule = _RULES.get(eqn.primitive.name)
    return list(rule(eqn)) if rule else []

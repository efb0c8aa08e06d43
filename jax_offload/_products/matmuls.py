"""Replaces a step's ragged products and scatters, and puts the chosen products in float8."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, Literal, TypeAlias

from jax.extend.core import ClosedJaxpr, JaxprEqn, Var

from jax_offload._products.float8 import ACCURATE, FAST, Matrices, product_p, quantize_p
from jax_offload._products.grouped import with_grouped_products
from jax_offload._products.picks import with_comparisons
from jax_offload._products.row_sums import with_row_sums
from jax_offload._products.sites import Site, replaced
from jax_offload._products.weights import Found, Products

Choice: TypeAlias = Literal["float8"] | None
Matmuls: TypeAlias = Choice | Callable[[str], Choice]

_LEAST_SIDE = 512  # Below it, rounding the operands takes longer than float8 saves.
_ADA = 8.9  # the first compute capability with float8


def _is_a_choice(choice: object) -> bool:
    return choice is None or (isinstance(choice, str) and choice == "float8")


def check_matmuls(matmuls: object) -> None:
    if not (_is_a_choice(matmuls) or callable(matmuls)) or isinstance(matmuls, type):
        raise ValueError(
            f"matmuls is {matmuls!r}; it must be 'float8', None, or a function that gives one of "
            "those for a weight's path."
        )


def require_float8(matmuls: Matmuls, card: str, capability: float) -> None:
    if matmuls is not None and capability < _ADA:
        raise ValueError(
            "matmuls='float8' needs a card of NVIDIA's Ada generation or a later one, such as an "
            f"RTX 4090, an L4 or an H100. This is {card}, so leave matmuls out."
        )


def with_products(
    jaxpr: ClosedJaxpr, paths: Sequence[str], matmuls: Matmuls
) -> tuple[ClosedJaxpr, dict[str, Choice]]:
    """The new program, and the choice for each weight by its path."""
    jaxpr = with_row_sums(with_comparisons(with_grouped_products(jaxpr)))
    if matmuls is None:
        return jaxpr, {}
    products, choices, chosen = Products(jaxpr), dict[str, Choice](), dict[Site, Found]()
    for site, found in products.found.items():
        path = paths[found.weight.argument]
        if callable(matmuls):
            choice = choices[path] if path in choices else matmuls(path)
            if not _is_a_choice(choice):
                raise ValueError(f"matmuls gave {choice!r} for {path}, and not 'float8' or None.")
        else:
            is_large = min(found.sides.tokens, *found.sides.features) >= _LEAST_SIDE
            choice = matmuls if is_large and found.weight not in products.heads else None
        choices[path] = choices.get(path) or choice
        if choice:
            chosen[site] = found
    return replaced(jaxpr, chosen, _Writer(chosen).replace), choices


class _Writer:
    """Products in one jaxpr share the rounding of an operand that they share."""

    def __init__(self, chosen: Mapping[Site, Found]) -> None:
        self._chosen, self._equations = chosen, list[JaxprEqn]()
        self._rounded: dict[Hashable, Sequence[Var]] = {}

    def replace(self, site: Site, dot: JaxprEqn) -> list[JaxprEqn]:
        found, self._body, self._equations = self._chosen[site], site[:-1], []
        summed, batch = dot.params["dimension_numbers"]
        # In the activations' own order, so that only a weight may need a copy in another.
        pairs = sorted(zip(*summed, strict=True), key=lambda pair: pair[found.operand == 0])
        (left, left_scale), (right, right_scale) = (
            self._operand(dot, k, tuple(batch[k]), tuple(x[k] for x in pairs), found.operand == k)
            for k in (0, 1)
        )
        ranks = (getattr(x.aval, "ndim", 0) for x in (left, right))
        last = tuple(tuple(range(rank - len(pairs), rank)) for rank in ranks)
        params = dot.params | {
            "dimension_numbers": (last, (tuple(range(len(batch[0]))),) * 2),
            "precision": ACCURATE if found.operand is None else FAST,
            "preferred_element_type": getattr(dot.outvars[0].aval, "dtype", None),
        }
        operands: list[Any] = [left, right, left_scale, right_scale]
        return [*self._equations, dot.replace(primitive=product_p, invars=operands, params=params)]

    def _operand(
        self,
        dot: JaxprEqn,
        k: int,
        batch: tuple[int, ...],
        summed: tuple[int, ...],
        is_weight: bool,
    ) -> tuple[Var, Var]:
        """It with the summed axes last, and its scale.

        A weight is rounded anew for each order, or one would wait through the whole step.
        """
        x: Any = dot.invars[k]
        free = tuple(i for i in range(x.aval.ndim) if i not in (*batch, *summed))
        is_transposed = summed < free
        axes = Matrices(batch, *sorted((free, summed)))
        orders = (is_transposed,) if is_weight else (False, True)
        if (key := (self._body, id(x), axes, orders)) not in self._rounded:
            params = {"axes": axes, "transposed": orders}
            results = list(map(Var, quantize_p.abstract_eval(x.aval, **params)[0]))
            self._equations.append(
                dot.replace(primitive=quantize_p, invars=[x], outvars=results, params=params)
            )
            self._rounded[key] = results
        return self._rounded[key][orders.index(is_transposed)], self._rounded[key][-1]

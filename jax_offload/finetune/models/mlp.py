"""A layer's gated MLP, or its mixture of them."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jax_offload.finetune.models.parts import Shapes, Weights, linear_shapes, under

ACTIVATIONS: dict[str, Callable[[jax.Array], jax.Array]] = {
    "silu": jax.nn.silu,
    "gelu_pytorch_tanh": functools.partial(jax.nn.gelu, approximate=True),
}
GATE_UP, DOWN = "experts.gate_up_proj", "experts.down_proj"


class Routing(NamedTuple):
    """Means over the tokens, with an entry for each expert."""

    loads: jax.Array  # the share of the tokens that went to it
    probabilities: jax.Array  # which the router gave it


@dataclasses.dataclass(frozen=True)
class Mlp:
    width: int
    activation: str = "silu"
    biased: bool = False
    joined: bool = False  # whether one matrix has the gate's rows and then the others

    def shapes(self, width: int) -> Shapes:
        shapes = linear_shapes("down_proj", self.width, width, self.biased)
        if self.joined:
            return shapes | linear_shapes("gate_up_proj", width, 2 * self.width)
        for name in "gate_proj", "up_proj":
            shapes |= linear_shapes(name, width, self.width, self.biased)
        return shapes

    def __call__(self, w: Weights, x: jax.Array, shares: Any = None) -> tuple[jax.Array, None]:
        if self.joined:
            gate, up = jnp.split(w.project("gate_up_proj", x), 2, axis=-1)
        else:
            gate, up = w.project("gate_proj", x), w.project("up_proj", x)
        return w.project("down_proj", ACTIVATIONS[self.activation](gate) * up), None


@jax.custom_vjp
def _permuted(rows: jax.Array, order: jax.Array, inverse: jax.Array) -> jax.Array:
    """Its gradient is a lookup too, where that of `rows[order]` would be a slow scatter."""
    return rows.at[order].get(mode="promise_in_bounds", wrap_negative_indices=False)


_permuted.defvjp(
    lambda rows, order, inverse: (_permuted(rows, order, inverse), (inverse, order)),
    lambda back, gradient: (_permuted(gradient, *back), None, None),
)


def _by_experts(rows: jax.Array, weights: jax.Array, sizes: jax.Array) -> jax.Array:
    """With `weights.mT`, a scan's backward pass would make a transposed copy of each layer."""
    numbers = jax.lax.RaggedDotDimensionNumbers((([1], [2]), ([], [])), [0], [0])
    return jax.lax.ragged_dot_general(rows, weights, sizes, numbers)


@dataclasses.dataclass(frozen=True)
class Experts:
    """Each token goes to its likeliest experts. None is dropped, however uneven the loads."""

    width: int  # of each expert
    count: int
    chosen: int  # for each token
    renormalised: bool = True  # whether the weights of a token's experts add up to one
    shared: Mlp | None = None  # which takes every token, behind a gate

    def shapes(self, width: int) -> Shapes:
        shapes = linear_shapes("gate", width, self.count)
        shapes[GATE_UP] = self.count, 2 * self.width, width
        shapes[DOWN] = self.count, width, self.width
        if self.shared:
            shapes |= under("shared_expert", self.shared.shapes(width))
            shapes |= linear_shapes("shared_expert_gate", width, 1)
        return shapes

    def __call__(self, w: Weights, x: jax.Array, shares: jax.Array) -> tuple[jax.Array, Routing]:
        """`shares` are the tokens' weights in the means of the `Routing`."""
        tokens = x.reshape(-1, x.shape[-1])
        probabilities = jax.nn.softmax(w.project("gate", tokens).astype(jnp.float32))
        _, experts = jax.lax.top_k(jax.lax.stop_gradient(probabilities), self.chosen)
        picks = jax.nn.one_hot(experts, self.count, dtype=bool)
        weights = jnp.where(picks, probabilities[:, None], 0).sum(-1)
        if self.renormalised:
            weights /= weights.sum(-1, keepdims=True)

        order, sizes = jnp.argsort(experts.reshape(-1)), picks.sum((0, 1), jnp.int32)
        inverse = jnp.argsort(order)
        rows = _permuted(jnp.repeat(tokens, self.chosen, axis=0), order, inverse)
        gate, up = jnp.split(_by_experts(rows, w[GATE_UP], sizes), 2, axis=-1)
        # Weighted here, so that no gradient needs the experts' results, which are wider.
        hidden = jax.nn.silu(gate) * up * _permuted(weights.reshape(-1, 1), order, inverse)
        rows = _by_experts(hidden.astype(x.dtype), w[DOWN], sizes)
        y = _permuted(rows, inverse, order).reshape(*x.shape[:-1], self.chosen, -1).sum(-2)
        if self.shared:
            opening = jax.nn.sigmoid(w.project("shared_expert_gate", x))
            y += opening * self.shared(w.under("shared_expert"), x)[0]
        shares = shares.reshape(-1, 1)
        return y, Routing((picks.any(1) * shares).sum(0), (probabilities * shares).sum(0))

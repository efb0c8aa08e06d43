"""Random transformations, whose state is mixed within a leaf, between leaves and by norms."""

import jax
import jax.numpy as jnp
import optax
import pytest
from helpers import assert_close, gradients, random_tree, train
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from operations import chains, run
from wrapped import in_small_slices, offloaded_run  # noqa: F401

import jax_offload as jo

SHAPES = dict.fromkeys("abc", (16, 16, 16))
# What one leaf's update takes from the moments of all.
SHARED = {
    "nothing": lambda m, name: 1.0,
    "its own norm": lambda m, name: 1 / (1 + jnp.linalg.norm(m[name])),
    "a global norm": lambda m, name: 1 / (1 + optax.tree.norm(m)),
    "another's maximum": lambda m, name: m["b" if name == "a" else "a"].max(),
    "another's state": lambda m, name: m["a"],
    "a norm for each layer": lambda m, name: 1 / (1 + jnp.sum(m["c"] ** 2, (1, 2), keepdims=True)),
}


def transformation(first, second, early, late, loops):
    def iterate(x):
        return jax.lax.fori_loop(0, 2, lambda i, x: jnp.tanh(run(second, x, x)), x)

    def update(grads, state, params):
        m = {k: 0.5 * run(first, x, params[k]) + grads[k] for k, x in state["m"].items()}
        v = {k: 0.5 * x + m[k] * SHARED[early](m, k) for k, x in state["v"].items()}
        directions = {k: iterate(x) if loops else run(second, x, m[k]) for k, x in v.items()}
        updates = {k: -0.1 * x * SHARED[late](v, k) for k, x in directions.items()}
        return updates, dict(m=m, v=v, last=state["m"])

    return optax.GradientTransformation(
        lambda p: dict(m=p, v=optax.tree.zeros_like(p), last=p), update
    )


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*on the device at once")
@settings(max_examples=10, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(chains, chains, st.sampled_from(list(SHARED)), st.sampled_from(list(SHARED)), st.booleans())
def test_any_update(first, second, early, late, loops):
    tx = transformation(first, second, early, late, loops)
    params, grads = random_tree(0, SHAPES, scale=0.1), gradients(2, SHAPES, scale=0.1)
    new, state = offloaded_run(jo.offloaded(tx), params, grads)
    expected = train(tx, params, grads, jax.tree.map(jnp.copy, tx.init(params)))[:2]
    assert_close((new, jo.convert_state(tx, state, new)), expected, 1e-4)

"""Random steps, above all of operations that only look independent by layer.

Every axis has the same length, so that no mistake of one for another shows in a shape.
"""

import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_close
from hypothesis import given, settings
from hypothesis import strategies as st
from operations import OPERATIONS, axes, chains, ramp, run

import jax_offload as jo

N = 4


def make_step(before, after, moment, scans, remat):
    def layer(x, w):
        return jnp.tanh(x @ w[0]) + x @ w[1], jnp.sum(x * w[0])

    def loss(params, x):
        a, b = params
        stacks, total = (run(before, a, b), b), 0
        for axis, reverse in scans:
            xs = [jnp.moveaxis(w, axis, 0) for w in stacks]
            x, ys = jax.lax.scan(jax.checkpoint(layer) if remat else layer, x, xs, reverse=reverse)
            total += 0.1 * ys @ ramp(N)
        return jnp.mean(x * x) + total

    def step(params, momentum, x):
        value, (da, db) = jax.value_and_grad(loss)(params, x)
        (a, b), update = params, run(after, da, db)
        momentum = 0.9 * run(moment, momentum, a) + update
        logged = value, jnp.sum(update**2), jnp.abs(db).max((1, 2)), momentum.sum(0), a.min()
        return (a - 0.1 * momentum, b - 0.1 * db), momentum, logged

    return step


def check(step, **options):
    rng = np.random.default_rng(0)
    a, b, momentum = 0.3 * rng.standard_normal((3, N, N, N), np.float32)
    arguments = (a, b), momentum, rng.standard_normal((N, N), np.float32)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*(could move|parks) nothing")
        actual = jax.jit(jo.streamed(step, **options))(*arguments)
    expected = jax.jit(step)(*arguments)
    # Some chains give zeros, of which the two orders of a sum leave different errors.
    assert_close(*(jax.tree.map(lambda x: np.append(x, 0.1), x) for x in (actual, expected)), 1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("name", OPERATIONS)
def test_each_operation_along_the_layers(name):
    check(make_step([], [(name, 0)], [(name, 0)], [(0, False)], True))


@pytest.mark.slow
@settings(max_examples=25)
@given(
    before=chains,
    after=chains,
    moment=chains,
    scans=st.lists(st.tuples(axes, st.booleans()), min_size=1, max_size=2),
    remat=st.booleans(),
    gradients=st.sampled_from(["keep", "recompute"]),
    activations=st.sampled_from(["device", "host"]),
)
def test_any_step(before, after, moment, scans, remat, **options):
    check(make_step(before, after, moment, scans, remat), **options)

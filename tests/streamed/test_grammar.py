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

import jax_offload as jo

N = 4
RAMP = np.linspace(0.5, 1.5, N, dtype="float32")
axes = st.integers(0, 2)


def along(axis):
    return np.expand_dims(RAMP, [k for k in range(3) if k != axis])


def halves(x, axis):
    return jnp.concatenate(jnp.split(x, 2, axis)[::-1], axis)


# Each takes the value so far, another stack and an axis.
OPERATIONS = {
    "tanh": lambda x, y, k: jnp.tanh(x),
    "add": lambda x, y, k: x + 0.5 * y,
    "add transposed": lambda x, y, k: x + 0.5 * y.swapaxes(k, k - 1),
    "add itself transposed": lambda x, y, k: x - 0.5 * x.swapaxes(k, k - 1),
    "transpose": lambda x, y, k: x.swapaxes(k, k - 1),
    "rotate": lambda x, y, k: jnp.moveaxis(x, k, k - 1).transpose(1, 2, 0),
    "reshape": lambda x, y, k: jnp.sin(x.reshape([(-1, N), (N, -1), (2, -1)][k])).reshape(x.shape),
    "shuffle": lambda x, y, k: x.reshape([(2, -1), (-1, 2), (N, -1)][k]).T.reshape(x.shape),
    "column major": lambda x, y, k: x.reshape(-1, order="F").reshape(x.shape),
    "flip": lambda x, y, k: jnp.flip(x, k),
    "roll": lambda x, y, k: jnp.roll(x, 1, k),
    "halves": lambda x, y, k: halves(x, k),
    "cumsum": lambda x, y, k: 0.5 * jnp.cumsum(x, k),
    "sort": lambda x, y, k: jnp.sort(x, k),
    "softmax": lambda x, y, k: jax.nn.softmax(x, k),
    "centre": lambda x, y, k: x - x.mean(k, keepdims=True),
    "centre across": lambda x, y, k: x - x.mean(k)[None],
    "by a norm": lambda x, y, k: x / (1 + jnp.sqrt(jnp.sum(x * x))),
    "by norms": lambda x, y, k: x / (1 + jnp.sum(x * x, (k - 1, k - 2), keepdims=True)),
    "by another's maximum": lambda x, y, k: x * y.max(),
    "ramp": lambda x, y, k: x * along(k),
    "iota": lambda x, y, k: x * (1 + jax.lax.broadcasted_iota(x.dtype, x.shape, k)) / N,
    "first": lambda x, y, k: x + jax.lax.slice_in_dim(x, 0, 1, axis=k),
    "take": lambda x, y, k: jnp.take(x, np.array([1, 1, 3, 0]), k),
    "set": lambda x, y, k: x.at[(slice(None),) * k + (1,)].set(0.25),
    "pad": lambda x, y, k: jax.lax.pad(x, 0.0, [(j == k, -(j == k), 0) for j in range(3)]),
    "batched product": lambda x, y, k: 0.5 * jax.vmap(jnp.matmul, k, k)(x, y),
    "product": lambda x, y, k: 0.5 * jnp.tensordot(x, y[0], (k, 0)),
    "noise": lambda x, y, k: x + 0.1 * jax.random.normal(jax.random.key(k), x.shape),
    "scan": lambda x, y, k: jax.lax.scan(lambda c, x: (x, c + x), y[0], x, reverse=k == 0)[1],
}
chains = st.lists(st.tuples(st.sampled_from(list(OPERATIONS)), axes), max_size=3)


def run(chain, x, y):
    for name, axis in chain:
        x = OPERATIONS[name](x, y, axis)
    return x


def make_step(before, after, moment, scans, remat):
    def layer(x, w):
        return jnp.tanh(x @ w[0]) + x @ w[1], jnp.sum(x * w[0])

    def loss(params, x):
        a, b = params
        stacks, total = (run(before, a, b), b), 0
        for axis, reverse in scans:
            xs = [jnp.moveaxis(w, axis, 0) for w in stacks]
            x, ys = jax.lax.scan(jax.checkpoint(layer) if remat else layer, x, xs, reverse=reverse)
            total += 0.1 * ys @ RAMP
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
        warnings.filterwarnings("ignore", ".*could move nothing")
        actual = jax.jit(jo.streamed(step, **options))(*arguments)
    expected = jax.jit(step)(*arguments)
    # Some chains give zeros, of which the two orders of a sum leave different errors.
    assert_close(*(jax.tree.map(lambda x: np.append(x, 0.1), x) for x in (actual, expected)), 1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("name", OPERATIONS)
def test_each_operation_along_the_layers(name):
    check(make_step([], [(name, 0)], [(name, 0)], [(0, False)], True))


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

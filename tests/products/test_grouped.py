"""`lax.ragged_dot` and its gradients are those of a loop in NumPy, and are not made dense."""

import functools
import re
from unittest import mock

import h100
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import assert_close, beside_the_workspace
from hypothesis import given
from hypothesis import strategies as st

import jax_offload as jo
from jax_offload._core.jaxprs import primitives_in
from jax_offload._products import grouped


def with_gradients(x, w, sizes, dy):
    y, pull = jax.vjp(lambda x, w: jax.lax.ragged_dot(x, w, sizes), x, w)
    return y, *pull(dy)


def by_a_loop(x, w, sizes, dy):
    x, w, dy = (np.asarray(a, np.float64) for a in (x, w, dy))
    y, dx, dw, start = np.zeros_like(dy), np.zeros_like(x), np.zeros_like(w), 0
    for group, size in enumerate(sizes):
        rows, start = slice(start, start + size), start + size
        y[rows], dx[rows], dw[group] = (
            x[rows] @ w[group],
            dy[rows] @ w[group].T,
            x[rows].T @ dy[rows],
        )
    return y, dx, dw


def check(step, rows, sizes, width, dtype):
    """What lies beyond the last group is never read."""
    shapes = (rows, width), (len(sizes), width, 2 * width), (rows, 2 * width)
    x, w, dy = (np.random.default_rng(k).normal(size=s) for k, s in enumerate(shapes))
    x[sum(sizes) :] = dy[sum(sizes) :] = np.nan
    x, w, dy = (jnp.asarray(a, dtype) for a in (x, w, dy))
    args = x, w, np.int32(sizes), dy
    for actual, expected in zip(step(*args), by_a_loop(*args), strict=True):
        assert actual.dtype == dtype
        tolerance = (1e-5 if dtype == "float32" else 1e-2) * np.abs(expected).max()
        np.testing.assert_allclose(np.asarray(actual, np.float64), expected, 0, tolerance)


STEP = jo.jit(with_gradients)
SIZES = {
    "uneven": [1, 130, 61, 64],
    "empty groups": [0, 200, 0, 56],
    "one takes all": [0, 0, 256, 0],
    "rows are left": [3, 100, 0, 17],
    "all are empty": [0, 0, 0, 0],
}


@pytest.mark.every_jax
@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32"])
@pytest.mark.parametrize("sizes", SIZES)
def test_a_product_and_both_gradients(sizes, dtype):
    check(STEP, 256, SIZES[sizes], 128, dtype)


@pytest.mark.gpu
@pytest.mark.parametrize("sizes", SIZES)
def test_the_way_of_other_cards(sizes):
    with mock.patch.object(grouped, "capability_of", lambda _: 8.0):
        step = jo.jit(lambda *args: with_gradients(*args))
        check(step, 384, SIZES[sizes], 128, "bfloat16")


def leaving_other_rows_unwritten(left, right, *, group_sizes, transpose_rhs, **_):
    product = jax.lax.ragged_dot(left, right.mT if transpose_rhs else right, group_sizes)
    return jnp.where(jnp.arange(len(left))[:, None] < group_sizes.sum(), product, jnp.nan)


def multiplying_other_rows_by_zero(left, right, *, group_sizes, **_):
    groups = jnp.searchsorted(jnp.cumsum(group_sizes), jnp.arange(len(left)), side="right")
    return jnp.einsum("mg,mk,mn->gkn", jax.nn.one_hot(groups, len(group_sizes)), left, right)


@pytest.mark.parametrize("sizes", SIZES)
def test_hoppers_kernels_never_see_what_is_beyond_the_last_group(sizes, monkeypatch):
    """The stand-ins treat those rows as the kernels do."""

    def step(x, w, sizes, dy):
        operands = zip(grouped.Form, [(x, w), (dy, w), (x, dy)], strict=True)
        return [grouped._on_hopper(*pair, sizes, form=form)[0] for form, pair in operands]

    folder = "jax.experimental.pallas.ops.gpu"
    monkeypatch.setattr(f"{folder}.ragged_dot_mgpu.ragged_dot", leaving_other_rows_unwritten)
    monkeypatch.setattr(
        f"{folder}.transposed_ragged_dot_mgpu.transposed_ragged_dot", multiplying_other_rows_by_zero
    )
    check(step, 256, SIZES[sizes], 128, "float32")


@given(st.sampled_from([1, 37]), st.lists(st.integers(0, 14), min_size=5, max_size=5))
def test_odd_sizes(rows, sizes):
    check(STEP, rows, sizes, 3, "float32")


def test_weights_that_are_stored_the_other_way_round():
    def step(x, w, sizes, dy):
        y, pull = jax.vjp(lambda x, w: jax.lax.ragged_dot(x, w.mT, sizes), x, w.mT)
        dx, dw = pull(dy)
        return y, dx, dw.mT

    check(jo.jit(step), 256, SIZES["rows are left"], 128, "bfloat16")


def layer(x, w):
    """It also gives a term for the balance over the whole batch."""
    odds = jax.nn.softmax(x @ w["router"])
    gates, experts = jax.lax.top_k(odds, 2)
    order, sizes = jnp.argsort(experts.ravel()), jnp.bincount(experts.ravel(), length=len(w["up"]))
    hidden = jnp.tanh(jax.lax.ragged_dot(x[order // 2], w["up"], sizes))
    y = jax.lax.ragged_dot(hidden, w["down"], sizes)[jnp.argsort(order)]
    y = (y.reshape(len(x), 2, -1) * gates[..., None]).sum(1)
    return x + y, jnp.vdot(odds.mean(0), sizes / len(x))


def mixture(params, x, form="unrolled"):
    head = jnp.eye(x.shape[1], dtype=x.dtype)
    if form == "scanned":
        x, balances = jax.lax.scan(jax.checkpoint(layer), x, params)
        return jnp.mean((x @ head) ** 2) + balances.sum()
    if form == "unrolled":
        params = [{name: w[k] for name, w in params.items()} for k in range(len(params["up"]))]
    total = 0
    for w in params:
        x, balance = layer(x, w)
        total += balance
    return jnp.mean((x @ head) ** 2) + total


@pytest.mark.parametrize("form", ["unrolled", "scanned"])
def test_a_mixture_in_tiles_has_the_plain_steps_numbers_and_routes_once(form):
    rng = np.random.default_rng(0)
    shapes = {"router": (2, 16, 4), "up": (2, 4, 16, 512), "down": (2, 4, 512, 16)}
    params = {k: rng.normal(0, s[-2] ** -0.5, s).astype(np.float32) for k, s in shapes.items()}
    x = rng.normal(size=(1024, 16)).astype(np.float32)
    step = jax.value_and_grad(functools.partial(mixture, form=form))
    tight = jo.jit(step, memory=beside_the_workspace(8))
    assert_close(tight(params, x), jax.jit(step)(params, x), 1e-4)
    report = repr(tight.plan(params, x))
    assert re.search("loops over tiles +[1-9]", report)
    assert re.search("computed again +[1-9]", report)
    jaxpr = jax.make_jaxpr(jo.streamed(step, memory=beside_the_workspace(8)))(params, x)
    names = [x.name for eqn in jaxpr.eqns for x in primitives_in(eqn)]
    assert names.count("top_k") == (1 if form == "scanned" else 2)


def step_of(tx):
    def step(params, state, x):
        value, grads = jax.value_and_grad(mixture)(params, x, "list")
        updates, state = tx.update(grads, state, params)
        return optax.apply_updates(params, updates), state, value

    return step


def experts_of(count, width, hidden):
    return {"router": (width, count), "up": (count, width, hidden), "down": (count, hidden, width)}


@pytest.mark.slow
@pytest.mark.parametrize("clip", [None, 0.1])
def test_experts_that_are_larger_than_the_budget_train_in_parts(clip):
    """Some get no token, and the first part gets more rows than one tile holds."""
    rng, shapes = np.random.default_rng(0), experts_of(32, 128, 1024)
    w = {k: rng.normal(0, s[-2] ** -0.5, s).astype(np.float32) for k, s in shapes.items()}
    x = rng.normal(size=(200, 128)).astype(np.float32) + 0.3
    w["router"][:, :2] += 0.1
    w["router"][:, 10:15] -= 0.1
    ours = jo.adamw(1e-2, eps=1e-3, max_grad_norm=clip)
    theirs = optax.chain(optax.clip_by_global_norm(clip or np.inf), optax.adamw(1e-2, eps=1e-3))
    memory = beside_the_workspace(0.95 * (w["up"].nbytes + w["down"].nbytes) / 1e6)

    def trained(step, tx):
        params = jax.tree.map(jnp.array, [w])
        return step(*step(params, tx.init(params), x)[:2], x)[::2]

    tight = jo.jit(step_of(ours), memory=memory, donate_argnums=(0, 1))
    assert_close(trained(tight, ours), trained(jax.jit(step_of(theirs)), theirs), 1e-4)


@pytest.mark.compiled
@pytest.mark.slow
def test_layers_of_over_four_gigabytes_of_experts_fit_in_three():
    tx = jo.adamw(1e-3, offload=jo.Offload(moments="int8", remainder=None))
    params = [{k: h100.shaped(s, "bfloat16") for k, s in experts_of(128, 4096, 2048).items()}] * 2
    args = params, h100.state_for(tx, params), h100.shaped((8192, 4096), "bfloat16")
    with h100.as_the_default_device():
        step = jo.jit(step_of(tx), memory="3GB", host_memory="100GB", donate_argnums=(0, 1))
        compiled = step.lower(*args).compile()
    assert jo.explain(compiled).device_bytes < 3e9
    assert not h100.host_copies(compiled)


@pytest.mark.compiled
@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_the_product_of_a_large_mixture_fits(dtype):
    """XLA's own takes 137 GB."""
    shapes = (131072, 2048), (128, 2048, 1536), (131072, 1536)
    x, w, dy = (h100.shaped(shape, dtype) for shape in shapes)
    with h100.as_the_default_device():
        compiled = jo.jit(with_gradients).lower(x, w, h100.shaped((128,), "int32"), dy).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < (6e8 if dtype == "bfloat16" else 12e9)
    assert len(re.findall('target="mosaic_gpu', compiled.as_text())) == (
        3 if dtype == "bfloat16" else 0
    )

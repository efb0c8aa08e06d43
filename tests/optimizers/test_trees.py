"""Odd leaves, odd trees and odd arrays."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import (
    assert_close,
    assert_same_bits,
    at,
    fused_step,
    gradients,
    jitted,
    modes,
    plain_step,
    random_tree,
    snapshot,
    train,
)

import jax_offload as jo

ODD = {str(s): s for s in [(), (1,), (0,), (3, 0), (1023,), (7, 33), (1025,), (3, 1, 1367)]}


@modes()
def test_scalar_empty_and_ragged_leaves_follow_optax(mode):
    params, grads = random_tree(0, ODD), gradients(5, ODD)
    _, state, updates = train(jo.adamw(0.1, max_grad_norm=1.0, offload=mode), params, grads)
    theirs = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(0.1))
    assert_close(updates, train(theirs, params, grads)[2])
    assert_close(jo.metrics(state).grad_norm, optax.tree.norm(at(grads, -1)))


@pytest.mark.filterwarnings("ignore:Under optax.partition or masked")
@pytest.mark.parametrize("step", [plain_step, fused_step])
@pytest.mark.parametrize(
    "tree",
    [{}, (), {"a": None}, {"a": np.zeros(0, "f")}, [None, optax.MaskedNode(), np.ones(3, "f")]],
    ids=repr,
)
def test_trees_with_holes_follow_optax(tree, step):
    ours, theirs = jo.adamw(0.1, max_grad_norm=9.0, skip_nonfinite=True), optax.adamw(0.1)
    new, state = jitted(ours, step)(tree, ours.init(tree), tree)
    assert_close(new, plain_step(theirs, tree, theirs.init(tree), tree)[0])
    assert jo.metrics(state).count == 1


@pytest.mark.slow
@modes()
def test_there_is_no_limit_on_the_number_of_leaves(mode):
    rng = np.random.default_rng(0)
    params = [rng.standard_normal(1 + i % 3 * 600, np.float32) for i in range(2100)]
    tx = jo.adam(0.5, eps=1.0, offload=mode)
    new, _ = jitted(tx, fused_step)(params, tx.init(params), params)
    assert_close(new, [p - 0.5 * p / (abs(p) + 1) for p in params], 1e-4)


@pytest.mark.slow
@pytest.mark.large
@pytest.mark.xdist_group("large")
@modes()
def test_the_last_of_more_than_two_to_the_31_elements_is_updated(mode):
    size = 2**31 + 2048
    tx = jo.adam(0.5, offload=jo.Offload(mode, moments="int8", remainder=None))
    params = jnp.ones(size, jnp.bfloat16)
    step = jax.jit(lambda p, s, g: fused_step(tx, p, s, g), donate_argnums=(0, 1))
    new, state = step(params, tx.init(params), jnp.full(size, 3, jnp.bfloat16))
    assert np.asarray(new)[[0, 2**31 - 1, 2**31, -1]].tolist() == [0.5] * 4
    assert_close(jo.metrics(state).grad_norm, 3 * size**0.5)


@modes()
@pytest.mark.parametrize("step", [plain_step, fused_step])
def test_views_and_shared_arrays_act_as_fresh_ones(step, mode):
    shapes = dict.fromkeys("abcdef", (48, 48))
    dtypes = dict.fromkeys("abcde", jnp.float32) | {"f": jnp.bfloat16}
    tx, params = jo.adamw(0.1, offload=mode), random_tree(0, shapes, dtypes)
    params["b"] = params["a"]
    big = random_tree(1, {"x": (96, 48)})["x"]

    def views(big, params):
        square = big[:48]
        row = jnp.broadcast_to(big[0], (48, 48))
        return dict(a=square.T, b=big[::2], c=row, d=params["e"], e=square, f=square)

    @jax.jit(donate_argnums=1)
    def with_views(params, state, big):
        grads = views(big, params)
        return *step(tx, params, state, grads), grads

    before = snapshot((params, big))
    *actual, grads_after = with_views(params, tx.init(params), big)
    fresh = snapshot(views(big, params))
    assert_same_bits(actual, list(jitted(tx, step)(snapshot(params), tx.init(params), fresh)))
    assert_same_bits(grads_after, fresh)
    assert_same_bits((params, big), before)


def test_numpy_gradients_work_eagerly_and_are_left_alone():
    tx, params = jo.adamw(0.1), random_tree(0)
    grads = {name: np.asfortranarray(g[0], np.float64) for name, g in gradients(1).items()}
    before = snapshot(grads)
    updates, _ = tx.update(grads, tx.init(params), params)
    assert_close(updates, at(train(optax.adamw(0.1), params, gradients(1))[2], 0))
    assert_same_bits(grads, before)

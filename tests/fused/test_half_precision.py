"""Half-precision parameters and their float32 masters."""

import warnings

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import (
    HALVES,
    as_float32,
    assert_close,
    at,
    gradients,
    jitted,
    modes,
    random_tree,
    train,
)

import jax_offload as jo

MIXED = dict(bias=jnp.float32, odd=jnp.float16, wide=jnp.bfloat16)


@pytest.mark.slow
@modes()
@pytest.mark.parametrize("dtype", HALVES)
def test_steps_too_small_to_move_a_weight_add_up_in_its_master(dtype, mode):
    params = jax.tree.map(lambda x: (1 + abs(x)).astype(dtype), random_tree(0))
    grads = jax.tree.map(lambda g: (g + 1).astype(dtype), gradients(1000))
    new, state, updates = train(jo.adamw(2e-5, weight_decay=0.1, offload=mode), params, grads)
    expected = train(optax.adamw(2e-5, weight_decay=0.1), as_float32(params), as_float32(grads))[0]
    for name, master in jo.master_params(state, new).items():
        assert not np.asarray(updates[name][0]).any()
        np.testing.assert_allclose(master, expected[name], rtol=1e-5)
        np.testing.assert_array_equal(new[name], master.astype(dtype))
        assert np.mean(np.asarray(new[name]) != np.asarray(params[name])) > 0.5


@modes()
@pytest.mark.parametrize("grad_dtype", [MIXED, jnp.float32, jnp.bfloat16], ids=["same", "32", "16"])
def test_dtypes_mix_in_one_tree(grad_dtype, mode):
    params, grads = random_tree(0, dtype=MIXED), gradients(20, dtype=grad_dtype)
    new, state, updates = train(jo.adamw(0.05, weight_decay=0.1, offload=mode), params, grads)
    expected = train(optax.adamw(0.05, weight_decay=0.1), as_float32(params), as_float32(grads))[0]
    assert_close(jo.master_params(state, new), expected)
    assert {name: x.dtype for name, x in updates.items()} == MIXED


@pytest.mark.parametrize("dtype", HALVES)
def test_every_finite_value_is_read_and_rounded_as_numpy_does(dtype):
    values = np.arange(2**16, dtype=np.uint16).view(dtype)
    wide = values.astype(np.float32)
    keep = (abs(wide) < 1e30) & ((abs(wide) > 1e-30) | (wide == 0))
    values, wide = values[keep], wide[keep]
    # With no moments and no gradient, decay alone scales each weight. Some products are ties.
    for factor in (2**-8, 2**-11, 0.3):
        tx = jo.adamw(1.0, weight_decay=factor)
        new, state = jo.apply_gradients(tx, jnp.zeros_like(values), tx.init(values), values)
        master = wide - np.float32(factor) * wide
        np.testing.assert_array_equal(np.asarray(new, np.float32), np.float32(master.astype(dtype)))
        np.testing.assert_array_equal(jo.master_params(state, new), master)


@modes()
def test_a_float16_gradient_of_zeros_gives_a_zero_step(mode):
    params = random_tree(0, dtype=jnp.float16)
    zeros = gradients(2, dtype=jnp.float16, scale=0)
    updates = train(jo.adam(1e-3, offload=mode), params, zeros)[2]
    assert_close(updates, zeros)


def test_training_goes_on_from_weights_that_were_loaded_late():
    tx, grads = jo.adamw(1e-3), gradients(10, dtype=MIXED)
    state, loaded = tx.init(random_tree(0, dtype=MIXED)), random_tree(5, dtype=MIXED)
    new, state, _ = train(tx, loaded, grads, state)
    expected = train(optax.adamw(1e-3), as_float32(loaded), as_float32(grads))[0]
    assert_close(jo.master_params(state, new), expected)


def test_zeroed_weights_stay_zero_once_the_remainder_is_cleared():
    tx, bare = jo.adam(1e-3), jo.adam(1e-3, offload=jo.Offload(remainder=None))
    params, state, _ = train(tx, random_tree(0, dtype=jnp.bfloat16), gradients(5))
    zeros = jax.tree.map(jnp.zeros_like, params)
    assert (
        0 < abs(jo.master_params(state, zeros)["wide"]).max() <= 2**-8 * abs(params["wide"]).max()
    )
    state = jo.convert_state(tx, jo.convert_state(bare, state, zeros), zeros)
    assert_close(jo.master_params(state, zeros), zeros)


@modes()
def test_training_goes_on_from_weights_that_replace_overflowed_ones(mode):
    tx, ones = jo.adam(100.0, offload=mode), jnp.ones(2048, jnp.float16)
    params, state = jitted(tx)(65504 * ones, tx.init(ones), -ones)
    assert np.isinf(params).all()
    assert_close(jitted(tx)(ones, state, -ones)[0], 101 * ones)


def warnings_of(tx, edit=lambda step, params: params):
    params, grads = random_tree(0, dtype=jnp.bfloat16), gradients(20, dtype=jnp.bfloat16)
    state, step = tx.init(params), jitted(tx)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for i in range(20):
            params, state = step(edit(i, params), state, at(grads, i), value=1.0)
            jax.block_until_ready(params)
    return [str(warning.message) for warning in caught]


@pytest.mark.parametrize(
    "later",
    [optax.scale(0.5), optax.contrib.reduce_on_plateau(patience=2)],
    ids=["scale", "plateau"],
)
def test_rescaling_the_updates_of_half_weights_warns_once(later):
    (message,) = warnings_of(optax.chain(jo.adamw(1e-4), later))
    assert "learning_rate" in message


def test_editing_the_weights_now_and_then_is_no_reason_to_warn():
    def edit(step, params):
        return random_tree(step, dtype=jnp.bfloat16) if step % 3 == 0 else params

    assert warnings_of(jo.adamw(1e-2), edit) == []

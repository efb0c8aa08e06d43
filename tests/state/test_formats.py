"""Compact moments and remainders."""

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
    modes,
    random_tree,
    same_bits,
    train,
)
from hypothesis import given
from hypothesis import strategies as st

import jax_offload as jo

COMPACT = ["bfloat16", "int8"]
BOUND = 0.1 / np.sqrt(0.001 * (1 - 0.9**2 / 0.999))  # Adam's own, at the default betas
WIDE = {"w": (64, 64)}


def directions(moments, grads, mode="pinned"):
    tx = jo.scale_by_adam(offload=jo.Offload(mode, moments=moments))
    return np.asarray(
        train(tx, {"w": jnp.zeros(grads.shape[1:])}, {"w": jnp.asarray(grads)})[2]["w"]
    )


def rms(x):
    return np.sqrt(np.mean(np.square(x)))


def read_moment(arrays, name, leaf):
    """docs/state.md, in NumPy."""
    codes = np.asarray(arrays[f"{name}_int8"][leaf])
    scales = np.asarray(arrays[f"{name}_int8_scales"][leaf]).view(np.float32)
    scales = scales[..., np.arange(codes.shape[-1]) // 32]
    if name == "mu":
        return scales * np.sign(codes.view(np.int8)) * (codes.view(np.int8) / 127) ** 4
    return scales * (codes / 255) ** 8


@given(
    shape=st.sampled_from([(1025,), (33, 32), (5, 7, 45), (2, 4097), (300, 5), (1100, 1), (9, 9)])
)
def test_any_shape_stays_near_float32(shape):
    grads = np.asarray(gradients(8, {"w": shape})["w"])
    exact = directions("float32", grads)
    for moments, error in (("bfloat16", 0.01), ("int8", 0.06)):
        assert rms(directions(moments, grads) - exact) < error * rms(exact)


@modes()
@pytest.mark.parametrize("moments", COMPACT)
@pytest.mark.parametrize(
    "make",
    [
        lambda **kw: jo.adamw(0.01, nesterov=True, amsgrad=True, **kw),
        lambda **kw: jo.lamb(0.01, **kw),
    ],
    ids=["adamw", "lamb"],
)
def test_every_variant_takes_compact_moments(make, moments, mode):
    params, grads = random_tree(0), gradients(10)
    compact, exact = (
        train(make(accumulate=2, offload=jo.Offload(mode, moments=m)), params, grads)[2]
        for m in (moments, "float32")
    )
    assert same_bits(compact["bias"], exact["bias"])
    assert all(0 < rms(compact[x] - exact[x]) < 0.06 * rms(exact[x]) for x in ("odd", "wide"))


def test_int8_is_stored_as_documented():
    grads = gradients(1)
    state = train(jo.adam(1.0, offload=jo.Offload(moments="int8")), random_tree(0), grads)[1]
    for leaf in ("odd", "wide"):
        g = np.asarray(grads[leaf][0])
        assert_close(read_moment(state.arrays, "mu", leaf), 0.1 * g, 4 / 127)
        assert_close(read_moment(state.arrays, "nu", leaf), 0.001 * g * g, 8 / 255)


@pytest.mark.parametrize(("remainder", "expected"), [("bfloat16", 4.25), ("int8", 3.25)])
def test_the_bytes_of_int8_moments_and_a_master(remainder, expected):
    tx = jo.adamw(1e-3, offload=jo.Offload(moments="int8", remainder=remainder))
    for shape in [(4096, 4096), (768, 50257)]:
        state = jo.abstract_state(tx, jax.ShapeDtypeStruct(shape, jnp.bfloat16))
        nbytes = sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(state))
        assert nbytes / np.prod(shape) == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize("moments", COMPACT)
@pytest.mark.parametrize("outlier", [1e3, 1e6])
def test_an_outlier_spares_its_neighbours(outlier, moments):
    grads = np.array(gradients(1500, WIDE)["w"])
    grads[..., ::32] *= outlier
    compact, exact = directions(moments, grads), directions("float32", grads)
    assert abs(compact).max() <= BOUND
    kept = rms(compact[500:, :, 1:32]) / rms(exact[500:, :, 1:32])
    assert 0.8 < kept < (1.25 if outlier == 1e3 else 2.0)


@pytest.mark.parametrize("moments", COMPACT)
@pytest.mark.parametrize("scale", [1e-7, 1e-12])
def test_tiny_gradients_keep_their_steps(scale, moments):
    grads = gradients(200, WIDE, scale=scale)
    compact, exact = (
        train(jo.scale_by_adam(eps=0.0, offload=jo.Offload(moments=m)), at(grads, 0), grads)[2]["w"]
        for m in (moments, "float32")
    )
    assert abs(compact).max() <= BOUND
    assert rms(compact - exact) < 0.15 * rms(exact)


@pytest.mark.parametrize("moments", COMPACT)
def test_the_second_moment_neither_stalls_nor_dies(moments):
    grads = np.array(gradients(1120, WIDE)["w"])
    grads[100:1100, ::2] = 0  # whole groups,
    grads[100:1100, 1::4, ::2] = 0  # and elements among busy neighbours
    tx = jo.scale_by_adam(offload=jo.Offload(moments=moments))
    params, idle = {"w": jnp.zeros((64, 64))}, {"w": jnp.asarray(grads[:1100])}
    v = np.asarray(
        jo.convert_state(optax.scale_by_adam(), train(tx, params, idle)[1], params).nu["w"]
    )
    exact = np.asarray(train(optax.scale_by_adam(), params, idle)[1].nu["w"])
    assert v.min() > 0
    for part in (np.s_[::2], np.s_[1::4, ::2], np.s_[3::4]):
        assert v[part].mean() == pytest.approx(exact[part].mean(), rel=0.03)
    assert abs(directions(moments, grads)).max() <= BOUND


@modes("pinned", "cpu")
def test_a_group_recovers_from_a_square_that_overflows(mode):
    grads = np.ones((200, 64, 64), np.float32)
    grads[0, 0, 0] = 1e25
    tx = jo.scale_by_adam(b1=0.5, b2=0.5, offload=jo.Offload(mode, moments="int8"))
    assert_close(train(tx, grads[1], grads)[2][-1], grads[1], 0.1)


def assert_unbiased(samples, expected):
    """Within four standard errors, with some rounding to be unbiased about."""
    samples = np.asarray(samples, np.float64).ravel()
    assert samples.std() > 0
    assert abs(samples.mean() - expected) < 4 * samples.std() / np.sqrt(samples.size)


@pytest.mark.parametrize("moments", COMPACT)
@pytest.mark.parametrize("g", [0.003, -0.41])
def test_rounding_of_moments_is_unbiased(g, moments):
    grads = jnp.full((512, 512), g).at[:, ::32].set(1.0)
    tx = jo.scale_by_adam(offload=jo.Offload(moments=moments))
    state = jo.convert_state(optax.scale_by_adam(), tx.update(grads, tx.init(grads))[1], grads)
    others = np.arange(512) % 32 > 0
    assert_unbiased(np.asarray(state.mu)[:, others], 0.1 * g)
    assert_unbiased(np.asarray(state.nu)[:, others], 0.001 * g * g)


@pytest.mark.slow
@modes()
@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("remainder", ["bfloat16", "int8", None])
@pytest.mark.parametrize("start", [1.0, 2**-17])  # the second is subnormal in float16
def test_small_steps_add_up_without_a_float32_remainder(start, remainder, dtype, mode):
    params, grads = {"w": jnp.full((64, 64), start, dtype)}, {"w": jnp.ones((300, 64, 64), dtype)}
    rate = 1.1e-4 * start
    new, state, _ = train(
        jo.adam(rate, offload=jo.Offload(mode, remainder=remainder)), params, grads
    )
    expected = train(optax.adam(rate), as_float32(params), as_float32(grads))[0]["w"][0, 0]
    master = np.asarray(jo.master_params(state, new)["w"], np.float64)
    assert abs(master.mean() - float(expected)) < 4 * master.std() / 64 + 1e-5 * start
    assert master.std() > 0


def spacing(weights):
    """Away from zero, or that of the smallest normal number."""
    info, magnitude = jnp.finfo(weights.dtype), abs(np.float64(weights))
    return 2.0 ** np.floor(np.log2(np.maximum(magnitude, float(info.tiny)))) * float(info.eps)


@modes()
@pytest.mark.parametrize("dtype", HALVES)
def test_an_int8_remainder_is_stored_as_documented(dtype, mode):
    rng = np.random.default_rng(0)
    params = jnp.asarray(rng.standard_normal(4099) * 2.0 ** rng.integers(-20, 4, 4099), dtype)
    params, grads = params.at[:3].set(jnp.array([0, 1, jnp.inf], dtype)), jnp.ones(4099, dtype)
    tx = jo.lion(1e-3, weight_decay=0.0, offload=jo.Offload(mode, remainder="int8"))
    new, state = jo.apply_gradients(tx, grads, tx.init(params), params)
    codes, new = np.asarray(state.arrays["remainder_int8"]).view(np.int8), np.asarray(new)
    assert codes[2] == 0
    finite = np.isfinite(new)
    exact = np.float64(np.float32(params) - np.float32(1e-3))[finite] - np.float64(new[finite])
    wanted = np.clip(exact / spacing(new[finite]) * 254, -127, 127)
    assert abs(codes[finite] - wanted).max() < 1
    assert_unbiased(codes[finite] - wanted, 0)
    master = np.float64(new[finite]) + codes[finite] * spacing(new[finite]) / 254
    np.testing.assert_allclose(np.asarray(jo.master_params(state, new))[finite], master, rtol=2e-7)


def test_an_int8_remainder_saturates_where_the_update_is_too_coarse():
    """The update is rounded to -1, which takes the weight to zero."""
    tx = jo.lion(1 + 2.0**-20, weight_decay=0.0, offload=jo.Offload(remainder="int8"))
    params = jnp.ones(4, jnp.bfloat16)
    new, state = jo.apply_gradients(tx, params, tx.init(params), params)
    assert not new.any()
    assert np.asarray(state.arrays["remainder_int8"]).view(np.int8).tolist() == [-127] * 4


def test_an_int8_remainder_needs_the_weights_to_be_converted():
    tx, params = jo.adam(0.1, offload=jo.Offload(remainder="int8")), jnp.ones(4, jnp.bfloat16)
    with pytest.raises(TypeError, match="not only their shapes"):
        jo.convert_state(jo.adam(0.1), tx.init(params), jax.eval_shape(lambda: params))


@modes()
def test_bfloat16_sums_keep_what_is_under_their_spacing_with_new_noise_each_time(mode):
    grads = jnp.full((65, 64, 64), 2.0**-10).at[0].set(1.0)
    tx = jo.adam(0.1, accumulate=100, offload=jo.Offload(mode, sums="bfloat16"))
    sums = np.asarray(train(tx, grads[0], grads)[1].arrays["sum_bfloat16"]).view(jnp.bfloat16)
    steps = (np.float64(sums) - 1) * 128  # each of 64 is taken one time in eight
    assert_unbiased(steps, 8)
    assert steps.var() == pytest.approx(64 * 1 / 8 * 7 / 8, rel=0.1)


def test_bfloat16_sums_give_nearly_the_same_step_and_convert_between_calls():
    exact, rounded = (
        jo.adam(0.1, eps=1.0, accumulate=4, offload=jo.Offload(sums=x))
        for x in ("float32", "bfloat16")
    )
    params, grads = random_tree(0), gradients(4)
    expected = train(optax.MultiSteps(optax.adam(0.1, eps=1.0), 4), params, grads)[2]
    for first, second in ((exact, rounded), (rounded, exact)):
        state = jo.convert_state(second, train(first, params, at(grads, slice(2)))[1], params)
        actual = train(second, params, at(grads, slice(2, 4)), state)[2]
        assert_close(at(actual, -1), at(expected, -1), 0.02)


def test_noise_follows_the_seed():
    def run(seed):
        tx = jo.adam(0.1, offload=jo.Offload(moments="bfloat16", seed=seed))
        return train(tx, random_tree(0), gradients(3))[0]

    assert same_bits(run(1), run(1))
    assert not same_bits(run(1), run(2))

"""Attention's kernels and the delta rule, against NumPy. On a CPU, XLA stands in for cuDNN."""

import dataclasses
import functools
from unittest import mock

import hypothesis
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from budgets import memory_for
from helpers import ON_GPU
from hypothesis import strategies as st

import jax_offload as jo
from jax_offload.finetune.models import delta_rule, kernels
from jax_offload.finetune.models.kernels import Kernel, Sight
from jax_offload.finetune.models.parts import Places

ROWS, CONTEXT, HEADS, KV_HEADS, WIDTH = 6, 6, 8, 4, 8


def reference(q, k, v, examples, window):
    q, k, v = (np.repeat(np.float32(x), HEADS // x.shape[2], axis=2) for x in (q, k, v))
    seen = np.tri(CONTEXT) - np.tri(CONTEXT, k=-window)
    seen = seen * (examples[:, :, None] == examples[:, None])[:, None]
    odds = np.exp(0.3 * np.einsum("bthd,bshd->bhts", q, k)) * seen
    return np.einsum("bhts,bshd->bthd", odds / odds.sum(-1, keepdims=True), v)


@pytest.mark.parametrize(("packed", "window"), [(False, 6), (False, 2), (True, 3)])
@pytest.mark.parametrize(
    ("room", "rows", "heads"), [(None, 6, 8), (40, 3, 8), (7, 1, 4), (1, 1, 2)]
)
def test_cudnn_is_called_whole_or_in_deterministic_parts(
    room, rows, heads, packed, window, monkeypatch
):
    def spy(q, k, v, *, implementation, **others):
        calls.append(q.shape)
        assert others["mask"] is None or others["local_window_size"] is None
        return attend(*map(jnp.float32, (q, k, v)), **others)

    rng, attend, calls = np.random.default_rng(0), jax.nn.dot_product_attention, []
    qkv = [
        rng.standard_normal((ROWS, CONTEXT, n, WIDTH)).astype(jnp.bfloat16)
        for n in (HEADS, KV_HEADS, KV_HEADS)
    ]
    examples = np.sort(rng.integers(1 + 2 * packed, size=(ROWS, CONTEXT)))
    monkeypatch.setattr(kernels, "MOST_SCORES", (room or 1) * CONTEXT**2)

    @jax.jit
    def attention(qkv):
        sight = Sight(window, Places.packed(examples).starts if packed else None)
        return Kernel(9.0, deterministic=bool(room))(*qkv, 0.3, sight)

    with mock.patch("jax.nn.dot_product_attention", spy):
        found = attention(qkv)
    assert calls == [(rows, CONTEXT, heads, WIDTH)]
    np.testing.assert_allclose(found, reference(*qkv, examples, window), atol=1e-5)


@hypothesis.given(seed=st.integers(0, 99), most=st.integers(1, CONTEXT))
def test_cudnn_is_given_each_examples_offset_and_size(seed, most):
    def one_by_one(q, k, v, *, q_seqlen, kv_seqlen, q_offsets, kv_offsets, scale, mask_type):
        assert q_seqlen is kv_seqlen and q_offsets is kv_offsets and "CAUSAL" in mask_type.name
        assert q_offsets.shape == (ROWS, most + 2) and (q_offsets[:, -1] == -1).all()
        assert ((q_offsets[:, :-1] == -1) == (q_seqlen == -1)).all()
        y = np.full(q.shape, np.nan, np.float32)
        for row, example in np.argwhere(q_seqlen != -1):
            first = int(q_offsets[row, example])
            at = row, slice(first, first + int(q_seqlen[row, example]))
            parts = (np.float32(x)[at] for x in (q, k, v))
            y[at] = jax.nn.dot_product_attention(*parts, scale=scale, is_causal=True)
        return y

    rng = np.random.default_rng(seed)
    qkv = [jnp.bfloat16(rng.normal(size=(ROWS, CONTEXT, n, WIDTH))) for n in (HEADS, 2, 2)]
    examples = np.sort(rng.integers(1, most + 2, size=(ROWS, CONTEXT))) % (most + 1)  # 0 pads
    with mock.patch.object(kernels.cudnn, "dot_product_attention", one_by_one):
        sight = Sight(None, Places.packed(examples).starts)
        found = Kernel(9.0, most_examples=most)(*qkv, 0.3, sight)
    np.testing.assert_allclose(
        found, reference(*qkv, examples, CONTEXT), atol=5e-3 if ON_GPU else 1e-5
    )


@pytest.mark.parametrize(
    ("kernel", "width", "context", "packed", "fuses"),
    [
        (Kernel(7.5), 128, 64, False, False),
        (Kernel(8.6), 128, 64, True, True),
        (Kernel(8.6), 256, 64, False, False),
        (Kernel(9.0), 256, 64, True, True),
        (Kernel(9.0), 512, 64, False, False),
        (Kernel(9.0), 128, 63, True, False),
        (Kernel(10.0), 128, 64, True, True),
        (Kernel(10.0, deterministic=True), 128, 64, True, False),
    ],
)
def test_cudnn_is_asked_only_for_what_the_card_has(kernel, width, context, packed, fuses):
    assert kernel.fuses(width, context, packed) == fuses


@pytest.mark.gpu
@pytest.mark.parametrize("deterministic", [False, True])
@pytest.mark.parametrize(("packed", "window"), [(False, None), (False, 100), (True, 100)])
@pytest.mark.parametrize("width", [96, 256])
def test_cudnn_gives_xlas_results_and_gradients(width, packed, window, deterministic):
    rng = np.random.default_rng(0)
    q, k, v, weights = (jnp.bfloat16(rng.normal(size=(2, 512, n, width))) for n in (4, 2, 2, 4))
    starts = Places.packed(np.sort(rng.integers(4, size=(2, 512)))).starts if packed else None

    def run(kernel):
        y, pullback = jax.vjp(lambda *qkv: kernel(*qkv, 0.05, Sight(window, starts)), q, k, v)
        return [x.astype(jnp.float32) for x in (y, *pullback(weights))]

    ours = Kernel.of(jax.devices()[0], deterministic)
    options = {"xla_gpu_deterministic_ops": deterministic}
    compiled = jax.jit(run, static_argnums=0, compiler_options=options)
    for found, expected in zip(compiled(ours), compiled(Kernel()), strict=True):
        assert np.linalg.norm(found - expected) < 0.02 * np.linalg.norm(expected)


@pytest.mark.gpu
@pytest.mark.parametrize("is_tight", [False, True])
@pytest.mark.parametrize(
    ("width", "context", "most"), [(128, 1024, 9), (64, 510, 63), (96, 256, 2)]
)
def test_so_does_it_by_offsets_and_in_tiles(width, context, most, is_tight):
    rng = np.random.default_rng(0)
    qkv = [jnp.bfloat16(rng.normal(size=(4, context, n, width))) for n in (8, 2, 2)]
    examples = np.sort(rng.integers(most + 1, size=(4, context)))
    examples[1], examples[2] = 1, np.minimum(np.arange(context), most)  # one, and single tokens
    weights = rng.normal(size=qkv[0].shape).astype(np.float32)

    def gradient(kernel):
        def loss(qkv, examples, weights):
            y = kernel(*qkv, 0.05, Sight(None, Places.packed(examples).starts))
            return jnp.sum(y * weights), y

        return jax.grad(loss, has_aux=True)

    kernel = dataclasses.replace(Kernel.of(jax.devices()[0]), most_examples=most)
    if not kernel.takes_offsets(width):
        pytest.skip("needs Hopper")
    args = qkv, examples, weights
    ours = jo.jit(
        gradient(kernel), memory=memory_for(0.25, gradient(kernel), args) if is_tight else None
    )
    assert f"max_seg_per_batch\\22: {most + 1}" in ours.lower(*args).as_text()
    jnp.full(1 << 29, 255, "uint8").block_until_ready().delete()  # NaNs in the scratch memory
    pairs = map(jax.tree.leaves, (ours(*args), jax.jit(gradient(Kernel()))(*args)))
    for found, expected in zip(*pairs, strict=True):
        found, expected = np.float32(found), np.float32(expected)
        for row in range(4):
            assert np.linalg.norm((found - expected)[row]) < 0.02 * np.linalg.norm(expected[row])


def token_by_token(q, k, v, decay, rate, examples):
    y = np.zeros(v.shape)
    for row, head in np.ndindex(len(q), q.shape[2]):
        for t in range(q.shape[1]):
            if t == 0 or examples[row, t] != examples[row, t - 1]:
                state = np.zeros((q.shape[-1], v.shape[-1]))
            at = row, t, head
            state *= np.exp(decay[at])
            state += np.outer(k[at], rate[at] * (v[at] - k[at] @ state))
            y[at] = q[at] @ state
    return y


@functools.partial(jax.jit, static_argnums=0)
def in_chunks(dtype, q, k, v, decay, rate, examples):
    q, k, v = (x.astype(dtype) for x in (q, k, v))
    state, starts = jnp.zeros((2, 2, 4, 3)), Places.packed(examples).starts
    return delta_rule.gated_delta_rule(q, k, v, decay, rate, state, starts)[0].astype(jnp.float32)


@hypothesis.given(
    seed=st.integers(0, 99),
    count=st.sampled_from([1, 4, 50]),
    speed=st.sampled_from([0, 0.1, 100]),
    variety=st.sampled_from([0, 1]),
)
@hypothesis.example(seed=0, count=1, speed=0, variety=0)  # where a power series would cancel
def test_the_delta_rule_in_chunks_is_the_recurrence(seed, count, speed, variety):
    rng, shape = np.random.default_rng(seed), (2, 150, 2)
    q, k = 1 + 3 * variety * rng.normal(size=(2, *shape, 4))
    q, k = (x / np.linalg.norm(x, axis=-1, keepdims=True) for x in (q, k))
    inputs = q, k, rng.normal(size=(*shape, 3)), -speed * rng.random(shape), rng.random(shape)
    examples = np.sort(rng.integers(count, size=shape[:2]))
    expected = token_by_token(*inputs, examples)
    np.testing.assert_allclose(in_chunks(jnp.float32, *inputs, examples), expected, atol=5e-4)
    error = in_chunks(jnp.bfloat16, *inputs, examples) - expected
    assert np.linalg.norm(error) < 0.02 * np.linalg.norm(expected)

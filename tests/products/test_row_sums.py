"""Half-precision rows that are added to a table give NumPy's exact sums, rounded once."""

import re

import h100
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax.sharding import AxisType

import jax_offload as jo
from jax_offload._products import row_sums

AXES = jax.lax.ScatterDimensionNumbers((2,), (0,), (0,))


@pytest.fixture(autouse=True, scope="module")
def _as_on_a_gpu():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(row_sums, "can_call_a_kernel", lambda _: True)
        yield


@pytest.mark.every_jax
@settings(max_examples=24, deadline=None, derandomize=True)
@given(
    length=st.sampled_from([1, 5, 100, 700]),
    mode=st.sampled_from(["drop", "clip"]),
    index=st.sampled_from(["int32", "int8", "uint8", "uint32"]),
    dtype=st.sampled_from(["bfloat16", "float16"]),
)
def test_any_rows_are_added_as_numpy_adds_them(length, mode, index, dtype):
    """The numbers are small and whole, so no sum is rounded."""
    rng = np.random.default_rng(0)
    at = rng.integers(-3, length + 3, (2, 150)).astype(index)  # some are outside the table
    table, rows = rng.integers(-2, 3, (length, 3)), rng.integers(-2, 3, (*at.shape, 3))
    expected, wide = table.copy(), at.astype(np.int64)
    is_used = ((wide >= 0) & (wide < length)) | (mode == "clip")
    np.add.at(expected, wide.clip(0, length - 1)[is_used], rows[is_used])
    step = jo.jit(lambda *args: jax.lax.scatter_add(*args, AXES, mode=mode))
    actual = step(jnp.asarray(table, dtype), at[..., None], jnp.asarray(rows, dtype))
    assert actual.dtype == dtype
    np.testing.assert_array_equal(np.float32(actual), expected)


def gradient(table, tokens):
    return jax.grad(lambda table: table[tokens].astype(jnp.float32).sum())(table)


@pytest.mark.parametrize("kind", [None, AxisType.Auto, AxisType.Explicit])
@pytest.mark.parametrize("length", [8, 4096])
def test_a_common_token_keeps_all_of_its_gradient(length, kind):
    """In bfloat16, a sum of ones stops at 256."""
    tokens = np.int32([3] * 1024 + [5] * 2).reshape(2, -1)
    with jax.set_mesh(kind and jax.make_mesh((1,), ("x",), (kind,))):
        actual = jo.jit(gradient)(jnp.ones((length, 4), "bfloat16"), tokens)
    counts = np.bincount(tokens.ravel(), minlength=length)
    np.testing.assert_array_equal(np.float32(actual), np.tile(counts[:, None], 4))


@pytest.mark.compiled
def test_on_an_h100_the_sums_take_no_float32_copy_of_a_large_table():
    table, tokens = h100.shaped((131072, 1024), "bfloat16"), h100.shaped((2, 2048), "int32")
    compiled = jo.jit(gradient).lower(table, tokens).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 1.1 * 4 * 4096 * 1024
    (scatter,) = re.findall(r"= bf16\S* scatter\(.*", compiled.as_text())
    assert "unique_indices=true" in scatter

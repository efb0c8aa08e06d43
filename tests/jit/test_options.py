"""Which steps XLA tunes under `jo.jit`, and what happens where it cannot."""

from unittest import mock

import jax
import jax.numpy as jnp
import pytest

import jax_offload as jo
from jax_offload._transforms import jit_options


def is_tuned(function, *args, **given):
    return jit_options.gains_by_tuning(jax.make_jaxpr(function)(*args), given)


@pytest.mark.parametrize(
    ("dtype", "columns", "expected"),
    [("float32", 512, True), ("float32", 128, False), ("bfloat16", 512, False)],
)
def test_only_large_float32_products_are_tuned(dtype, columns, expected):
    x, layers = jnp.ones((512, 512), dtype), jnp.ones((2, 512, columns), dtype)
    assert is_tuned(lambda x, layers: jax.lax.map(x.dot, layers), x, layers) == expected
    assert not is_tuned(jnp.dot, x, layers[0], xla_gpu_autotune_level=2)


@pytest.mark.parametrize(("optimizer", "expected"), [(jo.muon, True), (jo.adamw, False)])
def test_muon_is_tuned(optimizer, expected):
    tx, w = optimizer(0.1), jnp.ones((8, 8), "bfloat16")
    assert is_tuned(tx.update, w, tx.init(w), w) == expected


def test_a_step_that_cannot_be_tuned_is_compiled_untuned():
    error = jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Out of memory\nin a long program")
    lowered = mock.Mock(**{"compile.side_effect": [error, "the program"]})
    with pytest.warns(jo.OffloadWarning, match="could not tune.*Out of memory$"):
        assert jit_options.tuned_if_possible(lowered) == "the program"
    lowered.compile.assert_called_with({"xla_gpu_autotune_level": 0})

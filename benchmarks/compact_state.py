"""What compact formats do to the held-out loss, with the model, text and seeds of clips.py."""

import dataclasses
import functools
import itertools
from collections.abc import Callable
from typing import Any

import clips
import jax
import numpy as np
import optax
import transformer
from harness import Table
from training import OPTIONS

import jax_offload as jo

MODEL = dataclasses.replace(clips.MODEL, param_dtype="bfloat16")
_STACKED = {"embed": None, "layers": optax.contrib.MuonDimensionNumbers(1, 2)}
# Each one's highest rate, and the optimizer.
RULES: dict[str, tuple[float, Callable[..., optax.GradientTransformation]]] = {
    "AdamW": (2e-3, functools.partial(jo.adamw, b2=0.95, weight_decay=0.1)),
    "Lion": (3e-4, functools.partial(jo.lion, weight_decay=0.6)),
    "Muon": (
        2e-3,
        functools.partial(
            jo.muon, weight_decay=0.1, consistent_rms=0.2, muon_weight_dimension_numbers=_STACKED
        ),
    ),
}
# Every mode gives the same bits, and this one is the quickest.
FORMATS = {
    "float32": jo.Offload("off"),
    "int8 moments and remainder": jo.Offload("off", moments="int8", remainder="int8"),
    "int8 moments alone": jo.Offload("off", moments="int8", remainder=None),
}


@jax.jit(static_argnums=(0, 1, 2), compiler_options=OPTIONS)
def train(
    model: transformer.Model, rule: str, form: str, params: Any, batches: Any, held_out: Any
) -> jax.Array:
    peak, make = RULES[rule]
    rate = transformer.schedule(peak, len(batches))
    tx = make(rate, max_grad_norm=clips.MAX_NORM, offload=FORMATS[form])

    def step(carry: Any, batch: jax.Array) -> Any:
        params, state = carry
        grads = jax.grad(clips.loss, 1)(model, params, batch)
        return jo.apply_gradients(tx, grads, state, params), None

    (params, _), _ = jax.lax.scan(step, (params, tx.init(params)), batches)
    return jax.lax.map(lambda x: clips.loss(model, params, x), held_out).mean()


def compact_state(model: transformer.Model = MODEL, steps: int = clips.STEPS) -> None:
    batches, held_out = clips.text(model, steps)
    title = f"Held-out loss of {model.size / 1e6:.1f} M parameters in bfloat16"
    table = Table(title, "Optimizer", "Seed", *FORMATS)
    for seed, rule in itertools.product(clips.SEEDS, RULES):
        given = model.init(seed), np.random.default_rng(seed).permutation(batches), held_out
        exact, *others = (train(model, rule, form, *given) for form in FORMATS)
        table.row(rule, seed, f"{exact:.4f}", *(f"{x:.4f} ({x / exact - 1:+.2%})" for x in others))

"""KerasHub's Llama in Keras's `fit` with us, beside itself with Keras's AdamW."""

import gc
import statistics
import time
from collections.abc import Sequence
from typing import Any

import jax_offload as jo
from jax_offload.integrations.keras import AdamW, offload  # first, since it chooses the backend

# isort: split
import h100
import jax
import keras
import keras_hub
import link
import numpy as np
from harness import CARD_BYTES, HOST_BYTES, Table, deepest, peak_resident_bytes

CONTEXT, VOCABULARY = 1024, 32000
INT8, STATE_BYTES = jo.Offload(moments="int8"), 2.25  # for each parameter
WARM_UP = 3  # epochs


def _model(way: str, layers: int, width: int) -> keras.Model:
    """With float32 variables. At a width of 4096 the layers are those of Llama 3 8B."""
    heads = width // 128
    backbone = keras_hub.models.LlamaBackbone(
        VOCABULARY, layers, heads, width, 7 * width // 2, max(1, heads // 4), dtype="mixed_bfloat16"
    )
    model = keras_hub.models.LlamaCausalLM(backbone)
    optimizer = AdamW(1e-5, offload=INT8) if way == "ours" else keras.optimizers.AdamW(1e-5)
    model.compile(optimizer=optimizer)
    return model


def _batch(tokens: int) -> tuple[Any, np.ndarray]:
    ids = np.random.default_rng(0).integers(VOCABULARY, size=(tokens // CONTEXT, CONTEXT + 1))
    ids = ids.astype(np.int32)
    return {"token_ids": ids[:, :-1], "padding_mask": np.ones_like(ids[:, 1:])}, ids[:, 1:]


def _abstract(way: str, layers: int, width: int, tokens: int) -> tuple[keras.Model, Any]:
    """A model that holds no array, and the arguments of its step as shapes on an H100."""
    models, batch = [], _batch(tokens)

    def build() -> Any:
        models.append(model := _model(way, layers, width))
        model._symbolic_build(data_batch=batch)
        return model._get_jax_state(True, True, True, True, purge_model_variables=True)

    shapes = jax.eval_shape(build)
    return models[0], h100.like((shapes, batch))


def _parameters(layers: int, width: int) -> int:
    one, two = (_abstract("Keras", n, width, CONTEXT)[0].count_params() for n in (1, 2))
    return one + (layers - 1) * (two - one)


def _compiled_bytes(layers: int, width: int, tokens: int) -> int:
    """Of Keras's own step. XLA rematerialises what it must, as it does for Keras's users."""
    with h100.with_cudnn():
        model, args = _abstract("Keras", layers, width, tokens)
        return jo.explain(h100.compile(model.train_step, *args, donate=0)).device_bytes


def _schedule(layers: int, width: int, tokens: int) -> jo.Schedule:
    with h100.with_cudnn(), h100.memories():
        model, args = _abstract("ours", layers, width, tokens)
        budget = {"memory": int(CARD_BYTES), "host_memory": HOST_BYTES}
        return jo.jit(model.train_step, donate_argnums=0, **budget).plan(*args)


def keras_largest(width: int = 4096, tokens: int = 4096) -> None:
    """Compiled for an H100. Ours is the largest whose weights and state can be loaded."""
    title = f"The largest Llama in {CARD_BYTES / 1e9:.1f} GB, at {tokens:,} tokens a step"
    columns = "Way", "Layers", "G parameters", "Device GB", "Host GB", "Over Keras's"
    table = Table(title, *columns)
    layers, nbytes = deepest(lambda n: _compiled_bytes(n, width, tokens))
    theirs = _parameters(layers, width)
    table.row("Keras", layers, f"{theirs / 1e9:.2f}", f"{nbytes / 1e9:.1f}", "", "1.00")
    # Under keras.device("cpu") the host holds both, until the first step moves some to the card.
    layers, _ = deepest(lambda n: (4 + STATE_BYTES) * _parameters(n, width), HOST_BYTES)
    ours, schedule = _parameters(layers, width), _schedule(layers, width, tokens)
    sizes = (f"{x / 1e9:.1f}" for x in (schedule.device_bytes, schedule.host_bytes))
    table.row("ours", layers, f"{ours / 1e9:.2f}", *sizes, f"{ours / theirs:.2f}")
    print(f"\n{schedule}")


def _fit(
    way: str, layers: int, width: int, tokens: int, epochs: int, steps: int
) -> tuple[list[float], float]:
    """Keras's own loop on one batch: each epoch's loss, and a step of the median epoch."""
    keras.backend.clear_session()
    gc.collect()
    keras.utils.set_random_seed(0)
    is_large = 4 * _parameters(layers, width) > CARD_BYTES / 2
    with keras.device("cpu" if is_large else jax.devices()[0]):
        model = _model(way, layers, width)
    model, times = offload(model) if way == "ours" else model, []
    timer = keras.callbacks.LambdaCallback(
        on_epoch_end=lambda *_: times.append(time.perf_counter())
    )
    # KerasHub's own `fit` only adds preprocessing, for which it needs TensorFlow or Grain.
    data = jax.tree.map(lambda x: np.tile(x, (steps, 1)), _batch(tokens))
    history = keras.Model.fit(model, *data, tokens // CONTEXT, epochs, 0, [timer], shuffle=False)
    return history.history["loss"], statistics.median(np.diff(times)[WARM_UP:]) / steps


def keras_trains(
    cases: Sequence[tuple[str, int]] = (("ours", 81),),
    width: int = 4096,
    tokens: int = 4096,
    epochs: int = 10,
    steps: int = 1,  # in an epoch
) -> dict[str, float]:
    """The default is a little under what `keras_largest` finds, for the process's own memory."""
    columns = "Way", "Layers", "G parameters", "s", "Losses", "Link GB/s"
    title = f"{epochs * steps} steps on one batch of {tokens:,} tokens"
    table, seconds = Table(title, *columns), {}
    for way, layers in cases:
        losses, seconds[way] = _fit(way, layers, width, tokens, epochs, steps)
        size, listed = _parameters(layers, width) / 1e9, ", ".join(f"{x:.3f}" for x in losses)
        table.row(way, layers, f"{size:.2f}", f"{seconds[way]:.3f}", listed, link.measure())
    print(f"\nThe process held at most {peak_resident_bytes() / 1e9:.1f} GB of host memory.")
    return seconds


def keras_speed(layers: int = 4, width: int = 4096, tokens: int = 32768) -> None:
    """At an epoch's end Keras waits and visits every variable, so an epoch has several steps."""
    seconds = keras_trains([("Keras", layers), ("ours", layers)], width, tokens, 8, 8)
    print(f"\nOur step takes {seconds['ours'] / seconds['Keras']:.3f} of the time of Keras's.")

"""Tunix's trainer with us, beside itself with optax and a float32 master."""

import gc
import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any

import h100
import jax
import jax.numpy as jnp
import link
import numpy as np
import optax
import with_tunix
from flax import nnx
from harness import Table
from tunix.models.llama3 import model as llama
from tunix.sft import peft_trainer

import jax_offload as jo

CONTEXT, VOCABULARY, CARD_BYTES = 1024, 32000, 0.9 * h100.DEVICE["device_memory_size"]
COMPACT = jo.Offload(moments="int8", remainder="bfloat16")


def _with_master(tx: optax.GradientTransformation) -> optax.GradientTransformation:
    def init(params: Any) -> Any:
        master = optax.tree.cast(params, jnp.float32)
        return master, tx.init(master)

    def update(grads: Any, state: Any, params: Any) -> Any:
        updates, inner = tx.update(optax.tree.cast(grads, jnp.float32), state[1], state[0])
        master = optax.apply_updates(state[0], updates)
        return optax.tree.sub(master, params), (master, inner)

    return optax.GradientTransformation(init, update)


WAYS = {
    "optax": (peft_trainer.PeftTrainer, _with_master(optax.adamw(1e-5))),
    "ours": (with_tunix.Trainer, jo.adamw(1e-5, offload=COMPACT)),
}


def _model(layers: int, width: int) -> nnx.Module:
    """Its shapes, in bfloat16. At a width of 4096 the layers are those of Llama 3 8B."""
    heads, remat = width // 128, llama.RematConfig.DECODER
    sizes = layers, VOCABULARY, width, 7 * width // 2, heads, 128, max(1, heads // 4)
    config = llama.ModelConfig(*sizes, 500_000, 1e-5, remat_config=remat)
    return jax.tree.map(
        lambda x: x.update(dtype=jnp.bfloat16),
        jax.eval_shape(lambda: llama.Llama3(config, rngs=nnx.Rngs(0))),
    )


def _inputs(tokens: jax.Array) -> dict[str, jax.Array]:
    return {
        "input_tokens": tokens,
        "input_mask": jnp.ones_like(tokens),
        "positions": jnp.broadcast_to(jnp.arange(CONTEXT), tokens.shape),
        "attention_mask": jnp.broadcast_to(jnp.tri(CONTEXT, dtype=bool), (*tokens.shape, CONTEXT)),
    }


def _trainer(way: str, model: nnx.Module) -> peft_trainer.PeftTrainer:
    make, tx = WAYS[way]
    config = peft_trainer.TrainingConfig(eval_every_n_steps=1000)
    return make(model, tx, config).with_gen_model_input_fn(_inputs)


def _compiled_bytes(way: str, shapes: nnx.Module, tokens: int) -> int:
    trainer, tx, model = (
        _trainer(way, nnx.Linear(1, 1, rngs=nnx.Rngs(0))),
        WAYS[way][1],
        h100.like(shapes),
    )
    state = h100.state_for(tx, nnx.state(model, nnx.Param))
    optimizer = nnx.Optimizer(model, tx._replace(init=lambda _: state), wrt=nnx.Param)
    batch = h100.shaped((tokens // CONTEXT, CONTEXT), "int32")
    step = trainer.jit_train_and_eval_step()[0].func
    lowered = step.lower(model, optimizer, trainer.grad_accumulator, batch, True)
    return jo.explain(lowered.compile(h100.OPTIONS)).device_bytes


def _deepest(nbytes: Callable[[int], int]) -> tuple[int, int]:
    """The layers that fit, by a line through two depths and then by trying, and their bytes."""
    few, more = nbytes(4), nbytes(8)
    layers = 4 + int(4 * (CARD_BYTES - few) / (more - few))
    while (found := nbytes(layers)) > CARD_BYTES:
        layers -= 1 + int(4 * (found - CARD_BYTES) / (more - few))
    return layers, found


def _random(shapes: nnx.Module) -> nnx.Module:
    gc.collect()
    key, device = jax.random.key(0, impl="rbg"), jax.devices()[0]
    return jax.tree.map(
        lambda x: jax.device_put(0.02 * jax.random.normal(key, x.shape, x.dtype), device), shapes
    )


def _seconds(way: str, shapes: nnx.Module, tokens: int, steps: int) -> float:
    """The median step of Tunix's own loop, after two to warm up."""
    model, times, rng = _random(shapes), [], np.random.default_rng(0)

    def batches() -> Any:
        for _ in range(steps + 3):
            jax.block_until_ready(nnx.state(model))
            times.append(time.perf_counter())
            yield rng.integers(VOCABULARY, size=(tokens // CONTEXT, CONTEXT), dtype=np.int32)

    _trainer(way, model).train(batches())
    return statistics.median(np.diff(times)[2:])


def tunix_largest(width: int = 4096, tokens: int = 4096) -> None:
    """Compiled for an H100."""
    title = f"The largest Llama in {CARD_BYTES / 1e9:.1f} GB, at {tokens:,} tokens a step"
    table, sizes = Table(title, "Way", "Layers", "G parameters", "Device GB", "Over optax"), {}
    for way in WAYS:
        layers, nbytes = _deepest(lambda n, way=way: _compiled_bytes(way, _model(n, width), tokens))
        sizes[way] = optax.tree.size(_model(layers, width))
        figures = sizes[way] / 1e9, nbytes / 1e9, sizes[way] / sizes["optax"]
        table.row(way, layers, *(f"{x:.2f}" for x in figures))


def tunix_trains(
    layers: Sequence[int] = (19, 83), width: int = 4096, tokens: int = 4096, steps: int = 6
) -> None:
    """The models that `tunix_largest` finds, on one batch, in a loop that never waits."""
    batch = np.random.default_rng(0).integers(VOCABULARY, size=(tokens // CONTEXT, CONTEXT))
    title = f"{steps} steps of {tokens:,} tokens"
    table = Table(title, "Way", "Layers", "G parameters", "First loss", "Last loss")
    for way, depth in zip(WAYS, layers, strict=True):
        shapes = _model(depth, width)
        size = optax.tree.size(shapes)
        losses = _losses(way, shapes, [batch.astype(np.int32)] * steps)
        table.row(way, depth, f"{size / 1e9:.2f}", f"{losses[0]:.4f}", f"{losses[-1]:.4f}")


def _losses(way: str, shapes: nnx.Module, batches: Sequence[np.ndarray]) -> Sequence[float]:
    trainer = _trainer(way, _random(shapes))
    trainer.train(batches)
    return trainer.metrics_logger.get_metric_history("", "loss", "train")


def tunix_speed(layers: int = 8, width: int = 4096, tokens: int = 32768) -> None:
    shapes = _model(layers, width)
    size, before = optax.tree.size(shapes), link.measure()
    seconds = {way: _seconds(way, shapes, tokens, 5) for way in WAYS}
    rates = link.mean(before, link.measure())
    table = Table(
        f"{size / 1e9:.2f} G parameters, {tokens:,} tokens; link {rates} GB/s",
        "Way",
        "s",
        "Over optax",
    )
    for way, took in seconds.items():
        table.row(way, f"{took:.3f}", f"{took / seconds['optax']:.3f}")

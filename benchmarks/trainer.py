"""Tunix's trainer with us, beside itself with optax and a float32 master."""

import gc
import itertools
import statistics
import time
from collections.abc import Iterator, Sequence
from typing import Any

import h100
import jax
import jax.numpy as jnp
import link
import numpy as np
import optax
from flax import nnx
from harness import CARD_BYTES, HOST_BYTES, Table, deepest, peak_resident_bytes
from tunix.models.llama3 import model as llama
from tunix.sft import peft_trainer

import jax_offload as jo
from jax_offload.integrations import tunix

CONTEXT, VOCABULARY = 1024, 32000
WARM_UP = 4  # steps: two may compile, and Tunix lets the host run two ahead
COMPACT, STATE_BYTES = jo.Offload(moments="int8", remainder="bfloat16"), 4.25  # for each parameter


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
    "ours": (tunix.PeftTrainer, jo.adamw(1e-5, offload=COMPACT)),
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


def _trainer(way: str, model: nnx.Module, **options: Any) -> peft_trainer.PeftTrainer:
    make, tx = WAYS[way]
    config = peft_trainer.TrainingConfig(eval_every_n_steps=1000)
    return make(model, tx, config, **options).with_gen_model_input_fn(_inputs)


def _lowered(way: str, shapes: nnx.Module, tokens: int) -> jax.stages.Lowered:
    budget = {"memory": int(CARD_BYTES), "host_memory": HOST_BYTES} if way == "ours" else {}
    trainer = _trainer(way, nnx.Linear(1, 1, rngs=nnx.Rngs(0)), **budget)
    tx, model = WAYS[way][1], h100.like(shapes)
    state = h100.state_for(tx, nnx.state(model, nnx.Param))
    optimizer = nnx.Optimizer(model, tx._replace(init=lambda _: state), wrt=nnx.Param)
    optimizer.step.set_value(h100.like(optimizer.step.get_value()))
    batch = h100.shaped((tokens // CONTEXT, CONTEXT), "int32")
    step = trainer.jit_train_and_eval_step()[0].func
    args = model, optimizer, h100.like(trainer.grad_accumulator), batch, h100.shaped((), "bool")
    with h100.memories():
        return getattr(step, "jitted", step).lower(*args)


def _random(shapes: nnx.Module) -> nnx.Module:
    """With ones for the norms' weights."""
    gc.collect()
    seeds = itertools.count()

    def leaf(x: jax.ShapeDtypeStruct) -> jax.Array:
        normal = jax.random.normal(jax.random.key(next(seeds), impl="rbg"), x.shape, x.dtype)
        values = 0.02 * normal if x.ndim > 1 else jnp.ones_like(normal)
        return jax.device_put(values, jax.devices()[0])

    return jax.tree.map(leaf, shapes)


def _train(way: str, shapes: nnx.Module, tokens: int, steps: int) -> tuple[np.ndarray, float]:
    """Tunix's own loop on one batch: its losses, and its median step once the queue is full."""
    batch = np.random.default_rng(0).integers(VOCABULARY, size=(tokens // CONTEXT, CONTEXT))
    trainer, times = _trainer(way, _random(shapes)), []
    # With no mesh Tunix leaves its counters uncommitted, and then compiles the step twice.
    for counter in (trainer.optimizer.step, trainer.grad_accumulator.denom):
        counter.set_value(jax.device_put(counter.get_value(), jax.devices()[0]))

    def batches() -> Iterator[np.ndarray]:
        for _ in range(steps):
            times.append(time.perf_counter())
            yield batch.astype(np.int32)

    trainer.train(batches())
    losses = trainer.metrics_logger.get_metric_history("", "loss", "train")
    return losses, statistics.median(np.diff(times)[WARM_UP:])


def tunix_largest(width: int = 4096, tokens: int = 4096) -> None:
    """Compiled for an H100. Ours is the largest whose state the host can hold when it is made."""

    def size(layers: int) -> int:
        return optax.tree.size(_model(layers, width))

    def with_optax(layers: int) -> int:
        lowered = _lowered("optax", _model(layers, width), tokens)
        return jo.explain(lowered.compile(h100.OPTIONS)).device_bytes

    title = f"The largest Llama in {CARD_BYTES / 1e9:.1f} GB, at {tokens:,} tokens a step"
    table = Table(title, "Way", "Layers", "G parameters", "Device GB", "Over optax")
    layers, nbytes = deepest(with_optax)
    table.row(
        "optax", layers, f"{(theirs := size(layers)) / 1e9:.2f}", f"{nbytes / 1e9:.2f}", "1.00"
    )
    layers, _ = deepest(lambda n: STATE_BYTES * size(n), HOST_BYTES)
    nbytes = jo.explain(_lowered("ours", _model(layers, width), tokens).compile()).device_bytes
    figures = size(layers) / 1e9, nbytes / 1e9, size(layers) / theirs
    table.row("ours", layers, *(f"{x:.2f}" for x in figures))


def tunix_trains(
    cases: Sequence[tuple[str, int]] = (("optax", 19), ("ours", 19), ("ours", 116)),
    width: int = 4096,
    tokens: int = 4096,
    steps: int = 10,
) -> None:
    """Ours also runs at optax's depth, to compare the losses. The deepest nearly fills the host."""
    columns = "Way", "Layers", "G parameters", "s", "Losses", "Link GB/s"
    table = Table(f"{steps} steps on one batch of {tokens:,} tokens", *columns)
    for way, layers in cases:
        shapes = _model(layers, width)
        losses, seconds = _train(way, shapes, tokens, steps)
        size, listed = optax.tree.size(shapes) / 1e9, ", ".join(f"{x:.3f}" for x in losses)
        table.row(way, layers, f"{size:.2f}", f"{seconds:.3f}", listed, link.measure())
    print(f"\nThe process held at most {peak_resident_bytes() / 1e9:.1f} GB of host memory.")


def tunix_speed(layers: int = 8, width: int = 4096, tokens: int = 32768) -> None:
    shapes = _model(layers, width)
    size, before = optax.tree.size(shapes), link.measure()
    seconds = {way: _train(way, shapes, tokens, 10)[1] for way in WAYS}
    rates = link.mean(before, link.measure())
    table = Table(
        f"{size / 1e9:.2f} G parameters, {tokens:,} tokens; link {rates} GB/s",
        "Way",
        "s",
        "Over optax",
    )
    for way, took in seconds.items():
        table.row(way, f"{took:.3f}", f"{took / seconds['optax']:.3f}")

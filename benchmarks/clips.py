"""What `clip_by_layer` does to the held-out loss, beside a global clip."""

import dataclasses
import itertools
import site
import sysconfig
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
import transformer
from harness import Table
from training import OPTIONS

import jax_offload as jo

MODEL = transformer.Model(
    512, 10, 256, head_width=64, scanned=True, fused_attention=True, one_hot=True
)
STEPS, ROWS, HELD_OUT_STEPS, SEEDS, MAX_NORM = 1526, 128, 32, (0, 1), 1.0
SPIKE_EVERY, SPIKE_SIZE = 50, 100
CLIPS = {
    "global": optax.clip_by_global_norm(MAX_NORM),
    "by layer": jo.clip_by_layer(MAX_NORM, layer_axes={"embed": None, "layers": 0}),
}


def text(model: transformer.Model, steps: int) -> list[np.ndarray]:
    """Batches of this Python's sources to train on, and of other files. No byte is used twice."""
    folders = {sysconfig.get_path("stdlib"), *site.getsitepackages()}
    paths = sorted({path for folder in folders for path in Path(folder).rglob("*.py")})
    files = list(dict.fromkeys(path.read_bytes() for path in paths if path.is_file()))
    found, rng = [], np.random.default_rng(0)
    for count, held_out in ((steps, False), (HELD_OUT_STEPS, True)):
        data = b"".join(x for i, x in enumerate(files) if (i % 20 == 0) == held_out)
        rows = np.frombuffer(data, np.uint8, len(data) - len(data) % (model.context + 1))
        rows = rng.permutation(rows.reshape(-1, model.context + 1))
        if len(rows) < count * ROWS:
            raise SystemExit("This Python has too little source. Install a large package or two.")
        found.append(rows[: count * ROWS].reshape(count, ROWS, -1))
    return found


def loss(model: transformer.Model, params: Any, batch: jax.Array) -> jax.Array:
    """With the stacked layers unrolled, which spares so small a model the copies of a scan."""
    stacks = {name: jnp.unstack(stack) for name, stack in params["layers"].items()}
    layers = [{name: stacks[name][i] for name in stacks} for i in range(model.layers)]
    unrolled = dataclasses.replace(model, scanned=False)
    return unrolled.loss(params | {"layers": layers}, batch.astype(jnp.int32))


@jax.jit(static_argnums=(0, 1), compiler_options=OPTIONS)
def train(
    model: transformer.Model, clip: str, params: Any, batches: Any, held_out: Any, spikes: bool
) -> tuple[jax.Array, jax.Array]:
    """The held-out loss, and the share of steps whose gradient was over the bound."""
    rate = transformer.schedule(2e-3, len(batches))
    tx = optax.chain(CLIPS[clip], optax.adamw(rate, b2=0.95, weight_decay=0.1))

    def noise(grads: Any, count: jax.Array) -> Any:
        draw = optax.tree.random_like(jax.random.key(count), grads)
        return optax.tree.scale(SPIKE_SIZE * optax.tree.norm(grads) / optax.tree.norm(draw), draw)

    def step(carry: Any, inputs: Any) -> Any:
        (params, state), (count, batch) = carry, inputs
        grads = jax.grad(loss, 1)(model, params, batch)
        is_spike = spikes & (count % SPIKE_EVERY == 0)
        grads = jax.lax.cond(is_spike, noise, lambda grads, _: grads, grads, count)
        updates, state = tx.update(grads, state, params)
        return (optax.apply_updates(params, updates), state), optax.tree.norm(grads) > MAX_NORM

    counts = 1 + jnp.arange(len(batches))
    (params, _), over = jax.lax.scan(step, (params, tx.init(params)), (counts, batches))
    losses = jax.lax.map(lambda x: loss(model, params, x), held_out)
    return losses.mean(), over.mean()


def clips(model: transformer.Model = MODEL, steps: int = STEPS) -> None:
    """A seed sets the weights and the order of the batches."""
    batches, held_out = text(model, steps)
    title = (
        f"{model.size / 1e6:.1f} M parameters, {steps * ROWS * model.context / 1e6:.1f} M tokens"
    )
    table = Table(title, "Run", "Seed", "Steps over the bound", "Global", "By layer", "Change")
    for seed, spikes in itertools.product(SEEDS, (False, True)):
        given = model.init(seed), np.random.default_rng(seed).permutation(batches), held_out, spikes
        (theirs, over), (ours, _) = (train(model, clip, *given) for clip in CLIPS)
        figures = f"{over:.1%}", f"{theirs:.4f}", f"{ours:.4f}", f"{ours / theirs - 1:+.2%}"
        table.row("with spikes" if spikes else "calm", seed, *figures)

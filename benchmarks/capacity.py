"""The largest models that fit one 80 GB card."""

import dataclasses
import statistics
import time
from typing import Any

import jax
import optax
import transformer
from harness import Table, peak_resident_bytes, resident_bytes, stock_recipe
from training import OPTIONS, Case, compile_all

import jax_offload as jo

TOKENS = 8192
LARGE = dataclasses.replace(
    transformer.REFERENCE, width=5120, layers=45, param_dtype="bfloat16", remat=True
)
STREAMED = dataclasses.replace(
    LARGE, width=4096, layers=35, scanned=True, parks=True, host_weights=True
)
COMPACT = jo.Offload(moments="int8", remainder="bfloat16")
# Adam's first steps move every weight by the whole rate, which a deep, wide model sums up.
CASE = Case("", jo.adamw(optax.linear_schedule(1e-7, 3e-7, 4), offload=COMPACT), model=LARGE)
H100_BYTES = 84_942_979_072
H100_FLOPS = 989e12  # dense bfloat16, by the data sheet


def ten_steps(table: Table, model: transformer.Model, step: Any, params: Any, state: Any) -> None:
    source = transformer.batches(model, TOKENS)
    losses, times = [], []
    for _ in range(10):
        start = time.perf_counter()
        params, state, loss = jax.block_until_ready(step(params, state, next(source)))
        times.append(time.perf_counter() - start)
        losses.append(float(loss))
    speed = TOKENS / statistics.median(times)
    # Forward and backward, with causal attention, and without the recomputation.
    flops = 6 * model.size + 6 * model.layers * model.context * model.width
    device = jax.devices()[0].memory_stats()["peak_bytes_in_use"] + jo.stats()["ring_bytes"]
    table.row("Losses", " ".join(f"{loss:.2f}" for loss in losses))
    table.row(f"Tokens a second, at {TOKENS:,} a step", f"{speed:,.0f}")
    table.row("Model FLOP utilisation", f"{speed * flops / H100_FLOPS:.1%}")
    table.row("Peak device memory", f"{device / 1e9:.1f} GB")
    table.row("Peak host memory", f"{peak_resident_bytes() / 1e9:.1f} GB")


def small_card() -> None:
    """benchmarks/run.py holds JAX to 12 GB."""
    limit = jax.devices()[0].memory_stats()["bytes_limit"]
    title = f"{STREAMED.size / 1e9:.2f} G bfloat16 parameters, int8 moments, bfloat16 remainder"
    table, tx = Table(f"{title}, in {limit / 1e9:.1f} GB", "What", "Figure"), CASE.tx

    def step(params: Any, state: Any, batch: Any) -> Any:
        loss, grads = jax.value_and_grad(STREAMED.loss)(params, batch)
        return *jo.apply_gradients(tx, grads, state, params), loss

    params = STREAMED.init()
    state, batch = tx.init(params), next(transformer.batches(STREAMED, TOKENS))
    lowered = jax.jit(step, donate_argnums=(0, 1)).lower(params, state, batch)
    # See the limits in docs/layers.md.
    compiled = lowered.compile(OPTIONS | {"xla_disable_hlo_passes": "rematerialization"})
    ten_steps(table, STREAMED, compiled, params, state)
    for tag, usage in jo.stats()["pinned"].items():
        table.row(f"Pinned for {tag}", f"{usage['peak_bytes'] / 1e9:.2f} GB")


def largest() -> None:
    table = Table(
        f"{LARGE.size / 1e9:.2f} G bfloat16 parameters, int8 moments, bfloat16 remainder",
        "What",
        "Figure",
    )
    (step,), tx = compile_all([CASE], TOKENS), CASE.tx
    params = jax.block_until_ready(LARGE.init())
    before, start = resident_bytes(), time.perf_counter()
    state = tx.init(params)
    pinned = jo.stats()["pinned"]["state"]["bytes"]
    table.row("Pinning", f"{pinned / 1e9:.2f} GB in {time.perf_counter() - start:.1f} s")
    table.row("Host bytes a parameter", f"{pinned / LARGE.size:.3f}")
    table.row(
        "Resident memory added, over the state", f"{(resident_bytes() - before) / pinned:.4f}"
    )
    ten_steps(table, LARGE, step, params, state)

    del params, state
    params = [jax.numpy.ones(2**28)] * 36
    tx = jo.adamw(1e-3)
    state = tx.init(params)
    moved = jax.jit(lambda s, p: tx.update(p, s, p)[1], donate_argnums=0)
    state = jax.block_until_ready(moved(state, params))
    pinned = jo.stats()["pinned"]["state"]["bytes"]
    table.row(
        "A float32 state beyond XLA's 64 GB",
        f"{pinned / 1e9:.1f} GB, {jo.metrics(state).count} step",
    )


def peers_capacity() -> None:
    """By compiling for an H100, which needs none. cuDNN does, so attention is XLA's own."""
    import h100

    def device_bytes(tx: Any, model: transformer.Model) -> int:
        params = h100.like(jax.eval_shape(model.init))
        batch = h100.shaped((TOKENS // model.context, model.context + 1), "int32")
        lowered = Case("", tx, model=model).step().lower(params, h100.state_for(tx, params), batch)
        return jo.explain(lowered.compile(h100.OPTIONS)).device_bytes

    table = Table(
        "The most layers of width 5120 that fit an H100",
        "Way",
        "Weights and moments",
        "G parameters",
        "Device GB",
    )
    for name, tx in {
        "optax": optax.adamw(1e-3),
        "stock recipe": stock_recipe(optax.adamw(1e-3)),
    }.items():
        for dtype in ("float32", "bfloat16"):
            model = dataclasses.replace(LARGE, param_dtype=dtype, fused_attention=False)
            fits, too_many, nbytes = 0, 128, 0
            while too_many - fits > 1:
                # Memory is close to proportional to depth, so each try predicts the next.
                layers = (
                    min(max(int(fits * H100_BYTES / nbytes), fits + 1), too_many - 1) if fits else 8
                )
                needed = device_bytes(tx, dataclasses.replace(model, layers=layers))
                if needed <= H100_BYTES:
                    fits, nbytes = layers, needed
                else:
                    too_many = layers
            table.row(
                name,
                dtype,
                f"{dataclasses.replace(model, layers=fits).size / 1e9:.1f}",
                f"{nbytes / 1e9:.1f}",
            )

"""Tracing, lowering and compiling a step over 2,000 small leaves, and a streamed one."""

import dataclasses
import itertools
import time
from typing import Any

import h100
import jax
import optax
from harness import Table, with_update
from streamed import BY_LAYER, BY_LAYER_ON_HOST, OPTIONS, Case

import jax_offload as jo


def seconds(tx: Any, params: Any, state: Any, options: Any = None) -> float:
    start = time.perf_counter()
    jax.jit(with_update(tx), donate_argnums=(0, 1)).lower(params, state, params).compile(options)
    return time.perf_counter() - start


def compile_time() -> None:
    table = Table(
        "Compiling for 2,000 small leaves", "For", "Leaves", "optax, s", "Ours, s", "Ratio"
    )
    both = optax.adamw(1e-3), jo.adamw(1e-3)
    for target, size in (("H100", 256), ("H100", 4096), ("CPU", 256)):
        shapes = [(size + 64 * (i % 8),) for i in range(2000)]
        if target == "H100":
            params = list(map(h100.shaped, shapes))
            times = [seconds(tx, params, h100.state_for(tx, params), h100.OPTIONS) for tx in both]
        else:
            cpu = jax.sharding.make_single_device_sharding(jax.devices("cpu")[0])
            params = [jax.ShapeDtypeStruct(shape, "float32", sharding=cpu) for shape in shapes]
            times = [seconds(tx, params, jo.abstract_state(tx, params)) for tx in both]
        table.row(
            target,
            f"{size} to {size + 448}",
            *(f"{x:.1f}" for x in times),
            f"{times[1] / times[0]:.2f}",
        )


def streamed_compile_time() -> None:
    """With XLA's own attention, since cuDNN's needs a GPU to compile."""

    def measure(case: Case, step: Any) -> float:
        params = h100.like(case.model.shapes())
        params |= {"layers": h100.on_host(params["layers"])} if case.host_weights else {}
        arguments = params, h100.state_for(case.tx, params), h100.shaped((4, 4097), "int32")
        jax.clear_caches()
        start = time.perf_counter()
        step.lower(*arguments).compile(h100.OPTIONS | OPTIONS)
        return time.perf_counter() - start

    table = Table("The shape of Llama 3 8B", "Case", "Layers", "Plain, s", "Streamed, s", "Ratio")
    cases = BY_LAYER, BY_LAYER_ON_HOST, Case('global clip, "recompute"', clip="recompute")
    for case, layers in itertools.product(cases, (32, 128)):
        model = dataclasses.replace(case.model, layers=layers, attention="xla")
        case = dataclasses.replace(case, model=model)
        on_device = dataclasses.replace(case, host_weights=False)
        plain = jax.jit(case.plain_step, donate_argnums=(0, 1))
        theirs = min(measure(on_device, plain) for _ in range(2))
        ours = min(measure(case, case.step()) for _ in range(2))
        table.row(case.name, layers, f"{theirs:.1f}", f"{ours:.1f}", f"{ours / theirs:.2f}")

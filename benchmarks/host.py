"""The host's kernel: on the CPU backend, and behind a GPU in "cpu" mode."""

import time
from typing import Any

import jax
import optax
from harness import (
    Rates,
    Stepper,
    Table,
    in_turns,
    median_seconds,
    random_leaves,
    stepper,
    with_apply_gradients,
    with_update,
)
from step_alone import COUNT, SQUARES

import jax_offload as jo
from jax_offload import _native


def cpu_backend() -> None:
    with jax.default_device(jax.devices("cpu")[0]):
        for leaves, side in ((4, 4096), (64, 1024)):
            params = random_leaves([(side, side)] * leaves)
            runs = {
                "add": stepper(optax.identity(), params, params, with_update),
                "optax": stepper(optax.adamw(1e-3), params, params, with_update),
                "apply_gradients": stepper(jo.adamw(1e-3), params, params),
                "update": stepper(jo.adamw(1e-3), params, params, with_update),
            }
            seconds = in_turns(runs, 15, 3)
            table = Rates(
                f"CPU backend, {leaves} float32 leaves of {side} x {side}", leaves * side**2
            )
            # XLA's sum of two arrays moves 12 B/param, and a fused AdamW 28.
            table.add("moving 28 B/param", seconds.pop("add") * 28 / 12)
            for name in seconds:
                table.add(name, seconds[name], "optax", "moving 28 B/param")


def host_formats() -> None:
    """With a GPU in "cpu" mode, and else on the CPU backend, once for each instruction set."""
    has_gpu = jax.default_backend() == "gpu"
    shapes = SQUARES[: 24 if has_gpu else 2]
    formats = [("float32", "float32"), ("bfloat16", "bfloat16"), ("int8", "bfloat16")]
    formats += [("int8", "int8"), ("int8", None)]
    for dtype in ("float32", "bfloat16"):
        params, runs = random_leaves(shapes, dtype), {}
        for moments, remainder in formats[: 3 if dtype == "float32" else None]:
            tx = jo.adamw(1e-3, offload=jo.Offload("cpu", moments=moments, remainder=remainder))
            name = f"{moments} moments" + f", remainder {remainder}" * (dtype != "float32")
            runs[name] = stepper(tx, params, params)
        for instructions in _native.instruction_sets()[:2]:
            _native.use_instruction_set(instructions)
            title = f"Host threads, {len(shapes)} {dtype} leaves of 4096 x 4096, {instructions}"
            table = Rates(title, len(shapes) * 4096**2)
            for name, seconds in in_turns(runs, 5).items():
                table.add(name, seconds, next(iter(runs)))


def torch_seconds(shapes: list[tuple[int, int]]) -> float:
    import torch

    values = torch.rand(shapes[0])
    params = [values.clone().requires_grad_() for _ in shapes]
    for param in params:
        param.grad = values.clone()
    optimizer = torch.optim.AdamW(params, fused=True)
    seconds = median_seconds(optimizer.step, 7)
    time.sleep(0.3)  # its threads spin for a while
    return seconds


def on_the_cpu(params: Any) -> float:
    cpu = jax.devices("cpu")[0]
    with jax.default_device(cpu):
        params = jax.device_put(params, cpu)
        return median_seconds(stepper(jo.adamw(1e-3), params, params), 7)


def cpu_mode() -> None:
    table = Rates("Host threads, step alone, 48 leaves of 4096 x 4096", COUNT)
    table.add("PyTorch's fused AdamW, float32", torch_seconds(SQUARES))
    table.add(
        "host kernel, float32", on_the_cpu(random_leaves(SQUARES)), "PyTorch's fused AdamW, float32"
    )
    params = random_leaves(SQUARES, "bfloat16")
    table.add("host kernel, bfloat16", on_the_cpu(params))
    state = jo.adamw(1e-3).init(params)
    modes = {"pinned": jo.Offload(), "cpu": jo.Offload("cpu")}
    modes |= {f"cpu_share={share}": jo.Offload(cpu_share=share) for share in (0.5, 0.6, 0.7, 0.8)}
    loads = []
    for name, offload in modes.items():
        run = Stepper(with_apply_gradients(jo.adamw(1e-3, offload=offload)), params, state, params)
        peers = {"pinned": [], "cpu": ["host kernel, bfloat16"]}.get(name, ["pinned", "cpu"])
        before, seconds, after = jo.stats(), median_seconds(run, 7), jo.stats()
        table.add(name, seconds, *peers)
        moved = (
            (after[key] - before[key]) / 8 / seconds for key in ("bytes_to_host", "bytes_to_device")
        )
        loads.append([name, *(f"{x / 1e9:.1f}" for x in moved)])
        state = run.carry[1]
    link = Table("The link's load in those runs", "Way", "GB/s to the host", "GB/s to the device")
    for row in loads:
        link.row(*row)

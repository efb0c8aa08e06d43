"""The fine-tuner's speed, with its own data, plan and step, and random weights made in memory.

The cases of a suite are first compiled side by side. Then each is timed in a process of its own, so
the card and the pinned memory are its alone.
"""

import contextlib
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import link
import numpy as np
import unchanged
from finetune_runs import write_text, write_tokenizer
from harness import Table
from model_configs import GEMMA4_12B, LLAMA_3_8B, QWEN3_5_9B, QWEN3_30B_A3B, QWEN3_32B
from run import card_bytes, has_card

import jax_offload as jo
from jax_offload._memory import xla_pool
from jax_offload.finetune import checkpoints, job, training
from jax_offload.finetune.config import parse
from jax_offload.finetune.models import lora, mlp
from jax_offload.finetune.models.model import Model, Params

PEAK = 989e12  # an H100's FLOP/s
CHATS, LONGEST = 2000, 4096  # their count, and their most tokens
SMALL_POOL = 21e9  # of 22 GB, one is left to CUDA's context and to our ring
COMPACT = "--clip=by-layer --moments=int8 --remainder=int8"
# With no weight decay, only a gradient can change an expert.
MIXTURE = "--batch=16 --context=4096 --clip=by-layer --moments=int8 --remainder=none "
MIXTURE += "--warmup=2 --weight-decay=0"
LONG_LLAMA = LLAMA_3_8B | {"max_position_embeddings": 1 << 20}
A_LONG_RUN = "--steps=10000"  # is planned, and only its first steps are taken
LIBRARY = "the library's own step"


class Case(NamedTuple):
    config: dict[str, Any]
    flags: str
    chats: bool = False  # or else text
    is_small: bool = False  # whether it is held to 22 GB
    steps: int = 5  # the first two are not timed, unless there are no others


CASES = {
    "chats": Case(LLAMA_3_8B, f"--batch=4 --context=4096 {A_LONG_RUN}", chats=True),
    "chats in long rows": Case(LONG_LLAMA, f"--batch=1 --context=16384 {A_LONG_RUN}", chats=True),
    "float8": Case(
        LLAMA_3_8B,
        f"--batch=8 --context=4096 --matmuls=float8 --host-memory=60GB {COMPACT}",
        is_small=True,
    ),
    "LoRA": Case(LLAMA_3_8B, f"--batch=4 --context=4096 --lora=16 {A_LONG_RUN}"),
    "LoRA on 32B": Case(QWEN3_32B, "--batch=8 --context=4096 --lora=16", is_small=True, steps=3),
    "qwen3_5": Case(QWEN3_5_9B, f"--batch=4 --context=4096 {COMPACT}"),
    "gemma4": Case(GEMMA4_12B, f"--batch=4 --context=4096 {COMPACT}"),
    "mixture": Case(QWEN3_30B_A3B, MIXTURE, steps=20),
    "mixture with Lion": Case(QWEN3_30B_A3B, f"{MIXTURE} --optimizer=lion", is_small=True),
    "long text": Case(LONG_LLAMA, f"--batch=1 --context=65536 {COMPACT}", is_small=True, steps=3),
    "longest text": Case(LONG_LLAMA, f"--batch=1 --context=262144 {COMPACT}", steps=1),
}


def write_chats(path: Path) -> None:
    """Cuts the text into chats. Their lengths are log-normal, about 800 tokens on average."""
    words, rng = path.read_text("utf-8").split(), np.random.default_rng(0)
    lines = []
    for length in rng.lognormal(6.3, 0.9, CHATS).clip(16, LONGEST - 1).astype(int):
        chat = words[(first := rng.integers(len(words) - length)) : first + length]
        parts = (" ".join(x) + " " for x in (chat[: length // 3], chat[length // 3 :]))
        lines.append(json.dumps(dict(zip(["prompt", "completion"], parts, strict=True))))
    path.write_text("\n".join(lines), "utf-8")


def planned(case: Case, home: Path) -> job.Job:
    """Nothing is compiled yet."""
    config = case.config | {"eos_token_id": 1}
    (home / "config.json").write_text(json.dumps(config), "utf-8")
    write_tokenizer(home, write_text(text := home / "text"), config.get("vocab_size", 100_000))
    if case.chats:
        write_chats(text)
    flags = f"--model={home}", "--dry-run", "--eval-size=0", "--sample=0", *case.flags.split()
    with checkpoints.opened(home / "run") as folder:
        return job.Job(parse([str(text), str(home / "run"), *flags]), folder)


def compiled(found: job.Job) -> jo.Schedule:
    call = training.split(found.data.batches.train(1), found.recipe.accumulate)[0]
    return found.plan.step.plan(call)


def experts_hashes(model: Model, params: Params) -> np.ndarray:
    """Its axes are the two matrices of an expert, the layers, and the experts."""

    def of_a_layer(weights: jax.Array) -> jax.Array:
        bits = jax.lax.bitcast_convert_type(weights, jnp.uint16).reshape(len(weights), -1)
        factors = jax.random.bits(jax.random.key(0), (1, bits.shape[1])) | 1
        return jnp.sum(bits * factors, axis=1, dtype=jnp.uint32)

    of_a_stack = jo.jit(lambda stack: jax.lax.map(of_a_layer, stack))  # which may be on the host
    stacks = ([params[key][f"mlp.{x}"] for key in model.stacks] for x in (mlp.GATE_UP, mlp.DOWN))
    return np.stack([np.concatenate(list(map(of_a_stack, x))) for x in stacks])


def about_the_experts(loads: np.ndarray, changed: np.ndarray) -> tuple[str, bool]:
    """`loads` has those of each step. The experts with tokens must change, and no others."""
    used = loads.any(axis=0)
    wrong = int(np.any(changed != used, axis=0).sum())
    first, last = (np.quantile(x / x.mean(), [0, 0.1, 0.5, 0.9, 1]) for x in loads[[0, -1]])
    words = (
        f"{used.sum():,} of {used.size:,} experts got a token, {changed.all(axis=0).sum():,} "
        f"changed, and {wrong} did one without the other. Over an even share, the least load, the "
        f"deciles 1, 5 and 9 and the most load were {' '.join(f'{x:.2f}' for x in first)} in the "
        f"first step, and {' '.join(f'{x:.2f}' for x in last)} in the last"
    )
    return words, not wrong


def grow_the_pinned_pool() -> None:
    """A run's first step pins the memory in which it parks, at about 2 GB/s, and XLA keeps that."""
    host = jax.sharding.SingleDeviceSharding(jax.devices()[0], memory_kind="pinned_host")

    def empty() -> jax.Array:
        return jax.device_put(jax.lax.empty((xla_pool.room(),), jnp.uint8), jax.memory.Space.Host)

    jax.jit(empty, out_shardings=host)().block_until_ready().delete()


def time_steps(case: Case, found: job.Job, schedule: jo.Schedule) -> dict[str, Any]:
    step, recipe, batches = found.plan.step, found.recipe, found.data.batches
    times, losses, loads, filled = [], [], [], []

    def init(key: jax.Array) -> Any:
        params = lora.joined(lora.random(step.model, recipe.lora, 0), step.model.random(key))
        return step.tx.init(lora.split(params)[0]), params

    def take(count: int) -> None:
        start, batch, reports = time.perf_counter(), batches.train(count), []
        for part in training.split(batch, recipe.accumulate):
            *carry[:], outcome = step.call(*carry, part)
            reports.append(jax.device_get(outcome.report))
        jax.block_until_ready(carry)
        times.append(time.perf_counter() - start)
        report = jax.tree.map(lambda *each: np.mean(each, axis=0), *reports)
        losses.append(float(report.loss))
        loads.append(report.loads)
        filled.append(np.mean(batch.examples > 0) if case.chats else 1)
        print(f"step {count}: loss {losses[-1]:.3f} in {times[-1]:.3f} s", file=sys.stderr)

    carry = list(schedule.create(init, jax.random.key(0)))
    before = experts_hashes(step.model, carry[1]) if step.model.balancing else None
    if case.steps <= unchanged.WARM_UP and has_card():
        grow_the_pinned_pool()
    for count in range(1, case.steps + 1):
        take(count)
    seconds = statistics.median(times[unchanged.WARM_UP :] or times)
    rate = found.config.batch * found.config.context * float(np.mean(filled)) / seconds
    notes = [str(recipe), f"rows of {found.context:,}, {np.mean(filled):.1%} full"]
    is_right = bool(np.isfinite(losses).all()) and (case.steps < 20 or losses[-1] < losses[0])
    if before is not None:
        words, agree = about_the_experts(
            np.stack(loads), experts_hashes(step.model, carry[1]) != before
        )
        notes, is_right = [*notes, words], is_right and agree
    flops = step.model.flops(found.context, frozen=bool(recipe.lora))
    cells = [f"{rate * flops / PEAK:.1%}", f"{seconds:.3f}"]
    cells.append(f"{schedule.step_seconds * recipe.accumulate:.3f}")
    cells += [f"{x / 1e9:.1f}" for x in (schedule.device_bytes, schedule.host_bytes)]
    cells.append(f"{losses[0]:.2f} to {losses[-1]:.2f}")
    cells.append(unchanged.kernel_milliseconds(lambda: take(1)) if seconds < 15 else "")
    return {"rate": rate, "cells": [*cells, "; ".join(notes)], "is_right": is_right}


def the_librarys_step(is_timed: bool) -> dict[str, Any]:
    """The model of `unchanged.py`, with a global clip and as many tokens, in unpacked rows."""
    case = unchanged.Case("", None, clips_globally=True)
    step, schedule, _ = case.planned()
    if not is_timed:
        return {}
    carry, source = list(schedule.create(case.init)), unchanged.batches(case.model, case.tokens)
    _, *cells, kernels, _, losses = unchanged.timed(step, carry, source, case.tokens, schedule)
    cells = ["", *cells, losses, kernels, "int8 moments and remainder"]
    return {"rate": case.tokens / float(cells[1]), "cells": cells, "is_right": True}


def child(case: Case | None, cache: str, is_timed: bool) -> dict[str, Any]:
    unchanged.use_cache(cache)
    if case is None:
        return the_librarys_step(is_timed)
    with tempfile.TemporaryDirectory() as home:
        schedule = compiled(found := planned(case, Path(home)))
        return time_steps(case, found, schedule) if is_timed else {}


def start(name: str, cache: str, is_timed: bool) -> subprocess.Popen[str]:
    case = None if name == LIBRARY else CASES[name]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    if case and case.is_small and has_card():
        environment["XLA_PYTHON_CLIENT_MEM_FRACTION"] = str(SMALL_POOL / card_bytes())
    if not is_timed:
        environment["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    command = [sys.executable, __file__, json.dumps([case, cache, is_timed])]
    return subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True)


def measure(*names: str) -> list[float]:
    """Gives the tokens a second, which do not count the padding of chats."""
    columns = "Case", "Tokens/s", "Share of the FLOPs", "s", "Planned s", "Device GB", "Host GB"
    columns += "Losses", "Kernels, ms", "Plan"
    table, rates, failed = Table("jax-offload finetune", *columns, about="Random weights."), [], []
    with tempfile.TemporaryDirectory() as cache:
        for process in [start(x, cache, False) for x in names] if len(names) > 1 else ():
            process.communicate()
        for name in names:
            printed, _ = (process := start(name, cache, True)).communicate()
            if not process.returncode:
                found = json.loads(printed.splitlines()[-1])
                table.row(name, f"{found['rate']:,.0f}", *found["cells"])
                rates.append(found["rate"])
            if process.returncode or not found["is_right"]:
                failed.append(name)
    if has_card():
        print(f"\nLink up, down and both ways: {link.measure()} GB/s")
    if failed:
        raise SystemExit(f"These ended early, or have wrong losses or experts: {', '.join(failed)}")
    return rates


def finetune_chats() -> None:
    short, long, library = measure("chats", "chats in long rows", LIBRARY)
    print(f"\nChats over {LIBRARY}: {short / library:.2f}")
    print(f"\nRows of 16,384 over rows of 4,096: {long / short:.2f}")


def finetune_float8() -> None:
    measure("float8")


def finetune_lora() -> None:
    problem = json.dumps([vars(unchanged.LLAMA_3_8B), 16384, 16])
    script = Path(__file__).with_name("liger_llama.py")
    seconds, nbytes = json.loads(
        subprocess.check_output([sys.executable, script, problem]).splitlines()[-1]
    )
    (ours,), theirs = measure("LoRA"), 16384 / seconds
    print(f"\npeft with Liger: {theirs:,.0f} tokens/s in {nbytes / 1e9:.1f} GB")
    print(f"\nOurs over theirs: {ours / theirs:.2f}")


def finetune_lora_32b() -> None:
    measure("LoRA on 32B")


def finetune_families() -> None:
    measure("qwen3_5", "gemma4")


def finetune_mixture() -> None:
    measure("mixture")


def finetune_mixture_lion() -> None:
    measure("mixture with Lion")


def finetune_long() -> None:
    measure("long text")


def finetune_longest() -> None:
    measure("longest text")


if __name__ == "__main__":
    fields, *others = json.loads(sys.argv[1])
    with contextlib.redirect_stdout(sys.stderr):  # where the plan is seen at once
        result = child(fields and Case(*fields), *others)
    print(json.dumps(result))

"""A streamed step beside trainstream's, in each of that library's modes."""

import dataclasses
import gc
import itertools
import json
import statistics
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

import link
from harness import Table
from scanned_llama import Llama
from streamed import COMPACT, Case, Run, compile_all, device_bytes, timed

import jax_offload as jo

MODEL = Llama(vocabulary=65536, width=3072, layers=28, kv_heads=8, hidden=8192)
FORMATS = {
    "its formats": jo.Offload(moments="bfloat16"),
    "int8 moments, bfloat16 remainder": COMPACT,
}
CLIPS = {"keep": "global clip", "by layer": "clip_by_layer"}


def _theirs(
    model: Llama, tokens: int, modes: Sequence[str], on_host: bool
) -> list[tuple[float, int]]:
    sizes = dataclasses.asdict(model)
    del sizes["attention"], sizes["context"]
    options = [dict(optimizer_mode=mode, param_offload=on_host) for mode in modes]
    problem = json.dumps([sizes, tokens // model.context, model.context, options])
    script = Path(__file__).with_name("torch_llama.py")
    lines = subprocess.check_output([sys.executable, script, problem], text=True).splitlines()
    return list(map(json.loads, lines[-len(modes) :]))


def trainstream(model: Llama = MODEL, tokens: int = 16384, on_host: bool = False) -> None:
    """It has a global clip, float32 master weights and bfloat16 moments."""
    modes = ["cpu"] if on_host else ["cpu", "gpu"]
    before, theirs = link.measure(), _theirs(model, tokens, modes, on_host)
    title = f"{model.size / 1e9:.2f} G parameters at {tokens:,} tokens"
    title += ", weights on the host" * on_host + f"; link {before} GB/s"
    table = Table(title, "Way", "s", "Over trainstream's best", "Device GB")
    for mode, (seconds, nbytes) in zip(modes, theirs, strict=True):
        table.row(f'trainstream, "{mode}"', f"{seconds:.3f}", "", f"{nbytes / 1e9:.1f}")
    cases = [
        Case(f"{CLIPS[clip]}, {name}", tokens, clip, on_host, model=model, offload=FORMATS[name])
        for name, clip in itertools.product(FORMATS, CLIPS)
    ]
    programs = compile_all({case: case.lower for case in cases})
    for _, group in itertools.groupby(cases, lambda x: x.offload):
        run = None
        gc.collect()
        for case in group:
            run = run or Run(case)
            seconds = statistics.mean(timed(run.stepper(case, programs[case]), 4)[1:])
            ratio, nbytes = seconds / min(theirs)[0], device_bytes(programs[case])
            table.row(case.name, f"{seconds:.3f}", f"{ratio:.2f}", f"{nbytes / 1e9:.1f}")
    print(f"\nLink up, down and both ways, afterwards: {link.measure()} GB/s")


def trainstream_on_host() -> None:
    trainstream(on_host=True)

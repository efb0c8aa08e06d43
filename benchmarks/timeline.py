"""Draws one step of each loop from a profiler trace: the GPU's work and the link's."""

import tempfile
from pathlib import Path
from typing import Any

import jax
import matplotlib.pyplot as plt
import streamed
from training import RATE, Case, compile_all

import jax_offload as jo

Lanes = dict[str, list[tuple[float, float]]]  # each one's starts and durations, in milliseconds

TOKENS = 40960
DOCS = Path(__file__).parent.parent / "docs"
LANES = {
    "model": "#555555",
    "to the device": "#1f77b4",
    "update kernels": "#d62728",
    "to the host": "#2ca02c",
}


def lane_of(name: str) -> str:
    if "pass_kernel" in name:
        return "update kernels"
    return {"MemcpyH2D": "to the device", "MemcpyD2H": "to the host"}.get(name, "model")


def trace(run: Any) -> Lanes:
    with tempfile.TemporaryDirectory() as folder:
        with jax.profiler.trace(folder):
            run()
        data = jax.profiler.ProfileData.from_file(str(next(Path(folder).rglob("*.xplane.pb"))))
    planes = [plane for plane in data.planes if plane.name.startswith("/device:GPU")]
    events = [e for p in planes for line in p.lines if "Stream" in line.name for e in line.events]
    first = min(event.start_ns for event in events)
    lanes: Lanes = {name: [] for name in LANES}
    for event in events:
        lanes[lane_of(event.name)].append(((event.start_ns - first) / 1e6, event.duration_ns / 1e6))
    return lanes


def draw(traces: dict[str, Lanes], label: str, name: str) -> None:
    figure, axes = plt.subplots(len(traces), sharex=True, figsize=(9, 4), layout="constrained")
    for (title, lanes), axis in zip(traces.items(), axes, strict=True):
        for row, (lane, spans) in enumerate(lanes.items()):
            axis.broken_barh(spans, (row - 0.35, 0.7), color=LANES[lane], linewidth=0.15)
        axis.set_yticks(range(len(LANES)), LANES)
        axis.invert_yaxis()
        axis.set_title(title, loc="left", fontsize=10)
    axes[-1].set_xlabel(f"ms; {label}")
    figure.savefig(DOCS / name, dpi=110)


def timeline() -> None:
    cases = [
        Case("jo.adamw: under the backward pass", jo.adamw(RATE)),
        Case(
            "jo.pipelined with a clip: under the next forward pass",
            jo.adamw(RATE, max_grad_norm=1.0),
            True,
        ),
    ]
    traces = {}
    for case, compiled in zip(cases, compile_all(cases, TOKENS), strict=True):
        run = case.runner(compiled, TOKENS)
        run()
        traces[case.name] = trace(run)
    label = f"reference model, {TOKENS:,} tokens, {jax.devices()[0].device_kind}"
    draw(traces, label, "timeline.png")


def streamed_timeline() -> None:
    cases, traces = [streamed.BY_LAYER, streamed.BY_LAYER_ON_HOST], {}
    streamed.streamed_8b(cases, lambda case, step: traces.update({case.name: trace(step)}))
    label = f"the shape of Llama 3 8B, {cases[0].tokens:,} tokens, {jax.devices()[0].device_kind}"
    draw(traces, label, "streamed.png")

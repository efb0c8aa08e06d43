"""Streamed models that fill a card. Their gradients alone fit none."""

import dataclasses
import functools
import itertools

import jax
import jax.numpy as jnp
from harness import peak_resident_bytes
from scanned_llama import LLAMA_3_70B, QWEN_25_32B, Llama, Params
from streamed import Case, Report, Run, compile_all, gradient_seconds, init, lower_gradient

import jax_offload as jo

NO_MASTER = jo.Offload(moments="int8", remainder=None)
LION_70B = Case(
    "Lion, clip_by_layer, attention on the host",
    8192,
    host_weights=tuple("qkvo"),
    model=LLAMA_3_70B,
    offload=NO_MASTER,
    optimizer=functools.partial(jo.lion, 1e-6),
)


@jax.jit
@jo.streamed
def _checksums(layers: Params) -> Params:
    """Of each layer of each matrix."""

    def checksum(layer: jax.Array) -> jax.Array:
        return jnp.sum(jax.lax.bitcast_convert_type(layer, jnp.uint16), dtype=jnp.uint32)

    return {name: jax.lax.map(checksum, x) for name, x in layers.items() if x.ndim == 3}


def _train(title: str, cases: dict[Case, int]) -> None:
    """Each case for so many calls. The gradient's time is extrapolated from two smaller depths."""
    first = next(iter(cases))
    model = first.model
    shallow = [dataclasses.replace(model, layers=max(1, model.layers // n)) for n in (16, 4)]
    peers = list(itertools.product(shallow, {case.tokens for case in cases}))
    programs = compile_all(
        {x: functools.partial(lower_gradient, *x) for x in peers} | {x: x.lower for x in cases}
    )
    times = {x: gradient_seconds(programs[x], *x, init(x[0])) for x in peers}
    report, run = Report(f"The shape of {title}, {model.size / 1e9:.2f} G parameters"), Run(first)
    before = _checksums(run.params["layers"])
    for case, calls in cases.items():
        few, more = (times[x, case.tokens] for x in shallow)
        report.add(case, programs[case], run, more + 4 * (more - few), calls)
    after = _checksums(run.params["layers"])
    changed = jnp.concatenate([before[name] != after[name] for name in before])
    print(f"\nLosses: {' '.join(f'{x:.2f}' for x in run.losses)}")
    print(f"\nLayers of matrices that changed: {int(changed.sum())} of {changed.size}")
    print(f"\nPeak host memory: {peak_resident_bytes() / 1e9:.1f} GB")


def cases_32b(model: Llama = QWEN_25_32B, tokens: int = 16384) -> dict[Case, int]:
    make = functools.partial(Case, host_activations=True, model=model, offload=NO_MASTER)
    return {
        make("clip_by_layer", tokens): 4,
        make("clip_by_layer", tokens // 2): 12,
        make('global clip, "recompute"', tokens, clip="recompute"): 2,
    }


def streamed_32b() -> None:
    _train("Qwen2.5-32B", cases_32b())


def streamed_70b(case: Case = LION_70B) -> None:
    _train("Llama 3 70B", {case: 11})

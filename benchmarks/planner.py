"""The planner's predictions, beside the step that its own code gives."""

import contextlib
import dataclasses
import functools
import itertools
import time
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple
from unittest import mock

import h100
import jax
import jax.numpy as jnp
import link
import numpy as np
import optax
import scanned_llama
from harness import Table, median_seconds
from model_configs import LLAMA_3_8B, QWEN3_4B, QWEN3_30B_A3B, QWEN3_32B

import jax_offload as jo
from jax_offload._schedule.cards import card_hardware
from jax_offload._tools.planner import workload
from jax_offload.finetune.models.configs import from_config
from jax_offload.finetune.models.kernels import Kernel

CONTEXT = 4096


class Case(NamedTuple):
    name: str
    config: dict[str, Any]
    tokens: int
    memory: str
    clip: str
    settings: dict[str, Any] = {}  # noqa: RUF012


QWEN3_14B = QWEN3_32B | dict(intermediate_size=17408, num_hidden_layers=40, num_attention_heads=40)
LLAMA_3B = LLAMA_3_8B | dict(hidden_size=3072, intermediate_size=8192, num_hidden_layers=28)
LLAMA_3B |= dict(num_attention_heads=24, tie_word_embeddings=True)
QWEN_7B = LLAMA_3_8B | dict(model_type="qwen2", vocab_size=152064, hidden_size=3584)
QWEN_7B |= dict(intermediate_size=18944, num_hidden_layers=28)
QWEN_7B |= dict(num_attention_heads=28, num_key_value_heads=4)
MISTRAL_12B = LLAMA_3_8B | dict(vocab_size=131072, hidden_size=5120, num_hidden_layers=40)
MISTRAL_12B |= dict(head_dim=128)
MISTRAL_24B = MISTRAL_12B | dict(intermediate_size=32768)
MISTRAL_22B = LLAMA_3_8B | dict(vocab_size=32768, hidden_size=6144, intermediate_size=16384)
MISTRAL_22B |= dict(num_hidden_layers=56, num_attention_heads=48)
YI_9B = LLAMA_3_8B | dict(vocab_size=64000, intermediate_size=11008, num_hidden_layers=48)
YI_9B |= dict(num_key_value_heads=4)
LLAMA_13B = LLAMA_3_8B | dict(vocab_size=32000, hidden_size=5120, intermediate_size=13824)
LLAMA_13B |= dict(num_hidden_layers=40, num_attention_heads=40, num_key_value_heads=40)
LION_MIXTURE = dict(experts_per_token=8, optimizer="lion")
CASES = [
    Case("Llama 3 8B", LLAMA_3_8B, 16384, "22GB", "by layer"),
    Case("Llama 3 8B", LLAMA_3_8B, 32768, "44GB", "global", dict(matmuls="float8")),
    Case("Llama 3 8B", LLAMA_3_8B, 16384, "76GB", "global"),
    Case("Qwen3-14B", QWEN3_14B, 16384, "44GB", "by layer", dict(optimizer="lion")),
    Case("Qwen3-32B", QWEN3_32B, 8192, "76GB", "by layer"),
    Case("Qwen3-30B-A3B", QWEN3_30B_A3B, 32768, "76GB", "by layer", dict(experts_per_token=8)),
    Case("Qwen3-30B-A3B", QWEN3_30B_A3B, 65536, "20GB", "by layer", LION_MIXTURE),
    Case("Qwen3-30B-A3B", QWEN3_30B_A3B, 16384, "44GB", "by layer", LION_MIXTURE),
    Case("Llama 3.2 3B", LLAMA_3B, 32768, "11GB", "by layer"),
    Case("Llama 3.2 3B", LLAMA_3B, 16384, "22GB", "global"),
    Case("Qwen2.5-7B", QWEN_7B, 65536, "30GB", "by layer"),
    Case("Qwen2.5-7B", QWEN_7B, 8192, "44GB", "global", dict(optimizer="lion")),
    Case("Mistral 12B", MISTRAL_12B, 16384, "22GB", "by layer"),
    Case("Mistral 12B", MISTRAL_12B, 32768, "76GB", "global"),
    Case("Mistral 24B", MISTRAL_24B, 16384, "44GB", "by layer"),
    Case("Mistral 24B", MISTRAL_24B, 32768, "76GB", "by layer", dict(matmuls="float8")),
    Case("Mistral 22B", MISTRAL_22B, 16384, "44GB", "by layer"),
    Case("Mistral 22B", MISTRAL_22B, 32768, "76GB", "by layer", dict(matmuls="float8")),
    Case("Mistral 22B", MISTRAL_22B, 8192, "76GB", "global"),
    Case("Yi 9B", YI_9B, 16384, "22GB", "by layer"),
    Case("Yi 9B", YI_9B, 32768, "44GB", "global"),
    Case("Yi 9B", YI_9B, 65536, "76GB", "by layer", dict(matmuls="float8")),
    Case("Llama 2 13B", LLAMA_13B, 8192, "22GB", "by layer"),
    Case("Llama 2 13B", LLAMA_13B, 32768, "76GB", "global", dict(matmuls="float8")),
    Case("Llama 2 13B", LLAMA_13B, 32768, "44GB", "by layer", dict(optimizer="lion")),
    Case("Qwen3-4B", QWEN3_4B, 16384, "14GB", "by layer"),
    Case("Qwen3-4B", QWEN3_4B, 32768, "22GB", "global"),
    Case("Qwen3-4B", QWEN3_4B, 65536, "30GB", "by layer", dict(matmuls="float8")),
]


class Measured(NamedTuple):
    """A step of docs/benchmarks.md, with int8 moments."""

    card: str
    shape: str
    tokens: int
    memory: str
    clip: str
    matmuls: str
    seconds: float
    link: tuple[float, float, float]  # GB/s to the card, to the host and both ways
    layers: str = "unrolled"


SHAPES = {"8B": (scanned_llama.LLAMA_3_8B, "int8"), "32B": (scanned_llama.QWEN_25_32B, "none")}
MEASURED = [
    Measured("H200", "8B", 16384, "80GB", "global", "bfloat16", 1.456, (55.1, 54.3, 43.4)),
    Measured("H200", "8B", 16384, "80GB", "by layer", "bfloat16", 1.402, (55.2, 55.1, 46.5)),
    Measured("H200", "8B", 16384, "22GB", "by layer", "bfloat16", 1.662, (55.1, 55.0, 43.5)),
    Measured("H200", "8B", 16384, "11GB", "by layer", "bfloat16", 1.733, (55.0, 55.1, 48.6)),
    Measured("H200", "8B", 16384, "80GB", "global", "float8", 1.076, (54.5, 54.7, 44.6)),
    Measured("H200", "8B", 16384, "80GB", "by layer", "float8", 1.063, (55.1, 55.0, 45.5)),
    Measured("H200", "8B", 32768, "22GB", "by layer", "float8", 2.331, (55.2, 55.0, 47.1)),
    Measured(
        "H200", "8B", 16384, "80GB", "by layer", "bfloat16", 1.465, (53.9, 54.2, 40.0), "scanned"
    ),
    Measured("H100", "8B", 16384, "80GB", "by layer", "bfloat16", 1.407, (54.6, 52.4, 43.1)),
    Measured("H100", "8B", 16384, "80GB", "by layer", "float8", 1.183, (44.2, 50.4, 29.0)),
    Measured("H100", "8B", 16384, "80GB", "global", "bfloat16", 1.435, (49.2, 53.3, 32.1)),
    Measured("H100", "8B", 16384, "80GB", "global", "float8", 1.071, (49.1, 52.1, 31.6)),
    Measured("H100", "8B", 32768, "22GB", "by layer", "float8", 2.270, (49.5, 52.7, 30.9)),
    Measured("H100", "8B", 131072, "22GB", "by layer", "bfloat16", 12.94, (49.8, 51.6, 38.3)),
    Measured("H100", "32B", 16384, "80GB", "by layer", "bfloat16", 6.52, (51.1, 43.5, 28.0)),
    Measured("H100", "32B", 16384, "80GB", "by layer", "float8", 4.554, (43.4, 48.9, 29.0)),
]


class Planned:
    """The best way that has the case's clip, and a step of the real model with that way's code."""

    def __init__(
        self,
        case: Case,
        hardware: jo.Hardware | str,
        host_memory: Any = None,
        is_unrolled: bool = False,
    ) -> None:
        model = from_config(case.config)
        model = dataclasses.replace(model, kernel=Kernel(9.0), stack_size=int(is_unrolled))
        shapes = model.abstract()
        if is_unrolled:  # each layer is a stack of one
            shapes = jax.eval_shape(functools.partial(jax.tree.map, jnp.squeeze), shapes)
        limits = dict(device_memory=case.memory, host_memory=host_memory, hardware=hardware)
        settings: Any = case.settings | limits | dict(tokens_per_step=case.tokens, context=CONTEXT)
        self.way = next(x for x in jo.plan(shapes, **settings).ways if x.clip == case.clip)

        def train_step(params: Any, state: Any, batch: jax.Array) -> Any:
            loss, grads = jax.value_and_grad(model.loss)(params, batch)
            return *jo.apply_gradients(names["tx"], grads, state, params), loss

        names: dict[str, Any] = dict(jax=jax, jo=jo, optax=optax, train_step=train_step)
        exec(self.way.code, names := names | dict(params=model.abstract()))
        self.model, self.tx, self.step = model, names["tx"], names["step"]
        self.train_step = train_step
        shape = case.tokens // CONTEXT, CONTEXT + 1
        self.batch = np.random.default_rng(0).integers(model.vocabulary, size=shape, dtype=np.int32)
        words = [case.clip, self.way.offload.moments, *map(str, case.settings.values())]
        self.cells = case.name, f"{case.tokens:,}", case.memory, ", ".join(words)

    def init(self) -> Any:
        return (params := self.model.random(jax.random.key(0))), self.tx.init(params)


def _beside(predicted: float, found: float) -> Iterator[str]:
    yield f"{predicted:.3g}"
    yield from (f"{found:.3g}", f"{predicted / found - 1:+.1%}") if found else ("no fit", "")


def _figures(way: jo.Way, device_gb: float, host_gb: float, seconds: float) -> Iterator[str]:
    yield from _beside(way.device_bytes / 1e9, device_gb)
    yield from _beside(way.host_bytes / 1e9, host_gb)
    yield from _beside(way.step_seconds, seconds)


def _table(title: str, *figures: str) -> Table:
    columns = ((f"Planned {x}", f"Found {x}", "Error") for x in figures)
    return Table(title, "Shape", "Tokens", "Room", "Way", *itertools.chain(*columns))


def compiled_for_an_h100(planned: Planned) -> jo.Schedule:
    arguments = h100.like((*jax.eval_shape(planned.init), planned.batch))
    with h100.with_cudnn(), h100.as_the_default_device():
        return planned.step.plan(*arguments)


def planner_memory(cases: Sequence[Case] = CASES, is_unrolled: bool = False) -> None:
    title = "The planner's figures, beside those of the step compiled for an H100"
    table = _table(title, "device GB", "host GB", "s")
    for planned in (Planned(case, "H100", "125GB", is_unrolled) for case in cases):
        try:
            schedule = compiled_for_an_h100(planned)
            found = schedule.device_bytes / 1e9, schedule.host_bytes / 1e9, schedule.step_seconds
        except MemoryError:
            found = 0, 0, 0
        table.row(*planned.cells, *_figures(planned.way, *found))


def planner_lists() -> None:
    """Unrolled layers take minutes to compile, so it has every other case."""
    planner_memory(CASES[::2], is_unrolled=True)


def planner_hosts(cases: Sequence[Case] = CASES[::2]) -> None:
    """Whether the host's bytes of a plan are enough for a list, which takes more if it may."""
    table = _table("Lists of layers that are held to 1.1 of the planned host's bytes", "s")
    for case in cases:
        planned = Planned(case, "H100", "125GB", is_unrolled=True)
        held = dict(memory=case.memory, host_memory=f"{1.1 * planned.way.host_bytes:.0f} B")
        matmuls = case.settings.get("matmuls")
        step = jo.jit(planned.train_step, donate_argnums=(0, 1), matmuls=matmuls, **held)
        seconds = 0.0
        with h100.with_cudnn(), contextlib.suppress(MemoryError):
            arguments = *jax.eval_shape(planned.init), planned.batch
            seconds = step.plan(*arguments, hardware="H100").step_seconds
        table.row(*planned.cells, *_beside(planned.way.step_seconds, seconds))


def planned_way(row: Measured) -> jo.Way:
    """From the card's data sheet and the row's own link, in the row's own format."""
    names, (model, remainder) = ("to_device", "to_host", "both_ways"), SHAPES[row.shape]
    rates: Any = {name: 1e9 * x for name, x in zip(names, row.link, strict=True)}
    with mock.patch.object(workload, "FORMATS", [("int8", remainder)]):
        ways = jo.plan(
            jax.eval_shape(model.init if row.layers == "scanned" else model.init_as_list),
            tokens_per_step=row.tokens,
            context=CONTEXT,
            device_memory=row.memory,
            host_memory="118GB",  # what a step may pin of those hosts' 128 GiB
            matmuls=row.matmuls,
            hardware=dataclasses.replace(card_hardware(row.card), **rates),
        ).ways
    return next(x for x in ways if x.clip == row.clip)


def planner_times() -> None:
    table = _table("The planner's times, beside those measured", "s")
    for row in MEASURED:
        way = ", ".join([row.card, row.layers, row.clip, row.matmuls])
        cells = _beside(planned_way(row).step_seconds, row.seconds)
        table.row(row.shape, f"{row.tokens:,}", row.memory, way, *cells)


def planner(cases: Sequence[Case] = CASES[:4]) -> None:
    start = time.perf_counter()
    hardware = jo.profile_hardware()
    profile = Table(f"The profile, which took {time.perf_counter() - start:.1f} s", "Of", "Figure")
    for row in hardware._report().rows:
        profile.row(*row)
    table = _table(f"The planner's times, with a link of {link.measure()} GB/s", "s")
    for planned in (Planned(case, hardware) for case in cases):
        table.row(*planned.cells, *_beside(planned.way.step_seconds, _seconds(planned)))


def _seconds(planned: Planned) -> float:
    schedule = planned.step.plan(*jax.eval_shape(planned.init), planned.batch)
    run = schedule.create(planned.init)

    def step() -> Any:
        nonlocal run
        *run, loss = planned.step(*run, planned.batch)
        return run, loss

    return median_seconds(step)

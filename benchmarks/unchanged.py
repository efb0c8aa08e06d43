"""Steps that nobody has tuned, under `jo.jit` and a budget."""

import collections
import dataclasses
import gc
import json
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import link
import optax
from harness import Table, median_seconds
from jaxlib._profiler import ProfilerSession
from scanned_llama import (
    LAYER_AXES,
    LLAMA_3_8B,
    QWEN_25_7B,
    QWEN_25_14B,
    QWEN_25_32B,
    Llama,
    Params,
    normalise,
)
from transformer import batches

import jax_offload as jo

KINDS = {
    "attention": "sdpa|flash|cudnn|fmha",
    "products": "nvjet|gemm|xmma|cutlass|mosaic",
    "link": "H2D|D2H",
    "rounding": "round_tiles",
    "update": "jo::|N2jo",
    "rest": "",
}
# With no warm-up, Adam's first step at 1e-5 overshoots in a model as wide and deep as the 32B one.
RATE = 1e-6
WARM_UP = 2  # calls. The second can still be much slower than those that follow


@dataclasses.dataclass(frozen=True)
class Case:
    name: str
    memory: str | None
    tokens: int = 16384
    is_scanned: bool = False  # and checkpointed, with its loss in chunks
    model: Llama = LLAMA_3_8B
    remainder: str | None = "int8"
    clips_globally: bool = False
    matmuls: str | None = None
    micro_batch: int | None = None  # tokens

    @property
    def tx(self) -> optax.GradientTransformation:
        clip = jo.clip_by_layer(1.0, layer_axes=LAYER_AXES if self.is_scanned else None)
        offload = jo.Offload(moments="int8", remainder=self.remainder)
        if self.clips_globally:
            return jo.adamw(RATE, max_grad_norm=1.0, offload=offload)
        return optax.chain(clip, jo.adamw(RATE, offload=offload))

    def init(self) -> tuple[Params, Any]:
        params = self.model.init() if self.is_scanned else self.model.init_as_list()
        return params, self.tx.init(params)

    def takes_over_from(self, other: "Case") -> bool:
        """A loop over micro-batches needs most of the pool in one piece, so it starts anew."""
        fields = "model", "is_scanned", "remainder", "clips_globally"
        return not self.micro_batch and all(getattr(self, x) == getattr(other, x) for x in fields)

    def plain_loss(self, params: Params, batch: jax.Array) -> jax.Array:
        """A list of layers, with no checkpoint and whole logits."""
        x = params["embed"][batch[:, :-1]]
        for layer in params["layers"]:
            x, _ = self.model.block(x, layer)
        logits = (normalise(x) @ params["head"]).astype(jnp.float32)
        return optax.softmax_cross_entropy_with_integer_labels(logits, batch[:, 1:]).mean()

    def value_and_grad(self, params: Params, batch: jax.Array) -> tuple[jax.Array, Params]:
        """Sums over micro-batches have the weights' type."""
        loss = self.model.loss if self.is_scanned else self.plain_loss
        if self.micro_batch is None:
            return jax.value_and_grad(loss)(params, batch)
        parts = batch.reshape(self.tokens // self.micro_batch, -1, batch.shape[1])

        def add(sums: Params, part: jax.Array) -> tuple[Params, jax.Array]:
            value, grads = jax.value_and_grad(lambda x: loss(x, part) / len(parts))(params)
            return jax.tree.map(jnp.add, sums, grads), value

        sums, values = jax.lax.scan(add, jax.tree.map(jnp.zeros_like, params), parts)
        return values.sum(), sums

    def train_step(self, params: Params, state: Any, batch: jax.Array) -> Any:
        value, grads = self.value_and_grad(params, batch)
        updates, state = self.tx.update(grads, state, params)
        return optax.apply_updates(params, updates), state, value

    def planned(
        self, hardware: str | None = None, **options: Any
    ) -> tuple[Callable[..., Any], jo.Schedule, float]:
        """The step, its schedule, and the seconds that it took to plan and compile."""
        options |= dict(memory=self.memory, matmuls=self.matmuls, donate_argnums=(0, 1))
        step = jo.jit(self.train_step, **options)
        arguments = *jax.eval_shape(self.init), next(batches(self.model, self.tokens))
        start = time.perf_counter()
        return step, step.plan(*arguments, hardware=hardware), time.perf_counter() - start


CASES = [
    Case("8B unchanged", "80GB"),
    Case("8B unchanged, 131,072 tokens", "22GB", 131072),
    Case("8B unchanged", "22GB"),
    Case("8B unchanged", "11GB"),
    Case("8B scanned and checkpointed", "80GB", is_scanned=True),
    Case("32B unchanged, no remainder", "80GB", model=QWEN_25_32B, remainder=None),
    Case("8B, global clip", "80GB", clips_globally=True),
    Case("8B, global clip, float8", "80GB", clips_globally=True, matmuls="float8"),
    Case("8B, float8", "80GB", matmuls="float8"),
    Case("8B, float8, 32,768 tokens", "22GB", 32768, matmuls="float8"),
    Case("32B, float8, no remainder", "80GB", model=QWEN_25_32B, remainder=None, matmuls="float8"),
    *(
        Case(
            f"{name}, {tokens:,} tokens in micro-batches, {matmuls or 'bfloat16'}",
            "80GB",
            tokens,
            model=dataclasses.replace(model, context=1024),
            remainder=None,
            clips_globally=True,
            matmuls=matmuls,
            micro_batch=micro_batch,
        )
        # The largest micro-batches of which no product is computed twice.
        for name, model, micro_batch, steps in [
            ("7B", QWEN_25_7B, 8192, [(None, 131072), ("float8", 262144)]),
            ("14B", QWEN_25_14B, 2048, [(None, 131072), ("float8", 262144), ("float8", 524288)]),
        ]
        for matmuls, tokens in steps
    ),
    Case("8B, one row", "80GB", 524288, model=dataclasses.replace(LLAMA_3_8B, context=524288)),
]


def kernel_milliseconds(call: Callable[[], Any]) -> str:
    """Of one call, by kind. Do this last: ending JAX's profiler can break a later launch."""
    kinds, kernels = collections.Counter[str](), collections.Counter[str]()
    options = jax.profiler.ProfileOptions()
    options.host_tracer_level = options.python_tracer_level = 0
    session = ProfilerSession(options)  # `jax.profiler.trace` would also write each event as JSON
    call()
    profile = session.stop_and_get_profile_data()
    lines = (x for plane in profile.planes if "/device:GPU" in plane.name for x in plane.lines)
    for event in (x for line in lines if line.name.startswith("Stream") for x in line.events):
        kernels[event.name] += round(event.duration_ns)
    for name in (x for x in kernels if "join" not in x):
        kinds[next(k for k, words in KINDS.items() if re.search(words, name))] += kernels[name]
    return ", ".join(f"{kind} {kinds[kind] / 1e6:.0f}" for kind in KINDS if kind != "link")


def use_cache(folder: str) -> None:
    jax.config.update("jax_compilation_cache_dir", folder)


def first_compilations(numbers: Sequence[int], cache: str) -> list[str]:
    """Their seconds. Each has a process, and all run at once."""
    environment = os.environ | {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
    environment["PYTHONPATH"] = os.pathsep.join(sys.path)
    children = [
        subprocess.Popen(
            [sys.executable, __file__, str(k), cache],
            env=environment,
            stdout=subprocess.PIPE,
            text=True,
        )
        for k in numbers
    ]
    return [child.communicate()[0].strip() for child in children]


def measure(numbers: Sequence[int]) -> None:
    """Like cases take over one another's arrays, which `jo.jit` then moves."""
    with tempfile.TemporaryDirectory() as cache:
        first = first_compilations(numbers, cache)
        use_cache(cache)
        columns = (
            "Step",
            "Budget",
            "Tokens/s",
            "s",
            "Planned s",
            "Device GB",
            "Host GB",
            "Kernels, ms",
        )
        table = Table(
            "Under jo.jit", *columns, "Compiled in s: first, cached", "Link, GB/s", "Losses"
        )
        carry: list[Any] = []
        for k, (case, seconds) in enumerate(zip((CASES[x] for x in numbers), first, strict=True)):
            step, schedule, cached = case.planned()
            if not carry or not case.takes_over_from(CASES[numbers[k - 1]]):
                carry.clear()
                gc.collect()
                carry += schedule.create(case.init)
            cells = timed(step, carry, batches(case.model, case.tokens), case.tokens, schedule)
            table.row(case.name, case.memory, *cells[:-2], f"{seconds}, {cached:.0f}", *cells[-2:])


def timed(
    step: Callable[..., Any], carry: list[Any], source: Any, tokens: int, schedule: jo.Schedule
) -> list[str]:
    times, losses = [], []

    def call() -> None:
        batch, start = next(source), time.perf_counter()
        *carry[:], loss = jax.block_until_ready(step(*carry, batch))
        times.append(time.perf_counter() - start)
        losses.append(float(loss))

    for _ in range(1 if schedule.step_seconds > 9 else WARM_UP):
        call()
    rates = link.measure()
    times.clear()
    while sum(times) < 6:
        call()
    seconds, rates = statistics.median(times), link.mean(rates, link.measure())
    return [
        f"{tokens / seconds:,.0f}",
        f"{seconds:.3f}",
        f"{schedule.step_seconds:.3f}",
        f"{schedule.device_bytes / 1e9:.1f}",
        f"{schedule.host_bytes / 1e9:.1f}",
        kernel_milliseconds(call) if seconds < 40 else "",
        str(rates),
        ", ".join(f"{x:.2f}" for x in losses),
    ]


def unchanged_8b() -> None:
    measure(range(5))


def unchanged_32b() -> None:
    measure([5])


def beside_liger() -> None:
    """PyTorch runs first, and has the card alone."""
    case = CASES[6]
    script, problem = Path(__file__).with_name("liger_llama.py"), dataclasses.asdict(case.model)
    printed = subprocess.check_output([sys.executable, script, json.dumps([problem, case.tokens])])
    seconds, nbytes = json.loads(printed.splitlines()[-1])
    print(
        f"\nWith Liger: {case.tokens / seconds:,.0f} tokens/s in {nbytes / 1e9:.1f} GB", flush=True
    )
    measure(range(6, 10))


def float8_32b() -> None:
    measure([10])


def micro_batches() -> None:
    measure(range(11, 16))


def longest_row() -> None:
    """It is compiled for an H100, with no GPU."""
    import h100

    # The default is 64, and this is all the host memory that the state leaves.
    os.environ["XLA_PJRT_GPU_HOST_MEMORY_LIMIT_GB"] = "86"
    case, columns = CASES[-1], ("Device GB", "Host GB", "Planned s", "Computed again")
    params = h100.like(jax.eval_shape(case.model.init_as_list))
    batch = h100.shaped((1, case.tokens + 1), "int32")
    step = jo.jit(case.train_step, memory=case.memory, host_memory="120GB", donate_argnums=(0, 1))
    with h100.with_cudnn():
        schedule = step.plan(params, h100.state_for(case.tx, params), batch)
    Table(case.name, *columns).row(
        f"{schedule.device_bytes / 1e9:.1f}",
        f"{schedule.host_bytes / 1e9:.1f}",
        f"{schedule.step_seconds:.0f}",
        *re.findall(r"computed again +(\S+)", repr(schedule)),
    )


def pipelined_8b(case: Case = CASES[6], memory: str = "40GB") -> None:
    loop = jo.pipelined(case.value_and_grad, case.tx, memory=memory)
    runs, source = [loop.init(case.model.init_as_list())], batches(case.model, case.tokens)

    def call() -> None:
        runs.append(jax.block_until_ready(loop.step(runs.pop(), next(source)))[0])

    call()  # which has no update to do
    seconds = median_seconds(call)
    table = Table("Under jo.pipelined", "Step", "Budget", "Tokens/s", "Kernels, ms", "Link, GB/s")
    rate = f"{case.tokens / seconds:,.0f}"
    table.row(case.name, memory, rate, kernel_milliseconds(call), str(link.measure()))


def planning_depth() -> None:
    table = Table("Planning with no GPU", "Layers", "Budget", "s", "s for each layer")
    for layers in 8, 80:
        model = dataclasses.replace(LLAMA_3_8B, layers=layers, attention="xla", context=512)
        case = Case("", "11GB", model=model)
        seconds = case.planned("H100", host_memory="1TB")[2]
        table.row(layers, case.memory, f"{seconds:.1f}", f"{seconds / layers:.2f}")


if __name__ == "__main__":
    use_cache(sys.argv[2])
    print(f"{CASES[int(sys.argv[1])].planned()[2]:.0f}")

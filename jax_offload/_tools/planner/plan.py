"""`plan`, and its report."""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import optax

from jax_offload._core import checks, trees
from jax_offload._core.report import Report, Reported
from jax_offload._core.sharding import shown_sharding
from jax_offload._memory import capacity, sizes
from jax_offload._memory.sizes import spell
from jax_offload._products.matmuls import require_float8
from jax_offload._schedule.cards import POOL_VARIABLE, named_hardware
from jax_offload._schedule.hardware import EXAMPLE, Hardware
from jax_offload._state.offload import Offload
from jax_offload._tools import profile
from jax_offload._tools.planner import ways as searching
from jax_offload._tools.planner.options import Option, Options
from jax_offload._tools.planner.stand_in import StandIn, of_shapes
from jax_offload._tools.planner.ways import Way
from jax_offload._tools.planner.workload import Workload
from jax_offload.finetune.models.mlp import Experts
from jax_offload.finetune.recipe import Recipe

OPTIMIZERS, MATMULS = tuple(searching.OPTIMIZERS), ("bfloat16", "float8")
CONTEXT = 2048


def _when_read(compute: Callable[["Plan"], Any]) -> Any:
    return dataclasses.field(default=functools.cached_property(compute), init=False)


@dataclasses.dataclass(frozen=True, repr=False)
class Plan(Reported):
    """What `plan` returns. It prints as a table of the ways, with the code for the best one.

    The ways are searched when they are first read, which takes a few seconds.

    Attributes:
      subject: the model and the machine, in words.
      hardware: that machine.
      assumptions: what the predictions rest on.
      ways: the formats and clips that fit under `jit`, the best first.
      advice: on the best way, or on what more would make one fit.
      options: the settings that were compared for a plain `jax.jit`, from exact to smallest.
      best: the one of them to take, or None if none fits.
      verdict: what to do with a plain step, in words.
    """

    work: dataclasses.InitVar[Workload]
    subject: str
    hardware: Hardware
    assumptions: tuple[str, ...]
    ways: tuple[Way, ...] = _when_read(lambda x: searching.ways(x._work))
    advice: str = _when_read(lambda x: x._advice())
    options: tuple[Option, ...] = _when_read(lambda x: x._plain[0])
    best: Option | None = _when_read(lambda x: x._plain[1])  # noqa: RUF009
    verdict: str = _when_read(lambda x: x._plain[2])

    def __post_init__(self, work: Workload) -> None:
        self._work: Workload
        object.__setattr__(self, "_work", work)

    def __getstate__(self) -> dict[str, Any]:
        """A pickle or a copy has the answers, and not the graphs that gave them."""
        return {x.name: getattr(self, x.name) for x in dataclasses.fields(self)}

    @functools.cached_property
    def _plain(self) -> tuple[tuple[Option, ...], Option | None, str]:
        return Options(self._work).compare()

    @property
    def offload(self) -> Offload:
        """The best setting for a plain step. Raises MemoryError if none fits."""
        if self.best is None:
            rest = "One under jax_offload.jit does; see Plan.ways." if self.ways else self.advice
            raise MemoryError(f"{self.verdict} {rest}")
        return self.best.offload

    def _advice(self) -> str:
        if not self.ways:
            return searching.what_would_do(self._work)
        rate, gives_up = self._work.tokens / self.ways[0].step_seconds, self.ways[0].gives_up
        numbers = " ".join(gives_up) or "It has optax's numbers."
        return f"The first way trains {rate:,.0f} tokens a second. {numbers}"

    def _report(self) -> Report:
        columns: dict[str, Callable[[Way], str]] = {
            "Clip": lambda x: x.clip,
            "Moments": lambda x: x.offload.moments,
            "Remainder": lambda x: str(x.offload.remainder),
            "Sums": lambda x: x.offload.sums,
            "On the host": lambda x: ", ".join(x.on_host) or "nothing",
            "Device\nGB": lambda x: f"{x.device_bytes / 1e9:,.1f}",
            "Host\nGB": lambda x: f"{x.host_bytes / 1e9:,.1f}",
            "Step\nms": lambda x: f"{x.step_seconds * 1e3:,.0f}",
        }
        if all(x.accumulate == 1 for x in self.ways):
            del columns["Sums"]
        return Report(
            [[cell(way) for cell in columns.values()] for way in self.ways],
            title=self.subject,
            header=list(columns),
            verdict=self.advice,
            notes=self.assumptions,
            bold=[0],
            code=(self.ways[0].command or self.ways[0].code) if self.ways else "",
        )


def _assumptions(work: Workload) -> Iterator[str]:
    model, recipe, (rows, context) = work.model, work.recipe, work.batch
    mlp, calls = model.layers[-1].mlp, recipe.accumulate
    experts = f", {mlp.chosen} of {mlp.count} experts a token" if isinstance(mlp, Experts) else ""
    yield (
        f"The estimates are for a transformer of width {model.width:,} and depth "
        f"{len(model.layers)}{experts}, with a vocabulary of {model.vocabulary:,}. It computes in "
        "bfloat16, with cuDNN's attention."
    )
    trained = f"adapters of rank {recipe.lora}" if recipe.lora else "all weights"
    yield (
        f"A step trains {trained} with {recipe.optimizer}, in {_counted(calls, 'call')} of "
        f"{_counted(rows, 'row')} of {context:,} tokens."
    )
    if work.devices > 1:
        yield (
            f"The {work.devices} devices share the tokens evenly, and each has a link of its "
            f"own. {work.gpus} are on this host. Their communication is not counted."
        )
    if work.hardware.device_memory is None:
        yield "This hardware has no GPU and no link, so the times are rough."
    elif not recipe.device_memory:
        yield (
            f"JAX takes 75% of a card unless {POOL_VARIABLE} says otherwise, and a step takes at "
            "most 95% of that. Set it to 0.96 if no other program uses the card."
        )
    if work.hardware.device_memory is not None:
        yield "If the host has room, a real step may pin more of it to be a little faster."
    if work.why_not_int8:
        yield work.why_not_int8


def _counted(count: int, noun: str) -> str:
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"


@functools.cache
def _profiled() -> Hardware:
    return profile.profile_hardware()


def _hardware(given: object) -> Hardware:
    """This machine's rates are measured once, and its free memory every time."""
    if isinstance(given, Hardware):
        return given
    if isinstance(given, str):
        return named_hardware(given)
    if given is not None:
        raise TypeError(
            f"hardware is a {type(given).__name__}; pass a card's name, "
            "jax_offload.profile_hardware(), or jax_offload.Hardware(**fields)."
        )
    if profile.has_gpu():
        return dataclasses.replace(_profiled(), host_memory=capacity.host_memory())
    name = f"{EXAMPLE.name} (an example, since this machine has no GPU)"
    return dataclasses.replace(
        EXAMPLE, name=name, device_memory=named_hardware("H100").device_memory
    )


def _shapes(params: optax.Params) -> optax.Params:
    """A plan must not keep the user's arrays alive."""
    if isinstance(params, int | float | str):
        raise TypeError(
            f"params is {params!r}; it must be a tree of arrays or ShapeDtypeStructs, such as "
            "jax.eval_shape(init) gives. `jax-offload plan` takes a count or a model's name."
        )
    paths, leaves, structure = trees.named_leaves("params", params)
    remedy = "Give just what is trained, such as nnx.state(model, nnx.Param)."
    checks.dtypes(paths, leaves, checks.FLOATS, remedy)
    shapes = [
        jax.ShapeDtypeStruct(
            getattr(x, "shape", ()), jnp.result_type(x), sharding=shown_sharding(x)
        )
        for x in leaves
    ]
    if not sum(x.size for x in shapes):
        raise ValueError("params has no elements, so there is nothing to plan.")
    return structure.unflatten(shapes)


def plan(
    params: optax.Params,
    *,
    tokens_per_step: int | str,
    device_memory: float | str | None = None,
    hardware: Hardware | str | None = None,
    host_memory: float | str | None = None,
    accumulate: int = 1,
    context: int | str | None = None,
    optimizer: str = "adamw",
    matmuls: str | None = None,
    lora: int | None = None,
    skip_nonfinite: bool = False,
    experts_per_token: int = 2,
) -> Plan:
    """Predicts whether, how and how fast a transformer can be trained, from shapes alone.

    It asks the scheduler of `jit` about a transformer of the same sizes. Print the result for the
    formats and clips that fit, and for the code of the best. `.best` and `.offload` are for a step
    under a plain `jax.jit`. Once you have a step, `jit(step).plan` is exact where this guesses.

    Args:
      params: a tree of arrays or of `ShapeDtypeStruct`, with their shardings if they have any.
      tokens_per_step: for one update of the weights, over all devices and calls. It is rounded up
        to whole rows.
      device_memory: what a step may take of each device, in bytes or as "80 GiB". By default it is
        what `jit` would take of the hardware's.
      hardware: by default this machine, which is profiled once. If it has no GPU, the plan is for
        an example H100, and says so. It may also be a common card's name, such as "RTX 4090".
      host_memory: what can be pinned. By default, the hardware's.
      accumulate: the calls among which a step's tokens are divided.
      context: the tokens of a sequence; at most 2,048 by default.
      optimizer: "adamw", "lion" or "muon".
      matmuls: "float8" plans for that option of `jit`.
      lora: the rank of adapters on every linear layer. `params` are then frozen.
      skip_nonfinite: plans for that option of the optimizer, which rules out a clip by layer.
      experts_per_token: of a mixture, since its shapes do not tell.

    Example:
      >>> params = [jax.ShapeDtypeStruct((4096, 4096), "float32")] * 400
      >>> jo.plan(params, tokens_per_step=8192, device_memory="1 TB").offload.mode
      'off'
    """
    params, chosen = _shapes(params), sizes.count("experts_per_token", experts_per_token)
    if not isinstance(skip_nonfinite, bool):
        raise TypeError(f"skip_nonfinite is {skip_nonfinite!r}; it must be True or False.")
    recipe = Recipe(
        optimizer=optimizer,
        matmuls="bfloat16" if matmuls is None else matmuls,
        lora=0 if lora is None else sizes.count("lora", lora),
        accumulate=sizes.count("accumulate", accumulate),
        device_memory=None
        if device_memory is None
        else sizes.nbytes("device_memory", device_memory),
        host_memory=None
        if host_memory is None
        else sizes.nbytes("host_memory", host_memory, sizes.LEAST_HOST_BYTES),
    )
    return plan_for(
        params,
        of_shapes([x.shape for x in jax.tree.leaves(params)], chosen),
        recipe,
        tokens=sizes.count("tokens_per_step", tokens_per_step),
        context=None if context is None else sizes.count("context", context),
        hardware=hardware,
        skip_nonfinite=skip_nonfinite,
    )


def plan_for(
    params: optax.Params,
    stand_in: StandIn,
    recipe: Recipe,
    *,
    tokens: int,
    context: int | None,
    hardware: Hardware | str | None,
    skip_nonfinite: bool,
    may_accumulate: bool = False,
) -> Plan:
    """With `may_accumulate`, a step that does not fit is divided as the fine-tuner divides it."""
    for name, accepted in ("optimizer", OPTIMIZERS), ("matmuls", MATMULS):
        if not isinstance(value := getattr(recipe, name), str) or value not in accepted:
            raise ValueError(f"{name} is {value!r}; it must be one of {accepted}.")
    if recipe.accumulate > tokens:
        raise ValueError(f"accumulate is {recipe.accumulate}, and a step has only {tokens} tokens.")
    hardware = _hardware(hardware)
    if recipe.matmuls == "float8":
        require_float8("float8", hardware.name, hardware.capability)
    if recipe.host_memory:  # with a unit, without which a small size would be taken for ambiguous
        hardware = dataclasses.replace(hardware, host_memory=f"{recipe.host_memory} B")  # type: ignore[arg-type]
    work = Workload(params, stand_in, (1, 1), recipe, skip_nonfinite, hardware)
    each, longest = tokens / (recipe.accumulate * work.devices), stand_in.model.context
    rows = math.ceil(each / (context or min(CONTEXT, longest)))
    context = context or min(longest, 64 * math.ceil(each / rows / 64))
    if context > longest:  # which the fine-tuner refuses
        stand_in = stand_in._replace(name=None)
    work = dataclasses.replace(work, batch=(work.devices * rows, context), stand_in=stand_in)
    found = _plan_of(work)
    if may_accumulate and not found.ways and (calls := searching.fewest_calls(work)):
        recipe, batch = dataclasses.replace(recipe, accumulate=calls), (rows // calls, context)
        return _plan_of(dataclasses.replace(work, batch=batch, recipe=recipe))
    return found


def _plan_of(work: Workload) -> Plan:
    hardware = work.hardware
    memory = work.recipe.device_memory or hardware.device_memory
    device = f"{spell(int(memory), 'B')} on the device and " if memory else ""
    subject = (
        f"{spell(work.size)} parameters and {work.tokens:,} tokens a step, on {hardware.name}, "
        f"with {device}{spell(hardware.host_memory, 'B')} on the host."
    )
    return Plan(work, subject, hardware, tuple(_assumptions(work)))

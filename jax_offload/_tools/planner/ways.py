"""Each format and clip in which `jit` can schedule the stand-in's step, and the code for it."""

import bisect
import dataclasses
import itertools
import math
import shlex
from collections.abc import Iterator
from typing import Any, Literal

import jax

from jax_offload._memory import sizes
from jax_offload._memory.sizes import spell
from jax_offload._optimizers.adam import adamw
from jax_offload._optimizers.lion import lion
from jax_offload._optimizers.muon import muon
from jax_offload._schedule.budget import Budget, DoesNotFit, host_bytes_of
from jax_offload._schedule.search import Point
from jax_offload._schedule.summary import summarise
from jax_offload._state.offload import Offload
from jax_offload._tools.planner.stand_in import Shape
from jax_offload._tools.planner.workload import Workload, pretending_cudnn
from jax_offload._transforms.jit import collector_paused, estimated
from jax_offload.finetune.config import Config, flag
from jax_offload.finetune.models import lora
from jax_offload.finetune.recipe import Recipe, counts_of_calls
from jax_offload.finetune.step import Step, make_optimizer, settings

OPTIMIZERS: dict[str, Any] = {"adamw": adamw, "lion": lion, "muon": muon}
# A way must be so many times faster for each degree of exactness that it gives up.
_WORTHWHILE, _DEGREES = 1.1, {"float32": 0, "bfloat16": 0.5, "int8": 1.5, "none": 3.5}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Way:
    """A format and a clip, and what `jit` is predicted to make of a step that has them.

    Attributes:
      code: its lines. They take `params` and a `train_step(params, state, batch)` that uses `tx`,
        and give `tx` and `step`. Their comments say what else you must see to.
      command: the `jax-offload finetune` command for it. It is empty if there is none.
      device_bytes: the most that a step holds on each device.
      host_bytes: all that this machine pins: state, weights, activations and gradients.
      step_seconds: for all the tokens of a step, in however many calls.
      gives_up: how its numbers differ from those of optax with a global clip and a float32 master.
      offload: the optimizer's setting.
      clip: "global" for `max_grad_norm`, or "by layer" for `clip_by_layer`.
      accumulate: the calls in a step.
      on_host: which of "state", "weights", "activations" and "gradients" are there, if in part.
      host_shapes: those of the stacks of weights that are on the host.
      remat: whether some products are computed again for the backward pass.
      chunk_loss: whether the logits exist for only some tokens at a time.
      gradients: "recompute" if the backward pass runs twice, and otherwise "keep".
      activations: "host" if some of them wait there, and otherwise "device".
      streamed: whether the step is scheduled, which under `jit` it always is.
    """

    offload: Offload
    clip: Literal["global", "by layer"]
    accumulate: int
    code: str
    command: str = ""
    device_bytes: int
    host_bytes: int
    step_seconds: float
    gives_up: tuple[str, ...]
    on_host: tuple[str, ...]
    host_shapes: tuple[Shape, ...]
    remat: bool
    chunk_loss: bool
    gradients: Literal["keep", "recompute"]
    activations: Literal["device", "host"]
    streamed: bool = True


def _outcome(work: Workload, recipe: Recipe) -> Point | DoesNotFit:
    """The advice asks again about steps that were tried as ways."""
    key = recipe, work.batch, work.hardware.host_memory
    # A global clip needs no less than one by layer, though near the limit it may have more luck.
    twin = work.outcomes.get((dataclasses.replace(recipe, clip="by-layer"), *key[1:]))
    if isinstance(twin, DoesNotFit) and 4 * twin.lacking_bytes > twin.least_bytes:
        return twin
    if key not in work.outcomes:
        try:
            work.outcomes[key] = _scheduled(work, recipe)
        except DoesNotFit as error:
            work.outcomes[key] = error.with_traceback(None)
    return work.outcomes[key]


def _scheduled(work: Workload, recipe: Recipe) -> Point:
    """Raises `DoesNotFit`."""
    recipe = dataclasses.replace(recipe, device_memory=None, host_memory=None)
    tx = make_optimizer(config := Config(learning_rate=1e-5), recipe)
    if recipe.clip == "global" and not (work.skip_nonfinite or work.stand_in.name):
        # The fine-tuner always skips, for which a step that accumulates must keep its gradients.
        how = settings(config, recipe.optimizer) | dict(offload=recipe.offload, max_grad_norm=1.0)
        calls = recipe.accumulate if recipe.accumulate > 1 else None
        tx = OPTIMIZERS[recipe.optimizer](**how, accumulate=calls)
    model = work.in_stacks_of(recipe.stack_size)
    step = Step(model, recipe, tx)
    step.model, params = model, recipe.abstract(model)
    (rows, context), host = work.batch, work.hardware.host_memory / work.gpus
    state = jax.eval_shape(step.tx.init, lora.split(params)[0])
    memory = work.device_memory
    limits = memory or host, work.machine(params), host if memory else 0
    budget = Budget(*limits, wants_only_figures=True)
    with pretending_cudnn():
        batch = jax.ShapeDtypeStruct((rows, context + 1), "int32")
        return estimated(step.call, budget, state, params, batch)


def offload_code(offload: Offload) -> str:
    default = dataclasses.asdict(Offload(offload.mode))
    changed = [f"{k}={x!r}" for k, x in dataclasses.asdict(offload).items() if x != default[k]]
    return f"Offload({', '.join([repr(offload.mode), *changed])})"


def _keywords(**values: object) -> str:
    return "".join(f", {name}={value}" for name, value in values.items() if value)


def _code(work: Workload, recipe: Recipe, is_too_large: bool) -> Iterator[str]:
    axis, is_global, is_split = work.stand_in.layer_axis, recipe.clip == "global", work.devices > 1
    matrices = [x for x in dict.fromkeys(y.shape for y in work.leaves) if work.is_orthogonalised(x)]
    if recipe.lora:
        yield "# `tx` is for the adapters. Let the step take and return the frozen weights too."
    elif matrices:
        yield f"matrices = {matrices}  # the other leaves get AdamW"
        yield f"matrix = optax.contrib.MuonDimensionNumbers({0 if axis else -2}, -1)"
        yield "numbers = jax.tree.map(lambda x: matrix if x.shape in matrices else None, params)"
    if recipe.accumulate > 1:
        yield f"# Call the step {recipe.accumulate} times, each with its share of the tokens."
    if recipe.stack_size:
        yield f"# Scan the layers in stacks of at most {recipe.stack_size}."
    if is_too_large:
        yield "# Make the weights and the state in their places, with step.plan(...).create(init)."
    yield f"offload = jo.{offload_code(recipe.offload)}"
    arguments = _keywords(
        max_grad_norm=is_global and 1.0,
        skip_nonfinite=work.skip_nonfinite,
        accumulate=recipe.accumulate > 1 and recipe.accumulate,
        muon_weight_dimension_numbers=matrices and not recipe.lora and "numbers",
        sharding=is_split and not recipe.lora and "jax.tree.map(lambda x: x.sharding, params)",
    )
    yield f"tx = jo.{recipe.optimizer}(1e-5, offload=offload{arguments})"
    if not is_global and axis is not None:
        depths = sorted({x.shape[axis] for x in work.leaves if x.ndim > 2})
        is_stack = f"x.ndim > 1 and x.shape[{axis}] in {depths}"
        yield f"axes = jax.tree.map(lambda x: {axis} if {is_stack} else None, params)"
    if not is_global:
        axes = None if axis is None else "axes"
        yield f"tx = optax.chain(jo.clip_by_layer(1.0, layer_axes={axes}), tx)"
    limits = {name: x and repr(x) for name, x in _limits(recipe).items()}
    yield f"step = jo.jit(train_step, donate_argnums=(0, 1){_keywords(**limits)})"


def _limits(recipe: Recipe) -> dict[str, str | None]:
    """The arguments of `jit` that the user has given."""
    given = dict(memory=recipe.device_memory, host_memory=recipe.host_memory)
    limits = {name: f"{int(x) / 1e9:.10g}GB" if x else None for name, x in given.items()}
    return limits | dict(matmuls="float8" if recipe.matmuls == "float8" else None)


def _command(work: Workload, recipe: Recipe) -> str:
    if not (name := work.stand_in.name):
        return ""
    (rows, context), limits = work.batch, _limits(recipe)
    flags = dict(model=name, batch=rows * recipe.accumulate, context=context)
    usual, ours = Recipe(), ("optimizer", "lora", "matmuls", "accumulate", "clip")
    flags |= {x: getattr(recipe, x) for x in ours if getattr(recipe, x) != getattr(usual, x)}
    if not recipe.lora:
        flags |= dict(moments=recipe.moments, remainder=recipe.remainder)
    flags |= dict(device_memory=limits["memory"], host_memory=limits["host_memory"])
    words = [str(word) for key, x in flags.items() if x for word in (flag(key), x)]
    return f"jax-offload finetune DATA RUN {shlex.join(words)}"


def _way(work: Workload, recipe: Recipe, point: Point) -> Way:
    step, estimate, summary = point.step, point.estimate, summarise(point)
    weights = [x.aval for x in summary.others if x in estimate.choices.host]
    parked, stacks = estimate.choices.parked, [x.shape for x in work.leaves if x.ndim > 2]
    gradients = {x for x in parked if step.is_a_gradient(x)}
    on_host = dict(
        state=summary.bytes_of(summary.state)[1],
        weights=weights,
        activations=parked - gradients,
        gradients=gradients,
    )
    shapes = [x.shape for x in weights if x.ndim > 2 and work.stand_in.layer_axis is not None]
    if recipe.stack_size:  # a stack counts if any part of it is there
        shapes = [x for x in stacks if any(x[1:] == part[1:] for part in shapes)]
    host_shapes = []  # for each of the stand-in's stacks, the user's that is most like it
    for like in shapes:
        stacks.sort(key=lambda x: (abs(math.prod(x) - math.prod(like)), x != like))
        host_shapes += [stacks.pop(0)] if stacks else []
    is_too_large = work.gpus * work.state_bytes(recipe.offload) > work.hardware.host_memory
    return Way(
        offload=recipe.offload,
        clip="global" if recipe.clip == "global" else "by layer",
        accumulate=recipe.accumulate,
        code="\n".join(_code(work, recipe, is_too_large or bool(weights))),
        command=_command(work, recipe),
        device_bytes=point.blended(lambda x: x.device_bytes),
        host_bytes=work.gpus * point.blended(host_bytes_of),
        step_seconds=recipe.accumulate * point.seconds,
        gives_up=tuple(recipe.gives_up()),
        on_host=tuple(name for name, found in on_host.items() if found),
        host_shapes=tuple(dict.fromkeys(host_shapes)),
        remat=summary.repeated > 0,
        chunk_loss=any(x.seeds and not any(map(step.layer_of, x.nodes)) for x in estimate.stages),
        gradients="recompute" if step.demand.recompute else "keep",
        activations="host" if on_host["activations"] else "device",
    )


def _ladders(work: Workload) -> Iterator[list[Recipe]]:
    """Each has the formats from the most compact to the most exact."""
    formats, recipe = list(work.formats())[::-1], work.recipe
    yield formats
    if recipe.accumulate > 1 and not (recipe.lora or work.stand_in.name):
        yield [dataclasses.replace(x, sums="bfloat16") for x in formats[:-1]]
    # A skip needs all gradients before any update, and so would undo the gain of this clip.
    elif recipe.accumulate == 1 and not (recipe.lora or work.skip_nonfinite):
        yield [dataclasses.replace(x, clip="by-layer") for x in formats]


def _fitting(work: Workload, recipe: Recipe) -> tuple[Recipe, Point] | None:
    """The fine-tuner cuts its stacks where even the most compact state would not fit otherwise."""
    room = (work.device_memory or 0) + work.hardware.host_memory / work.gpus
    model, tokens = work.model, math.prod(work.batch) // work.devices
    inputs = 2 * tokens * model.width * (len(model.layers) - 1)  # which a scan always saves
    if (held := work.weight_bytes + work.state_bytes(recipe.offload) + inputs) > room:
        return None
    found = _outcome(work, recipe)
    may_cut = work.stand_in.name and (recipe.lora or recipe.moments == "int8")
    # Shorter stacks free no more of the device than the stacks hold.
    if isinstance(found, DoesNotFit) and may_cut and found.lacking_bytes < held:
        found = _outcome(work, recipe := recipe.in_short_stacks(model))
    return (recipe, found) if isinstance(found, Point) else None


@collector_paused()
def ways(work: Workload) -> tuple[Way, ...]:
    """The best comes first. A master is given up only where no format that has one fits."""
    found = dict[Recipe, Point]()
    for ladder in reversed(list(_ladders(work))):
        # If a format does not fit, no more exact one does.
        tried = (_fitting(work, x) for x in ladder if x.remainder != "none")
        fitting = list(itertools.takewhile(bool, tried))
        if not fitting and ladder[0].remainder == "none":
            fitting = [_fitting(work, ladder[0])]
        found.update(filter(None, fitting))

    def rank(recipe: Recipe) -> float:
        degrees = _DEGREES[recipe.moments] + _DEGREES[recipe.remainder] + 2 * _DEGREES[recipe.sums]
        return found[recipe].seconds * _WORTHWHILE ** (degrees + (recipe.clip != "global"))

    return tuple(_way(work, x, found[x]) for x in sorted(found, key=rank))


def _more(nbytes: float, where: str) -> list[str]:
    """Rounded up to three digits."""
    unit = 10 ** max(0, len(str(math.ceil(nbytes))) - 3)
    return [f"{spell(unit * math.ceil(nbytes / unit), 'B')} more on {where}"] if nbytes > 0 else []


@collector_paused()
def fewest_calls(work: Workload) -> int | None:
    """The least `accumulate` that fits, for a step that does not fit as it is."""
    (rows, context), smallest = work.batch, list(work.formats())[-1]

    def fits(count: int) -> bool:
        recipe = dataclasses.replace(smallest, accumulate=count * smallest.accumulate)
        divided = dataclasses.replace(work, batch=(rows // count, context), recipe=recipe)
        return _fitting(divided, recipe) is not None

    counts = list(counts_of_calls(rows // work.devices))[1:]
    if not (counts and fits(counts[-1])):
        return None
    first = bisect.bisect_left(counts, True, hi=len(counts) - 1, key=fits)
    return smallest.accumulate * counts[first]


@collector_paused()
def what_would_do(work: Workload) -> str:
    """For when no way fits."""
    smallest, memory = list(_ladders(work))[-1][0], work.device_memory
    host = work.hardware.host_memory

    def least(host: int) -> tuple[int, int]:
        """The bytes of a device and of the host, if the host has so many."""
        roomy = dataclasses.replace(work.hardware, host_memory=f"{host} B")  # type: ignore[arg-type]
        found = _outcome(dataclasses.replace(work, hardware=roomy), smallest)
        if isinstance(found, DoesNotFit):
            return found.least_bytes, found.host_bytes * work.gpus
        return 0, host_bytes_of(found.estimate) * work.gpus

    if not memory:  # the CPU has only one
        remedies = _more(work.gpus * least(host)[0] - host, "the host")
    else:
        remedies = _more(least(host)[0] - memory, "each device")
        device, needed = least(sizes.MOST)
        if needed > host:
            both = _more(device - memory, "each device") + _more(needed - host, "the host")
            remedies.append(" and ".join(both))
    if calls := fewest_calls(work):
        remedies.append(f"accumulate={calls}")
    return f"No way fits. One would with {', or with '.join(remedies) or 'more memory'}."

"""Compares the settings of `Offload` for a model, and picks one."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Iterator

import jax
import jax.numpy as jnp
import optax

from jax_offload._core import checks, sizes, trees
from jax_offload._core.sharding import shown_sharding
from jax_offload._core.sizes import spell
from jax_offload._memory import capacity
from jax_offload._optimizers.adam import adam_rule
from jax_offload._optimizers.config import OptimizerConfig
from jax_offload._state.layout import LeafLayout, lay_out
from jax_offload._state.offload import Offload
from jax_offload._tools import cost_model, profile
from jax_offload._tools.cost_model import Share, step_seconds
from jax_offload._tools.hardware import EXAMPLE, Hardware
from jax_offload._tools.report import Report, Reported

# Moments and remainder, from exact to smallest.
_FORMATS = [("float32", "float32"), ("bfloat16", "bfloat16"), ("int8", "bfloat16"), ("int8", None)]
_FILLED = 0.9  # of the device by a budget, since activations are only estimated
_WORTHWHILE = 0.95  # a less plain setting must cut the time to this


@dataclasses.dataclass(frozen=True)
class Option:
    """One setting, and what is predicted for it.

    Attributes:
      offload: the setting.
      remat: whether each layer is under `jax.checkpoint`, which the model must see to.
      fits: in both memories.
      device_bytes: the most that a step holds on each device.
      device_state_bytes: the optimizer's part of that.
      host_bytes: the pinned state of all devices on this machine.
      step_seconds: with no global clip.
      clipped_seconds: with one, or with `skip_nonfinite`.
      pipelined_seconds: the same in `jax_offload.pipelined`.
    """

    offload: Offload
    remat: bool
    fits: bool
    device_bytes: int
    device_state_bytes: int
    host_bytes: int
    step_seconds: float
    clipped_seconds: float
    pipelined_seconds: float


@dataclasses.dataclass(frozen=True, repr=False)
class Plan(Reported):
    """See `plan`. It prints as a table.

    Attributes:
      subject: the model and the machine, in words.
      hardware: that machine.
      options: every setting that was compared, from the exact format to the smallest.
      best: the one to take, or None if none fits.
      verdict: what to do, in words.
      assumptions: what the predictions rest on.
    """

    subject: str
    hardware: Hardware
    options: tuple[Option, ...]
    best: Option | None
    verdict: str
    assumptions: tuple[str, ...]

    @property
    def offload(self) -> Offload:
        """The best setting. Raises MemoryError if none fits."""
        if self.best is None:
            raise MemoryError(self.verdict)
        return self.best.offload

    def _report(self) -> Report:
        options, settings = self.options, [option.offload for option in self.options]
        columns = {
            "Mode": [x.mode for x in settings],
            "Moments": [x.moments for x in settings],
            "Remainder": [str(x.remainder) for x in settings],
            "Budget\nGB": [_gigabytes(x.device_budget) * bool(x.device_budget) for x in settings],
            "Remat": ["yes" if x.remat else "no" for x in options],
            "Device\nGB": [_gigabytes(x.device_bytes) for x in options],
            "Host\nGB": [_gigabytes(x.host_bytes) for x in options],
            "Step\nms": [_milliseconds(x.step_seconds) for x in options],
            "Clipped\nms": [_milliseconds(x.clipped_seconds) for x in options],
            "Pipelined\nms": [_milliseconds(x.pipelined_seconds) for x in options],
            "Fits": ["best" if x == self.best else "yes" if x.fits else "no" for x in options],
        }
        for name in ("Remainder", "Budget\nGB"):
            if len(set(columns[name])) == 1:
                del columns[name]
        return Report(
            list(zip(*columns.values(), strict=True)),
            title=self.subject,
            header=list(columns),
            verdict=self.verdict,
            notes=self.assumptions,
            bold=[i for i, option in enumerate(options) if option == self.best],
        )


def _gigabytes(nbytes: int) -> str:
    return f"{nbytes / 1e9:,.{3 if 0 < nbytes < 1e9 else 1}f}"


def _milliseconds(seconds: float) -> str:
    return f"{seconds * 1e3:,.{2 if seconds < 0.01 else 0}f}"


def _code(offload: Offload) -> str:
    """As one would write it."""
    default = dataclasses.asdict(Offload(offload.mode))
    changed = [
        f"{field}={value:_}" if isinstance(value, int) else f"{field}={value!r}"
        for field, value in dataclasses.asdict(offload).items()
        if value != default[field]
    ]
    return f"Offload({', '.join([repr(offload.mode), *changed])})"


def _format(offload: Offload) -> tuple[str, str | None]:
    return offload.moments, offload.remainder


def _fastest(options: list[Option]) -> Option | None:
    """Of those that fit. An earlier one is plainer, and gives way only to a clear gain."""
    fitting = [option for option in options if option.fits]
    least = min((option.step_seconds for option in fitting), default=0)
    return next((x for x in fitting if _WORTHWHILE * x.step_seconds <= least), None)


class _Model:
    def __init__(self, params: optax.Params, tokens: int) -> None:
        self.paths, leaves, _ = trees.named_leaves("params", params)
        if isinstance(params, int | float | str):
            raise TypeError(
                f"params is {params!r}; it must be a tree of arrays or ShapeDtypeStructs, such as "
                "jax.eval_shape(init) gives. `jax-offload plan --params` takes a count."
            )
        checks.dtypes(self.paths, leaves, checks.FLOATS)
        self.shapes = [jnp.shape(leaf) for leaf in leaves]
        if not any(map(math.prod, self.shapes)):
            raise ValueError("params has no elements, so there is nothing to plan.")
        self.halves = [jnp.result_type(leaf).itemsize == 2 for leaf in leaves]
        self.shardings = [shown_sharding(leaf) for leaf in leaves]

        meshes = [sharding.mesh for sharding in self.shardings if sharding]
        devices = max((mesh.size for mesh in meshes), default=1)
        # An abstract mesh does not say where its devices are, so all are taken to be here.
        local = [len(mesh.local_devices) for mesh in meshes if isinstance(mesh, jax.sharding.Mesh)]
        self.gpus = max(local, default=0) or devices
        self.shares = functools.cache(self._shares)
        shares = self.shares(Offload())
        self.work = cost_model.Workload(
            size=sum(map(math.prod, self.shapes)),
            width=cost_model.width_of(self.shapes),
            stacked=cost_model.is_stacked(self.shapes),
            tokens=tokens,
            devices=devices,
            param_bytes=sum(leaf.param for leaf in shares),
            cast_bytes=sum(leaf.param // 2 for leaf in shares if not leaf.is_half),
        )

    def _shares(self, offload: Offload) -> list[Share]:
        def share(leaf: LeafLayout, is_half: bool) -> Share:
            param = math.prod(leaf.local_shape) * (2 if is_half else 4)
            return Share(param, leaf.local_bytes, is_half, leaf.offloaded)

        storage = OptimizerConfig(adam_rule(0.9, 0.999, 1e-8, 0.0), 1e-3, offload=offload).storage()
        layouts, _ = lay_out(
            self.paths,
            self.shapes,
            self.halves,
            self.shardings,
            [storage] * len(self.paths),
            offload,
        )
        return list(map(share, layouts, self.halves))

    def formats(self) -> list[Offload]:
        """Float32 parameters have no remainder, so for them some formats are the same."""
        pairs = [(m, r if any(self.halves) else "float32") for m, r in _FORMATS]
        return [Offload(moments=m, remainder=r) for m, r in dict.fromkeys(pairs)]


@dataclasses.dataclass(frozen=True)
class _Search:
    model: _Model
    hardware: Hardware
    device_memory: int | None  # None if the device is the CPU, which has only the host's

    def predict(self, offload: Offload, remat: bool) -> Option:
        work, gpus, leaves = self.model.work, self.model.gpus, self.model.shares(offload)
        on_device = sum(leaf.state for leaf in leaves if not leaf.offloaded)
        host = gpus * sum(leaf.state for leaf in leaves if leaf.offloaded)
        device = work.peak_bytes(remat) + on_device
        if self.device_memory is None:
            fits = gpus * device + host <= self.hardware.host_memory
        else:
            fits = device <= self.device_memory and host <= self.hardware.host_memory
        seconds = step_seconds(work, leaves, offload, self.hardware, remat=remat, gpus=gpus)
        return Option(offload, remat, fits, device, on_device, host, *seconds)

    def modes(self, format: Offload) -> list[Offload]:
        modes = [dataclasses.replace(format, mode="off"), format]
        # Compact state crosses the link in about as few bytes as the threads' gradients would.
        if format.moments == "float32":
            rates = self.hardware.host_rates
            threads = max(rates, key=rates.__getitem__)
            clearly = rates[max(rates)] < _WORTHWHILE * rates[threads]
            modes.append(Offload("cpu", threads=threads if clearly else None))
        return modes

    def budgeted(self, format: Offload, remat: bool, filled: float) -> list[Option]:
        room = int(filled * (self.device_memory or 0)) - self.model.work.peak_bytes(remat)
        if room <= 0:
            return []
        budget = room - room % 10 ** max(0, len(str(room)) - 3)  # three digits, to be typed
        settings = (dataclasses.replace(x, device_budget=budget) for x in self.modes(format)[1:])
        return [self.predict(offload, remat) for offload in settings]

    def best(self, format: Offload) -> Option | None:
        """Rematerialised only if it must be, so that `Plan.offload` suits the model as it is."""
        for filled, remat in itertools.product((_FILLED, 1.0), (False, True)):
            whole = [self.predict(offload, remat) for offload in self.modes(format)]
            if whole[0].fits:
                return whole[0]  # nothing is faster than not to offload
            if best := _fastest(whole + self.budgeted(format, remat, filled)):
                return best
        return None

    def rows(self, format: Offload, best: Option | None) -> list[Option]:
        """Each mode, rematerialised if it must be; and the best, if that has a budget."""
        rows = []
        for offload in self.modes(format):
            kept = self.predict(offload, remat=False)
            has_room = kept.fits or kept.device_bytes <= (self.device_memory or 0)
            rows.append(kept if has_room else self.predict(offload, remat=True))
        return rows if best is None or best in rows else [*rows, best]

    def verdict(self, options: list[Option], best: Option | None) -> str:
        if best is None:
            return self._why_nothing_fits(options)
        words = [f"Use offload=jax_offload.{_code(best.offload)}"]
        words[0] += ", and jax.checkpoint around each layer." if best.remat else "."
        if best.offload.moments != "float32":
            words.append("No exact format fits, so this one rounds the state stochastically.")
        if self.device_memory and best.device_bytes > _FILLED * self.device_memory:
            words.append("It nearly fills the device, so check it with jax_offload.explain.")
        alike = [x for x in options if _format(x.offload) == _format(best.offload)]
        for other in dict.fromkeys(_fastest([best, *rivals]) for rivals in (alike, options)):
            if other and other.step_seconds < 0.9 * best.step_seconds:
                layers = " with jax.checkpoint" * (other.remat > best.remat)
                price = ", but is less exact" * (_format(other.offload) != _format(best.offload))
                saved = 1 - other.step_seconds / best.step_seconds
                words.append(f"{_code(other.offload)}{layers} takes {saved:.0%} less time{price}.")
        if self.model.work.stacked and best.pipelined_seconds < _WORTHWHILE * best.step_seconds:
            words.append("Stacked layers hide the link only in jax_offload.pipelined.")
        return " ".join(words)

    def _why_nothing_fits(self, options: list[Option]) -> str:
        work, host_memory = self.model.work, self.hardware.host_memory
        least, weights = work.peak_bytes(remat=True), 2 * work.param_bytes
        smallest = min(options, key=lambda x: x.device_state_bytes * self.model.gpus + x.host_bytes)
        state = smallest.device_state_bytes * self.model.gpus + smallest.host_bytes
        memory = self.device_memory or host_memory
        ways = ["split the parameters over more devices"]
        ways += ["keep them in bfloat16"] * (not all(self.model.halves))
        if least <= memory:
            return (
                f"Nothing fits. The smallest state takes {spell(state, 'B')}, the host has "
                f"{spell(host_memory, 'B')}, and the model itself takes {spell(least, 'B')} of "
                f"the device's {spell(memory, 'B')}. Free or add host memory, or use more machines."
            )
        if weights < memory:
            ways.insert(0, "take fewer tokens a step, with accumulate=k to make up the batch")
            ways.append("park activations on the host with jax_offload.remat")
        ways.append("stream stacked weights from the host with jax_offload.to_host")
        return (
            f"Nothing fits. With all state on the host and every layer rematerialised, a step "
            f"takes {spell(least, 'B')} of a device that has {spell(memory, 'B')}: "
            f"{spell(weights, 'B')} for parameters and gradients, and "
            f"{spell(least - weights, 'B')} for activations. You could {'; '.join(ways[:-1])}; "
            f"or {ways[-1]}."
        )

    def assumptions(self) -> Iterator[str]:
        work = self.model.work
        yield (
            f"Activations are estimated, for a transformer of width {work.width:,} and depth "
            f"{work.layers:.0f}{', in a scan,' * work.stacked} that computes in bfloat16 with "
            f"fused attention over {cost_model.CONTEXT:,} tokens: "
            f"{spell(work.activation_bytes, 'B')} on a device, unless rematerialised. "
            "jax_offload.explain gives the true bytes of a compiled step."
        )
        yield "The optimizer is AdamW, with no accumulation. The step donates its arguments."
        if work.devices > 1:
            yield (
                f"The {work.devices} devices share the tokens evenly, and each has a link of its "
                f"own. {self.model.gpus} are on this host. Their communication is not counted."
            )
        if self.hardware.device_memory is None:
            yield (
                "This hardware has no GPU and no link, so every mode runs the host kernels in the "
                "same time. Device and host bytes are split as they would be on a GPU."
            )
        else:
            yield (
                "Device memory is what JAX may use: 75% of a card, unless "
                "XLA_PYTHON_CLIENT_MEM_FRACTION says otherwise."
            )


@functools.cache
def _profiled() -> Hardware:
    return profile.profile_hardware()


def default_hardware() -> Hardware:
    """This machine if it has a GPU. Its rates are measured once, and its free memory every time."""
    if profile.has_gpu():
        return dataclasses.replace(_profiled(), host_memory=capacity.host_memory())
    name = f"{EXAMPLE.name} (an example, since this machine has no GPU)"
    return dataclasses.replace(EXAMPLE, name=name)


def plan(
    params: optax.Params,
    *,
    tokens_per_step: int | str,
    device_memory: float | str | None = None,
    hardware: Hardware | None = None,
) -> Plan:
    """Predicts memory and step time for each setting of `Offload`, from shapes alone.

    The best is the fastest setting of the most exact format that fits. It counts on rematerialised
    layers only if nothing in that format fits without; `.best.remat` then says so. Print the result
    for the comparison and its assumptions. docs/planning.md has the model behind it.

    Args:
      params: a tree of arrays or of `ShapeDtypeStruct`, with their shardings if they have any.
      tokens_per_step: over all devices.
      device_memory: what JAX may use of each device, in bytes or as "80 GiB". By default, the
        hardware's.
      hardware: by default this machine, which is profiled once. If it has no GPU, the plan is for
        an example H100, and says so.

    Example:
      >>> params = [jax.ShapeDtypeStruct((4096, 4096), "float32")] * 400
      >>> jo.plan(params, tokens_per_step=8192, device_memory="1 TB").offload.mode
      'off'
    """
    model = _Model(params, sizes.count("tokens_per_step", tokens_per_step))
    memory = None if device_memory is None else sizes.nbytes("device_memory", device_memory)
    if not isinstance(hardware, Hardware | None):
        raise TypeError(
            f"hardware is a {type(hardware).__name__}; pass jax_offload.profile_hardware(), or "
            "jax_offload.Hardware(**fields)."
        )
    hardware = hardware or default_hardware()
    search = _Search(model, hardware, memory or hardware.device_memory)

    options: list[Option] = []
    best, assumptions = None, list(search.assumptions())
    for format in model.formats():
        try:
            model.shares(format)
        except ValueError as error:  # the sharding suits exact moments, but cuts int8's groups
            assumptions.append(f"int8 moments are left out: {error}")
            break
        found = search.best(format)
        options += search.rows(format, found)
        best = best or found

    work = model.work
    device = (
        f"{spell(search.device_memory, 'B')} on the device and " if search.device_memory else ""
    )
    subject = (
        f"{spell(work.size)} parameters and {work.tokens:,} tokens a step, on {hardware.name}, "
        f"with {device}{spell(hardware.host_memory, 'B')} on the host."
    )
    verdict = search.verdict(options, best)
    return Plan(subject, hardware, tuple(options), best, verdict, tuple(assumptions))

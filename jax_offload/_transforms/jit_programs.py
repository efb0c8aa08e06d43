"""One signature of a step under `jit`: its plan and its compiled program."""

import contextlib
import copy
import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Self

import jax
import numpy as np
from jax.sharding import Sharding

from jax_offload._core import trees
from jax_offload._core.compat import (
    DEVICE,
    HOST,
    in_host_memory,
    is_compile_only,
    is_on_host,
    is_ref,
    shape_dtype_struct,
)
from jax_offload._core.sharding import addressable_bytes
from jax_offload._core.types import Leaf, PyTree
from jax_offload._graph.dataflow import Dataflow
from jax_offload._memory import capacity, pinned, placement, ranks
from jax_offload._memory.placement import as_if_in
from jax_offload._products.matmuls import Matmuls, require_float8, with_products
from jax_offload._products.primitives import capability_of
from jax_offload._schedule.budget import Budget, DoesNotFit, host_bytes_of
from jax_offload._schedule.costs import Machine
from jax_offload._schedule.hardware import Hardware
from jax_offload._schedule.machine import hardware_of, splits_of
from jax_offload._schedule.rewrite import Planned, Rewriter
from jax_offload._transforms import jit_options
from jax_offload._transforms.arguments import argument_names, noting_causes, trace
from jax_offload._transforms.chains import require_sound_chains
from jax_offload._transforms.jit_calls import (
    Call,
    Parameters,
    has_static,
    is_pinned,
    is_traced,
    shardings_in,
    showing_static,
)

POOL_SHARE = 0.95  # of what JAX's pool can still give
_MOST_COMPILATIONS = 5


class Settings(NamedTuple):
    memory: int | None
    host_memory: int | None
    matmuls: Matmuls
    donated: Parameters
    options: Mapping[str, Any]  # the others of `jax.jit`
    replaces: Mapping[int, int] | None = None  # see `scheduled.Request`


def compiled_bytes(compiled: jax.stages.Compiled, place: str = "") -> int:
    """Arguments, results and temporaries. With the `place` "host_", those in pinned memory."""
    memory: Any = compiled.memory_analysis()
    parts = (getattr(memory, f"{place}{x}_size_in_bytes") for x in ("argument", "output", "temp"))
    return sum(parts) - getattr(memory, f"{place}alias_size_in_bytes")


class Program:
    """It holds no array of the call that it was made for."""

    def __init__(self, step: Callable[..., PyTree], call: Call, settings: Settings) -> None:
        self.settings, self.structure, self.name = settings, call.structure, _name_of(step)
        self.shardings = call.device_shardings(settings.options.get("in_shardings"))
        self.donation, self.donated = call.donation(settings.donated)
        self.devices: list[Any] = list(placement.widest(self.shardings).addressable_devices)
        self.device = self.devices[0]
        self.on_gpu = self.device.platform != "cpu"
        self.spans_processes = not all(x.is_fully_addressable for x in self.shardings)
        self.given_on_host = list(map(is_pinned, call.leaves))
        self.types = list(map(_abstract, call.leaves, self.shardings))
        abstract = call.structure.unflatten(self.types)
        traced = trace(call.bound(step), abstract, ("args", "kwargs"), is_traced)
        require_sound_chains(Dataflow(traced.jaxpr))
        paths = [call.named(step, x) for x in traced.paths]
        jaxpr, self.matmuls = with_products(traced.jaxpr, paths, settings.matmuls)
        self.traced, self.names = traced._replace(jaxpr=jaxpr, arguments=[]), argument_names(traced)
        self.has_small_pool = False
        uploads = (x for x in call.leaves if isinstance(x, np.ndarray))
        self._uploaded_bytes = sum(x.nbytes for x in uploads) // len(self.devices)
        self._held = [
            sum(
                addressable_bytes(x.shape, x.dtype, x.sharding)
                for x, is_there in zip(call.leaves, self.given_on_host, strict=True)
                if isinstance(x, jax.Array) and is_there == on_host
            )
            for on_host in (False, True)
        ]

    def plan(
        self,
        places: Sequence[bool] | None,
        hardware: Hardware | None = None,
        budget: Budget | None = None,
    ) -> None:
        """The donated arguments keep the `places` of an earlier plan, unless that cannot fit.

        With no `hardware` it also compiles, and plans again if XLA takes more than the budget.
        A `budget` takes the place of the one that the settings and the arguments give.
        """
        if hardware is None:
            require_float8(
                self.settings.matmuls, self.device.device_kind, capability_of(self.device)
            )
        else:
            require_float8(self.settings.matmuls, hardware.name, hardware.capability)
        self.budget = budget or self._budget(hardware)
        rewriter = Rewriter(budget=self.budget)
        self._by_leaf = rewriter.by_leaf(rewriter.inlined(self.traced.jaxpr))
        if places is not None:
            others = trees.chosen(self.given_on_host, self.donated)[1]
            fixed = trees.merged(self.donated, places, others)
            with contextlib.suppress(DoesNotFit):
                return self._settle(dataclasses.replace(self.budget, places=False), fixed, hardware)
        self._settle(self.budget, self.given_on_host, hardware)

    def with_temporaries_in(self, room: float) -> Self:
        """Another program, whose arguments have the same places."""
        smaller, others = copy.copy(self), self.device_bytes - self.temporary_bytes
        allowed = others + POOL_SHARE * room
        smaller.budget = dataclasses.replace(self.budget, device_bytes=allowed, places=False)
        smaller._settle(smaller.budget, self.planned.on_host, None)
        return smaller

    def _settle(self, budget: Budget, on_host: Sequence[bool], hardware: Hardware | None) -> None:
        for attempt in range(_MOST_COMPILATIONS):
            rewriter = Rewriter(budget=budget)
            planned = rewriter.plan(
                self._by_leaf,
                on_host,
                self.names,
                self.traced.written_back,
                replaces=self.settings.replaces,
            )
            self.planned, estimate = planned, planned.scheduled.planned.estimate
            allowed = int(min(budget.needs(estimate), budget.device_bytes))
            self.device_bytes = max(estimate.device_bytes, allowed)
            self.host_bytes = host_bytes_of(estimate)
            if hardware is None:
                self._compile(rewriter, planned)
            # The CPU backend has one memory, so its bytes say nothing of the plan.
            if hardware is not None or not self.on_gpu:
                return
            self.device_bytes = compiled_bytes(self.compiled)
            if self.device_bytes <= budget.device_bytes:
                return
            if not budget.fits(estimate):  # then this was the smallest plan
                if budget.machine.splits.batch == 1:
                    break
                # On Auto axes XLA may choose to split something other than the batch.
                splits = dataclasses.replace(budget.machine.splits, batch=1, are_unknown=True)
                machine = budget.machine._replace(splits=splits)
                budget = dataclasses.replace(budget, machine=machine, excess=0)
                continue
            missed = (self.device_bytes - budget.needs(estimate)) / max(
                1, *estimate.timeline.memory
            )
            # A miss that comes again says that the estimate is off in kind, as on a mesh it can be.
            excess = budget.excess + (missed + 0.02) * 4**attempt
            budget = dataclasses.replace(budget, excess=excess)
        raise DoesNotFit(budget, estimate, None, self.device_bytes)

    def _budget(self, hardware: Hardware | None) -> Budget:
        splits = splits_of(self.traced.jaxpr.in_avals, self.shardings, self.donated)
        machine = Machine(hardware or hardware_of(self.device.device_kind), splits, self.on_gpu)
        device: float = math.inf
        host: float = math.inf
        if hardware is not None or (self.on_gpu and is_compile_only(self.device)):
            machine = machine._replace(on_gpu=machine.hardware.device_memory is not None)
            device = POOL_SHARE * (machine.hardware.device_memory or math.inf)
            host = machine.hardware.host_memory
        elif self.on_gpu:
            device, host = self._free_memory()
        host = (self.settings.host_memory or host) / len(self.devices)
        return Budget(self.settings.memory or device, machine, host, self.donated, places=True)

    def _free_memory(self) -> tuple[float, float]:
        """Of each device and of the host, with the arguments, and the least over all processes."""
        pinned.await_frees()
        pools = [x.memory_stats() or {} for x in self.devices]
        card = hardware_of(self.device.device_kind).device_memory or 0
        free = min((x.get("bytes_limit") or card) - x.get("bytes_in_use", 0) for x in pools)
        pool = min(x.get("bytes_limit") or card for x in pools)
        self.has_small_pool = self.settings.memory is None and pool < 0.9 * card
        device = POOL_SHARE * (free + self._held[0] // len(self.devices))
        host = capacity.STEP_SHARE * capacity.share(1, self.shardings).nbytes + self._held[1]
        everyones = ranks.exchange([device, host], self.shardings).values()
        return min(x[0] for x in everyones), min(x[1] for x in everyones)

    @property
    def places(self) -> list[Sharding]:
        """Where each argument lives."""
        triples = zip(self.shardings, self.planned.on_host, self.given_on_host, strict=True)
        return [
            in_host_memory(sharding) if is_there and (self.on_gpu or was_there) else sharding
            for sharding, is_there, was_there in triples
        ]

    @property
    def shapes(self) -> list[Leaf]:
        return [
            x
            if is_ref(x)
            else shape_dtype_struct(x.shape, x.dtype, place).update(weak_type=x.weak_type)
            for x, place in zip(self.types, self.places, strict=True)
        ]

    def _compile(self, rewriter: Rewriter, planned: Planned) -> None:
        on_host, replaced, places = planned.on_host, planned.replaced, self.places
        overwritten = {k for k, x in zip(replaced, planned.forwarded, strict=True) if x is None}
        # What only goes back into NNX's objects unchanged need not pass through the program.
        self._skipped = [
            k if k is not None and (k in overwritten or not self.donated[k]) else None
            for k in planned.forwarded
        ]

        def run(*args: PyTree, **kwargs: PyTree) -> PyTree:
            leaves = jax.tree.leaves((args, kwargs))
            is_faked = [x and not is_on_host(y) for x, y in zip(on_host, leaves, strict=True)]
            leaves = [as_if_in(HOST, x) if y else x for x, y in zip(leaves, is_faked, strict=True)]
            with noting_causes(is_tracing_the_step=False):
                results = rewriter.emit(planned, leaves)
            pairs = zip(results, replaced, strict=True)
            results = [
                as_if_in(DEVICE, x) if k is not None and is_faked[k] else x for x, k in pairs
            ]
            rewriter.findings.placement = rewriter.findings.placement._replace(misplaced=False)
            is_skipped = [k is not None for k in self._skipped]
            return as_tree(rewriter.findings.attach(trees.chosen(results, is_skipped)[1]))

        def as_tree(leaves: Sequence[Any]) -> PyTree:
            is_skipped = [k is not None for k in self._skipped]
            return self._results.unflatten(
                trees.merged(is_skipped, [None] * sum(is_skipped), leaves)
            )

        shapes = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in self.traced.jaxpr.out_avals]
        shown = self.traced.results(shapes)
        self._results: Any = jax.tree.structure(shown)
        self._has_static = has_static(shown)
        options = dict(self.settings.options)
        options.pop("in_shardings", None)
        given = options.pop("out_shardings", None)
        given = shardings_in("out_shardings", given, shown) if given else shapes
        outputs = [
            self._result_place(x if isinstance(x, Sharding) else None, k, places)
            for k, x, skipped in zip(replaced, given, self._skipped, strict=True)
            if skipped is None
        ]
        asked = options.get("compiler_options") or {}
        may_tune = self.on_gpu and not is_compile_only(self.device)
        tunes = may_tune and jit_options.gains_by_tuning(self.traced.jaxpr, asked)
        if self.on_gpu:
            options["compiler_options"] = jit_options.for_a_gpu(asked, tunes=tunes)
        run.__name__ = self.name
        jitted = jax.jit(run, out_shardings=as_tree(outputs), **self.donation, **options)
        args, kwargs = self.structure.unflatten(self.shapes)
        self.lowered = jitted.lower(*args, **kwargs)
        self.compiled = (
            jit_options.tuned_if_possible(self.lowered) if tunes else self.lowered.compile()
        )
        memory: Any = self.compiled.memory_analysis()
        self.temporary_bytes: int = memory.temp_size_in_bytes
        # What else a call allocates. If it donates nothing, it loses nothing by a lack of that.
        results = memory.output_size_in_bytes - memory.alias_size_in_bytes
        self.passing_bytes: int = (results + self._uploaded_bytes) * any(self.donated)

    def _result_place(
        self, given: Sharding | None, replaced: int | None, places: Sequence[Sharding]
    ) -> Sharding | None:
        """A result comes back in the memory of the argument that it replaces, and split like it."""
        if replaced is None or is_ref(self.types[replaced]):
            return given
        if places[replaced].memory_kind != "pinned_host":
            return given or places[replaced]
        # A device that only compiles does not report a result's memory, which JAX would check.
        return None if is_compile_only(self.device) else in_host_memory(given or places[replaced])

    def run(
        self, args: Sequence[PyTree], kwargs: Mapping[str, PyTree], leaves: Sequence[Leaf]
    ) -> PyTree:
        results = self.compiled(*args, **kwargs)
        if any(k is not None for k in self._skipped):
            pairs = zip(self._results.flatten_up_to(results), self._skipped, strict=True)
            results = self._results.unflatten([x if k is None else leaves[k] for x, k in pairs])
        return showing_static(results) if self._has_static else results


def _name_of(step: Callable[..., object]) -> str:
    return getattr(step, "__name__", "step")


def _abstract(leaf: Leaf, sharding: Sharding) -> Leaf:
    if is_ref(leaf):
        return leaf
    like = jax.typeof(leaf)
    return jax.ShapeDtypeStruct(like.shape, like.dtype, sharding=sharding, weak_type=like.weak_type)

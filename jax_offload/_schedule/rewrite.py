"""The passes in turn, on a step's jaxpr and on those nested in it."""

import dataclasses
import functools
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.extend.core import ClosedJaxpr, Var

from jax_offload._core import simulator
from jax_offload._core.compat import has_ordered_effects, is_on_host, is_ref
from jax_offload._core.trees import chosen
from jax_offload._core.types import Arrays
from jax_offload._core.warnings import warn
from jax_offload._graph.dataflow import Dataflow, Node, Value
from jax_offload._memory.transfer import filled
from jax_offload._schedule import nested, scan_bodies, shard_maps
from jax_offload._schedule.budget import Budget
from jax_offload._schedule.costs import Costs
from jax_offload._schedule.demand import Demand
from jax_offload._schedule.emit import Emitter
from jax_offload._schedule.findings import Findings, described
from jax_offload._schedule.fitting import turns_of, within
from jax_offload._schedule.homes import Homes, forerunners
from jax_offload._schedule.inline import inline
from jax_offload._schedule.machine import machine_for
from jax_offload._schedule.micro_batches import Turns
from jax_offload._schedule.review import review
from jax_offload._schedule.scheduled import Request, Scheduled, as_written
from jax_offload._schedule.skips import Skips
from jax_offload._schedule.split import split


class Planned(NamedTuple):
    """A step that is ready to be emitted."""

    scheduled: Scheduled
    names: Sequence[str | None]
    forwarded: list[int | None]  # for each result that was left out, the argument that it is

    @property
    def on_host(self) -> list[bool]:
        """Where each argument must be."""
        host = self.scheduled.estimate.choices.host
        return [x in host for x in self.scheduled.step.flow.arguments]

    @property
    def replaced(self) -> list[int | None]:
        """For each result, the argument whose place it has."""
        step = self.scheduled.step
        roots = (step.root(x).argument for x in step.flow.results)
        return [next(roots) if k is None else k for k in self.forwarded]


def _graph(function: Callable[[Arrays], Arrays], like: Sequence[object]) -> Dataflow:
    return Dataflow(jax.make_jaxpr(lambda *xs: function(list(xs)))(*like))


@dataclasses.dataclass
class Rewriter:
    parks: bool = False  # activations
    recompute: bool = False
    # For an update alone: its host weights are stacks, and "cpu" mode is left to its threads.
    is_update: bool = False
    budget: Budget | None = None
    findings: Findings = dataclasses.field(default_factory=Findings)

    @jax.numpy_dtype_promotion("standard")
    def evaluate(
        self,
        jaxpr: ClosedJaxpr,
        arguments: Sequence[jax.Array],
        names: Sequence[str | None],
        written_back: int = 0,
        stacked: Collection[int] = (),
        replaces: Mapping[int, int] | None = None,
    ) -> Arrays:
        """`jaxpr` is typed for the device. `names` has None for state in formats of our own.

        The first `written_back` results only update the caller's objects. One that is still an
        argument is most often not used again, so new weights may take its memory. The
        `stacked` arguments are known to be stacks of layers, even if no scan takes them.
        `replaces` is as in `Request`.
        """
        inlined = self.inlined(jaxpr)
        if last := nested.giving_host_arrays(inlined, arguments):
            return self._in_two_stages(inlined, last, arguments, names, written_back, replaces)
        on_host = [not is_ref(x) and is_on_host(x) for x in arguments]
        planned = self.plan(self.by_leaf(inlined), on_host, names, written_back, stacked, replaces)
        return self.emit(planned, arguments)

    @jax.numpy_dtype_promotion("standard")
    def inlined(self, jaxpr: ClosedJaxpr) -> Dataflow:
        inlined = _graph(lambda xs: inline(jaxpr, xs, [False] * len(xs)), jaxpr.in_avals)
        if (skips := Skips(inlined)).conditions:
            inlined = _graph(skips.evaluate, jaxpr.in_avals)
        shard_maps.join_neighbours(inlined)
        return inlined

    @jax.numpy_dtype_promotion("standard")
    def by_leaf(self, inlined: Dataflow) -> ClosedJaxpr:
        """The simulator has the state on the host, unless a budget decides where it is."""
        simulates = simulator.is_on() and not (self.budget and self.budget.donated is not None)
        options = dict(keeps_threads=self.is_update, simulates=simulates)
        types = [x.aval for x in inlined.arguments]
        return jax.make_jaxpr(lambda *xs: split(inlined, xs, **options))(*types)

    @jax.numpy_dtype_promotion("standard")
    def plan(
        self,
        jaxpr: ClosedJaxpr,
        on_host: Sequence[bool],
        names: Sequence[str | None],
        written_back: int = 0,
        stacked: Collection[int] = (),
        replaces: Mapping[int, int] | None = None,
    ) -> Planned:
        """`jaxpr` is `by_leaf`."""
        position = {x: k for k, x in enumerate(jaxpr.jaxpr.invars)}
        forwarded = [
            position.get(x) if k < written_back and isinstance(x, Var) else None
            for k, x in enumerate(jaxpr.jaxpr.outvars)
        ]
        if self.is_update:
            stacked = [k for k, name in enumerate(names) if name]
        request = Request(
            jaxpr,
            on_host,
            [name is None for name in names],
            set(stacked) - {k for k, name in enumerate(names) if name is None},
            [k is not None for k in forwarded],
            self._parks(jaxpr),
            self.recompute,
            replaces or {},
        )
        if self.budget:
            request = request._replace(turns=functools.partial(self._turns, {}))
            return Planned(within(request, self.budget), names, forwarded)
        flow, machine = Dataflow(jaxpr), machine_for(jaxpr.in_avals)
        host = set(chosen(flow.arguments, on_host)[0])
        flow = scan_bodies.without_saved_weights(flow, host, Costs(machine))
        return Planned(as_written(request, flow, machine), names, forwarded)

    @jax.numpy_dtype_promotion("standard")
    def emit(self, planned: Planned, arguments: Sequence[jax.Array]) -> Arrays:
        step, estimate, _, repeats = planned.scheduled
        names = dict(zip(step.flow.arguments, planned.names, strict=True))
        named = {x: name for x in step.remote if (name := names.get(step.root(x)))}
        if not self.budget:
            _warn_if_left_on_the_device(step.demand, step.homes, named)
        review(step, estimate, self.findings)

        def evaluate_nested(node: Node, operands: Arrays, k: int) -> Arrays:
            if node in step.demand.plan.stacks.scans or not nested.may_hold_a_step(node, operands):
                return node.operation.whole(operands)
            given = [names.get(step.root(x), described(node)) for x in node.inputs]
            inner = dataclasses.replace(self, budget=self._left_for(node, planned.scheduled, k))
            return nested.evaluate(
                node,
                operands,
                lambda jaxpr, xs, at: inner.evaluate(jaxpr, xs, [given[i] for i in at]),
            )

        results = iter(Emitter(step, estimate, evaluate_nested, repeats=repeats).run(arguments))
        return filled([next(results) if k is None else arguments[k] for k in planned.forwarded])

    def _turns(self, known: dict[Hashable, Turns], scan: Node, remote: Sequence[bool]) -> Turns:
        """Each graph of the step has the same loop, so its body is planned only once."""
        body = scan.eqn.params["jaxpr"]
        if (key := (body, *remote)) not in known:
            assert self.budget is not None
            budget = dataclasses.replace(self.budget, donated=None, places=False)
            jaxpr = self.by_leaf(self.inlined(body))
            opaque, left_out = [False] * len(remote), [False] * len(body.out_avals)
            request = Request(jaxpr, remote, opaque, (), left_out, self._parks(jaxpr), False)
            known[key] = turns_of(scan, request, budget)
        return known[key]

    def _left_for(self, node: Node, scheduled: Scheduled, k: int) -> Budget | None:
        """For the step inside a node of stage `k`, whose operands count as its arguments."""
        step, estimate, *_ = scheduled
        if self.budget is None or k >= len(estimate.stages):
            return None
        held = estimate.argument_bytes + estimate.timeline.memory[k] - estimate.stages[k].cost.work
        sums, parked = nested.sums_of(node) if node in step.turns else {}, estimate.choices.parked
        own = [x for x in set(node.inputs) if x not in sums.values()] + [*sums.keys() - parked]
        own = [x for x in own if not step.is_on_host(x, estimate.choices)]
        beside = sum(step.costs.nbytes(x) for x in sums if x not in parked)
        left = self.budget.device_bytes - held - beside + sum(map(step.costs.nbytes, own))
        return dataclasses.replace(self.budget, device_bytes=left, donated=None, places=False)

    def _in_two_stages(
        self,
        flow: Dataflow,
        last: Node,
        arguments: Sequence[jax.Array],
        names: Sequence[str | None],
        written_back: int,
        replaces: Mapping[int, int] | None,
    ) -> Arrays:
        """What follows `last` takes its results as arguments, and so knows where they are."""
        first, second = nested.cut_after(flow, last)
        given = self.evaluate(first, arguments, names)
        name = f"A result of {described(last)}"
        more = [None if jnp.issubdtype(x.dtype, jnp.unsignedinteger) else name for x in given]
        added = range(len(arguments), len(arguments) + len(given))
        return self.evaluate(
            second, [*arguments, *given], [*names, *more], written_back, added, replaces
        )

    def _parks(self, jaxpr: ClosedJaxpr) -> bool:
        if self.parks and has_ordered_effects(jaxpr):
            warn(
                "JAX cannot compile a program with both host memory and an ordered effect, so "
                "jax_offload keeps the activations on the device. Print with ordered=False."
            )
            return False
        return self.parks


@jax.numpy_dtype_promotion("standard")
def run_updates(jaxpr: ClosedJaxpr, arguments: Sequence[jax.Array]) -> Arrays:
    """For a jaxpr that needs no passes, since it is only updates and what lies between them."""
    on_host, is_left_out = list(map(is_on_host, arguments)), [False] * len(jaxpr.out_avals)
    request = Request(jaxpr, on_host, on_host, (), is_left_out, parks=False, recompute=False)
    step, estimate, *_ = as_written(request, Dataflow(jaxpr), machine_for(jaxpr.in_avals))
    emitter = Emitter(step, estimate, lambda x, xs, _: x.operation.whole(xs), repeats=False)
    return filled(emitter.run(arguments))


def _warn_if_left_on_the_device(demand: Demand, homes: Homes, named: Mapping[Value, str]) -> None:
    for loop in demand.bodies:
        for new, old in forerunners(demand, loop):
            if old in named and new in demand.plan.results and new not in homes.old and new.source:
                return warn(
                    f"The step returns what {described(new.source)} computes from {named[old]}, "
                    f"all {new.nbytes:,} bytes of it, in device memory. The host memory of those "
                    "weights holds another result."
                )

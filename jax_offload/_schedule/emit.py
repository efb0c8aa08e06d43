"""Emits a step's stages, with the barriers and copies between them.

XLA keeps no order but that of data. So each boundary has a barrier that ends the stage before it,
the copies that end and start there, and a barrier that begins the next stage. The barriers also
keep XLA from merging a repeated value with its first computation.

The timeline decides only cost. An array that is not where a node needs it is fetched on the spot.
"""

import collections
import dataclasses
from collections.abc import Callable, Collection, Iterable, Sequence

import jax
import jax.numpy as jnp

from jax_offload._core.abi import Direction
from jax_offload._core.barriers import barrier, zeros_after
from jax_offload._core.compat import is_on_host, is_ref, scan_sections
from jax_offload._core.jaxprs import in_context_of
from jax_offload._core.types import Arrays
from jax_offload._fused.spec import StepSpec
from jax_offload._graph.dataflow import Environment, Node, Value
from jax_offload._graph.kinds import Kind
from jax_offload._memory import placement
from jax_offload._memory.transfer import Transfer, claim, copy_done, copy_start, filled, reserve
from jax_offload._schedule import in_slices, loops, nested, tiles
from jax_offload._schedule.demand import Body
from jax_offload._schedule.homes import Homes
from jax_offload._schedule.leaves import LeafOperation, Started, bucketed
from jax_offload._schedule.plan import Loop
from jax_offload._schedule.staged import Estimate, StagedStep
from jax_offload._schedule.timeline import Copy, Stage
from jax_offload._schedule.units import LoopNode

# Evaluates a node that may hold a step of its own, given the stage that it is in.
Nested = Callable[[Node, Arrays, int], Arrays]


@dataclasses.dataclass(eq=False)
class _Pending:
    """A copy or an update, between its start and its wait."""

    work: Transfer | Started
    values: list[Value]  # that it gives
    end: int  # the boundary at which to wait
    is_tied: bool = False  # whether any work has been made to follow its start

    @property
    def token(self) -> jax.Array:
        token = self.work.token if isinstance(self.work, Transfer) else self.work.update.token
        assert token is not None
        return token

    @token.setter
    def token(self, token: jax.Array) -> None:
        if isinstance(self.work, Transfer):
            self.work = self.work._replace(token=token)
        else:
            self.work.update = self.work.update.with_token(token)

    @property
    def is_fetch(self) -> bool:
        return isinstance(self.work, Transfer) and self.work.direction == Direction.TO_DEVICE


class Emitter:
    def __init__(
        self, step: StagedStep, plan: Estimate, evaluate_nested: Nested, *, repeats: bool
    ) -> None:
        """Unless something `repeats`, there are barriers only around copies and updates."""
        self.step, self.plan, self.evaluate_nested = step, plan, evaluate_nested
        self.choices, self.is_strict = plan.choices, repeats
        self.device, self.host = Environment(step.flow.closed_over), Environment()
        self.pending: list[_Pending] = []
        self.finished: list[Value] = []  # and not yet tied to any later work
        # The statistics of a call's later leaves. Before a barrier each would need a kernel.
        self.untied: set[Value] = set()
        self.zero = jnp.int32(0)  # which exists once the last boundary is passed
        self.boundary = 0
        self.reused = Environment()  # the host arrays of gradients that an update has written over
        self.on_mesh = step.costs.splits.are_hidden or any(
            x.operation.spec.axes for x in step.nodes if isinstance(x.operation, LeafOperation)
        )
        heavy = (
            k for k, x in enumerate(plan.stages) if not step.stages.heavy.keys().isdisjoint(x.nodes)
        )
        self.last_heavy = max(heavy, default=0)

    def run(self, arguments: Sequence[jax.Array]) -> Arrays:
        with placement.tracing_for(on_gpu=self.step.costs.on_gpu):
            return self._run_all(arguments)

    def _run_all(self, arguments: Sequence[jax.Array]) -> Arrays:
        self._write(self.step.flow.arguments, arguments, self.device)
        timeline, starting = self.plan.timeline, collections.defaultdict(list)
        for direction, copies in enumerate((timeline.stores, timeline.fetches)):
            for copy in copies:
                starting[copy.start].append(((self._store, self._fetch)[direction], copy))
        before, arriving = None, {copy.end: copy.values for copy in timeline.fetches}
        for self.boundary, stage in enumerate((*self._joined_stages(), None)):  # noqa: B020
            for value in arriving.get(self.boundary, ()):  # or a barrier would hold its last copy
                if value in self.host or any(value in x.values for x in self.pending):
                    self.device.pop(value, None)
            self._cross(before, stage, starting[self.boundary])
            before = stage
            if stage is not None:
                self._run(stage)
        self._finish(list(self.pending))
        return [
            self._result(x) if x.argument is None else arguments[x.argument]
            for x in self.step.flow.results
        ]

    def _joined_stages(self) -> list[Stage]:
        """Updates with no copy between them share calls, so the first stage takes them all."""
        stages, timeline, first = list(self.plan.stages), self.plan.timeline, 0
        busy = {k for x in (*timeline.stores, *timeline.fetches) for k in (x.start, x.end)}
        passes = list(map(self._pass_in_place, stages))
        for k, stage in enumerate(stages):
            if k == 0 or k in busy or passes[k] is None or passes[k] is not passes[first]:
                first = k
                continue
            taker = stages[first]
            stages[first] = taker._replace(
                nodes=taker.nodes + stage.nodes,
                inputs=taker.inputs + stage.inputs,
                outputs=taker.outputs + stage.outputs,
            )
            stages[k] = stage._replace(nodes=[], inputs=[], outputs=[])
        return stages

    def _pass_in_place(self, stage: Stage) -> StepSpec | None:
        """The one pass of our kernels that is all of a stage's work, if it takes no new memory."""
        updates = [x.operation for x in stage.nodes if isinstance(x.operation, LeafOperation)]
        others = (x for x in stage.nodes if not isinstance(x.operation, LeafOperation))
        if not updates or stage.ring or any(x not in self.step.stages.lazy for x in others):
            return None
        spec = updates[0].spec
        are_alike = all(x.spec is spec and x.leaf.fused for x in updates)
        return spec if are_alike and len(spec.passes) == 1 else None

    def _result(self, value: Value) -> jax.Array:
        if value not in self.host and self._goes_home(value):
            self._store(Copy(self.boundary, self.boundary, [value]))
        is_parked = value in self.choices.parked
        return self._on_device(value) if is_parked else self._as_it_is(value, self.device)

    def _goes_home(self, value: Value) -> bool:
        return value in self.step.olds and self.step.is_on_host(value, self.choices)

    def _write(self, values: Iterable[Value], arrays: Iterable[jax.Array], to: Environment) -> None:
        for value, array in zip(values, arrays, strict=True):
            (self.host if not is_ref(array) and is_on_host(array) else to)[value] = array

    def _cross(
        self,
        before: Stage | None,
        after: Stage | None,
        starting: Sequence[tuple[Callable[[Copy], None], Copy]],
    ) -> None:
        ending = [x for x in self.pending if x.end <= self.boundary]
        fresh = [x for x in self.pending if not x.is_tied]
        is_busy = bool(ending or fresh or starting or self.finished)
        is_side = any(x.is_side for x in (before, after) if x)
        if not (is_busy or is_side or self.is_strict):
            return
        self._tie([*self._leaving(before, after), *self._entering(after)], [*ending, *fresh])
        self._finish([x for x in ending if not x.is_fetch])
        for start, copy in starting:
            start(copy)
        self._finish([x for x in self.pending if x.end <= self.boundary])
        if self.finished or any(not x.is_tied for x in self.pending):
            self._tie(self._entering(after), [x for x in self.pending if not x.is_tied])

    def _leaving(self, stage: Stage | None, after: Stage | None) -> list[Value]:
        """What must exist before anything later begins."""
        if stage is None:
            return []
        outputs = stage.outputs
        if not (
            self.is_strict or stage.is_side
        ):  # XLA may still fuse all others into their readers
            last = {x for node in stage.nodes[-2:] for x in node.outputs}
            outputs = [x for x in outputs if x in last]
        if self.on_mesh and not stage.is_side:  # a gradient's collective runs beside the next stage
            outputs = [
                x for x in outputs if x in self.step.stages.for_heavy or x in self.step.results
            ]
        return outputs

    def _entering(self, stage: Stage | None) -> list[Value]:
        """What the stage cannot begin without."""
        if stage is None or (self.on_mesh and stage.is_side):
            return []
        inputs = [
            x for x in stage.inputs if x in self.device and x not in self.step.flow.closed_over
        ]
        large = list(filter(self.step.stages.is_large, inputs)) or inputs[:1]
        if self.is_strict or stage.is_side:
            return large
        latest = max(large, key=lambda x: x.source.position if x.source else -1, default=None)
        return [x for x in inputs if x is latest or x in stage.fetches]

    def _tie(self, values: Iterable[Value], pending: Sequence[_Pending]) -> None:
        """Puts these values and tokens in one barrier, with all that has been waited for."""
        values = (x for x in dict.fromkeys([*values, *self.finished]) if x not in self.untied)
        places = [(self.device, x) for x in values]
        places += [(self.host, x) for x in self.finished]
        places = [(arrays, x) for arrays, x in places if x in arrays and _can_tie(arrays[x])]
        pending = list(dict.fromkeys(pending))
        tied, tokens, self.zero = barrier(
            ([arrays[x] for arrays, x in places], [x.token for x in pending], self.zero)
        )
        for (arrays, value), array in zip(places, tied, strict=True):
            arrays[value] = array
        for x, token in zip(pending, tokens, strict=True):
            x.token, x.is_tied = token, True
        self.finished = []

    def _fetch(self, copy: Copy) -> None:
        self._await(copy.values)
        if values := [x for x in copy.values if x in self.host]:
            axes = tuple(0 if self._is_reserved(x) else None for x in values)
            stacks = self.host.read(values)
            transfer = copy_start(Direction.TO_DEVICE, 0, stacks, after=self.zero, axes=axes)
            self.pending.append(_Pending(transfer, values, copy.end))

    def _is_reserved(self, value: Value) -> bool:
        """Whether its host array is a stack of one, as that of a parked value is."""
        return self.host[value].ndim > value.aval.ndim

    def _store(self, copy: Copy) -> None:
        self._await(copy.values)
        values = [x for x in copy.values if x not in self.host]
        homes = {
            x: self._as_it_is(self.step.olds[x], self.device) for x in values if self._goes_home(x)
        }
        for tag, group in (
            ("", [x for x in homes if is_on_host(homes[x])]),
            ("activations", [x for x in values if x not in homes]),
        ):
            layers = list(map(self._on_device, group))
            stacks = [
                reserve(x, 1) if tag else homes[value]
                for value, x in zip(group, layers, strict=True)
            ]
            if group and not tag:
                layers, after = barrier((layers, self.zero))
                stacks = claim(stacks, after)
            axes = (0 if tag else None,) * len(group)
            transfer = copy_start(
                Direction.TO_HOST, 0, stacks, layers, after=self.zero, axes=axes, tag=tag
            )
            if group:
                self.device.update(zip(group, transfer.layers, strict=True))
                self.pending.append(_Pending(transfer, group, copy.end))

    def _finish(self, pending: Sequence[_Pending]) -> None:
        for x in pending:
            self.pending.remove(x)
            if isinstance(x.work, Started):
                self._write(x.values, (y for ys in x.work.finish() for y in ys), self.device)
                self.finished += [y for y in x.values if y in self.device]
            elif x.is_fetch:
                self.device.write(x.values, copy_done(x.work))
            else:  # without `filled`, jit would keep a parked value on the device
                stacks = zip(x.values, filled(copy_done(x.work)), strict=True)
                self.host.update((value, loops.typed_as(value, x)) for value, x in stacks)
                self.finished += x.values

    def _await(self, values: Collection[Value]) -> None:
        self._finish([x for x in self.pending if any(value in values for value in x.values)])

    def _on_device(self, value: Value) -> jax.Array:
        if value not in self.device and value.literal is None:
            self._as_it_is(value, self.device)
        if value not in self.device and value in self.host:
            self._fetch(Copy(self.boundary, self.boundary, [value]))
            self._await([value])
        return self.device[value]

    def _as_it_is(self, value: Value, local: Environment) -> jax.Array:
        if value.literal is not None or (value in local and local is not self.device):
            return local[value]
        is_missing = value not in self.device and value not in self.host
        if is_missing or value in self.step.remote:
            self._await([value])
        if value not in self.device and value not in self.host:
            self._compute_late(value)
        is_home = value in self.host and not (value in self.device and self._is_reserved(value))
        return (self.host if is_home else self.device)[value]

    def _compute_late(self, value: Value) -> None:
        """Small nodes are computed only now, so that they make nothing wait for an update."""
        found, pending = set[Node](), [value]
        while pending:
            x = pending.pop()
            is_there = (
                x in self.device or x in self.host or any(x in y.values for y in self.pending)
            )
            if not is_there and (node := self.step.stages.source.get(x)) and node not in found:
                assert node in self.step.stages.lazy or node not in self.step.stages.home, node.name
                found.add(node)
                pending += node.inputs
        for node in sorted(found, key=self.step.stages.position.__getitem__):
            self._evaluate(node, self.device)

    def _operands(self, node: Node, local: Environment) -> Arrays:
        given = self.step.given(node, self.choices)
        return [
            self._as_it_is(x, local)
            if x in given
            else local[x]
            if x in local
            else self._on_device(x)
            for x in node.inputs
        ]

    def _run(self, stage: Stage) -> None:
        local, batch = Environment(), list[Node]()
        has_loop = any(isinstance(x, LoopNode) for x in stage.nodes)
        seeds = () if has_loop else stage.seeds
        for step in tiles.tiled(stage.nodes, stage.outputs, seeds, self.step.costs):
            if any(x.source in batch for x in step.inputs):
                self._update(batch, local, self.boundary)
            if isinstance(step, tiles.Tiles):
                local.update((x, self._on_device(x)) for x in step.inputs if x not in local)
                tiles.evaluate(step, local, self.zero)
            elif isinstance(step, Node) and isinstance(step.operation, LeafOperation):
                batch.append(step)
            elif isinstance(step, Node) and step not in self.step.stages.lazy:
                self._evaluate(step, local)
            elif isinstance(step, Node) and step.outputs[0] not in self.device:
                self._evaluate(step, local)
                self.device.update((x, local[x]) for x in step.outputs if x in local)
        self._update(batch, local, self.plan.timeline.waits.get(self.boundary, self.boundary))
        self.device.update((x, local[x]) for x in stage.outputs if x in local)

    def _evaluate(self, node: Node, local: Environment) -> None:
        operands = self._operands(node, local)
        if isinstance(node, LoopNode):
            return self._loop(node, node.loop, node.body, self.step.homes, operands, local)
        if self.step.costs.kind(node) is Kind.UPDATE:
            if any(map(is_on_host, operands)) and (slicing := self.step.slicing(node)):
                loop = in_slices.loop_of(node, slicing, self.step.spare(node))
                return self._loop(node, *loop, operands, local)
            results = node.operation.on_device(operands)
        elif nested.is_nested(node):
            operands = (
                self._with_parked_sums(node, operands) if node in self.step.turns else operands
            )
            results = self.evaluate_nested(node, operands, self.boundary)
        else:
            arrays = Environment(zip(node.inputs, operands, strict=True))
            tiles.evaluate(node, arrays, self.zero if self.boundary else None)
            results = arrays.read(node.outputs)
        self._write(node.outputs, results, local)

    def _with_parked_sums(self, scan: Node, operands: Arrays) -> Arrays:
        """The zeros of each sum that is to be on the host go there, one array after another."""
        operands, first = list(operands), scan_sections(scan.eqn)[0]
        for k, value in enumerate(scan.outputs, first):
            if value in self.choices.parked and value in nested.sums_of(scan):
                zeros = zeros_after(value.aval, self.zero)
                room = reserve(zeros[0], len(zeros), on_host=True)
                store = copy_start(
                    Direction.TO_HOST, None, [room], [zeros], after=self.zero, tag="gradients"
                )
                operands[k], self.zero = barrier((filled(copy_done(store))[0], self.zero))
        return operands

    def _loop(
        self, node: Node, loop: Loop, body: Body, homes: Homes, operands: Arrays, local: Environment
    ) -> None:
        arrays = Environment(zip(node.inputs, operands, strict=True))
        arrays.update((x, self.reused[x]) for x in body.unread if x in self.reused)
        emitter = loops.Emitter(loop, body, homes, arrays, self.zero)
        if emitter.changes_nothing and (scan := loop.scan):
            results = self.evaluate_nested(scan, arrays.read(scan.inputs), self.boundary)
            return self._write(scan.outputs, results, local)
        # Its last layer goes back beside the stage that follows.
        stores = [x for x in emitter.emit() if x[1]]
        self.pending += [_Pending(*store, self.boundary + 2) for store in stores]
        given = [x for x in node.outputs if x in arrays]
        self._write(given, arrays.read(given), local)

    def _update(self, nodes: list[Node], local: Environment, end: int) -> None:
        """Starts our kernels, which `nodes` then no longer has, and waits for them at `end`."""
        alike, beside_matmuls = collections.defaultdict(list), self.boundary < self.last_heavy
        for node in nodes:
            operation, operands = node.operation, self._operands(node, local)
            assert isinstance(operation, LeafOperation)
            if node.outputs[0] not in self.choices.direct:
                operation = operation.with_state_on_device()
            at = operation.positions.scalars
            operands[at], _ = barrier((operands[at], self.zero))
            alike[id(operation.spec)].append((node, operation, list(map(jnp.asarray, operands))))
        nodes.clear()

        def tie(grads: Arrays) -> Arrays:
            is_tied = self.on_mesh and not any(map(is_on_host, grads))
            return barrier((grads, self.zero))[0] if is_tied else grads

        for group, operations, arrays in (zip(*x, strict=True) for x in alike.values()):
            for bucket in bucketed(operations, arrays, beside_matmuls=beside_matmuls):
                first = group[bucket[0]].eqn
                with in_context_of(first), first.ctx.manager:
                    started = Started(
                        [operations[i] for i in bucket],
                        [arrays[i] for i in bucket],
                        beside_matmuls=beside_matmuls,
                        zero=self.zero.astype(jnp.float32),
                        tie=tie,
                    )
                    for k, i in enumerate(bucket):
                        if (array := started.written_gradient(k)) is not None:
                            self.reused[group[i].inputs[0]] = array
                    values = [x for i in bucket for x in group[i].outputs]
                    self.untied.update(group[i].outputs[-1] for i in bucket[1:])
                    self.pending.append(_Pending(started, values, end))
                    if end <= self.boundary or not started.update.pending:
                        self._finish(self.pending[-1:])


def _can_tie(array: jax.Array) -> bool:
    return isinstance(jax.typeof(array), jax.core.ShapedArray) and array.dtype != jax.dtypes.float0

"""A step as stages, and what it costs under any choices of what is kept, parked and tiled."""

import collections
import dataclasses
import functools
import types
from collections.abc import Collection, Hashable, Mapping
from typing import NamedTuple, TypeAlias

from jax_offload._core.compat import HOST, scan_sections
from jax_offload._graph.dataflow import Node, Value
from jax_offload._graph.kinds import Kind
from jax_offload._schedule import nested
from jax_offload._schedule.aliases import find_olds
from jax_offload._schedule.costs import Costs, Step
from jax_offload._schedule.demand import Demand
from jax_offload._schedule.homes import Homes, root_of
from jax_offload._schedule.in_slices import slicing_for, state_of
from jax_offload._schedule.leaves import LeafOperation
from jax_offload._schedule.scan_bodies import Layer
from jax_offload._schedule.stages import Cuts, Stages
from jax_offload._schedule.tiles import Seed, Tiler
from jax_offload._schedule.timeline import Reach, Stage, Timeline, simulate
from jax_offload._schedule.units import LoopNode, Priced, loop_step, units

# What is tiled: a stage, by the result of its first heavy node, or a scan's body.
Tiled: TypeAlias = Value | Node

_AS_WRITTEN = Reach(window=1, turns=1, near=3)
_NONE = frozenset[Value]()
_RECENT = 16  # sets of choices, most of which a move leaves as they are


@dataclasses.dataclass(frozen=True)
class Choices:
    host: frozenset[Value]  # the arguments that are there
    kept: frozenset[Value] = frozenset()  # optional values that are saved, not computed again
    parked: frozenset[Value] = frozenset()  # saved values that wait on the host
    direct: frozenset[Value] = frozenset()  # first results of updates that move their own state
    tiles: Mapping[Tiled, int] = dataclasses.field(default_factory=dict)  # log2 of the least parts
    reach: Reach = _AS_WRITTEN


class Estimate(NamedTuple):
    choices: Choices
    stages: list[Stage]
    timeline: Timeline
    argument_bytes: int  # on the device
    host_bytes: int  # of arguments
    parked_bytes: int
    link_bytes: int

    @property
    def device_bytes(self) -> int:
        return self.argument_bytes + max(self.timeline.memory)


class Arguments(NamedTuple):
    remote: frozenset[Value]  # those that are on the host, or may be put there
    opaque: frozenset[Value]  # state in formats of our own, which ordinary nodes take as it is
    shared: frozenset[Value] = frozenset()  # those that are not donated
    replaced: Mapping[Value, Value] = types.MappingProxyType({})  # see `Request.replaces`


class _Contents(NamedTuple):
    """What a stage computes and reads. That does not depend on where any array is."""

    nodes: list[Node]
    inputs: list[Value]  # that it needs on the device
    given: list[Value]  # that it takes wherever they are
    outputs: list[Value]
    sources: Collection[tuple[int, set[Value]]]  # what it needs from each earlier stage
    placed: list[tuple[Value, Node]]  # the results that may take no new memory of the device
    movers: list[tuple[int, Node]]  # its loops and updates, with their places among the nodes


class StagedStep:
    def __init__(
        self,
        demand: Demand,
        homes: Homes,
        arguments: Arguments,
        layers: Mapping[Node, Layer],
        costs: Costs,
        *,
        cuts: Cuts | None,
    ) -> None:
        self.demand, self.homes, self.arguments = demand, homes, arguments
        self.flow, self.layers, self.costs = demand.plan.flow, layers, costs
        self.nodes, self.results = units(demand), set(self.flow.results)
        self.loops = [x for x in self.nodes if isinstance(x, LoopNode)]
        self.updates = [x for x in self.nodes if x.operation.has_state]
        self.olds = find_olds(self.flow, self.nodes, {**arguments.replaced, **homes.old}, costs)
        self.root = functools.cache(lambda value: root_of(value, self.olds))
        self.remote = {x for x in self.olds if self.root(x) in arguments.remote} | arguments.remote
        self.stages = Stages(self.nodes, self.results, self.olds, self.remote, costs, cuts=cuts)
        self.tiler, self._built = Tiler(costs), dict[Hashable, tuple[Stage, _Contents]]()
        self.turns: dict[Node, Priced] = {}  # for each loop around a gradient, under a budget
        self._given = functools.cache(self._given_as_they_are)
        hidden = costs.splits.are_hidden
        self.slicing = functools.cache(functools.partial(slicing_for, has_hidden_axes=hidden))
        self._shares = {
            x: share
            for node in self.flow.nodes
            if isinstance(node.operation, LeafOperation)
            for x, share in node.operation.rarely_moved(node).items()
        }
        given = *self.flow.arguments, *self.flow.closed_over
        self._argument_bytes = sum(map(costs.nbytes, given))
        self._pending_gradients = set(arguments.replaced.values())
        self._opaque = {x for x in self.remote if self.root(x) in arguments.opaque}
        for node in (x for x in self.nodes if not isinstance(x, LoopNode)):
            shapes = {x.aval.shape for x in node.inputs if x in self._opaque}
            is_ordinary = shapes and not (node.operation.has_state or nested.is_nested(node))
            self._opaque.update(x for x in node.outputs if is_ordinary and x.aval.shape in shapes)
        home = self.stages.home
        self.home = {x: home[node] for x, node in self.stages.source.items() if node in home}
        self._outputs = [set[Value]() for _ in self.stages.members]
        late = self.stages.through_floating(x for node in self.stages.lazy for x in node.inputs)
        for value in self.results | late:
            if value in self.home and self.stages.source[value] not in self.stages.lazy:
                self._outputs[self.home[value]].add(value)
        self._touched = list(map(self._all_values, range(len(self._outputs))))
        self._by_stage = functools.lru_cache(_RECENT)(self._split_by_stage)
        self._contents = functools.cache(self._find_contents)
        self.tiled_by = functools.cache(self._find_tiled)
        self._placed = {x for x in self.stages.source if x in self.olds or _is_typed_for_host(x)}
        self._movers = {*self.loops, *self.updates}

    def cut_again(self, cuts: Cuts) -> "StagedStep":
        """The same graph in other stages."""
        given = self.demand, self.homes, self.arguments, self.layers, self.costs
        other = StagedStep(*given, cuts=cuts)
        other.tiler, other.turns = self.tiler, self.turns
        return other

    def _all_values(self, k: int) -> frozenset[Value]:
        """All whose choices can change stage `k`."""
        own = [x for node in self.stages.members[k] for x in node.outputs]
        nodes = self.stages.closure(k, own, ())
        values = {x for node in nodes for x in (*node.inputs, *node.outputs)}
        for layer in filter(None, (self.layer_of(node) for node in nodes)):
            optional = [x for node in layer.optional for x in node.outputs]
            values.update(optional, map(layer.stack_of, [*layer.saved(()), *optional]))
        return frozenset(values | set(map(self.root, values)))

    def _split_by_stage(self, chosen: frozenset[Value]) -> list[frozenset[Value]]:
        """Those of the values that can change each stage. The empty sets are one object."""
        return [x & chosen or _NONE for x in self._touched]

    def layer_of(self, node: Node) -> Layer | None:
        return self.layers.get(node.body.scan or node) if isinstance(node, LoopNode) else None

    def _find_tiled(self, k: int) -> Tiled | None:
        for node in self.stages.members[k]:
            if isinstance(node, LoopNode):
                return node.body.scan if self.layer_of(node) else None
            if node in self.stages.heavy and node.outputs:
                return node.outputs[0]
        return None

    def is_on_host(self, value: Value, choices: Choices) -> bool:
        """Whether it belongs there, as the next value of a host argument does."""
        if value in self.remote:
            return self.root(value) in choices.host
        return _is_typed_for_host(value)

    def is_a_gradient(self, value: Value) -> bool:
        return value in self.demand.plan.stacks.gradients or value.source in self.stages.backward

    def updates_a_stack(self, node: Node) -> bool:
        """Its kernel then takes the weights where they are, since they may not fit the device."""
        operation = node.operation
        if not isinstance(operation, LeafOperation) or not operation.has_host_state:
            return False
        given = operation.structure.unflatten(node.inputs)
        is_stack = given.grad in self.homes.tags
        is_stack |= given.grad in self.remote and given.grad not in self._pending_gradients
        is_stack |= given.param in self.remote and given.param in self.demand.plan.stacks.weights
        return is_stack and (operation.leaf.fused or not operation.updates)

    def _traffic(self, value: Value) -> int:
        """The bytes of a host array that cross the link for its update, in an average call."""
        return round(self.costs.nbytes(value) * self._shares.get(value, 1))

    def spare(self, node: Node) -> set[Value]:
        """Its operands that nothing needs afterwards."""
        kept = self.results | self.arguments.shared | self.flow.closed_over.keys()
        last = (x for x in node.inputs if all(y.position <= node.position for y in x.users))
        return {x for x in last if x not in kept and x not in self.olds.values()}

    def given(self, node: Node, choices: Choices) -> frozenset[Value]:
        """The operands that it takes wherever they are. It needs all others on the device."""
        return self._given(node, not choices.direct.isdisjoint(node.outputs[:1]))

    def _given_as_they_are(self, node: Node, is_direct: bool) -> frozenset[Value]:
        typed = frozenset(filter(_is_typed_for_host, node.inputs))
        if isinstance(node, LoopNode):
            stacks = *(x for x, _ in node.body.read), *node.body.unread
            return typed.union(x for x in stacks if x not in node.body.shared)
        if self.costs.kind(node) is Kind.UPDATE:
            if not is_direct or not (
                isinstance(node.operation, LeafOperation) or self.slicing(node)
            ):
                return frozenset()
            return frozenset(node.inputs if self.updates_a_stack(node) else state_of(node))
        remote = [x for x in node.inputs if x in self.remote]
        if nested.is_nested(node) and remote:
            sizes = list(map(self.costs.nbytes, remote))
            first = sum(scan_sections(node.eqn)) if node.name == "scan" else len(node.inputs)
            is_scanned = not self.remote.isdisjoint(node.inputs[first:])
            if nested.holds_a_step(node) or is_scanned or sum(sizes) > 2 * max(sizes):
                return frozenset(node.inputs)
        if node.name == "select_n" and self._opaque.issuperset(node.inputs[1:]):
            return typed  # it picks between old and new state, as MultiSteps does
        stays = node.name == "device_put" and all(map(_is_typed_for_host, node.outputs))
        return typed.union(remote if stays else (), self._opaque.intersection(node.inputs))

    def estimate(self, choices: Choices) -> Estimate:
        wanted, stages = [set(x) for x in self._outputs], list[Stage]()
        sets = choices.kept, choices.direct, choices.host, choices.parked
        parts = list(zip(*map(self._by_stage, sets), strict=True))
        for k in reversed(range(len(wanted))):
            level = choices.tiles.get(self.tiled_by(k), 0)  # type: ignore[arg-type]
            outputs, (kept, direct, _, _) = frozenset(wanted[k]), parts[k]
            if not (built := self._built.get(key := (k, outputs, level, parts[k]))):
                contents = self._contents(k, outputs, kept, direct)
                built = self._built[key] = self._stage(k, contents, level, choices), contents
            stage, contents = built
            stages.append(stage)
            for earlier, values in contents.sources:
                wanted[earlier] |= values
        stages.reverse()
        nbytes, rate = self.costs.nbytes, self.costs.link_rate
        timeline = simulate(stages, self.results, choices.parked, nbytes, choices.reach, rate)
        sent = [x for copy in timeline.stores for x in copy.values]
        fetched = [x for copy in timeline.fetches for x in copy.values]
        parked = {x for x in sent if x in choices.parked} | {x for s in stages for x in s.parks}
        host_bytes = sum(map(nbytes, choices.host))
        return Estimate(
            choices,
            stages,
            timeline,
            self._argument_bytes - host_bytes,
            host_bytes,
            sum(map(nbytes, parked)) + sum(x.turn.estimate.parked_bytes for x in stages if x.turn),
            sum(map(nbytes, (*sent, *fetched))) + sum(sum(x.streamed) + 2 * x.ring for x in stages),
        )

    def _find_contents(
        self, k: int, wanted: frozenset[Value], kept: frozenset[Value], direct: frozenset[Value]
    ) -> _Contents:
        nodes, choices = self.stages.closure(k, wanted, kept), Choices(_NONE, direct=direct)
        made = {x: node for node in nodes for x in node.outputs}
        inputs, given = dict[Value, None](), dict[Value, None]()
        for node in nodes:
            for value in node.inputs:
                if value not in made and value.literal is None:
                    (given if value in self.given(node, choices) else inputs)[value] = None
        sources = collections.defaultdict[int, set[Value]](set)
        for value in inputs | given:
            if value in self.home and self.stages.source[value] not in self.stages.lazy:
                sources[self.home[value]].add(value)
        return _Contents(
            nodes,
            list(inputs),
            list(given),
            [x for x in made if x in wanted],
            sources.items(),
            [(x, made[x]) for x in self._placed.intersection(made)],
            [(i, x) for i, x in enumerate(nodes) if x in self._movers or x in self.turns],
        )

    def _stage(self, k: int, contents: _Contents, level: int, choices: Choices) -> Stage:
        nbytes, (nodes, inputs, given, outputs, _, placed, movers) = self.costs.nbytes, contents

        def is_remote(value: Value) -> bool:
            return value in choices.parked or self.is_on_host(value, choices)

        on_host = {x for x, node in placed if self._is_born_on_host(x, node, choices)}
        overwriting = {x for x, _ in placed if x in self.olds and self._overwrites(x, choices)}
        reusing = {x for x, node in placed if self._reuses(x, node, choices)}
        in_place, elsewhere = on_host | overwriting | reusing, on_host | overwriting
        held, streamed, parks = [x for x in outputs if x not in elsewhere], [0, 0], []
        steps: list[Step] = list(nodes)
        seeds, ring, turn, beside = tuple[Seed, ...](), 0, None, 0
        for i, node in movers:
            if isinstance(node, LoopNode):
                layer = self.layer_of(node)
                steps[i] = loop = loop_step(
                    node,
                    layer,
                    choices.kept,
                    level,
                    is_remote,
                    self._traffic,
                    self.olds,
                    self.tiler,
                )
                # Its saved stacks take the place of those that the model saved.
                old = set(layer.residuals if layer else ())
                given = [x for x in dict.fromkeys([*given, *loop.inputs]) if x not in old]
                made = {x for other in nodes for x in other.outputs}
                new = dict.fromkeys(x for x in loop.outputs if x not in made)
                parks += [
                    x for x in loop.outputs if x in choices.parked and (x in new or node.stacks(x))
                ]
                held = [x for x in (*held, *new) if x not in old and x not in parks]
                in_place.update(parks, loop.carried)
                streamed, seeds = (
                    list(map(sum, zip(streamed, loop.streamed, strict=True))),
                    loop.seeds,
                )
            elif node in self.turns:
                steps[i] = loop = self.turns[node].price(node, level, is_remote)
                zeros, turn = nested.sums_of(node), loop.turn
                parks += [x for x in zeros if x in choices.parked]
                held = [x for x in held if x not in parks]
                # Such as casts of the weights, which last as long as the loop.
                constants = set(node.inputs[: scan_sections(node.eqn)[0]])
                beside = sum(nbytes(x) for other in nodes for x in other.outputs if x in constants)
                in_place.update(loop.carried, (zeros[x] for x in zeros if x in parks))
                streamed = list(map(sum, zip(streamed, loop.streamed, strict=True)))
            else:
                moved = sum(self._traffic(x) for x in self.given(node, choices) if is_remote(x))
                if self.runs_beside(node, k):
                    ring += moved
                else:
                    streamed = [x + moved for x in streamed]
        stacked = 0
        if turn:
            cost = self.costs.footprint(steps, outputs, in_place=in_place)
            # XLA gives each sum its own zeros, though they may be one value here.
            sums = sum(nbytes(x) for x in held if x in in_place)
            work = max(cost.work, sums + beside + max(turn.estimate.timeline.memory))
            cost = cost._replace(work=work)
            stacked = work - max(x.uncertain for x in turn.estimate.stages)
        elif any(isinstance(x, LoopNode) for _, x in movers):
            stacked = sum(nbytes(x) for x in held if x not in in_place)
            cost = self.costs.footprint(steps, [*outputs, *held], in_place=in_place)
            shared = min(stacked, sum(self._freed_layer_by_layer(x, choices) for x in nodes))
            cost, stacked = cost._replace(work=cost.work - shared), stacked - shared
        else:
            seeds, cost = self.tiler.choose(nodes, outputs, in_place, level)

        def is_counted(value: Value) -> bool:
            return self.stages.is_large(value) or is_remote(value)

        reads = dict.fromkeys([*inputs, *(x for x in given if not is_remote(x))])
        small, held = sum(nbytes(x) for x in held if not is_counted(x)), [*filter(is_counted, held)]
        return Stage(
            nodes,
            inputs,
            outputs,
            cost,
            self.stages.is_side[k],
            reads=[
                x
                for x in reads
                if is_counted(x) and (x.source or is_remote(x) or x.argument is None)
            ],
            fetches=list(filter(is_remote, inputs)),
            holds=held,
            sends=list(filter(is_remote, held)),
            parks=parks,
            small=small,
            seeds=seeds,
            streamed=(streamed[0], streamed[1]),
            ring=ring,
            stacked=stacked,
            turn=turn,
            due=self.stages.due.get(k),
        )

    def _freed_layer_by_layer(self, node: Node, choices: Choices) -> int:
        """Unlike a scan, unrolled layers give their activations' room to their gradients."""
        layer = self.layer_of(node) if self.costs.machine.is_unrolled else None
        if layer is None or not isinstance(node, LoopNode) or node.body.scan is layer.forward:
            return 0
        stacks = map(layer.stack_of, layer.saved(choices.kept))
        return sum(self.costs.nbytes(x) for x in stacks if x not in choices.parked)

    def runs_beside(self, update: Node, k: int) -> bool:
        """Whether later stages need not wait for an update that moves its own state."""
        return isinstance(update.operation, LeafOperation) and self.stages.is_side[k]

    def _is_born_on_host(self, value: Value, node: Node, choices: Choices) -> bool:
        if not self.is_on_host(value, choices):
            return False
        return value not in self.olds or self.olds[value] in self.given(node, choices)

    def _overwrites(self, value: Value, choices: Choices) -> bool:
        """Whether it takes the memory of a donated argument on the device."""
        root = self.root(value)
        is_donated = root.argument is not None and root not in self.arguments.shared
        return is_donated and root not in choices.host and root not in self.results

    def _reuses(self, value: Value, node: Node, choices: Choices) -> bool:
        """Whether an update writes it over the copy that was fetched."""
        is_fetched = value in self.olds and self.is_on_host(value, choices)
        return is_fetched and isinstance(node.operation, LeafOperation)


def _is_typed_for_host(value: Value) -> bool:
    """Whether the step itself has put it there, as `remat_scan` does with its stacks."""
    return getattr(value.aval, "memory_space", None) == HOST


def state_of_each_weight(step: StagedStep) -> dict[Value, list[Value]]:
    """For the arguments that our updates write: the arguments that hold their state."""
    found = collections.defaultdict[Value, list[Value]](list)
    for node in (x for x in step.flow.nodes if isinstance(x.operation, LeafOperation)):
        given = node.operation.structure.unflatten(node.inputs)  # type: ignore[attr-defined]
        if given.param is not None:
            slots = (x for x in given.slots if x is not sum_of(node))
            found[step.root(given.param)] += map(step.root, slots)
    return found


def sum_of(update: Node) -> Value | None:
    """The operand in which it accumulates gradients. That may live apart from its other state."""
    operation = update.operation
    k = operation.sum_operand if isinstance(operation, LeafOperation) else None
    return None if k is None else update.inputs[k]

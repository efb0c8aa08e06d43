"""Finds the fastest choices that fit a budget.

The search begins with everything kept on the device. It then takes the move that frees memory at
the least cost in time, again and again, until the step fits. No move depends on the budget, so a
larger budget stops earlier on the same path, and never plans a slower step.

A move applies to a share of all values of one kind, such as the inputs of every fourth layer. The
number of moves therefore does not grow with the depth.
"""

import bisect
import collections
import dataclasses
import functools
import itertools
import math
from collections.abc import (
    Callable,
    Collection,
    Hashable,
    Iterable,
    Iterator,
    Mapping,
    Sequence,
    Set,
)
from typing import Any, NamedTuple

from jax_offload._core.extension import PREFIX
from jax_offload._graph.dataflow import Node, Value
from jax_offload._graph.kinds import Kind
from jax_offload._graph.operations import Equation
from jax_offload._schedule.budget import STAGE_MARGIN, Budget
from jax_offload._schedule.costs import is_rounding
from jax_offload._schedule.homes import can_copy, can_park
from jax_offload._schedule.leaves import LeafOperation
from jax_offload._schedule.nested import sums_of
from jax_offload._schedule.scan_bodies import Layer
from jax_offload._schedule.staged import Choices, Estimate, StagedStep
from jax_offload._schedule.timeline import Reach
from jax_offload._schedule.units import LoopNode

_SHARES = 4  # of each kind
_STALE = 6  # moves after which every kind is priced again
_SOFTNESS = 0.02  # stages that are so far under the peak count a third as much as it does
# A hidden copy is not quite free, and a host's link may be slower than planned. So a copy is
# charged this share of its time, and a narrower window this share of the step's.
_LINK_CHARGE, _RING_CHARGE, _WINDOW_CHARGE = 0.04, 0.2, 0.004
_LARGEST = 0.75  # a stage with this share of the most temporaries is one of the largest
_FILLED = 0.9  # of the budget. A plan that leaves more room takes back moves that it can do without
_WIDEST, _NARROWEST, _MOST_TILES = 4, 1 / 16, 12


class Point(NamedTuple):
    """On the search's path."""

    step: StagedStep
    estimate: Estimate
    seconds: float  # A move only adds work, so this is the most of the estimates so far.
    fastest: float  # at the path's start
    # Where scans stand for unrolled layers, a share of those stay at the point before this one.
    behind: tuple[float, Estimate] | None = None

    def blended(self, figure: Callable[[Estimate], int]) -> int:
        """With the layers that are behind."""
        share, before = self.behind or (0, self.estimate)
        return round(share * figure(before) + (1 - share) * figure(self.estimate))

    @classmethod
    def first(cls, step: StagedStep, estimate: Estimate) -> "Point":
        return cls(step, estimate, estimate.timeline.seconds, estimate.timeline.seconds)


class _Move(NamedTuple):
    members: Sequence[Any]
    apply: Callable[[Choices, Sequence[Any]], Choices]
    charge: float = _LINK_CHARGE


def _applied(moves: Iterable[_Move], choices: Choices) -> Choices:
    return functools.reduce(lambda x, move: move.apply(x, move.members), moves, choices)


@functools.cache
def _adding(field: str) -> Callable[[Choices, Sequence[Sequence[Value]]], Choices]:
    def apply(choices: Choices, groups: Sequence[Sequence[Value]]) -> Choices:
        added: Any = {field: getattr(choices, field).union(*groups)}
        return dataclasses.replace(choices, **added)

    return apply


def _dropping(choices: Choices, groups: Sequence[Sequence[Value]]) -> Choices:
    return dataclasses.replace(choices, kept=choices.kept.difference(*groups))


def _directing(choices: Choices, updates: Sequence[tuple[Value, Sequence[Value]]]) -> Choices:
    """Each update is given with its state, which goes to the host if it is not there."""
    host = choices.host.union(*(state for _, state in updates))
    return dataclasses.replace(choices, host=host, direct=choices.direct | {x for x, _ in updates})


def _tiling(choices: Choices, levels: Sequence[tuple[Any, int]]) -> Choices:
    return dataclasses.replace(choices, tiles={**choices.tiles, **dict(levels)})


def _reaching(choices: Choices, changes: Sequence[Mapping[str, Any]]) -> Choices:
    return dataclasses.replace(choices, reach=choices.reach._replace(**changes[0]))


def _bucket(x: float) -> int:
    return round(math.log2(max(x, 1e-30)) / 1.5)


class Search:
    def __init__(
        self, step: StagedStep, movable: Mapping[Value, Sequence[Value]], *, may_park: bool
    ) -> None:
        """`movable` has, for each argument that may go to the host, all that must go with it."""
        self.step, self.movable, self.may_park = step, movable, may_park
        self.nbytes, self._counts = step.costs.nbytes, dict[Hashable, int]()
        # For each optional value: the seconds that a byte of it saves, the products from which
        # cheap nodes compute it, and the values that are dropped with it.
        self._worth, self._products = dict[Value, float](), dict[Value, dict[Value, None]]()
        self._derived = collections.defaultdict[Value, list[Value]](list)
        self._prices: dict[Hashable, tuple[float, int]] = {}  # and the turn of each
        self.met_the_hosts_limit, self._least_worth = False, 0.0
        self._layers = list(dict.fromkeys(step.layers.values()))
        self._states = {
            x: [step.root(x.inputs[k]) for k in x.operation.state_operands] for x in step.updates
        }
        self._add_optional_values(step.stages.nodes, step.stages.optional, step.stages.heavy)
        for layer in self._layers:
            self._add_optional_values_of(layer)

    def _add_optional_values(
        self, nodes: Iterable[Node], optional: Set[Value], heavy: Collection[Node]
    ) -> None:
        """What may be saved is a product's result, or a cheap value that a heavy node reads."""
        costs, operands = self.step.costs, {x for node in heavy for x in node.inputs}
        for node in (x for x in nodes if not optional.isdisjoint(x.outputs)):
            outputs = [x for x in node.outputs if x in optional]
            products = {x: None for value in node.inputs for x in self._products.get(value, ())}
            worth = costs.moving(2)
            if node in heavy:
                products = {outputs[0]: None}
                worth = costs.of_node(node).seconds / self.nbytes(outputs[0])
            elif is_rounding(node):  # and its operand, which would be computed and written again
                worth = costs.of_node(node).seconds / self.nbytes(outputs[0]) + costs.moving(4)
            elif node.name == "transpose" and node.inputs[0].source in heavy:
                worth = self._worth.get(node.inputs[0], worth)
            elif operands.isdisjoint(outputs):
                self._products.update(dict.fromkeys(outputs, products))
                continue
            self._products.update(dict.fromkeys(outputs, products))
            self._worth.update(dict.fromkeys(outputs, worth))
            for value in dict.fromkeys([*products, *outputs]):
                self._derived[value] += outputs

    def _add_optional_values_of(self, layer: Layer) -> None:
        costs = self.step.costs
        if costs.machine.is_unrolled and layer.backward:
            nodes = layer.turn(layer.backward, ())[0]
            optional = {x for node in layer.optional for x in node.outputs}
            self._add_optional_values(nodes, optional, {x for x in nodes if costs.kind(x).is_heavy})
            return
        for node in layer.optional:
            self._derived.update(dict.fromkeys(node.outputs, node.outputs))
            worth = costs.of_node(node).seconds / max(1, self.nbytes(node.outputs[0]))
            self._worth.update(dict.fromkeys(node.outputs, worth))

    def first(self, host: frozenset[Value], direct: frozenset[Value]) -> Choices:
        return Choices(host, frozenset(self._worth), direct=direct, reach=Reach(_WIDEST))

    def _kinds(self, estimate: Estimate) -> dict[Hashable, _Move]:
        """Every move that is left, by its kind."""
        step, choices = self.step, estimate.choices
        kinds: dict[Hashable, _Move] = {}
        kind: Hashable

        def add(kind: Hashable, member: Any, *how: Any) -> None:
            if kind not in kinds:
                kinds[kind] = _Move([], *how)
            members: Any = kinds[kind].members
            members.append(member)

        for value, group in self.movable.items():
            if value not in choices.host:
                kind = "host", len(group), _bucket(self.nbytes(value)) // 2
                add(kind, group, _adding("host"))
        saved = [x for stage in estimate.stages for x in stage.outputs if x in choices.kept]
        saved += [
            x for layer in self._layers for x in layer.saved(choices.kept) if x in choices.kept
        ]
        parked = self._parked(choices)
        droppable = (x for value in saved for x in (value, *self._products.get(value, ())))
        for value in dict.fromkeys(x for x in droppable if x in choices.kept):
            if parked.isdisjoint(self._derived[value]):
                add(("drop", _bucket(self._worth[value])), self._derived[value], _dropping)
        for array, value in parkable(step, estimate) if self.may_park else ():
            if array not in choices.parked and value in choices.kept:
                # The link goes first to what cannot be computed again.
                kind = "park", _bucket(self._worth[value])
                if kind[1] >= _bucket(self._least_worth):
                    add(kind, [array], _adding("parked"), 3 * _LINK_CHARGE)
            elif array not in choices.parked:
                add(("park", value.source in step.stages.backward), [array], _adding("parked"))
        device_bytes = estimate.device_bytes
        for node, state in self._states.items():
            if node.outputs[0] in choices.direct or not state or not step.costs.on_gpu:
                continue
            nbytes, group = sum(map(self.nbytes, state)), self.movable.get(state[0], ())
            # To fetch a large state takes the room that its move to the host would give.
            is_large = group and nbytes > 5 * _SOFTNESS * device_bytes
            if is_large or not choices.host.isdisjoint(state):
                add(("direct", _bucket(nbytes) // 2), (node.outputs[0], group), _directing)
        memory = estimate.timeline.memory
        margin = 3 * _SOFTNESS * device_bytes
        near, large = max(memory) - margin, max(x.uncertain for x in estimate.stages) - margin
        for k, stage in enumerate(estimate.stages):
            counts = memory[k] >= near or stage.uncertain >= large > 0
            if counts and (tiled := step.tiled_by(k)) is not None:
                level = choices.tiles.get(tiled, 0)
                for more in (x for x in (1, 2) if level + x <= _MOST_TILES):
                    add(("tiles", more, _bucket(stage.cost.work)), (tiled, level + more), _tiling)
        if choices.reach.window > _NARROWEST and estimate.link_bytes:
            add(("window",), {"window": choices.reach.window / 2}, _reaching)
        # A count, or all layers would be spared once they outgrew a head, and the link would stall.
        least = _LARGEST * max(x.cost.work for x in estimate.stages)
        largest = sum(x.cost.work > least for x in estimate.stages)
        if largest > choices.reach.spared and estimate.link_bytes:
            add(("spare",), {"spared": largest}, _reaching)
        return kinds

    def _parked(self, choices: Choices) -> frozenset[Value]:
        """With the values whose stacks are parked."""
        stacks = ((x.stack_of(y), y) for x in self._layers for y in x.saved(choices.kept))
        return choices.parked.union(value for stack, value in stacks if stack in choices.parked)

    def crowded_out(self, choices: Choices) -> float:
        """The worth of what was dropped while cheaper values filled the host, or else 0."""
        dropped = max(
            (x for value, x in self._worth.items() if value not in choices.kept), default=0
        )
        parked = (self._worth[x] for x in self._parked(choices) & choices.kept)
        is_crowded = any(_bucket(x) < _bucket(dropped) for x in parked)
        return dropped if is_crowded and self.met_the_hosts_limit else 0

    def _share(self, kind: Any, move: _Move) -> _Move:
        """Its members are spread over the step, and so is their load on the link."""
        if kind[0] == "tiles":
            return move
        self._counts[kind] = count = max(self._counts.get(kind, 0), len(move.members))
        stride = max(1, round(len(move.members) / math.ceil(count / _SHARES)))
        return move._replace(members=move.members[::stride])

    def _price(self, old: Estimate, move: _Move, budget: Budget) -> tuple[float, Estimate]:
        """The seconds for each byte that it frees."""
        new = self.step.estimate(move.apply(old.choices, move.members))
        softness = _SOFTNESS * old.device_bytes

        def soft_maximum(sizes: Sequence[int]) -> float:
            top = max(sizes)
            return top + softness * math.log(sum(math.exp((x - top) / softness) for x in sizes))

        def peak(estimate: Estimate) -> float:
            margin = STAGE_MARGIN * soft_maximum([x.uncertain for x in estimate.stages])
            return estimate.argument_bytes + soft_maximum(estimate.timeline.memory) + margin

        freed = peak(old) - peak(new)
        if freed <= 1e-4 * old.device_bytes:
            return math.inf, new
        if budget.overfills_the_host(new, old):
            self.met_the_hosts_limit = True
            return math.inf, new
        seconds = max(0.0, new.timeline.seconds - old.timeline.seconds)
        seconds += move.charge * max(0, new.link_bytes - old.link_bytes) / self.step.costs.link_rate
        seconds += (
            _WINDOW_CHARGE
            * old.timeline.seconds
            * (new.choices.reach.window < old.choices.reach.window)
        )
        # An update that moves its own state does so in small pieces, which is slower.
        ring = sum(x.ring for x in new.stages) - sum(x.ring for x in old.stages)
        seconds += _RING_CHARGE * max(0, ring) / self.step.costs.link_rate
        return seconds / freed, new

    def run(self, choices: Choices, budget: Budget, least_worth: float = 0) -> Point:
        """The first point that fits, or else the smallest.

        What can be computed again is parked only if a byte of it saves about `least_worth` seconds.
        """
        self._least_worth = least_worth
        self._counts, self._prices, earlier = {}, {}, list[_Move]()
        point = smallest = Point.first(self.step, self.step.estimate(choices))
        for turn in itertools.count():
            if budget.fits(point.estimate):
                break
            kinds = self._kinds(point.estimate)
            found = self._cheapest(point.estimate, kinds, turn, budget)
            if not (found := found or self._bolder(point.estimate, kinds, budget)):
                return smallest
            move, estimate = found
            seconds = max(point.seconds, estimate.timeline.seconds)
            after = point._replace(estimate=estimate, seconds=seconds)
            if budget.fits(estimate):
                last, point = self._part_of(move, point, after, budget)
                if point.behind:  # the budget is full
                    return point
                return self._without_needless(choices, earlier, last, point, budget)
            earlier.append(move)
            point, smallest = after, min(smallest, after, key=lambda x: budget.needs(x.estimate))
        return point

    def _cheapest(
        self, old: Estimate, kinds: Mapping[Any, _Move], turn: int, budget: Budget
    ) -> tuple[_Move, Estimate] | None:
        """Prices change little from one turn to the next, so only the lowest are found again."""
        moves = {kind: self._share(kind, move) for kind, move in kinds.items()}
        tried = dict[Hashable, Estimate]()

        def guess(kind: Hashable) -> tuple[float, bool]:
            price, since = self._prices.get(kind, (0, -_STALE))
            return (0 if turn - since >= _STALE else price), since == turn

        while moves and (kind := min(moves, key=guess)) not in tried:
            price, tried[kind] = self._price(old, moves[kind], budget)
            # What is left of the host may take a part of the share.
            while not budget.has_room_on_host(tried[kind]) and kind[0] in ("park", "host"):
                if len(members := moves[kind].members) == 1:
                    break
                moves[kind] = moves[kind]._replace(members=members[::2])
                price, tried[kind] = self._price(old, moves[kind], budget)
            self._prices[kind] = price, turn
        return (moves[kind], tried[kind]) if moves and guess(kind)[0] < math.inf else None

    def _bolder(
        self, old: Estimate, kinds: Mapping[Hashable, _Move], budget: Budget
    ) -> tuple[_Move, Estimate] | None:
        """No share frees anything if the copies under way hold as much as was sent to the host.

        All of a kind may then do so with a narrower window, or else all kinds together. The last
        resort is to drop what is parked too, since what is saved is whole, and cannot be tiled.
        """

        def together(moves: Iterable[_Move]) -> _Move:
            def apply(choices: Choices, parts: Sequence[_Move]) -> Choices:
                window = max(_NARROWEST, min(1, choices.reach.window))
                return _applied(parts, _reaching(choices, [{"window": window}]))

            return _Move(list(moves), apply)

        every, dropping = list(kinds.values()), _Move([old.choices.kept], _dropping)
        for moves in (
            [together([x]) for x in every],
            [together(every)],
            [together([*every, dropping])],
        ):
            priced = [(*self._price(old, move, budget), move) for move in moves if move.members]
            price, new, move = min(priced, key=lambda x: x[0], default=(math.inf, old, None))
            if move and price < math.inf:
                return move, new
        return None

    def _part_of(
        self, move: _Move, before: Point, after: Point, budget: Budget
    ) -> tuple[_Move, Point]:
        """The last move, for as few of its members as will do."""

        def with_first(count: int) -> Estimate:
            return self.step.estimate(move.apply(before.estimate.choices, move.members[:count]))

        def fits(count: int) -> bool:
            """A part of a move can take more of the host than all of it."""
            new = with_first(count)
            return budget.fits(new) and not budget.overfills_the_host(new, after.estimate)

        count = bisect.bisect_left(range(len(move.members)), True, 1, key=fits)
        share, estimate = count / len(move.members), with_first(count)
        if budget.machine.is_unrolled:  # then only some of the layers would make it
            most = budget.needs(before.estimate)
            made = (most - budget.device_bytes) / (most - budget.needs(estimate))
            share, after = share * made, after._replace(behind=(1 - made, before.estimate))
        seconds = before.seconds + share * (after.seconds - before.seconds)
        part = move._replace(members=move.members[:count])
        return part, after._replace(estimate=estimate, seconds=seconds)

    def _without_needless(
        self, first: Choices, earlier: list[_Move], last: _Move, point: Point, budget: Budget
    ) -> Point:
        """A last move that frees much, such as a whole stack, can do the work of earlier ones.

        The point keeps its seconds, which are then an upper bound.
        """
        best, rate = point.estimate, self.step.costs.link_rate

        def charged(estimate: Estimate) -> float:
            return estimate.timeline.seconds + _LINK_CHARGE * estimate.link_bytes / rate

        @functools.cache
        def without(*needless: int) -> Estimate:
            others = [x for k, x in enumerate(earlier) if k not in needless]
            return self.step.estimate(_applied([*others, last], first))

        def has_room() -> bool:
            return budget.needs(best) <= _FILLED * budget.device_bytes

        if not has_room():
            return point
        taken_back = list[int]()
        # The dearest go first, since there may be room for only one.
        for k in sorted(reversed(range(len(earlier))), key=lambda k: charged(without(k))):
            new = without(*taken_back, k)
            is_as_fast = charged(new) <= charged(best) and new.timeline.seconds <= point.seconds
            if is_as_fast and budget.fits(new) and not budget.overfills_the_host(new, best):
                taken_back, best = [*taken_back, k], new
            if not has_room():
                break
        return point._replace(estimate=best)


def must_be_direct(step: StagedStep, node: Node) -> bool:
    """Whether an update's state is not to be fetched for it."""
    operation = node.operation
    if not isinstance(operation, LeafOperation) or step.costs.kind(node) is not Kind.UPDATE:
        return False
    return operation.must_move_its_state or step.updates_a_stack(node)


def _is_our_own_transfer(node: Node | None) -> bool:
    """Such as one of `remat`, whose two halves must have the same buffers."""
    return bool(node and isinstance(node.operation, Equation) and node.name.startswith(PREFIX))


def parkable(step: StagedStep, estimate: Estimate) -> Iterator[tuple[Value, Value]]:
    """Each array that could wait on the host, with the value that it holds or is a stack of."""
    uses, layers = step.demand.uses, dict.fromkeys(step.layers.values())
    residuals = {x for layer in layers for x in layer.residuals}

    def is_temporary(value: Value) -> bool:
        is_spoken_for = value in step.results or value in step.olds or value in residuals
        return not is_spoken_for and step.stages.is_large(value) and can_copy(value)

    for value in filter(is_temporary, estimate.timeline.idle):
        source, users = step.stages.source.get(value), uses.get(value, ())
        nodes = [x.unit for x in users if isinstance(x.unit, Node)]
        is_whole = source and not any(x.is_sliced for x in users)
        is_given = any(value in step.given(x, estimate.choices) for x in nodes)
        is_stack = isinstance(source, LoopNode) and source.stacks(value)
        if is_whole and not (
            is_given or is_stack or any(map(_is_our_own_transfer, (source, *nodes)))
        ):
            yield value, value
    for node in step.loops:
        for value in filter(is_temporary, filter(node.stacks, node.outputs)):
            if all(use.is_sliced for use in uses[value]) and can_park(value):
                yield value, value
    for value in (x for node in step.turns for x in sums_of(node)):
        if value not in step.results and step.stages.is_large(value) and can_copy(value):
            yield value, value
    for layer in layers:
        for value in layer.saved(estimate.choices.kept):
            if can_park(stack := layer.stack_of(value)):
                yield stack, value

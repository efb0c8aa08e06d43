"""Plans a step within a budget."""

import copy
import dataclasses
import functools
import math
from collections.abc import Collection
from typing import NamedTuple

from jax.extend.core import ClosedJaxpr

from jax_offload._core import simulator
from jax_offload._core.compat import has_ordered_effects
from jax_offload._core.jaxprs import primitives_in
from jax_offload._core.trees import chosen
from jax_offload._graph.dataflow import KERNELS, Node, Value
from jax_offload._graph.numbering import Numbering
from jax_offload._memory import xla_pool
from jax_offload._memory.pinned import can_pin
from jax_offload._memory.placement import TINY
from jax_offload._products.expert_parts import with_experts_in_parts
from jax_offload._schedule import nested
from jax_offload._schedule.budget import Budget, DoesNotFit
from jax_offload._schedule.costs import Costs
from jax_offload._schedule.hoisting import with_weights_rounded_once
from jax_offload._schedule.homes import can_copy
from jax_offload._schedule.micro_batches import Turns
from jax_offload._schedule.rebuild import rebuilt
from jax_offload._schedule.scheduled import Request, Scheduled, in_stages, without_left_out
from jax_offload._schedule.search import Point, Search, must_be_direct, parkable
from jax_offload._schedule.staged import StagedStep, state_of_each_weight, sum_of
from jax_offload._schedule.stages import Cuts
from jax_offload._schedule.units import LoopNode

_MOST_SEARCHES = 3  # of one graph


def _rank(point: Point, budget: Budget) -> tuple[float, float]:
    """The best is the fastest of those that fit, or else the smallest."""
    return max(budget.needs(point.estimate), budget.device_bytes), point.seconds


class _Attempt:
    """One graph of the step, and the search for its choices."""

    def __init__(self, request: Request, budget: Budget) -> None:
        self.request, self.budget, numbering = request, budget, Numbering()
        flow = numbering.graph(request.jaxpr)
        given, returned = set(chosen(flow.arguments, request.on_host)[0]), list(flow.results)
        types = {(x.aval.shape, x.aval.dtype) for x in returned if can_copy(x)}
        donated = (
            chosen(flow.arguments, budget.donated)[0] if budget.places and budget.donated else []
        )
        candidates = [
            x
            for x in donated
            if can_copy(x) and can_pin(x.aval.dtype)
            if x.aval.size > TINY or (x.aval.ndim and request.is_opaque[x.argument or 0])
            if (x.aval.shape, x.aval.dtype) in types
        ]
        self._given, self._candidates, self._returned = given, candidates, returned
        step, _ = in_stages(
            without_left_out(flow, request),
            request,
            given.union(candidates),
            Costs(budget.machine),
            budget,
            numbering=numbering,
        )
        self._begin(step)

    def cut_again(self, cuts: Cuts) -> "_Attempt":
        """Another attempt on the same graph."""
        other = copy.copy(self)
        other.request = self.request._replace(cuts=cuts)
        other._begin(self.step.cut_again(cuts))
        return other

    def _begin(self, step: StagedStep) -> None:
        self.step, request, given = step, self.request, self._given
        direct = [x for x in step.updates if must_be_direct(step, x)]
        movable = self._movable(direct)
        # What is small stays on the device, where it saves a copy and takes no room to speak of.
        large = {
            x: group
            for x, group in movable.items()
            if 8 * self.step.costs.nbytes(x) > self.step.stages.small
        }
        self.search = Search(self.step, large, may_park=not has_ordered_effects(request.jaxpr))
        self.first = self.search.first(
            frozenset(given.difference(*movable.values())), frozenset(x.outputs[0] for x in direct)
        )
        if request.parks:
            estimate = self.step.estimate(self.first)
            waiting = (
                x for x, value in parkable(self.step, estimate) if value not in self.first.kept
            )
            self.first = dataclasses.replace(self.first, parked=frozenset(waiting))

    def _movable(self, direct: Collection[Node]) -> dict[Value, list[Value]]:
        """The arguments that come back in the same place, each with all that must move with it.

        Those that are updated last come last, since their copies are the hardest to hide.
        """
        step, groups = self.step, dict[Value, list[Value]]()
        free = set(self._candidates).intersection(map(step.root, self._returned))
        has_link, states = step.costs.on_gpu or simulator.is_on(), set[Value]()
        for node in (x for x in step.flow.nodes if x.operation.has_state):
            state = [step.root(node.inputs[k]) for k in node.operation.state_operands]
            may_move = node.operation.may_move_state and (has_link or node not in direct)
            is_only_ours = all(user.operation.has_state for x in state for user in x.users)
            # A fused update has all of its state in one memory, even its few scales.
            is_whole = all(x.argument is not None and x not in step.arguments.shared for x in state)
            if may_move and is_only_ours and is_whole and not free.isdisjoint(state):
                sums = [step.root(x) for x in node.inputs if x is sum_of(node)]
                groups |= {xs[0]: xs for xs in ([x for x in state if x not in sums], sums) if xs}
            states.update(state)
        moved, state_of = {x for xs in groups.values() for x in xs}, state_of_each_weight(step)
        for value in (x for x in self._candidates if x in free):
            if value not in states and value not in step.arguments.opaque:
                groups[value] = [value, *(x for x in state_of.get(value, ()) if x in moved)]
        written = {step.root(x): k for x, k in step.home.items() if x in step.results}
        return dict(sorted(groups.items(), key=lambda item: written.get(item[0], 0)))

    def run(self, budget: Budget) -> Point:
        """What is parked early can take the host's room from arguments, which free more.

        It can also take that of values which are dearer to compute again, such as attention's.
        """
        points = [self.search.run(self.first, budget)]
        while len(points) < _MOST_SEARCHES and not budget.fits(last := points[-1].estimate):
            room = min(last.argument_bytes, budget.host_bytes - last.host_bytes)
            may_help = last.parked_bytes and budget.needs(last) - room <= budget.device_bytes
            if not (may_help and self.search.met_the_hosts_limit):
                break
            less = xla_pool.taken_for(last.parked_bytes) // 2
            points.append(
                self.search.run(self.first, dataclasses.replace(budget, parked_bytes=less))
            )
        rank = functools.partial(_rank, budget=budget)
        if worth := self.search.crowded_out(min(points, key=rank).estimate.choices):
            points.append(self.search.run(self.first, budget, worth))
        return min(points, key=rank)

    def may_need_parts(self, point: Point) -> bool:
        """Of its experts. In the planner's scans, those free only a product's scratch memory."""
        if self.budget.fits(point.estimate):
            return False
        if not self.budget.wants_only_figures:
            return True
        bodies = (x for layer in self.step.layers.values() for x in layer.bodies.values())
        freed = max((self.step.costs.of_node(x).work for y in bodies for x in y.nodes), default=0)
        return point.estimate.device_bytes - freed <= self.budget.device_bytes

    def lacks_room_for_gradients(self, point: Point) -> bool:
        """Whether it parks any, or cannot fit since the host has no room for them either."""
        gradients, waiting = self.step.demand.plan.stacks.gradients, point.estimate.choices.parked
        if self.search.met_the_hosts_limit and not self.budget.fits(point.estimate):
            waiting |= {x for x, _ in parkable(self.step, point.estimate)}
        return any(x in gradients or x.source in self.step.stages.backward for x in waiting)


def turns_of(scan: Node, request: Request, budget: Budget) -> Turns:
    """`request` is for the scan's body."""
    attempt = _Attempt(request, budget)
    return Turns(scan, attempt.search, attempt.first, budget)


class _Found(NamedTuple):
    attempt: _Attempt
    point: Point

    @classmethod
    def by(cls, attempt: _Attempt) -> "_Found":
        return cls(attempt, attempt.run(attempt.budget))

    def rank(self) -> tuple[float, float]:
        return _rank(self.point, self.attempt.budget)

    def may_lose_to(self, other: _Attempt) -> bool:
        """No move makes a step faster than it is where the search begins."""
        fastest = other.step.estimate(other.first).timeline.seconds
        return not other.budget.fits(self.point.estimate) or fastest < self.point.seconds

    def or_else(self, other: _Attempt) -> "_Found":
        return min(self, _Found.by(other), key=_Found.rank) if self.may_lose_to(other) else self

    def or_in_longer_stages(self) -> "_Found":
        """For a host that is full. They have fewer inputs, and some of those need not be saved."""
        best, last = self, self.attempt
        for cuts in (Cuts(2), Cuts(2, spacing=2), Cuts(2, spacing=4)):
            if last.search.met_the_hosts_limit and not last.step.layers:
                best = best.or_else(last := last.cut_again(cuts))
        return best


def _best(finest: _Attempt) -> _Found:
    """Of the step's graph as it is written, and of the others that may be better."""
    request, budget, found = finest.request, finest.budget, _Found.by(finest)
    # Only if nothing had to give way, since all else that may be saved is worth more.
    is_roomy = found.point.estimate.choices == finest.first
    if is_roomy and finest.step.stages.casts and not finest.step.loops:
        other = finest.cut_again(Cuts(saves_casts=True))
        if budget.fits(other.step.estimate(other.first)):
            found = found.or_else(other)
    if hoisted := with_weights_rounded_once(request.jaxpr):
        found = found.or_else(_Attempt(request._replace(jaxpr=hoisted), budget))
    (attempt, point), found = found, found.or_in_longer_stages()
    # A second backward pass can be quicker than the gradients' way over the link.
    if (
        not request.recompute
        and attempt.lacks_room_for_gradients(point)
        and _is_known(request.jaxpr)
        and found.may_lose_to(twice := _Attempt(attempt.request._replace(recompute=True), budget))
    ):
        found = min(found, _Found.by(twice).or_in_longer_stages(), key=_Found.rank)
    attempt, point = found
    if attempt.may_need_parts(point) and (in_parts := with_experts_in_parts(request.jaxpr)):
        found = found.or_else(_Attempt(attempt.request._replace(jaxpr=in_parts), budget))
    return found


def within(request: Request, budget: Budget) -> Scheduled:
    attempt, point = _best(finest := _Attempt(request, budget))
    is_short = not budget.fits(point.estimate)
    # The estimate is too high if it is not known how the step is split, or if it holds a step.
    is_sure = not budget.machine.splits.are_unknown and not any(
        nested.holds_a_step(x) for x in attempt.step.nodes if not isinstance(x, LoopNode)
    )
    if is_short and is_sure and point.estimate.device_bytes > budget.device_bytes:
        unlimited = dataclasses.replace(budget, host_bytes=math.inf, parked_bytes=math.inf)
        advises = finest.search.met_the_hosts_limit and not budget.wants_only_figures
        roomy = finest.run(unlimited).estimate if advises else None
        raise DoesNotFit(budget, point.estimate, roomy if roomy and budget.fits(roomy) else None)
    return rebuilt(point, attempt.request, budget)


def _is_known(jaxpr: ClosedJaxpr) -> bool:
    """A user's kernel runs twice only if the user asks for that."""
    return not any(x.name in KERNELS for eqn in jaxpr.eqns for x in primitives_in(eqn))

"""Chooses anew what a forward scan saves for its backward scan.

The two bodies are numbered together, so a slice of a saved stack is the value that was saved, and
what the backward body computes again is the forward body's own value. Any product can then be kept
or computed again, whatever the model's checkpoint said. With no budget, only what comes from host
weights is no longer saved.
"""

import dataclasses
import functools
from collections.abc import Collection, Mapping, Sequence

import jax

from jax_offload._core.barriers import barrier
from jax_offload._core.compat import has_effects, scan_sections
from jax_offload._core.jaxprs import in_context_of
from jax_offload._core.types import Arrays
from jax_offload._graph.dataflow import Dataflow, Environment, Node, Value, upstream
from jax_offload._graph.kinds import Kind, is_a_choice
from jax_offload._graph.numbering import Numbering
from jax_offload._memory.layers import layer_type, stack_type
from jax_offload._schedule.costs import Costs, is_rounding
from jax_offload._schedule.inline import calls_back
from jax_offload._schedule.stacks import are_opposite, is_scan, origins, scanned, stacked
from jax_offload._schedule.tiles import Seed, evaluate, tiled


@dataclasses.dataclass(eq=False)
class _Body:
    carry: list[Value]
    next_carry: list[Value]
    ys: dict[Value, Value]  # for each stacked result that stays, its slice
    nodes: list[Node]


class Layer:
    """One turn of a forward scan, and of its backward scan if it has one."""

    def __init__(self, forward: Node, flow: Dataflow, outer: Numbering, costs: Costs) -> None:
        self.forward, self.costs, self.length = forward, costs, forward.eqn.params["length"]
        self.backward, self.residuals = _backward_of(forward, flow)
        self._numbering = Numbering(outer)
        self._slices: dict[Value, Value] = {}  # of the stacks that either scan takes
        self._stacks: dict[Value, Value] = {}  # those that would save each value
        self._never_saved: set[Value] = set()
        self._turn = functools.cache(self._find_turn)
        self._saved = functools.cache(self._find_saved)
        self.bodies = {forward: self._open(forward)}
        self._slices |= {x: self.bodies[forward].ys.pop(x) for x in self.residuals}
        if self.backward:
            self.bodies[self.backward] = self._open(self.backward)
        self._forward_nodes = set(self.bodies[forward].nodes)
        self._own = {node: i for i, node in enumerate(self._numbering.nodes)}
        again = self.turn(self.backward, ())[0] if self.backward else []
        # The nodes whose results may be kept. Unrolled layers keep cheap values too.
        self.optional = [
            x
            for x in again
            if x in self._forward_nodes
            if costs.machine.is_unrolled or costs.kind(x) is Kind.PRODUCT or is_rounding(x)
        ]

    def _open(self, scan: Node) -> _Body:
        (shared, carried), jaxpr = scan_sections(scan.eqn), scan.eqn.params["jaxpr"]
        carry = [Value(x) for x in jaxpr.in_avals[shared : shared + carried]]
        xs = [self._slices.setdefault(x, Value(layer_type(x.aval, 0))) for x in scanned(scan)]
        first = len(self._numbering.nodes)
        results = self._numbering.add(jaxpr, [*scan.inputs[:shared], *carry, *xs])
        ys = dict(zip(stacked(scan), results[carried:], strict=True))
        return _Body(carry, results[:carried], ys, self._numbering.nodes[first:])

    def stack_of(self, value: Value) -> Value:
        if value not in self._stacks:
            self._stacks[value] = Value(stack_type(value.aval, 0, self.length))
        return self._stacks[value]

    @property
    def saved_by_the_model(self) -> set[Value]:
        return {self._slices[x] for x in self.residuals}

    def never_save_weights(self, on_host: Collection[Value]) -> bool:
        """Has the backward scan compute again all that comes from these weights, and not from the
        carry. Tells whether the model saved any such value."""
        body = self.bodies[self.forward]
        weights = {
            self._slices[x]
            for x in scanned(self.forward)
            if any(origin in on_host for origin, _ in origins(x, 0, self.length, on_host))
        }
        others = set(body.carry)
        for node in body.nodes:
            if has_effects(node.eqn) or calls_back(node.eqn) or not others.isdisjoint(node.inputs):
                others.update(node.outputs)
            elif not weights.isdisjoint(node.inputs):
                weights.update(node.outputs)
        self._never_saved = weights
        self._turn.cache_clear()
        self._saved.cache_clear()
        return not weights.isdisjoint(self.saved_by_the_model)

    def saved(self, kept: Collection[Value]) -> list[Value]:
        """What the forward scan must stack, if the `kept` products are not computed again."""
        return self._saved(self._ours(kept))

    def _ours(self, kept: Collection[Value]) -> frozenset[Value]:
        return frozenset(x for x in kept if x.source in self._forward_nodes)

    def _find_saved(self, kept: Collection[Value]) -> list[Value]:
        if self.backward is None:
            return []
        nodes, outputs = self.turn(self.backward, kept)
        made, carry = {x for node in nodes for x in node.outputs}, self.bodies[self.forward].carry
        read = dict.fromkeys([*(x for node in nodes for x in node.inputs), *outputs])
        return [x for x in read if x not in made and (x.source in self._own or x in carry)]

    def results(self, kept: Collection[Value]) -> list[Value]:
        """Of both scans."""
        return [
            *(x for scan in self.bodies for x in scan.outputs),
            *map(self.stack_of, self.saved(kept)),
        ]

    def turn(self, scan: Node, kept: Collection[Value]) -> tuple[list[Node], list[Value]]:
        """The nodes of one of the two bodies, and their results."""
        return self._turn(scan, self._ours(kept))

    def _find_turn(self, scan: Node, kept: Collection[Value]) -> tuple[list[Node], list[Value]]:
        body, is_forward = self.bodies[scan], scan is self.forward
        outputs = [*body.next_carry, *body.ys.values(), *(self.saved(kept) if is_forward else ())]
        found = {x for x in body.nodes if has_effects(x.eqn)}
        pending = [*outputs, *(x for node in found for x in node.inputs)]
        while pending:
            node = (value := pending.pop()).source
            if node is None or node in found or node not in self._own:
                continue
            is_saved = value in kept or not self.costs.kind(node).is_repeatable or is_a_choice(node)
            is_saved &= value not in self._never_saved
            if is_forward or node not in self._forward_nodes or not is_saved:
                found.add(node)
                pending += node.inputs
        return sorted(found, key=self._own.__getitem__), outputs

    def emit(
        self, scan: Node, kept: Collection[Value], seeds: Sequence[Seed], arrays: Environment
    ) -> None:
        """Runs one of the two scans with its new body."""
        (nodes, outputs), body = self.turn(scan, kept), self.bodies[scan]
        steps, saved = tiled(nodes, outputs, seeds, self.costs), self.saved(kept)
        made = {*body.carry, *(x for node in nodes for x in node.outputs)}
        read = dict.fromkeys([*(x for node in nodes for x in node.inputs), *outputs])
        stacks = {x: stack for stack, x in self._slices.items() if stack not in self.residuals}
        stacks |= {} if scan is self.forward else {x: self.stack_of(x) for x in saved}
        xs = [x for x in read if x in stacks and x not in made]
        shared = [x for x in read if x not in stacks and x not in made]
        _compute(shared, arrays)

        def one_turn(carry: Arrays, slices: Arrays) -> tuple[Arrays, Arrays]:
            local = Environment(zip(shared, arrays.read(shared), strict=True))
            local.write([*body.carry, *xs], [*carry, *slices])
            for step in steps:
                evaluate(step, local, next(iter(carry), None))
                # XLA would multiply twice: once into the stack, and once for the other readers.
                if scan is self.forward and (kept_here := [x for x in step.outputs if x in saved]):
                    local.write(kept_here, barrier(local.read(kept_here)))
            results = local.read(outputs)
            return results[: len(carry)], results[len(carry) :]

        first, carried = scan_sections(scan.eqn)
        initial, params = arrays.read(scan.inputs[first : first + carried]), scan.eqn.params
        with in_context_of(scan.eqn), scan.eqn.ctx.manager:
            carry, ys = jax.lax.scan(
                one_turn,
                initial,
                arrays.read(stacks[x] for x in xs),
                self.length,
                params["reverse"],
                params["unroll"],
            )
        new = map(self.stack_of, saved if scan is self.forward else ())
        arrays.write([*scan.outputs[:carried], *body.ys, *new], [*carry, *ys])


def _backward_of(forward: Node, flow: Dataflow) -> tuple[Node | None, list[Value]]:
    """The one scan that takes the stacks that this one saves, and those stacks."""
    can_take = functools.cache(lambda x: is_scan(x) and are_opposite(forward, x))
    takers = {
        y: y.users[0]
        for y in stacked(forward)
        if len(set(y.users)) == 1 and y not in flow.results and can_take(y.users[0])
    }
    takers = {
        y: scan for y, scan in takers.items() if scan.inputs.count(y) == scanned(scan).count(y)
    }
    # A checkpoint that saves nothing leaves a scan over the same arrays, as of a loss in chunks.
    sharing = (x for value in scanned(forward) for x in value.users if can_take(x))
    scans = set(takers.values()) or {x for x in sharing if x.position > forward.position}
    return (scans.pop(), [*takers]) if len(scans) == 1 else (None, [])


def _compute(values: Sequence[Value], arrays: Environment) -> None:
    """A new body may read a value that the program computed later than its scan, or never."""
    missing = [x for x in values if x not in arrays and x.source]
    if missing:
        for node in upstream(missing, {x.source for x in arrays if x.source}):
            arrays.compute(node)


def layers_of(
    scans: Sequence[Node], flow: Dataflow, outer: Numbering, costs: Costs
) -> dict[Node, Layer]:
    """For each of these scans, which are in the program's order."""
    layers: dict[Node, Layer] = {}
    for scan in scans:
        backward, _ = _backward_of(scan, flow)
        if scan not in layers and backward not in layers and backward in (None, *scans):
            layer = Layer(scan, flow, outer, costs)
            layers |= dict.fromkeys(layer.bodies, layer)
    return layers


def with_new_bodies(
    flow: Dataflow,
    layers: Mapping[Node, Layer],
    kept: Collection[Value],
    seeds: Mapping[Node, Sequence[Seed]],
    arguments: Sequence[jax.Array],
) -> Environment:
    """Evaluates the graph, with those scans rebuilt."""
    arrays = Environment(flow.closed_over)
    arrays.write(flow.arguments, arguments)
    for node in flow.nodes:
        if node in layers:
            layers[node].emit(node, kept, seeds.get(node, ()), arrays)
        elif not node.outputs or node.outputs[0] not in arrays:
            arrays.compute(node)
    return arrays


def without_saved_weights(flow: Dataflow, on_host: Collection[Value], costs: Costs) -> Dataflow:
    """With no checkpoint, JAX saves each layer's weights as the layer used them: cast, reshaped,
    scaled or dequantised. Those stacks would be a copy of the host's weights on the device."""
    if not on_host:
        return flow
    outer = Numbering()
    outer.closed_over = flow.closed_over  # type: ignore[assignment]
    found = layers_of(list(filter(is_scan, flow.live_nodes())), flow, outer, costs).values()
    changed = [x for x in dict.fromkeys(found) if x.never_save_weights(on_host)]
    if not changed:
        return flow
    layers = {scan: layer for layer in changed for scan in layer.bodies}
    kept = {x for layer in changed for x in layer.saved_by_the_model}

    def evaluate(*arguments: jax.Array) -> Arrays:
        return with_new_bodies(flow, layers, kept, {}, arguments).read(flow.results)

    return Dataflow(jax.make_jaxpr(evaluate)(*(x.aval for x in flow.arguments)))

"""Finds the old array that each new one replaces, and whose memory it can therefore take."""

from collections.abc import Iterator, Mapping, Sequence

from jax_offload._core.compat import scan_sections
from jax_offload._graph.dataflow import Dataflow, Node, Value
from jax_offload._graph.kinds import Kind
from jax_offload._schedule import nested
from jax_offload._schedule.costs import Costs
from jax_offload._schedule.homes import is_alike, matched, root_of
from jax_offload._schedule.units import LoopNode


def _is_array(value: Value) -> bool:
    """Rather than a scalar or a token."""
    return getattr(value.aval, "ndim", 0) > 0


def find_olds(
    flow: Dataflow, nodes: Sequence[Node], known: Mapping[Value, Value], costs: Costs
) -> dict[Value, Value]:
    """Those are `known` that the caller names, and those of the stacks that loops write."""
    results, olds = set(flow.results), dict(known)
    for node in (x for x in nodes if not isinstance(x, LoopNode)):
        for new, old in _replaced_by(node):
            is_state = node.inputs.index(old) in node.operation.state_operands
            goes_on = new in results or any(x.operation.has_state for x in new.users)
            if is_state or goes_on or not node.operation.has_state:
                olds.setdefault(new, old)
    taken = {root_of(x, olds) for x in results}
    pairs = sorted(
        (distance, i, old.argument or 0, new, old)
        for i, new in enumerate(dict.fromkeys(flow.results))
        if new.source is not None and new not in olds and _is_array(new)
        for distance, old in _ancestors(new, results, costs)
        if old not in taken
    )
    return olds | matched([(new, old) for *_, new, old in pairs], results)


def _replaced_by(node: Node) -> Iterator[tuple[Value, Value]]:
    if node.operation.has_state:
        pairs = zip(node.outputs, node.operation.replaced, strict=True)
        yield from ((new, node.inputs[k]) for new, k in pairs if k is not None)
    elif node.name == "jax_offload_as_if":
        yield node.outputs[0], node.inputs[0]
    elif nested.holds_a_step(node):
        # As jit does, this gives each result the first operand of its type.
        first = scan_sections(node.eqn)[0] if node.name == "scan" else 0
        first += node.eqn.params.get("cond_nconsts", 0) + node.eqn.params.get("body_nconsts", 0)
        operands = [x for x in node.inputs[first:] if x.argument is not None or x.source]
        for new in (x for x in node.outputs if _is_array(x)):
            if old := next((x for x in operands if is_alike(x, new)), None):
                operands.remove(old)
                yield new, old


def _ancestors(new: Value, results: set[Value], costs: Costs) -> Iterator[tuple[int, Value]]:
    """The arguments of its type that reach it element by element, and by how many nodes."""
    pending, seen = [(0, new)], {new}
    for distance, value in pending:
        if value.argument is not None and is_alike(value, new):
            yield distance, value
        if (node := value.source) is None or (value in results and value is not new):
            continue
        operands = node.inputs
        if costs.kind(node) is Kind.UPDATE:
            k = node.operation.replaced[node.outputs.index(value)]
            operands = [] if k is None else [operands[k]]
        elif costs.kind(node).is_heavy:
            continue
        # Through a scalar, such as a global norm, every array of one element reaches all others.
        alike = [x for x in operands if _is_array(x) and x.aval.size == new.aval.size]
        pending += [(distance + 1, x) for x in dict.fromkeys(alike) if x not in seen]
        seen.update(alike)

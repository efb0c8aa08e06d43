"""What chains and wrappers keep around the moments, and how it goes over to other ones."""

import collections
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import optax

from jax_offload._core.trees import is_box
from jax_offload._core.types import Leaf, PyTree
from jax_offload._state.offloaded_state import find_offloaded, is_stored, unwrapped
from jax_offload._state.state import is_ours

_OPTAX_MOMENTS = (optax.ScaleByAdamState, optax.ScaleByAmsgradState, optax.ScaleByLionState)
# Where wrappers keep the number of steps that a schedule is called with.
_SCHEDULES = {
    (owner, ".count")
    for owner in ("ScaleByScheduleState", "WeightDecaySchedule", "WrappedScheduleState")
}
_CLOCKS = _SCHEDULES | {
    ("InjectStatefulHyperparamsState", ".count"),
    ("MultiStepsState", ".gradient_step"),
}


def _has_moments(node: PyTree) -> bool:
    return is_ours(node) or isinstance(node, _OPTAX_MOMENTS)


class Key(NamedTuple):
    """Names a leaf in a way that does not depend on how chains are nested."""

    group: str  # of optax.partition
    owner: str  # the record that it is part of
    place: str  # in that record
    number: int  # among those that are alike in all else

    @property
    def role(self) -> tuple[str, str]:
        return self.owner, self.place


def map_parts(
    state: optax.OptState, moments: Callable[..., PyTree], other: Callable[..., Leaf]
) -> optax.OptState:
    """Maps `moments(group, node)` over nodes with moments, and `other(key, leaf)` elsewhere."""
    seen: collections.Counter[Any] = collections.Counter()

    def visit(node: PyTree, group: str, owner: str, place: str) -> PyTree:
        if _has_moments(node):
            return moments(group, node)
        if isinstance(node, optax.contrib.MuonState):  # Lion's, and one more array
            count, mu = moments(group, optax.ScaleByLionState(node.count, node.mu))
            return type(node)(count, mu, visit(node.ns_coeffs, group, "MuonState", ".ns_coeffs"))
        if is_stored(node) or jax.tree_util.all_leaves([node]):
            seen[group, owner, place] += 1
            return other(Key(group, owner, place, seen[group, owner, place]), node)
        if isinstance(node, optax.PartitionState):
            states = node.inner_states.items()
            return type(node)({k: visit(x, f"{group}[{k!r}]", "", "") for k, x in states})
        if hasattr(node, "_fields"):
            owner, place = type(node).__name__, ""
        return jax.tree.map_with_path(
            lambda path, child: visit(
                child, group, owner, place if is_box(node) else place + jax.tree_util.keystr(path)
            ),
            node,
            is_leaf=lambda child: child is not node,
        )

    return visit(state, "", "", "")


def parts_of(state: optax.OptState) -> tuple[list[tuple[str, optax.OptState]], dict[Key, Leaf]]:
    nodes: list[tuple[str, PyTree]] = []
    others: dict[Key, Leaf] = {}

    def note(group: str, node: optax.OptState) -> optax.OptState:
        nodes.append((group, node))
        return node

    map_parts(unwrapped(state), note, others.__setitem__)
    return nodes, others


def count_in(group: str, *states: optax.OptState) -> int:
    """The steps taken by the optimizer of that group, or else by the first that there is."""
    nodes = [pair for state in states for pair in parts_of(state)[0]]
    if not nodes:
        return next((int(x.count) for state in states for x in find_offloaded(state)), 0)
    related = (node for own, node in nodes if own.startswith(group) or group.startswith(own))
    node = next(related, nodes[0][1])
    return int((node.progress if is_ours(node) else node).count)


def mid_accumulation() -> ValueError:
    return ValueError(
        "The state holds micro-batches that `tx` has no place for. Convert it between steps: "
        "after the call that applies them."
    )


def other_values(
    tx: optax.GradientTransformation,
    state: optax.OptState,
    target: optax.OptState,
    params: optax.Params,
) -> dict[Key, Leaf]:
    """For the leaves of `target` that are no moments. Clocks that `state` lacks are left out."""
    values, wanted = parts_of(state)[1], parts_of(target)[1]
    spare = [key for key in values if key not in wanted]
    new = [key for key in wanted if key not in values and key.role not in _CLOCKS]
    for key in spare:
        if key.role == ("MultiStepsState", ".mini_step") and int(values[key]):
            raise mid_accumulation()
        if key.role in _SCHEDULES and int(values[key]) != (count := count_in(key.group, state)):
            raise ValueError(
                f"A schedule in the state is at step {int(values[key])} and Adam at step {count}, "
                "but `tx` keeps one count for both."
            )
    # A place names its parameter, so it is known again in a group with another label.
    for key in new:
        if len(alike := [old for old in spare if old.role == key.role]) == 1:
            values[key] = values[alike[0]]

    def initial_values(params: optax.Params) -> dict[Key, Leaf]:
        initial = parts_of(tx.init(params))[1]
        return {key: initial[key] for key in missing}  # the rest is dead code, and is never made

    missing = [key for key in new if key not in values]
    return values | (jax.jit(initial_values)(params) if missing else {})

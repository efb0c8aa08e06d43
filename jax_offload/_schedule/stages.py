"""Cuts a graph into stages, which run one after the other with barriers and copies between them.

Heavy nodes keep the program's order. A forward pass is cut where least is live, and a backward pass
where it turns to the values of another forward stage. Every other node runs as early as it can.
Updates, and whatever else needs an array that may be on the host, get side stages of their own.

An update is pending if it precedes the forward pass, as in a pipelined loop. If it moves its own
state, it starts at once and is waited for where its weight is first read. Any other runs just
before that stage, so that the copies which it needs lie beside the stages before.

A cheap node may belong to no stage. It then floats, and is computed in each stage that reads it.
The cuts decide only cost: a node never runs before its inputs, wherever they fall.
"""

import bisect
import collections
import itertools
import statistics
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import NamedTuple

import jax.numpy as jnp

from jax_offload._core.compat import has_effects, is_transposed
from jax_offload._core.sharding import split_axes
from jax_offload._graph.dataflow import Node, Value, multiplies
from jax_offload._graph.kinds import Kind, is_a_choice
from jax_offload._memory.placement import TINY
from jax_offload._schedule.costs import Costs, is_rounding
from jax_offload._schedule.in_slices import share_of
from jax_offload._schedule.leaves import LeafOperation
from jax_offload._schedule.stacks import updated_from

Slot = tuple[int, int]  # a heavy stage, and 0 for itself or the number of a side stage after it

_LOOPS = ("scan", "while")
_MOST_SMALL = 1 << 20  # bytes
_NEIGHBOURS = 2  # a forward cut is no wider than so many others on either side


class Cuts(NamedTuple):
    """Where a forward pass is cut under a budget."""

    stride: int = 1  # at one in so many of its narrow places
    # One in so many stages' inputs are saved. The backward pass computes the others from those.
    spacing: int = 1
    saves_casts: bool = False  # of weights, which each stage otherwise makes for itself


class Stages:
    """
    Attributes:
      members: each stage's own nodes.
      home: the stage of each node that has one.
      optional: the values of a forward pass that a later stage may compute again.
      for_heavy: the values that heavy nodes need.
      lazy: small nodes that no heavy one needs. They are computed when they are first read.
      just_in_time: the pending updates that do not start at once.
      due: for each stage of pending updates, the stage before which they are waited for.
    """

    def __init__(
        self,
        nodes: Sequence[Node],
        results: Collection[Value],
        olds: Mapping[Value, Value],
        remote: Collection[Value],
        costs: Costs,
        *,
        cuts: Cuts | None,
    ) -> None:
        """`remote` has the arrays that may be on the host, and `olds` what each result replaces.

        With no `cuts`, each heavy node has a stage, and nothing is computed again.
        """
        self.nodes, self.results, self.olds, self.remote = nodes, set(results), olds, remote
        self.costs, self.cuts = costs, cuts
        self.source = {x: node for node in nodes for x in node.outputs}
        self.position = {node: i for i, node in enumerate(nodes)}
        heavy = [x for x in nodes if costs.kind(x).is_heavy]
        sizes = [max(map(costs.nbytes, x.outputs), default=0) for x in heavy]
        self.small = min(_MOST_SMALL, max(8, statistics.median_low(sizes or [0]) // 64))
        if not any(multiplies(x.eqn) for x in heavy):  # an update alone, whose scalars are small
            self.small = 4 * TINY
        self.heavy = dict.fromkeys(x for x in nodes if self._is_heavy(x))

        self._floating: set[Node] = set()
        # Roundings to float8 for a loop. Each has a stage, after which its weight can leave.
        self._before_loops: set[Node] = set()
        self.casts: set[Node] = set()  # of the weights that a forward pass reads, to fewer bytes
        self._placed: dict[Node, int] = {}  # what heavy nodes need, in the order that they do
        self._readers: dict[Value, set[int]] = collections.defaultdict(set)  # forward stages
        self._handed_until: dict[Value, int] = {}  # the last of those, for another stage's result
        self._pending, self.just_in_time = self._pending_updates(), set[Node]()
        self._last = 0 if self._pending else -1  # which leaves room for side stages in front
        self.optional: set[Value] = set()
        self.backward: set[Node] = set()
        for is_backward, run in self._runs():
            self._place(run, is_backward)
        self.lazy: set[Node] = set()
        self._needed_by = self._deadlines()
        slots = self._slots()
        numbers = {slot: i for i, slot in enumerate(sorted({(0, 0), *slots.values()}))}
        self.home = {node: numbers[slot] for node, slot in slots.items()}
        self.members: list[list[Node]] = [[] for _ in numbers]
        for node, i in self.home.items():
            self.members[i].append(node)
        self._slot_of = list(numbers)
        self._effects = [[x for x in nodes if has_effects(x.eqn)] for nodes in self.members]
        self.due = self._due(self._slot_of)
        self.is_side = [side > 0 for _, side in numbers]
        self.for_heavy = self.through_floating(x for node in self._placed for x in node.inputs)

    def is_large(self, value: Value) -> bool:
        return self.costs.nbytes(value) > self.small

    def _is_heavy(self, node: Node) -> bool:
        """So is a lookup in a table of weights, or each reader would fetch the table."""
        if node.name == "gather" and self.is_large(node.outputs[0]):
            table = node.inputs[0]
            while (source := self.source.get(table)) and len(source.inputs) == 1:
                table = source.inputs[0]
            return (table.argument is not None or table in self.olds) and table.aval.size > TINY
        return self.costs.kind(node).is_heavy

    def _pending_updates(self) -> set[Node]:
        """Those whose gradients come from no heavy node, if any heavy node needs one of them."""
        found, late, following = set[Node](), set[Value](), set[Value]()
        for node in self.nodes:
            if node in self.heavy or not late.isdisjoint(node.inputs):
                late.update(x for x in node.outputs if getattr(x.aval, "size", 0) > TINY)
            elif self.costs.kind(node) is Kind.UPDATE and any(map(updated_from, node.outputs)):
                found.add(node)
            if node in found or not following.isdisjoint(node.inputs):
                following.update(node.outputs)
        is_needed = any(not following.isdisjoint(node.inputs) for node in self.heavy)
        return found if is_needed else set()

    def _starts_at_once(self, update: Node) -> bool:
        """Under a budget most state is fetched ahead. With none, only that of host weights is."""
        operation = update.operation
        if not isinstance(operation, LeafOperation):
            return False
        if self.cuts:
            return operation.must_move_its_state
        given = operation.structure.unflatten(update.inputs)
        return given.param not in self.remote and given.grad not in self.remote

    def _due(self, slots: list[Slot]) -> dict[int, int]:
        """On a mesh a weight may have to be gathered, which then runs beside the product before."""
        loops, due = {k for x, k in self._placed.items() if x.name in _LOOPS}, dict[int, int]()
        for node in self._pending:
            k, needed = self.home[node], self._needed_by[node]
            splits = (split_axes(x.aval.sharding.spec) for x in node.outputs)
            if (self.costs.splits.are_hidden or any(splits)) and needed - 1 not in (0, *loops):
                needed -= 1
            due[k] = min(bisect.bisect_left(slots, (needed, 0)), due.get(k, len(slots)))
        return due

    def _upstream(self, values: Iterable[Value], seen: Collection[Node]) -> list[Node]:
        """The nodes that these values still need, in order. An update gets its place later."""
        found, pending = set[Node](), list(values)
        while pending:
            node = self.source.get(pending.pop())
            is_new = node not in found and node not in seen
            if node and is_new and self.costs.kind(node) is not Kind.UPDATE:
                found.add(node)
                pending += node.inputs
        return sorted(found, key=self.position.__getitem__)

    def _runs(self) -> Iterable[tuple[bool, list[Node]]]:
        """The forward and backward passes. Each is its heavy nodes, after what they need.

        JAX's names tell which is which. Without them all is one pass, and nothing is repeated.
        """
        users = collections.defaultdict(list)
        for node in self.nodes:
            for value in node.inputs:
                users[value].append(node)
        # What pending updates need, such as their scalars, must not wait for a loop that does too.
        seen = set(self._pending)
        for node in reversed(self.nodes if seen else ()):
            if node not in self.heavy and any(not seen.isdisjoint(users[x]) for x in node.outputs):
                seen.add(node)
        passes = itertools.groupby(self.heavy, lambda x: is_transposed(x.eqn))
        for number, (is_backward, heavy) in enumerate(passes):
            run, made = [], set[Value]()
            for anchor in heavy:
                nodes = [*self._upstream(anchor.inputs, seen), anchor]
                early = self._for_scalars(nodes) if number and anchor.name in _LOOPS else ()
                # A barrier before its transpose would make XLA compute a product in another order.
                after = [user for x in anchor.outputs for user in users[x]]
                nodes += after if [x.name for x in after] == ["transpose"] else []
                seen.update(nodes)
                for node in nodes:
                    if anchor.name in _LOOPS and is_rounding(node):
                        self._before_loops.add(node)
                    if not is_backward and self._casts_a_weight(node):
                        self.casts.add(node)
                    if node in self.casts and self.cuts and self.cuts.saves_casts:
                        run.append(node)
                    elif made.isdisjoint(node.inputs) and self._may_float(node):
                        self._floating.add(node)
                    elif node not in early:
                        run.append(node)
                        made.update(filter(self.is_large, node.outputs))
            yield is_backward, run

    def _casts_a_weight(self, node: Node) -> bool:
        if node.name != "convert_element_type" or node.inputs[0].argument is None:
            return False
        return self._may_float(node) and node.outputs[0].nbytes < node.inputs[0].nbytes

    def _for_scalars(self, nodes: Sequence[Node]) -> set[Node]:
        """Of a loop and the nodes before it, those that lead only to small values.

        Such is a loss that the loop's updates check. The logits must not wait for that loop.
        """
        found, for_arrays = set[Node](), set[Value]()
        for node in reversed(nodes):
            is_needed = any(self.is_large(x) and x in for_arrays for x in node.outputs)
            if is_needed or node in self.heavy or is_transposed(node.eqn):
                for_arrays.update(node.inputs)
            else:
                found.add(node)
        return found

    def _may_float(self, node: Node) -> bool:
        is_cheap = self.costs.kind(node) is Kind.CHEAP and node not in self.heavy
        is_large = any(map(self.is_large, node.outputs))
        is_free = self.results.isdisjoint(node.outputs) and not is_a_choice(node)
        return is_cheap and is_large and is_free and node not in self._before_loops

    def through_floating(self, values: Iterable[Value]) -> set[Value]:
        """These values, and all that their floating nodes read."""
        found, pending = set[Value](), list(values)
        while pending:
            if (value := pending.pop()) not in found:
                found.add(value)
                node = self.source.get(value)
                pending += node.inputs if node and node in self._floating else ()
        return found

    def _place(self, run: list[Node], is_backward: bool) -> None:
        anchors = [i for i, node in enumerate(run) if node in self.heavy]
        widths = self._widths(run)
        loops = [i for i in anchors if run[i].name in _LOOPS]
        if not self.cuts:
            cuts = {0} | {self._after(run, i) for i in anchors}
        elif is_backward:
            cuts = self._backward_cuts(run, widths)
        else:
            cuts = {0} | set(self._forward_cuts(anchors, widths)[:: -self.cuts.stride])
        cuts |= {*loops, *(i + 1 for i in loops)}
        cuts |= {i for i, node in enumerate(run) if node in self._before_loops}
        for i, node in enumerate(run):
            self._last += i in cuts
            self._placed[node] = self._last
        if is_backward:
            self.backward.update(run)
            return
        for node in run:
            here = self._placed[node]
            for value in (*self.through_floating(node.inputs), *node.outputs):
                self._readers[value].add(here)
                source = self.source.get(value)
                if source is not None and self._placed.get(source, here) != here:
                    self._handed_until[value] = here
        if self.cuts:
            repeatable = (x for x in run if self.costs.kind(x).is_repeatable and not is_a_choice(x))
            made = (x for node in repeatable if node not in self.casts for x in node.outputs)
            self.optional.update(filter(self.is_large, made))
            self.optional -= self.results | {
                x
                for x in self._handed_until
                if self._placed[self.source[x]] % self.cuts.spacing == 0
            }

    def _after(self, run: list[Node], i: int) -> int:
        """Where a heavy node ends, with its transpose."""
        following = run[i + 1 : i + 2]
        return i + 1 + any(x.name == "transpose" and x.inputs == run[i].outputs for x in following)

    def _widths(self, run: list[Node]) -> list[int]:
        """For each node, the bytes that are made before it and read by it or later in this pass."""
        last = {x: i for i, node in enumerate(run) for x in node.inputs}
        changes = [0] * (len(run) + 1)
        for i, node in enumerate(run):
            for value in node.outputs:
                # A cut between a rounding and its products would keep them out of one loop.
                width = self.costs.nbytes(node.inputs[0] if is_rounding(node) else value)
                changes[i + 1] += width
                changes[last.get(value, i) + 1] -= width
        widths = list(itertools.accumulate(changes))
        for i in (i for i, node in enumerate(run) if node in self.heavy):
            widths[i + 1] += self.small * 2**40 * (self._after(run, i) > i + 1)
        return widths

    def _forward_cuts(self, anchors: list[int], widths: list[int]) -> list[int]:
        gaps = [
            min(range(a + 1, b + 1), key=widths.__getitem__) for a, b in itertools.pairwise(anchors)
        ]
        least = [
            min(widths[i] for i in gaps[max(0, k - _NEIGHBOURS) : k + _NEIGHBOURS + 1])
            for k in range(len(gaps))
        ]
        return [i for i, x in zip(gaps, least, strict=True) if widths[i] <= x + 2 * self.small]

    def _backward_cuts(self, run: list[Node], widths: list[int]) -> set[int]:
        """The pass begins in the last forward stage, which then need not be repeated."""
        last = next(reversed(self._placed), None)
        joins = last is not None and last.name not in _LOOPS
        cuts, current, anchor = set() if joins else {0}, self._last, -1
        for i, node in enumerate(run):
            values = filter(self.is_large, self.through_floating(node.inputs))
            # Not tokens, which the first stage reads as inputs and the last as labels.
            stages = (self._readers.get(x) for x in values if x.aval.dtype != jnp.int32)
            if others := [x for x in stages if x and current not in x]:
                fewest = min(others, key=lambda x: (len(x), -max(x)))
                current = max((k for k in fewest if k < current), default=max(fewest))
                if anchor >= max(cuts, default=0):
                    cuts.add(min(range(i, anchor, -1), key=widths.__getitem__))
                elif not cuts:
                    cuts.add(0)
            anchor = i if node in self.heavy else anchor
        return cuts

    def _slots(self) -> dict[Node, Slot]:
        """Of all nodes that do not float."""
        read_in, deadlines = self._argument_reads(), self._needed_by
        ready: dict[Value, Slot] = {}
        behind: dict[Value, set[Value]] = {}  # the arrays that a floating value is computed from
        slots, roots_of, effect = dict[Node, Slot](), dict[Node, set[Value]](), (0, 0)
        for node in self.nodes:
            roots = {x for value in node.inputs for x in behind.get(value, (value,))}
            roots = {x for x in roots if self.is_large(x) or x in self.remote}
            slot = max((ready.get(x, (0, 0)) for x in node.inputs), default=(0, 0))
            if node in self._placed:
                slot = max(slot, (self._placed[node], 0))
                if has_effects(node.eqn):
                    slot = effect = max(slot, effect)
            elif node in self._floating or self._floats_late(node, roots):
                self._floating.add(node)
                behind.update(dict.fromkeys(node.outputs, roots))
            else:
                slot = max(slot, self._earliest(node, slot, roots, read_in, deadlines[node]))
            if node not in self._floating:
                slots[node], roots_of[node] = slot, roots
            ready.update(dict.fromkeys(node.outputs, slot))
            if node in self._pending:
                ready.update(dict.fromkeys(node.outputs, max(slot, (deadlines[node] - 1, 1))))
            elif self.costs.kind(node) is Kind.UPDATE:  # so that it runs beside the next stage
                later = min(slot[0] + 1, deadlines[node] - 1), 1
                ready.update((x, max(slot, later)) for x in node.outputs if self.is_large(x))
        return self._with_sides(slots, roots_of)

    def _argument_reads(self) -> dict[Value, set[int]]:
        """For each argument, the heavy stages that read it."""
        reads = collections.defaultdict(set)
        for node, k in self._placed.items():
            for value in self.through_floating(node.inputs):
                if value not in self.source:
                    reads[value].add(k)
        return reads

    def _deadlines(self) -> dict[Node, int]:
        """For each node, the first heavy stage that needs it."""
        first: dict[Value, int] = {}
        deadlines, never = {}, max(self._last, 0) + 1
        for node in reversed(self.nodes):
            needed = min((first.get(x, never) for x in node.outputs), default=never)
            deadlines[node] = self._placed.get(node, needed)
            first.update((x, min(first.get(x, never), deadlines[node])) for x in node.inputs)
        return deadlines

    def _floats_late(self, node: Node, roots: set[Value]) -> bool:
        """Whether it is no smaller than what would have to be held for it.

        An embedding's gradient is too slow to repeat, since its tokens collide.
        """
        if node.name == "scatter-add" and self.is_large(node.inputs[2]):
            return False
        held = sum(self.costs.nbytes(x) for x in roots if x in self.source)
        return self._may_float(node) and sum(map(self.costs.nbytes, node.outputs)) >= held

    def _earliest(
        self, node: Node, slot: Slot, roots: set[Value], read_in: Mapping[Value, set[int]], due: int
    ) -> Slot:
        """An array is overwritten only after the last stage that reads it."""
        is_update = self.costs.kind(node) is Kind.UPDATE
        if not (is_update or roots or any(map(self.is_large, node.outputs))):
            self.lazy.add(node)
            return slot
        if node in self._pending:
            if due > self._last or self._starts_at_once(node):
                return slot[0], 1
            self.just_in_time.add(node)
            return due - 1, 1
        olds = [self.olds[x] for x in node.outputs if x in self.olds and self.is_large(x)]
        if node.name in ("add", "add_any"):  # cuBLAS can add a gradient to its sum as it goes
            olds = [x for x in olds if x in self.remote or x in read_in]
        fetches = any(x in self.remote and slot[0] not in read_in.get(x, ()) for x in roots)
        if not (is_update or olds or fetches):
            return slot
        last = max((k for x in (*roots, *olds) for k in read_in.get(x, ())), default=0)
        return min(max(last, slot[0]), due - 1), 1

    def _with_sides(
        self, slots: dict[Node, Slot], roots_of: Mapping[Node, set[Value]]
    ) -> dict[Node, Slot]:
        """Splits the work beside each heavy stage into side stages of about a layer's arrays."""
        tasks = self._tasks(slots, roots_of)
        sizes = [size for size, _ in tasks if size > self.small]
        limit, held = 3 * statistics.median_low(sizes or [0]), dict[int, tuple[int, int, int]]()
        if not self.heavy:  # then nothing hides the first fetch and the last store
            limit = share_of(sum(sizes))

        def deadline(nodes: list[Node]) -> int:
            return min(self._needed_by[x] for x in nodes) if self._pending else 0

        for size, nodes in sorted(tasks, key=lambda x: deadline(x[1])):
            k, due = slots[nodes[0]][0], deadline(nodes)
            side, total, last = held.get(k, (1, 0, due))
            is_full = total > self.small and size > self.small and total + size > limit
            held[k] = (side + 1, size, due) if is_full or due != last else (side, total + size, due)
            slots.update(dict.fromkeys(nodes, (k, held[k][0])))
        ready, effect = dict[Value, Slot](), (0, 0)
        for node in self.nodes:
            slot = max([slots.get(node, (0, 0)), *(ready.get(x, (0, 0)) for x in node.inputs)])
            if has_effects(node.eqn):
                slot = effect = max(slot, effect)
            ready.update(dict.fromkeys(node.outputs, slot))
            if node in slots:
                slots[node] = slot
        return slots

    def _tasks(
        self, slots: Mapping[Node, Slot], roots_of: Mapping[Node, set[Value]]
    ) -> list[tuple[int, list[Node]]]:
        """Side nodes that share an array, as those of one weight's update do, with their bytes."""
        leaders: dict[Node, Node] = {}
        owners: dict[tuple[int, Value], Node] = {}

        def leader(node: Node) -> Node:
            while leaders[node] is not node:
                leaders[node] = leaders[leaders[node]]
                node = leaders[node]
            return node

        for node, (k, side) in slots.items():
            if side and node not in self.lazy:
                leaders[node] = node
                shared = (
                    x for x in roots_of[node] if slots.get(self.source.get(x, node)) == (k, 1)
                )
                for value in (*shared, *filter(self.is_large, node.outputs)):
                    leaders[leader(node)] = leader(owners.setdefault((k, value), node))
        task_of = {node: leader(node) for node in leaders}
        phases, groups = self._phases(task_of, slots), collections.defaultdict(list)
        for node in sorted(task_of, key=phases.__getitem__):
            groups[task_of[node], phases[node]].append(node)
        arrays = ({x for node in nodes for x in roots_of[node]} for nodes in groups.values())
        sizes = (sum(map(self.costs.nbytes, x)) for x in arrays)
        return list(zip(sizes, groups.values(), strict=True))

    def _phases(self, task_of: Mapping[Node, Node], slots: Mapping[Node, Slot]) -> dict[Node, int]:
        """A task's next phase begins where it needs a result of others, such as a global norm."""
        phases, behind = dict[Node, int](), dict[Value, set[tuple[Node, int]]]()
        for node in self.nodes:
            needed = set().union(*(behind.get(x, ()) for x in node.inputs))
            if task := task_of.get(node):
                beside = (x for x in needed if slots[x[0]] == slots[node])
                phases[node] = max((n + (other is not task) for other, n in beside), default=0)
                needed = {(task, phases[node])}
            elif len(needed) > 2:  # of which the latest two tell as much
                needed = set(
                    sorted(needed, key=lambda x: (slots[x[0]], x[1], self.position[x[0]]))[-2:]
                )
            behind.update(dict.fromkeys(node.outputs, needed))
        return phases

    def closure(self, k: int, outputs: Iterable[Value], kept: Collection[Value]) -> list[Node]:
        """What stage `k` computes for these outputs, if the `kept` optional values are saved."""
        found, heavy, home = set(self._effects[k]), self._slot_of[k][0], self.home
        pending = [*outputs, *(x for node in found for x in node.inputs)]
        while pending:
            node = self.source.get(value := pending.pop())
            if node is None or node in found:
                continue
            if home.get(node, k) == k or (
                value in self.optional
                and value not in kept
                and heavy > self._handed_until.get(value, -1)
            ):
                found.add(node)
                pending += node.inputs
        return sorted(found, key=self.position.__getitem__)

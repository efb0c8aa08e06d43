"""The cost model: the bytes of a value on one device, and the memory and time of some nodes.

The rates are a card's own figures rather than measurements, so a plan is the same in every run.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple, Protocol, TypeAlias

import jax
import jax.numpy as jnp
from jax.extend.core import jaxprs_in_params

from jax_offload._core.jaxprs import closed
from jax_offload._core.sharding import split_axes
from jax_offload._graph.axis_rules import FOLDS, Slicing
from jax_offload._graph.dataflow import QUANTIZE, Node, Value
from jax_offload._graph.kinds import Kind, kind_of
from jax_offload._graph.numbering import Numbering
from jax_offload._graph.operations import Equation
from jax_offload._graph.row_rules import ATTENTION
from jax_offload._products.grouped import suits_hopper
from jax_offload._products.primitives import HOPPER
from jax_offload._products.row_sums import RowSums
from jax_offload._schedule.hardware import Hardware
from jax_offload._schedule.leaves import LeafOperation

# Over `Hardware.matmul_flops`, which is of products that run back to back and heat the card.
_PRODUCT_RATE, _ATTENTION_RATE, _GROUPED_RATE = 1.1, 0.85, 0.7
_SHORT_KEYS = 1250  # Attention over so many keys has half of its rate.
_LAUNCH_SECONDS = 4e-6
# The update's kernel takes as long as moving so many bytes a weight.
_UPDATE_BYTES = 21
_WORKSPACE = 32 << 20  # cuBLAS's
_VIEWS = ("reshape", "squeeze", "reduce_precision", "sharding_constraint", "layout_constraint")
_UNFUSED = ("argmax", "argmin", "cum", "reduce_", "scatter", "select_and", "sort", "top_k")


class Cost(NamedTuple):
    work: int  # the most device memory that is in use beside the inputs
    seconds: float
    volume: int = 0  # all that is allocated, at any time


class SlicedNode(NamedTuple):
    """One way to compute a node in a loop over tiles."""

    slicing: Slicing
    sliced: list[tuple[Value, int]]  # its operands and results that have an axis, with that axis


class Composite(Protocol):
    """Several nodes that run as one, such as a loop over tiles."""

    @property
    def inputs(self) -> list[Value]: ...

    @property
    def outputs(self) -> list[Value]: ...

    @property
    def cost(self) -> Cost:
        """Its work is what it needs beside its outputs."""


Step: TypeAlias = Node | Composite


@dataclasses.dataclass(frozen=True)
class Splits:
    """Into how many shards Auto mesh axes cut an array. Its type does not say."""

    weights: Mapping[tuple[int, ...], int] = dataclasses.field(default_factory=dict)
    batch: int = 1
    are_hidden: bool = False  # whether there are such axes
    are_unknown: bool = False  # whether nothing tells how they are used, so that all count whole

    def of(self, shape: tuple[int, ...]) -> int:
        """What has a weight's shape, in any order, is split like it. All else is like the batch."""
        if ways := self.weights.get(tuple(sorted(shape))):
            return ways
        return self.batch if any(n % self.batch == 0 for n in shape) else 1


class Machine(NamedTuple):
    hardware: Hardware
    splits: Splits
    on_gpu: bool
    tiles: dict[str, Any] | None = None  # what a `Tiler` finds, if several plans are to share it
    # Whether scans stand for unrolled layers, which copy no slices and need not all choose alike.
    is_unrolled: bool = False


class Costs:
    def __init__(self, machine: Machine) -> None:
        self.machine, (hardware, self.splits, self.on_gpu, *_) = machine, machine
        self.hardware = hardware
        self.link_rate = hardware.both_ways or hardware.device_bandwidth
        self.kind = functools.cache(kind_of)
        self.nbytes = functools.cache(self._nbytes)
        self.tilings = functools.cache(_tilings)
        self.of_node = functools.cache(self._of_node)
        self.is_fused = functools.cache(self._is_fused)
        self._in_memory = functools.cache(self._find_in_memory)

    def _nbytes(self, value: Value) -> int:
        if not isinstance(value.aval, jax.core.ShapedArray) or value.literal is not None:
            return 0
        return value.nbytes // self._shards(value)

    def _shards(self, value: Value) -> int:
        sharding = value.aval.sharding
        shown = math.prod(sharding.mesh.shape[axis] for axis in split_axes(sharding.spec))
        return shown if shown > 1 or sharding.mesh.manual_axes else self.splits.of(value.aval.shape)

    def moving(self, nbytes: float) -> float:
        """The seconds to read or write so many bytes of device memory."""
        return nbytes / self.hardware.device_bandwidth

    def updating(self, weights: int) -> float:
        """The seconds of the update's kernel."""
        return self.moving(_UPDATE_BYTES * weights)

    def _of_node(self, node: Node) -> Cost:
        """Beside its operands and results: its scratch memory, and the time of its arithmetic."""
        eqn, operation = node.eqn, node.operation
        if isinstance(operation, LeafOperation):
            size = math.prod(operation.leaf.layout.local_shape)
            return Cost(0, self.updating(size) if operation.updates else 0)
        if self.kind(node) is Kind.PRODUCT:
            return self._of_product(node) if isinstance(operation, Equation) else Cost(0, 0)
        if node.name == QUANTIZE:  # which may read its operand twice
            return Cost(0, self.moving(sum(map(self.nbytes, (*2 * node.inputs, node.outputs[0])))))
        if isinstance(operation, RowSums):  # whose sums have twice the bytes of a table or its rows
            return Cost(2 * min(map(self.nbytes, node.inputs[::2])) * self.on_gpu, 0)
        if self.kind(node) is Kind.CHEAP or node.name == "pallas_call":
            return Cost(0, 0)
        bodies = [Numbering().graph(closed(x)) for x in jaxprs_in_params(eqn.params)]
        costs = [self.footprint(x.nodes, x.results) for x in bodies]
        seconds = max((x.seconds for x in costs), default=0) * eqn.params.get("length", 1)
        return Cost(max((x.work for x in costs), default=0), seconds)

    def _of_product(self, node: Node) -> Cost:
        params, (left, right, *_), result = node.eqn.params, node.inputs, node.outputs[0]
        scratch, rate = _WORKSPACE * self.on_gpu, _PRODUCT_RATE
        if node.name in ATTENTION:
            keys, is_backward = (
                right.aval.shape[2 if params["layout"] else 1],
                len(node.inputs) > 10,
            )
            share = 0.5 if "CAUSAL" in str(params["mask_type"]) else 1
            flops = (10 if is_backward else 4) * share * left.aval.size * keys
            rate = _ATTENTION_RATE * keys / (keys + _SHORT_KEYS)
            # cuDNN sums the queries' gradient in float32, and has the keys' for every query head.
            scratch = 4 * self.nbytes(left) * is_backward
            if (examples := node.inputs[6].aval.shape[-1] - 1) > 1:  # that a row may hold
                # Each has a whole row's float32 sums. A row is taken to have half as many, with
                # sizes so unlike that they cost twice what equal ones would.
                scratch, flops = scratch * examples * 9 // 16, flops * min(1, 4 / examples)
        elif node.name == "dot_general":
            summed, batch = params["dimension_numbers"]
            flops = 2 * result.aval.size * math.prod(left.aval.shape[k] for k in summed[0])
            operands = zip((left, right), summed, batch, strict=True)
            scratch += sum(self.nbytes(x) for x, *axes in operands if _is_scattered(x, *axes))
        elif node.name == "conv_general_dilated":
            features = right.aval.shape[params["dimension_numbers"].rhs_spec[0]]
            flops = 2 * result.aval.size * right.aval.size / max(features, 1)
            scratch += sum(map(self.nbytes, (left, result)))  # for cuDNN's other layout
        else:
            is_summed = result.aval.ndim > left.aval.ndim
            flops, rate = 2 * left.aval.size * result.aval.shape[-1], _GROUPED_RATE
            if not (
                self.hardware.capability == HOPPER
                and suits_hopper(left.aval, right.aval, result.aval.dtype)
            ):
                # Up to half of the rows are padding, and each block of them has its own weights.
                rows = self.nbytes(left) + self.nbytes(right if is_summed else result)
                blocks = 5 * (2 * self.nbytes(result) if is_summed else self.nbytes(right))
                scratch, rate = scratch + rows * 3 // 2 + blocks, rate * 2 / 3
        values = left, right, result
        flops /= max(map(self._shards, values))
        # A split weight is gathered for its product, and its gradient exists whole at first.
        if self.splits.weights:
            is_weight = (x for x in values if tuple(sorted(x.aval.shape)) in self.splits.weights)
            scratch += sum(x.nbytes - self.nbytes(x) for x in is_weight)
        rate *= 2 / max(1 if left.aval.dtype == jnp.float8_e4m3fn else 2, left.aval.dtype.itemsize)
        return Cost(scratch, flops / (rate * self.hardware.matmul_flops))

    def _is_fused(self, node: Node) -> bool:
        """Whether XLA computes its result inside the kernels that read it."""
        has_a_kernel = node.name.startswith(_UNFUSED) and node.name not in _VIEWS
        return self.kind(node) is Kind.CHEAP and not (has_a_kernel or is_rounding(node))

    def _find_in_memory(self, node: Node) -> Sequence[Value]:
        if self.kind(node) is not Kind.CHEAP or is_rounding(node):
            return *node.inputs, *node.outputs
        return () if self.is_fused(node) else node.outputs

    def materialised(self, steps: Sequence[Step], outputs: Collection[Value]) -> set[Value]:
        """The values that exist in memory. XLA fuses all others into their readers."""
        return set(outputs).union(
            *[self._in_memory(x) if isinstance(x, Node) else x.inputs + x.outputs for x in steps]
        )

    def footprint(
        self,
        steps: Sequence[Step],
        outputs: Collection[Value],
        *,
        in_place: Collection[Value] = (),
        size: Callable[[Value], int] | None = None,
        parts: int = 1,
    ) -> Cost:
        """Of the steps in turn, or of one of so many `parts` in which values have that `size`.

        The values `in_place` take memory that is already there.
        """
        size, real = size or self.nbytes, self.materialised(steps, outputs)
        buffers: dict[Value, set[Value]] = {}  # those that are read for a value that has none
        views, born, last = set[Value](), dict[Value, int](), dict[Value, int]()
        scratch, seconds = [0] * len(steps), 0.0
        for i, step in enumerate(steps):
            read: set[Value] = set()
            for value in step.inputs:
                if value in buffers:
                    read |= buffers[value]
                else:
                    read.add(value)
            is_free = is_view(step) and (step.inputs[0] in views or step.inputs[0] not in buffers)
            if is_free:
                views.update(step.outputs)
            if is_free or real.isdisjoint(step.outputs):
                for value in step.outputs:
                    buffers[value] = read
                continue
            last.update(dict.fromkeys((*read, *step.outputs), i))
            born.update(dict.fromkeys(step.outputs, i))
            if not isinstance(step, Node):
                scratch[i], seconds = step.cost.work, seconds + step.cost.seconds
                continue
            own = self.of_node(step)
            scratch[i] = max(own.work // parts, min(own.work, _WORKSPACE * self.on_gpu))
            traffic = self.moving(sum(map(size, (*read, *step.outputs))))
            seconds += max(own.seconds / parts, traffic) + _LAUNCH_SECONDS
        leaving, free = (
            {x for value in values for x in buffers.get(value, (value,))}
            for values in (outputs, in_place)
        )
        changes, volume = [0] * (len(steps) + 1), sum(scratch)
        for value, i in born.items():
            nbytes = 0 if value in free else size(value)
            changes[i] += nbytes
            changes[len(steps) if value in leaving else last[value] + 1] -= nbytes
            volume += nbytes
        work = max(map(sum, zip(itertools.accumulate(changes), scratch, strict=False)), default=0)
        return Cost(work, seconds, volume)


def _tilings(node: Node, parts: int) -> dict[tuple[int, int], SlicedNode]:
    """For the position of an operand or a result, and an axis: the first way that slices it."""
    found, values = dict[tuple[int, int], SlicedNode](), node.inputs + node.outputs
    for way in node.tilings(parts):
        axes = [(k, x) for k, x in enumerate((*way.operands, *way.results)) if x is not None]
        found = dict.fromkeys(axes, SlicedNode(way, [(values[k], x) for k, x in axes])) | found
    return found


def _is_scattered(operand: Value, summed: Sequence[int], batch: Sequence[int]) -> bool:
    """Whether XLA must copy it into another order, since cuBLAS takes only batches of matrices."""
    axes = (k for k, length in enumerate(operand.aval.shape) if length > 1)
    roles = [role for role, _ in itertools.groupby((k in summed, k in batch) for k in axes)]
    return len(roles) > len(set(roles))


def is_view(step: Step) -> bool:
    """Whether its result is its operand's memory. A product reads a matrix either way round."""
    if not isinstance(step, Node):
        return False
    return step.name in _VIEWS or (step.name == "transpose" and step.outputs[0].aval.ndim <= 2)


def is_rounding(step: Step | None) -> bool:
    """Whether it is our kernel that gives the operands of float8 products."""
    return isinstance(step, Node) and step.name == QUANTIZE


def is_sum(node: Node) -> bool:
    return FOLDS.get(node.name) is FOLDS["reduce_sum"]

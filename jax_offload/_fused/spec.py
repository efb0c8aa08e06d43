"""All that is static about one step, and all that is not."""

import dataclasses
import enum
from collections.abc import Hashable, Sequence
from typing import NamedTuple, Protocol

import jax
import numpy as np
from jax.sharding import AbstractMesh

from jax_offload._core.abi import Flag, Role, Stage
from jax_offload._core.compat import is_on_host
from jax_offload._core.types import Arrays
from jax_offload._state.layout import LeafLayout
from jax_offload._state.offload import Offload
from jax_offload._state.state import Progress

Bucket = tuple[int, ...]  # the indices of leaves that share a call


class Output(enum.Enum):
    """What a pass gives for each leaf, besides its `LeafStats`."""

    NOTHING = enum.auto()
    DIRECTION = enum.auto()  # which the next pass takes in the gradient's place
    UPDATE = enum.auto()  # or the new parameter, if the leaf is fused


class Factors(Protocol):
    """One number for each leaf of a bucket, from the `LeafStats` of the pass before.

    It is part of a primitive's parameters, so equal ones must compare equal.
    """

    def __call__(
        self, spec: "StepSpec", hyperparams: "Hyperparams", bucket: Bucket, stats: jax.Array
    ) -> jax.Array: ...


@dataclasses.dataclass(frozen=True)
class Pass:
    """One launch of a kernel over the leaves. A rule takes one or more."""

    stage: Stage
    output: Output = Output.UPDATE
    reads: Sequence[Role] = ()  # the state that it only reads,
    writes: Sequence[Role] = tuple(Role)  # and of the rest, that which it updates
    factors: Factors | None = None
    keeps_stats: bool = True  # for the state's norm and checksums


@dataclasses.dataclass(frozen=True)
class LeafSpec:
    layout: LeafLayout
    position: int  # in the optimizer's tree
    base: int  # the elements of all earlier leaves
    flags: Flag
    update_dtype: np.dtype
    split: tuple[Hashable, ...]  # the mesh axes along which its shards differ
    draws_noise: bool  # which is a function of each element's index in the whole leaf
    fused: bool = False  # whether its result is the new parameter rather than an update
    sliced: tuple[int, int] | None = None  # an axis, and the extent along it of the layer at hand


@dataclasses.dataclass(frozen=True)
class StepSpec:
    rule: str
    passes: tuple[Pass, ...]
    leaves: tuple[LeafSpec, ...]
    offload: Offload
    mesh: AbstractMesh | None  # to map over
    axes: tuple[Hashable, ...]  # of that mesh, or of the user's own shard_map
    skip_nonfinite: bool

    def __repr__(self) -> str:
        return f"StepSpec({self.rule}, {len(self.leaves)} leaves, {self.offload.mode})"

    @property
    def leaf_indices(self) -> list[int]:
        """Empty leaves never reach a kernel."""
        return [i for i, leaf in enumerate(self.leaves) if leaf.layout.size]

    def fusing(self, leaf_indices: set[int]) -> "StepSpec":
        leaves = (
            dataclasses.replace(leaf, fused=i in leaf_indices) for i, leaf in enumerate(self.leaves)
        )
        return dataclasses.replace(self, leaves=tuple(leaves))


class LoweringContext(NamedTuple):
    """What is known of the program around a step once it is lowered."""

    on_gpu: bool  # or on the simulator
    computes_gradients: bool


class Hyperparams(NamedTuple):
    """Scalars, but for `rule`. None means that the feature is off."""

    rule: jax.Array  # the bits of the rule's struct
    learning_rate: jax.Array
    rate: jax.Array  # what the direction is multiplied by
    decay: jax.Array
    bound: jax.Array
    max_grad_norm: jax.Array | None
    accumulate: jax.Array | None
    loss_scale: jax.Array | None
    skip: jax.Array | None
    grad_norm: jax.Array | None


class Operands(NamedTuple):
    grads: Arrays
    params: list[jax.Array | None]
    slots: list[Arrays]  # for each leaf, in the order of its layout's slots
    progress: Progress
    hyperparams: Hyperparams

    def is_offloaded(self, leaf_index: int) -> bool:
        return any(map(is_on_host, self.slots[leaf_index]))

    @property
    def waits_for_norm(self) -> bool:
        return self.hyperparams.max_grad_norm is not None or self.hyperparams.grad_norm is not None


class Results(NamedTuple):
    updates: Arrays  # or new parameters, for fused leaves
    slots: list[Arrays]
    progress: Progress

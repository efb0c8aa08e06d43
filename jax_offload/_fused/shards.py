"""One device's view of a step's leaves: their shards, and sums that count each element once."""

import math
from collections.abc import Hashable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AbstractMesh, PartitionSpec

from jax_offload._core.abi import Struct
from jax_offload._core.per_device import per_device
from jax_offload._core.sharding import axes_of
from jax_offload._fused.descriptors import Geometry
from jax_offload._fused.spec import LeafSpec, StepSpec
from jax_offload._state.formats import GROUP

_LEAF_SCALARS = Struct("LeafScalars", "origin", "factor", "layer")


def _coordinates(spec: StepSpec) -> jax.Array:
    indices = per_device(lambda: [jax.lax.axis_index(axis) for axis in spec.axes])()
    return jnp.stack(indices).astype(jnp.uint32)


def leaf_scalars(
    spec: StepSpec,
    leaf_indices: Sequence[int],
    factors: jax.Array | None = None,
    layer: jax.Array | None = None,
) -> jax.Array:
    """`LeafScalars` of ffi/tile/step.h, for each of these leaves, or for that `layer` of each."""
    count = len(leaf_indices)
    if not spec.axes and factors is None and layer is None:
        row = _LEAF_SCALARS.pack_static(dict(origin=0, factor=1.0, layer=0)).view(np.uint32)
        return jnp.asarray(np.tile(row, (count, 1)))
    origins = jnp.zeros(count, jnp.uint32)
    if spec.axes:
        steps = np.array([_steps_of(spec, spec.leaves[i]) for i in leaf_indices], np.uint32)
        origins = jnp.sum(steps * _coordinates(spec)[None], axis=-1, dtype=jnp.uint32)
    layers = jnp.full(count, 0 if layer is None else layer).astype(jnp.uint32)
    origins += layers * np.array([_layer_step(spec.leaves[i]) for i in leaf_indices], np.uint32)
    factors = jnp.ones(count, jnp.float32) if factors is None else factors
    return _LEAF_SCALARS.pack_u32(dict(origin=origins, factor=factors, layer=layers))


def _layer_step(leaf: LeafSpec) -> int:
    """How far a layer's first element moves in the whole leaf with each layer."""
    axis, extent = leaf.sliced or (0, 0)
    return extent * math.prod(leaf.layout.shape[axis + 1 :]) % 2**32


def once(spec: StepSpec, leaf_indices: Sequence[int], values: jax.Array) -> jax.Array:
    """`values`, one for each leaf, kept on only one of the devices that share a shard."""
    if not spec.axes:
        return values
    shared = [[axis not in spec.leaves[i].split for axis in spec.axes] for i in leaf_indices]
    is_copy = jnp.any(np.array(shared) & (_coordinates(spec)[None] > 0), axis=-1)
    return jnp.where(is_copy, 0, values)


def has_geometry(leaf: LeafSpec) -> bool:
    try:
        geometry_of(leaf)
    except NotImplementedError:
        return False
    return True


def geometry_of(leaf: LeafSpec) -> Geometry:
    layout = leaf.layout
    shape, local = layout.shape, list(layout.local_shape)
    if leaf.sliced:
        local[leaf.sliced[0]] = leaf.sliced[1]
    if not leaf.draws_noise:
        return Geometry(1, math.prod(local))
    runs = [[1, 1]]  # the extent and stride of axes that merge, the fastest first
    stride = 1
    for axis in reversed(range(len(shape))):
        ends_groups = layout.is_grouped and axis == len(shape) - 2 and shape[-1] % GROUP != 0
        if runs[-1][0] * runs[-1][1] == stride and not ends_groups:
            runs[-1][0] *= local[axis]
        else:
            runs.append([local[axis], stride])
        stride *= shape[axis]
    if len(runs) > 4:
        raise NotImplementedError(
            f"{layout.path} is split along more than three of its later axes."
        )
    extents, strides = zip(*runs[1:], *[(1, 0)] * (4 - len(runs)), strict=True)
    return Geometry(math.prod(extents), runs[0][0], extents[:2], strides)


def _steps_of(spec: StepSpec, leaf: LeafSpec) -> list[int]:
    layout = leaf.layout
    if spec.mesh is not None:
        steps = _origin_steps(layout.shape, layout.local_shape, layout.spec, spec.mesh)
    else:  # in the user's shard_map the whole leaf is unknown: take the shards as stacked
        steps = _origin_steps(
            (), (layout.size,), jax.P(leaf.split), jax.sharding.get_abstract_mesh()
        )
    return [steps.get(axis, 0) % 2**32 for axis in spec.axes]


def _origin_steps(
    shape: tuple[int, ...], local: tuple[int, ...], spec: PartitionSpec, mesh: AbstractMesh
) -> dict[Hashable, int]:
    """How far a shard's first element moves in the whole leaf with each mesh coordinate."""
    steps = {}
    for axis, entry in enumerate(spec):
        step = local[axis] * math.prod(shape[axis + 1 :])
        for name in reversed(axes_of(entry)):
            steps[name] = step
            step *= mesh.shape[name]
    return steps

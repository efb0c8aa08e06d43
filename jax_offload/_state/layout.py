"""Decides, from shapes and settings alone, what each leaf's state is and where it belongs."""

import dataclasses
import math
import re
from collections.abc import Collection, Sequence

from jax.sharding import AbstractMesh, NamedSharding, PartitionSpec

from jax_offload._core.compat import is_on_host
from jax_offload._core.sharding import axes_of, common_mesh, is_split_alike, shown_sharding
from jax_offload._core.types import AnyMesh, Leaf
from jax_offload._memory.placement import TINY
from jax_offload._state.formats import GROUP, Slot, Storage
from jax_offload._state.offload import Offload


@dataclasses.dataclass(frozen=True)
class LeafLayout:
    path: str
    shape: tuple[int, ...]
    local_shape: tuple[int, ...]  # of one device's shard
    spec: PartitionSpec
    slots: tuple[Slot, ...]
    offloaded: bool  # whether the slots belong in host memory, where there is a GPU
    param_on_host: bool  # whether the parameter itself is in host memory

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def local_bytes(self) -> int:
        return sum(slot.nbytes(self.local_shape) for slot in self.slots)

    @property
    def is_grouped(self) -> bool:
        return any(slot.format.is_grouped for slot in self.slots)


def lay_out(
    paths: Sequence[str],
    shapes: Sequence[tuple[int, ...]],
    halves: Sequence[bool],
    shardings: Sequence[NamedSharding | None],
    storages: Sequence[Storage],
    offload: Offload,
    params_on_host: Collection[str] = (),
) -> tuple[list[LeafLayout], AbstractMesh | None]:
    for path, storage in zip(paths, storages, strict=True):
        if path in params_on_host:
            _check_host_param(path, offload, storage)
    slots = list(map(Storage.slots, storages, shapes, halves))
    return lay_out_slots(paths, shapes, shardings, slots, offload, params_on_host)


def lay_out_slots(
    paths: Sequence[str],
    shapes: Sequence[tuple[int, ...]],
    shardings: Sequence[NamedSharding | None],
    slots_of_each: Sequence[tuple[Slot, ...]],
    offload: Offload,
    params_on_host: Collection[str] = (),
) -> tuple[list[LeafLayout], AbstractMesh | None]:
    mesh = common_mesh(paths, shardings)
    leaves = []
    for path, shape, sharding, slots in zip(paths, shapes, shardings, slots_of_each, strict=True):
        spec = sharding.spec if sharding and mesh is not None else PartitionSpec()
        grouped = any(slot.format.is_grouped for slot in slots)
        local = shard_shape(path, shape, spec, mesh, grouped)
        offloaded = offload.mode != "off" and math.prod(shape) > TINY and bool(slots)
        param_on_host = path in params_on_host
        leaves.append(
            LeafLayout(path, shape, local, spec, slots, offloaded or param_on_host, param_on_host)
        )
    if offload.device_budget:
        _spend_budget(leaves, offload.device_budget)
    return leaves, mesh


def host_params_among(
    paths: Sequence[str], params: Sequence[Leaf], shardings: Sequence[NamedSharding | None]
) -> set[str]:
    """The parameters that are in host memory. `shardings` are those of their state."""
    params_on_host = set()
    for path, param, given in zip(paths, params, shardings, strict=True):
        if param is None or not is_on_host(param):
            continue
        params_on_host.add(path)
        own = shown_sharding(param)
        if own and given and not is_split_alike(own, given, param.ndim):
            raise ValueError(
                f"{path} is in host memory, where it cannot be gathered, so its state must be "
                f"split as it is, by {own.spec} and not by {given.spec}. Split both alike."
            )
    return params_on_host


def _check_host_param(path: str, offload: Offload, storage: Storage) -> None:
    if not storage.moments:
        raise ValueError(f"{path} is in host memory, and sr4 updates only weights on the device.")
    if offload.mode == "off":
        raise ValueError(
            f"{path} is in host memory, so its state must be there "
            "too. Use offload='pinned' or 'cpu', with a device_budget for the other leaves."
        )


def _spend_budget(leaves: list[LeafLayout], budget: int) -> None:
    budget -= sum(leaf.local_bytes for leaf in leaves if not leaf.offloaded)
    for i in sorted(range(len(leaves)), key=lambda i: _depth(leaves[i].path)):
        if leaves[i].offloaded and not leaves[i].param_on_host and leaves[i].local_bytes <= budget:
            budget -= leaves[i].local_bytes
            leaves[i] = dataclasses.replace(leaves[i], offloaded=False)


def _depth(path: str) -> tuple[int, list[int]]:
    """Sorts leaves from a model's input to its output, as far as their names tell.

    The first layers' transfers are the hardest to hide: their gradients come last in the backward
    pass, and the next forward pass needs them first.
    """
    numbers = [int(digits) for digits in re.findall(r"\d+", path)]
    return (0 if re.search("emb|wte|wpe", path.lower()) else 1 if numbers else 2), numbers


def shard_shape(
    path: str, shape: tuple[int, ...], spec: PartitionSpec, mesh: AnyMesh | None, grouped: bool
) -> tuple[int, ...]:
    if mesh is None:
        return shape
    ways = [math.prod(mesh.shape[axis] for axis in axes_of(entry)) for entry in spec]
    ways += [1] * (len(shape) - len(ways))
    if len(ways) > len(shape) or any(n % k for n, k in zip(shape, ways, strict=True)):
        raise ValueError(f"sharding {spec} does not divide {path}, of shape {shape}, evenly.")
    local = tuple(n // k for n, k in zip(shape, ways, strict=True))
    if grouped and ways[-1] > 1 and local[-1] % GROUP:
        raise ValueError(
            f"sharding {spec} leaves {local[-1]} elements of the last axis of {path} on a device, "
            f"which cuts the groups of {GROUP} that int8 moments share a scale in. Split another "
            "axis, or use moments='bfloat16'."
        )
    return local

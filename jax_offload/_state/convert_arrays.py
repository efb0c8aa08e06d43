"""Puts one leaf's arrays into another format and place."""

from typing import Any, NamedTuple

import jax
import numpy as np

from jax_offload._core.compat import as_numpy, is_on_host, plain_sharding
from jax_offload._core.types import Leaf
from jax_offload._memory import placement
from jax_offload._memory.pinned import part_of, place
from jax_offload._state import codec
from jax_offload._state.offloaded_state import is_stored
from jax_offload._state.rounding import to_bits


def put(value: Leaf, target: Leaf, what: str) -> Leaf:
    """An array or a `StoredArray`, with the type and in the place that `target` describes."""
    if is_stored(value) and is_stored(target) and value.label == target.label:
        return target.with_bits(put(value.bits, target.bits, what))
    if is_stored(value):
        value = value.with_bits(as_numpy(value.bits)).decoded()
    if is_stored(target):
        return target.with_bits(put(to_bits(as_numpy(value), target.label), target.bits, what))
    if np.shape(value) != target.shape:
        raise ValueError(f"{what} has shape {np.shape(value)} in the state, not {target.shape}.")
    if jax.dtypes.issubdtype(target.dtype, jax.dtypes.prng_key):
        return jax.device_put(value, target.sharding, may_alias=False)
    sharding = plain_sharding(target.sharding)
    # One count may go to several places, and a buffer cannot be donated twice.
    if isinstance(value, jax.Array) and value.dtype == target.dtype and value.ndim:
        placed = value.sharding.is_equivalent_to(sharding, value.ndim)
        if placed and placement.has_type_of(value, sharding):
            return value if is_on_host(value) else jax.device_put(value, sharding)
        if sharding.memory_kind != "pinned_host" and not value.is_fully_addressable:
            return jax.device_put(value, sharding)
    return place(value, sharding, target.dtype)


class _Shard(NamedTuple):
    index: Any
    data: np.ndarray


class _LocalParts(NamedTuple):
    """This process's shards of an array that spans several."""

    shape: tuple[int, ...]
    addressable_shards: list[_Shard]


def _recode(
    name: str, source: dict[str, Leaf], targets: dict[str, Leaf], param: Leaf
) -> dict[str, Leaf]:
    """The array `name`, and its scales if it has any, from another format."""
    quantity = codec.quantity_of(name) if targets[name].dtype.kind == "u" else name
    if (floats := codec.decode(quantity, source, param)) is None:
        # A remainder, a sum or a running maximum that was not kept before.
        return {key: np.zeros(like.shape, like.dtype) for key, like in targets.items()}
    return {name: floats} if name == quantity else codec.encode(name, floats, param)


def _recode_by_shard(
    name: str, source: dict[str, Leaf], targets: dict[str, Leaf], param: Leaf
) -> dict[str, Leaf]:
    parts = {key: _LocalParts(like.shape, []) for key, like in targets.items()}
    local = {
        key: like.update(shape=like.sharding.shard_shape(like.shape), sharding=None)
        for key, like in targets.items()
    }
    for device in targets[name].sharding.addressable_devices:
        own = {
            key: next(shard.data for shard in x.addressable_shards if shard.device == device)
            for key, x in source.items()
        }
        index = targets[name].sharding.devices_indices_map(targets[name].shape)[device]
        has_codes = codec.quantity_of(name) == "remainder" and "remainder_int8" in source | targets
        weights = part_of(param, index) if has_codes and isinstance(param, jax.Array) else None
        for key, data in _recode(name, own, local, weights).items():
            index = targets[key].sharding.devices_indices_map(targets[key].shape)[device]
            parts[key].addressable_shards.append(_Shard(index, data))
    return parts


def convert_leaf(
    path: str, source: dict[str, Leaf], targets: dict[str, Leaf], param: Leaf
) -> dict[str, Leaf]:
    spanning = [x for x in source.values() if not getattr(x, "is_fully_addressable", True)]
    device_sharding = next(iter(targets.values())).sharding.with_memory_kind("device")
    if not all(
        x.sharding.with_memory_kind("device").is_equivalent_to(device_sharding, x.ndim)
        for x in spanning
    ):
        raise ValueError(
            f"The state of {path} spans several processes, and `tx` splits it in another way. Save "
            "it, and restore it with the new shardings first."
        )
    converted = {}
    for name in targets:
        if not name.endswith("_scales"):
            recode = _recode_by_shard if spanning else _recode
            values = source if name in source else recode(name, source, targets, param)
            for key in sorted(targets.keys() & {name, f"{name}_scales"}):
                converted[key] = put(values[key], targets[key], path)
    return converted

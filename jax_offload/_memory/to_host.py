"""Puts stacked weights in pinned host memory."""

import jax
import numpy as np

from jax_offload._core import trees
from jax_offload._core.compat import HOST, is_on_host
from jax_offload._core.sharding import addressable_bytes
from jax_offload._core.types import Leaf, PyTree
from jax_offload._memory import capacity, pinned, placement
from jax_offload._memory.pinned import await_frees


def _check(path: str, leaf: Leaf) -> None:
    if not isinstance(leaf, jax.Array | np.ndarray) or not leaf.ndim:
        raise TypeError(
            f"{path} is {jax.typeof(leaf) if hasattr(leaf, 'ndim') else repr(leaf)}; "
            "jax_offload.to_host takes arrays whose first axis counts the layers."
        )
    if not pinned.can_pin(leaf.dtype):
        raise TypeError(
            f"{path} is {leaf.dtype}; jax_offload.to_host takes booleans, integers, and floats of "
            "16 bits or more. Leave this leaf out, and it stays on the device."
        )


def to_host(layers: PyTree) -> PyTree:
    """A copy of `layers` in pinned host memory, to be fetched layer by layer.

    `streamed` does that for any scan, and updates them in place. So do `remat_scan` and
    `apply_gradients`, more slowly. A JAX array keeps its sharding. A NumPy array never passes
    through the device, so a model can be larger than the card. With only a CPU, the result is in
    ordinary memory.

    Example:
      >>> layers = jo.to_host({"w": jnp.full((3, 4, 4), 0.5)})
      >>> y, _ = jo.remat_scan(lambda x, layer: (x @ layer["w"], None), jnp.ones(4), layers)
      >>> y.tolist()
      [8.0, 8.0, 8.0, 8.0]
    """
    paths, leaves, structure = trees.named_leaves("layers", layers)
    for path, leaf in zip(paths, leaves, strict=True):
        _check(path, leaf)
    concrete = [None if isinstance(x, jax.core.Tracer) else x for x in leaves]
    device_shardings = placement.device_shardings_of(concrete, [None] * len(leaves))
    targets = [
        placement.in_memory(device_sharding, bool(x.size))
        for device_sharding, x in zip(device_shardings, leaves, strict=True)
    ]
    dtypes = [jax.dtypes.canonicalize_dtype(x.dtype) for x in leaves]
    needed = sum(
        addressable_bytes(x.shape, dtype, target)
        for x, target, dtype in zip(concrete, targets, dtypes, strict=True)
        if x is not None and target.memory_kind == "pinned_host" and not is_on_host(x)
    )
    if needed:
        await_frees()
        capacity.require_room_for_weights(needed, targets)

    def move(leaf: Leaf, target: jax.sharding.Sharding, dtype: np.dtype) -> jax.Array:
        if isinstance(leaf, jax.core.Tracer):
            on_gpu = placement.is_for_gpu(jax.typeof(leaf).sharding)
            return jax.device_put(leaf, HOST) if on_gpu and leaf.size else leaf
        if is_on_host(leaf):
            return leaf
        with jax.ensure_compile_time_eval():
            return pinned.place(leaf, target, dtype, tag="weights")

    return structure.unflatten(list(map(move, leaves, targets, dtypes)))

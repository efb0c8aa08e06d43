"""Tells `nnx.Optimizer` how a state is split, for trainers that ask `nnx.get_partition_spec`.

That gives a bare array the spec of a replicated one. `nnx.Optimizer` boxes every array anyway, so
boxes made for it alone change no tree. Other callers of `init` keep the structure that they save.
"""

import sys

from jax.sharding import PartitionSpec

from jax_offload._core.frames import frames
from jax_offload._core.sharding import split_axes
from jax_offload._core.trees import is_instance
from jax_offload._core.types import Leaf


def _is_for_nnx_optimizer() -> bool:
    constructors = (x for x in frames() if x.f_code.co_name == "__init__")
    return any(is_instance(x.f_locals.get("self"), "flax.nnx", "Optimizer") for x in constructors)


def with_spec(array: Leaf, spec: PartitionSpec | None) -> Leaf:
    if spec is None or not split_axes(spec) or not _is_for_nnx_optimizer():
        return array
    # Or NNX would apply the spec at once, and so move the array to the device.
    return sys.modules["flax.nnx"].Variable(array, out_sharding=spec, eager_sharding=False)

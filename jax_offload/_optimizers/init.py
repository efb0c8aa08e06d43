"""`init` of every optimizer."""

import dataclasses
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import optax

from jax_offload._core import checks, trees
from jax_offload._core.compat import is_tracing
from jax_offload._core.sharding import given_shardings, only_split, shown_sharding
from jax_offload._core.trees import unboxed
from jax_offload._core.types import AnyMesh, Leaf, PyTree, TreeDef
from jax_offload._memory import capacity, pinned, placement
from jax_offload._memory.pinned import await_frees
from jax_offload._optimizers import optax_callers
from jax_offload._optimizers.config import OptimizerConfig
from jax_offload._state import allocate
from jax_offload._state.layout import LeafLayout, host_params_among, lay_out
from jax_offload._state.nnx_specs import with_spec
from jax_offload._state.offload import Offload
from jax_offload._state.state import OffloadState, Progress, initial_progress, is_ours

_SMALLER = [
    ("bfloat16", "float32"),
    ("bfloat16", "bfloat16"),
    ("int8", "bfloat16"),
    ("int8", "int8"),
    ("int8", None),
]


def state_arrays(
    config: OptimizerConfig,
    structure: TreeDef,
    layouts: Sequence[LeafLayout],
    slots: Sequence[Sequence[Leaf]],
) -> dict[str, PyTree]:
    """`OffloadState.arrays`, from each leaf's slots."""
    named = [
        {slot.name: array for slot, array in zip(layout.slots, arrays, strict=True)}
        for layout, arrays in zip(layouts, slots, strict=True)
    ]
    names = {name for leaf in named for name in leaf} or {
        slot.name for slot in config.storage().slots((), False)
    }
    return {name: structure.unflatten([leaf.get(name) for leaf in named]) for name in sorted(names)}


def init(config: OptimizerConfig, params: optax.Params) -> optax.OptState:
    paths, leaves, structure = trees.named_leaves("params", unboxed(params))
    checks.dtypes(paths, leaves, config.param_dtypes)
    zeros = initial_progress()
    if optax_callers.blends_states():  # or a scan's carry would change its type
        zeros = zeros._replace(last_applied=zeros.count)
    if not leaves and (mapped := optax_callers.state_being_mapped()) is not None:
        return (
            OffloadState(zeros, dict.fromkeys(mapped.arrays, params)) if is_ours(mapped) else mapped
        )
    given = given_shardings(config.sharding, params)
    shapes = [jnp.shape(leaf) for leaf in leaves]
    halves = [jax.typeof(leaf).dtype.itemsize == 2 for leaf in leaves]
    shown = [one or shown_sharding(p) for one, p in zip(given, leaves, strict=True)]
    params_on_host = host_params_among(paths, leaves, shown)
    assigned = config.assign(unboxed(params))

    def lay_out_for(offload: Offload) -> tuple[list[LeafLayout], AnyMesh | None]:
        storages = [config.storage(offload, rule) for rule, _ in assigned]
        return lay_out(paths, shapes, halves, shown, storages, offload, params_on_host)

    layouts, mesh = lay_out_for(config.settings)

    def state_of(progress: Progress, slots: Sequence[Sequence[Leaf]]) -> OffloadState:
        pairs = zip(slots, layouts, strict=True)
        slots = [[with_spec(x, layout.spec) for x in arrays] for arrays, layout in pairs]
        return OffloadState(progress, state_arrays(config, structure, layouts, slots))

    if is_tracing() or any(isinstance(x, jax.core.Tracer) for x in leaves):
        slots = [
            allocate.traced_slots(leaf, layout, mesh, one) if layout.slots else []
            for leaf, layout, one in zip(leaves, layouts, given, strict=True)
        ]
        progress = jax.tree.map(jnp.asarray, zeros)
        return state_of(progress, slots)

    device_shardings = list(map(only_split, placement.device_shardings_of(leaves, given)))
    shardings = [
        placement.in_memory(device_sharding, layout.offloaded)
        for device_sharding, layout in zip(device_shardings, layouts, strict=True)
    ]
    pins = any(sharding.memory_kind == "pinned_host" for sharding in shardings)
    if pins:

        def with_formats(moments: str, remainder: str | None) -> int:
            offload = dataclasses.replace(config.settings, moments=moments, remainder=remainder)
            return allocate.pinned_bytes(lay_out_for(offload)[0], device_shardings)

        await_frees()
        capacity.require_room(
            allocate.pinned_bytes(layouts, device_shardings),
            shardings,
            lambda: {f"moments={m!r}, remainder={r!r}": with_formats(m, r) for m, r in _SMALLER},
        )
    # A step's results are committed if any argument is, and must come out as they went in.
    committed = pins or any(shown) or any(getattr(leaf, "committed", False) for leaf in leaves)
    slots = [
        [
            pinned.zeros(slot.shape(layout.shape), slot.dtype, sharding, committed)
            for slot in layout.slots
        ]
        for layout, sharding in zip(layouts, shardings, strict=True)
    ]
    everywhere = placement.replicated(placement.widest(device_shardings)) if committed else None
    progress = jax.tree.map(lambda x: jnp.zeros((), x.dtype, device=everywhere), zeros)
    return state_of(progress, slots)

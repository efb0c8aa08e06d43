"""Everything that depends on the version of JAX, or on what it does not promise."""

import contextlib
import enum
import functools
import itertools
import os
import re
import sys
import zlib
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import jax.extend.source_info_util
import numpy as np
from jax._src import config, dispatch, distributed, effects, xla_bridge
from jax._src.interpreters.mlir import lower_with_sharding_in_types
from jax.extend.core import (
    ClosedJaxpr,
    Jaxpr,
    JaxprEqn,
    Primitive,
    jaxpr_as_fun,
)
from jax.interpreters import ad, batching, mlir
from jax.typing import DTypeLike
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import sdy

from jax_offload._core.types import Arrays, Aval, AxisData, Leaf, Lowered

HOST = jax.memory.Space.Host
DEVICE = jax.memory.Space.Device
_OWN_AXIS = "jax_offload"
CONFIG: Any = jax.config  # its options have no types before 0.11


def is_on_host(x: Leaf) -> bool:
    return jax.typeof(x).memory_space == HOST


def can_constrain_layout(x: Leaf) -> bool:
    """Whether a layout constraint is free. Before JAX 0.11, XLA gathers a split array for it."""
    mesh = jax.typeof(x).sharding.mesh
    return jax.__version_info__ >= (0, 11) or mesh.size <= 1 or mesh.are_all_axes_manual


def is_tracing() -> bool:
    """Whether operations are being recorded into a program, as under jit, and not run."""
    return isinstance(jax.device_put(0), jax.core.Tracer)


def coordinator() -> Any:
    """The key-value store of jax.distributed."""
    return distributed.global_state.client


def assemble_on_host(
    shape: tuple[int, ...], sharding: jax.sharding.Sharding, shards: Sequence[jax.Array]
) -> jax.Array:
    """jax.make_array_from_single_device_arrays, but with a type that shows the memory space.

    JAX leaves it out unless the sharding is a NamedSharding, and a step would then be compiled
    for a state on the device. Still so in 0.12.1.
    """
    whole = jax.make_array_from_single_device_arrays(shape, sharding, list(shards))
    if is_on_host(whole):
        return whole
    construct: Any = type(whole)
    return construct(jax.typeof(whole).update(memory_space=HOST), sharding, list(shards), True)


def as_numpy(x: Leaf) -> np.ndarray:
    """np.asarray, after which `x` can be donated again once the result is dropped.

    JAX 0.11.2 keeps a view for as long as the object that gave it, so another object gives it.
    """
    if isinstance(x, jax.Array):
        shards = [shard.data for shard in x.addressable_shards]
        x = jax.make_array_from_single_device_arrays(x.shape, x.sharding, shards)
    return np.asarray(x)


def shape_dtype_struct(
    shape: Sequence[int], dtype: DTypeLike, sharding: jax.sharding.Sharding
) -> jax.ShapeDtypeStruct:
    """Makes a shape whose type shows the memory space, as that of a restored array will.

    Both need a NamedSharding; see `assemble_on_host`.
    """
    if sharding.memory_kind == "pinned_host" and not isinstance(sharding, jax.NamedSharding):
        mesh = jax.sharding.Mesh(list(sharding.device_set), (_OWN_AXIS,))
        sharding = jax.NamedSharding(mesh, jax.P(), memory_kind="pinned_host")
    return jax.ShapeDtypeStruct(shape, dtype, sharding=sharding)


def plain_sharding(sharding: jax.sharding.Sharding) -> jax.sharding.Sharding:
    """Drops the mesh that `shape_dtype_struct` made up, so that types are those of `init`."""
    if not isinstance(sharding, jax.NamedSharding) or sharding.mesh.axis_names != (_OWN_AXIS,):
        return sharding
    (device,) = sharding.device_set
    return jax.sharding.make_single_device_sharding(device, memory_kind=sharding.memory_kind)


class CompileOnlyPinned(jax.NamedSharding):
    """A device that only compiles has no memories, so a plain sharding forgets the kind."""

    memory_kind = "pinned_host"

    def with_memory_kind(self, kind: str) -> jax.NamedSharding:
        return self if kind == self.memory_kind else jax.NamedSharding(self.mesh, self.spec)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, CompileOnlyPinned) and (self.mesh, self.spec) == (
            other.mesh,
            other.spec,
        )

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __hash__(self) -> int:
        return hash((self.mesh, self.spec, self.memory_kind))


def is_compile_only(device: Any) -> bool:
    """Whether the device only compiles, as those of `jax.experimental.topologies` do."""
    return device.client not in xla_bridge.backends().values()


def in_host_memory(sharding: jax.sharding.Sharding) -> jax.sharding.Sharding:
    if isinstance(sharding, jax.NamedSharding) and is_compile_only(next(iter(sharding.device_set))):
        return CompileOnlyPinned(sharding.mesh, sharding.spec)
    return sharding.with_memory_kind("pinned_host")


def trace_context() -> Hashable:
    """The settings on which a trace depends, and by which jit tells its programs apart."""
    return config.trace_context()


def varying_axes(x: Leaf) -> frozenset[Hashable]:
    """The axes of an enclosing shard_map over which `x` differs."""
    return jax.typeof(x).manual_axis_type.varying


class Propagation(enum.IntEnum):
    """The directions in which Shardy may carry a sharding."""

    NONE = 0
    FORWARD = 1
    BACKWARD = 2


def propagate_only(x: ir.Value, direction: Propagation) -> ir.Value:
    return sdy.propagation_barrier(x, int(direction))


def lower_with_devices(primitive: Primitive) -> None:
    """JAX tells a lowering rule the devices only if a primitive of the program asks for them."""
    dispatch.prim_requires_devices_during_lowering.add(primitive)


_like_p = Primitive("jax_offload_shard_like")
_like_p.def_abstract_eval(lambda x, like, **_: x)
batching.defbroadcasting(_like_p)


def _lower_like(
    ctx: mlir.LoweringRuleContext, x: ir.Value, like: ir.Value, name: str, direction: Propagation
) -> Lowered:
    if CONFIG.jax_use_shardy_partitioner:
        x = propagate_only(x, direction)
        for member in (x, like):
            sdy.sharding_group(member, zlib.crc32(f"{name}{x.type}".encode()))
    return [x]


mlir.register_lowering(_like_p, _lower_like)


def shard_like(
    x: jax.Array, like: jax.Array, name: str, direction: Propagation = Propagation.NONE
) -> jax.Array:
    """Has the compiler split `x` as it splits `like`. JAX's shard_alike ended with 0.10.

    By default `x` forgets how it was made. With BACKWARD, it is also made in that way.
    """
    return _like_p.bind(x, like, name=name, direction=direction)


_forward_p = Primitive("jax_offload_split_forward")
_forward_p.def_abstract_eval(lambda x: x)
batching.defvectorized(_forward_p)


def _lower_forward(ctx: mlir.LoweringRuleContext, x: ir.Value) -> Lowered:
    return [propagate_only(x, Propagation.FORWARD) if CONFIG.jax_use_shardy_partitioner else x]


mlir.register_lowering(_forward_p, _lower_forward)


def shielded(x: jax.Array) -> jax.Array:
    """The same array. How the compiler splits `x` does not depend on what uses this one."""
    return _forward_p.bind(x)


def scan_sections(eqn: JaxprEqn) -> tuple[int, int]:
    """How many of a scan's operands are constants, and how many are carried. Changed in 0.11."""
    if "num_consts" in eqn.params:
        return eqn.params["num_consts"], eqn.params["num_carry"]
    shared, carried, _ = eqn.params["ft_in"].unpack()
    return len(shared), len(carried)


def is_under_differentiated_control_flow() -> bool:
    """Whether JAX called our caller, a custom rule, to differentiate a scan or a cond around it.

    Only the frames between the rule and jax.grad tell. A jax.checkpoint on the way shields it.
    """
    frame, own = sys._getframe(2), (os.path.dirname(jax.__file__), contextlib.__file__)
    while frame.f_back and (file := frame.f_code.co_filename).startswith(own):
        if "control_flow" in file or file.endswith(("/api.py", "/ad_checkpoint.py")):
            return "control_flow" in file
        frame = frame.f_back
    return False


def mapped_axes(closed: ClosedJaxpr) -> list[tuple[Hashable, int]]:
    """The names and sizes of the enclosing vmaps' axes that a function uses."""
    found: Any = closed.effects
    names = {x.name for x in found if type(x).__name__ == "NamedAxisEffect"}
    names -= set(jax.sharding.get_abstract_mesh().axis_names)
    return [(name, jax.lax.axis_size(name)) for name in names]


def has_effects(eqn: JaxprEqn) -> bool:
    """Other than to use an axis's name, which JAX counts as one."""
    return bool(eqn.effects) and any(type(x).__name__ != "NamedAxisEffect" for x in eqn.effects)


def without_callbacks(closed: ClosedJaxpr) -> ClosedJaxpr | None:
    """The function with no prints and debug callbacks. None if it has any other effect."""

    def is_callback(effect: effects.Effect) -> bool:
        return type(effect).__name__ in ("DebugEffect", "OrderedDebugEffect")

    def stripped(x: Any) -> Any:
        if isinstance(x, tuple) and x and all(isinstance(y, ClosedJaxpr) for y in x):
            return tuple(map(stripped, x))
        if not isinstance(x, Jaxpr | ClosedJaxpr) or not any(map(is_callback, x.effects)):
            return x
        if not isinstance(x, Jaxpr):
            return ClosedJaxpr(stripped(x.jaxpr), x.consts)
        eqns = [
            eqn.replace(
                params={name: stripped(value) for name, value in eqn.params.items()},
                effects=frozenset(itertools.filterfalse(is_callback, eqn.effects)),
            )
            for eqn in x.eqns
            if eqn.primitive.name not in ("debug_callback", "debug_print")
        ]
        return x.replace(
            eqns=eqns, effects=frozenset(itertools.filterfalse(is_callback, x.effects))
        )

    closed = stripped(closed)
    return None if any(map(has_effects, closed.eqns)) else closed


def is_transposed(eqn: JaxprEqn) -> bool:
    """Whether it is part of a backward pass."""
    return "transpose(" in str(eqn.source_info.name_stack)


def manual_axes_of(shard_map: JaxprEqn) -> frozenset[Hashable]:
    return shard_map.params["newly_manual_axes"]


def source_line(eqn: JaxprEqn) -> str:
    """Names the line that traced the equation, and also its caller if that is in a library."""
    libraries = [os.path.dirname(jax.__file__), os.path.dirname(os.path.dirname(__file__))]
    frames: list[Any] = eqn.source_info.traceback.frames if eqn.source_info.traceback else []
    outside = [
        x for x in frames if not x.file_name.startswith(tuple(x + os.sep for x in libraries))
    ]
    own = [
        x for x in outside if not re.search(r"[/\\](optax|flax|equinox|contextlib)\b", x.file_name)
    ]
    lines = dict.fromkeys(f"{x.file_name}:{x.line_num}" for x in (*outside[:1], *own[:1]))
    return ", called from ".join(lines) or "an unknown line"


def origin_of(x: Leaf) -> Any:
    """The equation that made a traced array, or None. JAX has no public way to ask."""
    while isinstance(x, jax.core.Tracer):
        if hasattr(type(x), "parent"):
            return x.parent
        x = getattr(x, "primal" if hasattr(type(x), "primal") else "val", None)  # grad, or vmap
    return None


def inputs_of(origin: Any) -> list[Any]:
    return list(origin.in_tracers)


def lowering_notes(ctx: mlir.LoweringRuleContext) -> dict[Hashable, Any]:
    """A dictionary that lasts as long as the lowering of one module. JAX offers rules no other."""
    return ctx.module_context.cached_primitive_lowerings


def is_made_by_jax(value: object) -> bool:
    """Whether JAX made this object, as it makes a new wrapper around a callback in each trace."""
    module = getattr(value, "__globals__", {}).get("__name__", type(value).__module__)
    return module.startswith("jax.")


# What a primitive that holds a jaxpr needs to be transformed as jax.checkpoint is. JAX 0.11 exports
# the first two functions; the rest are still private in 0.12.1. Only `remat` and `remat_scan` need
# them, so they are imported where they are used: if one moves, the optimizers still work.


def differentiated_results(closed: ClosedJaxpr, arguments: Sequence[bool]) -> list[bool]:
    """Which results have a tangent, if these `arguments` have one."""
    from jax._src.interpreters.ad import jvp_jaxpr

    return list(jvp_jaxpr(closed, tuple(arguments), False)[1])


def batched(
    closed: ClosedJaxpr, axis: AxisData, dims: Sequence[int | None], forced: Sequence[bool] = ()
) -> tuple[ClosedJaxpr, list[bool]]:
    """The function under a vmap, and which results have its axis in front. The `forced` ones do."""
    from jax._src.interpreters.batching import batch_jaxpr_axes, zero_if_mapped

    forced = [*forced, *[False] * (len(closed.out_avals) - len(forced))]
    closed, mapped = batch_jaxpr_axes(
        closed, axis, dims, [0 if force else zero_if_mapped for force in forced]
    )
    return closed, [is_mapped or force for is_mapped, force in zip(mapped, forced, strict=True)]


def unrepeatable_effects(closed: ClosedJaxpr) -> list[effects.Effect]:
    """Lists the effects for which jax.checkpoint refuses to be differentiated."""
    return list(effects.remat_allowed_effects.filter_not_in(closed.effects))


def has_ordered_effects(closed: ClosedJaxpr) -> bool:
    """JAX cannot lower a program that has them and uses host memory. Still so in 0.12.1."""
    return bool(list(effects.ordered_effects.filter_in(closed.effects)))


def has_checks(closed: ClosedJaxpr) -> bool:
    """Whether it calls checkify.check, which checkify does not find in a custom_vjp's rules."""
    from jax._src import checkify

    return any(isinstance(x, checkify.ErrorEffect) for x in closed.effects)


def call_types(closed: ClosedJaxpr) -> tuple[list[Aval], effects.Effects]:
    """The results and effects of an equation that runs the function."""
    from jax._src.core import positional_effects

    return closed.out_avals, positional_effects(closed)


def is_ref(x: Leaf) -> bool:
    return isinstance(jax.typeof(x), jax.ref.AbstractRef)


def written_refs(closed: ClosedJaxpr) -> list[bool]:
    """Says for each argument whether it is a ref that the function writes."""
    accesses = [x for x in closed.effects if isinstance(x, effects.JaxprInputEffect)]
    written = {x.input for x in accesses if type(x).__name__ != "ReadEffect"}
    return [x in written for x in closed.jaxpr.invars]


def discharged(closed: ClosedJaxpr, which: Sequence[bool]) -> ClosedJaxpr:
    """Replaces those refs by values. Their last values follow the function's results."""
    from jax._src.state import discharge

    return discharge.discharge_state(closed, should_discharge=tuple(which))


@functools.cache
def register_call_rules(primitive: Primitive, expand: Callable[..., Arrays]) -> None:
    """Lets checkify, and jit's own rewrites, into a primitive that runs its parameter `jaxpr`.

    `expand` is the same function without the primitive. Each rule's first arguments changed in
    0.11, so they are counted from the end.
    """
    from jax._src import checkify
    from jax._src.state import discharge

    def check(*arguments: Any, **params: Any) -> Any:
        first = len(arguments) - len(params["jaxpr"].in_avals)
        (*context, error, enabled), operands = arguments[:first], arguments[first:]
        closed = jax.make_jaxpr(lambda *xs: expand(*xs, **params))(*operands)
        rule: Any = checkify.checkify_jaxpr
        return rule(*context, closed, enabled, error, *operands)

    def remove_refs(*arguments: Any, jaxpr: ClosedJaxpr, **_: object) -> Any:
        operands = arguments[len(arguments) - len(jaxpr.in_avals) :]
        which = [
            isinstance(like, jax.ref.AbstractRef) and not is_ref(x)
            for like, x in zip(jaxpr.in_avals, operands, strict=True)
        ]
        results, count = jaxpr_as_fun(discharged(jaxpr, which))(*operands), len(jaxpr.out_avals)
        last = iter(results[count:])
        return [next(last) if removed else None for removed in which], results[:count]

    rules: Any = primitive
    rules.is_high = lambda *_, jaxpr, **__: jaxpr.jaxpr.is_high
    rules.to_lojax = primitive.impl  # for types that JAX rewrites, as it does partial sums
    checkify.error_checks[primitive] = check
    discharge.register_discharge_rule(primitive)(remove_refs)


def still_unreduced(ctx: mlir.LoweringRuleContext, results: Lowered) -> list[ir.Value]:
    """A lowering rule's results. JAX requires it to constrain each one that is a partial sum."""
    types: Any = ctx.avals_out
    return [
        lower_with_sharding_in_types(ctx, x, like) if like.sharding.spec.unreduced else x
        for x, like in zip(results, types, strict=True)
    ]


def accept_unreduced(primitive: Primitive) -> None:
    """From 0.12, JAX turns a partial sum into an array with a leading axis for each mesh axis.

    It does so before lowering, and a primitive that only moves arrays has to follow. Its parameter
    `axis`, or `axes`, counts the axes of its first operands.
    """

    def to_lojax(*operands: jax.Array, **params: Any) -> Arrays:
        types = list(map(jax.typeof, operands))
        result_types = primitive.abstract_eval(*types, **params)[0]
        operands = tuple(like.lower_val(x)[0] for like, x in zip(types, operands, strict=True))
        added = [jax.typeof(x).ndim - like.ndim for like, x in zip(types, operands, strict=True)]
        if "axis" in params:
            params["axis"] += added[0]
        if "axes" in params:
            params["axes"] = tuple(
                a if a is None else a + b for a, b in zip(params["axes"], added, strict=False)
            )
        results = primitive.bind(*operands, **params)
        return [like.raise_val(x) for like, x in zip(result_types, results, strict=True)]

    rules: Any = primitive
    rules.is_high, rules.to_lojax = lambda *types, **_: any(x.is_high for x in types), to_lojax


def can_be_put(x: Leaf) -> bool:
    """Whether jax.device_put takes `x` to a memory space. In 0.12.1 a partial sum recurses."""
    return not jax.typeof(x).is_high


def zeros_of(like: Aval) -> jax.Array:
    """Makes zeros under their own mesh, since JAX otherwise leaves the split out of their type."""
    mesh, current = like.sharding.mesh, jax.sharding.get_abstract_mesh()
    with jax.sharding.use_abstract_mesh(mesh if current.empty and mesh.explicit_axes else current):
        return ad.zeros_like_aval(like)


def cotangent_type(x: Leaf) -> Aval:
    """It is unreduced over the mesh axes over which `x` is reduced, and the reverse."""
    return jax.typeof(x).to_ct_aval()

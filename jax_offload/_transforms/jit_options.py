"""The options with which XLA compiles a step of `jit` for a GPU."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import ClosedJaxpr, JaxprEqn

from jax_offload._core.jaxprs import equations_in
from jax_offload._core.warnings import warn
from jax_offload._fused.primitive import step_p
from jax_offload._products.weights import lengths

_LEAST_TUNED_SIDE = 512
_UNTUNED = {"xla_gpu_autotune_level": 0}


def gains_by_tuning(jaxpr: ClosedJaxpr, given: Mapping[str, Any]) -> bool:
    """Tuning takes time and device memory, and is worth that only where the first kernel is poor.

    For half precision and float8 it is as fast as any. For float32 it is one of an older GPU's.
    """
    equations = (x for eqn in jaxpr.eqns for x in equations_in(eqn))
    return _UNTUNED.keys().isdisjoint(given) and any(map(_has_a_poor_kernel, equations))


def _has_a_poor_kernel(eqn: JaxprEqn) -> bool:
    if eqn.primitive is step_p:  # whose matrices Muon orthogonalises in float32
        return any(leaf.matrix for leaf in eqn.params["spec"].leaves)
    if eqn.primitive.name == "dot_general":
        (free, summed), dtypes = lengths(eqn), (getattr(x.aval, "dtype", 0) for x in eqn.invars)
        return jnp.float32 in dtypes and min(*free, summed) >= _LEAST_TUNED_SIDE
    return eqn.primitive.name == "conv_general_dilated"


def for_a_gpu(given: Mapping[str, Any], *, tunes: bool) -> dict[str, Any]:
    """XLA's rematerialisation counts host memory against the card, and would undo the plan.

    To merge products that share an operand, XLA would copy their weights and their gradients.
    """
    options = {"xla_gpu_enable_triton_gemm": False, "xla_gpu_dot_merger_threshold_mb": 0}
    options |= {} if tunes else _UNTUNED
    disabled = filter(None, [given.get("xla_disable_hlo_passes"), "rematerialization"])
    return options | dict(given) | {"xla_disable_hlo_passes": ",".join(disabled)}


def tuned_if_possible(lowered: jax.stages.Lowered) -> jax.stages.Compiled:
    """To tune a kernel XLA needs room for its operands, beside arguments that have yet to move."""
    try:
        return lowered.compile()
    except jax.errors.JaxRuntimeError as error:
        cause = str(error).partition("\n")[0][:200]
    compiled = lowered.compile(dict(_UNTUNED))
    warn(
        "XLA could not tune the step's kernels, so its float32 products and convolutions may be "
        "slower. If the GPU was full, call `step.plan` with shapes before you make the arrays. "
        f"XLA said: {cause}"
    )
    return compiled

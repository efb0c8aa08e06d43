"""LAMB: Adam's direction, with a step for each leaf in proportion to its weights' norm."""

import dataclasses

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike

from jax_offload._core import checks
from jax_offload._core.abi import Flag, LeafStats, Role, Stage, as_floats
from jax_offload._core.per_device import combine_norms
from jax_offload._core.types import PyTree
from jax_offload._fused.shards import once
from jax_offload._fused.spec import Bucket, Hyperparams, Output, Pass, StepSpec
from jax_offload._optimizers.adam import adam_rule, required_rate
from jax_offload._optimizers.config import Mask, OptimizerConfig
from jax_offload._optimizers.update import optimizer
from jax_offload._state.offload import Offload


@dataclasses.dataclass(frozen=True)
class _TrustRatios:
    """The norm of each leaf's weights over that of its direction."""

    always_adapt: bool  # even if the leaf has no weight decay

    def __call__(
        self, spec: StepSpec, hyperparams: Hyperparams, bucket: Bucket, stats: jax.Array
    ) -> jax.Array:
        u_norm, p_norm = (
            combine_norms(once(spec, bucket, as_floats(stats[:, column]))[:, None], spec.axes)
            for column in (LeafStats.DIRECTION_NORM, LeafStats.WEIGHT_NORM)
        )
        decays = [bool(spec.leaves[i].flags & (Flag.WEIGHT_DECAY | Flag.L2)) for i in bucket]
        adapts = self.always_adapt | (jnp.array(decays) & (hyperparams.rules[0].decay != 0))
        return jnp.where(adapts & (u_norm != 0) & (p_norm != 0), p_norm / u_norm, 1)


def lamb(
    learning_rate: optax.ScalarOrSchedule,
    b1: ArrayLike = 0.9,
    b2: ArrayLike = 0.999,
    eps: ArrayLike = 1e-6,
    eps_root: ArrayLike = 0.0,
    weight_decay: optax.ScalarOrSchedule = 0.0,
    mask: Mask = None,
    *,
    bias_correction: bool = True,
    grad_averaging: bool = True,
    decoupled: bool = True,
    always_adapt: bool = True,
    max_grad_norm: ArrayLike | None = None,
    accumulate: ArrayLike | None = None,
    skip_nonfinite: bool = False,
    offload: str | Offload = "pinned",
    sharding: PyTree = None,
) -> optax.GradientTransformationExtraArgs:
    """`optax.lamb`, with its state in host memory and the options of mixed-precision LAMB.

    Between its two stages the direction waits in the gradient's buffer, in the gradient's dtype.

    Args:
      bias_correction: correct the moments for starting at zero.
      grad_averaging: weigh the gradient by `1 - b1` in the first moment, rather than by 1.
      decoupled: add the weight decay to the direction, rather than to the gradient.
      always_adapt: use the trust ratio for leaves without weight decay too.

    The other arguments are those of `adamw`.

    Example:
      >>> tx, params = jo.lamb(0.1), jnp.array([3.0, 4.0])
      >>> updates, _ = tx.update(jnp.ones(2), tx.init(params), params)
      >>> round(float(jnp.linalg.norm(updates)), 4)
      0.5
    """
    rule = adam_rule(
        b1,
        b2,
        eps,
        eps_root,
        bias_correction=checks.flag("bias_correction", bias_correction),
        grad_averaging=checks.flag("grad_averaging", grad_averaging),
    )
    ratios = _TrustRatios(checks.flag("always_adapt", always_adapt))
    passes = (
        Pass(Stage.DIRECTION, Output.DIRECTION, reads=(Role.REMAINDER,)),
        Pass(Stage.FINISH, writes=(Role.REMAINDER,), factors=ratios, flags=Flag.NONE),
    )
    return optimizer(
        OptimizerConfig(
            dataclasses.replace(rule, passes=passes),
            required_rate(learning_rate),
            decay=weight_decay,
            decoupled=checks.flag("decoupled", decoupled),
            mask=mask,
            max_grad_norm=max_grad_norm,
            accumulate=accumulate,
            skip_nonfinite=skip_nonfinite,
            offload=offload,
            sharding=sharding,
        )
    )

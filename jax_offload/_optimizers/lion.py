"""Lion: a step of one size along the sign of a blend of the gradient and its moment."""

import optax
from jax.typing import ArrayLike, DTypeLike

from jax_offload._core import checks
from jax_offload._core.abi import Struct
from jax_offload._core.types import PyTree
from jax_offload._optimizers.adam import required_rate
from jax_offload._optimizers.config import Mask, OptimizerConfig, Rule
from jax_offload._optimizers.update import optimizer
from jax_offload._state.formats import Moment
from jax_offload._state.offload import Offload

_LION = Struct("lion", "b1", "blend_gain", "b2", "m_gain")


def lion(
    learning_rate: optax.ScalarOrSchedule,
    b1: ArrayLike = 0.9,
    b2: ArrayLike = 0.99,
    mu_dtype: DTypeLike | None = None,
    weight_decay: optax.ScalarOrSchedule = 1e-3,
    mask: Mask = None,
    *,
    max_grad_norm: ArrayLike | None = None,
    accumulate: ArrayLike | None = None,
    skip_nonfinite: bool = False,
    offload: str | Offload = "pinned",
    sharding: PyTree = None,
) -> optax.GradientTransformationExtraArgs:
    """`optax.lion`, with its one moment in host memory and a float32 master for half precision.

    The keywords, and the extra arguments of `update`, are those of `adamw`.

    Example:
      >>> tx, params = jo.lion(0.25, weight_decay=0.0), jnp.ones(3)
      >>> jo.apply_gradients(tx, jnp.array([2.0, 0.0, -0.1]), tx.init(params), params)[0].tolist()
      [0.75, 1.0, 1.25]
    """
    checks.hyperparameter("b1", b1, checks.FRACTION)
    checks.hyperparameter("b2", b2, checks.FRACTION)
    fields = dict(b1=b1, blend_gain=1 - b1, b2=b2, m_gain=1 - b2)
    return optimizer(
        OptimizerConfig(
            Rule(_LION, (Moment("mu", signed=True),), lambda count: fields),
            required_rate(learning_rate),
            decay=weight_decay,
            mask=mask,
            mu_dtype=mu_dtype,
            max_grad_norm=max_grad_norm,
            accumulate=accumulate,
            skip_nonfinite=skip_nonfinite,
            offload=offload,
            sharding=sharding,
        )
    )

"""Levanter's train_lm, with AdamW's state in host memory and a streamed step.

Run it in place of `python -m levanter.main.train_lm`, with `optimizer.type: offloaded_adam`.
"""

import copy
import dataclasses
import functools
from typing import Any

import equinox as eqx
import haliax as hax
import jax
import jax.numpy as jnp
import levanter
import optax
from levanter.checkpoint import latest_checkpoint_path, load_checkpoint
from levanter.main import train_lm
from levanter.optim.config import OptimizerConfig
from levanter.trainer_state import TrainerState

import jax_offload as jo


@OptimizerConfig.register_subclass("offloaded_adam")
@dataclasses.dataclass(frozen=True)
class AdamConfig(OptimizerConfig):
    """With the defaults of Levanter's `adam`."""

    beta1: float = 0.9
    beta2: float = 0.95
    epsilon: float = 1e-8
    max_grad_norm: float | None = 1.0
    clip_by_layer: bool = False
    moments: str = "float32"

    def build(self, num_train_steps: int) -> optax.GradientTransformation:
        """Levanter logs the rate that is injected."""
        inject = optax.inject_hyperparams(self._with_rate, hyperparam_dtype=jnp.float32)
        return inject(learning_rate=self.lr_scheduler(num_train_steps))

    def _with_rate(self, learning_rate: jax.Array) -> optax.GradientTransformation:
        by_layer = self.max_grad_norm and self.clip_by_layer
        tx = jo.adamw(
            learning_rate,
            self.beta1,
            self.beta2,
            self.epsilon,
            weight_decay=self.weight_decay,
            mask=self.build_weight_decay_mask(),
            max_grad_norm=None if by_layer else self.max_grad_norm or None,
            offload=jo.Offload(moments=self.moments),
            sharding=hax.partitioning.infer_resource_partitions,
        )
        return (
            optax.chain(jo.clip_by_layer(self.max_grad_norm, layer_axes=_layer_axes), tx)
            if by_layer
            else tx
        )


def _layer_axes(model: optax.Params) -> Any:
    return jax.tree.map_with_path(
        lambda path, _: 0 if ".stacked" in jax.tree_util.keystr(path) else None, model
    )


class Trainer(levanter.trainer.Trainer):
    """Levanter's jits name device memory for every result, so the state goes round them."""

    def initial_state(self, *args: Any, **kwargs: Any) -> TrainerState:
        stateless = copy.copy(self)
        stateless.optimizer = optax.identity()
        state = super(Trainer, stateless).initial_state(*args, **kwargs)
        tx, params = self.optimizer, state.trainable_model
        opt_state = self._restored(params) if int(state.step) else tx.init(params)
        return dataclasses.replace(state, optimizer=tx, opt_state=opt_state)

    def _restored(self, params: optax.Params) -> optax.OptState:
        """Levanter loads a named array to the device, and a bare one to where its shape says."""
        cpu = jax.sharding.SingleDeviceSharding(jax.local_devices(backend="cpu")[0])
        like = jo.abstract_state(self.optimizer, params)
        bare = hax.tree_util.tree_map(lambda x: getattr(x, "array", x), like)
        bare = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=cpu), bare)
        path = latest_checkpoint_path(*self.checkpoint_load_plan()[0])
        arrays = jax.tree.leaves(load_checkpoint(bare, path, subpath="opt_state"))
        return jo.convert_state(self.optimizer, jax.tree.structure(like).unflatten(arrays), params)

    @functools.cached_property
    def _jit_train_step_fn(self) -> Any:
        return _Step(self._train_step)

    @functools.cached_property
    def _jit_train_step_fn_no_hook(self) -> Any:
        return _Step(functools.partial(self._train_step, _no_hooks=True))


class _Step:
    """Streamed and jitted. It donates the state, and not the batch."""

    def __init__(self, step: Any) -> None:
        self._jitted = eqx.filter_jit(
            lambda data, state: jo.streamed(step)(state, *data), donate="all-except-first"
        )

    def __call__(self, state: TrainerState, *data: Any) -> Any:
        return self._jitted(data, state)

    def lower(self, state: TrainerState, *data: Any) -> jax.stages.Lowered:
        return self._jitted.lower(data, state).lowered


def main(config: train_lm.TrainLmConfig) -> None:
    train_lm.Trainer = Trainer
    train_lm.main(config)


if __name__ == "__main__":
    levanter.config.main(main)()

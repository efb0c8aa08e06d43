"""MaxText's pre-training, with AdamW's state in host memory and a streamed step.

Run it in place of `python -m maxtext.trainers.pre_train.train`, with the same arguments.
"""

import functools
from typing import Any
from unittest import mock

import jax
import optax
from absl import app
from flax import nnx
from maxtext.optimizers import optimizers
from maxtext.trainers.pre_train import train
from maxtext.utils import sharding

import jax_offload as jo

CLIP_BY_LAYER: float | None = None  # a bound, in place of gradient_clipping_threshold

_get_optimizer, _train_step = optimizers.get_optimizer, train.train_step
_named_shardings = sharding.nnx_construct_named_sharding


def get_optimizer(config: Any, schedule: optax.Schedule, model: nnx.Module, **kwargs: Any) -> Any:
    """MaxText's own, with our AdamW for optax's."""
    if config.opt_type != "adamw":
        raise ValueError(f"opt_type is {config.opt_type!r}, and this file replaces only 'adamw'.")
    split = jax.tree.map(lambda p: p.sharding, nnx.state(model, nnx.Param))
    with mock.patch.object(optax, "adamw", functools.partial(jo.adamw, sharding=split)):
        tx = _get_optimizer(config, schedule, model, **kwargs)

    def axis(path: jax.tree_util.KeyPath, _: jax.Array) -> int | None:
        is_stacked = config.scan_layers and "layers']" in jax.tree_util.keystr(path)
        return config.param_scan_axis if is_stacked else None

    axes = functools.partial(jax.tree.map_with_path, axis)
    return (
        optax.chain(jo.clip_by_layer(CLIP_BY_LAYER, layer_axes=axes), tx) if CLIP_BY_LAYER else tx
    )


def named_shardings(shapes: nnx.State, mesh: jax.sharding.Mesh) -> nnx.State:
    """MaxText derives them from shapes, and leaves out the memory that a shape's type names."""

    def place(shape: jax.ShapeDtypeStruct, named: jax.NamedSharding) -> jax.NamedSharding:
        on_host = jax.typeof(shape).memory_space == jax.memory.Space.Host
        return named.with_memory_kind("pinned_host") if on_host else named

    return jax.tree.map(place, shapes, _named_shardings(shapes, mesh))


def train_step(*args: Any) -> Any:
    """The first four arguments are settings."""
    return jo.streamed(functools.partial(_train_step, *args[:4]))(*args[4:])


def install() -> None:
    jo.register_with_orbax()
    optimizers.get_optimizer, train.train_step = get_optimizer, train_step
    sharding.nnx_construct_named_sharding = named_shardings


if __name__ == "__main__":
    install()
    app.run(train.main)

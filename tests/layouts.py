"""The four usual ways to split a model over one mesh axis, "x", and a model to split."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.experimental.multihost_utils import process_allgather

import jax_offload as jo

ROWS, COLUMNS, WHOLE = ("x", None), (None, "x"), (None, None)


class Layout(NamedTuple):
    """The specs of a block's two matrices, of their state, and of the batch."""

    weights: tuple
    state: tuple
    batch: tuple


LAYOUTS = {
    "data parallel": Layout((WHOLE, WHOLE), (WHOLE, WHOLE), ROWS),
    "ZeRO-1": Layout((WHOLE, WHOLE), (ROWS, ROWS), ROWS),
    "FSDP": Layout((ROWS, ROWS), (ROWS, ROWS), ROWS),
    "tensor parallel": Layout((COLUMNS, ROWS), (COLUMNS, ROWS), WHOLE),
}


def shardings(mesh, specs, blocks=None):
    """Of that many blocks, or of a stack of them."""
    block = [jax.NamedSharding(mesh, jax.P(*[None] * (not blocks), *spec)) for spec in specs]
    return [block] * blocks if blocks else tuple(block)


def loss_on(mesh, layout):
    """Of a list of blocks, or of a pair of stacks."""
    split = layout.batch == WHOLE
    outer, inner = (
        jax.NamedSharding(mesh, jax.P(*spec)) for spec in (layout.batch, COLUMNS if split else ROWS)
    )

    def product(x, w, sharding):
        if mesh.explicit_axes:
            return jnp.dot(x, w, out_sharding=sharding)
        return jax.lax.with_sharding_constraint(x @ w, sharding)

    def block(x, w):
        return x + product(jnp.tanh(product(x, w[0], inner)), w[1], outer), None

    def loss(params, x):
        if isinstance(params, tuple):
            x, _ = jax.lax.scan(jax.checkpoint(block, prevent_cse=False), x, params)
        else:
            for w in params:
                x, _ = block(x, w)
        return jnp.mean(x * x)

    return loss


def step_of(loss, tx, way="plain", **options):
    def step(params, state, x):
        value, grads = jax.value_and_grad(loss)(params, x)
        updates, state = tx.update(grads, state, params)
        return optax.apply_updates(params, updates), state, value

    return jo.streamed(step, **options) if way == "streamed" else step


def arguments(mesh, layout, blocks=None, width=64):
    """The same weights and batch in every process."""
    rng = np.random.default_rng(0)

    def normal(shape, sharding, scale):
        whole = scale * rng.standard_normal(shape, np.float32)
        return jnp.copy(jax.make_array_from_callback(shape, sharding, lambda at: whole[at]))

    shape = (*[3] * (not blocks), width, width)
    params = jax.tree.map(
        lambda x: normal(shape, x, width**-0.5), shardings(mesh, layout.weights, blocks)
    )
    return params, normal((16, width), jax.NamedSharding(mesh, jax.P(*layout.batch)), 1)


def adamw(mesh, layout, blocks=None):
    return jo.adamw(1e-3, eps=1e-4, sharding=shardings(mesh, layout.state, blocks))


def trained(mesh, layout, way, blocks=None, width=64):
    """The weights after three steps and their losses, whole in every process."""
    (params, x), loss, losses = arguments(mesh, layout, blocks, width), loss_on(mesh, layout), []
    tx = optax.adamw(1e-3, eps=1e-4) if way == "optax" else adamw(mesh, layout, blocks)
    if way == "pipelined":
        loop = jo.pipelined(jax.value_and_grad(loss), tx)
        step, carry = loop.step, [loop.init(params)]
    else:
        step, carry = (
            jax.jit(step_of(loss, tx, way), donate_argnums=(0, 1)),
            [params, tx.init(params)],
        )
    for _ in range(3):
        *carry, value = step(*carry, x)
        losses.append(float(value))
    params = loop.flush(*carry).params if way == "pipelined" else carry[0]
    return process_allgather(params, tiled=True), np.array(losses)

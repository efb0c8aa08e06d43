"""Layouts in which a split is easily lost, or mistaken for another."""

import h100
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import assert_close
from steps import step_of, train

import jax_offload as jo

P, AxisType = jax.P, jax.sharding.AxisType
WEIGHTS = np.random.default_rng(0).normal(0, 0.2, (4, 32, 32)).astype(np.float32)
BATCHES, ADAM = WEIGHTS[:2, :8], optax.adamw(1e-2, eps=1e-3)


def cpu_mesh(shape, *kinds):
    types = tuple(getattr(AxisType, kind) for kind in kinds)
    return jax.make_mesh(shape, ("x", "y"), types, devices=jax.devices("cpu")[:4])


def forward(w, x):
    return jax.lax.scan(jax.checkpoint(lambda x, w: (jnp.tanh(x @ w), None)), x, w)[0]


def loss(w, x):
    return jnp.square(forward(w, x)).mean()


def with_a_shard_map(mesh):
    mapped = jax.shard_map(forward, mesh=mesh, in_specs=(P(), P("x")), out_specs=P("x"))
    tx = jo.adamw(1e-2, eps=1e-3, sharding=jax.NamedSharding(mesh, P()))
    step = step_of(lambda w, x: jnp.square(mapped(w, x)).mean(), tx)
    return jo.streamed(step, activations="host"), tx


def by_optax():
    w = jnp.array(WEIGHTS)
    return train(step_of(loss, ADAM), w, ADAM.init(w), BATCHES)[::2]


def test_a_scan_in_a_shard_map_in_the_loss():
    mesh = cpu_mesh((4, 1), "Auto", "Auto")
    (step, tx), w = with_a_shard_map(mesh), jax.device_put(WEIGHTS, jax.NamedSharding(mesh, P()))
    assert_close(train(step, w, tx.init(w), BATCHES)[::2], by_optax(), 1e-4)


@pytest.mark.compiled
def test_its_activations_are_parked():
    mesh = h100.mesh(2)
    (step, tx), w = with_a_shard_map(mesh), h100.shaped((8, 256, 256), on=mesh)
    x = h100.shaped((512, 256), spec=("x",), on=mesh)
    program = h100.compile(step, w, h100.state_for(tx, w), x)
    assert program.memory_analysis().host_temp_size_in_bytes == 8 * 256 * 256 * 4


def test_a_warning_says_that_no_activations_are_parked():
    tx, w = jo.adamw(0.1), [jnp.ones((64, 64))] * 2
    step = step_of(lambda w, x: jnp.tanh(jnp.tanh(x @ w[0]) @ w[1]).sum(), tx)
    with pytest.warns(jo.OffloadWarning, match="parks nothing"):
        jax.eval_shape(jo.streamed(step, activations="host"), w, tx.init(w), w[0])


def test_an_explicit_axis_of_size_one():
    sharding = jax.NamedSharding(cpu_mesh((4, 1), "Auto", "Explicit"), P(None, "x", "y"))
    tx, w = jo.adamw(1e-2, eps=1e-3, sharding=sharding), jax.device_put(WEIGHTS, sharding)
    gathered = sharding.update(spec=P())
    step = step_of(lambda w, x: loss(jax.sharding.reshard(w, gathered), x), tx)
    assert_close(train(jo.streamed(step), w, tx.init(w), BATCHES)[::2], by_optax(), 1e-4)


@pytest.mark.parametrize("offloaded", [False, True])
def test_a_loop_over_steps_keeps_the_weights_replicated_beside_a_split_state(offloaded):
    split = jax.NamedSharding(cpu_mesh((4, 1), "Auto", "Auto"), P(None, "x"))
    tx = jo.offloaded(ADAM, sharding=split) if offloaded else jo.adamw(0.1, sharding=split)
    w = jax.device_put(WEIGHTS, split.update(spec=P()))

    def steps(w, state, x):
        return jax.lax.fori_loop(0, 3, lambda _, c: step_of(loss, tx)(*c, x)[:2], (w, state))

    new, _ = jax.jit(steps)(w, tx.init(w), jax.device_put(BATCHES[0], split.update(spec=P("x"))))
    assert new.sharding.is_fully_replicated


def test_offloaded_on_host_weights_that_auto_axes_split():
    split = jax.NamedSharding(cpu_mesh((4, 1), "Auto", "Auto"), P(None, "x"))
    tx = jo.offloaded(ADAM, sharding=split)
    w = jax.device_put(WEIGHTS, split.with_memory_kind("pinned_host"))
    assert_close(
        train(jo.streamed(step_of(loss, tx)), w, tx.init(w), BATCHES)[::2], by_optax(), 1e-4
    )


@pytest.mark.parametrize("in_a_shard_map", [False, True])
def test_a_clip_whose_layers_are_on_different_devices(in_a_shard_map):
    mesh, tx = cpu_mesh((2, 2), "Explicit", "Explicit"), jo.clip_by_layer(1.0, layer_axes=0)
    grads, specs = WEIGHTS * np.float32([10, 0.01, 1, 0.01])[:, None, None], (P("x", "y"), P("x"))
    state = jax.device_get(tx.init(grads))
    expected, update = tx.update(grads, state), tx.update
    with jax.set_mesh(mesh):
        if in_a_shard_map:
            update = jax.shard_map(update, in_specs=specs, out_specs=specs)
        state = jax.device_put(state, specs[1] if in_a_shard_map else P())
        assert_close(jax.jit(update)(jax.device_put(grads, specs[0]), state), expected)


def test_host_weights_and_their_state_must_be_split_over_the_same_axes():
    mesh = cpu_mesh((2, 2), "Explicit", "Explicit")
    w = jax.device_put(WEIGHTS, jax.NamedSharding(mesh, P(None, "x"), memory_kind="pinned_host"))
    with pytest.raises(ValueError, match="Split both alike"):
        jo.adamw(0.1, sharding=jax.NamedSharding(mesh, P(None, "y"))).init(w)


def test_an_auto_axis_before_an_explicit_one_warns():
    mesh = cpu_mesh((2, 2), "Auto", "Explicit")
    tx = jo.adamw(0.1, sharding=jax.NamedSharding(mesh, P(None, ("x", "y"))))
    with pytest.warns(jo.OffloadWarning, match="Name the Explicit axes first"):
        tx.init(jax.device_put(WEIGHTS, jax.NamedSharding(mesh, P())))


@pytest.mark.parametrize("kind", ["Auto", "Explicit"])
def test_a_split_state_in_a_streamed_conditional(kind):
    mesh, w = cpu_mesh((4, 1), kind, kind), jnp.array(WEIGHTS)
    inputs = WEIGHTS[:3, :8] * np.float32([1, np.nan, 1])[:, None, None]
    theirs = optax.apply_if_finite(ADAM, 3)
    expected = train(step_of(loss, theirs), w, theirs.init(w), inputs)[0]
    split = jax.NamedSharding(mesh, P(None, "x"))
    tx = optax.apply_if_finite(jo.adamw(1e-2, eps=1e-3, sharding=split), 3)
    w = jax.device_put(WEIGHTS, jax.NamedSharding(mesh, P()))
    with jax.set_mesh(mesh):
        actual = train(jo.streamed(step_of(loss, tx)), w, tx.init(w), inputs)[0]
    assert_close(actual, expected, 1e-4)


@pytest.mark.compiled
def test_a_split_state_in_a_conditional_warns():
    w = h100.shaped((64, 64), spec=("x",), on=h100.mesh(2))
    tx = optax.apply_if_finite(jo.adamw(0.1, sharding=w.sharding), 3)
    with pytest.warns(jo.OffloadWarning, match="every device would pin the whole state"):
        jax.jit(tx.update, donate_argnums=1).lower(w, h100.state_for(tx, w), w)

"""Flax Linen, Flax NNX and Equinox, each with sharding metadata and a frozen weight."""

import functools

import equinox as eqx
import flax.linen as nn
import h100
import jax
import jax.numpy as jnp
import optax
import pytest
from flax import nnx
from flax.training.train_state import TrainState
from helpers import assert_close, assert_offloaded, random_tree
from jax.sharding import AxisType

import jax_offload as jo

pytestmark = pytest.mark.slow

X = random_tree(0, {"x": (8, 48)})["x"]
SPLIT = (None, "x")


def loss_of(y):
    return jnp.mean((y - 1) ** 2)


class Linen:
    """`make(params)` gives the optimizer. `arrays` is all that a step takes and gives."""

    def __init__(self, make, mesh):
        dense = nn.Dense(64, kernel_init=nn.with_partitioning(nn.initializers.normal(), SPLIT))
        model = nn.Sequential([dense, nn.tanh, nn.Dense(32)])
        params = model.init(jax.random.key(0), X)["params"]
        params = jax.device_put(params, nn.get_sharding(params, mesh))
        labels = {"layers_0": "trained", "layers_2": "frozen"}
        tx = optax.partition({"trained": make(params), "frozen": optax.set_to_zero()}, labels)
        self.arrays = TrainState.create(apply_fn=model.apply, params=params, tx=tx)
        self.tx, self.jitted = tx, jax.jit(self.pure_step, donate_argnums=0)

    @staticmethod
    def pure_step(state):
        grads = jax.grad(lambda p: loss_of(state.apply_fn({"params": p}, X)))(state.params)
        return state.apply_gradients(grads=grads)

    def step(self):
        self.arrays = self.jitted(self.arrays)

    def parts(self):
        return self.arrays.params, self.arrays.opt_state


class Nnx:
    trained = nnx.All(nnx.Param, nnx.PathContains(0))

    def __init__(self, make, mesh):
        rngs, init = nnx.Rngs(0), nnx.with_partitioning(nn.initializers.normal(), SPLIT)
        model = nnx.Sequential(
            nnx.Linear(48, 64, kernel_init=init, rngs=rngs), jnp.tanh, nnx.Linear(64, 32, rngs=rngs)
        )
        self.tx = make(nnx.state(model, self.trained))
        self.graph, self.arrays = nnx.split(
            (model, nnx.Optimizer(model, self.tx, wrt=self.trained))
        )
        self.jitted = nnx.jit(self.update, donate_argnums=(0, 1))

    def update(self, model, optimizer):
        grads = nnx.grad(lambda m: loss_of(m(X)), argnums=nnx.DiffState(0, self.trained))(model)
        optimizer.update(model, grads)

    def pure_step(self, arrays):
        self.update(*(pair := nnx.merge(self.graph, arrays)))
        return nnx.state(pair)

    def step(self):
        self.jitted(*(pair := nnx.merge(self.graph, self.arrays)))
        self.arrays = nnx.state(pair)

    def parts(self):
        model, optimizer = nnx.merge(self.graph, self.arrays)
        return nnx.state(model, self.trained), optimizer.opt_state


class Equinox:
    def __init__(self, make, mesh):
        model = eqx.nn.MLP(48, 32, 64, 1, jnp.tanh, key=jax.random.key(0))
        params, self.rest = eqx.partition(model, lambda x: eqx.is_array(x) and len(x) == 64)
        self.rest = jax.device_get(self.rest)
        params = eqx.filter_shard(params, jax.NamedSharding(mesh, jax.P("x")))
        self.tx = make(params)
        self.arrays = params, self.tx.init(params)
        self.jitted = eqx.filter_jit(self.pure_step, donate="all")

    def pure_step(self, arrays):
        params, state = arrays
        grads = eqx.filter_grad(lambda p: loss_of(jax.vmap(eqx.combine(p, self.rest))(X)))(params)
        updates, state = self.tx.update(grads, state, params)
        return eqx.apply_updates(params, updates), state

    step = Linen.step

    def parts(self):
        return self.arrays


FRAMEWORKS = pytest.mark.parametrize("framework", [Linen, Nnx, Equinox])


def ours(params, **options):
    return jo.adamw(1e-2, sharding=jax.tree.map(lambda p: p.sharding, params), **options)


def trained(framework, make, devices, kind=AxisType.Auto):
    mesh = jax.make_mesh((len(devices),), ("x",), (kind,), devices=devices)
    with jax.set_mesh(mesh):
        run = framework(make, mesh)
        for _ in range(4):
            run.step()
    return run


@FRAMEWORKS
@pytest.mark.parametrize("count", [1, 8])
def test_training_follows_optax(framework, count):
    devices = jax.devices()[:1] if count == 1 else jax.devices("cpu")
    with jax.default_device(devices[0]):
        params, state = trained(framework, ours, devices).parts()
        theirs = trained(framework, lambda _: optax.adamw(1e-2), devices)
    assert_close(params, theirs.parts()[0])
    assert int(jo.metrics(state).count) == 4
    moments = [x for x in jax.tree.leaves(state) if x.ndim == 2]
    assert [x.addressable_shards[0].data.size for x in moments] == [48 * 64 // count] * 2
    if count == 1:
        assert_offloaded(state)


@FRAMEWORKS
def test_their_states_convert_and_give_master_weights(framework):
    run = trained(framework, lambda _: optax.adamw(1e-2), jax.devices()[:1])
    mine = trained(framework, ours, jax.devices()[:1])
    params, state = run.parts()
    taken_over = jo.convert_state(mine.tx, state, params)
    assert_offloaded(taken_over)
    handed_back = jo.convert_state(run.tx, mine.parts()[1], params)
    assert_close(*map(jax.tree.leaves, (handed_back, state)), tolerance=1e-4)
    half = jax.tree.map(lambda p: p.astype(jnp.bfloat16), params)
    assert_close(jo.master_params(jo.convert_state(mine.tx, state, half), half), params, 1e-2)


def test_a_converted_state_goes_back_into_an_nnx_optimizer():
    run = trained(Nnx, ours, jax.devices()[:1])
    with jax.set_mesh(jax.make_mesh((1,), ("x",), (AxisType.Auto,))):
        fresh = Nnx(ours, None)
        params, state = fresh.parts()
        converted = jo.convert_state(run.tx, jax.device_get(run.parts()[1]), params)
        nnx.update(state, nnx.state(converted))
    assert_close(jax.tree.leaves(state), jax.tree.leaves(run.parts()[1]), tolerance=0)
    assert_offloaded(state)


def test_an_equinox_model_need_not_be_filtered_for_update():
    model = eqx.nn.MLP(48, 2, 64, 1, key=jax.random.key(0))
    grads = eqx.filter(model, eqx.is_array)
    ours, theirs = (
        tx.update(grads, tx.init(grads), model)[0] for tx in (jo.adamw(1), optax.adamw(1))
    )
    assert_close(ours, theirs)


def test_nnx_variables_may_reach_update_and_come_back():
    params, tx = nnx.state(nnx.Linear(48, 64, rngs=nnx.Rngs(0))), jo.adamw(1e-2)
    assert not any(
        isinstance(x, nnx.Variable)
        for x in jax.tree.leaves(tx.init(params), lambda x: isinstance(x, nnx.Variable))
    )
    theirs = optax.adamw(1e-2)
    step = jax.jit(functools.partial(jo.apply_gradients, tx), donate_argnums=1)
    new, _ = step(params, tx.init(params), params)
    assert_close(
        new, optax.apply_updates(params, theirs.update(params, theirs.init(params), params)[0])
    )


@pytest.mark.compiled
@FRAMEWORKS
def test_the_state_stays_in_host_memory_on_two_h100s(framework, capfd):
    cpus, gpus = (
        jax.make_mesh((2,), ("x",), (AxisType.Auto,), devices=jax.devices("cpu")[:2]),
        h100.mesh(2),
    )

    def on_gpus(x):
        shaped = h100.shaped(
            x.shape, x.dtype, getattr(getattr(x, "sharding", None), "spec", ()), gpus
        )
        return h100.on_host(shaped) if x.dtype.kind == "u" and x.size > 1024 else shaped

    with jax.default_device(cpus.devices[0]), jax.set_mesh(cpus):
        arrays = jax.tree.leaves(framework(ours, cpus).arrays)
        run = framework(
            lambda p: optax.GradientTransformation(
                ours(p).init, ours(jax.tree.map(on_gpus, p)).update
            ),
            cpus,
        )
    arrays = jax.tree.structure(run.arrays).unflatten([on_gpus(jnp.asarray(x)) for x in arrays])
    with jax.sharding.use_abstract_mesh(gpus.abstract_mesh):
        h100.assert_in_place(h100.compile(run.pure_step, arrays, donate=0), arrays)
    assert capfd.readouterr().err == ""


@pytest.mark.parametrize("wraps", [False, True], ids=["adamw", "offloaded"])
@pytest.mark.parametrize("traced", [False, True], ids=["eager", "traced"])
def test_nnx_gives_the_state_its_own_partition_specs(traced, wraps):
    mesh = jax.make_mesh((8,), ("x",), (AxisType.Auto,), devices=jax.devices("cpu"))
    split = jax.NamedSharding(mesh, jax.P("x"))  # ZeRO-1, of which the parameters say nothing
    tx = jo.offloaded(optax.adamw(0.1), sharding=split) if wraps else jo.adamw(0.1, sharding=split)

    def constrained():
        model = nnx.Linear(48, 64, use_bias=False, rngs=nnx.Rngs(0))
        state = nnx.state(nnx.Optimizer(model, tx, wrt=nnx.Param))
        return jax.lax.with_sharding_constraint(state, nnx.get_partition_spec(state))

    with jax.default_device(mesh.devices[0]), jax.set_mesh(mesh):
        state = jax.jit(constrained)() if traced else constrained()
        bare = tx.init(nnx.state(nnx.Linear(48, 64, use_bias=False, rngs=nnx.Rngs(0))))
    moments = [x for x in jax.tree.leaves(state) if x.ndim]
    assert [x.addressable_shards[0].data.shape for x in moments] == [(6, 64)] * 2
    assert "Variable" not in str(jax.tree.structure(bare))


def test_explain_reads_what_nnx_and_equinox_compile():
    tx, params = jo.adamw(0.1), jnp.ones(4096)

    def step(params, state):
        return jo.apply_gradients(tx, 2 * params, state, params)

    for jitted in (nnx.jit(step, donate_argnums=(0, 1)), eqx.filter_jit(step, donate="all")):
        assert jo.explain(jitted.lower(params, tx.init(params)).compile()).in_place


def test_the_shares_of_clip_by_layer_do_not_take_their_parameters_specs():
    params = {"layers": nn.Partitioned(jnp.ones((4, 8, 8)), (None, "x", None))}
    clip = jo.clip_by_layer(4.0, layer_axes=0)
    updates, state = clip.update(params, clip.init(params))
    assert nn.get_partition_spec(state).shares == {"layers": jax.P()}
    assert_close(updates, jax.tree.map(lambda x: x / 4, params))

"""`jit` as users call it."""

import functools
import pickle
import re
from unittest import mock

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from budgets import copied, limits, memory_for
from flax import nnx
from flax.training.train_state import TrainState
from helpers import ON_GPU, assert_close, benchmark_module, beside_the_workspace, on_host

import jax_offload as jo
from jax_offload._schedule import aliases

DEPTH, WIDTH = 4, 64
X = np.random.default_rng(0).standard_normal((4, 32, WIDTH), np.float32)
OURS, THEIRS = (make(1e-2, eps=1e-3) for make in (jo.adamw, optax.adamw))
DONATION = dict(donate_argnums=(0, 1))


def shaped(*shape):
    return jax.ShapeDtypeStruct(shape, jnp.float32)


def init_weights(key):
    shapes = {"up": (WIDTH, 4 * WIDTH), "down": (4 * WIDTH, WIDTH)}
    keys = jax.random.split(key, (DEPTH, 2))
    return [
        {
            name: 0.1 * jax.random.normal(k, shapes[name])
            for name, k in zip(shapes, pair, strict=True)
        }
        for pair in keys
    ]


def init(key, tx=OURS):
    params = init_weights(key)
    return params, tx.init(params)


def loss(params, x):
    for w in params:
        x = x + jnp.tanh(x @ w["up"]) @ w["down"]
    return jnp.square(x).mean()


def step_of(tx):
    def train_step(params, state, x):
        value, grads = jax.value_and_grad(loss)(params, x)
        updates, state = tx.update(grads, state, params)
        return optax.apply_updates(params, updates), state, value

    return train_step


KEY, STEP = jax.random.key(0), step_of(OURS)


def tight(step, *args, share=0.05, **options):
    return jo.jit(step, memory=memory_for(share, step, args, **options), **options)


def trained(step, params, state, batches=(X, X[::-1])):
    for x in batches:
        params, state, value = step(params, state, x)
    return params, value


@functools.cache
def by_optax():
    return trained(jax.jit(step_of(THEIRS)), *init(KEY, THEIRS))


def test_a_model_that_is_made_in_its_places_trains_as_with_optax_and_compiles_once():
    traces = []

    def counting(*args):
        traces.append(None)
        return STEP(*args)

    shapes = jax.eval_shape(init, KEY)
    step = tight(counting, *shapes, X, **DONATION)
    traces.clear()
    schedule = step.plan(*shapes, X)
    assert (
        schedule.host_bytes > sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(shapes[1])) / 2
    )
    assert "optimizer state" in repr(schedule) and "<table>" in schedule._repr_html_()
    params, state = schedule.create(init, KEY)
    assert_close(params, init_weights(KEY), 1e-6)
    kinds = jax.tree.map(lambda x: x.sharding.memory_kind, (params, state))
    assert kinds == jax.tree.map(lambda x: x.sharding.memory_kind, schedule.shapes[:2])
    actual = trained(step, params, state)
    assert_close(actual, by_optax(), 1e-4)
    assert jax.tree.map(lambda x: x.sharding.memory_kind, actual[0]) == kinds[0]
    assert len(traces) == 1 and jax.tree.leaves(params)[0].is_deleted()


@pytest.mark.parametrize("make_key", [jax.random.key, jax.random.PRNGKey])
def test_create_draws_the_weights_of_init_from_keys_that_it_derives_itself(make_key):
    def init():
        keys = (jax.random.fold_in(make_key(seed), 7) for seed in range(DEPTH))
        return [init_weights(key)[seed] for seed, key in enumerate(keys)]

    schedule = jo.jit(loss).plan(jax.eval_shape(init), X)
    assert_close(schedule.create(init), init(), 1e-6)


def test_the_shapes_are_a_target_for_orbax(tmp_path):
    args = init(KEY)
    step, checkpointer = tight(STEP, *args, X, **DONATION), ocp.StandardCheckpointer()
    checkpointer.save(tmp_path / "run", args)
    checkpointer.wait_until_finished()
    restored = checkpointer.restore(tmp_path / "run", step.plan(*args, X).shapes[:2])
    assert_close(trained(step, *restored), by_optax(), 1e-4)


def test_if_nothing_fits_it_says_how_much_would_and_nothing_is_donated():
    args = *init(KEY), X
    with pytest.raises(MemoryError, match=r"fit in 100 kB .* at least .* more") as raised:
        jo.jit(STEP, memory="100kB", **DONATION)(*args)
    assert not any(x.is_deleted() for x in jax.tree.leaves(args[:2]))
    assert pickle.loads(pickle.dumps(raised.value)).args == raised.value.args


@pytest.mark.slow
def test_if_the_host_is_short_it_says_so(monkeypatch):
    params = [{"up": shaped(2048, 8192), "down": shaped(8192, 2048)}] * 24
    args = params, jax.eval_shape(OURS.init, params), shaped(64, 1024, 2048)

    def plan(**sizes):
        return jo.jit(STEP, memory="4.4GB", **sizes, **DONATION).plan(*args, hardware="H100")

    with pytest.raises(MemoryError, match=r"would fit with .* GB of host memory.*int8"):
        plan(host_memory="200MB")
    assert plan(host_memory="40GB").host_bytes <= 40e9
    monkeypatch.setenv("XLA_PJRT_GPU_HOST_MEMORY_LIMIT_GB", "0")
    with pytest.raises(MemoryError, match=r"would fit with XLA_PJRT_GPU_HOST_MEMORY_LIMIT_GB=\d"):
        plan()


@pytest.mark.slow
def test_when_both_memories_are_full_only_some_layers_inputs_are_kept():
    x = np.random.default_rng(0).standard_normal((16, 1024, WIDTH), np.float32)
    layers = [w for key in jax.random.split(KEY, 4) for w in init_weights(key)]
    params = jax.tree.map(lambda w: 0.3 * w, layers)
    expected = trained(jax.jit(step_of(THEIRS)), params, THEIRS.init(params), [x, x])
    step = jo.jit(
        STEP, memory=beside_the_workspace(7 * x.nbytes / 1e6), host_memory=5 * x.nbytes, **DONATION
    )
    assert_close(trained(step, params, OURS.init(params), [x, x]), expected, 1e-4)


@pytest.mark.slow
def test_a_step_leaves_part_of_the_pinned_pool_to_xlas_own_copies(monkeypatch):
    """Each layer's input takes 1 GiB, so that the pool could be filled to its last byte."""
    params = [{"up": shaped(256, 256), "down": shaped(256, 256)}] * 12
    args = params, jax.eval_shape(OURS.init, params), shaped(1024, 1024, 256)

    def plan(limit):
        monkeypatch.setenv("XLA_PJRT_GPU_HOST_MEMORY_LIMIT_GB", str(limit))
        return jo.jit(STEP, memory="8GB", **DONATION).plan(*args, hardware="H100")

    def parked(schedule):
        return float(re.search(r"parked on the host +(\S+) GB", repr(schedule))[1]) * 1e9 / 2**30

    assert parked(plan(64)) > 4.1 > parked(plan(8))


def test_more_memory_never_plans_a_slower_step_and_with_enough_nothing_moves():
    args = *jax.eval_shape(init, KEY), shaped(64, 1024, WIDTH)

    def planned(memory):
        return jo.jit(STEP, memory=memory, **DONATION).plan(*args, hardware="H100")

    roomy = planned("80GB")
    assert roomy.host_bytes == 0 and " 0% of the products" in repr(roomy)
    with pytest.raises(MemoryError) as raised:
        planned("1MB")
    budgets = np.geomspace(raised.value.least_bytes + 1, roomy.device_bytes + 1, 12).astype(int)
    schedules = [planned(int(x)) for x in budgets]
    assert all(x.device_bytes <= budget for x, budget in zip(schedules, budgets, strict=True))
    seconds = [x.step_seconds for x in schedules]
    assert seconds == sorted(seconds, reverse=True) and seconds[0] > seconds[-1]


def test_another_shape_of_batch_keeps_the_places_unless_it_cannot_fit():
    args = jax.eval_shape(init, KEY)
    step = tight(STEP, *args, X, share=0.5, **DONATION)
    first, smaller = step.plan(*args, X), step.plan(*args, X[:1])
    assert smaller.shapes[:2] == first.shapes[:2]
    assert smaller.host_bytes > jo.jit(STEP, memory="1GB", **DONATION).plan(*args, X[:1]).host_bytes


def test_static_arguments_names_numbers_and_other_leaves():
    def function(x, scale, *, power, how):
        return {"y": how["function"](x * scale) ** power, "name": how["name"], "count": 3}

    step = jo.jit(function, static_argnames="power", donate_argnames="x")
    for scale, power, name in (2.0, 2, "a"), (3.0, 2, "a"), (3.0, 3, "a"), (3.0, 3, "b"):
        x = jnp.ones(3)
        result = step(scale=scale, x=x, power=power, how={"function": jnp.abs, "name": name})
        assert (result["y"].tolist(), result["name"]) == ([scale**power] * 3, name)
        assert isinstance(result["count"], jax.Array) and x.is_deleted()
    assert len(step._programs) == 3


def test_lower_gives_what_explain_reads_and_what_can_be_called():
    args = *init(KEY), X
    step = jo.jit(STEP, memory="1GB", **DONATION)
    compiled = step.lower(*args).compile()
    assert jo.explain(compiled).in_place
    if not ON_GPU:  # where the state has to move first
        assert_close(compiled(*copied(args))[2], loss(args[0], X))


def test_a_function_with_no_gradient_reads_host_weights_where_they_are():
    params = init_weights(KEY)
    there = on_host(params)
    assert_close(tight(loss, there, X)(there, X), loss(params, X))
    assert all(x.sharding.memory_kind == "pinned_host" for x in jax.tree.leaves(there))


def test_inside_another_transformation():
    params = init_weights(KEY)
    actual = jax.jit(jax.vmap(jo.jit(loss, memory="1GB"), (None, 0)))(params, X)
    assert_close(actual, jax.vmap(loss, (None, 0))(params, X))
    assert_close(jax.grad(jo.jit(loss))(params, X), jax.grad(loss)(params, X))
    assert_close(jax.jit(lambda p: jo.jit(lambda x: loss(p, x))(X))(params), loss(params, X))


def test_a_change_of_settings_traces_again():
    step = jo.jit(lambda x: x + jnp.ones(()).dtype.itemsize)
    assert step(np.float32(0)) == 4
    with jax.enable_x64():
        assert step(np.float32(0)) == 8


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        (dict(memory=80), ValueError, "80GB"),
        (dict(host_memory="a lot"), ValueError, "host_memory"),
        (dict(donate=True), TypeError, "donate"),
    ],
)
def test_bad_options(options, error, words):
    with pytest.raises(error, match=words):
        jo.jit(STEP, **options)


def test_create_names_an_array_that_the_step_does_not_take():
    schedule = jo.jit(loss).plan(jax.eval_shape(init_weights, KEY), X, hardware="H100")
    with pytest.raises(ValueError, match=r"result\[0\]\['down'\] is float16"):
        schedule.create(lambda: jax.tree.map(jnp.float16, init_weights(KEY)))


class Block(nnx.Module):
    def __init__(self, rngs):
        self.up, self.down = nnx.Linear(WIDTH, 128, rngs=rngs), nnx.Linear(128, WIDTH, rngs=rngs)
        self.norm, self.dropout = nnx.BatchNorm(128, rngs=rngs), nnx.Dropout(0.1, rngs=rngs)

    def __call__(self, x):
        return x + self.down(self.dropout(nnx.gelu(self.norm(self.up(x)))))


def test_nnx_objects_are_updated_for_the_caller():
    def make(tx):
        rngs = nnx.Rngs(0)
        model = nnx.Sequential(*(Block(rngs) for _ in range(3)))
        return model, nnx.Optimizer(model, tx, wrt=nnx.Param)

    def train_step(model, optimizer, x):
        value, grads = nnx.value_and_grad(lambda model: jnp.square(model(x)).mean())(model)
        optimizer.update(model, grads)
        return value

    def run(step, evaluate, model, optimizer):
        values = [step(model, optimizer, X) for _ in range(2)]
        return values, evaluate(model, X), nnx.state(model, (nnx.Param, nnx.BatchStat))

    shapes = nnx.eval_shape(lambda: make(OURS))
    step = tight(train_step, *shapes, X, **DONATION)
    objects = step.plan(*shapes, X).create(lambda: make(OURS))
    actual = run(step, jo.jit(lambda model, x: model(x)), *objects)
    expected = run(nnx.jit(train_step), nnx.jit(lambda model, x: model(x)), *make(THEIRS))
    assert_close(actual[:2], expected[:2], 1e-4)
    assert_close(actual[2].layers[2].norm, expected[2].layers[2].norm, 1e-3)


def test_an_nnx_state_that_is_returned_anew():
    def train_step(params, state, x):
        plain = jax.tree.map(lambda w: w[...], params, is_leaf=lambda w: isinstance(w, nnx.Param))
        plain, state, value = STEP(plain, state, x)
        return jax.tree.map(nnx.Param, plain), state, value

    params, state = init(KEY)
    params = jax.tree.map(nnx.Param, params)
    actual = trained(tight(train_step, params, state, X, **DONATION), params, state)
    assert_close(jax.tree.leaves(actual), jax.tree.leaves(by_optax()), 1e-4)


@pytest.mark.slow
def test_linen():
    model = nn.Sequential([x for _ in range(3) for x in (nn.Dense(128), nn.LayerNorm(), nn.gelu)])

    def train_step(state, x):
        grads = jax.grad(lambda p: jnp.sin(state.apply_fn({"params": p}, x)).mean())(state.params)
        return state.apply_gradients(grads=grads)

    def new(tx):
        return TrainState.create(apply_fn=model.apply, params=model.init(KEY, X)["params"], tx=tx)

    step, plain = tight(train_step, new(OURS), X, donate_argnums=0), jax.jit(train_step)
    assert_close(step(step(new(OURS), X), X).params, plain(plain(new(THEIRS), X), X).params, 1e-4)


@pytest.mark.slow
def test_equinox():
    def run(wrap, tx):
        def train_step(model, state, x):
            def loss(model):
                return jnp.square(jax.vmap(lambda x: model(x, key=KEY))(x)).mean()

            grads = eqx.filter_grad(loss)(model)
            updates, state = tx.update(grads, state, eqx.filter(model, eqx.is_array))
            return eqx.apply_updates(model, updates), state

        model = eqx.nn.Sequential([eqx.nn.MLP(WIDTH, WIDTH, 128, 3, key=KEY), eqx.nn.Dropout(0.1)])
        carry = model, tx.init(eqx.filter(model, eqx.is_array))
        step = wrap(train_step, *carry, X[0])
        return jax.tree.leaves(eqx.filter(step(*step(*carry, X[0]), X[1])[0], eqx.is_array))

    expected = run(lambda step, *_: eqx.filter_jit(step), THEIRS)
    assert_close(run(functools.partial(tight, **DONATION), OURS), expected, 1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["Auto", "Explicit"])
def test_on_a_mesh_the_budget_is_for_each_device(kind):
    types = (getattr(jax.sharding.AxisType, kind),)
    mesh = jax.make_mesh((4,), ("x",), types, devices=jax.devices("cpu")[:4])
    split, whole = (jax.NamedSharding(mesh, spec) for spec in (jax.P("x"), jax.P()))
    tx = jo.adamw(1e-2, eps=1e-3, sharding=split)

    def train_step(params, state, x):
        gathered = lambda p: p if kind == "Auto" else jax.sharding.reshard(p, whole)  # noqa: E731
        value, grads = jax.value_and_grad(lambda p: loss(gathered(p), x))(params)
        return *jo.apply_gradients(tx, grads, state, params), value

    params, batches = jax.device_put((init_weights(KEY), (X, X[::-1])), split)
    args = params, tx.init(params), batches[0]
    if not ON_GPU:
        on_one = limits(STEP, (*init(KEY), X), **DONATION)
        assert limits(train_step, args, **DONATION)[1] < 0.5 * on_one[1]
    actual = trained(tight(train_step, *args, **DONATION), *args[:2], batches)
    assert_close(actual, by_optax(), 1e-4)
    assert all(x.sharding.is_equivalent_to(split, 2) for x in jax.tree.leaves(actual[0]))


@pytest.mark.slow
def test_a_loop_over_steps_gets_what_is_left_of_the_budget():
    def steps(params, state, xs):
        def one(carry, x):
            *carry, value = step_of(THEIRS)(*carry, x)
            return tuple(carry), value

        (params, state), values = jax.lax.scan(one, (params, state), xs)
        return params, state, values[-1]

    args = *init(KEY, THEIRS), np.stack([X, X[::-1]])
    memory = memory_for(0.5, step_of(THEIRS), (*args[:2], X), **DONATION)
    assert_close(jo.jit(steps, memory=memory, **DONATION)(*args)[::2], by_optax(), 1e-4)


@pytest.mark.slow
def test_a_language_model_whose_one_long_row_is_tiled_has_the_plain_steps_numbers():
    module = benchmark_module("unchanged")
    case = module.Case("", "", model=module.Llama(2048, 256, 2, 1, 1024, 512, "xla"))
    params = jax.tree.map(jnp.float32, case.model.init_as_list())
    row = np.random.default_rng(0).integers(0, 2048, (1, 513), np.int32)
    step = tight(case.value_and_grad, params, row)
    assert re.search("loops over tiles +[1-9]", repr(step.plan(params, row)))
    assert_close(step(params, row), jax.jit(case.value_and_grad)(params, row), 1e-4)


def test_with_only_options_it_is_a_decorator_that_keeps_them():
    @jo.jit(static_argnums=1)
    def repeat(x, times):
        return jnp.tile(x, times)

    assert repeat(jnp.arange(2), 2).tolist() == [0, 1, 0, 1]
    with pytest.raises(MemoryError, match="fit in 10 kB"):
        jo.jit(memory="10kB")(loss).plan(init_weights(jax.random.key(0)), X[0])


def test_a_step_may_mark_an_array_as_reduced():
    def step(w, x):
        grad = jax.grad(lambda w: (x @ w).sum())(jax.reshard(w, jax.P(reduced={"x"})))
        return jax.reshard(grad, jax.P())

    devices = jax.devices()[:2]
    mesh = jax.make_mesh(
        (len(devices),), ("x",), (jax.sharding.AxisType.Explicit,), devices=devices
    )
    with jax.set_mesh(mesh):
        args = jax.device_put((X[0].T, X[1]), (jax.P(), jax.P("x")))
        assert_close(jo.jit(step)(*args), X[1].sum(0)[:, None] * np.ones(32), 1e-2)


def test_mixed_precision_has_the_plain_steps_gradients_with_its_casts_saved():
    def gradient(params, x):
        def mixed(params):
            return loss(optax.tree.cast(params, "bfloat16"), x.astype("bfloat16"))

        return jax.grad(mixed)(params)

    params, step = init_weights(jax.random.key(0)), jo.jit(gradient, memory="1GB")
    assert_close(step(params, X), jax.jit(gradient)(params, X), 2e-2)
    casts = re.findall(r"convert .*xf32>\) -> tensor<64x256xbf16>", step.lower(params, X).as_text())
    assert len(casts) == DEPTH


def test_a_global_norm_does_not_make_planning_pair_every_small_array_with_every_other():
    def step(xs):
        norm = jnp.sqrt(sum(jnp.sum(x * x) for x in xs))
        return [x / norm for x in xs]

    with mock.patch.object(aliases, "matched", wraps=aliases.matched) as matched:
        results = jo.jit(step, memory="1GB", donate_argnums=0)([jnp.ones(1) for _ in range(16)])
    assert_close(results, [np.float32([0.25])] * 16)
    assert {len(x.args[0]) for x in matched.call_args_list} == {16}

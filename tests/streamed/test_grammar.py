"""Random steps against their plain selves.

The first kind has operations that only look independent by layer. Every axis has the same length,
so that no mistake of one for another shows in a shape. The second kind is put together as trainers
do it, and runs on the simulator, or on the GPU if there is one.
"""

import contextlib
import functools
import re
import warnings

import h100
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from helpers import ON_GPU, assert_close, simulated
from hypothesis import given, settings
from hypothesis import strategies as st
from operations import OPERATIONS, axes, chains, ramp, run
from steps import (
    LAYER_AXES,
    MODELS,
    SAVING,
    assert_same_run,
    batches,
    compiled,
    train,
    with_host_layers,
)

import jax_offload as jo

N = 4


def make_step(before, after, moment, scans, remat):
    def layer(x, w):
        return jnp.tanh(x @ w[0]) + x @ w[1], jnp.sum(x * w[0])

    def loss(params, x):
        a, b = params
        stacks, total = (run(before, a, b), b), 0
        for axis, reverse in scans:
            xs = [jnp.moveaxis(w, axis, 0) for w in stacks]
            x, ys = jax.lax.scan(jax.checkpoint(layer) if remat else layer, x, xs, reverse=reverse)
            total += 0.1 * ys @ ramp(N)
        return jnp.mean(x * x) + total

    def step(params, momentum, x):
        value, (da, db) = jax.value_and_grad(loss)(params, x)
        (a, b), update = params, run(after, da, db)
        momentum = 0.9 * run(moment, momentum, a) + update
        logged = value, jnp.sum(update**2), jnp.abs(db).max((1, 2)), momentum.sum(0), a.min()
        return (a - 0.1 * momentum, b - 0.1 * db), momentum, logged

    return step


def check(step, **options):
    rng = np.random.default_rng(0)
    a, b, momentum = 0.3 * rng.standard_normal((3, N, N, N), np.float32)
    arguments = (a, b), momentum, rng.standard_normal((N, N), np.float32)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*(could move|parks) nothing")
        actual = jax.jit(jo.streamed(step, **options))(*arguments)
    expected = jax.jit(step)(*arguments)
    # Some chains give zeros, of which the two orders of a sum leave different errors.
    assert_close(*(jax.tree.map(lambda x: np.append(x, 0.1), x) for x in (actual, expected)), 1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("name", OPERATIONS)
def test_each_operation_along_the_layers(name):
    check(make_step([], [(name, 0)], [(name, 0)], [(0, False)], True))


@pytest.mark.slow
@settings(max_examples=25)
@given(
    before=chains,
    after=chains,
    moment=chains,
    scans=st.lists(st.tuples(axes, st.booleans()), min_size=1, max_size=2),
    remat=st.booleans(),
    gradients=st.sampled_from(["keep", "recompute"]),
    activations=st.sampled_from(["device", "host"]),
)
def test_any_step(before, after, moment, scans, remat, **options):
    check(make_step(before, after, moment, scans, remat), **options)


def adamw(**arguments):
    return jo.adamw(1e-2, eps=1e-3, **arguments)


OPTIMIZERS = {
    "adamw": adamw(),
    "clipped": adamw(max_grad_norm=0.1),
    "accumulating": adamw(accumulate=2),
    "a clipped mean": adamw(accumulate=2, max_grad_norm=0.1),
    "checking": adamw(skip_nonfinite=True),
    "amsgrad on host threads": adamw(amsgrad=True, offload="cpu"),
    "lion": jo.lion(1e-3),
    "lamb": jo.lamb(1e-2, eps=1e-3),
    "a later link": optax.chain(jo.scale_by_adam(eps=1e-3), optax.scale(-1e-2)),
    "injected": optax.inject_hyperparams(jo.adam)(optax.linear_schedule(1e-2, 0, 9), eps=1e-3),
    "optax's own": optax.sgd(0.1, momentum=0.9),
    "offloaded": jo.offloaded(optax.sgd(0.1, momentum=0.9)),
}
WRAPPERS = {
    "MultiSteps": lambda tx: optax.MultiSteps(tx, 2).gradient_transformation(),
    "apply_if_finite": lambda tx: optax.apply_if_finite(tx, 3),
    "a global clip": lambda tx: optax.chain(optax.clip_by_global_norm(0.1), tx),
    "a clip by layer": lambda tx: optax.chain(jo.clip_by_layer(0.1, layer_axes=LAYER_AXES), tx),
    "partition": lambda tx: optax.partition(
        {0: tx, 1: optax.sgd(0.1, momentum=0.9)}, {"embed": 1, "head": 1, "layers": 0}
    ),
}


def once(step, loss):
    return step


def unless_odd(step, loss):
    def skipping(params, state, tokens):
        *new, value = step(params, state, tokens)
        return *optax.tree.where(tokens[0] % 2 == 1, [params, state], new), value

    return skipping


def twice_in_a_loop(step, loss):
    def steps(params, state, tokens):
        def body(i, carry):
            return step(*carry[:2], jnp.roll(tokens, i))

        return jax.lax.fori_loop(0, 2, body, (params, state, jnp.float32(0)))

    return steps


def and_again(step, loss):
    def steps(params, state, tokens):
        return step(*step(params, state, tokens)[:2], tokens[::-1])

    return steps


def and_evaluated(step, loss):
    def evaluated(params, state, tokens):
        params, *rest = step(params, state, tokens)
        return params, *rest, loss(params, tokens), optax.tree.norm(params)

    return evaluated


def with_the_old_weights(step, loss):
    return lambda params, state, tokens: (*step(params, state, tokens), params)


def in_nnx_variables(step):
    """The step is given Variables, and returns new ones."""

    def boxed(params):
        return jax.tree.map(nnx.Param, params)

    def unboxed(params):
        return jax.tree.map(nnx.Param.get_value, params, is_leaf=lambda x: isinstance(x, nnx.Param))

    def on_variables(params, *arguments):
        params, *rest = step(unboxed(params), *arguments)
        return boxed(params), *rest

    def run(params, *arguments, **options):
        params, *rest = jo.streamed(on_variables, **options)(boxed(params), *arguments)
        return unboxed(params), *rest

    return run


# The wrappers name the head, and the tolerance is for float32.
MODELS = {x: MODELS[x] for x in MODELS if x not in ("tied embeddings", "cast before the scan")}
MODELS |= SAVING
TRAINERS = dict(
    model=st.sampled_from(list(MODELS)),
    depth=st.sampled_from([3, 2, 1]),
    optimizer=st.sampled_from(list(OPTIMIZERS)),
    wrappers=st.lists(st.sampled_from(list(WRAPPERS)), max_size=2, unique=True),
    fused=st.booleans(),
    around=st.sampled_from([once, unless_odd, twice_in_a_loop]),
    then=st.sampled_from([once, and_evaluated, and_again, with_the_old_weights]),
    host=st.sampled_from([True, False]),
    in_nnx=st.booleans(),
    gradients=st.sampled_from(["keep", "recompute"]),
    activations=st.sampled_from(["device", "host"]),
)


def put_together(model, optimizer, wrappers, fused, around, then):
    tx = OPTIMIZERS[optimizer]
    for name in wrappers:
        tx = WRAPPERS[name](tx)

    def one_step(params, state, tokens):
        value, grads = jax.value_and_grad(model.loss)(params, tokens)
        if fused:
            return *jo.apply_gradients(tx, grads, state, params), value
        updates, state = tx.update(grads, state, params)
        return optax.apply_updates(params, updates), state, value

    return then(around(one_step, model.loss), model.loss), tx


def check_trainer(model, depth, optimizer, wrappers, fused, around, then, host, in_nnx, **options):
    depth += model == "encoder and decoder"  # the decoder has a layer less
    step, tx = put_together(model := MODELS[model], optimizer, wrappers, fused, around, then)
    params, tokens = model.init(depth=depth), batches(4)
    tokens[:, 0] = [2, 1, 4, 6]  # which `unless_odd` reads
    if in_nnx:
        streamed = functools.partial(in_nnx_variables(step), **options)
    else:
        streamed = jo.streamed(step, **options)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", category=jo.OffloadWarning)  # of memory, not of numbers
        expected = train(step, params, tx.init(params), tokens)
        with contextlib.nullcontext() if ON_GPU else simulated():
            state = tx.init(params)
            params = with_host_layers(params) if host and model.can_be_on_host else params
            actual = train(streamed, params, state, tokens)
    assert_same_run(actual, expected, 1e-4)
    assert jax.tree.map(memory_of, actual[0]) == jax.tree.map(memory_of, params)


def memory_of(x):
    return x.sharding.memory_kind


@settings(max_examples=2)
@given(**TRAINERS)
def test_a_few_trainers(**choices):
    check_trainer(**choices)


@pytest.mark.slow
@settings(max_examples=20)
@given(**TRAINERS)
def test_any_trainer(**choices):
    check_trainer(**choices)


def check_compiled(model, depth, optimizer, wrappers, fused, around, then, host, **options):
    """The CPU backend has one memory, so it cannot show where XLA copies host arrays."""
    depth += model == "encoder and decoder"
    step, tx = put_together(model := MODELS[model], optimizer, wrappers, fused, around, then)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", category=jo.OffloadWarning)
        host &= model.can_be_on_host
        program = compiled(step, tx, model.shapes(depth), host=host, **options)
        if optimizer == "offloaded":  # which also copies its state under a plain jit
            params = h100.like(model.shapes(depth))
            plain = h100.compile(
                step, params, h100.state_for(tx, params), h100.shaped((8,), "int32")
            )
            h100.assert_transfers_keep_their_buffers(plain, has_some=False)
    h100.assert_transfers_keep_their_buffers(program, has_some=False)
    layouts = re.search(r"entry_computation_layout=(.*?)->(.*)", program.as_text()).groups()
    given, returned = (re.findall(r"\w+\[[\d,]*\]\{[\d,]*:S\(5\)", x) for x in layouts)
    assert (returned[: len(given)] if then is with_the_old_weights else returned) == given


@pytest.mark.compiled
@pytest.mark.parametrize(
    "choices",
    [
        ("scanned", 3, "adamw", [], False, once, with_the_old_weights),
        ("scanned", 3, "lamb", [], False, once, with_the_old_weights),
        ("scanned", 3, "optax's own", ["a global clip"], False, once, once),
        ("penalised", 1, "clipped", [], False, once, and_again),
        ("unrolled", 2, "offloaded", ["apply_if_finite"], False, once, once),
        ("scanned", 2, "offloaded", ["a global clip"], True, unless_odd, once),
    ],
)
@pytest.mark.parametrize("runs", [False, pytest.param(True, marks=pytest.mark.gpu)])
def test_host_arrays_that_are_needed_after_their_update(choices, runs):
    check_trainer(*choices, True, False) if runs else check_compiled(*choices, True)


@pytest.mark.slow
@pytest.mark.compiled
@settings(max_examples=10)
@given(**{name: x for name, x in TRAINERS.items() if name != "in_nnx"})
def test_any_trainer_compiles_with_its_host_arrays_in_place(**choices):
    check_compiled(**choices)

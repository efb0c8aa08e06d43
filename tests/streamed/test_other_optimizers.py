"""Lion, Muon and `offloaded` under `streamed`, under `pipelined` and on host weights."""

import functools

import h100
import jax
import jax.numpy as jnp
import optax
import pytest
from helpers import assert_close, assert_same_bits
from optax.contrib import MuonDimensionNumbers
from steps import (
    Model,
    assert_holds_no_stack,
    batches,
    compiled,
    scanned,
    step_of,
    train,
    with_host_layers,
)
from wrapped import on_the_host

import jax_offload as jo

MODEL = Model()
HALF = Model(lambda p, x, key: scanned(x.astype(jnp.float32), p["layers"]), dtype="bfloat16")
MATRIX = MuonDimensionNumbers(1, 2)
NUMBERS = dict(embed=None, head=None, layers=dict(up=MATRIX, down=MATRIX, gain=None))
muon, optax_muon = (
    functools.partial(
        x.muon, 1e-2, eps=1e-3, weight_decay=0.1, muon_weight_dimension_numbers=NUMBERS
    )
    for x in (jo, optax.contrib)
)


def clipped(tx):
    return optax.chain(optax.clip_by_global_norm(0.1), tx)


SCHEDULE_FREE = optax.contrib.schedule_free_adamw(1e-2, eps=1e-3)
# Ours, and optax's.
PAIRS = {
    "muon": (muon(), optax_muon()),
    "clipped muon": (
        muon(max_grad_norm=0.1, accumulate=2),
        optax.MultiSteps(clipped(optax_muon()), 2),
    ),
    "adaptive muon": (muon(adaptive=True), optax_muon(adaptive=True)),
    "offloaded muon": (jo.offloaded(optax_muon()), optax_muon()),
    "offloaded with a clip": (jo.offloaded(clipped(SCHEDULE_FREE)), clipped(SCHEDULE_FREE)),
    "offloaded prodigy": (
        jo.offloaded(optax.contrib.prodigy(1.0, eps=1e-3)),
        optax.contrib.prodigy(1.0, eps=1e-3),
    ),
}


def pairs(*quick, among=PAIRS):
    return pytest.mark.parametrize(
        "name", [pytest.param(x, marks=[pytest.mark.slow] * (x not in quick)) for x in among]
    )


def plain_run(tx):
    params = MODEL.init(width=64)
    return train(step_of(MODEL.loss, tx), params, tx.init(params), batches(4))[::2]


@pairs("muon", "offloaded muon")
def test_streamed_on_host_weights(name):
    (ours, theirs), params = PAIRS[name], with_host_layers(MODEL.init(width=64))
    step = jo.streamed(step_of(MODEL.loss, ours))
    assert_close(
        train(step, params, on_the_host(ours.init(params)), batches(4))[::2],
        plain_run(theirs),
        1e-4,
    )


@pytest.mark.compiled
@pairs("offloaded muon", among=["muon", "offloaded muon"])
def test_no_stack_is_held(name):
    tx, shapes = PAIRS[name][0], MODEL.shapes(depth=128, width=1024)
    assert_holds_no_stack(
        compiled(step_of(MODEL.loss, tx), tx, shapes, host=True), shapes["layers"]
    )


MASTER = jo.offloaded(optax.adamw(1e-2, eps=1e-3), master=True)


@pytest.mark.parametrize("host", [False, True])
def test_a_master_is_streamed_and_sees_that_its_updates_are_applied(host):
    params, step = HALF.init(width=64), step_of(HALF.loss, MASTER)
    expected = train(step, params, MASTER.init(params), batches(5))
    params = with_host_layers(params) if host else params
    actual = train(jo.streamed(step), params, on_the_host(MASTER.init(params)), batches(5))
    assert_close(actual[::2], expected[::2], 2**-7)
    assert actual[1].checks["new_checksum"] and not actual[1].checks["mismatches"]


@pytest.mark.compiled
@pytest.mark.parametrize("host", [pytest.param(False, marks=pytest.mark.slow), True])
def test_a_master_holds_no_stack(host):
    shapes = HALF.shapes(depth=128, width=1024)
    program = compiled(step_of(HALF.loss, MASTER), MASTER, shapes, host=host)
    assert_holds_no_stack(program, shapes["layers"])


@pytest.mark.parametrize(
    "make",
    [
        functools.partial(jo.lion, 1e-2),
        functools.partial(jo.adamw, 1e-2, accumulate=2),
        # With these, no sum of XLA's changes the direction, and only the noise can differ.
        functools.partial(muon, ns_steps=0, eps=2.0**40, consistent_rms=2.0**40),
    ],
    ids=["lion", "sums", "muon"],
)
def test_the_smallest_formats_have_the_plain_steps_bits(make):
    tx, params = (
        make(offload=jo.Offload(moments="int8", remainder="int8", sums="bfloat16")),
        HALF.init(),
    )
    step, on_the_host = step_of(HALF.loss, tx), with_host_layers(params)
    expected = train(step, params, tx.init(params))
    actual = train(jo.streamed(step), on_the_host, tx.init(on_the_host))
    assert_same_bits((actual[0], actual[1].arrays), (expected[0], expected[1].arrays))


@pairs("offloaded muon", among=["muon", "offloaded muon"])
def test_apply_gradients_on_host_weights(name):
    (ours, theirs), params = PAIRS[name], MODEL.init(width=64)
    expected = jo.apply_gradients(theirs, params, theirs.init(params), params)[0]
    params = with_host_layers(params)
    assert_close(
        jo.apply_gradients(ours, params, on_the_host(ours.init(params)), params)[0], expected, 1e-4
    )
    with pytest.raises(ValueError, match="apply_gradients"):
        ours.update(params, ours.init(params), params)


@pytest.mark.compiled
@pairs(among=["muon", "offloaded muon"])
def test_it_takes_them_a_layer_at_a_time(name):
    tx, shapes = PAIRS[name][0], MODEL.shapes(depth=128, width=1024)
    params = with_host_layers(h100.like(shapes), h100.on_host)
    program = h100.compile(
        lambda params, state, grads: jo.apply_gradients(tx, grads, state, params),
        params,
        h100.state_for(tx, params),
        params,
    )
    assert_holds_no_stack(program, shapes["layers"])


def test_offloaded_is_pipelined():
    ours, theirs = PAIRS["offloaded with a clip"]
    loop = jo.pipelined(jax.value_and_grad(MODEL.loss), ours)
    run = loop.init(MODEL.init(width=64))
    for tokens in batches(4):
        run, _ = loop.step(run, tokens)
    assert_close(loop.flush(run).params, plain_run(theirs)[0], 1e-4)

"""A step's temporaries need their room in one piece, in a pool that other arrays may split."""

import gc
import math
import time
import weakref
from unittest import mock

import jax
import numpy as np
import optax
import pytest
from flax import nnx
from helpers import ON_GPU, assert_close, on_host, python

import jax_offload as jo
from jax_offload._memory import compaction
from jax_offload._transforms import create, jit_moves, pipelined_programs

X = np.random.default_rng(0).standard_normal((32, 64, 32), np.float32)
LAYERS = list(0.1 * np.random.default_rng(1).standard_normal((12, 32, 32), np.float32))
TRAINING = """
import numpy as np

def step(layers, x):
    def loss(layers, x):
        for w in layers:
            x = jnp.tanh(x @ w)
        return jnp.square(x).mean()

    value, grads = jax.value_and_grad(loss)(layers, x)
    return [w - 100 * g for w, g in zip(layers, grads)], value

def start():
    return [jnp.eye(1024) for _ in range(24)]

def follows_jax_jit(layers, steps):
    plain = jax.jit(step, compiler_options=dict(xla_gpu_autotune_level=0))
    expected = start()
    for _ in range(steps):
        expected, _ = plain(expected, rows)
    ours, expected = (np.stack(x) - np.eye(1024) for x in (layers, expected))
    return np.linalg.norm(ours - expected) < 0.05 * np.linalg.norm(expected)

rows = np.random.default_rng(0).standard_normal((512, 1024), np.float32)
x = np.tile(rows, (32, 1))  # whose activations take 1.6 GB
layers, ours = start(), jo.jit(step, donate_argnums=0)
"""
with_a_mock = pytest.mark.skipif(ON_GPU, reason="the tests of a real pool stand for it")


def loss(layers, x):
    for w in layers:
        x = x + jax.numpy.tanh(x @ w)
    return (x**2).mean()


def step_of(tx):
    def step(layers, state, *, x):
        updates, state = tx.update(jax.grad(loss)(layers, x), state, layers)
        return optax.apply_updates(layers, updates), state

    return step


def begin(make, jit, **options):
    tx, layers = make(1e-2, eps=1e-3), jax.device_put(LAYERS)
    return jit(step_of(tx), donate_argnums=(0, 1), **options), (layers, tx.init(layers))


def by_optax(steps):
    step, args = begin(optax.adamw, jax.jit)
    for _ in range(steps):
        args = step(*args, x=X)
    return args[0]


def temporaries(step, args):
    return step.lower(*args, x=X).compile().memory_analysis().temp_size_in_bytes


@pytest.fixture
def leave(monkeypatch):
    """Sets the largest piece of the pool."""

    def leave(nbytes, really=None):
        monkeypatch.setattr(compaction, "largest_block", lambda _: nbytes)
        monkeypatch.setattr(
            compaction, "can_allocate", lambda _, *ns: sum(ns) <= (really or nbytes)
        )

    return leave


@with_a_mock
@pytest.mark.parametrize("before", [0, 2])
def test_a_pool_that_is_split_at_any_step_gets_a_plan_for_its_largest_piece(leave, before):
    step, args = begin(jo.adamw, jo.jit, host_memory="1024B")  # or the CPU would park in its pool
    for _ in range(before):
        args = step(*args, x=X)
    leave(room := 0.6 * temporaries(step, args))
    with pytest.warns(jo.OffloadWarning, match="in one piece.* planned again") as warned:
        for _ in range(4 - before):
            args = step(*args, x=X)
    assert len(warned) == 1 and temporaries(step, args) <= room
    assert_close(args[0], by_optax(4), 1e-4)


@with_a_mock
def test_a_batch_that_is_yet_to_be_copied_to_the_device_counts(leave):
    step, args = begin(jo.adamw, jo.jit, host_memory="1024B")
    args = step(*args, x=X)
    leave(room := temporaries(step, args) + X.nbytes // 2)
    with pytest.warns(jo.OffloadWarning, match="planned again"):
        args = step(*args, x=X)
    assert temporaries(step, args) + X.nbytes <= room
    assert_close(args[0], by_optax(2), 1e-4)


@with_a_mock
def test_room_that_is_about_to_be_freed_keeps_the_plan(leave):
    step, args = begin(jo.adamw, jo.jit)
    before = temporaries(step, args)
    leave(256, really=math.inf)
    args = step(*step(*args, x=X), x=X)
    assert temporaries(step, args) == before
    assert_close(args[0], by_optax(2), 1e-4)


@with_a_mock
def test_if_no_plan_fits_the_piece_the_run_can_go_on_once_there_is_room(leave):
    step, args = begin(jo.adamw, jo.jit)
    args, before = step(*args, x=X), temporaries(step, args)
    leave(256)
    with pytest.raises(MemoryError, match=r"in one piece.*No plan fits"):
        step(*args, x=X)
    leave(math.inf)
    args = step(*args, x=X)
    assert temporaries(step, args) == before
    assert_close(args[0], by_optax(2), 1e-4)


def after_a_failed_move(leave):
    """The step is planned for weights on the device, and is given them on the host."""
    step, (layers, state) = begin(optax.adamw, jo.jit)
    step.plan(layers, state, x=X)
    layers = on_host(layers)
    leave(256)
    with pytest.raises(MemoryError, match="No plan fits"):
        step(layers, state, x=X)
    leave(math.inf)
    assert all(w.is_deleted() for w in layers)
    return step, layers, state


def test_nor_are_arguments_lost_that_the_call_had_moved(leave):
    step, layers, state = after_a_failed_move(leave)
    np.testing.assert_array_equal(jo.jit(lambda x: x)(layers), LAYERS)
    assert_close(step(*step(layers, state, x=X), x=X)[0], by_optax(2), 1e-4)


def test_their_copies_go_with_them(leave):
    _, layers, _ = after_a_failed_move(leave)
    copy = weakref.ref(jit_moves._latest(layers[0]))
    assert not copy().is_deleted()
    del layers
    gc.collect()
    assert copy() is None


def test_a_model_whose_move_is_interrupted_twice_is_whole(monkeypatch):
    class Model(nnx.Module):
        def __init__(self, layers):
            self.layers = nnx.List(map(nnx.Param, layers))

    @jo.jit(donate_argnums=0)
    def double(model):
        for w in model.layers:
            w[...] = 2 * w[...]

    def move_half(program, leaves, moves, move=jit_moves._move):
        move(program, leaves, dict(list(moves.items())[::2]))
        raise KeyboardInterrupt

    double.plan(Model(jax.device_put(LAYERS)))
    model = Model(on_host(jax.device_put(LAYERS)))
    with monkeypatch.context() as patch:
        patch.setattr(jit_moves, "_move", move_half)
        for left in 6, 3:
            with pytest.raises(KeyboardInterrupt):
                double(model)
            assert sum(not w.get_value().is_deleted() for w in model.layers) == left
    double(model)
    np.testing.assert_array_equal([w[...] for w in model.layers], 2 * np.array(LAYERS))


@pytest.mark.parametrize(
    ("module", "name"), [(jit_moves, "_room_now"), (pipelined_programs, "_allocated")]
)
def test_nor_does_a_pipelined_run_lose_what_its_first_step_had_moved(monkeypatch, module, name):
    tx = optax.adamw(1e-2, eps=1e-3)
    loop = jo.pipelined(jax.value_and_grad(loss), tx, memory="1GB")
    loop.step(loop.init(jax.device_put(LAYERS)), X)  # so it is planned for weights on the device
    run = loop.init(layers := on_host(jax.device_put(LAYERS)), tx.init(jax.device_put(LAYERS)))
    with monkeypatch.context() as patch:
        patch.setattr(module, name, mock.Mock(side_effect=MemoryError))
        with pytest.raises(MemoryError):
            loop.step(run, X)
    assert all(w.is_deleted() for w in layers)
    for _ in range(2):
        run, _ = loop.step(run, X)
    assert_close(loop.flush(run).params, by_optax(2), 1e-4)


def test_created_weights_that_stay_on_the_device_wait_until_the_others_have_left(monkeypatch):
    """Or they would lie above those in the pool, and split it."""
    events, make = [], create._Pieces.whole

    def made(pieces, value, sharding):
        events.append(("made", value.aval.shape))
        return make(pieces, value, sharding)

    def pinned_slowly(held, place):
        time.sleep(0.2)
        array = jax.device_put(held.pop(), place)
        events.append(("left", array.shape))
        return array

    monkeypatch.setattr(create._Pieces, "whole", made)
    monkeypatch.setattr(create, "_pin_and_free", pinned_slowly)
    weights = [np.ones(3, np.float32), *LAYERS[:2]]
    shapes = [
        jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=jax.device_put(x).sharding) for x in weights
    ]
    shapes[1:] = [x.update(sharding=x.sharding.with_memory_kind("pinned_host")) for x in shapes[1:]]
    found = create.create(lambda xs: [2 * x for x in xs], [weights], [shapes], 1 << 30)
    assert events[-1] == ("made", (3,)) and events.count(("left", (32, 32))) == 2
    assert_close(found, [2 * x for x in weights], 0)


def in_a_pool_of_2_gb(code):
    share = 2e9 / (jax.devices()[0].memory_stats()["bytes_limit"] / 0.75)
    return python(
        code, XLA_PYTHON_CLIENT_MEM_FRACTION=str(share), XLA_PYTHON_CLIENT_PREALLOCATE="true"
    )


@pytest.mark.gpu
def test_weights_that_leave_a_full_card_leave_their_room_in_one_piece():
    """The weights take 1.6 GB of 2, in no order, and the sort needs more than is left."""
    code = """
    import random

    def step(weights, row):
        ranks = jnp.argsort(jax.random.bits(jax.random.key(0), (4096, 8192)), axis=None)
        return [2 * w for w in weights], [row @ w for w in weights], ranks.max()

    weights = [(k, jnp.full((4096, 4096), k, "bfloat16")) for k in range(48)]
    random.Random(0).shuffle(weights)
    values, weights = zip(*weights)
    weights, *_ = jo.jit(step, donate_argnums=0)(list(weights), jnp.ones((8, 4096), "bfloat16"))
    print(sorted({w.sharding.memory_kind for w in weights}))
    print(all((w.__array__() == 2 * k).all() for k, w in zip(values, weights)))
    """
    result = in_a_pool_of_2_gb(code)
    assert result.stdout == "['device', 'pinned_host']\nTrue\n", result.stderr


@pytest.mark.gpu
@pytest.mark.parametrize("before", [0, 2])
def test_an_array_in_the_middle_of_a_real_pool_does_not_end_the_run(before):
    code = f"""
for k in range(4):
    if k == {before}:
        below, middle = (jnp.zeros(n, "uint8").block_until_ready() for n in (8 * 10**8, 10**8))
        below.delete()
    layers, _ = ours(layers, x)
print(follows_jax_jit(layers, 4))
"""
    result = in_a_pool_of_2_gb(TRAINING + code)
    assert result.stdout == "True\n" and "planned again" in result.stderr, result.stderr


@pytest.mark.gpu
def test_nor_do_batches_that_a_thread_puts_behind_the_temporaries():
    code = """
from concurrent.futures import ThreadPoolExecutor

thread, values = ThreadPoolExecutor(1), []
for k in range(20):
    batch = thread.submit(lambda: [jax.device_put(rows) for _ in range(4)])
    layers, value = ours(layers, x)
    values.append((value, batch.result()[0] if k % 2 else None))
print(follows_jax_jit(layers, 20))
"""
    result = in_a_pool_of_2_gb(TRAINING + code)
    assert result.stdout == "True\n", result.stderr

"""A step gives the same bits whatever other threads run on its GPU. See docs/architecture.md."""

import contextlib
import ctypes
import functools
import gc
import os
import random
import re
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest
from budgets import memory_for
from helpers import (
    ROOT,
    assert_close,
    assert_same_bits,
    fused_step,
    jitted,
    python,
    random_tree,
    same_bits,
    snapshot,
)

import jax_offload as jo
from jax_offload import _native

pytestmark = pytest.mark.gpu

WIDTH, LAYERS = 520, 3  # wide enough for the copy-engine transport
RUNS, STEPS = 200, 6


def block(x, w):
    return x + jnp.tanh(x @ w[0]) @ w[1]


def scanned(scan):
    return lambda x, layers: scan(lambda x, w: (block(x, w), None), x, layers)[0]


def unrolled(block):
    return lambda x, layers: functools.reduce(block, layers, x)


def gradient(body):
    return jax.value_and_grad(
        lambda p, x: jnp.square(body(x @ p["in"], p["layers"]) @ p["out"]).mean()
    )


@functools.cache
def problem(stacked=True, dtype="float32"):
    shapes = {"in": (WIDTH, WIDTH), "layers": (LAYERS, 2, WIDTH, WIDTH), "out": (WIDTH, WIDTH)}
    params = random_tree(0, shapes, dtype, scale=WIDTH**-0.5)
    params["layers"] = params["layers"] if stacked else list(params["layers"])
    return jax.block_until_ready((params, random_tree(1, {"x": (32, WIDTH)})["x"]))


def adamw(clip=None, accumulate=None, **offload):
    settings = dict(max_grad_norm=clip, accumulate=accumulate, offload=jo.Offload(**offload))
    return jo.adamw(0.01, eps=1e-3, **settings)


PARKING = functools.partial(jo.streamed, activations="host")
CASES = {
    "zero-copy": dict(tx=adamw(1.0, accumulate=1)),
    "ring": dict(tx=adamw(), body=unrolled(block), stacked=False),
    "int8": dict(tx=adamw(1.0, moments="int8")),
    "cpu": dict(tx=adamw(1.0, mode="cpu", threads=3)),
    "cpu_share": dict(tx=adamw(cpu_share=0.5, threads=3)),
    "off": dict(tx=adamw(1.0, mode="off")),
    "pipelined scan": dict(tx=adamw(1.0), pipelined=True),
    "pipelined unrolled": dict(tx=adamw(1.0), pipelined=True, body=unrolled(block), stacked=False),
    "remat": dict(tx=adamw(mode="off"), body=unrolled(jo.remat(block)), stacked=False),
    "remat_scan": dict(tx=adamw(mode="off"), body=scanned(jo.remat_scan)),
    "host weights": dict(tx=adamw(1.0), body=scanned(jo.remat_scan), on_host=True),
    "host weights, cpu": dict(
        tx=adamw(1.0, mode="cpu", threads=3), body=scanned(jo.remat_scan), on_host=True
    ),
    "streamed, kept": dict(tx=adamw(1.0), wrap=PARKING, on_host=True),
}


def trainer(tx, body=None, pipelined=False, on_host=False, wrap=None, steps=STEPS, **which):
    (start, x), grad = problem(**which), gradient(body or scanned(jax.lax.scan))
    loop, layers = jo.pipelined(grad, tx), snapshot(start["layers"])

    def plain(params, state, x):
        return fused_step(tx, params, state, grad(params, x)[1])

    step = jax.jit(wrap(plain) if wrap else plain, donate_argnums=(0, 1))
    copy, init = jax.jit(lambda p: jax.tree.map(jnp.copy, p)), jax.jit(tx.init, keep_unused=True)

    def train():
        params = copy(start) | ({"layers": jo.to_host(layers)} if on_host else {})
        state = tx.init(params) if on_host else init(params)
        run = loop.init(params, state)
        for _ in range(steps):
            if pipelined:
                run, _ = loop.step(run, x)
            else:
                params, state = step(params, state, x)
        return snapshot(loop.flush(run).params if pipelined else params)

    return train


@functools.cache
def trainer_and_result(name):
    train = trainer(**CASES[name])
    return train, train()


@contextlib.contextmanager
def beside(*works):
    """Each of them is called over and over, on a thread of its own."""
    stop = threading.Event()

    def repeat(work):
        while not stop.is_set():
            work()

    with ThreadPoolExecutor(len(works)) as pool:
        threads = [pool.submit(repeat, work) for work in works]
        try:
            yield
        finally:
            stop.set()
    for thread in threads:
        thread.result()


@functools.cache
def bystanders():
    """Two evaluations and a data pipeline. XLA launches much of each as a graph."""
    (params, x), grad = problem(), jax.jit(gradient(scanned(jax.lax.scan)))
    batch = snapshot(x)

    def evaluate(x):
        return jax.block_until_ready([grad(params, x) for _ in range(random.randint(1, 3))])

    evaluate(x)
    return lambda: evaluate(x), lambda: evaluate(x), lambda: evaluate(jnp.asarray(batch))


@pytest.mark.slow
@pytest.mark.parametrize("others", ["its own threads", "bystanders"])
@pytest.mark.parametrize("name", CASES)
def test_no_run_differs_beside_other_threads(name, others):
    train, expected = trainer_and_result(name)
    _native.inject_faults(max_delay_us=300)  # or a lost wait would seldom show

    def differs(_):
        return not same_bits(train(), expected)

    if others == "bystanders":
        with beside(*bystanders()):
            assert sum(map(differs, range(RUNS))) == 0
    else:
        with ThreadPoolExecutor(4) as pool:
            assert sum(pool.map(differs, range(RUNS))) == 0


STREAMED = {
    "scanned": dict(wrap=jo.streamed),
    "on the host": dict(wrap=PARKING, on_host=True),
    "unrolled": dict(wrap=jo.streamed),
}


@pytest.mark.parametrize(("dtype", "moments"), [("float32", "float32"), ("bfloat16", "int8")])
@pytest.mark.parametrize("name", STREAMED)
def test_200_streamed_steps_have_the_plain_steps_bits(name, dtype, moments):
    layers = dict(body=unrolled(block), stacked=False) if name == "unrolled" else {}
    make = functools.partial(trainer, adamw(moments=moments), steps=200, dtype=dtype, **layers)
    expected, train = make()(), make(**STREAMED[name])
    assert all(np.isfinite(x).all() for x in jax.tree.leaves(expected))
    assert_same_bits(train(), expected)
    _native.inject_faults(max_delay_us=300)
    assert_same_bits(train(), expected)
    with beside(*bystanders()):
        assert_same_bits(train(), expected)


@pytest.mark.slow
@pytest.mark.parametrize("stacked", [False, True])
def test_200_runs_under_a_tight_budget_have_the_same_bits(stacked):
    tx, body = adamw(moments="int8"), scanned(jax.lax.scan) if stacked else unrolled(block)
    start, x = snapshot(problem(stacked)[0]), random_tree(1, {"x": (32768, WIDTH)})["x"]

    def plain(params, state, x):
        return fused_step(tx, params, state, gradient(body)(params, x)[1])

    def new():
        params = jax.device_put(start, jax.devices()[0])
        return params, tx.init(params)

    def train(step):
        return snapshot(step(*step(*new(), x), x)[0])

    # XLA takes a little more for the scan's smallest plan than its estimate.
    memory = memory_for(0.01 * stacked, plain, (*new(), x), donate_argnums=(0, 1))
    step = jo.jit(plain, memory=memory, donate_argnums=(0, 1))
    report = " ".join(repr(step.plan(*new(), x)).split())
    assert not re.search("parked on the host 0 B|tiles 0|state 0 B|arguments 0 B", report), report
    expected = train(step)
    assert_close(expected, train(jax.jit(plain, donate_argnums=(0, 1))), 1e-3)
    _native.inject_faults(max_delay_us=300)
    with beside(*bystanders()):
        assert sum(not same_bits(train(step), expected) for _ in range(RUNS)) == 0


@pytest.mark.parametrize("name", [name for name in CASES if name != "off"])
def test_no_bit_changes_if_every_wait_for_an_event_is_lost(name):
    (train, expected), before = trainer_and_result(name), jo.stats()["lost_waits"]
    _native.inject_faults(max_delay_us=3000, lose_events=True)
    assert_same_bits(train(), expected)
    assert jo.stats()["lost_waits"] > before


def stale_updates():
    """An update takes its gradient's buffer, and has the other sign."""
    tx = jo.adam(0.1)

    def body(state, size):
        updates, state = tx.update(jnp.full(2048, size), state)
        return state, updates.max() > 0

    scan = jax.jit(
        lambda state: jax.lax.scan(body, state, 1 + jnp.arange(1000.0)), donate_argnums=0
    )
    return lambda: int(scan(jax.jit(tx.init)(jnp.ones(2048)))[1].sum())


def stale_layers():
    numbers = np.arange(1000, dtype=np.float32)
    stack = jo.to_host(np.repeat(numbers[:, None], 2048, 1))
    scan = jax.jit(
        lambda *xs: jo.remat_scan(lambda _, x: (0, (x[0] != x[1]).any()), 0, xs)[1].sum()
    )
    return lambda: int(scan(stack, numbers))


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "thousands"), [(stale_updates, 160), (stale_layers, 40)])
def test_no_join_is_lost(kind, thousands):
    count_in_a_thousand = kind()
    assert count_in_a_thousand() == 0
    _native.inject_faults(max_delay_us=400)
    with beside(*bystanders()):
        assert sum(count_in_a_thousand() for _ in range(thousands)) == 0


def apart(code):
    return python("import test_threads\n" + code, path=[Path(__file__).parent, ROOT / "tests"])


def test_those_counts_see_a_join_that_is_lost():
    result = apart("""
counts = test_threads.stale_updates(), test_threads.stale_layers()
_native.inject_faults(max_delay_us=400, lose_events=True, trust_events=True)
print([count() > 0 for count in counts], flush=True)
os._exit(0)
""")
    assert result.stdout == "[True, True]\n", result.stderr


@pytest.mark.parametrize("name", ["zero-copy", "remat_scan"])
def test_a_join_does_not_hang_when_its_side_stream_faults(name):
    result = apart(f"""
train, _ = test_threads.trainer_and_result({name!r})
print("trained", flush=True)
_native.inject_faults(max_delay_us=50_000, lose_events=True, trap=True)
train()
print("again")
""")
    assert (result.stdout, bool(result.returncode)) == ("trained\n", True)
    assert "launch fail" in result.stderr.lower().replace("_", " ")


@pytest.mark.parametrize("cannot_register", [False, True])
def test_a_state_may_be_deleted_while_its_step_runs(cannot_register):
    (params, _), tx = problem(), adamw(1.0)
    step = jitted(tx, fused_step)
    expected = snapshot(step(params, tx.init(params), params)[0])
    gc.collect()
    before = jo.stats()["pinned"]["state"]["bytes"]
    _native.inject_faults(max_delay_us=200_000, cannot_register=cannot_register)
    found = step(params, tx.init(params), params)[0]
    jo.stats()  # which waits for the frees that have begun
    assert_same_bits(found, expected)
    jax.block_until_ready(params["in"] + 1)  # XLA lets go of a program's buffers a little later
    assert jo.stats()["pinned"]["state"]["bytes"] <= before


def test_an_undonated_step_takes_new_arrays_where_freed_ones_were():
    """XLA copies them in a CUDA graph, which it updates only if their addresses differ."""
    tx, layers, addresses = jo.adam(0.25), np.ones((3, 32, 32), np.float32), []
    for _ in range(100):
        params = [jo.to_host(layers) for _ in range(3)]
        addresses += [x.unsafe_buffer_pointer() for x in params]
        params, _ = jo.apply_gradients(tx, params, tx.init(params), params)
        np.testing.assert_allclose(params, 0.75, 1e-4)
        jo.stats()  # which waits for the frees
    assert len(set(addresses)) == len(addresses)


def allocated_bytes():
    """All that malloc has handed out, without the freed pages that its arenas keep."""

    class Counts(ctypes.Structure):
        _fields_ = [("of", ctypes.c_size_t * 10)]

    mallinfo2 = ctypes.CDLL(None).mallinfo2
    mallinfo2.restype = Counts
    counts = mallinfo2().of
    return counts[4] + counts[7]  # mapped apart, and in the arenas


@pytest.mark.slow
def test_a_soak_beside_evaluations_and_saves_is_flat_and_gives_a_quiet_runs_bits(tmp_path):
    jo.register_with_orbax(buffer_bytes="16 MB")  # less than the state
    (start, x), grad = problem(), gradient(scanned(jo.remat_scan))
    tx, copy = jo.adamw(1e-4, max_grad_norm=1.0), jax.jit(lambda p: jax.tree.map(jnp.copy, p))
    step = jax.jit(lambda p, s: fused_step(tx, p, s, grad(p, x)[1]), donate_argnums=(0, 1))
    published, evaluate, used = [start], jax.jit(gradient(scanned(jax.lax.scan))), []
    evaluating = threading.Lock()

    def train(after_step):
        run = copy(start), tx.init(start)
        for count in range(1, 5001):
            after_step(count, run := step(*run))
        return snapshot(run)

    def evaluation():
        with evaluating:
            jax.block_until_ready(evaluate(published[0], x))
        time.sleep(1e-4)  # or this thread could take the lock again and again

    def memory(run):
        """An evaluation that was under way would hold over 50 MB of the device."""
        manager.wait_until_finished()
        with evaluating:
            jax.block_until_ready(run)
            gc.collect()
            pages = int(Path("/proc/self/statm").read_text().split()[1])
            pinned = sum(x["bytes"] for x in jo.stats()["pinned"].values())
            device = jax.devices()[0].memory_stats()["bytes_in_use"]
            return pages * os.sysconf("SC_PAGE_SIZE"), allocated_bytes(), pinned, device

    def busily(count, run):
        published[0] = copy(run[0]) if count % 50 == 0 else published[0]
        if count % 250 == 0:
            manager.save(count, args=ocp.args.StandardSave(run))
        used.extend([memory(run)] if count % 1000 == 990 else [])

    expected = train(lambda *_: None)
    with ocp.CheckpointManager(
        tmp_path, options=ocp.CheckpointManagerOptions(max_to_keep=2)
    ) as manager:
        with beside(evaluation):
            assert_same_bits(train(busily), expected)
        manager.wait_until_finished()
        assert_same_bits(manager.restore(5000, args=ocp.args.StandardRestore(expected)), expected)
    print("resident, allocated, pinned and device bytes:", used)
    # One state is 17 MB, and 12 were saved in between. The resident size also counts the arenas
    # that Orbax's many threads come to use.
    grown = np.subtract(used[-1], used[1])
    assert (grown <= [64e6, 8e6, 0, 32e6]).all(), used

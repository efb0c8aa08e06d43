"""One of two processes that train a model together. test_distributed.py starts both."""

import functools
import sys

import jax
import loopback

rank, folder = loopback.join(devices=2), sys.argv[3]

import jax.numpy as jnp  # noqa: E402
import numpy as np  # noqa: E402
import optax  # noqa: E402
import orbax.checkpoint as ocp  # noqa: E402
from helpers import assert_close, assert_same_bits, plain_step, random_tree, snapshot  # noqa: E402
from jax.experimental.multihost_utils import process_allgather  # noqa: E402
from orbax.checkpoint import v1  # noqa: E402

import jax_offload as jo  # noqa: E402

mesh = jax.make_mesh((4,), ("x",), (jax.sharding.AxisType.Auto,))
where = {
    "stack": jax.NamedSharding(mesh, jax.P(None, "x")),
    "gain": jax.NamedSharding(mesh, jax.P()),
}
start = snapshot(random_tree(0, {"stack": (2, 64, 64), "gain": (1, 64)}, scale=0.1))
x = snapshot(random_tree(1, {"x": (8, 64)})["x"])
gathered = functools.partial(process_allgather, tiled=True)


def loss(params, scan=jo.remat_scan):
    y, _ = scan(lambda x, w: (x + jnp.tanh(x @ w), None), x, params["stack"])
    return jnp.mean((y * params["gain"]) ** 2)


def steps(tx, params, state, count=2, scan=jo.remat_scan):
    step = jax.jit(lambda p, s: plain_step(tx, p, s, jax.grad(loss)(p, scan)))
    for _ in range(count):
        params, state = step(params, state)
    return params, state


theirs = optax.chain(optax.clip_by_global_norm(1e-3), optax.adamw(0.01, eps=1e-4))
make = functools.partial(jo.adamw, 0.01, eps=1e-4, max_grad_norm=1e-3, sharding=where)
tx = make()
expected, _ = steps(theirs, start, theirs.init(start), 4, jax.lax.scan)

# Each process holds half of the state, and the clip is global.
params = jax.device_put(start, where)
middle, state = steps(tx, params, tx.init(params))
moments = state.arrays["mu_float32"]["stack"]
assert sum(shard.data.size for shard in moments.addressable_shards) == moments.size // 2
unbroken = gathered(steps(tx, middle, state))
assert_close(unbroken[0], expected)

with ocp.StandardCheckpointer() as checkpointer:
    checkpointer.save(folder, state)
    checkpointer.wait_until_finished()
    restored = checkpointer.restore(folder, jo.abstract_state(tx, params))
assert_same_bits(gathered(steps(tx, middle, restored)), unbroken)

# The same through our own writer, whose buffers differ, while a step donates the state. It is then
# restored with another split.
jo.register_with_orbax(buffer_bytes=10_000 * (1 + rank))
saved, large = gathered(state), np.arange(1200 * 4096, dtype=np.float32).reshape(1200, 4096)
donating = jax.jit(
    lambda tree: jax.tree.map(jnp.zeros_like, tree), donate_argnums=0, keep_unused=True
)
other = jax.NamedSharding(mesh, jax.P(None, None, "x"))
like = {
    "state": jo.abstract_state(make(sharding=where | {"stack": other}), params),
    "large": jax.ShapeDtypeStruct(large.shape, large.dtype, sharding=where["stack"]),
}


def to_save():
    return {"state": jax.tree.map(jnp.copy, state), "large": jax.device_put(large, where["gain"])}


with ocp.CheckpointManager(f"{folder}_manager") as manager:
    manager.save(1, args=ocp.args.StandardSave(tree := to_save()))
    donating(tree)
    manager.wait_until_finished()
    found = [manager.restore(1, args=ocp.args.StandardRestore(like))]
saving = v1.save_async(f"{folder}_newer", tree := to_save())
donating(tree)
saving.result()
for tree in (*found, v1.load(f"{folder}_newer", like)):
    assert tree["state"].arrays["mu_float32"]["stack"].sharding == other
    assert_same_bits(gathered(tree), {"state": saved, "large": large})

# Each process converts its own shards: to optax, back, and to another format.
handed_over = jo.convert_state(theirs, state, middle)
assert_close(gathered(steps(theirs, middle, handed_over)[0]), expected)
assert_same_bits(gathered(jo.convert_state(tx, handed_over, middle).arrays), gathered(state.arrays))
compact = make(offload=jo.Offload(moments="int8"))
codes = gathered(jo.convert_state(compact, state, middle))
back = jo.convert_state(tx, codes, middle).arrays["mu_float32"]["stack"]
assert_close(gathered(back).view(np.float32), gathered(moments).view(np.float32), 0.02)

loop = jo.pipelined(jax.value_and_grad(loss), tx)
run = loop.init(params)
for _ in range(4):
    run, _ = loop.step(run)
assert_close(gathered(loop.flush(run).params), expected)
print("agreed")

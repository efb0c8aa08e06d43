"""`matmuls="float8"` gives the numbers of a few lines of NumPy, however the model is written."""

import dataclasses
import re
from unittest import mock

import h100
import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import optax
import pytest
from helpers import ON_GPU, beside_the_workspace, on_host, simulated
from hypothesis import given, settings
from hypothesis import strategies as st

import jax_offload as jo
from jax_offload import _native
from jax_offload._products.float8 import Matrices, quantize_p
from jax_offload._schedule import hoisting
from jax_offload._schedule.hardware import EXAMPLE

LAYERS, TOKENS, WIDTH = 2, 48, 32
RANDOM = np.random.default_rng(0)
PARAMS = {
    "layers": RANDOM.normal(0, WIDTH**-0.5, (LAYERS, WIDTH, WIDTH)).astype(np.float32),
    "head": RANDOM.normal(0, 1, (WIDTH, 8)).astype(np.float32),
}
X = RANDOM.normal(0, 1, (TOKENS, WIDTH)).astype(np.float32)


@pytest.fixture(autouse=True)
def exact_products():
    with jax.default_matmul_precision("highest"):
        yield


def codes_and_scale(x):
    largest = np.float32(np.abs(x).max())
    codes = (x * (np.float32(448) / largest)).astype(ml_dtypes.float8_e4m3fn)
    return codes, largest / np.float32(448)


def rounded(x):
    codes, scale = codes_and_scale(x)
    return codes.astype(np.float32) * scale


def by_hand(params, x, round_to=rounded):
    """The loss and the gradients of `x + tanh(x @ w)` for each layer, and a plain head."""
    inputs, outputs = [], []
    for w in params["layers"]:
        inputs.append(x)
        outputs.append(np.tanh(round_to(x) @ round_to(w)))
        x = x + outputs[-1]
    logits = x @ params["head"]
    d_logits, grads = 2 * logits / logits.size, []
    d_head, dx = x.T @ d_logits, d_logits @ params["head"].T
    for w, x, y in zip(params["layers"][::-1], inputs[::-1], outputs[::-1], strict=True):
        dy = round_to(dx * (1 - y**2))
        grads.append(round_to(x).T @ dy)
        dx = dx + dy @ round_to(w).T
    return np.mean(logits**2), {"layers": np.stack(grads[::-1]), "head": d_head}


def error(actual, expected):
    pairs = zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True)
    pairs = [(np.asarray(x, np.float32), np.asarray(y, np.float32)) for x, y in pairs]
    return max(np.linalg.norm(x - y) / np.linalg.norm(y) for x, y in pairs)


def layers_only(path):
    return "float8" if "layers" in path else None


def block(x, w):
    return x + jnp.tanh(x @ w)


def unrolled(block):
    def run(layers, x):
        for k in range(len(layers)):
            x = block(x, layers[k])
        return x

    return run


def scanned(block):
    return lambda layers, x: jax.lax.scan(lambda x, w: (block(x, w), None), x, layers)[0]


def by_heads(x, w):
    heads = w.reshape(WIDTH, 4, -1).transpose(1, 0, 2)
    y = jnp.einsum("btd,ndh->btnh", x.reshape(3, -1, WIDTH), heads)
    return x + jnp.tanh(y.reshape(x.shape))


@jax.custom_vjp
def own_product(x, w):
    return x @ w


own_product.defvjp(lambda x, w: (x @ w, (x, w)), lambda r, dy: (dy @ r[1].T, r[0].T @ dy))

FORMS = {
    "unrolled": unrolled(block),
    "checkpoints": unrolled(jax.checkpoint(block)),
    "nested jit": unrolled(jax.jit(block)),
    "scanned": scanned(block),
    "scanned checkpoints": scanned(jax.checkpoint(block)),
    "remat_scan": lambda ws, x: jo.remat_scan(lambda x, w: (block(x, w), None), x, ws)[0],
    "by heads": unrolled(by_heads),
    "row by row": lambda ws, x: jax.vmap(
        lambda x: unrolled(lambda x, w: x + jnp.tanh(w.T @ x))(ws, x)
    )(x),
    "custom_vjp": unrolled(lambda x, w: x + jnp.tanh(own_product(x, w))),
    "cond": unrolled(lambda x, w: jax.lax.cond(x[0, 0] < 99, block, lambda x, w: x, x, w)),
}
FRONTS = {
    "jit": lambda step, matmuls: jo.jit(step, matmuls=matmuls),
    "streamed": lambda step, matmuls: jax.jit(jo.streamed(step, matmuls=matmuls)),
}


def gradient_step(form="unrolled"):
    def step(params, x):
        loss = lambda params: jnp.mean((FORMS[form](params["layers"], x) @ params["head"]) ** 2)  # noqa: E731
        return jax.value_and_grad(loss)(params)

    return step


@pytest.mark.every_jax
@pytest.mark.parametrize("front", FRONTS)
@pytest.mark.parametrize("form", FORMS)
def test_a_product_and_both_its_gradients_take_rounded_operands(form, front):
    actual = FRONTS[front](gradient_step(form), layers_only)(PARAMS, X)
    assert error(actual, by_hand(PARAMS, X)) < 4e-3
    assert error(actual, by_hand(PARAMS, X, lambda x: x)) > 2e-2


def in_micro_batches(step):
    def loop(params, xs):
        def add(sums, x):
            value, grads = step(params, x)
            return jax.tree.map(jnp.add, sums, grads), value

        return jax.lax.scan(add, optax.tree.zeros_like(params), xs)[::-1]

    return loop


@pytest.mark.parametrize("form", FORMS)
def test_a_loop_whose_weights_are_rounded_before_it_has_the_same_numbers(form):
    xs = np.stack([X, 3 * X[::-1], X / 2])
    with mock.patch.object(hoisting, "_round", wraps=hoisting._round) as spy:
        actual = jo.jit(in_micro_batches(gradient_step(form)), matmuls=layers_only)(PARAMS, xs)
    losses, grads = zip(*(by_hand(PARAMS, x) for x in xs), strict=True)
    expected = np.stack(losses), jax.tree.map(lambda *x: sum(x), *grads)
    # A GPU is 5.1e-3 from NumPy on these inputs, also in the forms that round inside the loop.
    assert error(actual, expected) < (8e-3 if ON_GPU else 4e-3)
    assert spy.called == ("scan" not in form and form != "cond")


def test_so_does_one_whose_weights_are_on_the_host():
    step = jo.streamed(in_micro_batches(gradient_step()), memory="1GB", matmuls=layers_only)
    with simulated(), mock.patch.object(hoisting, "_round", wraps=hoisting._round) as spy:
        _native.inject_faults(max_delay_us=1000)
        params = PARAMS | {"layers": on_host(list(PARAMS["layers"]))}
        losses, grads = jax.device_get(jax.jit(step)(params, np.stack([X, X])))
    halves = {"layers": np.stack(grads["layers"]) / 2, "head": grads["head"] / 2}
    assert spy.called and error((losses[1], halves), by_hand(PARAMS, X)) < 4e-3


@pytest.mark.slow
@pytest.mark.compiled
@pytest.mark.parametrize(("memory", "leave"), [(9e9, False), (7.3e9, True)])
def test_on_an_h100_each_weight_is_rounded_once_and_may_then_leave_the_card(memory, leave):
    def step(params, xs):
        _, grads = in_micro_batches(gradient_step())(params, xs)
        return jax.tree.map(jnp.subtract, params, grads)

    weight, xs = h100.shaped((4096, 4096), "bfloat16"), h100.shaped((256, 512, 4096), "bfloat16")
    args = {"layers": [weight] * 64, "head": h100.shaped((4096, 8), "bfloat16")}, xs
    jitted = jo.jit(step, memory=int(memory), matmuls="float8", donate_argnums=0)
    compiled = jitted.lower(*args).compile()
    before_the_loop = compiled.as_text().partition("\nENTRY")[2]
    assert before_the_loop.count('custom_call_target="jax_offload_quantize"') == 64
    assert (compiled.memory_analysis().host_argument_size_in_bytes > 0) == leave
    assert not h100.host_copies(compiled)


@pytest.mark.parametrize("memory", [None, "1GB"])
def test_a_pipelined_loop(memory):
    loop = jo.pipelined(gradient_step(), optax.sgd(1.0), memory=memory, matmuls=layers_only)
    run, loss = loop.step(loop.init(jax.tree.map(jnp.array, PARAMS)), X)
    moved = jax.tree.map(np.subtract, PARAMS, loop.flush(run).params)
    assert error((loss, moved), by_hand(PARAMS, X)) < 4e-3


@settings(max_examples=12, deadline=None, derandomize=True)
@given(
    shape=st.tuples(st.integers(1, 3), *[st.sampled_from([1, 7, 8, 128, 131, 264])] * 2),
    dtype=st.sampled_from(["bfloat16", "float16", "float32"]),
    transposed=st.sampled_from([(False,), (True,), (False, True)]),
    size=st.sampled_from([1e-3, 1, 1e3]),
)
def test_rounding_has_numpys_bits(shape, dtype, transposed, size):
    x = jnp.asarray(size * np.random.default_rng(1).standard_t(3, shape).clip(-60, 60), dtype)
    *copies, scale = quantize_p.bind(x, axes=Matrices((0,), (1,), (2,)), transposed=transposed)
    codes, expected = codes_and_scale(np.asarray(x, np.float32))
    np.testing.assert_allclose(scale, expected, 3e-7)
    for copy, is_transposed in zip(copies, transposed, strict=True):
        np.testing.assert_array_equal(copy, codes.swapaxes(1, 2) if is_transposed else codes)


def multiply(w, x):
    return x @ w


one_product = jo.jit(multiply, matmuls=lambda path: "float8")


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
@pytest.mark.parametrize("size", [1e-30, 1e30])
def test_a_tensor_may_be_of_any_size(size, dtype):
    w, x = jnp.asarray(PARAMS["layers"][0], dtype), jnp.asarray(size * X, dtype)
    expected = rounded(np.asarray(x, np.float32)) @ rounded(np.asarray(w, np.float32))
    assert error(np.asarray(one_product(w, x), np.float32) / size, expected / size) < 4e-3


def test_float16_holds_a_result_whose_scale_it_could_not():
    w, x = np.float16(1e3 * PARAMS["layers"][0]), np.float16(1e-6 * X)
    assert error(one_product(w, x), rounded(np.float32(x)) @ rounded(np.float32(w))) < 4e-3


def test_an_outlier_costs_the_other_rows_nothing_until_it_is_thousands_of_times_as_large():
    x, w = X.copy(), PARAMS["layers"][0]
    x[0, 0] = 5000
    assert error(one_product(w, x)[1:], (x @ w)[1:]) < 0.05


def test_zeros_give_zeros():
    assert not np.any(one_product(PARAMS["layers"][0], 0 * X))
    assert not np.any(one_product(0 * PARAMS["layers"][0], X))


@pytest.mark.parametrize("bad", [np.inf, -np.inf, np.nan])
@pytest.mark.parametrize("operand", [0, 1])
def test_what_is_not_finite_stays_so(bad, operand):
    operands = [PARAMS["layers"][0].copy(), X.copy()]
    operands[operand][5, 3] = bad
    assert not np.isfinite(one_product(*operands)).all()


def test_a_batch_of_weights():
    w, x = PARAMS["layers"], X.reshape(LAYERS, -1, WIDTH)
    assert error(one_product(w, x), rounded(x) @ rounded(w)) < 1e-3


def test_under_vmap_each_call_has_its_own_scale():
    w, xs = PARAMS["layers"][0], np.stack([X, 1e-9 * X])
    for actual, x in zip(jax.vmap(one_product, (None, 0))(w, xs), xs, strict=True):
        assert error(actual, rounded(x) @ rounded(w)) < 1e-3


def test_each_weight_is_chosen_by_itself_though_they_share_their_input():
    def step(weights, x):
        return jax.grad(lambda ws: sum(jnp.sin(x @ w).sum() for w in ws))(weights)

    weights = list(PARAMS["layers"])
    first, second = jo.jit(step, matmuls={"weights[0]": "float8"}.get)(weights, X)
    assert error(first, rounded(X).T @ rounded(np.cos(rounded(X) @ rounded(weights[0])))) < 4e-3
    assert error(second, X.T @ np.cos(X @ weights[1])) < 1e-5


def transformer(width=512, tokens=1024, layers=2, dtype="bfloat16", tied=False, scan=False):
    shapes = dict.fromkeys("qkvo", (width, width))
    shapes |= {"up": (width, 4 * width), "down": (4 * width, width), "router": (width, 8)}
    like = lambda *shape: jax.ShapeDtypeStruct(shape, dtype)  # noqa: E731
    layer = {name: like(*[layers][:scan], *shape) for name, shape in shapes.items()}
    params = {"embed": like(1024, width), "layers": layer if scan else [layer] * layers}
    params |= {} if tied else {"head": like(width, 1024)}

    def block(x, w):
        q, k, v = (x @ w[name] for name in "qkv")
        x = x + (jax.nn.softmax(q @ k.mT) @ v) @ w["o"]
        return x + jax.nn.gelu(x @ w["up"]) @ w["down"] * (x @ w["router"]).mean(-1, keepdims=True)

    def loss(params, batch):
        run = scanned(block) if scan else unrolled(block)
        x = run(params["layers"], params["embed"][batch])
        logits = x @ (params["embed"].T if tied else params["head"])
        return optax.softmax_cross_entropy_with_integer_labels(logits, batch).mean()

    def step(params, batch):
        return optax.apply_updates(params, jax.grad(loss)(params, batch))

    return step, params, jax.ShapeDtypeStruct((2, tokens // 2), "int32")


def choices(step, *args):
    schedule = jo.jit(step, matmuls="float8").plan(*args, hardware="H100")
    return {re.findall(r"\w+", path)[-1]: x for path, x in schedule.matmuls.items()}, schedule


@pytest.mark.parametrize(("tied", "scan"), [(False, False), (True, True)])
def test_the_head_and_narrow_products_keep_their_type(tied, scan):
    found, schedule = choices(*transformer(tied=tied, scan=scan))
    head = "embed" if tied else "head"
    assert found == dict.fromkeys([*"qkvo", "up", "down"], "float8") | {"router": None, head: None}
    assert f"params['{head}']" in repr(schedule)


def test_few_tokens_keep_their_type():
    assert not any(choices(*transformer(tokens=256, layers=1))[0].values())


def test_two_models_have_two_heads_and_an_optimizers_products_are_left_alone():
    def step(student, teacher, preconditioner, x):
        run = lambda w: jnp.tanh(x @ w[0]) @ w[1]  # noqa: E731
        grads = jax.grad(lambda w: jnp.sum((run(w) - run(teacher)) ** 2))(student)
        return [
            w - preconditioner @ (preconditioner @ g) for w, g in zip(student, grads, strict=True)
        ]

    w = jax.ShapeDtypeStruct((512, 512), "float32")
    plan = jo.jit(step, matmuls="float8").plan([w, w], [w, w], w, w, hardware="H100")
    layers = dict.fromkeys(["student[0]", "teacher[0]"], "float8")
    assert plan.matmuls == layers | {"student[1]": None, "teacher[1]": None}


@pytest.mark.parametrize("form", ["unrolled", "scanned"])
@pytest.mark.parametrize("memory", [5, 12])
def test_tiles_and_saved_copies_keep_their_own_scales(form, memory):
    """The rows grow, so a tile that took another's scale would be far off."""

    def block(x, w):
        return x + (jnp.tanh(x @ w["up"]) @ w["down"])

    def step(layers, x):
        run = unrolled(block) if form == "unrolled" else scanned(block)
        return jax.grad(lambda *args: jnp.sum(run(*args) ** 2), (0, 1))(layers, x)

    draw = lambda *shape: RANDOM.normal(0, shape[-2] ** -0.5, shape).astype(np.float32)  # noqa: E731
    layers = {"up": draw(3, 32, 512), "down": draw(3, 512, 32)}
    if form == "unrolled":
        layers = [{name: x[k] for name, x in layers.items()} for k in range(3)]
    x = draw(2048, 32) * np.geomspace(1, 30, 2048, dtype=np.float32)[:, None]
    tiled = jo.jit(step, memory=beside_the_workspace(memory), matmuls=layers_only)
    (grads, dx), (expected, expected_dx) = tiled(layers, x), jax.jit(step)(layers, x)
    assert re.search("loops over tiles +[1-9]", repr(tiled.plan(layers, x)))
    assert 0.01 < error((grads, dx), (expected, expected_dx)) < 0.15
    assert error(dx[:256], expected_dx[:256]) < 0.15


@pytest.mark.parametrize("kind", ["Auto", "Explicit", "Manual"])
def test_on_a_mesh(kind):
    types = (getattr(jax.sharding.AxisType, "Auto" if kind == "Manual" else kind),)
    mesh = jax.make_mesh((2,), ("x",), types, devices=jax.devices("cpu")[:2])
    step, x = gradient_step(), np.concatenate([X[:24], X[:24]])
    if kind == "Manual":

        def mean(params, x):
            return jax.lax.pmean(gradient_step()(jax.lax.pcast(params, "x", to="varying"), x), "x")

        step = jax.shard_map(mean, mesh=mesh, in_specs=(jax.P(), jax.P("x")), out_specs=jax.P())
    with jax.set_mesh(mesh):
        args = jax.device_put(PARAMS, jax.P()), jax.device_put(x, jax.P("x"))
        actual = jo.jit(step, matmuls=layers_only)(*args)
    assert error(actual, by_hand(PARAMS, x)) < 4e-3


@pytest.mark.compiled
@pytest.mark.every_jax
@pytest.mark.parametrize(("scan", "dtype"), [(False, "bfloat16"), (True, "float16")])
def test_on_an_h100_every_chosen_product_is_one_call_of_cublas(scan, dtype):
    step, *args = transformer(layers=1 + scan, scan=scan, dtype=dtype)
    text = jo.jit(step, matmuls="float8").lower(*h100.like(args)).compile().as_text()
    assert text.count('"__cublas$lt$matmul$f8"') == 6 * 3
    # Each weight twice, the four inputs, and the six gradients. A scan may round an input again.
    assert 12 + 4 + 6 <= text.count('"jax_offload_quantize"') <= 12 + 4 * (1 + scan) + 6


@pytest.mark.parametrize("matmuls", ["fp8", True, jnp.float8_e4m3fn, {"w": "float8"}])
def test_other_options_are_refused(matmuls):
    for front in jo.jit, jo.streamed:
        with pytest.raises(ValueError, match=r"matmuls is .* it must be 'float8', None, or a func"):
            front(multiply, matmuls=matmuls)


def test_other_choices_are_refused():
    with pytest.raises(ValueError, match="matmuls gave True for w, and not 'float8' or None"):
        jo.jit(multiply, matmuls=lambda path: True)(PARAMS["layers"][0], X)


@pytest.mark.parametrize("card", ["A100 80GB", dataclasses.replace(EXAMPLE, capability=8.6)])
def test_a_card_before_ada_is_refused(card):
    with pytest.raises(ValueError, match="needs a card of NVIDIA's Ada generation"):
        one_product.plan(PARAMS["layers"][0], X, hardware=card)

"""Compiled for an H100, no step exceeds its budget.

`jit` checks that by compiling. `streamed` cannot, so these cases are what justifies its margin.
"""

import dataclasses
import functools
import re

import h100
import jax
import jax.numpy as jnp
import models
import optax
import pytest
from helpers import benchmark_module

import jax_offload as jo

pytestmark = [
    pytest.mark.compiled,
    pytest.mark.filterwarnings("ignore:The optimizer's state is in"),
]

DONATION = dict(donate_argnums=(0, 1))
COMPACT = jo.Offload(moments="int8", remainder="int8")


def step_of(loss, tx):
    def step(params, state, *batch):
        value, grads = jax.value_and_grad(loss)(params, *batch)
        updates, state = tx.update(grads, state, params)
        return optax.apply_updates(params, updates), state, value

    return step


def llama(form, tx, attention="cudnn", rows=8, devices=1):
    module, mesh = benchmark_module("unchanged"), h100.mesh(devices) if devices > 1 else h100.mesh()
    model = module.Llama(32768, 2048, 2 if form == "list" else 8, 4, 8192, 2048, attention)
    case = module.Case("", "", model=model)
    losses = {
        "list": case.plain_loss,
        "scan": model.loss,
        "no checkpoint": functools.partial(model.loss, checkpoints=False),
    }
    shapes = jax.eval_shape(model.init_as_list if form == "list" else model.init)

    def split(x):
        return h100.shaped(x.shape, x.dtype, (*[None] * (x.ndim - 1), "x")[: x.ndim], mesh)

    params = jax.tree.map(split, shapes) if devices > 1 else h100.like(shapes)
    tx = tx(sharding=jax.tree.map(lambda x: x.sharding, params)) if devices > 1 else tx()
    batch = h100.shaped((rows, 2049), "int32", ("x",), mesh)
    return step_of(losses[form], tx), (params, h100.state_for(tx, params), batch)


def adamw(**options):
    return jo.adamw(1e-4, offload=COMPACT, **options)


def clipped_by_layer():
    return optax.chain(jo.clip_by_layer(1.0, layer_axes=None), adamw())


def vit():
    module = benchmark_module("vit")
    training = module.Training(module.ViT(depth=2), batch=64)
    return training.step, h100.like((*jax.eval_shape(training.init), *training.data()))


def unet():
    """Convolutions of unlike sizes, statistics over the batch, and long skip connections."""

    def convolved(x, w):
        y = jax.lax.conv_general_dilated(x, w, (1, 1), "SAME", None, None, ("NHWC", "HWIO", "NHWC"))
        return jax.nn.silu(jax.nn.standardize(y, (0, 1, 2)))

    def loss(params, x):
        first = convolved(convolved(x, params[0]), params[1])
        y = jax.lax.reduce_window(first, 0.0, jax.lax.add, (1, 2, 2, 1), (1, 2, 2, 1), "VALID")
        y = convolved(convolved(y, params[2]), params[3]).repeat(2, 1).repeat(2, 2)
        y = convolved(jnp.concatenate([first, y], -1), params[4])
        return jnp.square(convolved(y, params[5]) - x).mean()

    widths = (8, 128), (128, 128), (128, 256), (256, 256), (384, 128), (128, 8)
    params, tx = [h100.shaped((3, 3, *x)) for x in widths], jo.lion(1e-4)
    return step_of(loss, tx), (params, h100.state_for(tx, params), h100.shaped((32, 128, 128, 8)))


def wide_with_few_rows():
    def loss(params, x):
        return functools.reduce(lambda x, w: x + jnp.tanh(x @ w), params, x).mean()

    params, tx = [h100.shaped((8192, 8192))] * 6, jo.adamw(1e-4, max_grad_norm=1.0)
    return step_of(loss, tx), (params, h100.state_for(tx, params), h100.shaped((256, 8192)))


def evaluation():
    module = benchmark_module("unchanged")
    case = module.Case("", "", model=dataclasses.replace(module.LLAMA_3_8B, layers=2))
    params = h100.on_host(h100.like(jax.eval_shape(case.model.init_as_list)))
    return (
        lambda _, __, params, batch: ((), (), case.plain_loss(params, batch)),
        ((), (), params, h100.shaped((8, 4097), "int32")),
    )


STEPS = {
    "a list": lambda: llama("list", clipped_by_layer),
    "a list with scores": lambda: llama("list", lambda: adamw(max_grad_norm=1.0), "xla"),
    "a list with sums": lambda: llama("list", lambda: jo.adamw(1e-4, accumulate=2), rows=32),
    "a scan": lambda: llama("scan", lambda: adamw(max_grad_norm=1.0)),
    "no checkpoint": lambda: llama("no checkpoint", adamw),
    "fsdp": lambda: llama("list", adamw, "xla", devices=4),
    "vit": vit,
    "unet": unet,
    "few rows": wide_with_few_rows,
    "evaluation": evaluation,
}


@functools.cache
def with_limits(name):
    step, args = STEPS[name]()

    def plan(memory):
        return jo.jit(step, memory=memory, **DONATION).plan(*args, hardware="H100")

    with pytest.raises(MemoryError) as raised:
        plan("1MB")
    return step, args, raised.value.least_bytes, plan("1TB").device_bytes


@pytest.mark.parametrize(
    ("name", "front", "share"),
    [
        pytest.param(
            name, front, share, marks=() if (name, share) == ("a list", 0.3) else pytest.mark.slow
        )
        for name in STEPS
        for front, share in [("streamed", 0.05), ("jit", 0.3), ("streamed", 0.8)]
    ],
)
def test_a_step_stays_within_its_budget(name, front, share):
    with h100.with_cudnn():
        step, args, least, most = with_limits(name)
        memory = int(least + share * (most - least))
        jitted = jo.jit(step, memory=memory, **DONATION)
        if front == "jit":
            program = jitted.lower(*args).compile()
        else:  # with its arguments where jit would put them
            args = jitted.plan(*args, hardware="H100").shapes
            streamed, passes = jo.streamed(step, memory=memory), "rematerialization"
            program = h100.compile(streamed, *args, xla_disable_hlo_passes=passes)
    print(f"{jo.explain(program).device_bytes / memory:.3f} of {memory / 1e9:.2f} GB")
    assert least < 0.85 * most
    assert jo.explain(program).device_bytes <= memory
    h100.assert_transfers_keep_their_buffers(program, has_some=False)
    # A device that only compiles takes no sharding for a result on the host. On a mesh, JAX may
    # then pair it with another array's donated memory.
    if (name, front) != ("fsdp", "jit"):
        assert not h100.host_copies(program)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["a list", "a scan"])
def test_a_step_is_planned_again_for_a_piece_of_the_pool_with_its_arguments_where_they_are(name):
    with h100.with_cudnn():
        step, args, least, most = with_limits(name)
        jitted = jo.jit(step, memory=(least + 3 * most) // 4, **DONATION)
        jitted.plan(*args)
        (program,) = jitted._programs.values()
        smaller = program.with_temporaries_in(room := 0.7 * program.temporary_bytes)
    assert 0.5 * room < smaller.compiled.memory_analysis().temp_size_in_bytes <= room
    assert smaller.places == program.places


@pytest.mark.slow
def test_layers_that_outgrow_a_tiled_head_still_hide_their_copies():
    """To compute most products again adds a seventh to this step, and a stalled link a half."""
    module = benchmark_module("unchanged")
    model = dataclasses.replace(module.LLAMA_3_8B, layers=16)
    cases = (module.Case("", x, 32768, model=model, matmuls="float8") for x in ("70GB", "22GB"))
    with h100.with_cudnn():
        roomy, tight = (x.planned("H100")[1].step_seconds for x in cases)
    assert roomy < tight < 1.25 * roomy


@pytest.mark.slow
def test_a_long_row_takes_its_attention_and_a_few_copies_of_the_residual_stream():
    """So many tokens are a large array themselves, and so is each token's loss."""
    module, tokens = benchmark_module("unchanged"), 1 << 19
    case = module.Case("", "", model=module.Llama(32768, 2048, 2, 4, 8192, tokens))
    params, tx = h100.like(jax.eval_shape(case.model.init_as_list)), clipped_by_layer()
    args = params, h100.state_for(tx, params), h100.shaped((1, tokens + 1), "int32")
    memory = 12 * tokens * 2048 * 2
    with h100.with_cudnn():
        step = jo.jit(step_of(case.plain_loss, tx), memory=memory, **DONATION)
        assert jo.explain(step.lower(*args).compile()).device_bytes <= memory


def test_a_host_weight_that_both_passes_read_soon_is_fetched_once():
    """XLA would merge the starts of two copies, and then move the buffer of one."""
    params = models.init(1056, h100.shaped)
    params = {"embed": h100.on_host(params["embed"]), "layers": params["layers"]}
    batch = h100.shaped((16, 1056)), h100.shaped((1056, 1056))
    compiled = jo.jit(models.ALL["plain"], memory="1GB").lower(params, *batch).compile()
    h100.assert_transfers_keep_their_buffers(compiled)
    assert h100.schedule(compiled).count("A") == 1


@pytest.mark.slow
def test_a_full_host_holds_attentions_results_and_not_what_is_cheaper_to_compute(monkeypatch):
    """Each layer's input takes 2 GiB, and so does its attention's result. Not all of them fit."""
    monkeypatch.setenv("XLA_PJRT_GPU_HOST_MEMORY_LIMIT_GB", "16")
    module, context = benchmark_module("unchanged"), 1 << 18
    model = dataclasses.replace(module.LLAMA_3_8B, layers=8, context=context)
    case, params = module.Case("", "", model=model), h100.like(jax.eval_shape(model.init_as_list))
    step = jo.jit(case.train_step, memory="44GB", host_memory="200GB", **DONATION)
    with h100.with_cudnn():
        batch = h100.shaped((1, context + 1), "int32")
        lowered = step.lower(params, h100.state_for(case.tx, params), batch)
    assert lowered.as_text().count("@__cudnn$fmhaSoftmax(") == model.layers


@pytest.mark.slow
def test_a_full_host_saves_fewer_inputs_before_it_takes_a_second_backward_pass(monkeypatch):
    """The layers' inputs take 8.6 GB, and the gradients 4.3. A second pass would add 60%."""

    def loss(params, x):
        for up, down in params:
            x += jnp.tanh(x @ up) @ down
        return jnp.mean(x.astype(jnp.float32) ** 2)

    shaped = functools.partial(jax.ShapeDtypeStruct, dtype=jnp.bfloat16)
    params = [(shaped((2048, 16384)), shaped((16384, 2048)))] * 32
    tx = jo.adamw(1e-3, max_grad_norm=1.0, offload=COMPACT)

    def seconds(pool):
        monkeypatch.setenv("XLA_PJRT_GPU_HOST_MEMORY_LIMIT_GB", pool)
        step = jo.jit(step_of(loss, tx), memory="3GB", host_memory="100GB", **DONATION)
        arguments = params, jo.abstract_state(tx, params), shaped((65536, 2048))
        return step.plan(*arguments, hardware="H100").step_seconds

    assert 1 < seconds("12") / seconds("64") < 1.4


def test_a_weight_is_cast_once_if_there_is_room_to_save_the_cast():
    def loss(params, x):
        for w in params:
            x = jnp.tanh(x @ w.astype(x.dtype))
        return jnp.sum(x, dtype=jnp.float32)

    def casts(memory):
        step = jo.jit(step_of(loss, tx), memory=memory, **DONATION)
        lowered = step.lower(params, h100.state_for(tx, params), batch)
        assert jo.explain(lowered.compile()).device_bytes <= memory
        return len(re.findall(r"convert .*xf32>\) -> tensor<4096x4096xbf16>", lowered.as_text()))

    tx, params = jo.adamw(1e-4), [h100.shaped((4096, 4096))] * 8
    batch = h100.shaped((256, 4096), "bfloat16")
    assert casts(4e9) == len(params) < casts(1.9e9)

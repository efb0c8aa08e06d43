"""examples/with_tunix.py, on Tunix's Llama."""

import h100
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import qwix
import with_tunix
from checks import assert_hidden, assert_pinned_and_split, assert_same_losses
from flax import nnx
from helpers import assert_same_bits, snapshot
from tunix.models.llama3 import model as llama
from tunix.sft import peft_trainer

import jax_offload as jo

TOKENS = np.random.default_rng(0).integers(256, size=(6, 8, 16), dtype=np.int32) % 32


def mesh_of(devices):
    return jax.sharding.Mesh(np.reshape(devices, (-1, 1)), ("fsdp", "tp"))


@pytest.fixture(autouse=True)
def mesh():
    with mesh_of(jax.devices()) as mesh:
        yield mesh


def model_of(width=64, layers=2):
    config = llama.ModelConfig(layers, 256, width, 2 * width, 4, width // 4, 2, 10_000, 1e-5)
    graph, state = nnx.split(llama.Llama3(config, rngs=nnx.Rngs(0)))
    shardings = nnx.get_named_sharding(state, mesh_of(jax.devices()))
    return nnx.merge(graph, jax.device_put(state, shardings))  # as Tunix's loaders place it


def inputs_of(tokens):
    rows, length = tokens.shape
    return {
        "input_tokens": tokens,
        "input_mask": jnp.ones_like(tokens),
        "positions": jnp.broadcast_to(jnp.arange(length), tokens.shape),
        "attention_mask": jnp.broadcast_to(jnp.tri(length, dtype=bool), (rows, length, length)),
    }


def config(steps, folder=None, **options):
    return peft_trainer.TrainingConfig(
        eval_every_n_steps=100,
        max_steps=steps,
        checkpoint_root_directory=folder and str(folder),
        **options,
    )


def ours(*args, **options):
    return with_tunix.trainer(model_of(), config(*args, **options), learning_rate=1e-2, eps=1e-4)


def losses(trainer):
    trainer.with_gen_model_input_fn(inputs_of).train(TOKENS)
    return trainer.metrics_logger.get_metric_history("", "loss", "train")


@pytest.mark.parametrize("micro_batches", [1, 2])
def test_the_losses_are_those_with_optax(micro_batches):
    options = {"steps": 6 // micro_batches, "gradient_accumulation_steps": micro_batches}
    theirs = peft_trainer.PeftTrainer(model_of(), optax.adamw(1e-2, eps=1e-4), config(**options))
    assert_same_losses(losses(ours(**options)), losses(theirs))


def test_and_so_are_those_with_lora():
    def adapted():
        lora, x = qwix.LoraProvider(module_path=".*_proj", rank=8, alpha=16), inputs_of(TOKENS[0])
        inputs = x["input_tokens"], x["positions"], None, x["attention_mask"]
        return qwix.apply_lora_to_model(model_of(), lora, *inputs, rngs=nnx.Rngs(1))

    theirs = peft_trainer.PeftTrainer(adapted(), optax.adamw(1e-2, eps=1e-4), config(6))
    trainer = with_tunix.trainer(adapted(), config(6), learning_rate=1e-2, eps=1e-4)
    assert_same_losses(losses(trainer), losses(theirs))


def test_its_checkpoint_resumes_to_the_same_bits(tmp_path, pinning):
    losses(unbroken := ours(6))
    losses(ours(3, tmp_path))
    resumed = ours(6, tmp_path)
    assert len(losses(resumed)) == 3
    expected = snapshot(nnx.state((unbroken.model, unbroken.optimizer)))
    assert_same_bits(nnx.state((resumed.model, resumed.optimizer)), expected)

    pinning()
    for trainer in (ours(6), ours(6, tmp_path)):
        trainer.jit_train_and_eval_step()
        assert_pinned_and_split(nnx.state(trainer.optimizer))
    assert_same_bits(nnx.state(trainer.optimizer), expected[1])


@pytest.mark.compiled
@pytest.mark.parametrize(("devices", "micro_batches"), [(1, 1), (8, 1), (8, 2)])
def test_the_state_is_on_the_host_in_place_and_overlapped(devices, micro_batches):
    trainer = ours(1, gradient_accumulation_steps=micro_batches).with_gen_model_input_fn(inputs_of)
    gpus = mesh_of(h100.mesh(devices).devices)
    step = trainer.jit_train_and_eval_step()[0].func  # with Tunix's donation

    def on_gpus(x):
        if isinstance(x, np.dtype):  # the accumulator has these among its leaves
            return x
        return h100.shaped(x.shape, x.dtype, getattr(x.sharding, "spec", ()), gpus)

    model = model_of(1024, 4)
    sums = peft_trainer.GradientAccumulator(model, nnx.Param, allocate_grads=micro_batches > 1)
    model, sums = jax.tree.map(on_gpus, (model, sums))
    params = nnx.state(model, nnx.Param)
    tx = jo.adamw(1e-2, sharding=jax.tree.map(lambda p: p.sharding, params))
    state = h100.state_for(tx, params)
    optimizer = nnx.Optimizer(
        model, optax.GradientTransformation(lambda _: state, tx.update), wrt=nnx.Param
    )
    optimizer.step.set_value(on_gpus(optimizer.step.get_value()))
    tokens = h100.shaped((4 * devices, 1024), "int32", ["fsdp"], gpus)
    args = model, optimizer, sums, tokens, h100.shaped((), "bool", (), gpus)
    with gpus:
        assert_hidden(step.lower(*args).compile(h100.OPTIONS), state, params, devices)

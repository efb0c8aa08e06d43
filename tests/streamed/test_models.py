"""Each kind of model trains as it does in the plain step, and holds no stack of gradients."""

import optax
import pytest
from steps import (
    MODELS,
    assert_holds_no_stack,
    assert_same_run,
    compiled,
    optimizer_for,
    step_of,
    train,
    with_host_layers,
)

import jax_offload as jo

QUICK = "scanned", "unrolled", "encoder and decoder", "adapters"


@pytest.mark.parametrize(
    "name", [pytest.param(x, marks=[pytest.mark.slow] * (x not in QUICK)) for x in MODELS]
)
def test_it_trains_as_the_plain_step_does_with_optax(name):
    model = MODELS[name]
    ours, theirs = (optimizer_for(name, make(1e-2, eps=1e-3)) for make in (jo.adamw, optax.adamw))
    params = model.init()
    expected, _, losses = train(step_of(model.loss, theirs), params, theirs.init(params))
    params = with_host_layers(params) if model.can_be_on_host else params
    activations = "host" if model.can_be_on_host else "device"
    step = jo.streamed(step_of(model.loss, ours), activations=activations)
    actual = train(step, params, ours.init(params))
    assert_same_run(actual[::2], (expected, losses), 1e-2 if "cast" in name else 1e-5)


@pytest.mark.slow
@pytest.mark.compiled
@pytest.mark.parametrize("name", MODELS)
def test_no_stack_of_gradients_is_held(name):
    model, tx = MODELS[name], optimizer_for(name, jo.adamw(1e-2))
    shapes = model.shapes(depth=24 if name == "unrolled" else 128, width=1024)
    assert_holds_no_stack(compiled(step_of(model.loss, tx), tx, shapes), shapes["layers"])

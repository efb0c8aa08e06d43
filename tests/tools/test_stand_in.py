"""The model that the planner reads from a config, or guesses from shapes."""

import json
import math

import jax
import pytest
from hypothesis import given
from hypothesis import strategies as st
from model_configs import GEMMA4_12B, LLAMA_3_8B, QWEN3_4B, QWEN3_5_9B, QWEN3_30B_A3B

from jax_offload._tools.planner import stand_in
from jax_offload.finetune.models.configs import from_config


def size(model):
    return sum(x.size for x in jax.tree.leaves(model.abstract()))


@given(
    st.sampled_from([(896, 24, 4864), (2048, 16, 8192), (4096, 32, 14336), (8192, 80, 28672)]),
    st.sampled_from([None, 0, 1]),
    st.booleans(),
    st.booleans(),
    st.sampled_from([1, 8, 128]),
    st.sampled_from([12, 50000]),
    st.integers(0, 5),
)
def test_the_model_is_found_in_any_layout(
    sizes, axis, tied, transposed, experts, vocabulary, vectors
):
    width, layers, hidden = sizes
    mlp = [(experts, *x)[experts == 1 :] for x in [(width, hidden)] * 2 + [(hidden, width)]]
    layer = [(width, width), (width, 128)] * 2 + [(width,)] * 2 + [(128,)] * vectors
    layer += [(*x[:-2], *x[:-3:-1]) for x in mlp] if transposed else mlp
    shapes = layer * layers if axis is None else [(*x[:axis], layers, *x[axis:]) for x in layer]
    found = stand_in.of_shapes([*shapes, *[(vocabulary, width)] * (2 - tied)], 2)
    model, mlp = found.model, found.model.layers[0].mlp
    assert (model.width, len(model.layers), found.layer_axis) == (width, layers, axis)
    assert (model.vocabulary, model.tied, found.ungated) == (vocabulary, tied, 0)
    assert (mlp.width, getattr(mlp, "count", 1)) == (hidden, experts)


@pytest.mark.parametrize(
    ("shapes", "width"),
    [
        ([(768, 12, 64)] * 36 + [(12, 64, 768), (768, 3072), (3072, 768)] * 12, 768),
        ([(128256, 4096)] * 2 + [(4096, 14336), (4096, 1024), (4096, 4096), (4096,)] * 64, 4096),
    ],
    ids=["heads as an axis", "large vocabulary"],
)
def test_the_width_is_found_in_other_layouts(shapes, width):
    found = stand_in.of_shapes(shapes, 2)
    assert (found.model.width, found.layer_axis) == (width, None)
    assert size(found.model) == pytest.approx(sum(map(math.prod, shapes)), rel=0.01)


@pytest.mark.parametrize("stacked", [True, False], ids=["stacked", "a list"])
@pytest.mark.parametrize(
    "config",
    [
        QWEN3_4B,
        QWEN3_4B | dict(model_type="qwen2"),
        LLAMA_3_8B | dict(model_type="olmo3", num_hidden_layers=64),
        LLAMA_3_8B | dict(model_type="phi3"),
        GEMMA4_12B,
        QWEN3_5_9B,
        dict(model_type="qwen3_5_moe_text"),
    ],
    ids=lambda x: x["model_type"],
)
def test_a_familys_shapes_give_its_width_and_depth(config, stacked):
    real = from_config(config)
    shapes = [x.shape for x in jax.tree.leaves(real.abstract())]
    if not stacked:
        rest = [x for x in shapes if x in ((real.vocabulary, real.width), (real.width,))]
        shapes = rest + [x[1:] for x in shapes if x not in rest for _ in range(x[0])]
    found = stand_in.of_shapes(shapes, 8)
    assert (found.model.width, len(found.model.layers)) == (real.width, len(real.layers))
    assert (found.model.vocabulary, found.layer_axis) == (real.vocabulary, 0 if stacked else None)


@pytest.mark.parametrize("depths", [(4, 28), (1, 31), (16, 16)])
def test_two_scans_are_planned_as_one_of_both_depths(depths):
    layer = [(4096, 4096), (4096, 1024), (4096, 14336), (4096,)] * 2 + [(14336, 4096)]
    two, one = (
        stand_in.of_shapes([(128256, 4096), *((n, *x) for n in scans for x in layer)], 2)
        for scans in (depths, [32])
    )
    assert two == one


@given(st.integers(10**6, 10**12))
def test_a_usual_transformer_has_the_size_asked_for(count):
    assert size(stand_in.of_size(count)) == pytest.approx(count, rel=1e-3)


GPT2 = dict(model_type="gpt2", vocab_size=50257, n_embd=1600, n_layer=48, n_head=25)
# As published for Gemma 3 4B. Its text model has 3.88 G parameters, with the class's vocabulary.
GEMMA3 = dict(model_type="gemma3_text", hidden_size=2560, intermediate_size=10240)
GEMMA3 |= dict(num_hidden_layers=34, sliding_window=1024)


@pytest.mark.parametrize(
    ("config", "published"),
    [
        (LLAMA_3_8B, 8.03e9),
        (LLAMA_3_8B | dict(model_type="mixtral", vocab_size=32000, num_local_experts=8), 46.7e9),
        (QWEN3_30B_A3B, 30.5e9),
        (GPT2, 1.557e9),
        (dict(model_type="gemma3", text_config=GEMMA3), 3.88e9),
    ],
    ids=["llama", "mixtral", "qwen3_moe", "gpt2", "gemma3"],
)
def test_a_config_gives_the_published_size(tmp_path, config, published):
    (tmp_path / "config.json").write_text(json.dumps(config), "utf-16")
    folder, file = (stand_in.of_config(str(x)) for x in (tmp_path, tmp_path / "config.json"))
    assert size(folder.model) == pytest.approx(published, rel=3e-3)
    assert folder == file


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        (dict(model_type="mamba"), "mamba"),
        (dict(hidden_size=None), "hidden_size"),
        (dict(num_hidden_layers="32"), "num_hidden_layers='32'"),
        (dict(num_attention_heads=0), "num_attention_heads=0"),
    ],
)
def test_a_config_that_would_be_misread_is_refused(tmp_path, command, changes, words):
    (tmp_path / "config.json").write_text(json.dumps(LLAMA_3_8B | changes))
    status, _, error = command(f"plan {tmp_path} --tokens=8k")
    assert (status, words in error) == (2, True)

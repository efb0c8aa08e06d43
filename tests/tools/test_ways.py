"""`Plan.ways`: what it finds, its code, and its figures against compiled and measured steps."""

import dataclasses
import functools
import json
import pickle
import re
import shlex
from xml.etree import ElementTree

import h100
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import assert_close, benchmark_module, random_tree
from model_configs import LLAMA_3_8B, QWEN3_30B_A3B

import jax_offload as jo
from jax_offload._schedule import cards
from jax_offload._schedule.hardware import EXAMPLE
from jax_offload._tools.planner import ways
from jax_offload.finetune import planning
from jax_offload.finetune.config import parse
from jax_offload.finetune.models.configs import from_config
from jax_offload.finetune.models.kernels import Kernel
from jax_offload.finetune.models.model import Packed
from jax_offload.finetune.rows import LONGEST_PACKED

slow = functools.partial(pytest.param, marks=pytest.mark.slow)


def llama(vocabulary=128256, width=4096, layers=32, kv=1024, hidden=14336):
    matrices = [(width, width), (width, kv), (width, hidden)] * 2 + [(hidden, width), (width,)]
    shapes = [(vocabulary, width), (width, vocabulary), *((layers, *x) for x in matrices)]
    return [jax.ShapeDtypeStruct(x, "bfloat16") for x in shapes]


def plan(params, tokens, device, host, **settings):
    memory = dict(device_memory=device * 1e9, host_memory=host * 1e9)
    return jo.plan(params, tokens_per_step=tokens, hardware=EXAMPLE, **memory, **settings)


@pytest.fixture(scope="module")
def tight():
    return plan(llama(), 16384, 22, 45)


def test_it_finds_a_way_where_no_plain_step_fits(tight):
    assert tight.best is None
    with pytest.raises(MemoryError, match=r"Plan\.ways"):
        jo.adamw(1e-3, offload=tight.offload)
    for way in tight.ways:
        assert way.device_bytes <= 22e9
        assert way.host_bytes <= 45e9
    way = tight.ways[0]
    assert way.chunk_loss
    assert "state" in way.on_host
    assert way.host_shapes
    assert set(way.host_shapes) <= {x.shape for x in llama()}


@pytest.mark.slow
def test_near_the_limit_each_clip_is_tried():
    ways = plan(llama(32000, 2048, 16, 512, 8192), 16384, 1.5, 12).ways
    assert ways and all(x.device_bytes <= 1.5e9 for x in ways)


@pytest.mark.slow
def test_a_scan_does_not_leave_half_of_the_card_empty():
    params = llama(151936, 5120, 40, 1024, 17408)
    limits = dict(device_memory="44GB", hardware="H100", host_memory="125GB")
    ways = jo.plan(params, tokens_per_step=16384, context=4096, optimizer="lion", **limits).ways
    assert all(x.device_bytes > 0.6 * 44e9 for x in ways)


def test_it_prints_one_table_and_the_code(tight):
    lines, page = str(tight).splitlines(), ElementTree.fromstring(f"<p>{tight._repr_html_()}</p>")
    rows = [x.split() for x in lines if x.startswith(("global ", "by layer "))]
    assert [x[-1] for x in rows] == [f"{x.step_seconds * 1e3:,.0f}" for x in tight.ways]
    assert [" ".join(x.itertext()).split() for x in page.findall("table/tbody/tr")] == rows
    assert tight.ways[0].code in str(tight)
    assert "step = jo.jit(train_step, donate_argnums=(0, 1), memory='22GB'" in str(tight)
    assert all(words in " ".join(str(tight).split()) for words in tight.ways[0].gives_up)


def test_a_plan_is_pickled_with_its_answers(tight):
    opened = pickle.loads(pickle.dumps(tight))
    assert (opened, str(opened)) == (tight, str(tight))


def test_adapters_fit_where_all_weights_do_not():
    (way,) = plan(llama(), 16384, 12, 20, lora=16).ways
    assert way.device_bytes + way.host_bytes > 2 * 8.03e9
    assert (way.gives_up, "weights" in way.on_host) == ((), True)


@pytest.mark.slow
def test_with_room_for_everything_it_gives_up_nothing_even_with_few_tokens():
    way = plan(llama(vocabulary=12), 16384, 1000, 100).ways[0]
    assert (way.gives_up, way.on_host, way.host_bytes) == ((), (), 0)
    products = 6 * 6.98e9 * 16384 / EXAMPLE.matmul_flops
    assert products < way.step_seconds < 1.5 * products


@pytest.mark.slow
def test_what_it_says_is_lacking_is_enough():
    found = plan(llama(), 16384, 16, 12)
    assert not found.ways
    for remedy in found.advice.partition("One would with ")[2].split(", or with "):
        more = {where: float(x) for x, where in re.findall(r"([\d.]+) GB more on (\w+)", remedy)}
        assert plan(llama(), 16384, 16 + more.get("each", 0), 12 + more.get("the", 0)).ways, remedy


@pytest.mark.parametrize(("variable", "share"), [("", 0.75), ("0.96", 0.96), (".5", 0.5)])
def test_it_counts_on_the_share_of_the_card_that_jax_takes(monkeypatch, variable, share):
    """CUDA reports 85.0 GB of an H100."""
    monkeypatch.setenv(cards.POOL_VARIABLE, variable)
    found = jo.plan(llama(), tokens_per_step=8, hardware="H100")
    assert found.hardware.device_memory == pytest.approx(share * 85.0e9, rel=0.015)
    monkeypatch.setenv(cards.POOL_VARIABLE, "96")
    with pytest.raises(ValueError, match="must be a share"):
        jo.plan(llama(), tokens_per_step=8, hardware="H100")


def small_model():
    layers = {"up": (6, 64, 256), "down": (6, 256, 64), "gain": (6, 64)}
    return random_tree(0, {"embed": (96, 64)}, scale=0.1) | {
        "layers": random_tree(1, layers, scale=0.1)
    }


def loss(params, tokens):
    def block(x, w):
        return x + jnp.tanh((x * w["gain"][None]) @ w["up"]) @ w["down"], None

    x, _ = jax.lax.scan(jax.checkpoint(block), params["embed"][tokens], params["layers"])
    return 100 * jnp.mean((x @ params["embed"].T) ** 2)


def first_update(way, params):
    def train_step(params, state, batch):
        updates, state = names["tx"].update(jax.grad(loss)(params, batch), state, params)
        return optax.apply_updates(params, updates), state

    names = dict(jax=jax, jo=jo, optax=optax, train_step=train_step)
    exec(way.code, names := names | {"params": jax.tree.map(jnp.copy, params)})
    run = names["params"], names["tx"].init(names["params"])
    for batch in np.split(np.arange(96), way.accumulate):
        run = names["step"](*run, batch)
    return jax.tree.map(lambda new, old: np.asarray(new) - old, run[0], params), run[1]


STACKED = optax.contrib.MuonDimensionNumbers(1, 2)
NUMBERS = {"embed": None, "layers": {"up": STACKED, "down": STACKED, "gain": None}}
MUON = functools.partial(optax.contrib.muon, muon_weight_dimension_numbers=NUMBERS)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("settings", "reference"),
    [({}, optax.adamw), (dict(optimizer="muon", accumulate=2), MUON)],
    ids=["adamw", "muon"],
)
def test_the_code_of_an_exact_way_takes_optaxs_step(settings, reference):
    params = small_model()
    way = next(x for x in plan(params, 96, 1, 1, context=48, **settings).ways if not x.gives_up)
    tx = optax.chain(optax.clip_by_global_norm(1.0), reference(1e-5))
    with jax.numpy_rank_promotion("allow"):
        expected, _ = tx.update(jax.grad(loss)(params, np.arange(96)), tx.init(params), params)
    assert_close(first_update(way, params)[0], expected, 0.02)


@pytest.mark.slow
def test_the_code_of_a_clip_by_layer_has_a_share_for_each_layer():
    params = small_model()
    way = next(x for x in plan(params, 96, 1, 1, optimizer="lion").ways if x.clip == "by layer")
    _, (clip, _) = first_update(way, params)
    assert sum(x.size for x in jax.tree.leaves(clip.shares)) == 1 + 3 * 6


@pytest.mark.slow
@pytest.mark.compiled
def test_its_code_compiles_to_the_planned_bytes():
    """The benchmark planner_memory has more cases."""
    suite = benchmark_module("planner")
    planned = suite.Planned(suite.CASES[0], "H100", "125GB")
    compiled = suite.compiled_for_an_h100(planned)
    assert planned.way.device_bytes == pytest.approx(compiled.device_bytes, rel=0.1)
    assert planned.way.host_bytes == pytest.approx(compiled.host_bytes, rel=0.1)


@pytest.mark.slow
def test_its_code_moves_the_planned_bytes_of_weights_stored_as_out_by_in():
    model = dataclasses.replace(from_config(LLAMA_3_8B), kernel=Kernel(9.0))
    params = model.abstract()
    assert (32, 1024, 4096) in [x.shape for x in jax.tree.leaves(params)]
    way = plan(params, 8192, 12, 45, context=4096).ways[0]

    def train_step(params, state, batch):
        return jo.apply_gradients(names["tx"], jax.grad(model.loss)(params, batch), state, params)

    exec(way.code, names := dict(jax=jax, jo=jo, optax=optax, train_step=train_step, params=params))
    arguments = params, jo.abstract_state(names["tx"], params), np.zeros((2, 4097), np.int32)
    with h100.with_cudnn():
        schedule = names["step"].plan(*arguments, hardware=EXAMPLE)
    assert "weights" in way.on_host
    assert way.host_bytes == pytest.approx(schedule.host_bytes, rel=0.05)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("index", "device_bytes"),
    [(2, 20.1e9), (6, 21.0e9), (10, 75.1e9)],
    ids=["bfloat16", "float8", "a global clip"],
)
def test_its_figures_for_a_list_are_near_those_measured_on_a_gpu(index, device_bytes):
    """The benchmark planner_times has more cases."""
    suite = benchmark_module("planner")
    way = suite.planned_way(row := suite.MEASURED[index])
    assert way.step_seconds == pytest.approx(row.seconds, rel=0.1)
    assert way.device_bytes == pytest.approx(device_bytes, rel=0.1)


@pytest.fixture
def cudnn(monkeypatch):
    monkeypatch.setattr(Kernel, "of", lambda _, deterministic: Kernel(9.0, deterministic))


def tuned(flags, hardware):
    """What the fine-tuner plans for packed rows on that hardware."""
    config = parse([*flags, "--learning-rate=1e-5"])
    with open(f"{config.model}/config.json") as file:
        model, shape = from_config(json.load(file)), (config.batch, config.context)
    tokens = np.zeros((config.batch, config.context + 1), np.int32)
    examples = np.ones(shape, np.int32) if config.context <= LONGEST_PACKED else None
    batch = Packed(tokens, examples, np.ones(shape, np.float32))
    machine = planning.Machine(int(0.95 * hardware.device_memory), hardware.host_memory, hardware)
    with h100.with_cudnn():
        return planning.Planner(config, model, batch, machine, compiles=False).for_a_new_run()


@pytest.mark.parametrize(
    ("config", "options"),
    [
        slow(LLAMA_3_8B, "--lora 16 --card RTX 4090 --matmuls float8"),
        slow(QWEN3_30B_A3B, "--card H100 --optimizer lion --device-memory 22GB"),
        slow(
            LLAMA_3_8B | {"max_position_embeddings": 1 << 18},
            "--tokens 256Ki --context 256Ki --card H100 --device-memory 72GB --host-memory 117GB",
        ),
    ],
    ids=["adapters", "experts", "a row that needs short stacks"],
)
def test_the_fine_tuner_agrees_with_its_command(tmp_path, command, cudnn, config, options):
    (tmp_path / "config.json").write_text(json.dumps(config))
    found = json.loads(command(f"plan {tmp_path} --tokens 16Ki {options} --json")[1])
    way = found["ways"][0]
    # In a longer run the fine-tuner may unroll its layers, which the planner does not try.
    flags = [*shlex.split(way["command"])[2:], "--steps=1"]
    schedule = tuned(flags, jo.Hardware(**found["hardware"])).schedule
    assert way["step_seconds"] == pytest.approx(schedule.step_seconds, rel=0.1)
    total = schedule.device_bytes + schedule.host_bytes
    assert way["device_bytes"] + way["host_bytes"] == pytest.approx(total, rel=0.1)


@pytest.mark.slow
def test_a_step_is_divided_into_the_calls_that_the_fine_tuner_takes(tmp_path, command, cudnn):
    (tmp_path / "config.json").write_text(json.dumps(LLAMA_3_8B))
    options = "--tokens 256Ki --context 4096 --lora 16 --card 4090 --host-memory 40GB"
    found = json.loads(command(f"plan {tmp_path} {options} --json")[1])
    flags = ["data", "run", f"--model={tmp_path}", "--batch=64", "--context=4096", "--lora=16"]
    recipe = tuned(flags, jo.Hardware(**found["hardware"])).step.recipe
    assert found["ways"][0]["accumulate"] == recipe.accumulate > 1
    assert found["ways"][0]["host_bytes"] <= 40e9


@pytest.mark.slow
def test_the_fine_tuner_agrees_that_nothing_fits(tmp_path, command, cudnn):
    (tmp_path / "config.json").write_text(json.dumps(QWEN3_30B_A3B))
    found = json.loads(
        command(f"plan {tmp_path} --tokens 2Ki --card 4090 --host-memory 60GB --json")[1]
    )
    assert not found["ways"]
    flags = ["data", "run", f"--model={tmp_path}", "--batch=1", "--context=2048"]
    with pytest.raises(MemoryError, match="does not fit"):
        tuned(flags, jo.Hardware(**found["hardware"]))


@pytest.mark.slow
def test_muon_takes_no_axis_of_heads_for_that_of_a_matrix():
    shapes = [
        (8, 64, 4, 16),
        (8, 4, 16),
        (8, 4, 16, 64),
        (8, 64, 256),
        (8, 256, 64),
        (8, 64),
        (99, 64),
    ]
    params = [jax.ShapeDtypeStruct(x, "float32") for x in shapes]
    code = plan(params, 64, 1, 1, optimizer="muon").ways[0].code
    assert "matrices = [(8, 64, 256), (8, 256, 64)]" in code


@pytest.mark.parametrize(
    ("typed", "card"),
    [
        ("4090", "RTX 4090"),
        ("rtx4090", "RTX 4090"),
        ("NVIDIA GeForce RTX 4090", "RTX 4090"),
        ("NVIDIA H100 80GB HBM3", "H100"),
        ("h100-pcie", "H100 PCIe"),
        ("NVIDIA A100-SXM4-40GB", "A100 40GB"),
        ("a100 80 GB", "A100 80GB"),
    ],
)
def test_a_card_is_found_as_it_is_typed(typed, card):
    assert cards.find_card(typed) == card


@pytest.mark.parametrize(
    ("typed", "words"),
    [("A100", "ambiguous"), ("H100 NVL", "not known"), ("RTX 4090 Laptop GPU", "not known")],
)
def test_another_card_is_not_taken_for_a_known_one(typed, words):
    with pytest.raises(ValueError, match=words):
        cards.find_card(typed)


def test_the_advice_schedules_no_step_that_was_tried_as_a_way(monkeypatch):
    asked, scheduled = [], ways._scheduled

    def noting(work, recipe):
        asked.append((recipe, work.batch, work.hardware.host_memory))
        return scheduled(work, recipe)

    monkeypatch.setattr(ways, "_scheduled", noting)
    assert "No way fits" in plan(llama(), 2048, 1, 200).advice
    assert len(asked) == len(set(asked)) > 1

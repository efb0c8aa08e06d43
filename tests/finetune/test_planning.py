"""How the fine-tuner fits a run to the machine."""

import dataclasses
import json
import re
import types

import h100
import jax
import numpy as np
import optax
import pytest
from model_configs import GEMMA4_12B, LLAMA_3_8B, QWEN3_32B
from run_folders import read
from tiny_llama import CONFIG, arguments, finetune, load, write_byte_tokenizer, write_model

from jax_offload._schedule.hardware import EXAMPLE
from jax_offload.finetune import checkpoints, job, planning, recipe, rows
from jax_offload.finetune.config import parse
from jax_offload.finetune.models.configs import from_config, read_model
from jax_offload.finetune.models.kernels import Kernel
from jax_offload.finetune.models.model import Packed
from jax_offload.finetune.step import Step

MACHINE = planning.Machine(60 * 10**9, 120 * 10**9, EXAMPLE)


def planner(config, *flags, machine=MACHINE, is_packed=True):
    settings = parse(["text", "run", "--context=4096", "--learning-rate=1e-5", *flags])
    shape = settings.batch, settings.context
    tokens = np.zeros((settings.batch, settings.context + 1), np.int32)
    batch = Packed(
        tokens, np.ones(shape, np.int32) if is_packed else None, np.ones(shape, np.float32)
    )
    return planning.Planner(settings, from_config(config), batch, machine, compiles=False)


def compiled(chooser, plan):
    params = plan.step.recipe.abstract(plan.step.model)
    arguments = h100.like((plan.schedule.shapes[0], params, chooser.batch))
    return plan.step.call.lower(*arguments).compile()


@pytest.fixture
def on_an_h100(monkeypatch):
    monkeypatch.setattr(Kernel, "of", lambda _, deterministic: Kernel(9.0, deterministic))
    with h100.with_cudnn():
        yield


@pytest.mark.slow
@pytest.mark.compiled
@pytest.mark.parametrize(
    ("config", "flags"),
    [
        (LLAMA_3_8B, ["--moments=int8", "--remainder=int8"]),
        (QWEN3_32B, ["--lora=16"]),
    ],
    ids=["all weights", "adapters"],
)
def test_packed_rows_of_a_large_model_compile_for_a_small_card(on_an_h100, config, flags):
    chooser = planner(config, "--batch=8", "--device-memory=22GB", *flags)
    plan = chooser.for_a_new_run()
    chosen = plan.step.recipe
    assert (chosen.clip, chosen.accumulate) == ("global", 1)
    memory = (program := compiled(chooser, plan)).memory_analysis()
    assert memory.argument_size_in_bytes + memory.temp_size_in_bytes < 22e9
    assert memory.host_alias_size_in_bytes == memory.host_argument_size_in_bytes > 20e9
    assert not h100.host_copies(program)


@pytest.mark.slow
@pytest.mark.compiled
def test_a_row_of_262144_tokens_compiles_within_the_card_and_the_pinned_pool(on_an_h100):
    flags = "--batch=1", "--context=262144", "--clip=by-layer", "--moments=int8", "--remainder=int8"
    config = LLAMA_3_8B | {"max_position_embeddings": 1 << 18}
    # A longer run would unroll its layers, which takes minutes to compile.
    chooser = planner(config, *flags, "--device-memory=72GB", "--steps=1", is_packed=False)
    memory = compiled(chooser, chooser.for_a_new_run()).memory_analysis()
    assert memory.argument_size_in_bytes + memory.temp_size_in_bytes < 72e9
    assert memory.host_temp_size_in_bytes <= 60 << 30
    assert memory.host_argument_size_in_bytes + (64 << 30) < MACHINE.host_memory


@pytest.mark.slow
@pytest.mark.compiled
def test_the_logits_do_not_wait_for_the_updates_that_check_the_loss(on_an_h100):
    flags = "--batch=4", "--moments=int8", "--remainder=int8", "--device-memory=22GB"
    chooser = planner(LLAMA_3_8B | {"num_hidden_layers": 4}, *flags)
    text = compiled(chooser, chooser.for_a_new_run()).as_text()
    assert ",128256]" in text and "[4,4096,128256]" not in text


@pytest.mark.slow
def test_the_logits_do_not_wait_for_a_loop_of_updates_behind_a_lone_layer(on_an_h100):
    """Gemma's sixth layer is unlike those before it. The logits would take 17 GB."""
    flags = "--batch=32", "--context=1024", "--clip=by-layer", "--moments=int8", "--remainder=int8"
    chooser = planner(GEMMA4_12B | {"num_hidden_layers": 6}, *flags, "--device-memory=16GB")
    assert chooser.for_a_new_run().step.recipe.accumulate == 1


def choose(monkeypatch, seconds, *flags, saved=None, config=CONFIG):
    """`seconds(recipe)` stands in for the scheduler. It gives None if the recipe does not fit."""

    def plan(step, *_):
        if (found := seconds(step.recipe)) is None:
            raise MemoryError("It lacks 3 GB. jax_offload.Offload(...) is smaller.")
        sizes = dict(device_bytes=step.recipe.device_memory, host_bytes=10**9)
        return types.SimpleNamespace(step_seconds=found, **sizes)

    monkeypatch.setattr(Step, "plan", plan)
    chooser = planner(config, "--batch=12", *flags)
    found = chooser.for_a_saved_run(saved) if saved else chooser.for_a_new_run()
    return found.step.recipe, str(found)


def test_a_master_is_given_up_only_if_no_number_of_calls_fits(monkeypatch):
    def with_a_master_from(calls):
        return lambda x: 1 if x.remainder == "none" else 9 if x.accumulate >= calls else None

    found, words = choose(monkeypatch, with_a_master_from(3))
    assert (found.accumulate, found.moments, found.remainder) == (4, "float32", "float32")
    assert "optax's global clip and a float32 master" in words
    found, words = choose(monkeypatch, with_a_master_from(99))
    assert (found.accumulate, found.remainder) == (1, "none")
    assert "There is no master" in words
    with pytest.raises(MemoryError, match=r"^It lacks 3 GB\. Nor does it fit .*--lora"):
        choose(monkeypatch, with_a_master_from(99), "--remainder=int8")
    with pytest.raises(ValueError, match="--accumulate 5 does not divide --batch 12"):
        choose(monkeypatch, with_a_master_from(1), "--accumulate=5")


def test_a_compact_format_is_taken_when_it_saves_a_tenth_of_the_time(monkeypatch):
    def chosen(*seconds, flags=()):
        times = dict(zip(["float32", "bfloat16", "int8"], seconds, strict=True))
        return choose(monkeypatch, lambda x: times[x.moments], *flags)

    assert chosen(1, 0.95, 0.91)[0].moments == "float32"
    assert chosen(1, 0.95, 0.89)[0].moments == "int8"
    assert chosen(None, 1, 0.95)[0].moments == "bfloat16"
    assert chosen(1, 0.5, 0.1, flags=["--moments=float32"])[0].offload == recipe.Recipe().offload
    found, words = chosen(1, 0.88, 0.85)
    assert found.moments == "bfloat16"
    assert "save 12% of the time" in words


@pytest.mark.parametrize(("long", "size"), [(None, 8), (1.04, 8), (1.02, 0)])
def test_stacks_are_cut_only_if_that_fits_better_or_is_faster(monkeypatch, long, size):
    deep = CONFIG | {"num_hidden_layers": 30}
    found, _ = choose(monkeypatch, lambda x: 1 if x.stack_size else long, config=deep)
    assert found.stack_size == size
    lengths = [len(x.numbers) for x in found.applied_to(from_config(deep)).stacks.values()]
    assert lengths == ([8, 8, 8, 6] if size else [30])
    assert choose(monkeypatch, lambda _: 1, saved=found, config=deep)[0] == found


@pytest.mark.parametrize(
    ("steps", "unrolled", "size"),
    [(100, 0.5, 0), (10_000, 0.9, 1), (10_000, 0.99, 0), (10_000, None, 0)],
)
def test_layers_are_unrolled_if_the_run_is_long_enough_to_gain(monkeypatch, steps, unrolled, size):
    def seconds(recipe):
        return unrolled if recipe.stack_size == 1 else 1

    deep = CONFIG | {"num_hidden_layers": 30}
    found, words = choose(monkeypatch, seconds, f"--steps={steps}", config=deep)
    assert (found.stack_size, "unrolled" in words) == (size, size == 1)


@pytest.mark.parametrize(("failing", "size"), [({1}, 0), ({0, 1}, 8)])
def test_stacks_that_fail_to_compile_cost_neither_calls_nor_the_master(monkeypatch, failing, size):
    def checked(_, plan):
        if plan.step.recipe.stack_size in failing:
            raise MemoryError
        return plan

    def seconds(recipe):
        return 0.5 if recipe.stack_size == 1 else 1

    monkeypatch.setattr(planning.Planner, "_checked", checked)
    deep = CONFIG | {"num_hidden_layers": 30}
    found, _ = choose(monkeypatch, seconds, "--steps=10000", config=deep)
    assert (found.stack_size, found.accumulate, found.remainder) == (size, 1, "float32")


@pytest.mark.slow
@pytest.mark.parametrize("flags", [["--clip=by-layer"], ["--lora=2", "--merge"]], ids=str)
def test_a_run_in_short_stacks_resumes_and_exports_what_one_in_long_stacks_does(
    home, monkeypatch, flags
):
    def run(name, steps):
        more = f"--steps={steps}", "--warmup=1", "--moments=float32", f"--export={home / name}.out"
        finetune(arguments(home, name, *more, *flags))
        with checkpoints.opened(home / name) as folder:
            return folder.record["recipe"]["stack_size"], load(home / f"{name}.out")[1]

    with monkeypatch.context() as patch:
        patch.setattr(recipe, "_SHORTEST_STACK", 1)
        patch.setattr(planning.Planner, "_layouts", lambda _, plan: [plan])
        run("short", 2)
    (short, ours), (long, expected) = run("short", 4), run("long", 4)
    assert (short, long) == (1, 0)
    moved = optax.tree.norm(optax.tree.sub(expected, load(home / "model")[1]))
    assert optax.tree.norm(optax.tree.sub(ours, expected)) < 0.1 * moved


def test_a_saved_run_keeps_its_sizes_of_memory_unless_there_is_less(monkeypatch):
    new, _ = choose(monkeypatch, lambda _: 1)
    assert (new.device_memory, new.host_memory) == MACHINE[:2]
    assert (new.deterministic, new.attention) == (False, "cudnn")
    small, large = (dataclasses.replace(new, device_memory=x * 10**9) for x in (20, 90))
    assert choose(monkeypatch, lambda _: 1, saved=small)[0] == small
    found, words = choose(monkeypatch, lambda _: 1, saved=large)
    assert found == new
    assert "less memory than before" in words


def test_an_earlier_run_stays_deterministic_unless_a_flag_says_otherwise(monkeypatch):
    saved = recipe.Recipe.of({"moments": "int8", "host_weights": ["mlp.up_proj.weight"]})
    found, _ = choose(monkeypatch, lambda _: 1, saved=saved)
    assert found.compiler_options == {"xla_gpu_deterministic_ops": True}
    assert not choose(monkeypatch, lambda _: 1, "--no-deterministic", saved=saved)[0].deterministic


def test_a_dry_run_gives_the_disk_and_the_time_and_reads_no_weights(home, monkeypatch, capsys):
    monkeypatch.setattr(planning, "this_machine", lambda: MACHINE)
    (home / "model/config.json").write_text(json.dumps(LLAMA_3_8B))
    (home / "model/model.safetensors").unlink()
    monkeypatch.setattr("shutil.disk_usage", lambda _: types.SimpleNamespace(free=100e9))
    flags = "--steps=1000", "--moments=int8", "--remainder=none", "--dry-run"
    command = arguments(home, "run", *flags, f"--export={home / 'new/out'}")
    finetune(command)
    output = capsys.readouterr().out
    # Two checkpoints of 8.03 G weights, each with two bytes and 2.25 of state.
    assert "disk: 68.3 GB for checkpoints, 16.1 GB for the export" in output
    call = float(re.search(r"time of a call +(\S+) s", output)[1])
    minutes, seconds = re.search(r"time: about 0:(\d+):(\d+) for 1,000 steps", output).groups()
    assert 60 * int(minutes) + int(seconds) == pytest.approx(1000 * call, abs=1)
    assert not (home / "new").exists()
    assert not list(home.glob("run/step_*"))


@pytest.mark.parametrize(
    ("sizes", "context"),
    [([60, 100, 200], 1024), ([100] * 30 + [1500], 2048), ([1100], 8192), ([100, 5000], 8192)],
)
def test_long_rows_are_divided_as_far_as_their_examples_gain_by_it(home, sizes, context):
    folder = write_model(home / "model", CONFIG | {"vocab_size": 259, "eos_token_id": 256})
    write_byte_tokenizer(folder, ["<eos>"], eos_token="<eos>")
    lines = [json.dumps({"prompt": "?", "completion": "a" * (x - 2)}) for x in sizes * 8]
    (home / "text").write_text("\n".join(lines))
    whole = read(home, flags=["--context=8192", "--batch=1"]).batches
    wide = dataclasses.replace(from_config(LLAMA_3_8B), stop_tokens=read_model(folder).stop_tokens)
    assert rows.best_context(whole, wide) == context
    found = rows.divided(whole, context)
    assert jax.tree.leaves(found.train(1))[0].shape == (8192 // context, context + 1)
    for ours, theirs in (found.training, whole.training), (found.scored, whole.scored):
        answers = [x.batch(range(len(x))).weights.sum() for x in (ours, theirs)]
        assert answers[0] == answers[1]
        assert sorted(ours.pieces["example"]) == sorted(theirs.pieces["example"])


def test_rows_too_long_for_a_mask_have_one_example_each(home, monkeypatch, capsys):
    monkeypatch.setattr(rows, "LONGEST_PACKED", 7)
    (home / "text").write_text("\n".join(['{"text": "w1 w2"}'] * 40))
    (home / "model/tokenizer_config.json").write_text('{"eos_token": "<s>"}')
    with checkpoints.opened(home / "run") as folder:
        found = job.Job(parse(arguments(home, "run", "--eval-size=0", "--dry-run")), folder)
    batch = found.data.batches.train(1)
    assert (batch.examples, batch.tokens.tolist()) == (None, [[0, 3, 4, 0, 0, 0, 0, 0, 0]] * 4)
    assert "has one example, and needs no mask. An epoch is then 10" in capsys.readouterr().out

"""Takes a run through its phases: read, plan, load, train, export and sample."""

import contextlib
import dataclasses
import json
import time
from pathlib import Path
from typing import Any

import jax

import jax_offload as jo
from jax_offload.finetune import checkpoints as checkpointing
from jax_offload.finetune import (
    diagnosis,
    disk,
    earlier_runs,
    forecast,
    planning,
    rows,
    stopping,
    training,
)
from jax_offload.finetune import export as exporting
from jax_offload.finetune import recipe as recipes
from jax_offload.finetune.checkpoints import Checkpoints, Run
from jax_offload.finetune.compare import compare
from jax_offload.finetune.config import Config, flag
from jax_offload.finetune.data import reading
from jax_offload.finetune.data.tokenizer import Tokenizer, read_template
from jax_offload.finetune.evaluation import Evaluator
from jax_offload.finetune.export import Export
from jax_offload.finetune.metrics import Metrics
from jax_offload.finetune.models import files, lora, peft_files
from jax_offload.finetune.models.configs import read_model
from jax_offload.finetune.models.model import Params
from jax_offload.finetune.models.naming import may_pass_on
from jax_offload.finetune.models.sampling import Sampler
from jax_offload.finetune.models.weights import read_weights, require_fitting
from jax_offload.finetune.progress import Progress
from jax_offload.finetune.recipe import PLACEMENT, Recipe
from jax_offload.finetune.stopping import say

# What a resumed run must share with the saved one, beside the model, the data and the recipe.
_SETTINGS = "batch", "context", "warmup", "decay_steps", "weight_decay", "seed"
_SMALL_FILES = "config.json", "tokenizer.json"


def _digest(content: Any) -> str:
    return disk.checksum_of(json.dumps(content, sort_keys=True).encode())


class Job:
    """Making one reads and checks all but the weights, and plans the run."""

    def __init__(self, config: Config, checkpoints: Checkpoints) -> None:
        self.config, self.checkpoints, self.record = config, checkpoints, checkpoints.record
        self.resumes = bool(self.record)
        self.recipe = (
            Recipe.of(self.record["recipe"]) if self.resumes else recipes.for_a_new_run(config)
        )
        self._check_flags()
        self._read()
        self._require_same(self._identity())
        if not self.source.revision and not config.dry_run:
            self._check_weights()
        self._settle_rate()
        self._plan()

    def _check_flags(self) -> None:
        """A saved run keeps its recipe, but for the flags that change only the rounding."""
        config, recipe = self.config, self.recipe
        saved = {flag(name): x or None for name, x in vars(recipe).items() if name not in PLACEMENT}
        asked = {flag(name): x for name, x in recipes.flags(config).items()}
        self.checkpoints.require_same(saved, asked)
        if not recipe.lora and (config.lora_alpha or config.merge):
            raise ValueError("--lora-alpha and --merge are for adapters, so they need --lora.")
        if config.compare and (recipe.lora or recipe.optimizer != "adamw"):
            raise ValueError("--compare repeats only a run that trains all weights with AdamW.")

    def _read(self) -> None:
        config, record = self.config, self.record
        how = record.setdefault("data", {})
        paths = reading.find_files(config, how)
        self.template = config.chat_template and read_template(config.chat_template)
        revisions = record.setdefault("revisions", {})
        self.source = files.find(config.model, revisions.get(config.model))
        if self.source.revision:
            revisions[config.model] = self.source.revision
        model = read_model(folder := self.source.folder)
        self.tokenizer = Tokenizer(folder, self.template)
        read_data = earlier_runs.read_data if how.get("earlier") else reading.read_data
        self.data = read_data(paths, config, model, self.tokenizer, how)
        say(self.data.description)
        if config.epochs is not None and config.steps is not None:
            say(f"--steps ends the run at step {config.steps}, so --epochs has no effect")
        # The rows of a saved run stay as they are.
        context = config.context if self.resumes else rows.best_context(self.data.batches, model)
        self.context = record.setdefault("row", context)
        if not how.get("earlier"):
            self._divide_rows()
        config.settle_steps(self.data.batches.steps_in)
        if self.data.stop is not None:
            stops = tuple(dict.fromkeys([self.data.stop, *model.stop_tokens]))
            model = dataclasses.replace(model, stop_tokens=stops)
        batches = self.data.batches
        kernel = dataclasses.replace(model.kernel, most_examples=batches.most_examples)
        self.model = dataclasses.replace(model, kernel=kernel)
        self.prompt = self.data.prompt(config.prompt) if config.prompt.strip() else batches.prompt()
        if not config.prompt.strip():  # the data's own may nearly fill the model's context
            config.sample = min(config.sample, max(0, model.context - len(self.prompt)))
        if max(config.context, config.sample and len(self.prompt) + config.sample) > model.context:
            raise ValueError(
                f"{config.model} sees at most {model.context} tokens. --context must fit in that, "
                "and so must --prompt with --sample."
            )
        if (top := max([self.data.largest_token, *self.prompt])) >= model.vocabulary:
            raise ValueError(
                f"The tokenizer gives token {top}, which the model has no embedding for."
            )

    def _divide_rows(self) -> None:
        packed = self.data.batches
        batches = self.data.batches = rows.divided(packed, self.context)
        epoch = f"An epoch is then {batches.steps_in(1):,} steps."
        if self.context < self.config.context:
            say(
                f"The examples are short, so each step has {batches.rows} rows of "
                f"{self.context:,} tokens, which cost attention less. {epoch}"
            )
        if batches.most_examples == 1 < packed.most_examples:
            say(f"Each row of {self.context:,} tokens has one example, and needs no mask. {epoch}")

    def _identity(self) -> dict[str, Any]:
        folder = self.source.folder
        identity = self.data.identity | {
            "config's checksum": disk.checksum([folder / x for x in _SMALL_FILES])
        }
        if not self.record["data"].get("earlier"):  # whose checksum of the text covers these
            others = [folder / x for x in files.TOKENIZER_FILES[1:] if (folder / x).exists()]
            identity["tokenizer's checksum"] = disk.checksum(others)
            if self.data.stop is not None:
                identity["chat template's checksum"] = _digest(self.tokenizer.template)
        return identity | {flag(name): getattr(self.config, name) for name in _SETTINGS}

    def _require_same(self, identity: dict[str, Any]) -> None:
        self.checkpoints.require_same(self.record.get("identity", {}), identity)
        self.record["identity"] = self.record.get("identity", {}) | identity

    def _plan(self) -> None:
        config, machine = self.config, planning.this_machine()
        compiles = config.steps > self.checkpoints.step and not config.dry_run
        planner = planning.Planner(
            config, self.model, self.data.batches.train(1), machine, compiles
        )
        self.plan = (
            planner.for_a_saved_run(self.recipe) if self.resumes else planner.for_a_new_run()
        )
        say(str(self.plan))
        self.recipe, self.model = self.plan.step.recipe, self.plan.step.model
        unfused = self.model.unfused_layers(self.context, self.data.batches.most_examples > 1)
        if unfused and self.recipe.attention == "cudnn" and self.plan.is_for_a_gpu:
            say(
                f"{unfused} layers have XLA's attention, since cuDNN has none for them on this card"
            )
        self.record["recipe"], self.sampler = vars(self.recipe), Sampler(self.model)

    def _disk_needs(self) -> list[forecast.Need]:
        return forecast.disk_needs(self.config, self.plan, self.checkpoints, self.source)

    def _flops_of_a_token(self) -> int:
        return self.model.flops(self.context, frozen=bool(self.recipe.lora))

    def forecast(self) -> None:
        config, needs = self.config, self._disk_needs()
        flops = config.batch * config.context * self._flops_of_a_token()
        steps = max(0, config.steps - self.checkpoints.step)
        say(forecast.describe(config, self.plan, needs, steps, flops))
        disk.require_room(needs)

    def _needs_weights(self) -> bool:
        """Those that a saved run began with may be gone, if its checkpoint has all it needs."""
        passes_on = self.config.export and may_pass_on(self.model)
        return bool(not self.resumes or self.recipe.lora or self.config.compare or passes_on)

    def _check_weights(self) -> None:
        if self._needs_weights() or files.has_weights(self.source.folder):
            folder = self.source.folder
            paths = [*(folder / x for x in _SMALL_FILES), *files.weight_files(folder)]
            self._require_same({"model's checksum": disk.checksum(paths)})
            require_fitting(self.model, folder)

    def download(self) -> None:
        """This follows the plan, so a run that cannot fit is refused before gigabytes come."""
        if self.source.revision:
            if self._needs_weights():
                disk.require_room([x for x in self._disk_needs() if x[0] == self.source.folder])
                self.source.fetch_weights()
            self._check_weights()
        numbers = {k: x for k, x in vars(self.recipe).items() if k in recipes.NUMBERS}
        self.record.setdefault("name", _digest([self.record["identity"], numbers]))

    def _settle_rate(self) -> None:
        """The record has each rate of the run, with the step after which it holds."""
        config, rates = self.config, self.record.setdefault("rates", [])
        before = rates[-1][1] if rates else self.recipe.first_rate
        if config.learning_rate is None:
            config.learning_rate = before
        if rates and config.learning_rate != before:
            say(f"--learning-rate was {before}, and is {config.learning_rate} from here on")
        if not rates or config.learning_rate != before:
            rates.append([self.checkpoints.step, config.learning_rate])
        if config.compare and len(rates) > 1:
            raise ValueError("--compare cannot repeat a run whose --learning-rate has changed.")

    def _is_exported(self, export: Export) -> bool:
        """Whether the export is the run's latest state, and there is nothing to train."""
        config, saved = self.config, self.checkpoints.step
        if not export.steps or export.steps <= saved or export.steps < config.steps:
            return False
        if config.steps <= saved or (config.steps == export.steps and not config.save_every):
            say(f"{export.folder} holds step {export.steps} of this run, and is read as it is")
            return True
        if export.steps > config.steps:
            raise ValueError(
                f"{export.folder} holds step {export.steps} of this run, which step {config.steps} "
                "must not replace. Give --export a new folder."
            )
        return False

    def _base(self, folder: Path) -> Params:
        """The weights but for the adapters, in the places where they will live."""
        trained, frozen = lora.split(self.plan.schedule.shapes[1])
        return read_weights(self.model, folder, frozen or trained)

    def _exported(self, export: Export) -> Params:
        if not export.for_peft:
            return self._base(export.folder)
        adapters = peft_files.read(self.model, self.recipe.lora, export.folder)
        return lora.joined(adapters, self._base(self.source.folder))

    def _load(self) -> Run:
        start, rank, schedule = time.perf_counter(), self.recipe.lora, self.plan.schedule
        params = self._base(self.source.folder) if rank or not self.resumes else {}
        if self.resumes:
            run = self.checkpoints.restore(schedule, params, self.checkpoints.step)
        else:
            adapters = lora.random(self.model, rank, self.config.seed)
            run = Run(lora.joined(adapters, params), self.plan.step.first_state(schedule), [])
        size = sum(x.size for x in jax.tree.leaves(run.params))
        say(f"{size:,} parameters on {jax.devices()[0].device_kind}, {self.data.tokens:,} tokens")
        if rank:
            say(f"{sum(x.size for x in jax.tree.leaves(lora.split(run.params)[0])):,} are trained")
        say(f"loaded in {time.perf_counter() - start:.1f} s")
        return run

    def _go_back_to_the_best(self, run: Run, export: Export | None) -> None:
        if not (best := self.checkpoints.best):
            return
        step, loss = best
        if export and (export.steps or 0) > max(step, self.checkpoints.step):
            raise ValueError(
                f"{export.folder} holds the only copy of step {export.steps} of this run, which "
                f"the best step, {step}, must not replace. Give --export a new folder."
            )
        say(f"the best checkpoint is step {step}, with a held-out loss of {loss:.4f}")
        if step < len(run.losses):
            frozen = lora.split(run.params)[1]
            run.params, run.state, run.losses = {}, None, []  # there is room for only one run
            vars(run).update(vars(self.checkpoints.restore(self.plan.schedule, frozen, step)))

    def _train(self, run: Run, export: Export | None, metrics: Metrics) -> None:
        config, model, batches = self.config, self.model, self.data.batches
        trains = len(run.losses) < config.steps
        loss = jo.jit(model.loss, compiler_options=self.recipe.compiler_options)
        log = metrics if trains else None
        evaluate = Evaluator(run, batches, self.checkpoints, log, config, loss)

        def sample() -> None:
            if text := self._sample(run.params, f"sample at step {len(run.losses)}"):
                metrics.write(len(run.losses), sample=text)

        evaluate(must_be_finite=not run.losses or not trains)
        cause = diagnosis.of_steps(run.params, self.tokenizer)
        calls = self.recipe.accumulate
        trainer = training.Trainer(
            run, batches, self.checkpoints, metrics, config, calls, evaluate, sample, cause
        )
        with stopping.deferred():
            try:
                if trains:
                    sizes = config.batch * config.context, self._flops_of_a_token()
                    with Progress(len(run.losses), config.steps, *sizes) as progress:
                        trainer.train(self.plan.step.call, progress)
                    if stopping.requested() and self.checkpoints.step == len(run.losses):
                        return
                    if skipped := run.losses.count(None):
                        say(f"{skipped} of {len(run.losses)} steps were not finite, and skipped")
                    is_scored = evaluate(must_be_finite=True)
                    if config.save_every or not is_scored:
                        self.checkpoints.save(run)
                    if not is_scored:
                        return
                    metrics.plot(run.losses)
                if config.keep_best:
                    self._go_back_to_the_best(run, export)
                if export:
                    stops = model.stop_tokens if self.data.stop is not None else ()
                    export.write(run, model, self.source, self.template, stops)
            except Exception:
                if not trainer.is_spoilt:
                    self.checkpoints.save(run)
                raise

    def _sample(self, params: Any, title: str = "sample") -> str:
        config = self.config
        if not (config.sample and self.prompt):
            return ""
        drawn = self.sampler(params, self.prompt, config.sample, config.temperature, config.seed)
        say(f"{title}:\n{(text := self.tokenizer.decode(self.prompt + drawn))}")
        return text

    def run(self, export: Export | None) -> None:
        if export and self._is_exported(export):
            self._sample(self._exported(export))
            return
        disk.require_room(self._disk_needs())
        run = self._load()
        if export:
            export.require_known_steps(run)
        first = len(run.losses)
        self._train(run, export, metrics := Metrics(self.config.run, first))
        if (text := self._sample(run.params)) and first < len(run.losses) == self.config.steps:
            metrics.write(len(run.losses), sample=text)
        if self.config.compare and (losses := run.losses):
            del run  # optax needs the room
            compare(self.model, self.source.folder, self.data.batches, losses, self.config)


def finetune(config: Config) -> None:
    with contextlib.ExitStack() as stack:
        job = Job(config, stack.enter_context(checkpointing.opened(config.run)))
        if config.dry_run:
            job.forecast()
            return
        job.download()
        export = None
        if config.export:
            for_peft = bool(job.recipe.lora) and not config.merge
            opened = exporting.opened(config.export, config.run, job.record, for_peft)
            export = stack.enter_context(opened)
        job.run(export)

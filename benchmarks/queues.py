"""What CUDA's number of queues does to the overlap. CUDA reads it once, so each has a process."""

import dataclasses
import functools
import multiprocessing
import os
import warnings
from concurrent.futures import ProcessPoolExecutor
from unittest import mock

import link
import streamed
import training
import transformer
from harness import Table, in_turns
from scanned_llama import LLAMA_3_8B, Llama

import jax_offload as jo

ALL, COPIES = "CUDA_DEVICE_MAX_CONNECTIONS", "CUDA_DEVICE_MAX_COPY_CONNECTIONS"
SETTINGS = {ALL: "8"}, {ALL: "1"}, {ALL: "1", COPIES: "8"}
MODEL = dataclasses.replace(LLAMA_3_8B, layers=8, vocabulary=8192)


def measure(model: Llama, reference: transformer.Model, tokens: int) -> tuple[float, float, str]:
    """A streamed step's time over the gradient's, a plain one's over optax's, and the link."""
    warnings.simplefilter("ignore", jo.OffloadWarning)
    case = streamed.Case("", tokens, model=model)
    plain = [training.Case("optax", training.OPTAX), training.Case("ours", jo.adamw(training.RATE))]
    plain = [dataclasses.replace(x, model=reference) for x in plain]
    programs = streamed.compile_all(
        {"gradient": functools.partial(streamed.lower_gradient, model, tokens), "step": case.lower}
        | {x.name: functools.partial(x.lower, tokens) for x in plain}
    )
    run, batch = streamed.Run(case), next(transformer.batches(model, tokens))
    runs = {
        "gradient": lambda: programs["gradient"](run.params, batch),
        "step": run.stepper(case, programs["step"]),
    }
    runs |= {x.name: x.runner(programs[x.name], tokens) for x in plain}
    gradient, step, theirs, ours = in_turns(runs, 3).values()
    return step / gradient, ours / theirs, str(link.measure())


def one_queue(
    model: Llama = MODEL, reference: transformer.Model = transformer.REFERENCE, tokens: int = 16384
) -> None:
    """This process starts no JAX backend, which would take the card from the others."""
    columns = "Environment", "Streamed, over the gradient", "Plain, over optax", "Link, GB/s"
    table = Table("A step's time", *columns, about=f"{tokens:,} tokens")
    for settings in SETTINGS:
        fresh = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
        with mock.patch.dict(os.environ, settings), fresh:
            *ratios, rates = fresh.submit(measure, model, reference, tokens).result()
        name = " ".join(f"{key}={x}" for key, x in settings.items())
        table.row(name, *(f"{x:.3f}" for x in ratios), rates)

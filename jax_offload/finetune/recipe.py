"""All that decides a run's step. It is saved with the run."""

import dataclasses
import math
from collections.abc import Iterator
from typing import Any

import jax

import jax_offload as jo
from jax_offload.finetune.config import LEARNING_RATE, LION_FACTOR, LORA_FACTOR, Config
from jax_offload.finetune.models import lora
from jax_offload.finetune.models.kernels import Kernel
from jax_offload.finetune.models.model import Model, Params

# Those that no result depends on but for rounding, so that a resumed run may change them.
PLACEMENT = "mode", "attention", "deterministic", "device_memory", "host_memory"
# Those by which two runs of the same settings differ in more than rounding.
NUMBERS = "moments", "remainder", "sums", "clip", "optimizer", "matmuls", "lora", "lora_alpha"
# The moments and the remainder, from the most exact to the most compact. The last has no master.
FORMATS = ("float32", "float32"), ("bfloat16", "bfloat16"), ("int8", "int8"), ("int8", "none")
_STACKS, _SHORTEST_STACK = 4, 4


@dataclasses.dataclass(frozen=True)
class Recipe:
    """The defaults are those of a run folder that lacks the field."""

    optimizer: str = "adamw"
    lora: int = 0  # the adapters' rank; with 0, all weights are trained
    lora_alpha: float = 0.0
    matmuls: str = "bfloat16"
    mode: str = "pinned"
    moments: str = "float32"
    remainder: str = "float32"
    sums: str = "float32"
    device_budget: int = 0
    accumulate: int = 1
    clip: str = "global"
    attention: str = "xla"
    deterministic: bool = True
    device_memory: int | str | None = None  # `jo.jit`'s `memory`
    host_memory: int | str | None = None
    stack_size: int = 0  # as the model's, and so a part of the checkpoints' layout

    @classmethod
    def of(cls, saved: dict[str, Any]) -> "Recipe":
        """Earlier releases also saved where each array lay, which `jo.jit` now decides."""
        return cls(**{x.name: saved[x.name] for x in dataclasses.fields(cls) if x.name in saved})

    @property
    def offload(self) -> jo.Offload:
        return jo.Offload(
            self.mode,
            moments=self.moments,
            remainder=None if self.remainder == "none" else self.remainder,
            sums=self.sums,
            device_budget=self.device_budget,
        )

    @property
    def first_rate(self) -> float:
        """The learning rate of a run that is given none."""
        rate = LEARNING_RATE * (LORA_FACTOR if self.lora else 1)
        return round(rate * (LION_FACTOR if self.optimizer == "lion" else 1), 12)

    @property
    def compiler_options(self) -> dict[str, Any]:
        """A GPU would otherwise sum the embedding's gradient in any order."""
        return {"xla_gpu_deterministic_ops": True} if self.deterministic else {}

    def applied_to(self, model: Model) -> Model:
        kernel = Kernel.of(jax.devices()[0], self.deterministic)
        kernel = dataclasses.replace(kernel, most_examples=model.kernel.most_examples)
        return dataclasses.replace(
            model,
            kernel=kernel if self.attention == "cudnn" else Kernel(),
            adapter_scale=self.lora_alpha / self.lora if self.lora else 1.0,
            stack_size=self.stack_size,
        )

    def abstract(self, model: Model) -> Params:
        """The weights with their adapters."""
        return lora.joined(lora.abstract(model, self.lora), model.abstract())

    def in_short_stacks(self, model: Model) -> "Recipe":
        """`jo.jit` places a stack whole, and makes one choice for all the layers of a scan.

        Shorter stacks make those choices finer, and one's gradients can take the room of a later
        one's activations. But each stack is compiled, and its loop waits for the link at both ends.
        """
        size = max(_SHORTEST_STACK, math.ceil(len(model.layers) / _STACKS))
        is_cut = any(len(x.numbers) > size for x in model.stacks.values())
        return dataclasses.replace(self, stack_size=size) if is_cut else self

    def __str__(self) -> str:
        words = [f"adapters of rank {self.lora}" if self.lora else "all weights"]
        words.append(f"{self.optimizer} with {self.moments} moments")
        if not self.lora:
            words.append(f"remainder {self.remainder}")
        words += [f"clip {self.clip}", f"{self.matmuls} products"]
        words.append(f"{self.accumulate} calls a step" if self.accumulate > 1 else "1 call a step")
        if self.deterministic:
            words.append("deterministic")
        return "; ".join(words)

    def gives_up(self) -> Iterator[str]:
        """How its numbers differ from those of optax with a global clip and a float32 master."""
        formats = {"moments": self.moments, "sums of gradients": self.sums}
        if not self.lora:
            formats["master's remainders"] = self.remainder
        for name, format in formats.items():
            if format == "none":
                yield "There is no master, so the weights are rounded stochastically."
            elif format != "float32":
                yield f"The {name} are rounded to {format}."
        if self.matmuls == "float8":
            yield "The operands of the layers' large products are rounded to float8."
        if self.clip != "global":
            yield "Each layer is clipped to its share of the bound, not all by one factor."
            if self.accumulate > 1:
                yield "Each call is clipped alone, so a step's tokens do not all weigh the same."


def counts_of_calls(rows: int) -> Iterator[int]:
    """The divisors of a batch that are worth trying. Each is at least twice the one before."""
    count = 1
    while count <= rows:
        count = next(x for x in range(count, rows + 1) if rows % x == 0)
        yield count
        count *= 2


def flags(config: Config) -> dict[str, Any]:
    """The fields that the command line sets."""
    given = {x.name: getattr(config, x.name, None) for x in dataclasses.fields(Recipe)}
    return {name: value for name, value in given.items() if value is not None}


def for_a_new_run(config: Config) -> Recipe:
    """The most exact recipe that the flags allow."""
    defaults = Recipe(attention="cudnn", deterministic=False, lora_alpha=2.0 * (config.lora or 0))
    return dataclasses.replace(defaults, **flags(config))

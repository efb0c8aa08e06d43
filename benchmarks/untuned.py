"""Steps that fit the card as they are, under `jo.jit` and under `jax.jit` with optax."""

import dataclasses
import functools
import gc
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp
import optax
from harness import Table, median_seconds
from scanned_llama import Llama, Params
from transformer import batches
from unchanged import Case

import jax_offload as jo

HALF_A_BILLION = Llama(
    vocabulary=151936, width=896, layers=24, kv_heads=1, hidden=4864, context=2048
)
THREE_BILLION = Llama(
    vocabulary=128256, width=3072, layers=28, kv_heads=8, hidden=8192, context=2048
)


@dataclasses.dataclass(frozen=True)
class Untuned(Case):
    """Both sides have a global clip. optax keeps its state in the weights' type, with no master."""

    memory: str | None = "58GB"
    dtype: str = "bfloat16"
    has_muon: bool = False
    is_plain: bool = False
    is_compact: bool = True  # or else ours has bfloat16 moments and no master, much as optax

    @property
    def tx(self) -> optax.GradientTransformation:
        if not self.is_plain:
            moments = "int8" if self.is_compact and not self.has_muon else "bfloat16"
            offload = jo.Offload(moments=moments, remainder="int8" if self.is_compact else None)
            return (jo.muon if self.has_muon else jo.adamw)(
                1e-5, max_grad_norm=1.0, offload=offload
            )
        # The usual epsilon is zero in float16.
        rule = optax.contrib.muon(1e-5) if self.has_muon else optax.adamw(1e-5, eps=1e-4)
        return optax.chain(optax.clip_by_global_norm(1.0), rule)

    def init(self) -> tuple[Params, Any]:
        params = jax.tree.map(lambda x: x.astype(self.dtype), self.model.init_as_list())
        return params, self.tx.init(params)

    def compiled(self) -> Callable[..., Any]:
        if not self.is_plain:
            return self.planned()[0]
        arguments = *jax.eval_shape(self.init), next(batches(self.model, self.tokens))
        return jax.jit(self.train_step, donate_argnums=(0, 1)).lower(*arguments).compile()

    def seconds(self, step: Callable[..., Any]) -> list[float]:
        """Of a step that is waited for, and of one among several in a row."""
        carry, batch = list(self.init()), jnp.asarray(next(batches(self.model, self.tokens)))

        def run(steps: int) -> Any:
            for _ in range(steps):
                *carry[:], loss = step(*carry, batch)
            return carry, loss

        run(2)
        return [median_seconds(functools.partial(run, n), 3) / n for n in (1, 5)]


CASES = [
    Untuned("0.5B", model=HALF_A_BILLION),
    Untuned("0.5B, float16", model=HALF_A_BILLION, dtype="float16"),
    Untuned("0.5B", tokens=2048, model=HALF_A_BILLION),
    Untuned("0.5B, Muon", model=HALF_A_BILLION, has_muon=True),
    Untuned("3B", tokens=8192, model=THREE_BILLION),
    Untuned("3B", tokens=2048, model=THREE_BILLION),
]
WAYS: dict[str, dict[str, Any]] = {
    "jax.jit with optax": {"is_plain": True},
    "jo.jit, with an int8 remainder": {},
    "jo.jit, with no master": {"is_compact": False},
}


def untuned() -> None:
    columns = "Model", "Tokens", "Way", "Waited for, ms", "In a row, ms"
    table = Table("Steps that fit as they are", *columns)
    sides = [(way, dataclasses.replace(case, **WAYS[way])) for case in CASES for way in WAYS]
    with ThreadPoolExecutor() as pool:
        steps = list(pool.map(Untuned.compiled, (side for _, side in sides)))
    for (way, side), step in zip(sides, steps, strict=True):
        gc.collect()
        cells = (f"{1e3 * x:.1f}" for x in side.seconds(step))
        table.row(side.name, f"{side.tokens:,}", way, *cells)

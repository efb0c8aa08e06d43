"""Divides rows that are much longer than their examples, and unpacks the very longest.

Attention's memory for a token grows with its row, and under a mask its time does too, though no
example sees another. A step keeps its number of tokens, in more rows.
"""

import numpy as np

from jax_offload.finetune.data.packing import Batches, Rows, best_fit
from jax_offload.finetune.models.model import Model

SHORTEST, _ROUND = 1024, 128  # attention's kernels gain nothing from shorter or odder rows
LONGEST_PACKED = 1 << 16  # whose mask takes 8.6 GB
_TRIED = 10_000  # the examples that are packed to see how full each length of row would be


def _row_numbers(sizes: np.ndarray, context: int) -> np.ndarray:
    """A row with one example needs no mask."""
    return best_fit(sizes, context + 1) if context <= LONGEST_PACKED else np.arange(len(sizes))


def best_context(batches: Batches, model: Model) -> int:
    """The divisor of the context with the least work, counting the padding."""
    context, parts = batches.training.length - 1, (batches.training, batches.scored)
    longest = max(int(x.pieces["size"].max(initial=0)) for x in parts)
    lengths = [x for x in range(SHORTEST, context, _ROUND) if context % x == 0]
    if not (lengths := [x for x in lengths if x + 1 >= longest]):
        return context
    sizes = np.random.default_rng(0).choice(batches.training.pieces["size"], _TRIED)

    def work(length: int) -> int:
        return (int(_row_numbers(sizes, length).max()) + 1) * length * model.flops(length)

    return min([context, *lengths], key=work)


def divided(batches: Batches, context: int) -> Batches:
    """The same examples in rows of that context, which divides theirs."""
    count = (batches.training.length - 1) // context
    if count == 1 and context <= LONGEST_PACKED:
        return batches

    def packed(rows: Rows) -> Rows:
        numbers = _row_numbers(rows.pieces["size"], context)
        return Rows(rows.corpus, rows.pieces, numbers, context + 1, (rows.start >> 1).tolist())

    return Batches(
        packed(batches.training), packed(batches.scored), count * batches.rows, batches.seed
    )

"""`lax.scan` over layers, with each layer's copies running beside its neighbours' work.

Every array that comes or goes has a mover. While layer i computes, `Prefetch` fetches layer i + 1,
`StoreCarry` sends what layer i was given, and `StoreResult` what layer i - 1 gave. `Overwrite`
fetches ahead from the stacks that it stores to, and `Exchange` fetches layer i itself. The stacks
are ordinary arrays and the index is an operand, so nothing goes stale whatever XLA does to the
loop.
"""

import abc
import dataclasses
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental.xla_metadata import set_xla_metadata

from jax_offload._core.abi import Direction
from jax_offload._core.barriers import barrier
from jax_offload._core.types import Arrays, PyTree
from jax_offload._memory.layers import Axes
from jax_offload._memory.transfer import (
    Transfer,
    beside,
    copy_done,
    copy_start,
    filled,
    only_if,
    placeholders,
)

# XLA copies a stack that is still needed before a loop that overwrites it. If it inlined a loop of
# one turn, that copy could come between a store's start and its wait.
_STAYS_A_LOOP = {"skip-simplify-while-loops_trip-count-one": "true"}


class Order(NamedTuple):
    """Gives the order in which a scan takes its layers."""

    length: int
    reverse: bool = False

    @property
    def first(self) -> int:
        return self.length - 1 if self.reverse else 0

    @property
    def last(self) -> int:
        return 0 if self.reverse else self.length - 1

    @property
    def step(self) -> int:
        return -1 if self.reverse else 1


class Turn(NamedTuple):
    """A mover's part in one layer."""

    state: PyTree
    given: Arrays  # to the layer
    transfers: tuple[Transfer, ...] = ()  # that run beside it


class Mover(abc.ABC):
    """Copies arrays beside the layers of a scan, which carries the mover's state."""

    reads_carry = False

    @abc.abstractmethod
    def initial(self, order: Order) -> PyTree: ...

    @abc.abstractmethod
    def before(self, state: PyTree, index: jax.Array, order: Order, carry: PyTree) -> Turn: ...

    def after(self, state: PyTree, copied: Arrays, produced: Arrays) -> PyTree:
        """The next state, from its transfers' `copy_done` and what the layer gave this mover."""
        return state

    def final(self, state: PyTree, order: Order) -> PyTree:
        return state


@dataclasses.dataclass(frozen=True)
class Prefetch(Mover):
    """Gives each layer its slice of `stacks`."""

    stacks: Arrays
    axes: Axes
    first: Arrays  # the first layer's
    parts: int | None = None  # see `Transfer`
    needed: jax.Array | None = None  # if false, the layers get whatever the buffers hold

    @classmethod
    def of(
        cls,
        stacks: Arrays,
        axes: Axes,
        order: Order,
        parts: int | None = None,
        after: jax.Array | None = None,
        needed: jax.Array | None = None,
    ) -> "Prefetch":
        index = order.first if needed is None else only_if(barrier((needed, after))[0], order.first)
        first = copy_start(Direction.TO_DEVICE, index, stacks, after=after, axes=axes, parts=parts)
        return cls(stacks, axes, copy_done(first), parts, needed)

    def initial(self, order: Order) -> Arrays:
        return self.first

    def before(self, state: Arrays, index: jax.Array, order: Order, carry: PyTree) -> Turn:
        place = only_if(self.needed, index + order.step)
        ahead = copy_start(
            Direction.TO_DEVICE, place, self.stacks, axes=self.axes, parts=self.parts
        )
        return Turn(None, state, (ahead,))

    def after(self, state: None, copied: Arrays, produced: Arrays) -> Arrays:
        return copied


@dataclasses.dataclass(frozen=True)
class StoreCarry(Mover):
    """Ends with `stacks` holding `select(carry)` of each layer's input."""

    stacks: Arrays
    select: Callable[[PyTree], Arrays]
    tag: str
    reads_carry = True

    def initial(self, order: Order) -> Arrays:
        return self.stacks

    def before(self, state: Arrays, index: jax.Array, order: Order, carry: PyTree) -> Turn:
        store = copy_start(Direction.TO_HOST, index, state, self.select(carry), tag=self.tag)
        return Turn(None, [], (store,))

    def after(self, state: None, copied: Arrays, produced: Arrays) -> Arrays:
        return copied

    def final(self, state: Arrays, order: Order) -> Arrays:
        return filled(state)


@dataclasses.dataclass(frozen=True)
class StoreResult(Mover):
    """Ends with `stacks` holding what each layer produced for it."""

    stacks: Arrays
    axes: Axes
    like: Arrays  # any arrays of a layer's types, since before the first there is nothing to send
    tag: str
    parts: int | None = None  # see `Transfer`
    needed: jax.Array | None = None  # if false, the stacks stay as they are
    waits: bool = True  # if false, it ends with the last layer's store under way

    def start(
        self, state: tuple[Arrays, Arrays], index: int | jax.Array, *, is_exchange: bool = False
    ) -> Transfer:
        unsent, stacks = state
        return copy_start(
            Direction.TO_HOST,
            only_if(self.needed, index),
            stacks,
            unsent,
            axes=self.axes,
            tag=self.tag,
            parts=self.parts,
            is_exchange=is_exchange,
        )

    def initial(self, order: Order) -> tuple[Arrays, Arrays]:
        return self.like, self.stacks

    def before(
        self, state: tuple[Arrays, Arrays], index: jax.Array, order: Order, carry: PyTree
    ) -> Turn:
        return Turn(None, [], (self.start(state, index - order.step),))

    def after(self, state: None, copied: Arrays, produced: Arrays) -> tuple[Arrays, Arrays]:
        return produced, copied

    def final(self, state: tuple[Arrays, Arrays], order: Order) -> Arrays | Transfer:
        last = self.start(state, order.last)
        return filled(copy_done(last)) if self.waits else last


@dataclasses.dataclass(frozen=True)
class Overwrite(Mover):
    """A store, and a prefetch from the first of its stacks."""

    fetch: Prefetch
    store: StoreResult

    def initial(self, order: Order) -> PyTree:
        return self.fetch.initial(order), self.store.initial(order)

    def before(self, state: PyTree, index: jax.Array, order: Order, carry: PyTree) -> Turn:
        layers, (_, stacks) = state
        fetch = dataclasses.replace(self.fetch, stacks=stacks[: len(layers)])
        turns = (
            fetch.before(layers, index, order, carry),
            self.store.before(state[1], index, order, carry),
        )
        return Turn(None, layers, turns[0].transfers + turns[1].transfers)

    def after(self, state: None, copied: Arrays, produced: Arrays) -> PyTree:
        count = len(self.fetch.stacks)
        return copied[:count], self.store.after(None, copied[count:], produced)

    def final(self, state: PyTree, order: Order) -> Arrays | Transfer:
        return self.store.final(state[1], order)


@dataclasses.dataclass(frozen=True)
class Exchange(Mover):
    """Sends back what the last layer produced, and fetches this layer's into the same buffers.

    The layer calls `start` on what it is given, and `exchange_done` when it needs the arrays. It
    produces the new layers, and then the stacks.
    """

    store: StoreResult
    fetches: jax.Array | None = None  # if false, the layer gets whatever the buffers hold

    def start(self, given: Arrays, index: jax.Array, order: Order) -> list[Transfer]:
        unsent, stacks = self._halves(given)
        store = self.store.start((unsent, stacks), index - order.step, is_exchange=True)
        fetch = copy_start(
            Direction.TO_DEVICE,
            only_if(self.fetches, index),
            stacks,
            store.layers,
            axes=store.axes,
            parts=store.parts,
            is_exchange=True,
        )
        return [store._replace(layers=fetch.layers), fetch]

    def _halves(self, arrays: Arrays) -> tuple[Arrays, Arrays]:
        return arrays[: len(self.store.stacks)], arrays[len(self.store.stacks) :]

    def initial(self, order: Order) -> tuple[Arrays, Arrays]:
        store = self.store
        unsent = placeholders(store.stacks, store.like, order.first, store.axes, store.parts)
        return unsent, store.stacks

    def before(self, state: PyTree, index: jax.Array, order: Order, carry: PyTree) -> Turn:
        return Turn(None, [*state[0], *state[1]])

    def after(self, state: None, copied: Arrays, produced: Arrays) -> tuple[Arrays, Arrays]:
        return self._halves(produced)

    def final(self, state: PyTree, order: Order) -> Arrays | Transfer:
        return self.store.final(state, order)


def scan_layers(
    layer: Callable[[PyTree, list[Arrays], PyTree], tuple[PyTree, Sequence[Arrays], PyTree]],
    carry: PyTree,
    xs: PyTree,
    movers: Sequence[Mover],
    order: Order,
    *,
    indexed: bool = False,
) -> tuple[PyTree, list[PyTree], PyTree]:
    """The last carry, each mover's `final`, and the stacked `y`.

    `layer(carry, given, x)` returns `(carry, produced, y)`. `given` and `produced` have a list of
    arrays for each mover. With `indexed`, `x` is the layer's index, from the loop's carry. With one
    layer a scanned index would be a constant, and XLA would move a copy's start out of the loop,
    away from its wait.
    """

    def body(loop: PyTree, x: PyTree) -> PyTree:
        index, carry, states = loop
        if any(mover.reads_carry for mover in movers):
            carry = barrier(carry)
        turns = [
            m.before(state, index, order, carry) for m, state in zip(movers, states, strict=True)
        ]
        (carry, produced, y), copied = beside(
            [transfer for turn in turns for transfer in turn.transfers],
            lambda inputs: layer(inputs[0], inputs[1], index if indexed else x),
            (carry, [turn.given for turn in turns]),
        )
        arrivals = iter(copied)
        states = [
            mover.after(turn.state, [x for _ in turn.transfers for x in next(arrivals)], made)
            for mover, turn, made in zip(movers, turns, produced, strict=True)
        ]
        return (index + order.step, carry, states), y

    loop = jnp.int32(order.first), carry, [mover.initial(order) for mover in movers]
    with set_xla_metadata(**_STAYS_A_LOOP if order.length == 1 else {}):
        (_, carry, states), ys = jax.lax.scan(body, loop, xs, order.length, order.reverse)
    return carry, [m.final(state, order) for m, state in zip(movers, states, strict=True)], ys

"""Puts a call's arguments in their places, and leaves its temporaries their room in one piece.

XLA would find that room missing only once the arguments were donated, and the run would be lost.
"""

import collections
import contextlib
import math
import weakref
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

import jax

from jax_offload._core.sharding import addressable_bytes
from jax_offload._core.types import Leaf
from jax_offload._core.warnings import warn
from jax_offload._memory import capacity, compaction, pinned, ranks
from jax_offload._memory.compaction import Pool
from jax_offload._memory.sizes import spell
from jax_offload._schedule.budget import DoesNotFit
from jax_offload._transforms.jit_calls import Call, is_pinned
from jax_offload._transforms.jit_programs import Program

# What a call had moved when it failed, by the identity of each deleted original while that lives.
_copies: dict[int, jax.Array] = {}


@contextlib.contextmanager
def keeping_copies(leaves: Sequence[Leaf], placed: Sequence[Leaf]) -> Iterator[None]:
    """On an error, `placed` has the copy of each of the `leaves` that has been moved by then."""
    try:
        yield
    except BaseException as error:
        pairs = zip(leaves, placed, strict=True)
        moved = [(old, x) for old, x in pairs if _is_deleted(old) and not _is_deleted(x)]
        for old, copy in moved:
            _copies[id(old)] = copy
            weakref.finalize(old, _copies.pop, id(old), None)
        if moved:
            error.add_note(
                "Arguments that had been moved look deleted to JAX, but are not lost. Every "
                "function under jax_offload.jit still takes them."
            )
        raise


def _is_deleted(leaf: Leaf) -> bool:
    return isinstance(leaf, jax.Array) and leaf.is_deleted()


def recover(call: Call) -> Call:
    """Puts their copies in the place of arguments that a failed call had moved."""
    if _copies:
        call.leaves = [_latest(x) for x in call.leaves]
        call.args, call.kwargs = call.structure.unflatten(call.leaves)
    return call


def _latest(leaf: Leaf) -> Leaf:
    return _latest(_copies[id(leaf)]) if id(leaf) in _copies else leaf


def has_room(program: Program) -> bool:
    """Quick enough for every call. Processes can only plan again together, so they do not ask."""
    return program.spans_processes or _spare_block(program) >= program.temporary_bytes


def prepared(program: Program, leaves: Sequence[Leaf]) -> tuple[Program, list[Leaf]]:
    """The arguments in their places, and the program, or a smaller one if only that has room.

    If all are in their places, as in a run that is under way, none is touched. Otherwise each old
    array is deleted once it has been copied. If anything fails after that, `recover` has the copy.
    """
    wanted = [x.memory_kind == "pinned_host" for x in program.places]
    moves = {k: wanted[k] for k, x in enumerate(leaves) if is_pinned(x) != wanted[k]}
    if not moves:
        return _within(program, _room_now(program, None)), list(leaves)
    pool = Pool.of(program.device) if program.on_gpu else None
    widest = pool.widest_gap(_free_to_move(program, leaves).values()) if pool else math.inf
    program = _within(program, widest)
    with keeping_copies(leaves, placed := list(leaves)):
        _move(program, placed, moves)
        if pool:
            free = _free_to_move(program, placed)
            movable = {k: x for k, x in free.items() if x.is_fully_addressable}
            nbytes = min(program.temporary_bytes + program.passing_bytes, int(widest))
            copies = compaction.make_room(pool, nbytes, movable)
            placed[:] = [copies.get(k, x) for k, x in enumerate(placed)]
        return _within(program, _room_now(program, pool)), placed


def _spare_block(program: Program) -> float:
    """The call's other allocations come first, and may be taken from the same block."""
    return min(map(compaction.largest_block, program.devices)) - program.passing_bytes


def _room_now(program: Program, pool: Pool | None) -> float:
    """If it seems too small, a trial decides, since that waits for what is about to be freed."""
    gap = pool.widest_gap(()) - program.passing_bytes if pool else math.inf
    room, needed = min(_spare_block(program), gap), program.temporary_bytes
    trials = (compaction.can_allocate(x, program.passing_bytes, needed) for x in program.devices)
    return needed if room < needed and all(trials) else max(room, 0)


def _within(program: Program, room: float) -> Program:
    room = min(ranks.exchange(room, program.shardings).values())
    if room >= program.temporary_bytes:
        return program
    cause = (
        f"The step's temporaries take {spell(program.temporary_bytes, 'B')} in one piece, and "
        f"other arrays leave only {spell(room, 'B')} in one piece of JAX's pool."
    )
    cure = "Delete the arrays that you no longer need, and make the others before the model."
    try:
        smaller = program.with_temporaries_in(room)
    except DoesNotFit:
        raise MemoryError(f"{cause} No plan fits in that. {cure}") from None
    warn(f"{cause} So it was planned again, and may be slower. {cure}")
    return smaller


def _free_to_move(program: Program, leaves: Sequence[Leaf]) -> dict[int, jax.Array]:
    """The donated arrays that are in the pool."""
    counts = collections.Counter(map(id, leaves))
    return {
        k: x
        for k, x in enumerate(leaves)
        if program.donated[k] and counts[id(x)] == 1 and isinstance(x, jax.Array) and x.size
        if not is_pinned(x) and pinned.can_pin(x.dtype) and program.device in x.devices()
    }


def _move(program: Program, leaves: list[Leaf], to_host: dict[int, bool]) -> None:
    places, types = program.places, program.types
    gains = {
        k: (1 if x else -1) * addressable_bytes(types[k].shape, types[k].dtype, places[k])
        for k, x in to_host.items()
    }
    if (needed := sum(gains.values())) > 0:
        pinned.await_frees()
        capacity.require_room_for_weights(needed, places)
    counts = collections.Counter(map(id, leaves))

    def move(k: int) -> None:
        old = leaves[k]
        if to_host[k]:
            leaves[k] = pinned.place(old, places[k], types[k].dtype, tag="weights")
        else:
            leaves[k] = jax.block_until_ready(jax.device_put(old, places[k]))
        if isinstance(old, jax.Array) and counts[id(old)] == 1:
            old.delete()

    # Each memory gets its room from what leaves it, so the two directions take turns.
    queues, balance = [[k for k in to_host if to_host[k] == x] for x in (False, True)], 0
    with ThreadPoolExecutor(pinned.THREADS) as threads:
        while any(queues):
            queue = queues[balance <= 0] or queues[balance > 0]
            turn = [queue.pop() for _ in queue[: pinned.THREADS]]
            balance += sum(gains[k] for k in turn)
            list(threads.map(move, turn))

"""`jit`: `jax.jit` around the scheduler, which also decides where the donated arguments live."""

import contextlib
import dataclasses
import functools
import gc
import types
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any, Generic, ParamSpec, TypeVar, overload

import jax

from jax_offload._core import trees
from jax_offload._core.compat import is_tracing
from jax_offload._core.types import Leaf, PyTree
from jax_offload._memory import sizes
from jax_offload._products.matmuls import Matmuls, check_matmuls
from jax_offload._schedule.budget import Budget
from jax_offload._schedule.cards import named_hardware
from jax_offload._schedule.hardware import Hardware
from jax_offload._schedule.search import Point
from jax_offload._transforms.arguments import has_nnx_objects, nnx_objects_of, with_nnx_updates
from jax_offload._transforms.jit_calls import (
    Call,
    Parameters,
    is_pinned,
    positional_names,
    showing_static,
)
from jax_offload._transforms.jit_moves import has_room, prepared, recover
from jax_offload._transforms.jit_programs import Program, Settings
from jax_offload._transforms.schedule import Schedule
from jax_offload._transforms.streamed import streamed

P = ParamSpec("P")
T = TypeVar("T")


@overload
def jit(step: Callable[P, T], **options: Any) -> "Jitted[P, T]": ...
@overload
def jit(**options: Any) -> "Callable[[Callable[P, T]], Jitted[P, T]]": ...
def jit(
    step: Callable[P, T] | None = None,
    *,
    memory: int | str | None = None,
    host_memory: int | str | None = None,
    matmuls: Matmuls = None,
    **options_of_jax_jit: Any,
) -> Any:
    """`jax.jit` for a step that may not fit the GPU, scheduled for the memory that there is.

    The first call plans what is kept, parked on the host, computed again or computed in tiles. It
    also moves the donated arguments to the host or the device, where the results then come back.
    The results are those of `step`, apart from the order of floating-point sums.

    It takes NNX's objects as `nnx.jit` does. Arrays and Python numbers are traced, and all other
    leaves are static.

    Args:
      step: any function of pytrees. Without one, the result is a decorator, as with `jax.jit`.
      memory: the most that the step may take of each device, with its arguments and results, such
        as "22GB". By default it is 95% of what JAX's pool can still give.
      host_memory: the same for pinned host memory. By default it is what can safely be pinned.
      matmuls: "float8" computes the layers' large products in float8, which changes the numbers.
        A function from a weight's path, such as "params['head']", to "float8" or None chooses
        for each weight instead.
      options_of_jax_jit: such as `donate_argnums`. Only what is donated can move.

    Raises:
      MemoryError: if the step cannot fit. The same arguments can then be given again.

    Example:
      >>> tx, layers = jo.adam(0.25), [jnp.ones(4), jnp.ones(4)]
      >>> def train_step(layers, state, x):
      ...     grads = jax.grad(lambda layers: (x * layers[0] * layers[1]).sum())(layers)
      ...     updates, state = tx.update(grads, state, layers)
      ...     return optax.apply_updates(layers, updates), state
      >>> step = jo.jit(train_step, donate_argnums=(0, 1))
      >>> layers, state = step(layers, tx.init(layers), jnp.ones(4))
      >>> round(layers[1].tolist()[0], 4)
      0.75
    """
    if step is None:
        ours = dict(memory=memory, host_memory=host_memory, matmuls=matmuls)
        return functools.partial(jit, **ours, **options_of_jax_jit)
    if not callable(step):
        raise TypeError(f"step is a {type(step).__name__}; jax_offload.jit takes a function.")
    jax.jit(step, **options_of_jax_jit)  # which checks them
    check_matmuls(matmuls)
    options = dict(options_of_jax_jit)
    settings = Settings(
        None if memory is None else sizes.nbytes("memory", memory),
        None if host_memory is None else sizes.nbytes("host_memory", host_memory),
        matmuls,
        Parameters.of(step, options, "donate"),
        options,
    )
    return Jitted(step, Parameters.of(step, options, "static"), settings)


class _Found(Exception):
    """Leaves NNX's transformation with what was wanted, before it would update any object."""


@contextlib.contextmanager
def collector_paused() -> Iterator[None]:
    """Python's collector would walk a step's graphs again and again, and free nothing."""
    collects = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if collects:
            gc.enable()


class Jitted(Generic[P, T]):
    """What `jit` returns."""

    def __init__(self, step: Callable[P, T], static: Parameters, settings: Settings) -> None:
        functools.update_wrapper(self, step, updated=())
        self._step, self._static, self._settings = step, static, settings
        self._ready: dict[Hashable, Program] = {}  # for arguments that are in their places
        self._last: tuple[Hashable, Program | None] = None, None
        self._programs: dict[Hashable, Program] = {}
        self._places: dict[Hashable, list[bool]] = {}  # of the donated arguments

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> T:
        return self._on_states(self._run, args, kwargs)

    def lower(self, *args: Any, **kwargs: Any) -> jax.stages.Lowered:
        """As for `jax.jit`, with the arguments where they will live. It checks by compiling."""
        return self._found(lambda step, call: self._program(step, call).lowered, args, kwargs)

    def plan(self, *args: Any, hardware: Hardware | str | None = None, **kwargs: Any) -> Schedule:
        """The schedule for these arrays or shapes, which a call then reuses. Nothing is run.

        With `hardware`, or a card's name, it needs no GPU, only estimates, and is not reused.
        """
        hardware = named_hardware(hardware) if isinstance(hardware, str) else hardware
        if not isinstance(hardware, Hardware | None):
            raise TypeError(f"hardware is {hardware!r}; it must be a Hardware or a card's name.")
        has_objects = has_nnx_objects(args)

        def schedule(step: Callable[..., PyTree], call: Call) -> Schedule:
            program = (
                self._planned(step, call, None, hardware) if hardware else self._program(step, call)
            )
            shapes = call.whole(program.shapes)
            return Schedule.of(program, nnx_objects_of(shapes) if has_objects else shapes)

        return self._found(schedule, args, kwargs)

    def _on_states(
        self,
        action: Callable[[Callable[..., PyTree], Call], PyTree],
        args: Sequence[PyTree],
        kwargs: Mapping[str, PyTree],
    ) -> PyTree:
        """`action` gets the step and the call, with states in the place of NNX's objects."""
        args, kwargs = list(args), dict(kwargs)
        for name in positional_names(self._step)[len(args) :] if kwargs else ():
            if name not in kwargs:
                break
            args.append(kwargs.pop(name))

        def transform(step: Callable[..., PyTree]) -> Callable[..., PyTree]:
            return lambda *states: action(step, recover(Call(states, kwargs, self._static)))

        return with_nnx_updates(transform, self._step, args)

    def _found(
        self,
        action: Callable[[Callable[..., PyTree], Call], Any],
        args: Sequence[PyTree],
        kwargs: Mapping[str, PyTree],
    ) -> Any:
        def leave(step: Callable[..., PyTree], call: Call) -> None:
            raise _Found(action(step, call))

        try:
            self._on_states(leave, args, kwargs)
        except _Found as found:
            return found.args[0]

    def _run(self, step: Callable[..., PyTree], call: Call) -> PyTree:
        program = None if call.has_tracers else self._ready_for(key := call.exact_key())
        if program and has_room(program):
            return program.run(call.args, call.kwargs, call.leaves)
        if call.has_tracers or is_tracing():
            # Inside another transformation the arguments stay where that one has them.
            function, (memory, _, matmuls, *_) = call.bound(step), self._settings
            if memory or matmuls or any(map(is_pinned, call.leaves)):
                if callable(choose := matmuls):
                    matmuls = lambda path: choose(call.named(step, path))  # noqa: E731
                function = streamed(function, memory=memory and f"{memory}B", matmuls=matmuls)
            return showing_static(function(call.args, call.kwargs))
        program, leaves = self._prepared(self._program(step, call), call.leaves)
        if all(new is old for new, old in zip(leaves, call.leaves, strict=True)):
            self._ready[key] = program
        args, kwargs = call.structure.unflatten(leaves)
        return program.run(args, kwargs, leaves)

    def _prepared(self, planned: Program, leaves: Sequence[Leaf]) -> tuple[Program, list[Leaf]]:
        program, leaves = prepared(planned, leaves)
        if program is not planned:
            self._programs |= {k: program for k, x in self._programs.items() if x is planned}
            self._ready, self._last = {}, (None, None)
        return program, leaves

    def _ready_for(self, key: Hashable) -> Program | None:
        """A step's results share their types with its last ones, so comparing beats hashing."""
        last, program = self._last
        if program is None or key != last:
            program = self._ready.get(key)
        self._last = key, program
        return program

    def _program(self, step: Callable[..., PyTree], call: Call) -> Program:
        _, donated = call.donation(self._settings.donated)
        described = call.described(self._settings.options.get("in_shardings"), donated)
        if (key := call.key(described)) not in self._programs:
            of_donated = tuple(trees.chosen(described, donated)[0])
            program = self._planned(step, call, self._places.get(of_donated))
            self._programs[key] = program
            self._places[of_donated] = trees.chosen(program.planned.on_host, donated)[0]
        return self._programs[key]

    @collector_paused()
    def _planned(
        self,
        step: Callable[..., PyTree],
        call: Call,
        places: Sequence[bool] | None,
        hardware: Hardware | None = None,
        budget: Budget | None = None,
    ) -> Program:
        program = Program(step, call, self._settings)
        program.plan(places, hardware, budget)
        return program


def estimated(jitted: Jitted[..., Any], budget: Budget, *args: PyTree) -> Point:
    """What `plan` would choose on the budget's machine, whose mesh need not exist here."""
    call = Call(args, {}, jitted._static)
    donated = call.donation(jitted._settings.donated)[1]
    budget = dataclasses.replace(budget, donated=donated, places=True)
    program = jitted._planned(jitted._step, call, None, budget.machine.hardware, budget)
    return program.planned.scheduled.planned

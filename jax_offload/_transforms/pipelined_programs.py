"""The programs of a pipelined loop, with a budget and with none.

Each step's gradients overwrite the last one's. So the first step is given empty arrays for them.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import optax

from jax_offload._core import trees
from jax_offload._core.compat import is_on_host, shape_dtype_struct
from jax_offload._core.sharding import addressable_bytes
from jax_offload._core.types import Leaf, PyTree, TreeDef
from jax_offload._memory import capacity, pinned
from jax_offload._schedule.rewrite import Rewriter
from jax_offload._transforms.arguments import Traced, argument_names, trace
from jax_offload._transforms.jit import Jitted
from jax_offload._transforms.jit_calls import Call, Parameters, is_pinned, is_traced
from jax_offload._transforms.jit_moves import keeping_copies
from jax_offload._transforms.jit_programs import Settings

_NAMES = ("params", "state", "grads", "extra", "args")


class Functions(NamedTuple):
    gradient: Callable[[optax.Params, PyTree], tuple[optax.Updates, PyTree]]  # and its other result
    update: Callable[..., tuple[optax.Params, optax.OptState]]

    def step(
        self, params: PyTree, state: PyTree, grads: PyTree, extra: PyTree, args: PyTree
    ) -> PyTree:
        params, state = self.update(params, state, grads, extra)
        return params, state, *self.gradient(params, args)

    def traced_gradient(self, params: optax.Params, args: PyTree) -> Traced:
        return trace(self.gradient, (params, args), ("params", "args"), is_traced)

    def gradient_shapes(self, params: optax.Params, args: PyTree) -> optax.Updates:
        """Each is split like its weight, and is in the same memory."""
        traced, weights = self.traced_gradient(params, args), trees.by_path(params)
        paths, types, structure = trees.named_leaves(
            "params", traced.results(traced.jaxpr.out_avals)[0]
        )

        def shape(path: str, like: Leaf) -> jax.ShapeDtypeStruct:
            weight: Any = weights.get(path)
            is_known = not isinstance(weight, jax.core.Tracer) and hasattr(weight, "sharding")
            if is_known and weight.sharding and weight.shape == like.shape:
                return shape_dtype_struct(like.shape, like.dtype, weight.sharding)
            return jax.ShapeDtypeStruct(like.shape, like.dtype)

        return structure.unflatten(map(shape, paths, types))


def _positions_of_gradients(params: PyTree, state: PyTree, grads: PyTree) -> range:
    """Among the arrays of a step's arguments, and among those of its results."""
    first = len(jax.tree.leaves((params, state)))
    return range(first, first + len(jax.tree.leaves(grads)))


def _allocated(shapes: Sequence[jax.ShapeDtypeStruct]) -> list[jax.Array]:
    if on_host := list(filter(is_pinned, shapes)):
        nbytes = sum(addressable_bytes(x.shape, x.dtype, x.sharding) for x in on_host)
        pinned.await_frees()
        capacity.require_room_for_weights(nbytes, [x.sharding for x in on_host])
    return [
        pinned.writable_zeros(x.shape, x.dtype, x.sharding)
        if is_pinned(x)
        else pinned.zeros(x.shape, x.dtype, x.sharding, committed=True)
        for x in shapes
    ]


class AsWritten:
    """Every array stays where it is, and a weight's gradient is kept in the weight's memory."""

    _warns_of_state_on_the_device = True

    def __init__(self, functions: Functions) -> None:
        def first_step(params: PyTree, args: PyTree, room: Mapping[int, jax.Array]) -> PyTree:
            leaves = jax.tree.leaves((params, args))
            if not any(map(is_on_host, leaves)):
                return functions.gradient(params, args)
            return self._scheduled(
                lambda params, args, _: functions.gradient(params, args),
                dict(params=params, args=args, grads=room),
                {k: i for i, k in enumerate(sorted(room), len(leaves))},
            )

        def pipelined_step(*arguments: PyTree) -> PyTree:
            replaces = {k: k for k in _positions_of_gradients(*arguments[:3])}
            return self._scheduled(
                functions.step, dict(zip(_NAMES, arguments, strict=True)), replaces
            )

        def flush(*arguments: PyTree) -> PyTree:
            return self._scheduled(functions.update, dict(zip(_NAMES, arguments, strict=False)))

        self._functions = functions
        self._first = jax.jit(first_step, donate_argnums=2)
        self._later = jax.jit(pipelined_step, donate_argnums=(0, 1, 2))
        self.flush = jax.jit(flush, donate_argnums=(0, 1))

    def _scheduled(
        self,
        function: Callable[..., PyTree],
        arguments: Mapping[str, PyTree],
        replaces: Mapping[int, int] | None = None,
    ) -> PyTree:
        """A flush has no scan to show which weights are stacks. It takes those of three axes."""
        traced, rewriter = trace(function, [*arguments.values()], [*arguments]), Rewriter()
        stacked = [k for k, x in enumerate(traced.arguments) if x.ndim > 2 and replaces is None]
        results = rewriter.evaluate(
            traced.jaxpr, traced.arguments, argument_names(traced), 0, stacked, replaces
        )
        findings = rewriter.findings
        if not self._warns_of_state_on_the_device:
            findings.placement = findings.placement._replace(misplaced=False)
        return traced.results(findings.attach(results))

    def first(self, params: PyTree, state: PyTree, extra: PyTree, args: PyTree) -> PyTree:
        shapes = jax.tree.leaves(self._functions.gradient_shapes(params, args))
        on_host = {k: x for k, x in enumerate(shapes) if is_pinned(x)}
        room = dict(zip(on_host, _allocated([*on_host.values()]), strict=True))
        return params, state, *self._first(params, args, room)

    def later(self, *arguments: PyTree) -> PyTree:
        return self._later(*arguments)

    def lower(self, *arguments: PyTree) -> jax.stages.Lowered:
        return self._later.lower(*arguments)


class _Placing(Jitted[..., PyTree]):
    def placed(self, *args: PyTree) -> tuple[PyTree, ...]:
        """Plans for these arguments, and moves them. Shapes come back with their places."""

        def move(step: Callable[..., PyTree], call: Call) -> tuple[PyTree, ...]:
            program = self._program(step, call)
            pairs = zip(call.leaves, program.shapes, strict=True)
            leaves = [y if isinstance(x, jax.ShapeDtypeStruct) else x for x, y in pairs]
            return call.whole(self._prepared(program, leaves)[1])

        return self._found(move, args, {})


class Budgeted(AsWritten):
    """Both steps are one function under `jit`, so the first has the places of the later ones.

    That function takes only lists of arrays, or `jit` would update NNX's objects among them.
    """

    _warns_of_state_on_the_device = False

    def __init__(self, functions: Functions, memory: int) -> None:
        super().__init__(functions)

        def pipelined_step(
            owned: list[Leaf], rest: list[Leaf], tree: TreeDef, has_update: bool
        ) -> PyTree:
            params, state, grads, extra, args = tree.unflatten([*owned, *rest])
            if has_update:
                return functions.step(params, state, grads, extra, args)
            return params, state, *functions.gradient(params, args)

        @functools.cache
        def jitted(gradients: range) -> _Placing:
            donated, static = (Parameters(frozenset(x), frozenset()) for x in ([0], [2, 3]))
            options, replaces = dict(keep_unused=True), {k: k for k in gradients}
            settings = Settings(memory, None, None, donated, options, replaces)
            return _Placing(pipelined_step, static, settings)

        self._jitted = jitted

    def _flat(
        self, arguments: Sequence[PyTree]
    ) -> tuple[_Placing, list[Leaf], list[Leaf], TreeDef]:
        leaves, tree = jax.tree.flatten(tuple(arguments))
        gradients = _positions_of_gradients(*arguments[:3])
        return self._jitted(gradients), leaves[: gradients.stop], leaves[gradients.stop :], tree

    def first(self, params: PyTree, state: PyTree, extra: PyTree, args: PyTree) -> PyTree:
        grads = self._functions.gradient_shapes(params, args)
        step, owned, rest, tree = self._flat((params, state, grads, extra, args))
        placed = step.placed(owned, rest, tree, True)[0]
        first = len(jax.tree.leaves((params, state)))
        with keeping_copies(owned, placed):
            return step([*placed[:first], *_allocated(placed[first:])], rest, tree, False)

    def later(self, *arguments: PyTree) -> PyTree:
        step, *flat = self._flat(arguments)
        return step(*flat, True)

    def lower(self, *arguments: PyTree) -> jax.stages.Lowered:
        step, *flat = self._flat(arguments)
        return step.lower(*flat, True)

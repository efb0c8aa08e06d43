"""Has our updates skip in a branch that is computed but not taken.

They then leave their state as it is, so no select needs the old state beside the new. XLA would
copy the state for that, and select on the host.
"""

import jax

from jax_offload._core.dataflow import Dataflow, Node, Value
from jax_offload._core.jaxprs import in_context_of
from jax_offload._core.types import Arrays
from jax_offload._fused.primitive import step_p, take_step
from jax_offload._fused.spec import Operands


def _can_skip(node: Node) -> bool:
    return node.eqn.primitive is step_p and not node.eqn.params["mapped"]


def skipping(branch: Dataflow, arguments: Arrays, skip: jax.Array) -> Arrays:
    def step(node: Node, flat: Arrays) -> Arrays:
        operands: Operands = node.eqn.params["structure"].unflatten(flat)
        given = operands.hyperparams
        with in_context_of(node.eqn), node.eqn.ctx.manager:
            hyperparams = given._replace(skip=skip if given.skip is None else given.skip | skip)
            results = take_step(node.eqn.params["spec"], operands._replace(hyperparams=hyperparams))
        return jax.tree.leaves(results)

    return branch.evaluate(arguments, dict.fromkeys(filter(_can_skip, branch.nodes), step))


def kept_argument(value: Value) -> int | None:
    """The argument that it equals when all updates skip, if there is one."""
    while (node := value.source) and _can_skip(node):
        operands = node.eqn.params["structure"].unflatten(node.inputs)
        slots = [x for leaf in operands.slots for x in leaf]
        before = dict(zip(node.outputs[len(operands.grads) :], slots, strict=False))
        if value not in before:
            return None
        value = before[value]
    return value.argument

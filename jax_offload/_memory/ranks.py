"""Lets the processes that share an array tell each other something, with no device's help."""

import collections
import itertools
import json
from collections.abc import Iterable
from typing import Any

import jax

from jax_offload._core.compat import coordinator

_TIMEOUT_MINUTES = 20  # one may still be reading its checkpoint
_rounds = collections.defaultdict[tuple[int, ...], "itertools.count[int]"](itertools.count)


def exchange(value: Any, shardings: Iterable[jax.sharding.Sharding]) -> dict[int, Any]:
    """The `value` of each process that has a shard, through JSON. All of them must call this."""
    me = jax.process_index()
    devices: list[Any] = [x.device_set for x in shardings]
    groups = {tuple(sorted({device.process_index for device in x})) for x in devices}
    values = {me: value}
    for group in sorted(x for x in groups if me in x and len(x) > 1):
        client, folder = coordinator(), f"jax_offload/{hash(group)}/{next(_rounds[group])}"
        client.key_value_set(f"{folder}/{me}", json.dumps(value))
        for other in set(group) - {me}:
            try:
                text = client.blocking_key_value_get(f"{folder}/{other}", _TIMEOUT_MINUTES * 60_000)
            except jax.errors.JaxRuntimeError as error:
                raise RuntimeError(
                    f"Process {other} has not said how much host memory it will pin, after up to "
                    f"{_TIMEOUT_MINUTES} minutes. Every process that holds a part of an array must "
                    "make the same calls of init, convert_state, to_host and restore."
                ) from error
            values[other] = json.loads(text)
    return values

"""Measures the link with plain copies by CUDA's driver, and gives the least time of a transfer."""

import ctypes
import functools
import itertools
import statistics
import time
from collections.abc import Callable
from typing import NamedTuple

_BYTES, _COPIES = 1 << 28, 4
_NON_BLOCKING = 1


class Link(NamedTuple):
    """In bytes a second."""

    up: float
    down: float
    both_ways: float  # each way

    def seconds(self, up: float, down: float) -> float:
        both = min(up, down)
        return both / self.both_ways + (up - both) / self.up + (down - both) / self.down

    def __str__(self) -> str:
        return ", ".join(f"{rate / 1e9:.1f}" for rate in self)


def _call(name: str, *arguments: object) -> None:
    if error := getattr(ctypes.CDLL("libcuda.so.1"), name)(*arguments):
        raise RuntimeError(f"{name} gave CUDA's error {error}")


def _made_by(name: str, *arguments: object) -> ctypes.c_void_p:
    _call(name, ctypes.byref(made := ctypes.c_void_p()), *arguments)
    return made


@functools.cache
def _copies() -> tuple[Callable[[int], None], ...]:
    """Each queues a copy on a stream of its own: up, and down."""
    _call("cuInit", 0)
    _call("cuCtxSetCurrent", _made_by("cuDevicePrimaryCtxRetain", 0))
    size = ctypes.c_size_t(_BYTES)

    def copy(order: int) -> Callable[[int], None]:
        device, stream = _made_by("cuMemAlloc_v2", size), _made_by("cuStreamCreate", _NON_BLOCKING)
        # One buffer, copied again and again, would stay in the host's cache.
        hosts = [_made_by("cuMemHostAlloc", size, 0) for _ in range(_COPIES)]
        return lambda k: _call("cuMemcpyAsync", *(device, hosts[k])[::order], size, stream)

    return copy(1), copy(-1)


def _rate(*copies: Callable[[int], None]) -> float:
    times = []
    for _ in range(5):
        _call("cuCtxSynchronize")
        start = time.perf_counter()
        for k, copy in itertools.product(range(_COPIES), copies):
            copy(k)
        _call("cuCtxSynchronize")
        times.append(time.perf_counter() - start)
    return _COPIES * _BYTES / statistics.median(times)


def measure() -> Link:
    up, down = _copies()
    return Link(_rate(up), _rate(down), _rate(up, down))


def mean(*links: Link) -> Link:
    return Link(*map(statistics.mean, zip(*links, strict=True)))

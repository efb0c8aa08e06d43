"""Measures the link with plain copies by CUDA's driver, and gives the least time of a transfer."""

import ctypes
import functools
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
def _copies() -> tuple[Callable[[], None], ...]:
    """Each queues a copy on a stream of its own: up, and down."""
    _call("cuInit", 0)
    _call("cuCtxSetCurrent", _made_by("cuDevicePrimaryCtxRetain", 0))
    size = ctypes.c_size_t(_BYTES)

    def copy(order: int) -> Callable[[], None]:
        ends = _made_by("cuMemAlloc_v2", size), _made_by("cuMemHostAlloc", size, 0)
        return functools.partial(
            _call, "cuMemcpyAsync", *ends[::order], size, _made_by("cuStreamCreate", _NON_BLOCKING)
        )

    return copy(1), copy(-1)


def _rate(*copies: Callable[[], None]) -> float:
    times = []
    for _ in range(5):
        _call("cuCtxSynchronize")
        start = time.perf_counter()
        for copy in copies * _COPIES:
            copy()
        _call("cuCtxSynchronize")
        times.append(time.perf_counter() - start)
    return _COPIES * _BYTES / statistics.median(times)


def measure() -> Link:
    up, down = _copies()
    return Link(_rate(up), _rate(down), _rate(up, down))


def mean(*links: Link) -> Link:
    return Link(*map(statistics.mean, zip(*links, strict=True)))

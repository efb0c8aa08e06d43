"""Which arrays hold a leaf's state, and in which format. docs/state.md defines them."""

import dataclasses
import math

import jax.numpy as jnp
import numpy as np

from jax_offload._core.abi import Format, Role
from jax_offload._memory.placement import TINY

GROUP = 32  # elements that share a scale
SIGNED: dict[str, bool] = {}  # for each moment that a rule has declared


@dataclasses.dataclass(frozen=True)
class Moment:
    """A state holds only its name, so all rules must mean the same codes by it."""

    name: str
    signed: bool

    def __post_init__(self) -> None:
        if SIGNED.setdefault(self.name, self.signed) != self.signed:
            raise ValueError(
                f"Another rule has a moment {self.name!r} with signed={not self.signed}, and "
                "their states could not be told apart. Choose another name."
            )


@dataclasses.dataclass(frozen=True)
class Slot:
    """One array of a leaf's state."""

    name: str  # its key in the state, which spells out the format
    role: Role
    format: Format

    @property
    def dtype(self) -> np.dtype:
        """Unsigned, so that donation never hands the array's buffer to a parameter or update."""
        item_bytes = 1 if self.format.is_grouped else jnp.dtype(self.format.label).itemsize
        return np.dtype(f"uint{8 * item_bytes}")

    def shape(self, leaf: tuple[int, ...]) -> tuple[int, ...]:
        return (*leaf[:-1], -(-leaf[-1] // GROUP)) if self.role >= Role.SCALES_0 else leaf

    def nbytes(self, leaf: tuple[int, ...]) -> int:
        return math.prod(self.shape(leaf)) * self.dtype.itemsize


@dataclasses.dataclass(frozen=True)
class Storage:
    """The settings that decide the slots. Neither the mode nor the mesh is among them."""

    moments: tuple[Moment, ...]
    moment_format: str
    first_moment_format: str | None  # mu_dtype
    remainder: str | None
    sums: str | None  # None if it does not accumulate

    def is_compact(self, shape: tuple[int, ...]) -> bool:
        return self.moment_format != "float32" and math.prod(shape) > TINY

    def slots(self, shape: tuple[int, ...], is_half: bool) -> tuple[Slot, ...]:
        slots = []
        for k, moment in enumerate(self.moments):
            format = self._format_of(k, shape)
            name = f"{moment.name}_{format.label}"
            slots.append(Slot(name, Role(Role.MOMENT_0 + k), format))
            if format.is_grouped:
                slots.append(Slot(f"{name}_scales", Role(Role.SCALES_0 + k), Format.FLOAT32))
        if is_half and self.remainder:
            format = Format.of(self.remainder)
            slots.append(Slot(f"remainder_{format.label}", Role.REMAINDER, format))
        if self.sums:
            format = Format.of(self.sums if math.prod(shape) > TINY else "float32")
            slots.append(Slot(f"sum_{format.label}", Role.SUM, format))
        return tuple(slots)

    def _format_of(self, k: int, shape: tuple[int, ...]) -> Format:
        if not self.is_compact(shape):
            return Format.of((k == 0 and self.first_moment_format) or "float32")
        if self.moment_format == "bfloat16" or shape[-1] < GROUP:  # too narrow for a group
            return Format.BFLOAT16
        return Format.SIGNED_CODES if self.moments[k].signed else Format.ROOT_CODES

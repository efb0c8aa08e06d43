"""Tells the extension which buffer of a call is which array of which leaf."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import jax
import numpy as np

from jax_offload._core.abi import Flag, Format, Role, Struct
from jax_offload._core.compat import is_on_host

_DESCRIPTOR = Struct(
    "LeafDescriptor",
    *("buffers", "formats", "on_host", "flags", "leaf_index", "base"),
    *("rows", "width", "row_extents", "row_strides"),
)

Key = tuple[int, Role]  # a leaf's index, and one of its arrays


class Geometry(NamedTuple):
    """A shard as rows of consecutive elements of the whole leaf. See ffi/tile/leaf.h."""

    rows: int
    width: int
    row_extents: tuple[int, ...] = (1, 1)
    row_strides: tuple[int, ...] = (0, 0, 0)


class Operand(NamedTuple):
    array: jax.Array
    format: Format
    written: bool


@dataclasses.dataclass(frozen=True)
class LeafDescriptor:
    """One leaf in one call."""

    leaf_index: int  # in the step
    position: int  # in the optimizer's tree
    base: int  # the elements of all earlier leaves
    geometry: Geometry
    flags: Flag
    operands: Mapping[Role, Operand]
    # The operand that the result overwrites, or the dtype of a new array, or None for no result.
    result: Role | np.dtype | None

    def encode(self, buffers: Mapping[Key | str, int]) -> np.ndarray:
        arrays = {
            role: (buffers[self.leaf_index, role], x.format, is_on_host(x.array))
            for role, x in self.operands.items()
        }
        if isinstance(self.result, Role):
            arrays[Role.RESULT] = arrays[self.result]
        elif self.result is not None:
            arrays[Role.RESULT] = (
                buffers[self.leaf_index, Role.RESULT],
                Format.of(self.result),
                False,
            )
        by_role = zip(*(arrays.get(role, (0, Format.ABSENT, False)) for role in Role), strict=True)
        return _DESCRIPTOR.pack_static(
            dict(
                zip(("buffers", "formats", "on_host"), by_role, strict=True),
                flags=int(self.flags),
                leaf_index=self.position,
                base=self.base,
                **self.geometry._asdict(),
            )
        )


def encode(
    descriptors: Sequence[LeafDescriptor], buffers: Mapping[Key | str, int]
) -> tuple[int, ...]:
    """The call's attribute "leaves"."""
    return tuple(np.concatenate([x.encode(buffers) for x in descriptors]).view(np.int64).tolist())

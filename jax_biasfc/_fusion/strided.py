"""The arrays of a chain: strides over storage."""

import dataclasses
import math
from collections.abc import Sequence
from typing import NamedTuple, Self

from jax_biasfc._base.dtypes import DType
from jax_biasfc._fusion.graph import Value


@dataclasses.dataclass(eq=False)
class Storage:
    """Memory, unless all its readers find their values in registers. The times number steps."""

    dtype: DType
    size: int
    given: Value | None = None  # the operand or the literal that it starts as
    first_write: int = -1
    last_write: int = -1
    last_read: int = -1
    is_carried: bool = False  # Each round of a loop writes it again.

    @property
    def is_literal(self) -> bool:
        return self.given is not None and self.given.is_literal


class Start(NamedTuple):
    """Moves an array by `stride` for each unit of a scalar, which is clamped to `[0, last]`."""

    scalar: "Strided"
    last: int
    stride: int


def _packed(shape: Sequence[int], last: int = 1) -> tuple[int, ...]:
    return tuple(last * math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


@dataclasses.dataclass(frozen=True)
class Strided:
    """The stride of an axis that has one entry means nothing."""

    storage: Storage
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int = 0
    starts: tuple[Start, ...] = ()

    @classmethod
    def whole(cls, storage: Storage, shape: Sequence[int]) -> Self:
        return cls(storage, tuple(shape), _packed(shape))

    @classmethod
    def fresh(cls, dtype: DType, shape: Sequence[int], given: Value | None = None) -> Self:
        return cls.whole(Storage(dtype, math.prod(shape), given), shape)

    def with_axes(self, shape: Sequence[int], strides: Sequence[int]) -> "Strided":
        return Strided(self.storage, tuple(shape), tuple(strides), self.offset, self.starts)

    def picked(self, axes: Sequence[int]) -> "Strided":
        return self.with_axes([self.shape[a] for a in axes], [self.strides[a] for a in axes])

    def squeezed(self) -> "Strided":
        return self.picked([axis for axis, size in enumerate(self.shape) if size != 1])

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def is_contiguous(self) -> bool:
        own = self.squeezed()
        return own.strides == _packed(own.shape) and not self.storage.is_literal

    @property
    def is_whole(self) -> bool:
        return self.is_contiguous and self.size == self.storage.size

    @property
    def memory_order(self) -> list[int]:
        """Its axes, from that of the longest stride."""
        return sorted(range(len(self.shape)), key=lambda axis: -self.strides[axis])

    @property
    def is_permuted_whole(self) -> bool:
        return self.picked(self.memory_order).is_whole and not self.starts

    def broadcast(self, shape: Sequence[int], places: Sequence[int] | None = None) -> "Strided":
        """`places` says where its axes go. By default it has all of them, or none."""
        strides = [0] * len(shape)
        for axis, place in enumerate(range(len(self.shape)) if places is None else places):
            strides[place] = self.strides[axis] if self.shape[axis] != 1 else 0
        return self.with_axes(shape, strides)

    def reshaped(self, shape: Sequence[int]) -> "Strided | None":
        """`None` if that takes a copy."""
        # Each run is entries that lie evenly spaced. A new axis must stay within one run.
        runs: list[list[int]] = []
        own = self.squeezed()
        for size, stride in zip(own.shape, own.strides, strict=True):
            if runs and runs[-1][1] == size * stride:
                size *= runs.pop()[0]
            runs.append([size, stride])
        strides = []
        for size in reversed(shape):
            if size == 1:
                strides.append(0)
                continue
            count, stride = runs.pop()
            if count % size:
                return None
            strides.append(stride)
            if count > size:
                runs.append([count // size, stride * size])
        return self.with_axes(shape, strides[::-1])

    def window(
        self, starts: Sequence["int | Strided"], sizes: Sequence[int], steps: Sequence[int] = ()
    ) -> "Strided":
        """A slice, whose starts are clamped as those of `dynamic_slice` are."""
        offset, moving = self.offset, list(self.starts)
        for start, size, whole, stride in zip(starts, sizes, self.shape, self.strides, strict=True):
            if isinstance(start, int):
                offset += min(max(start, 0), whole - size) * stride
            elif size < whole:
                moving.append(Start(start, whole - size, stride))
        strides = [a * b for a, b in zip(self.strides, steps or [1] * len(sizes), strict=True)]
        return Strided(self.storage, tuple(sizes), tuple(strides), offset, tuple(moving))

"""`View`: which entries of a stored array a value consists of, and in what order.

The stored array is taken as flat memory, and cut into nested axes. A transpose reorders the cuts,
a reshape splits and joins them, and a slice narrows one. None of these emits anything.
"""

import dataclasses
import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array, lax

from jax_biasfc._base import dtypes
from jax_biasfc._base.dtypes import DType


class MemoryAxis(NamedTuple):
    """One axis of the source's memory, of which `size` entries from `start` on are taken."""

    extent: int
    start: Any  # an int, or a traced int32 that is within range
    size: int

    @classmethod
    def whole(cls, extent: int) -> Self:
        return cls(extent, 0, extent)

    @property
    def is_whole(self) -> bool:
        return self.size == self.extent

    @property
    def is_static(self) -> bool:
        return isinstance(self.start, int)


def _after(first: Any, offset: Any) -> Any:
    """Their sum. Where `first` is 0, arrays that share an index keep the very same one."""
    return offset if isinstance(first, int) and not first else first + offset


@dataclasses.dataclass(frozen=True, eq=False)
class View:
    """A pytree, whose leaves are the source's and the starts that are traced."""

    source: Any  # a `Source`, or `None` for the arrangement alone
    cuts: tuple[MemoryAxis, ...]  # from major to minor. None has an extent of 1.
    axes: tuple[tuple[int, ...], ...]  # each axis's cuts, from major to minor. None has size 1.
    casts: tuple[DType, ...] = ()  # the types that the entries have been converted to, in turn

    @classmethod
    def of(cls, source: Any, shape: Sequence[int]) -> Self:
        numbers = itertools.count()
        axes = tuple(() if size == 1 else (next(numbers),) for size in shape)
        return cls(source, tuple(MemoryAxis.whole(size) for size in shape if size != 1), axes)

    def replace(self, **changes: Any) -> Self:
        return dataclasses.replace(self, **changes)

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(math.prod(self.cuts[i].size for i in axis) for axis in self.axes)

    @property
    def size(self) -> int:
        return math.prod(cut.size for cut in self.cuts)

    @property
    def extents(self) -> tuple[int, ...]:
        return tuple(cut.extent for cut in self.cuts)

    @property
    def order(self) -> list[int]:
        """The cuts that the axes consist of, from major to minor."""
        return [i for axis in self.axes for i in axis]

    @property
    def is_transposed(self) -> bool:
        return self.order != sorted(self.order)

    @property
    def is_sliced(self) -> bool:
        return not all(cut.is_whole for cut in self.cuts)

    def span(self, first: int) -> int:
        """How many stored entries the cuts from `first` on cover."""
        return math.prod(self.extents[first:])

    def transposed(self, permutation: Sequence[int]) -> Self:
        return self.replace(axes=tuple(self.axes[axis] for axis in permutation))

    def _recut(self, old: range, new: Sequence[MemoryAxis]) -> Self:
        """Replaces the cuts in `old`, which are neighbours in one axis or are in none."""
        shift, listed = len(new) - len(old), [i for i in old if self.cuts[i].size > 1]
        fresh = [old.start + i for i, cut in enumerate(new) if cut.size > 1]

        def renumbered(i: int) -> list[int]:
            if i in old:
                return fresh if i == listed[0] else []
            return [i + shift * (i >= old.stop)]

        return self.replace(
            cuts=(*self.cuts[: old.start], *new, *self.cuts[old.stop :]),
            axes=tuple(tuple(j for i in axis for j in renumbered(i)) for axis in self.axes),
        )

    def split(self, i: int, minor: int) -> Self | None:
        """Makes two cuts of cut `i`, of which the second has the extent `minor`."""
        extent, start, size = cut = self.cuts[i]
        if minor in (1, extent):
            return self
        if extent % minor or not (cut.is_static or size == 1):
            return None
        if size == 1 or start % minor + size <= minor:
            parts = (
                MemoryAxis(extent // minor, start // minor, 1),
                MemoryAxis(minor, start % minor, size),
            )
        elif start % minor == 0 and size % minor == 0:
            parts = (
                MemoryAxis(extent // minor, start // minor, size // minor),
                MemoryAxis.whole(minor),
            )
        else:
            return None
        return self._recut(range(i, i + 1), parts)

    def parted(self, *spans: int) -> Self | None:
        """The same view, with a boundary between cuts at each of these strides."""
        view: Self | None = self
        for span in spans:
            if view is not None and (i := view.first_within(span) - 1) >= 0:
                minor, rest = divmod(span, view.span(i + 1))
                view = None if rest else view.split(i, minor)
        return view

    def first_within(self, span: int) -> int:
        """The first of the last cuts that cover no more than `span` entries."""
        return next(i for i in range(len(self.cuts) + 1) if self.span(i) <= span)

    def _joined(self, axis: int) -> Self:
        """Joins those cuts of an axis that are neighbours in memory too."""
        for i, j in itertools.pairwise(self.axes[axis]):
            major, minor = self.cuts[i], self.cuts[j]
            if j == i + 1 and minor.is_whole and major.is_static:
                joined = MemoryAxis(*(number * minor.extent for number in major))
                return self._recut(range(i, j + 1), [joined])._joined(axis)
        return self

    def reshaped(self, shape: Sequence[int]) -> Self | None:
        flat = self.replace(axes=(tuple(self.order),))
        return flat._divided(shape) or flat._joined(0)._divided(shape)

    def _divided(self, shape: Sequence[int]) -> Self | None:
        """Deals the cuts of the only axis out to axes of `shape`, from the last to the first."""
        view: Self | None = self
        for size in reversed(shape):
            assert view is not None
            view = view.replace(axes=(view.axes[0], (), *view.axes[1:]))
            while size > 1:
                i = view.axes[0][-1]
                if size % view.cuts[i].size:
                    if view.cuts[i].size % size or (view := view.split(i, size)) is None:
                        return None
                    i += 1
                size //= view.cuts[i].size
                view = view.replace(axes=(view.axes[0][:-1], (i, *view.axes[1]), *view.axes[2:]))
        assert view is not None
        return view.replace(axes=view.axes[1:])

    def sliced(self, axis: int, start: Any, size: int) -> Self | None:
        """The view of `size` entries of an axis. A traced `start` must be within range."""
        if size == self.shape[axis]:
            return self
        return self._narrowed(axis, start, size) or self._joined(axis)._narrowed(axis, start, size)

    def _narrowed(self, axis: int, start: Any, size: int) -> Self | None:
        i, *minor = self.axes[axis]
        extent, first, _ = self.cuts[i]
        stride = math.prod(self.cuts[j].size for j in minor)
        if stride == 1 or (isinstance(start, int) and start % stride == size % stride == 0):
            cut = MemoryAxis(
                extent, _after(first, start // stride if stride > 1 else start), size // stride
            )
            return self._recut(range(i, i + 1), [cut])
        if size == 1 or (isinstance(start, int) and start % stride + size <= stride):
            view = self._recut(
                range(i, i + 1), [MemoryAxis(extent, _after(first, start // stride), 1)]
            )
            return view.sliced(axis, start % stride, size)
        return None

    def picked(self, axis: int, index: Any) -> Self | None:
        """The view of one entry of an axis, without that axis."""
        view = self.sliced(axis, index, 1)
        return view and view.replace(axes=view.axes[:axis] + view.axes[axis + 1 :])

    def positions(self, count: int) -> Array:
        """Where the taken entries of the first `count` cuts lie, if those cuts are flattened.

        The result has one axis for each of these cuts whose size is above 1.
        """
        position: Any = None
        for extent, start, size in self.cuts[:count]:
            own = jnp.asarray(start, dtypes.INT32)
            own = own + jnp.arange(size, dtype=dtypes.INT32) if size > 1 else own
            if position is not None:
                ahead = lax.expand_dims(position * extent, [-1] * own.ndim)
                own = ahead + lax.broadcast_to_rank(own, ahead.ndim)
            position = own
        return jnp.zeros((), dtypes.INT32) if position is None else position

    def window(self, array: Array) -> Array:
        """The taken entries, with an axis for each cut, of an array that lies like the source."""
        array = array.reshape(self.extents)
        if not self.is_sliced:
            return array
        starts = [jnp.asarray(cut.start, dtypes.INT32) for cut in self.cuts]
        sizes = [cut.size for cut in self.cuts]
        return lax.dynamic_slice(array, starts, sizes, allow_negative_indices=False)

    def compacted(self, source: Any) -> Self:
        """The same values, in a source that holds just the taken entries."""
        kept = [i for i, cut in enumerate(self.cuts) if cut.size > 1]
        cuts = tuple(MemoryAxis.whole(self.cuts[i].size) for i in kept)
        axes = tuple(tuple(map(kept.index, axis)) for axis in self.axes)
        return self.replace(source=source, cuts=cuts, axes=axes)

    def arranged(self, window: Array) -> Array:
        """The value itself, from its taken entries."""
        compact = self.compacted(None)
        array = window.reshape(compact.extents).transpose(compact.order).reshape(self.shape)
        return self.cast(array)

    def cast(self, array: Array) -> Array:
        for dtype in self.casts:
            array = array.astype(dtype)
        return array


def _flatten(view: View) -> tuple[Any, Any]:
    traced = [cut.start for cut in view.cuts if not cut.is_static]
    cuts = tuple(cut if cut.is_static else cut._replace(start=None) for cut in view.cuts)
    return (view.source, traced), (cuts, view.axes, view.casts)


def _unflatten(static: Any, children: Any) -> View:
    (cuts, axes, casts), starts = static, iter(children[1])
    cuts = tuple(cut if cut.is_static else cut._replace(start=next(starts)) for cut in cuts)
    return View(children[0], cuts, axes, casts)


jax.tree_util.register_pytree_node(View, _flatten, _unflatten)

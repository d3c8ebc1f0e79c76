"""Where each entry of a value lies: in stored memory, and among the scores.

The scores are numbered as the softmax's `exp` has them. A head's width counts on from there, as if
it were one more axis ahead of theirs. Programs transpose, split and join all these axes, so they
are tracked as the digits of that number.
"""

import dataclasses
import itertools
import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, Self

import jax.numpy as jnp
from jax import Array, lax

from jax_biasfc._base import dtypes, index_eqns
from jax_biasfc._fusion import roles
from jax_biasfc._fusion.graph import Node, Value


class DeclinedError(Exception):
    """Its message tells `explain` why this attention is left as it was."""


class Run(NamedTuple):
    """Evenly spaced entries. As a digit, its stride is its worth in the number of a score."""

    size: int
    stride: int

    def overlaps(self, other: "Run") -> bool:
        return self.stride < other.size * other.stride and other.stride < self.size * self.stride


Axis = tuple[Run, ...]  # from major to minor. No run has a size of 1.
Place = tuple[Axis, ...]  # the digits that each axis of an array consists of


def size_of(runs: Iterable[Run]) -> int:
    return math.prod(run.size for run in runs)


def joined(runs: Iterable[Run]) -> Axis:
    """The same entries in as few runs as can be."""
    found: list[Run] = []
    for size, stride in runs:
        if found and found[-1].stride == size * stride:
            size *= found.pop().size
        found += [Run(size, stride)] * (size > 1)
    return tuple(found)


def regrouped(runs: Iterable[Run], shape: Sequence[int]) -> Place | None:
    """Deals runs out to axes of this shape, as a reshape does."""
    left, axes = list(joined(runs)), []
    for size in reversed(shape):
        axis: list[Run] = []
        while size > 1:
            count, stride = left.pop()
            if size % count:
                if count % size:
                    return None
                left.append(Run(count // size, stride * size))
                count = size
            axis.append(Run(count, stride))
            size //= count
        axes.append(tuple(axis[::-1]))
    return tuple(axes[::-1])


def flat(place: Iterable[Axis]) -> Axis:
    return tuple(itertools.chain.from_iterable(place))


def whole(shape: Sequence[int]) -> Place:
    return tuple(joined([Run(n, math.prod(shape[i + 1 :]))]) for i, n in enumerate(shape))


def refined(runs: Iterable[Run]) -> list[Run]:
    """The finest digits, from major to minor, such that each run consists of some of them."""
    cuts = sorted({cut for size, stride in runs for cut in (stride, size * stride)}, reverse=True)
    if any(above % below for above, below in itertools.pairwise(cuts)):
        raise DeclinedError("its axes are split in ways that do not nest")
    return [Run(above // below, below) for above, below in itertools.pairwise(cuts)]


def among(digits: Iterable[Run], runs: Iterable[Run]) -> list[Run]:
    """Those of `digits`, which are fine, that the runs consist of, in the order of the runs."""
    return [digit for run in runs for digit in digits if digit.overlaps(run)]


def canonical(runs: Iterable[Run]) -> Axis:
    """Equal for runs that consist of the same digits."""
    return joined(sorted(runs, key=lambda run: -run.stride))


class Start(NamedTuple):
    """Moves an array by `stride` for each unit of a scalar, which is clamped to `[0, last]`."""

    scalar: Value
    last: int
    stride: int


@dataclasses.dataclass(frozen=True)
class View:
    """Some entries of `root`. With no root, each entry is its own offset, as in an iota."""

    root: Value | None
    axes: Place
    offset: int = 0
    starts: tuple[Start, ...] = ()

    def with_axes(self, axes: Iterable[Axis]) -> "View":
        return View(self.root, tuple(axes), self.offset, self.starts)

    def reshaped(self, shape: Sequence[int]) -> "View | None":
        axes = regrouped(flat(self.axes), shape)
        return None if axes is None else self.with_axes(axes)

    def broadcast(self, shape: Sequence[int], places: Iterable[int] | None = None) -> "View":
        own = dict(zip(itertools.count() if places is None else places, self.axes, strict=False))
        return self.with_axes(own.get(i) or joined([Run(n, 0)]) for i, n in enumerate(shape))

    def window(
        self, starts: Sequence[int | Value], sizes: Sequence[int], steps: Sequence[int] = ()
    ) -> "View | None":
        axes, offset, moving = [], self.offset, list(self.starts)
        for i, (axis, start, size) in enumerate(zip(self.axes, starts, sizes, strict=True)):
            if (last := size_of(axis) - size) == 0:
                axes.append(axis)
                continue
            (_, stride), *others = joined(axis)
            if others:
                return None
            if isinstance(start, int):
                offset += min(max(start, 0), last) * stride
            elif stride:
                moving.append(Start(start, last, stride))
            axes.append(joined([Run(size, stride * (steps[i] if steps else 1))]))
        return View(self.root, tuple(axes), offset, tuple(moving))

    def after(self, result: Value) -> "View | None":
        """This is the first operand of the view that makes `result`. `None` if it takes a copy."""
        node, shape = result.maker, result.aval.shape
        assert node is not None
        match node.kind:
            case "transpose":
                return self.with_axes(self.axes[i] for i in index_eqns.permutation(node.eqn))
            case "broadcast_in_dim":
                return self.broadcast(shape, index_eqns.broadcast_places(node.eqn))
            case "slice":
                starts, steps = index_eqns.slice_steps(node.eqn)
                return self.window(starts, shape, steps)
            case "dynamic_slice":
                given = [int(v.constant) if v.is_literal else v for v in node.operands[1:]]
                return self.window(given, shape)
            case "split" | "unstack":
                window = (index_eqns.windows(node.eqn, ()) or [])[node.results.index(result)]
                part = self.window(*zip(*window, strict=True))
                return part and part.reshaped(shape)
        return self.reshaped(shape)


def is_view(node: Node) -> bool:
    """Whether `View.after` knows it. Unlike a chain's views, these may have any type and rank."""
    if node.kind == "dynamic_slice":
        return all(start.aval.dtype == dtypes.INT32 for start in node.operands[1:])
    if node.kind == "convert_element_type":
        return bool(node.operands[0].aval.dtype == node.results[0].aval.dtype)
    if node.kind == "reduce_sum":  # Gradients sum over the axes of size 1 that a broadcast added.
        return bool(node.operands[0].aval.size == node.results[0].aval.size)
    return node.kind in (*roles.SAME, *index_eqns.SLICES, *index_eqns.RESHAPES, "transpose")


@dataclasses.dataclass(frozen=True)
class Leaf:
    """A `View` as each score sees it: a stride for each digit that it varies along."""

    root: Value | None
    strides: tuple[tuple[Run, int], ...]  # from major to minor, and in as few digits as can be
    offset: int = 0
    starts: tuple[Start, ...] = ()

    @classmethod
    def of(cls, view: View, place: Place) -> Self | None:
        """`None` if the two cut an axis in ways that do not nest."""
        found = []
        for own, digits in zip(view.axes, map(joined, place), strict=True):
            if (parts := regrouped(own, [digit.size for digit in digits])) is None:
                return None
            for digit, runs in zip(digits, parts, strict=True):
                worth = digit.stride
                for size, stride in reversed(runs):
                    found += [(Run(size, worth), stride)] * (stride != 0)
                    worth *= size
        strides: list[tuple[Run, int]] = []
        for (size, worth), stride in sorted(found, key=lambda pair: -pair[0].stride):
            if strides and (strides[-1][0].stride, strides[-1][1]) == (size * worth, size * stride):
                size *= strides.pop()[0].size
            strides.append((Run(size, worth), stride))
        return cls(view.root, tuple(strides), view.offset, view.starts)

    @property
    def dtype(self) -> dtypes.DType:
        return self.root.aval.dtype if self.root else dtypes.INT32

    @property
    def digits(self) -> Axis:
        return tuple(digit for digit, _ in self.strides)

    def stride(self, digit: Run) -> int:
        """Along a digit that is at least as fine as its own."""
        own = ((other, stride) for other, stride in self.strides if other.overlaps(digit))
        return next((stride * digit.stride // other.stride for other, stride in own), 0)

    def place_of_root(self) -> Place | None:
        """`None` unless it takes each entry of its root once."""
        assert self.root is not None
        if size_of(self.digits) != self.root.aval.size:
            return None
        in_memory = sorted(self.strides, key=lambda pair: -pair[1])
        return regrouped((digit for digit, _ in in_memory), self.root.aval.shape)

    def array(self, digits: Sequence[Run], arrays: dict[Value, Array]) -> Array:
        """Its entries, with an axis for each of the digits, of size 1 where it is constant."""
        strides = list(map(self.stride, digits))
        shape = [digit.size if stride else 1 for digit, stride in zip(digits, strides, strict=True)]
        offset: Any = self.offset
        for scalar, last, stride in self.starts:
            offset = offset + jnp.clip(arrays[scalar], 0, last) * stride
        varying = sorted(
            (i for i, stride in enumerate(strides) if stride), key=lambda i: -strides[i]
        )
        if self.root is None:
            terms = (lax.broadcasted_iota(dtypes.INT32, shape, i) * strides[i] for i in varying)
            return sum(terms, jnp.full(shape, offset, dtypes.INT32))

        # Each digit in turn, from the one that is major in memory, is cut off the last axis.
        spans = [(shape[i] - 1) * strides[i] for i in varying]
        array = arrays[self.root].reshape(-1)
        if array.size > 1 + sum(spans):
            array = lax.dynamic_slice_in_dim(array, offset, 1 + sum(spans))
        for done, i in enumerate(varying):
            if missing := shape[i] * strides[i] - array.shape[-1]:
                array = jnp.pad(array, [(0, 0)] * done + [(0, missing)])
            array = array.reshape(*array.shape[:-1], shape[i], strides[i])
            array = lax.slice_in_dim(array, 0, 1 + sum(spans[done + 1 :]), axis=-1)
        in_order = sorted(range(len(varying)), key=varying.__getitem__)
        return array[..., 0].transpose(in_order).reshape(shape)


def arranged(array: Array, digits: Sequence[Run], place: Place) -> Array:
    """An array whose entries are in the order of `digits`, with the axes that `place` describes."""
    order = [digits.index(digit) for digit in among(digits, flat(place))]
    shape = list(map(size_of, place))
    if order == sorted(order):
        return array.reshape(shape)
    return array.reshape([digit.size for digit in digits]).transpose(order).reshape(shape)

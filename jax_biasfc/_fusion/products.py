"""Gives a chain's contractions to a kernel, with as few copies as their strides allow."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from jax_biasfc._base import dtypes
from jax_biasfc._base.dot_eqns import Dot
from jax_biasfc._fusion import cost
from jax_biasfc._fusion.cost import Sizes
from jax_biasfc._fusion.graph import Value
from jax_biasfc._fusion.schedule import Call, Product
from jax_biasfc._fusion.strided import Strided

# Copies an array, in the order of its axes, to new memory of its own type or of another.
Copy = Callable[..., Strided]

_FEW_ROWS = 48  # Up to here, the `dense` kernels read weights from memory fastest.
_DOT_ROWS = 4  # Up to here, it costs more to transpose weights than to multiply by them.
_NARROW_WORK = 1 << 18  # From so many multiplications on, narrow floats are read as they are.
_SHARED_ROWS, _SHARED_COLUMNS = 16, 192  # With as many of either, threads share those.
_WIDE_ROW = 32
_LONG_SUM, _SLICES, _SHARED_NANOSECONDS = 512, 8, 6000


class _Axis(NamedTuple):
    """Its size, and its stride in each array. That is `None` in a factor which lacks it."""

    size: int
    x: int | None
    w: int | None
    out: int | None
    addend: int | None

    def swapped(self) -> "_Axis":
        return self._replace(x=self.w, w=self.x)


def _merged(axes: Sequence[_Axis], by: str) -> list[_Axis]:
    """The fewest axes that cover the same entries, with the one of the shortest strides last."""
    found: list[_Axis] = []
    for axis in sorted(axes, key=lambda axis: -getattr(axis, by)):
        if found and all(
            a == (b and b * axis.size) for a, b in zip(found[-1][1:], axis[1:], strict=True)
        ):
            axis = axis._replace(size=found.pop().size * axis.size)
        found.append(axis)
    return found


def _has_rows(array: Strided) -> bool:
    """Whether a copy of it would move whole rows, and not single entries."""
    return array.squeezed().strides[-1:] in ((), (1,))


class Factor(NamedTuple):
    """An operand, whose axes are those of the batch, then its own, then those that are summed."""

    array: Strided
    batch: int
    own: int

    @classmethod
    def both(cls, left: Strided, right: Strided, dot: Dot) -> list["Factor"]:
        factors = []
        for array, batch, summed in zip((left, right), dot.batch, dot.summed, strict=True):
            own = [axis for axis in range(len(array.shape)) if axis not in (*batch, *summed)]
            factors.append(cls(array.picked([*batch, *own, *summed]), len(batch), len(own)))
        return factors

    @property
    def summed_first(self) -> Strided:
        axes, end = range(len(self.array.shape)), self.batch + self.own
        return self.array.picked([*axes[: self.batch], *axes[end:], *axes[self.batch : end]])

    @property
    def sizes(self) -> tuple[int, ...]:
        """Of its groups, its own side, and its depth."""
        shape, end = self.array.shape, self.batch + self.own
        return tuple(map(math.prod, (shape[: self.batch], shape[self.batch : end], shape[end:])))


def _by_role(left: Factor, right: Factor) -> list[Factor]:
    """`x`, then the weights. `dense` reads those in either layout, but `x` in only one."""

    def key(f: Factor) -> tuple[bool, ...]:
        groups, side, _ = f.sizes
        is_wider = side > max(4 * min(left.sizes[1], right.sizes[1]), _FEW_ROWS)
        is_few = min(left.sizes[1], right.sizes[1]) <= _FEW_ROWS
        return side > 1, is_few and is_wider, groups > 1 and not _has_rows(f.array)

    return sorted((left, right), key=key)


def suits_dense(left: Factor, right: Factor, streams: bool) -> bool:
    x, w = _by_role(left, right)
    (groups, rows, depth), columns = x.sizes, w.sizes[1]
    lies_whole = w.array.is_contiguous or w.summed_first.is_contiguous
    if any(f.array.storage.dtype != dtypes.FLOAT32 for f in (x, w)):
        return groups * (rows + 16) * depth * columns >= _NARROW_WORK
    if streams and rows <= _FEW_ROWS and depth * columns >= 1 << 16 and x.array.is_contiguous:
        return lies_whole
    if rows == 1 and x.array.is_contiguous and cost.suits_lone_row(depth, columns):
        return lies_whole
    is_turned = w.array.is_contiguous and not w.summed_first.is_contiguous
    return is_turned and rows <= _DOT_ROWS and depth * columns >= 1 << 11


def dense(left: Factor, right: Factor, result: Strided, copy: Copy) -> tuple[Call, Strided]:
    """The call, and its result in the memory of `result`: in that order too, if it is free to."""
    own = range(left.batch, left.batch + left.own)
    is_turned = any(result.strides[axis] == 1 < result.shape[axis] for axis in own)
    x, w = _by_role(right, left) if is_turned else _by_role(left, right)
    (groups, rows, depth), columns = x.sizes, w.sizes[1]
    is_nk = w.array.is_contiguous or not (w.summed_first.is_contiguous or _has_rows(w.summed_first))
    operands = []
    for array, shape in [
        (x.array, (rows, depth)),
        (w.array, (columns, depth)) if is_nk else (w.summed_first, (depth, columns)),
    ]:
        operands.append((array if array.is_contiguous else copy(array)).reshaped((groups, *shape)))
    flat = Strided.whole(result.storage, (groups, rows, columns))
    call = Call("dense", [*operands, None, None], [flat], {"transpose_w": is_nk, "activation": 0})
    shaped = (flat if x is left else flat.picked((0, 2, 1))).reshaped(result.shape)
    assert shaped is not None
    return call, shaped


def outer(left: Factor, right: Factor, out: Strided) -> list[Strided] | None:
    """Factors with nothing to sum, spread over `out`, for a row program that need not store it."""
    order, batch, end = out.memory_order, range(left.batch), left.batch + left.own
    if math.prod(out.picked(order).squeezed().shape[-1:]) < _WIDE_ROW:
        return None
    places = (range(end), [*batch, *range(end, len(out.shape))])
    pairs = zip((left.array, right.array), places, strict=True)
    return [a.picked(range(len(at))).broadcast(out.shape, at).picked(order) for a, at in pairs]


def fill(product: Product) -> int:
    """How many lanes of each vector it uses, counted up to the half that is good enough."""
    rows, columns = product.out.shape[2:]
    return 8 if rows < 32 or product.x.shape[-1] <= cost.SHALLOW else min(columns, 8)


def in_slices(product: Product, one: Strided) -> list[Product]:
    """The same work in an order that threads can share, if its sums are long and few."""
    x, w, out, addend = product.x, product.w, product.out, product.addend
    (*groups, rows, depth), columns = x.shape, w.shape[-1]
    is_few = groups == [1, 1] and rows < _SHARED_ROWS and columns <= _SHARED_COLUMNS
    is_brief = cost.of_product(Sizes(1, rows, depth, columns)).chain < _SHARED_NANOSECONDS
    if not is_few or depth < _LONG_SUM or is_brief:
        return [product]
    length, rest = divmod(depth, _SLICES)
    sums = Strided.fresh(dtypes.FLOAT32, (1, _SLICES, rows, columns))
    left, right = (
        a.with_axes((1, _SLICES, *shape), (0, length * a.strides[axis], *a.strides[2:]))
        for a, shape, axis in ((x, (rows, length), 3), (w, (length, columns), 2))
    )
    found = [Product(left, right, sums, None)]
    if rest:
        x = x.window((0, 0, 0, depth - rest), (1, 1, rows, rest))
        w = w.window((0, 0, depth - rest, 0), (1, 1, rest, columns))
        found.append(Product(x, w, last := Strided.fresh(dtypes.FLOAT32, out.shape), addend))
        addend = last
    ones, by_row = one.broadcast((1, rows, 1, _SLICES)), (0, 2, 1, 3)
    total = Product(ones, sums.picked(by_row), out.picked(by_row), addend and addend.picked(by_row))
    return [*found, total]


def turned(left: Factor, value: Value) -> Strided:
    """Memory for the result, with the left factor's axes last."""
    first = left.batch + left.own
    axes = range(value.aval.ndim)
    order = [*axes[: left.batch], *axes[first:], *axes[left.batch : first]]
    stored = Strided.fresh(value.aval.dtype, [value.aval.shape[axis] for axis in order])
    return stored.picked([order.index(axis) for axis in axes])


def strided(left: Factor, right: Factor, out: Strided, addend: Strided | None) -> Product | None:
    """`None` if the strides are beyond the kernel. They never are if all are contiguous."""
    x, w, b = left.array, right.array, left.batch
    a = addend or out
    x_end, w_end = b + left.own, b + right.own
    runs = (
        zip(out.shape[:b], x.strides, w.strides, out.strides, a.strides, strict=False),
        ((out.shape[i], x.strides[i], None, out.strides[i], a.strides[i]) for i in range(b, x_end)),
        (
            (w.shape[i], None, w.strides[i], out.strides[i + left.own], a.strides[i + left.own])
            for i in range(b, w_end)
        ),
        (
            (size, stride, w.strides[w_end + i], None, None)
            for i, (size, stride) in enumerate(zip(x.shape[x_end:], x.strides[x_end:], strict=True))
        ),
    )
    batch, rows, columns, summed = (
        _merged([_Axis(*axis) for axis in run if axis[0] > 1], by)
        for run, by in zip(runs, ("out", "out", "out", "w"), strict=True)
    )
    # Vectors run along the result's rows, so the factor that has that axis plays the weights.
    if rows and rows[-1].out == 1:
        x, w, rows, columns = w, x, columns, rows
        batch, rows, columns, summed = (
            list(map(_Axis.swapped, run)) for run in (batch, rows, columns, summed)
        )
    lone = _Axis(1, 0, 1, 1, 1)
    column, depth = (columns or [lone])[-1], (summed or [lone])[-1]
    row, *others = sorted(rows, key=lambda axis: -axis.size) or [lone]
    groups = [*batch, *others, *columns[:-1]]
    if len(groups) > 2 or len(summed) > 1 or (column.out, column.addend) != (1, 1):
        return None
    if 1 not in (column.w, depth.w) and not cost.is_small(w.size):
        return None

    def matrices(array: Strided, name: str, *own: _Axis) -> Strided:
        axes = [*[lone] * (2 - len(groups)), *groups, *own]
        return array.with_axes([axis.size for axis in axes], [getattr(a, name) or 0 for a in axes])

    return Product(
        matrices(x, "x", row, depth),
        matrices(w, "w", depth, column),
        matrices(out, "out", row, column),
        addend and matrices(addend, "addend", row, column),
    )

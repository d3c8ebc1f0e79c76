"""Finds the loops in which no row of a batch depends on another.

Threads then take rows of their own through all the rounds. That spares them waiting for each other
at each step, and moving arrays between their caches.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from jax_biasfc._fusion.schedule import LoopEnd, LoopStart, Product, Rows, Step, arrays_of
from jax_biasfc._fusion.strided import Storage, Strided

_OWN_CACHE = 768 << 10  # Weights of up to this size stay in each thread's cache.
# The rows in a share. Weights that do not stay there must each be multiplied by more.
_FEWEST_ROWS, _FEWEST_ROWS_BEYOND = 2, 8
_LONG_ROUND = 1 << 23  # With so many multiplications, a round can keep any number of threads busy.
_MOST_OWN_BYTES = 2 << 20


class Split(NamedTuple):
    end: int  # the number of the loop's last step
    rows: int
    most_shares: int
    most_threads: int
    axes: dict[int, int]  # by the `id` of each row program and product; -1 if it has no rows
    own: list[Storage]  # the temporaries, which each thread has for itself


def _pieces(steps: Sequence[Step]) -> Iterator[Rows | Product]:
    for step in steps:
        if isinstance(step, Rows):
            yield step
        elif isinstance(step, list):
            yield from (one for one in step if isinstance(one, Product))


def _axis(piece: Rows | Product, rows: int) -> int:
    if isinstance(piece, Rows):
        shape = piece.shape[: len(piece.shape) - piece.reduces]
        return shape.index(rows) if rows in shape else -1
    return next((axis for axis in (2, 0, 1) if piece.out.shape[axis] == rows), -1)


def _accesses(piece: Rows | Product, axis: int) -> Iterator[tuple[Strided, int, bool]]:
    """Each array, its axis of rows, and whether it is written."""
    if isinstance(piece, Rows):
        yield from ((array, axis, False) for array in piece.loads)
        yield from ((array, axis, True) for array in piece.stores if array.storage.last_read >= 0)
    else:
        yield from ((array, axis, False) for array in (piece.x, piece.addend) if array)
        yield piece.w, axis if axis < 2 else -1, False
        yield piece.out, axis, True


def _row_stride(array: Strided, axis: int) -> int | None:
    """The `s` for which row `r` holds only entries `i` of the storage with `i // s % rows == r`."""
    if axis < 0 or not (stride := array.strides[axis]):
        return None
    period = stride * array.shape[axis]
    others = [
        (n - 1, s)
        for a, (n, s) in enumerate(zip(array.shape, array.strides, strict=True))
        if a != axis
    ]
    others += [(start.last, start.stride) for start in array.starts]
    reach = array.offset % period + sum(last * (step % period) for last, step in others)
    return stride if reach < stride else None


def _split(steps: Sequence[Step], start: int, end: int, rows: int) -> Split | None:
    inside = steps[start : end + 1]
    pieces = list(_pieces(inside))
    axes = {id(piece): _axis(piece, rows) for piece in pieces}
    accesses = [access for piece in pieces for access in _accesses(piece, axes[id(piece)])]
    used = dict.fromkeys(array.storage for step in inside for array in arrays_of(step))
    own = [s for s in used if start < s.first_write < end and 0 <= s.last_read <= end]
    own += [step.counter.storage for step in inside[:1] if isinstance(step, LoopStart)]
    # Each storage that is written has one owner for each entry, or else is whole in each thread.
    strides: dict[Storage, set[int | None]] = {
        a.storage: set() for a, _, writes in accesses if writes
    }
    for array, axis, writes in accesses:
        if writes:
            strides[array.storage].add(_row_stride(array, axis) if axis >= 0 else 0)
    for array, axis, _ in accesses:
        if strides.get(array.storage, {0}) != {0}:
            strides[array.storage].add(_row_stride(array, axis))
    scalars = {s.scalar.storage for array, _, _ in accesses for s in array.starts}
    for storage, (stride, *more) in strides.items():
        if more or stride is None or (storage in scalars if stride else storage not in own):
            return None

    products = [piece for piece in pieces if isinstance(piece, Product)]
    shared = {p.w.storage for p in products if axes[id(p)] == 2 or not p.w.strides[axes[id(p)]]}
    is_cached = sum(4 * storage.size for storage in shared) <= _OWN_CACHE
    shares = rows // (_FEWEST_ROWS if is_cached else _FEWEST_ROWS_BEYOND)
    if shares < 2 or any(axes[id(p)] < 0 for p in products):
        return None
    if sum(storage.size * storage.dtype.itemsize for storage in own) > _MOST_OWN_BYTES:
        return None
    is_long = sum(p.out.size * p.x.shape[-1] for p in products) >= _LONG_ROUND
    return Split(end, rows, shares, 2 * shares if is_long else 2**31 - 1, axes, own)


def splits(steps: Sequence[Step]) -> dict[int, Split]:
    """By the number of the loop's first step. None lies within another."""
    found: dict[int, Split] = {}
    loops = sorted((step.start, end) for end, step in enumerate(steps) if isinstance(step, LoopEnd))
    for start, end in loops:
        calls = [one for step in steps[start:end] if isinstance(step, list) for one in step]
        if any(start < split.end for split in found.values()) or not calls:
            continue
        if all(isinstance(one, Product) for one in calls):
            sizes = dict.fromkeys(calls[0].results[0].shape[axis] for axis in (2, 0, 1))
            tries = (_split(steps, start, end, rows) for rows in sizes if rows > 1)
            found |= {start: split} if (split := next(filter(None, tries), None)) else {}
    return found

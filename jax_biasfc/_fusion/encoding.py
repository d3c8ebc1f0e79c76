"""Lays out a chain's memory, writes its program as docs/architecture.md has it, and calls it."""

import bisect
import heapq
from collections.abc import Callable, Iterator, Sequence

import jax
import numpy as np
from jax import Array

from jax_biasfc._base import dtypes
from jax_biasfc._fusion import read_ahead, roles
from jax_biasfc._fusion.graph import Value
from jax_biasfc._fusion.operations import Operation
from jax_biasfc._fusion.schedule import Call, Rows, Schedule
from jax_biasfc._fusion.strided import Storage, Strided
from jax_biasfc._runtime.kernels import KERNELS, PREFIX

_ALIGNMENT = 64


def _arrays(step: Rows | list[Call]) -> Iterator[Strided]:
    if isinstance(step, Rows):
        arrays = [key[1] for key in step.instructions if key[0] is Operation.LOAD] + [*step.stores]
    else:
        arrays = [a for call in step for a in (*call.operands, *call.results) if a is not None]
    for array in arrays:
        yield array
        yield from (start.scalar for start in array.starts)


def _arena(storages: Sequence[Storage]) -> tuple[dict[Storage, int], int]:
    """Each one's offset in bytes, in the first gap that holds it, and the size of the whole."""
    offsets, size = {}, 0
    taken: list[tuple[int, int]] = []  # ranges of bytes, in order
    expiring: list[tuple[int, tuple[int, int]]] = []
    for storage in sorted(storages, key=lambda storage: storage.first_write):
        while expiring and expiring[0][0] < storage.first_write:
            taken.remove(heapq.heappop(expiring)[1])
        length, start = -(-storage.size * storage.dtype.itemsize // _ALIGNMENT) * _ALIGNMENT, 0
        for begin, end in taken:
            if begin - start >= length:
                break
            start = end
        bisect.insort(taken, used := (start, start + length))
        heapq.heappush(expiring, (max(storage.last_read, storage.last_write), used))
        offsets[storage], size = start, max(size, start + length)
    return offsets, size


def _merged(shape: Sequence[int], arrays: Sequence[Strided], keeps_last: bool) -> list[list[int]]:
    """For each axis its size, then each array's stride. Neighbours are one where all allow it."""
    axes: list[list[int]] = []
    for axis, size in enumerate(shape):
        strides = [array.strides[axis] for array in arrays]
        is_kept = keeps_last and axis == len(shape) - 1
        if axes and not is_kept and axes[-1][1:] == [stride * size for stride in strides]:
            size *= axes.pop()[0]
        axes.append([size, *strides])
    # A tile spans the last two axes. If an array is transposed, one of them is that of its rows.
    turned = [i for last in axes[-1:] for i, stride in enumerate(last) if i and stride > 2]
    axes[:-1] = sorted(axes[:-1], key=lambda axis: any(axis[i] == 1 for i in turned))
    return [[1] + [0] * len(arrays)] * (2 - len(axes)) + axes


class _Writer:
    def __init__(self, places: dict[Storage, tuple[int, int]]) -> None:
        self._places = places  # the number of a buffer, and an offset in bytes
        self.words: list[int] = []

    def _address(self, array: Strided) -> list[int]:
        (buffer, offset), dtype = self._places[array.storage], array.storage.dtype
        return [buffer, roles.TYPES[dtype], offset // dtype.itemsize + array.offset]

    def _place(self, array: Strided) -> None:
        self.words += [*self._address(array), len(array.starts)]
        for scalar, last, stride in array.starts:
            self.words += [*self._address(scalar), last, stride]

    def ahead(self, vectors: Sequence[Strided]) -> None:
        self.words.append(len(vectors))
        for vector in vectors:
            self._place(vector)
            self.words.append(vector.shape[0] * vector.storage.dtype.itemsize)

    def call(self, call: Call) -> None:
        for array in (*call.operands, *call.results):
            if array is None:  # an empty vector
                self.words += [0, roles.TYPES[dtypes.INT8], 0, 0, 1, 0]
            else:
                self._place(array)
                self.words += [len(array.shape), *array.shape]
        for value in KERNELS[call.target].typed(call.attributes).values():
            if value.dtype.kind == "f":
                value = value.astype(np.float64).view(np.int64)
            self.words += [*value.shape, *np.ravel(value).astype(np.int64).tolist()]

    def rows(self, step: Rows) -> None:
        loads = [key[1] for key in step.instructions if key[0] is Operation.LOAD]
        stores = [array for array in step.stores if array.storage in self._places]
        sizes, *strides = zip(*_merged(step.shape, loads + stores, step.reduces), strict=True)
        self.words += [len(sizes), *sizes, len(loads) + len(stores), len(loads)]
        for array, own in zip(loads + stores, strides, strict=True):
            self._place(array)
            self.words += own

        # Few registers are in use at a time, and so they stay in the first cache.
        numbered = list(step.instructions)
        reads = [key[1:] if key[0] > Operation.LOAD else () for key in numbered]
        last_read = {value: i for i, values in enumerate(reads) for value in values}
        free, register, program = list(range(len(numbered)))[::-1], {}, []
        for i, (operation, *arguments) in enumerate(numbered):
            if operation is Operation.LOAD:
                arguments = [loads.index(arguments[0])]
            register[i] = free.pop()
            program.append(
                [operation, register[i], *([register[v] for v in reads[i]] or arguments)]
            )
            for number, array in enumerate(stores, len(loads)):
                if step.stores[array] == i:
                    program.append([Operation.STORE, number, register[i]])
            free += [register[v] for v in sorted({i, *reads[i]}) if last_read.get(v, i) == i]
        self.words.append(len(program))
        for instruction in program:
            self.words += [*instruction, 0, 0][:5]


def call(
    schedule: Schedule, wanted: Sequence[Strided], evaluate: Callable[[Value], Array]
) -> list[Array]:
    """Runs the steps, on the operands that `evaluate` gives, and returns the `wanted` arrays."""
    used = dict.fromkeys(array.storage for step in schedule.steps for array in _arrays(step))
    given = {storage: storage.given for storage in used if storage.given is not None}
    # An operand that is written is a result too, in the same memory.
    written = [storage for storage in given if storage.last_write >= 0]
    results = dict.fromkeys([*(array.storage for array in wanted), *written])
    temporary = [s for s in used if s.last_read >= 0 and s not in given and s not in results]
    offsets, size = _arena(temporary)

    places = {storage: (i, 0) for i, storage in enumerate(given)}
    aliases = {places[s][0]: i for i, s in enumerate(results) if s in given}
    places |= {storage: (i, 0) for i, storage in enumerate(results, len(given))}
    places |= {storage: (len(given) + len(results), at) for storage, at in offsets.items()}
    writer, names = _Writer(places), []
    for number, step in enumerate(schedule.steps):
        if isinstance(step, Rows):
            writer.rows(step)
            names.append("rows")
            continue
        writer.ahead(read_ahead.after(schedule.steps, number))
        for one in step:
            writer.call(one)
        names += ["ahead", "+".join(one.target for one in step)]

    shapes = {array.storage: array.shape for array in wanted}
    shapes |= {storage: given[storage].aval.shape for storage in written}
    types = [jax.ShapeDtypeStruct(shapes[s], s.dtype) for s in results]
    arena = jax.ShapeDtypeStruct((max(size, 1),), dtypes.UINT8)
    chain = jax.ffi.ffi_call(PREFIX + "chain", [*types, arena], input_output_aliases=aliases)
    words = np.array(writer.words, np.int64)
    arrays = chain(*map(evaluate, given.values()), steps=" ".join(names), program=words)
    found = dict(zip(results, arrays, strict=False))
    return [found[array.storage].reshape(array.shape) for array in wanted]

"""Writes a chain's program as docs/architecture.md has it, and calls it."""

from collections.abc import Callable, Sequence

import jax
import numpy as np
from jax import Array

from jax_biasfc._base import dtypes
from jax_biasfc._fusion import memory, read_ahead, registers, roles, splitting
from jax_biasfc._fusion.estimates import Setting
from jax_biasfc._fusion.graph import Value
from jax_biasfc._fusion.schedule import (
    Call,
    LoopEnd,
    LoopStart,
    Product,
    Rows,
    Schedule,
    Step,
    arrays_of,
)
from jax_biasfc._fusion.strided import Storage, Strided
from jax_biasfc._runtime.kernels import KERNELS, PREFIX

_SMALL_TILE = 384  # On fewer entries, an instruction takes longer to start than to run.


def _merged(
    shape: Sequence[int], arrays: Sequence[Strided], keeps_last: bool, split: int
) -> tuple[list[list[int]], int]:
    """For each axis its size, then each array's stride; and where the `split` axis has gone.

    Neighbours are one where all allow it.
    """
    axes: list[list[int]] = []
    marked = None
    for axis, size in enumerate(shape):
        strides = [array.strides[axis] for array in arrays]
        is_kept = (keeps_last and axis == len(shape) - 1) or (split >= 0 and axis - split in (0, 1))
        if axes and not is_kept and axes[-1][1:] == [stride * size for stride in strides]:
            size *= axes.pop()[0]
        axes.append([size, *strides])
        marked = axes[-1] if axis == split else marked
    # A tile spans the last two axes. If an array is transposed, one of them is that of its rows.
    turned = [i for last in axes[-1:] for i, stride in enumerate(last) if i and stride > 2]
    if len(axes) > 2 and axes[-2][0] * axes[-1][0] < _SMALL_TILE:
        axes[:-1] = sorted(axes[:-1], key=lambda axis: min(axis[0] * axes[-1][0], _SMALL_TILE))
    axes[:-1] = sorted(axes[:-1], key=lambda axis: any(axis[i] == 1 for i in turned))
    axes = [[1] + [0] * len(arrays)] * (2 - len(axes)) + axes
    return axes, next((i for i, axis in enumerate(axes) if axis is marked), -1)


class _Writer:
    def __init__(
        self, places: dict[Storage, tuple[int, int]], split_axes: dict[int, int] | None = None
    ) -> None:
        self._places = places  # the number of a buffer, and an offset in bytes
        self._split_axes = split_axes or {}
        self.words: list[int] = []

    def _address(self, array: Strided) -> list[int]:
        (buffer, offset), dtype = self._places[array.storage], array.storage.dtype
        return [buffer, roles.TYPES[dtype], offset // dtype.itemsize + array.offset]

    def _place(self, array: Strided) -> None:
        self.words += [*self._address(array), len(array.starts)]
        for scalar, last, stride in array.starts:
            self.words += [*self._address(scalar), last, stride]

    def _access(self, array: Strided, strides: Sequence[int]) -> None:
        self._place(array)
        self.words += strides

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

    def product(self, product: Product) -> None:
        self.words += [*product.x.shape, product.w.shape[-1]]
        self.words += [self._split_axes[id(product)]] if self._split_axes else []
        for array in (product.x, product.w, product.out):
            self._access(array, array.strides)
        self.words.append(product.addend is not None)
        if product.addend is not None:
            self._access(product.addend, product.addend.strides)

    def loop(self, start: LoopStart) -> None:
        self.words += [*self._address(start.counter), start.rounds, start.is_reversed]

    def rows(self, step: Rows) -> bool:
        """Returns false, and writes nothing, if nothing reads what the step computes."""
        stores = [array for array in step.stores if array.storage in self._places]
        if not stores:
            return False
        loads, program = registers.allocate(step, stores)
        axes, split = _merged(
            step.shape, loads + stores, step.reduces, self._split_axes.get(id(step), -1)
        )
        sizes, *strides = zip(*axes, strict=True)
        self.words += [len(sizes), *sizes, *[split] * bool(self._split_axes)]
        self.words += [len(loads) + len(stores), len(loads)]
        for array, own in zip(loads + stores, strides, strict=True):
            self._access(array, own)
        self.words.append(len(program))
        for instruction in program:
            self.words += [*instruction, 0, 0][:5]
        return True

    def split(self, steps: Sequence[Step], split: splitting.Split, own_buffer: int) -> str:
        offsets, size = memory.lay_out(split.own)
        own = {storage: (own_buffer, at) for storage, (_, at) in offsets.items()}
        inner = _Writer(self._places | own, split.axes)
        names = inner.steps(steps)
        self.words += [split.rows, split.most_shares, split.most_threads, size]
        self.words += [len(names), len(inner.words), *inner.words]
        return f"split {names}"

    def steps(
        self,
        steps: Sequence[Step],
        streams: bool = False,
        splits: dict[int, splitting.Split] | None = None,
        own_buffer: int = 0,
    ) -> str:
        """Returns their names."""
        names, written = [], -1
        for number, step in enumerate(steps):
            if number <= written:
                continue
            if splits and (split := splits.get(number)):
                names.append(
                    self.split(steps[number : (written := split.end) + 1], split, own_buffer)
                )
            elif isinstance(step, Rows):
                names += ["rows"] * self.rows(step)
            elif isinstance(step, LoopStart):
                self.loop(step)
                names.append("loop")
            elif isinstance(step, LoopEnd):
                names.append("end")
            else:
                if streams and any(isinstance(one, Call) for one in step):
                    self.ahead(read_ahead.after(steps, number))
                    names.append("ahead")
                for one in step:
                    self.call(one) if isinstance(one, Call) else self.product(one)
                names.append("+".join(one.target for one in step))
        return " ".join(names)


def _stored_shape(array: Strided) -> tuple[int, ...]:
    return array.shape if array.is_whole else array.picked(array.memory_order).shape


def _in_order(stored: Array, array: Strided) -> Array:
    """A product may have been written transposed. XLA then drops this along with that transpose."""
    stored = stored.reshape(_stored_shape(array))
    return stored if array.is_whole else stored.transpose(np.argsort(array.memory_order).tolist())


def call(
    schedule: Schedule,
    wanted: Sequence[Strided],
    setting: Setting,
    evaluate: Callable[[Value], Array],
) -> list[Array]:
    """Runs the steps, on the operands that `evaluate` gives, and returns the `wanted` arrays."""
    used = dict.fromkeys(array.storage for step in schedule.steps for array in arrays_of(step))
    given = {storage: storage.given for storage in used if storage.given is not None}
    # An operand that is written is a result too, in the same memory.
    written = [storage for storage in given if storage.last_write >= 0]
    results = dict.fromkeys([*(array.storage for array in wanted), *written])
    temporary = [s for s in used if s.last_read >= 0 and s not in given and s not in results]
    splits = {} if setting.is_brief else splitting.splits(schedule.steps)
    own = {storage for split in splits.values() for storage in split.own}
    fresh = [storage for storage in results if storage not in given]
    offsets, size = memory.lay_out([s for s in temporary if s not in own], fresh)

    places = {storage: (i, 0) for i, storage in enumerate(given)}
    aliases = {places[s][0]: i for i, s in enumerate(results) if s in given}
    places |= {storage: (i, 0) for i, storage in enumerate(results, len(given))}
    last = len(given) + len(results)
    places |= {s: (places[host][0] if host else last, at) for s, (host, at) in offsets.items()}
    writer = _Writer(places)
    writer.words.append(setting.is_brief)
    names = writer.steps(schedule.steps, setting.streams, splits, last + 1)

    shapes = {array.storage: _stored_shape(array) for array in wanted}
    shapes |= {storage: given[storage].aval.shape for storage in written}
    types = [jax.ShapeDtypeStruct(shapes[s], s.dtype) for s in results]
    arena = jax.ShapeDtypeStruct((max(size, 1),), dtypes.UINT8)
    chain = jax.ffi.ffi_call(PREFIX + "chain", [*types, arena], input_output_aliases=aliases)
    words = np.array(writer.words, np.int64)
    arrays = chain(*map(evaluate, given.values()), steps=names, program=words)
    found = dict(zip(results, arrays, strict=False))
    return [_in_order(found[array.storage], array) for array in wanted]

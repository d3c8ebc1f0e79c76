"""`Entry`: what every reader makes of a file's header, before any weights are read."""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Executor
from typing import Any

import jax
import numpy as np

from jax_biasfc._base.dtypes import FLOAT32
from jax_biasfc._files.source import Host, Tensor, allocate
from jax_biasfc._formats import host_packing
from jax_biasfc._formats.format import Format
from jax_biasfc._formats.layout import Layout
from jax_biasfc._formats.parts import PANEL, Parts
from jax_biasfc._formats.weights import QuantizedWeights

Wanted = Callable[[str], bool]  # A reader neither checks nor reads the names that are not wanted.

# Weights that a thread converts at a time. Fewer would have threads queue for Python's lock, and
# more would leave the cache.
_CHUNK = 2**21
_BYTES_FOR_A_WEIGHT = 4  # that a thread holds while it converts
_SLICE = 2**23  # bytes of a plain array that a thread reads at a time


@dataclasses.dataclass(frozen=True)
class Workers:
    pool: Executor | None
    spare_bytes: int  # what a reader may hold beside its result

    def spans(self, start: int, stop: int, k: int) -> Iterator[tuple[int, int]]:
        """Cuts a range of outputs into pieces for one thread each."""
        weights = min(_CHUNK, self.spare_bytes // _BYTES_FOR_A_WEIGHT)
        step = max(weights // k // PANEL, 1) * PANEL
        return ((first, min(first + step, stop)) for first in range(start, stop, step))

    def run(self, tasks: Iterable[Callable[[], Any]]) -> None:
        tasks = list(tasks)
        each = self.pool.map if self.pool and len(tasks) > 1 else map
        list(each(lambda task: task(), tasks))


@dataclasses.dataclass(frozen=True)
class Entry:
    abstract: Any  # a `ShapeDtypeStruct`, or `QuantizedWeights` that hold them
    nbytes: int  # in the file
    read: Callable[[Workers], list[Host]]  # the leaves; names that are tied share this function
    finish: Callable[[Any], Any] = lambda value: value  # runs once the leaves are on their devices
    is_outputs_first: bool = False  # The file is known to hold matrices as `[N, K]`.
    had_swapped_layer: bool = False  # `save` took it from a model with our layers, not a traced one
    lists_its_ties: bool = False  # Other tools store tied weights under just one of their names.


def read_whole(tensor: Tensor, workers: Workers) -> Host:
    array = allocate(tensor.shape, tensor.dtype)
    data = array.reshape(-1).view(np.uint8)
    workers.run(
        functools.partial(tensor.file.read_into, data[at : at + _SLICE], tensor.offset + at)
        for at in range(0, data.size, _SLICE)
    )
    return array


def plain(tensor: Tensor, is_outputs_first: bool) -> Entry:
    abstract = jax.ShapeDtypeStruct(tensor.checked().shape, tensor.dtype)
    return Entry(
        abstract,
        tensor.nbytes,
        lambda workers: [read_whole(tensor, workers)],
        is_outputs_first=is_outputs_first,
    )


def mapped(entry: Entry, change: Callable[[Host], Host]) -> Entry:
    """An entry for one array, which `change` gets as soon as it is read."""

    def read(workers: Workers) -> list[Host]:
        changed = change(*entry.read(workers))
        array = allocate(changed.shape, changed.dtype)
        array[...] = changed
        return [array]

    return dataclasses.replace(entry, read=read)


def stacked(layout: Layout, stack: tuple[int, ...]) -> Parts:
    """The shape and type of each part of a stack of matrices."""
    return jax.tree.map(lambda t: jax.ShapeDtypeStruct(stack + t.shape, t.dtype), layout.types)


@dataclasses.dataclass(frozen=True)
class Run:
    """Some outputs, and how to get them for `host_packing.pack_into`.

    A stack counts as one matrix, in which each of its own is padded to whole panels.
    """

    first: int
    decode: Callable[[], Parts]


def converted(
    form: Format,
    shape: tuple[int, ...],
    nbytes: int,
    batches: Callable[[Workers], Iterable[Iterable[Run]]],
    order: Host | None = None,
) -> Entry:
    """Another tool's matrices `[..., N, K]`. A batch is finished before the next is asked for."""
    layout = Layout.of("load", form, shape[-2:], FLOAT32, (1,), False)
    types = stacked(layout, shape[:-2])

    def read(workers: Workers) -> list[Host]:
        parts = jax.tree.map(lambda t: allocate(t.shape, t.dtype), types)
        panels = jax.tree.map(lambda a: a.reshape(-1, *a.shape[-2:]), parts)
        parts.tag[...] = 0
        if order is not None:
            parts.order.view(np.int32)[..., 0] = order

        def fill(run: Run) -> None:
            host_packing.pack_into(panels, form, run.first, run.decode())

        for batch in batches(workers):
            workers.run(functools.partial(fill, run) for run in batch)
        return jax.tree.leaves(QuantizedWeights(parts, layout))

    return Entry(QuantizedWeights(types, layout), nbytes, read, is_outputs_first=True)

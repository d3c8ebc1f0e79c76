"""Reads the parameters of the equations that pick, move or overwrite entries."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import JaxprEqn

from jax_biasfc._base.equations import avals_of
from jax_biasfc._base.jax_compat import kind


@dataclasses.dataclass(frozen=True)
class Gather:
    """A `gather`, which can be run on other arrays than its own."""

    numbers: lax.GatherDimensionNumbers
    sizes: tuple[int, ...]  # of each slice
    fills: bool  # whether an index out of range gives `fill`. If not, it is clamped.
    fill: str  # as text, because NaN equals nothing, and would defeat every cache

    @property
    def indexed(self) -> tuple[int, ...]:
        """The operand's axes that the indices choose along."""
        return (*self.numbers.start_index_map, *self.numbers.operand_batching_dims)

    @property
    def kept(self) -> dict[int, int]:
        """For each axis of the operand that the result has too, its place there."""
        gone = (*self.numbers.collapsed_slice_dims, *self.numbers.operand_batching_dims)
        axes = [axis for axis in range(len(self.sizes)) if axis not in gone]
        return dict(zip(axes, self.numbers.offset_dims, strict=True))

    def chosen_axes(self, shape: Sequence[int]) -> list[int]:
        """`vmap` of `table[i]` has an index for every axis, also for those that it takes whole."""
        return [axis for axis in self.indexed if not 1 < shape[axis] == self.sizes[axis]]

    def takes_matrices(self, shape: Sequence[int]) -> bool:
        """Whether it picks whole matrices, or larger arrays, out of a stack of this shape."""
        picked = [axis for axis, size in enumerate(self.sizes) if size < shape[axis]]
        return (
            bool(picked)
            and all(self.sizes[axis] == 1 and axis in self.indexed for axis in picked)
            and sum(size > 1 for size in self.sizes) > 1
        )

    def __call__(self, array: Array, indices: Array, fill: Any) -> Array:
        """An axis that `array` has only one entry of is not sliced further."""
        sizes = tuple(map(min, self.sizes, array.shape))
        mode = "fill" if self.fills else "clip"
        return lax.gather(array, indices, self.numbers, sizes, mode=mode, fill_value=fill)


def gather(eqn: JaxprEqn) -> Gather:
    params = eqn.params
    fills = params["mode"] == lax.GatherScatterMode.FILL_OR_DROP
    fill = str(float(params["fill_value"])) if fills else "0"
    return Gather(params["dimension_numbers"], tuple(params["slice_sizes"]), fills, fill)


@dataclasses.dataclass(frozen=True)
class Update:
    """A `dynamic_update_slice` or a `scatter`, described by the gather of the entries it writes."""

    gather: Gather
    is_slice: bool

    def __call__(self, array: Array, values: Array, at: Array) -> Array:
        if self.is_slice:
            return lax.dynamic_update_slice(array, values, list(at), allow_negative_indices=False)
        numbers = lax.ScatterDimensionNumbers(*self.gather.numbers)
        return lax.scatter(array, at, values, numbers, mode="drop" if self.gather.fills else "clip")

    def reading(self, array: Array, at: Array, fill: Any) -> Array:
        return self.gather(array, at, fill)

    def whole_axes(self, shape: Sequence[int], values_rank: int) -> int:
        """How many of the array's last axes it writes whole, from the last axes of the values."""
        for count, axis in enumerate(reversed(range(len(shape)))):
            is_last = self.gather.kept.get(axis) == values_rank - 1 - count
            if not is_last or self.gather.sizes[axis] < shape[axis]:
                return count
        return len(shape)


def update(eqn: JaxprEqn, arrays: Sequence[Array]) -> tuple[Update, dict[str, Array]]:
    """The equation, and its operands as an `Update` takes them."""
    array, every = arrays[0], tuple(range(arrays[0].ndim))
    if kind(eqn) == "dynamic_update_slice":
        values, starts = arrays[1], zip(arrays[2:], array.shape, arrays[1].shape, strict=True)
        at = jnp.stack([jnp.int32(_clamped(start, n - size)) for start, n, size in starts])
        reading = Gather(lax.GatherDimensionNumbers(every, (), every), values.shape, False, "0")
    else:
        (at, values), numbers = arrays[1:], eqn.params["dimension_numbers"]
        gone = (*numbers.inserted_window_dims, *numbers.operand_batching_dims)
        window = iter(numbers.update_window_dims)
        sizes = tuple(1 if axis in gone else values.shape[next(window)] for axis in every)
        drops = eqn.params["mode"] != lax.GatherScatterMode.CLIP
        reading = Gather(lax.GatherDimensionNumbers(*numbers), sizes, drops, "0")
    return Update(reading, kind(eqn) != "scatter"), {"array": array, "values": values, "at": at}


SLICES = ("slice", "dynamic_slice", "split", "unstack")
RESHAPES = ("reshape", "squeeze", "broadcast_in_dim")
# These change where a value lies, or what is known about it, and none of its entries.
MARKS = ("copy", "copy_p", "name", "pvary", "sharding_constraint", "reshard", "device_put")
UPDATES = ("dynamic_update_slice", "scatter", "scatter-add", "scatter_add")


def permutation(eqn: JaxprEqn) -> tuple[int, ...]:
    return tuple(eqn.params["permutation"])


def keeps_order(eqn: JaxprEqn) -> bool:
    """Whether one of `RESHAPES` gives the same entries in the same order."""
    if eqn.primitive.name == "reshape" and eqn.params["dimensions"] is not None:
        return False
    axes = list(eqn.params.get("broadcast_dimensions", ()))
    return axes == sorted(axes) and avals_of(eqn)[0].size == avals_of(eqn)[-1].size


def broadcast_places(broadcast: JaxprEqn) -> list[int]:
    """For each axis of the operand, its place in the result."""
    return list(broadcast.params["broadcast_dimensions"])


def repeated_axes(broadcast: JaxprEqn) -> list[int] | None:
    """The axes along which its result repeats the operand. `None` if it also transposes."""
    places, (old, *_, new) = broadcast_places(broadcast), avals_of(broadcast)
    sizes = dict(zip(places, old.shape, strict=True))
    repeated = [axis for axis, size in enumerate(new.shape) if size != sizes.get(axis, 1)]
    return repeated if places == sorted(places) else None


def counted_axis(iota: JaxprEqn) -> int:
    return int(iota.params["dimension"])


def joined_axis(eqn: JaxprEqn) -> int:
    """The axis of a `stack` or a `concatenate`."""
    return int(eqn.params["axis" if kind(eqn) == "stack" else "dimension"])


def reshards(convert: JaxprEqn) -> bool:
    return convert.params["sharding"] is not None


def slice_steps(eqn: JaxprEqn) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """Where a `slice` starts along each axis, and its strides."""
    starts = tuple(map(int, eqn.params["start_indices"]))
    return starts, tuple(map(int, eqn.params["strides"] or [1] * len(starts)))


def windows(eqn: JaxprEqn, starts: Sequence[Any]) -> list[list[tuple[Any, int]]] | None:
    """For each result of one of `SLICES`, its start and size along each axis of the operand.

    `starts` are the operands after the first. A slice with strides gives `None`.
    """
    name, params, shape = eqn.primitive.name, eqn.params, avals_of(eqn)[0].shape
    sizes = avals_of(eqn)[-1].shape
    if name == "slice":
        has_strides = any(stride != 1 for stride in params["strides"] or ())
        return None if has_strides else [list(zip(params["start_indices"], sizes, strict=True))]
    if name == "dynamic_slice":
        clamped = [_clamped(s, n - size) for s, n, size in zip(starts, shape, sizes, strict=True)]
        return [list(zip(clamped, sizes, strict=True))]
    axis = params["axis"]
    parts = [int(size) for size in params.get("sizes", [1] * shape[axis])]
    return [
        [(sum(parts[:i]), size) if a == axis else (0, n) for a, n in enumerate(shape)]
        for i, size in enumerate(parts)
    ]


def _clamped(start: Any, last: int) -> Any:
    if not last or not isinstance(start, jax.core.Tracer):
        return min(max(int(start), 0), last) if last else 0
    return jnp.clip(start, 0, min(last, jnp.iinfo(start.dtype).max)).astype(jnp.int32)

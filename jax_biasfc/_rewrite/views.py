"""Remembers where a value came from, so that a product can read its weights where they lie."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import JaxprEqn

from jax_biasfc._base import dtypes
from jax_biasfc._base.dtypes import DType

_RESHAPES = ("reshape", "squeeze", "broadcast_in_dim")
_SEEN_THROUGH = ("transpose", "convert_element_type", "stop_gradient", *_RESHAPES)
FOLLOWED = (*_SEEN_THROUGH, "slice", "dynamic_slice")


def widens(source: DType, target: DType) -> bool:
    """Whether kernels read `source`, and converting it to `target` changes no value."""
    if source not in (*dtypes.KERNEL_FLOATS, dtypes.INT8) or target not in dtypes.KERNEL_FLOATS:
        return False
    return source == target or source.itemsize < target.itemsize


def avals_of(eqn: JaxprEqn) -> list[Any]:
    """The abstract values of its operands, then of its results."""
    return [atom.aval for atom in (*eqn.invars, *eqn.outvars)]


def _is_sorted(axes: Sequence[int]) -> bool:
    return list(axes) == sorted(axes)


@dataclasses.dataclass(frozen=True)
class View:
    """Stands for `stored()[index].transpose(order)`, perhaps in a wider type."""

    array: Array
    shape: tuple[int, ...]
    order: tuple[int, ...]
    index: Array | None = None  # always within the stack

    @classmethod
    def of(cls, array: Any) -> Self:
        shape = getattr(jax.typeof(array), "shape", ())
        return cls(array, shape, tuple(range(len(shape))))

    @property
    def transposed(self) -> bool:
        return not _is_sorted(self.order)

    @property
    def type(self) -> jax.ShapeDtypeStruct:
        """The shape and type of `stored()`."""
        aval = jax.typeof(self.array)
        stack = () if self.index is None else (aval.size // math.prod(self.shape),)
        return jax.ShapeDtypeStruct(stack + self.shape, aval.dtype)

    def stored(self) -> Array:
        return lax.reshape(self.array, self.type.shape)

    def settled(self) -> Self:
        """The same view, whose `stored()` has nothing left to do."""
        if self.index is not None or self.shape == View.of(self.array).shape:
            return self
        return dataclasses.replace(self, array=self.stored())

    def reshaped(self, shape: tuple[int, ...]) -> Self | None:
        # On an explicit mesh a reshape may need a sharding that only its own equation knows.
        if self.transposed or any(jax.typeof(self.array).sharding.spec):
            return None
        return dataclasses.replace(self, shape=shape, order=tuple(range(len(shape))))

    def picked(self, index: Array) -> Self | None:
        """The view of `value[index]`."""
        if self.order[0] != 0 or 0 in self.shape:
            return None
        if self.index is not None:
            if any(jax.typeof(self.array).sharding.spec):
                return None
            index = self.index * self.shape[0] + index
        order = tuple(axis - 1 for axis in self.order[1:])
        return dataclasses.replace(self, shape=self.shape[1:], order=order, index=index)


class Value(NamedTuple):
    """A value of the traced function, and the cheaper ways to read it."""

    array: Any
    direct: View  # from before any convert, transpose and reshape
    stacked: View | None = None  # from before it was sliced out of a stack
    # Whether it is an argument or a loop's constant. Only then is it read as a stack: a kernel
    # that reads one which is also updated, such as a key-value cache, makes XLA copy all of it.
    is_given: bool = False

    @classmethod
    def of(cls, array: Any) -> Self:
        return cls(array, View.of(array))

    @classmethod
    def given(cls, array: Any) -> Self:
        return cls(array, View.of(array), is_given=True)

    @property
    def best(self) -> View:
        return self.stacked or self.direct

    def arrays(self) -> list[Array]:
        """What the views refer to, apart from the value itself."""
        views = [view for view in (self.direct, self.stacked) if view]
        found = [array for view in views for array in (view.array, view.index)]
        return [array for array in found if array is not None and array is not self.array]

    def moved(self, array: Array, others: dict[int, Array]) -> "Value":
        """This value inside another function, where `others` maps the ids of `arrays()`."""
        inside: dict[int, Any] = {**others, id(None): None, id(self.array): array}

        def move(view: View) -> View:
            return View(inside[id(view.array)], view.shape, view.order, inside[id(view.index)])

        return Value(array, move(self.direct), self.stacked and move(self.stacked), self.is_given)


def _through(eqn: JaxprEqn, view: View) -> View | None:
    """The view of `eqn`'s result, if it only rearranges or widens its operand."""
    source, *_, result = avals_of(eqn)
    match eqn.primitive.name:
        case "transpose":
            order = tuple(view.order[axis] for axis in eqn.params["permutation"])
            return dataclasses.replace(view, order=order)
        case "convert_element_type":
            is_exact = widens(source.dtype, result.dtype) and eqn.params["sharding"] is None
            return view if is_exact else None
        case "stop_gradient":
            return dataclasses.replace(view, array=lax.stop_gradient(view.array))
        case "reshape" if eqn.params["dimensions"] is not None:
            return None
        case "broadcast_in_dim" if not _is_sorted(eqn.params["broadcast_dimensions"]):
            return None
        case "squeeze" if eqn.params["dimensions"] == (0,) and view.order[0] == 0:
            order = tuple(axis - 1 for axis in view.order[1:])
            return dataclasses.replace(view, shape=view.shape[1:], order=order)
        case name if name in _RESHAPES and source.size == result.size:
            return view.reshaped(result.shape)
    return None


def _slice_index(eqn: JaxprEqn, operands: Sequence[Value]) -> Array | None:
    """`i`, if `eqn` takes `stack[i : i + 1]` from a stack of matrices."""
    source, *_, result = (aval.shape for aval in avals_of(eqn))
    if len(source) < 3 or result != (1, *source[1:]) or not isinstance(source[0], int):
        return None
    if eqn.primitive.name == "slice":
        start = eqn.params["start_indices"][0]
        return jnp.int32(start) if isinstance(start, int) else None
    # dynamic_slice clamps its start, where w_index would wrap a negative one around.
    start = jnp.asarray(operands[1].array)
    last = min(source[0] - 1, jnp.iinfo(start.dtype).max)
    return jnp.clip(start, 0, last).astype(dtypes.INT32)


def follow(eqn: JaxprEqn, operands: Sequence[Value], result: Array) -> Value:
    """The value of `eqn`, with those views of its operand that survive it."""
    name, plain = eqn.primitive.name, Value.of(result)
    if name not in FOLLOWED:
        return plain
    source = operands[0]
    if name in _SEEN_THROUGH:
        direct, stacked = (view and _through(eqn, view) for view in (source.direct, source.stacked))
        return Value(result, direct or plain.direct, stacked, source.is_given)
    index = _slice_index(eqn, operands) if source.is_given else None
    if index is None or not (view := source.best.picked(index)):
        return plain
    order = (0, *(axis + 1 for axis in view.order))
    return Value(result, plain.direct, View(view.array, (1, *view.shape), order, view.index), True)

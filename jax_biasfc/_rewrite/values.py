"""Remembers where a value came from, so that a product can read its weights where they lie."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, Literal, Self

import jax
from jax import Array, lax
from jax.extend.core import JaxprEqn

from jax_biasfc._base import (
    dtypes,
    equations,
    index_eqns,
    jax_compat,
    mesh_types,
)
from jax_biasfc._base.dtypes import DType
from jax_biasfc._base.equations import avals_of
from jax_biasfc._rewrite import sources
from jax_biasfc._rewrite.sources import Source
from jax_biasfc._rewrite.views import View

REARRANGING = ("transpose", "convert_element_type", "stop_gradient", *index_eqns.RESHAPES)
_STATIC = {"static": True}
# Their results are no copy of weights, whatever their operands are.
_MIXING = ("dot_general", "ragged_dot", "conv_general_dilated", "gather", *index_eqns.UPDATES)
MOVING = (*REARRANGING, *index_eqns.SLICES)
FOLLOWED = (*MOVING, *index_eqns.MARKS)


def widens(source: DType, target: DType) -> bool:
    """Whether kernels read `source`, and converting it to `target` changes no value."""
    if source not in (*dtypes.KERNEL_FLOATS, dtypes.INT8) or target not in dtypes.KERNEL_FLOATS:
        return False
    return source == target or source.itemsize < target.itemsize


def is_static(*avals: Any) -> bool:
    return all(isinstance(size, int) for aval in avals for size in aval.shape)


def is_viewable(aval: Any) -> bool:
    return isinstance(aval, jax.core.ShapedArray) and is_static(aval) and aval.size > 0


@dataclasses.dataclass(frozen=True, eq=False)
class Producer:
    """The equation that computed a value, which `history` looks back through."""

    eqn: JaxprEqn
    operands: Sequence["Value"]
    position: int = 0  # among its results
    # Called if anything reads the value's array, other than to move its entries about.
    on_read: Callable[[], None] | None = None


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Value:
    """A value of the traced function, and the cheaper ways to read it."""

    array: Any  # `None` for lazy weights, which become an array only if a use needs one
    # From before it was transposed, reshaped or widened. Derivatives may be taken through it.
    differentiable_view: View | None = None
    # From still earlier, such as before it was sliced out of a stack. It is only ever read.
    storage_view: View | None = None
    # For `explain`: "given" is an argument, and "copy" was computed from one, entry by entry.
    # Anything else counts as an activation.
    origin: Literal["given", "copy"] | None = dataclasses.field(default=None, metadata=_STATIC)
    # Whether it is an argument or a loop's constant. Only then, or just after an update, is it
    # read as a stack: a kernel that reads an array which is yet to be updated makes XLA copy it.
    is_fixed: bool = dataclasses.field(default=False, metadata=_STATIC)
    # It refers to arrays of the present function, so it never enters a loop, a branch or a rule.
    producer: Producer | None = dataclasses.field(default=None, metadata=_STATIC)
    # For `explain`: the path of the argument that it is, or was copied from. Otherwise empty.
    path: str = dataclasses.field(default="", metadata=_STATIC)

    @classmethod
    def given(cls, argument: Any, path: str = "") -> Self:
        if not (source := sources.of(argument)).is_lazy:
            return cls(argument, origin="given", is_fixed=True, path=path)
        if 0 in source.shape:
            return cls(jax.numpy.zeros(source.shape, source.dtype))
        return cls(None, storage_view=source.view(), origin="given", is_fixed=True, path=path)

    def replace(self, **changes: Any) -> Self:
        return dataclasses.replace(self, **changes)

    @property
    def is_lazy(self) -> bool:
        return self.array is None

    @property
    def differentiable(self) -> View:
        return self.differentiable_view or Source(self.array).view()

    @property
    def best(self) -> View:
        return self.storage_view or self.differentiable

    @property
    def kind(self) -> str | None:
        """That of the equation which computed it, if that is known and understood."""
        return equations.understood_kind(self.producer.eqn) if self.producer else None

    def note_read(self) -> None:
        if self.producer and self.producer.on_read:
            self.producer.on_read()

    def shared(self) -> Self:
        """The value as several users see it, whose gradients must be summed in its own type."""
        if self.differentiable_view is None or not self.differentiable_view.casts:
            return self
        return self.replace(differentiable_view=None, storage_view=self.best)

    def constant(self) -> Self:
        """The value as every iteration of a loop sees it."""
        value = self.shared().replace(is_fixed=True)
        if (view := value.differentiable_view) is None or mesh_types.mesh_of(
            view.source.data
        ).explicit_axes:
            return value
        # If it were reshaped inside the loop, a gradient might save a copy for each iteration.
        source = Source(lax.reshape(view.source.data, view.extents))
        return value.replace(differentiable_view=view.replace(source=source))

    def scanned(self, array: Array | None, index: Array, aval: Any) -> "Value":
        """The slice `array` that a scan takes of this value, and whose type is `aval`."""
        has_view = self.is_lazy or (is_viewable(jax.typeof(self.array)) and aval.ndim > 1)
        view = self.best.picked(0, index) if has_view else None
        return Value(array, None, view, self.origin, is_fixed=True, path=self.path)


def _is_matrix(aval: Any) -> bool:
    return is_viewable(aval) and sum(size > 1 for size in aval.shape) > 1


def _may_be_weights(aval: Any) -> bool:
    """Whether a slice is worth a view. Each array of packed weights has three axes of any size."""
    return _is_matrix(aval) or (is_viewable(aval) and aval.ndim > 3)


def rearranged(eqn: JaxprEqn, view: View) -> View | None:
    """The view of `eqn`'s result, if it only rearranges or converts its operand."""
    operand, *_, result = avals_of(eqn)
    name = jax_compat.kind(eqn)
    if name == "transpose":
        return view.transposed(index_eqns.permutation(eqn))
    if name in index_eqns.RESHAPES:
        return view.reshaped(result.shape) if index_eqns.keeps_order(eqn) else None
    if name != "convert_element_type" or operand.dtype == result.dtype:
        return view
    # Products read packed weights as float32, whatever type the function computes in.
    is_lazy = (
        view.source is not None and view.source.is_lazy and result.dtype in dtypes.KERNEL_FLOATS
    )
    if is_lazy or (widens(operand.dtype, result.dtype) and not index_eqns.reshards(eqn)):
        return view.replace(casts=(*view.casts, result.dtype))
    return None


def slices(eqn: JaxprEqn, view: View, starts: Sequence[Value]) -> list[View | None]:
    windows = index_eqns.windows(eqn, [start.array for start in starts])
    found: list[View | None] = []
    for i, result in enumerate(avals_of(eqn)[len(eqn.invars) :]):
        part = view if windows and is_viewable(result) else None
        for axis, (start, size) in enumerate(windows[i] if windows else ()):
            part = part and part.sliced(
                axis, start if isinstance(start, Array) else int(start), size
            )
        found.append(part and part.reshaped(result.shape))
    return found


def follow_lazily(eqn: JaxprEqn, operands: Sequence[Value]) -> list[Value] | None:
    """The results of an equation on a lazy value, if none of them needs an array."""
    name, (first, *others) = equations.understood_kind(eqn), operands
    if name not in FOLLOWED or not first.is_lazy or (others and name != "dynamic_slice"):
        return None
    is_slice = name in index_eqns.SLICES
    views = slices(eqn, first.best, others) if is_slice else [rearranged(eqn, first.best)]
    return [first.replace(storage_view=view) for view in views] if all(views) else None


def path_of_largest(operands: Sequence[Any], avals: Sequence[Any]) -> str:
    """Scales, indices and masks are smaller than the weights that they belong to."""
    pairs = zip(operands, avals, strict=False)
    sizes = {value.path: aval.size for value, aval in pairs if value.path and is_viewable(aval)}
    return max(sizes, key=sizes.__getitem__, default="")


def follow(eqn: JaxprEqn, operands: Sequence[Value], results: Sequence[Array]) -> list[Value]:
    """The values of an equation that has been run, with their history and surviving views."""
    first = operands[0].producer if operands and jax_compat.kind(eqn) in MOVING else None
    path = path_of_largest(operands, avals_of(eqn))
    return [
        value.replace(
            producer=Producer(eqn, operands, i, first.on_read if first else None),
            path=path if value.origin else "",
        )
        for i, value in enumerate(_followed(eqn, operands, results))
    ]


def _followed(eqn: JaxprEqn, operands: Sequence[Value], results: Sequence[Array]) -> list[Value]:
    name = equations.understood_kind(eqn)
    if name not in FOLLOWED or not is_viewable(eqn.invars[0].aval) or operands[0].is_lazy:
        return [Value(y, origin=_origin(eqn, operands, y)) for y in results]
    first = operands[0]
    if name in index_eqns.SLICES:
        is_updated = first.producer and jax_compat.kind(first.producer.eqn) in index_eqns.UPDATES
        is_stack = first.is_fixed or is_updated or first.storage_view
        is_followed = is_stack and _may_be_weights(eqn.outvars[0].aval)
        views = slices(eqn, first.best, operands[1:]) if is_followed else [None] * len(results)
        return [
            first.replace(array=y, differentiable_view=None, storage_view=view)
            if view
            else Value(y, origin=first.origin and "copy")
            for y, view in zip(results, views, strict=True)
        ]
    if name in index_eqns.MARKS:
        # The others say where or whether an array is kept, which a view would go behind.
        stored = (first.storage_view or first.differentiable_view) if name == "pvary" else None
        if len(results) > 1:
            return [Value(y) for y in results]
        is_copy = first.origin and not stored and (first.storage_view or first.differentiable_view)
        return [
            Value(results[0], None, stored, "copy" if is_copy else first.origin, first.is_fixed)
        ]
    stored = first.storage_view and rearranged(eqn, first.storage_view)
    direct = rearranged(eqn, first.differentiable)
    if direct and name == "stop_gradient":
        direct = first.differentiable_view and direct.replace(
            source=lax.stop_gradient(direct.source)
        )
    elif not (stored or (direct and not first.storage_view)):
        return [Value(results[0], direct, None, _origin(eqn, operands, results[0]), first.is_fixed)]
    return [first.replace(array=results[0], differentiable_view=direct, storage_view=stored)]


def _origin(eqn: JaxprEqn, operands: Sequence[Value], result: Array) -> Literal["copy"] | None:
    """Whether a result is weights that were computed anew, such as `2 * w`."""
    aval = jax.typeof(result)
    if not any(value.origin for value in operands) or not _is_matrix(aval):
        return None
    # An argument that activations are appended to is a cache.
    if jax_compat.kind(eqn) == "concatenate" and not all(value.origin for value in operands):
        return None
    for inner in (eqn, *equations.equations_inside(eqn)):
        name = jax_compat.kind(inner)
        if name == "gather" and avals_of(inner)[0].ndim > 2:  # It takes matrices from a stack.
            return "copy" if operands[0].origin else None
        if name in _MIXING or name.startswith("jax_biasfc"):
            return None
    # Activations meet given arrays too, such as a mask or a residual, and are no copy of them.
    large = [
        value.origin
        for value, operand in zip(operands, avals_of(eqn), strict=False)
        if _is_matrix(operand) and operand.size * 8 >= aval.size
    ]
    return "copy" if large and all(large) else None

"""Looks back from a product's operand to the equation that computed it, such as a gather.

A `View` follows only equations that move entries. The patterns that read through any other kind
start here: they get that equation's result, and the product spelled on the axes which it has.
"""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
from jax import Array, lax

from jax_biasfc._base import axes, dtypes, equations, index_eqns, jax_compat
from jax_biasfc._rewrite import values
from jax_biasfc._rewrite.contraction import Contraction
from jax_biasfc._rewrite.values import Producer, Value
from jax_biasfc._rewrite.views import View


class Past(NamedTuple):
    """A value as a view of an earlier one, which no equation merely rearranged or converted."""

    root: Value
    view: View  # It has no source.
    converts: list[tuple[dtypes.DType, dtypes.DType]]  # from and to

    @property
    def is_exact(self) -> bool:
        """Whether no convert on the way can have changed a float."""
        return all(old == new or values.widens(old, new) for old, new in self.converts)


def past(
    value: Value, through: Sequence[str] = values.REARRANGING, until: Any = None
) -> Past | None:
    """`None` if no view describes the value.

    Only equations of the kinds in `through` are undone, and no convert to the type `until`.
    """
    undone: list[Producer] = []
    while value.producer and value.kind in through and not value.is_lazy:
        if value.kind in index_eqns.RESHAPES and not index_eqns.keeps_order(value.producer.eqn):
            break
        old, *_, new = (aval.dtype for aval in equations.avals_of(value.producer.eqn))
        if until is not None and old != new == until:
            break
        undone.append(value.producer)
        value = value.producer.operands[0]
    if value.is_lazy or not values.is_viewable(aval := jax.typeof(value.array)):
        return None
    view: View | None = View.of(None, aval.shape)
    converts = []
    for eqn, operands, position in ((s.eqn, s.operands, s.position) for s in reversed(undone)):
        if view is None:
            break
        if jax_compat.kind(eqn) == "convert_element_type":
            converts.append((equations.avals_of(eqn)[0].dtype, equations.avals_of(eqn)[1].dtype))
        elif jax_compat.kind(eqn) in index_eqns.SLICES:
            view = values.slices(eqn, view, operands[1:])[position]
        else:
            view = values.rearranged(eqn, view)
    return Past(value, view, converts) if view else None


def of_int8(value: Value) -> Past | None:
    """The same, if the value is int8 entries that were at most widened to other signed integers."""
    found = past(value, until=dtypes.INT8)
    if found is None or jax.typeof(found.root.array).dtype != dtypes.INT8:
        return None
    return found if all(new.kind == "i" for _, new in found.converts) else None


def are_equal(a: Value, b: Value) -> bool:
    """Whether they are the same array, or were computed alike from arrays that are."""
    if a.is_lazy or b.is_lazy or a.array is b.array:
        return a.array is b.array and not a.is_lazy
    if a.producer is None or b.producer is None:
        is_known = not any(isinstance(v.array, jax.core.Tracer) for v in (a, b))
        types = jax.typeof(a.array), jax.typeof(b.array)
        return is_known and types[0] == types[1] and not types[0].shape and bool(a.array == b.array)
    return (
        a.producer.position == b.producer.position
        and len(a.producer.operands) == len(b.producer.operands)
        and equations.do_the_same(a.producer.eqn, b.producer.eqn)
        and all(map(are_equal, a.producer.operands, b.producer.operands))
    )


@dataclasses.dataclass(frozen=True)
class ByCuts:
    """A product, with a letter for each cut of its weights in the order that they are stored."""

    product: Contraction
    x_shape: tuple[int, ...]
    w_shape: tuple[int, ...]
    result_shape: tuple[int, ...]  # that of the original product

    @classmethod
    def of(cls, product: Contraction, x_shape: Sequence[int], view: View) -> "ByCuts":
        own = axes.fresh(len(view.cuts), taken=axes.without(product.x, product.w))
        pairs = zip(product.w, view.axes, strict=True)
        parts = {letter: "".join(own[i] for i in axis) for letter, axis in pairs}
        x, result = ("".join(parts.get(a, a) for a in s) for s in (product.x, product.result))
        given = dict(zip(product.x + product.w, (*x_shape, *view.shape), strict=True))
        sizes = given | {letter: cut.size for letter, cut in zip(own, view.cuts, strict=True)}
        w = axes.only(own, x + result)
        return cls(
            dataclasses.replace(product, x=x, w=w, result=result, shared=0),
            axes.shape_of(x, sizes),
            axes.shape_of(w, sizes),
            axes.shape_of(product.result, given),
        )

    @property
    def sizes(self) -> dict[str, int]:
        return dict(zip(self.product.x + self.product.w, self.x_shape + self.w_shape, strict=True))

    @property
    def roles(self) -> str:
        return self.product.roles(View.of(None, self.w_shape))


def axis_of_each_cut(view: View, shape: Sequence[int]) -> tuple[View, list[int]] | None:
    """`view` of an array of `shape`, with no cut astride two of its axes, and each cut's axis."""
    spans = [math.prod(shape[axis:]) for axis in range(len(shape))]
    if (apart := view.parted(*spans)) is None:
        return None
    return apart, [sum(s >= apart.span(i) for s in spans) - 1 for i in range(len(apart.cuts))]


def in_stored_order(array: Array, view: View) -> Array:
    """Undoes a view's transposes. The result has an axis for each cut with several entries."""
    array = array.reshape([view.cuts[i].size for i in view.order])
    return array.transpose([view.order.index(i) for i in sorted(view.order)])


def reshaped(value: Value, shape: Sequence[int]) -> Value:
    """What the walker would make of a reshape."""
    direct, stored = (
        view and view.reshaped(shape) for view in (value.differentiable_view, value.storage_view)
    )
    array = lax.reshape(value.array, shape)
    direct = direct or value.differentiable.reshaped(shape)
    return value.replace(
        array=array, differentiable_view=direct, storage_view=stored, producer=None
    )


@dataclasses.dataclass(frozen=True)
class Either:
    """For `shortcut.bind`: `fast` on weights as they are stored, and `plain` on their array."""

    plain: Any
    fast: Any

    @property
    def as_dot(self) -> Any:
        """What a checkpoint's policy is shown."""
        return getattr(self.plain, "product", None)

    def __call__(self, x: Array, others: Any, w: Any) -> Array:
        return (self.plain if isinstance(w, Array) else self.fast)(x, others, w)

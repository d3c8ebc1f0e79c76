"""`QuantizedWeights` as the source of a `View`. No other part of the rewrite knows their layout.

Whatever their shape, they lie as a stack of `[N, K]` matrices, and that is the source's shape.
"""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import jax
from jax import Array

from jax_biasfc._base import mesh_types
from jax_biasfc._base.dtypes import DType
from jax_biasfc._formats.parts import PANEL, round_up
from jax_biasfc._formats.weights import QuantizedWeights
from jax_biasfc._primitive.quantized_product import QuantizedProduct
from jax_biasfc._rewrite.views import View
from jax_biasfc._runtime import costs, policy


def stand_in(q: QuantizedWeights) -> Any:
    if mesh_types.mesh_of(*jax.tree.leaves(q)).empty:
        return jax.ShapeDtypeStruct(q.shape, q.dtype)
    return jax.make_jaxpr(lambda q: q.dequantize(q.dtype))(q).out_avals[0]


def view_of(q: QuantizedWeights) -> View:
    depth, layout = len(q._stack_shape), q._layout
    order = [*range(depth), *(depth + axis for axis in layout.n_axes + layout.k_axes)]
    view = View.of(q._as_matrices(), [q.shape[axis] for axis in order])
    return view.transposed([order.index(axis) for axis in range(q.ndim)])


def describe(q: QuantizedWeights) -> str:
    return str(q._layout.format)


def predict(q: QuantizedWeights, rows: Any, dtype: DType) -> costs.Choice:
    """What lowering will do with a product of one of the matrices."""
    layout = q._layout
    operands = QuantizedProduct.weight_operands(layout.types, "", "n", "k")
    operands["x"] = jax.ShapeDtypeStruct((rows, layout.k), dtype), "mk"
    operands = {name: pair for name, pair in operands.items() if pair[0] is not None}
    op = QuantizedProduct(
        name="accelerate",
        inputs=tuple((name, letters) for name, (_, letters) in operands.items()),
        outputs=((dtype, "mn"),),
        implementation=None,
        format=layout.format,
        padding=layout.padding,
        quantize_activations=layout.quantize_activations,
    )
    return policy.predict(op, {name: aval for name, (aval, _) in operands.items()})


def parted(view: View) -> tuple[View, int, int] | None:
    """`view` with no cut astride the stack, N and K. Also the first cut of N, and that of K."""
    n, k = view.source.shape[-2:]
    apart = view.parted(k, n * k)
    return (apart, apart.first_within(n * k), apart.first_within(k)) if apart else None


def can_stack(q: QuantizedWeights, n: int) -> bool:
    """Whether each run of `n` outputs can be read as a matrix of its own."""
    return n == q.shape[-2] or n % PANEL == 0


def stack_of(q: QuantizedWeights, n: int) -> QuantizedWeights:
    """The same data with one stack axis, and `n` outputs in each matrix."""
    return q._as_matrices(n)


def rows(q: QuantizedWeights, ids: Array, dtype: DType) -> Array:
    """`[..., K]`, for rows that are numbered through the whole stack. It reads no others."""
    (n, k), layout = q.shape[-2:], q._layout
    if not q._stack_shape:
        return q.take(ids, dtype)
    if layout.format.permuted:  # Each matrix has an order of its own, so they cannot be joined.
        return q.dequantize(dtype).reshape(-1, k)[ids]
    padded = round_up(n, PANEL)
    joined = dataclasses.replace(layout, shape=(math.prod(q._stack_shape) * padded, k))
    table = jax.tree.map(lambda leaf: leaf.reshape(-1, *leaf.shape[-2:]), q._with(joined))
    return table.take(ids // n * padded + ids % n, dtype)


def window(view: View, dtype: DType) -> Array:
    """The entries that `view` takes, in the source's order."""
    q, parts = view.source, parted(view)
    if parts is None or not view.is_sliced:
        return view.window(q.dequantize(dtype))
    apart, first_n, first_k = parts
    if not all(cut.is_whole for cut in apart.cuts[first_n:first_k]):
        first, taken = first_k, rows(q, apart.positions(first_k), dtype)
    else:
        first, index = first_n, apart.positions(first_n)
        taken = jax.tree.map(lambda a: a[index], stack_of(q, q.shape[-2])).dequantize(dtype)
    ahead = [cut.whole(cut.size) for cut in apart.cuts[:first]]
    return apart.replace(cuts=(*ahead, *apart.cuts[first:])).window(taken)


def axes_along_k(view: View) -> list[int] | None:
    """The axes of `view` that run along K. `None` if one runs along N or the stack as well."""
    if (parts := parted(view)) is None:
        return None
    view, _, first = parts
    found = [a for a, axis in enumerate(view.axes) if axis and max(axis) >= first]
    return found if all(min(view.axes[a]) >= first for a in found) else None


def row_numbers(view: View) -> tuple[Array, View]:
    """Each entry's row, with size 1 for `axes_along_k`, and the view of those axes within a row."""
    parts = parted(view)
    assert parts is not None
    view, _, first = parts
    ahead = tuple(tuple(i for i in axis if i < first) for axis in view.axes)
    behind = tuple(tuple(i - first for i in axis if i >= first) for axis in view.axes)
    numbers = View(None, view.cuts[:first], ahead).arranged(view.positions(first))
    return numbers, View(None, view.cuts[first:], behind, view.casts)


def can_shard(q: QuantizedWeights, axis: int, devices: int) -> bool:
    """Whether devices can each take an equal part of an axis, as weights of their own."""
    form = q._layout.format
    units = [1] * (q.ndim - 2) + [PANEL, form.k_unit]
    is_permuted = form.permuted and axis == q.ndim - 1
    return q.shape[axis] % (units[axis] * devices) == 0 and not is_permuted


def specs(q: QuantizedWeights, names: Sequence[mesh_types.MeshAxes], mesh: Any) -> Any:
    """A `PartitionSpec` for each leaf, from the mesh axes that split each axis of `q`."""
    *stack, n, k = names
    parts = q._layout.packed_axes(mesh_types.named(mesh, [n, k]), q._packed.zero_point is not None)
    each = (part and mesh_types.named(mesh, stack + part).spec for part in parts)
    return QuantizedWeights(type(parts)(*each), q._whole)

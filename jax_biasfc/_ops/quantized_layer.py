"""A fully connected layer on `QuantizedWeights`. No other op module knows how they are stored."""

from typing import Any

from jax import Array

from jax_biasfc._base import axes, checks, mesh_types
from jax_biasfc._base.dtypes import DType
from jax_biasfc._formats import parts
from jax_biasfc._formats.weights import QuantizedWeights
from jax_biasfc._primitive.quantized_product import QuantizedProduct


def matrix_shapes(
    op: str, q: QuantizedWeights, indexed: bool, **given: Any
) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """The sizes of the summed axes and of the output axes. `given` holds the caller's claims."""
    if len(q._stack_shape) != indexed:
        raise ValueError(
            f"{op}: w must have one stack axis with w_index, and none without; got {q}, "
            f"stacked along {q._stack_shape}, {'with' if indexed else 'without'} w_index"
        )
    for name, value in given.items():
        if value is not None and value != (stored := getattr(q._layout, name)):
            raise ValueError(
                f"{op}: {name}={value!r} contradicts w, which was quantized with {name}={stored}"
            )
    return q._layout.k_shape, q._layout.n_shape


def _in_stored_order(x: Array, order: Array, index: Array | None) -> Array:
    order = order if index is None else mesh_types.index_axis(order, 0, index)
    return mesh_types.untyped(
        lambda x, order: x[..., parts.permutation(order)],
        x,
        order,
        result_axes=lambda: mesh_types.axes_of(x),
    )


def apply(
    x: Array,
    q: QuantizedWeights,
    b: Array | None,
    index: Array | None,
    dtype: DType,
    *,
    name: str,
    out_sharding: Any,
    **options: Any,
) -> Array:
    """The layer's result, for an `x` that ends in `q`'s summed axes and a `b` of its output axes.

    Packed weights have one axis for K and one for N, so the other operands are flattened.
    """
    layout, packed = q._layout, q._packed
    if layout.quantize_activations:
        checks.float_type(name, "the result of quantize_activations", dtype)
    row_shape = x.shape[: x.ndim - len(layout.k_shape)]
    rows = axes.fresh(len(row_shape))
    k, n = list(axes.fresh(2, rows))
    x = mesh_types.reshape_tail(x, len(rows), (layout.k,))
    if packed.order is not None:
        x = _in_stored_order(x, packed.order, index)
    operands = {
        "x": (x, rows + k),
        **QuantizedProduct.weight_operands(packed, "" if index is None else axes.STACK, n, k),
        "index": (index, ""),
        "b": (None if b is None else mesh_types.reshape_tail(b, 0, (layout.n,)), n),
    }
    if sharding := mesh_types.checked(name, out_sharding, row_shape + layout.n_shape):
        names = mesh_types.axes_in(sharding)
        names[len(rows) :] = [mesh_types.flattened(names[len(rows) :], layout.n_shape)]
        options["out_sharding"] = mesh_types.with_axes(sharding, names)
    y = QuantizedProduct.apply(
        operands,
        (dtype, rows + n),
        name=name,
        format=layout.format,
        padding=layout.padding,
        quantize_activations=layout.quantize_activations,
        **options,
    )
    return mesh_types.reshard(mesh_types.reshape_tail(y, len(rows), layout.n_shape), sharding)

"""Names the axes of a fully connected layer, for `fc`, `xw_plus_b` and `fc_int8`."""

from typing import Any

from jax import Array

from jax_biasfc._base import axes, mesh_types
from jax_biasfc._formats.weights import QuantizedWeights
from jax_biasfc._ops.product_arguments import Layer
from jax_biasfc._primitive.product import Product
from jax_biasfc._primitive.quantized_product import QuantizedProduct


def apply(kind: type[Product], layer: Layer, **options: Any) -> Array:
    if isinstance(layer.w, QuantizedWeights):
        return _apply_quantized(layer, **options)
    rows = axes.fresh(len(layer.row_shape))
    k = axes.fresh(len(layer.k_shape), rows)
    n = axes.fresh(len(layer.n_shape), rows + k)
    weights = {"w": (layer.w, n + k if layer.transpose_w else k + n)}
    return _call(kind, layer, weights, rows, k, n, options)


def _apply_quantized(layer: Layer, **options: Any) -> Array:
    """Packed weights have one axis for K and one for N, so the other operands are flattened."""
    layout, (codes, scale, zero_point) = layer.w._layout, layer.w._packed
    rows = axes.fresh(len(layer.row_shape))
    k, n = list(axes.fresh(2, rows))
    arrays = {"w": codes, "w_scale": scale, "w_zero": zero_point}
    weights = {name: (array, n + k + axes.LANE) for name, array in arrays.items()}
    flat = layer._replace(
        x=mesh_types.reshape_tail(layer.x, len(rows), (layout.k,)),
        b=None if layer.b is None else mesh_types.reshape_tail(layer.b, 0, (layout.n,)),
    )
    shape = layer.row_shape + layer.n_shape
    if sharding := mesh_types.checked(options["name"], options.pop("out_sharding", None), shape):
        names = mesh_types.axes_in(sharding)
        names[len(rows) :] = [mesh_types.flattened(names[len(rows) :], layer.n_shape)]
        options["out_sharding"] = mesh_types.named(sharding.mesh, names)
    options |= {
        "bits": layout.bits,
        "group_size": layout.group_size,
        "padding": layout.padding,
        "quantize_activations": layout.quantize_activations,
    }
    y = _call(QuantizedProduct, flat, weights, rows, k, n, options)
    return mesh_types.reshard(mesh_types.reshape_tail(y, len(rows), layer.n_shape), sharding)


def _call(
    kind: type[Product],
    layer: Layer,
    weights: dict[str, tuple[Any, str]],
    rows: str,
    k: str,
    n: str,
    options: dict[str, Any],
) -> Array:
    stack = "" if layer.index is None else axes.STACK
    operands = {
        "x": (layer.x, rows + k),
        **{name: (array, stack + letters) for name, (array, letters) in weights.items()},
        "index": (layer.index, ""),
        "b": (layer.b, n),
        "scale": (layer.scale, n if layer.scale is not None and layer.scale.ndim else ""),
    }
    return kind.apply(operands, (layer.dtype, rows + n), **options)

"""Names the axes of a fully connected layer, for `fc`, `xw_plus_b` and `fc_int8`."""

from typing import Any

from jax import Array

from jax_biasfc._base import axes
from jax_biasfc._formats.weights import QuantizedWeights
from jax_biasfc._ops import quantized_layer
from jax_biasfc._ops.product_arguments import Layer
from jax_biasfc._primitive.product import Product


def apply(kind: type[Product], layer: Layer, **options: Any) -> Array:
    if isinstance(layer.w, QuantizedWeights):
        return quantized_layer.apply(layer.x, layer.w, layer.b, layer.index, layer.dtype, **options)
    rows = axes.fresh(len(layer.row_shape))
    k = axes.fresh(len(layer.k_shape), rows)
    n = axes.fresh(len(layer.n_shape), rows + k)
    weights = {"w": (layer.w, n + k if layer.transpose_w else k + n)}
    return _call(kind, layer, weights, rows, k, n, options)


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

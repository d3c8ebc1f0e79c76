"""Equinox layers that call `fc`. Whatever is no plain product goes to Equinox's own method."""

from typing import Any

import equinox as eqx
import jax.numpy as jnp
from jax import Array

from jax_biasfc._formats.weights import QuantizedWeights
from jax_biasfc._frameworks import patches
from jax_biasfc._ops.fc import fc


def copy_as(layer: Any, kind: Any, **changes: Any) -> Any:
    """`layer` as a `kind`. No `__init__` runs, as when JAX rebuilds a module."""
    copy = object.__new__(kind)
    vars(copy).update(vars(layer), **changes)
    return copy


def _in_floats(layer: Any, reason: str) -> Any:
    if not isinstance(layer.weight, QuantizedWeights):
        return layer
    return copy_as(layer, type(layer), weight=patches.dequantized(layer, layer.weight, reason))


def _misfit(layer: Any, x: Any) -> str | None:
    """What makes Equinox's `weight @ x + bias` an error, or something other than `fc`."""
    weight, bias = layer.weight, layer.bias
    if not patches.is_plain(weight) or not (bias is None or patches.is_plain(bias)):
        return "it holds something other than arrays"
    if weight.ndim != 2 or not jnp.issubdtype(weight.dtype, jnp.inexact):
        return f"its weight is {weight.dtype}{list(weight.shape)}"
    if bias is not None and bias.shape != weight.shape[:1]:
        return f"its bias has shape {bias.shape}"
    if jnp.ndim(x) != (layer.in_features != "scalar"):
        return f"its input has shape {jnp.shape(x)}, where `jax.vmap` would hand it one row"
    return None


class Linear(eqx.nn.Linear):
    """What `accelerate` makes of `equinox.nn.Linear`."""

    def __call__(self, x: Array, *, key: Array | None = None) -> Array:
        if reason := patches.around(eqx.nn.Linear, "__call__") or _misfit(self, x):
            return eqx.nn.Linear.__call__(_in_floats(self, reason), x, key=key)
        y = fc(jnp.atleast_1d(x), self.weight, self.bias, transpose_w=True)
        return jnp.squeeze(y, 0) if self.out_features == "scalar" else y


class Embedding(eqx.nn.Embedding):
    """What `quantize` makes of `equinox.nn.Embedding`."""

    def __call__(self, x: Any, *, key: Array | None = None) -> Array:
        if reason := patches.around(eqx.nn.Embedding, "__call__"):
            return eqx.nn.Embedding.__call__(_in_floats(self, reason), x, key=key)
        if isinstance(self.weight, QuantizedWeights) and jnp.shape(x) == ():
            return self.weight.take(x, self.weight.dtype)
        return super().__call__(x, key=key)

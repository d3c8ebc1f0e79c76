"""Faster and quantized layers for Equinox models."""

import dataclasses
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import Array

from jax_biasfc._formats.weights import QuantizedWeights
from jax_biasfc._frameworks import layers
from jax_biasfc._ops.fc import fc

with layers.needing("equinox", __name__):
    import equinox as eqx

__all__ = ["accelerate", "quantize"]

_Model = TypeVar("_Model")
# These wrappers rescale their layer's weights at every call, so they need them as an array.
_NORMALIZERS = (eqx.nn.SpectralNorm, eqx.nn.WeightNorm)


class _Linear(eqx.nn.Linear):
    """What `accelerate` makes of `equinox.nn.Linear`."""

    def __call__(self, x: Array, *, key: Array | None = None) -> Array:
        weight, is_scalar = self.weight, self.in_features == "scalar"
        is_float_matrix = weight.ndim == 2 and jnp.issubdtype(weight.dtype, jnp.inexact)
        if jnp.ndim(x) != 1 - is_scalar or not is_float_matrix:
            # Equinox's own error, or whatever its `weight @ x` makes of such operands.
            if isinstance(weight, QuantizedWeights):
                weight = weight.dequantize(weight.dtype)
            return _copy(self, eqx.nn.Linear, weight=weight)(x)
        y = fc(jnp.atleast_1d(x), weight, self.bias, transpose_w=True)
        return jnp.squeeze(y, 0) if self.out_features == "scalar" else y


class _Embedding(eqx.nn.Embedding):
    """What `quantize` makes of `equinox.nn.Embedding`."""

    def __call__(self, x: Any, *, key: Array | None = None) -> Array:
        if isinstance(self.weight, QuantizedWeights) and jnp.shape(x) == ():
            return self.weight.take(x, self.weight.dtype)
        return super().__call__(x, key=key)


def _copy(layer: Any, kind: Any, **changes: Any) -> Any:
    """`layer` as a `kind`. No `__init__` runs, as when JAX rebuilds a module."""
    copy = object.__new__(kind)
    vars(copy).update(vars(layer), **changes)
    return copy


def _faster_class(layer: Any) -> type | None:
    linear = layers.faster_class(layer, eqx.nn.Linear, _Linear)
    return linear or layers.faster_class(layer, eqx.nn.Embedding, _Embedding)


def _is_unit(node: Any) -> bool:
    return isinstance(node, QuantizedWeights) or _faster_class(node) is not None


def _map_layers(op: str, fun: Callable[[Any], Any], model: _Model) -> _Model:
    if jax.tree_util.all_leaves([model]):
        raise TypeError(
            f"{op}: model must be an Equinox module, or a pytree of them; got a "
            f"{type(model).__name__}. A function goes to bfc.accelerate."
        )
    return jax.tree.map(lambda v: fun(v) if _faster_class(v) else v, model, is_leaf=_is_unit)


def _accelerated(layer: Any) -> Any:
    return _copy(layer, _faster_class(layer)) if isinstance(layer, eqx.nn.Linear) else layer


def accelerate(model: _Model) -> _Model:
    """A copy of `model` whose `Linear` layers go through `fc`.

    It has the same leaves at the same paths, so checkpoints fit both. A subclass with its own
    `__call__` is left alone.
    """
    return _map_layers("equinox.accelerate", _accelerated, model)


def _uses(tree: Any, prefix: tuple[str, ...] = ()) -> Iterator[layers.Use]:
    def is_leaf(node: Any) -> bool:
        return _is_unit(node) or isinstance(node, (eqx.nn.Shared, *_NORMALIZERS))

    for keys, node in jax.tree.leaves_with_path(tree, is_leaf=is_leaf):
        path = (*prefix, *(jax.tree_util.keystr((key,), simple=True) for key in keys))
        if isinstance(node, eqx.nn.Shared):  # Its ties show only once they are filled in.
            yield from _uses(node(), (*path, "pytree"))
        elif isinstance(node, _NORMALIZERS):
            for use in _uses(node.layer, (*path, "layer")):
                yield dataclasses.replace(use, layout=None)
        elif _faster_class(node):
            is_embedding = isinstance(node, eqx.nn.Embedding)
            yield layers.Use(
                layers.dotted(path), id(node.weight), node.weight, (2, 1, True), is_embedding
            )
        else:
            yield layers.Use(layers.dotted(path), id(node), node, None)


def quantize(
    model: _Model, *, exclude: Iterable[str] = (), embedding_bits: int = 8, **quantize_options: Any
) -> _Model:
    """A copy of `model`, accelerated, whose weights and embeddings are `QuantizedWeights`. Lossy.

    The arguments are those of `bfc.nnx.quantize`. To restore a saved model, take its structure
    from `eqx.filter_eval_shape(lambda: quantize(Model(...)))`.
    """
    op = "equinox.quantize"
    uses = list(_uses(_map_layers(op, lambda layer: layer, model)))
    weights = layers.quantize_all(op, uses, exclude, embedding_bits, quantize_options)

    def quantized(layer: Any) -> Any:
        return _copy(
            layer, _faster_class(layer), weight=weights.get(id(layer.weight), layer.weight)
        )

    return _map_layers(op, quantized, model)

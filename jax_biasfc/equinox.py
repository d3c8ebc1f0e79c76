"""Faster and quantized layers for Equinox models."""

from collections.abc import Iterable
from typing import Any, TypeVar

from jax_biasfc._base import extras
from jax_biasfc._frameworks import selection

with extras.needing("equinox", __name__):
    from jax_biasfc._frameworks import equinox_layers, equinox_models

__all__ = ["accelerate", "quantize"]

_Model = TypeVar("_Model")
# The names in released pickles.
_Embedding, _Linear = equinox_layers.Embedding, equinox_layers.Linear


def accelerate(model: _Model) -> _Model:
    """A copy of `model` whose `Linear` layers go through `fc`.

    It has the same leaves at the same paths, so checkpoints fit both. A subclass with its own
    `__call__` is left alone.
    """
    equinox_models.check("equinox.accelerate", model)
    return equinox_models.accelerated(model)


def quantize(
    model: _Model, *, exclude: Iterable[str] = (), embedding_bits: int = 8, **quantize_options: Any
) -> _Model:
    """A copy of `model`, accelerated, whose weights and embeddings are `QuantizedWeights`. Lossy.

    The arguments are those of `bfc.nnx.quantize`. To restore a saved model, take its structure
    from `eqx.filter_eval_shape(lambda: quantize(Model(...)))`.
    """
    op = "equinox.quantize"
    equinox_models.check(op, model)
    uses = list(equinox_models.uses(model))
    weights = selection.quantize_all(op, uses, exclude, embedding_bits, quantize_options)
    return equinox_models.installed(model, weights)

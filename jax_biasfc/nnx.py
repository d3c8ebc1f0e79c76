"""Faster and quantized layers for Flax NNX models."""

from collections.abc import Iterable
from typing import Any, TypeVar

from jax_biasfc._base import extras
from jax_biasfc._frameworks import selection

with extras.needing("flax", __name__):
    from jax_biasfc._frameworks import nnx_layers, nnx_models
    from jax_biasfc._frameworks.nnx_layers import Bias, Linear
    from jax_biasfc._frameworks.nnx_variables import Quantized

__all__ = ["Bias", "Linear", "Quantized", "accelerate", "quantize"]

_Model = TypeVar("_Model")
# The names in released pickles.
_Embed, _LinearGeneral = nnx_layers.Embed, nnx_layers.LinearGeneral


def accelerate(model: _Model) -> _Model:
    """A copy of `model` whose `Linear`, `LinearGeneral` and `Embed.attend` go through `fc`.

    Its state has the same structure and holds the same arrays, so checkpoints and optimizers fit
    both. A layer that someone has changed, with its own `__call__` for one, keeps the change.
    """
    return nnx_models.accelerated("nnx.accelerate", model)


def quantize(
    model: _Model, *, exclude: Iterable[str] = (), embedding_bits: int = 8, **quantize_options: Any
) -> _Model:
    """A copy of `model`, accelerated, whose kernels and embeddings are `QuantizedWeights`. Lossy.

    To restore a saved one, take its structure from `nnx.eval_shape(lambda: quantize(Model(...)))`.

    Args:
        exclude: globs of dotted paths, such as `"blocks.*.attention"`. What lies at or under
            them keeps its weights, as do weights that are tied to those.
        embedding_bits: the bits of embeddings, which `bits` does not set: as an output layer,
            an embedding suffers most from 4 bits.
        quantize_options: `bits`, `group_size`, `zero_point`, `scale_dtype`, `offset`, `table` and
            `quantize_activations`, as in `bfc.quantize`.

    A `UserWarning` lists the matrices that it could not convert, unless `exclude` names them.
    """
    op = "nnx.quantize"
    model = nnx_models.accelerated(op, model)
    uses = nnx_models.uses(model)
    weights = selection.quantize_all(op, uses, exclude, embedding_bits, quantize_options)
    nnx_models.install(model, weights)
    return model

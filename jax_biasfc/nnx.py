"""Faster and quantized layers for Flax NNX models."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

from jax_biasfc._base import extras
from jax_biasfc._frameworks import quantizing

with extras.needing("flax", __name__):
    from jax_biasfc._frameworks.nnx import layers, models
    from jax_biasfc._frameworks.nnx.layers import Bias, Linear
    from jax_biasfc._frameworks.nnx.variables import Quantized

__all__ = ["Bias", "Linear", "Quantized", "accelerate", "quantize"]

_Model = TypeVar("_Model")
# The names in released pickles.
_Embed, _LinearGeneral = layers.Embed, layers.LinearGeneral


def accelerate(model: _Model) -> _Model:
    """A copy of `model` whose `Linear`, `LinearGeneral` and `Embed.attend` go through `fc`.

    Its state has the same structure and holds the same arrays, so checkpoints and optimizers fit
    both. A layer that someone has changed, with its own `__call__` for one, keeps the change.
    """
    return models.accelerated("nnx.accelerate", model)


def quantize(
    model: _Model,
    *,
    example: tuple[Any, ...] | None = None,
    method: str | Callable[..., Any] | None = None,
    calibration: Iterable[Sequence[Any]] | None = None,
    bits_per_weight: float | None = None,
    exclude: str | Iterable[str] = (),
    embedding_bits: int = 8,
    **quantize_options: Any,
) -> _Model:
    """A copy of `model`, ready to call, whose weights are `QuantizedWeights`. Lossy.

    With `example` or `calibration` it traces the model, and quantizes the weights of every product
    and lookup, other than `LoRAParam`s. Without, it converts `Linear`, `LinearGeneral` and `Embed`.
    A `UserWarning` lists the matrices that it left, unless `exclude` names them.

    Args:
        example: a tuple of the model's arguments. Arrays may be abstract.
        method: what to trace in place of `__call__`: a method's name, or a function of the model
            and the arguments.
        calibration, bits_per_weight: as in `bfc.quantize_params`.
        exclude: globs of dotted paths, such as `"blocks.*.attention"`. What lies at or under
            them keeps its weights, as do weights that are tied to those.
        embedding_bits: the bits of embeddings, which `bits` does not set: as an output layer,
            an embedding suffers most from 4 bits. Tracing or a budget chooses them itself.
        quantize_options: `bits`, `group_size`, `zero_point`, `scale_dtype`, `offset`, `table`,
            `quantize_activations` and `format_version`, as in `bfc.quantize`.
    """
    op = "nnx.quantize"
    models.check(op, model)
    given = quantize_options | {"bits_per_weight": bits_per_weight}
    call = quantizing.model_call(op, model, example, method, calibration)
    options = quantizing.options_for(op, call, calibration, exclude, embedding_bits, given)
    if options.swaps_layers:
        model = models.accelerated(op, model)
        models.install(model, quantizing.by_layers(options, models.uses(model)))
        return model
    uses, kept = models.uses(model), models.kept_in_floats(model)
    return quantizing.quantize_module(options, model, call, uses, kept)

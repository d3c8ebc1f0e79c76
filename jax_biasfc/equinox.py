"""Faster and quantized layers for Equinox models."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

from jax_biasfc._base import extras
from jax_biasfc._frameworks import quantizing

with extras.needing("equinox", __name__):
    from jax_biasfc._frameworks.equinox import layers, models

__all__ = ["accelerate", "quantize"]

_Model = TypeVar("_Model")
# The names in released pickles.
_Embedding, _Linear = layers.Embedding, layers.Linear


def accelerate(model: _Model) -> _Model:
    """A copy of `model` whose `Linear` layers go through `fc`.

    It has the same leaves at the same paths, so checkpoints fit both. A subclass with its own
    `__call__` is left alone.
    """
    models.check("equinox.accelerate", model)
    return models.accelerated(model)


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
    and lookup. Without, it converts `Linear` and `Embedding`. The arguments are those of
    `bfc.nnx.quantize`.
    """
    op = "equinox.quantize"
    models.check(op, model)
    given = quantize_options | {"bits_per_weight": bits_per_weight}
    call = quantizing.model_call(op, model, example, method, calibration)
    options = quantizing.options_for(op, call, calibration, exclude, embedding_bits, given)
    uses = list(models.uses(model))
    if options.swaps_layers:
        return models.installed(model, quantizing.by_layers(options, uses))
    return quantizing.quantize_module(options, model, call, uses, {})

"""Faster and quantized Keras models, on Keras' JAX back end."""

import dataclasses
from collections.abc import Iterable, Sequence
from typing import Any, TypeVar

from jax_biasfc._base import extras
from jax_biasfc._frameworks import quantizing, weight_paths
from jax_biasfc._quantizer.options import Options
from jax_biasfc._quantizer.uses import is_weights

try:
    with extras.needing("keras", __name__):
        import keras
except ModuleNotFoundError as error:
    if not (error.name or "").startswith("tensorflow"):  # which is Keras' default
        raise
    raise ModuleNotFoundError(
        f"{__name__} needs Keras on its JAX back end, and Keras looked for TensorFlow. Set the "
        "environment variable KERAS_BACKEND=jax before Keras is imported.",
        name=error.name,
    ) from error

from jax_biasfc._frameworks.keras import methods, named, packed

__all__ = ["accelerate", "quantize"]

_Model = TypeVar("_Model", bound=keras.Layer)


def _check(op: str, model: Any) -> None:
    methods.check_back_end(op)
    methods.check_variables(op)
    if not isinstance(model, keras.Layer):
        raise TypeError(
            f"{op}: model must be a Keras model or layer; got a {type(model).__name__}. "
            "A function goes to bfc.accelerate."
        )


def accelerate(model: _Model) -> _Model:
    """Makes `predict`, `evaluate`, `fit` and keras-hub's `generate` use the kernels.

    It changes `model` and returns it. Its weights, its class and its files stay as they were.
    """
    _check("keras.accelerate", model)
    methods.trace_methods(model)
    return model


def _excluded(options: Options, variables: dict[str, Any]) -> set[str]:
    """A variable answers to our name for it, and to Keras' path from any of its layers on."""

    def keras_paths(name: str) -> list[str]:
        steps = variables[name].path.split("/")
        return [".".join(steps[i:]) for i in range(len(steps))]

    dotted = tuple(glob.replace("/", ".") for glob in options.exclude)
    return dataclasses.replace(options, exclude=dotted).excluded(variables, keras_paths)


def quantize(
    model: _Model,
    example: Any,
    *,
    calibration: Iterable[Any] | None = None,
    exclude: str | Iterable[str] = (),
    **options: Any,
) -> _Model:
    """Quantizes the weights of the products and lookups in `model(example)`. Lossy.

    It changes `model`, which lets go of those floats, and returns it, accelerated. Store it with
    `bfc.save`. A `UserWarning` lists the matrices that it left, unless `exclude` names them.

    Args:
        example: one input of the model: an array, or a list or dict of them.
        calibration: a sequence of such inputs, each alone or in a tuple of one.
        exclude: globs of layers' names, of variables' paths, or of the names that `bfc.save` gives.
        options: as for `bfc.quantize_params`.
    """
    op = "keras.quantize"
    _check(op, model)
    if not model.built:
        model(example)
    variables = named.variables_by_name(op, model)
    if isinstance(calibration, Sequence):
        calibration = [x if isinstance(x, tuple) and len(x) == 1 else (x,) for x in calibration]
    checked = Options.checked(op, given=options, calibration=calibration, exclude=exclude)

    def fun(leaves: dict[str, Any], x: Any) -> Any:
        values = [leaves[name] for name in variables]
        return methods.call_with(list(variables.values()), values, lambda: model(x))[0]

    leaves = {name: packed.stored(variable) for name, variable in variables.items()}
    matrices = [
        name
        for name, variable in variables.items()
        if weight_paths.outside_our_layers(None, variable.name, leaves[name])
    ]
    call, kept = quantizing.Call(fun, (example,)), dict.fromkeys(_excluded(checked, variables))
    small = quantizing.by_tracing(checked, leaves, call, matrices, kept)
    changed = [n for n in variables if is_weights(small[n]) and not is_weights(leaves[n])]
    methods.install(op, model, [(variables[name], small[name]) for name in changed])
    return model

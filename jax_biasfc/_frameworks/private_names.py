"""Every private name of Keras and Flax that we use. Of Equinox we use none.

pyproject.toml bounds their versions for the sake of this file. Neither is imported until it is
needed, as both are optional.
"""

import importlib
from typing import Any

_KERAS = "keras.src.backend.common"


def _from_keras(module: str, name: str) -> Any:
    return getattr(importlib.import_module(f"{_KERAS}.{module}"), name)


def keras_scope() -> Any:
    """The innermost `StatelessScope`, or `None`."""
    return _from_keras("stateless_scope", "get_stateless_scope")()


def keras_is_symbolic() -> bool:
    """Whether Keras is calling layers only to learn their shapes."""
    return bool(_from_keras("symbolic_scope", "in_symbolic_scope")())


def keras_mask(array: Any) -> Any:
    return _from_keras("masking", "get_keras_mask")(array)


def set_keras_mask(array: Any, mask: Any) -> None:
    _from_keras("masking", "set_keras_mask")(array, mask)


def keras_children(layer: Any) -> list[Any]:
    """Keras lists them in public only for a model."""
    return list(layer._layers)


def keras_layers(layer: Any) -> list[Any]:
    """`layer`, and those in it at any depth."""
    return list(layer._flatten_layers())


def keras_variable_lists(layer: Any) -> tuple[list[Any], list[Any]]:
    """The lists in which a layer keeps its own variables: those that train, and the others."""
    return layer._trainable_variables, layer._non_trainable_variables


def keras_loss_ids(layer: Any) -> set[int]:
    """The set in which a layer keeps the ids of the losses that it added in a scope."""
    return layer._loss_ids


def keras_value(variable: Any) -> Any:
    """What it holds, whatever the scope, and not cast to the type that its layer computes in."""
    return variable._value


def drop_keras_value(variable: Any) -> None:
    variable._value = None


def keras_autocast(variable: Any, value: Any) -> Any:
    """`value` in the type that the variable's layer computes in."""
    return variable._maybe_autocast(value)


def set_keras_path(variable: Any, path: str) -> None:
    variable._path = path


def nnx_promote_dtype() -> Any:
    """The default of a layer's `promote_dtype`."""
    return importlib.import_module("flax.nnx.nn.dtypes").promote_dtype


def nnx_subclass(user: Any, bases: tuple[type, ...], members: dict[str, Any]) -> type:
    """A subclass of `user` that is a pytree if that is, with the same attributes as its data."""
    members = members | {"_pytree__nodes": user._pytree__nodes}
    return type(user)(user.__name__, bases, members, pytree=user._pytree__is_pytree)

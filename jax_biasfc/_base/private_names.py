"""Every private name of JAX, Keras and Flax that we use. Of Equinox we use none.

pyproject.toml bounds their versions for the sake of this file. Keras and Flax are not imported
until they are needed, as both are optional.
"""

import dataclasses
import importlib
from typing import Any

import jax
from jax.experimental.layout import Format

_KERAS = "keras.src.backend.common"
_JITTED = type(jax.jit(lambda: None))
_JIT_OPTIONS = (
    *("static_argnums", "static_argnames", "donate_argnums", "donate_argnames"),
    *("keep_unused", "inline", "device", "backend"),
)


def is_jitted(fun: Any) -> bool:
    return isinstance(fun, _JITTED) and hasattr(fun, "_jit_info")  # `compile()` gives others.


def jit_options(jitted: Any) -> dict[str, Any]:
    """The keywords that `jax.jit` was given. JAX has no public way to ask for them."""
    info = jitted._jit_info

    def formats(side: str) -> Any:  # JAX has taken `in_shardings` and `out_shardings` apart.
        shardings, layouts = (getattr(info, f"{side}_{n}_leaves") for n in ("shardings", "layouts"))
        return getattr(info, f"{side}_shardings_treedef").unflatten(
            sharding if layout is None else Format(layout, sharding)
            for sharding, layout in zip(shardings, layouts, strict=True)
        )

    return {
        **{name: getattr(info, name) for name in _JIT_OPTIONS},
        "in_shardings": formats("in"),
        "out_shardings": formats("out"),
        "compiler_options": dict(info.compiler_options_kvs) or None,
    }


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


def is_nnx_graph_record(kind: type) -> bool:
    """Whether it is one of the dataclasses that a `GraphDef` consists of."""
    return kind.__module__ == "flax.nnx.graphlib" and dataclasses.is_dataclass(kind)


def is_nnx_frozen_mapping(kind: type) -> bool:
    """Whether it is the class in which a variable's metadata is frozen."""
    return kind.__name__ == "HashableMapping" and kind.__module__.startswith("flax.")


def is_linen_id(kind: type) -> bool:
    """Whether it is the class with which Linen numbers each module that is made."""
    return (kind.__module__, kind.__name__) == ("flax.ids", "FlaxId")

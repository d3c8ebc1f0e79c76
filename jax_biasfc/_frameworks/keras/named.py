"""A Keras model as a flat dict. See `../named.py`.

Names follow the model's structure. Keras' own paths hold counters, as in `dense_7/kernel`, which
differ between two copies of one model.
"""

import collections
import re
from collections.abc import Iterator, Mapping
from typing import Any

import keras

from jax_biasfc._base import private_names
from jax_biasfc._frameworks.keras import methods, packed
from jax_biasfc._frameworks.named import Named


def owns(node: Any) -> bool:
    return isinstance(node, keras.Layer)


def _attributes(layer: Any) -> dict[int, str]:
    """The public names by which a layer holds things, by their `id`."""
    names: dict[int, str] = {}
    for name, value in vars(layer).items():
        if name.startswith("_"):
            continue
        names.setdefault(id(value), name)
        if isinstance(value, list | tuple | dict):
            for key, item in value.items() if isinstance(value, dict) else enumerate(value):
                names.setdefault(id(item), f"{name}.{key}")
    return names


def _variables(layer: Any, prefix: str, seen: set[int]) -> Iterator[tuple[str, Any]]:
    """Each of the weights under `layer`, by the first path that leads to it."""
    children = private_names.keras_children(layer)
    children = [child for child in children if not isinstance(child, keras.layers.InputLayer)]
    attributes = _attributes(layer)
    for index, child in enumerate(children):
        if id(child) not in seen:
            seen.add(id(child))
            name = attributes.get(id(child), f"layers.{index}")
            yield from _variables(child, f"{prefix}{name}.", seen)
    own = [variable for variable in packed.weights_of(layer) if id(variable) not in seen]
    names = [attributes.get(id(variable), variable.name) for variable in own]
    for index, (name, variable) in enumerate(zip(names, own, strict=True)):
        seen.add(id(variable))
        is_usable = names.count(name) == 1 and not re.fullmatch(r"variable(_\d+)?", name)
        yield prefix + (name if is_usable else f"weights.{index}"), variable


def variables_by_name(op: str, model: Any) -> dict[str, Any]:
    methods.check_back_end(op)
    # A position may spell what an attribute does too, as `layers.0` can. The last keeps the name.
    found, variables = list(_variables(model, "", set())), {}
    later = collections.Counter(name for name, _ in found)
    for name, variable in found:
        later[name] -= 1
        unique = f"{name}~{later[name]}" if later[name] else name
        while later[name] and (unique in later or unique in variables):
            unique += "~"
        variables[unique] = variable
    if not variables and not model.built:
        raise ValueError(
            f"{op}: the Keras model {model.name!r} has no weights yet. Build it first."
        )
    return variables


def named(op: str, model: Any) -> Named:
    variables = variables_by_name(op, model)

    def build(values: Mapping[str, Any], _: Any) -> Any:
        """Changes the model itself, as Keras' `load_weights` does."""
        methods.install(op, model, [(variables[name], v) for name, v in values.items()])
        return model

    return Named({name: packed.stored(v) for name, v in variables.items()}, build)

"""An Equinox model as a flat dict. See `named.py`."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import equinox as eqx

from jax_biasfc._formats.weights import QuantizedWeights
from jax_biasfc._frameworks import equinox_models
from jax_biasfc._frameworks.named import Named, of_tree, unreadable


def owns(node: Any) -> bool:
    return isinstance(node, eqx.Module)


def named(op: str, model: Any) -> Named:
    plain = of_tree(op, model, is_module=True)

    def rebuild(values: Mapping[str, Any]) -> Any:
        if not any(isinstance(value, QuantizedWeights) for value in values.values()):
            return plain.rebuild(values)
        floats = unreadable(op, equinox_models.uses(plain.rebuild(values)))
        filled = plain.rebuild({name: floats.get(id(v), v) for name, v in values.items()})
        return equinox_models.installed(filled, {})

    return dataclasses.replace(plain, rebuild=rebuild)

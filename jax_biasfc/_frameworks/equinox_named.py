"""An Equinox model as a flat dict. See `named.py`."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import equinox as eqx

from jax_biasfc._formats.weights import QuantizedWeights
from jax_biasfc._frameworks import equinox_methods, equinox_models
from jax_biasfc._frameworks.named import Named, of_tree, suit_our_layers


def owns(node: Any) -> bool:
    return isinstance(node, eqx.Module)


def named(op: str, model: Any) -> Named:
    plain = of_tree(op, model, is_module=True)

    def rebuild(values: Mapping[str, Any]) -> Any:
        filled = plain.rebuild(values)
        if not any(isinstance(value, QuantizedWeights) for value in values.values()):
            return filled
        if suit_our_layers(op, equinox_models.uses(filled), plain.leaves):
            return equinox_models.installed(filled, {})
        return equinox_methods.trace_methods(filled)

    return dataclasses.replace(plain, rebuild=rebuild)

"""An Equinox model as a flat dict. See `../named.py`."""

from collections.abc import Collection, Mapping
from typing import Any

import equinox as eqx
import jax

from jax_biasfc._formats.weights import QuantizedWeights
from jax_biasfc._frameworks.equinox import methods, models
from jax_biasfc._frameworks.named import Named, of_tree, suit_our_layers
from jax_biasfc._frameworks.traced_methods import has_traced_methods


def owns(node: Any) -> bool:
    return isinstance(node, eqx.Module)


def named(op: str, model: Any) -> Named:
    plain = of_tree(op, model, is_module=True)

    def build(values: Mapping[str, Any], swapped: Collection[str]) -> Any:
        filled = plain.rebuild(values)
        if not any(isinstance(value, QuantizedWeights) for value in values.values()):
            return filled
        if suit_our_layers(op, models.uses(filled), plain.leaves, swapped):
            return models.installed(filled, {})
        return methods.trace_methods(filled)

    is_traced = any(map(has_traced_methods, jax.tree.leaves(model, is_leaf=has_traced_methods)))
    return Named(plain.leaves, build, swapped=dict.fromkeys(plain.leaves, not is_traced))

"""An NNX model, or one variable of an `nnx.State`, as a flat dict. See `../named.py`."""

import collections
import dataclasses
import warnings
from collections.abc import Callable, Collection, Mapping
from typing import Any

import jax
from flax import nnx

from jax_biasfc._formats.weights import QuantizedWeights
from jax_biasfc._frameworks.named import Named, joined, of_tree, suit_our_layers
from jax_biasfc._frameworks.nnx import methods, models, variables
from jax_biasfc._frameworks.traced_methods import has_traced_methods
from jax_biasfc._frameworks.weight_paths import WeightPath, dotted


def owns(node: Any) -> bool:
    return isinstance(node, nnx.Pytree | nnx.Variable)


def _held(child: Any) -> Any:
    return child.get_raw_value() if isinstance(child, nnx.Variable) else child


def _becomes_quantized(variable: Any, value: Any) -> bool:
    is_float = not isinstance(_held(variable), QuantizedWeights)
    return isinstance(variable, nnx.Variable) and is_float and isinstance(value, QuantizedWeights)


def _with(variable: nnx.Variable, value: Any) -> nnx.Variable:
    if _becomes_quantized(variable, value):
        return methods.remembering(variables.holding(value, variable), variable)
    variable = nnx.clone(variable, graph=True)
    variable.set_raw_value(value)  # The file holds what a user's hooks had made of the value.
    return variable


def _fill(model: Any, values: list[Any]) -> None:
    """Gives each of `models.arrays(model)` its value, in place. Ties are kept."""
    found = models.arrays(model)
    new = {
        id(child): _with(child, value) if isinstance(child, nnx.Variable) else value
        for (*_, child), value in zip(found, values, strict=True)
    }
    for nodes, path, name, _ in found:
        # The attribute may be a list, or any other pytree, that holds the variable.
        depth = max(i for i, node in enumerate(nodes) if isinstance(node, nnx.Pytree))
        attributes, attribute = vars(nodes[depth]), (*path, name)[depth]
        attributes[attribute] = jax.tree.map(
            lambda child: new.get(id(child), child),
            attributes[attribute],
            is_leaf=lambda child: owns(child) or isinstance(child, QuantizedWeights),
        )


def mapped(model: Any, change: Callable[[Any], Any]) -> Any:
    """A copy with the same classes and ties, and `change(value)` for each value that it holds."""
    if isinstance(model, nnx.Variable):
        return _with(model, change(_held(model)))
    copy = nnx.clone(model, graph=True)
    _fill(copy, [change(_held(child)) for *_, child in models.arrays(copy)])
    return copy


def _uses_with(model: Any, values: list[Any]) -> list[WeightPath]:
    """How the model would use `values`, if its variables kept their classes and hooks."""
    trial = nnx.clone(model, graph=True)
    for (*_, child), value in zip(models.arrays(trial), values, strict=True):
        if isinstance(child, nnx.Variable):
            child.set_raw_value(value)
    uses = zip(models.uses(trial), values, strict=True)
    return [dataclasses.replace(use, weights=value) for use, value in uses]


def _floats_for_hooks(op: str, model: Any, values: list[Any]) -> list[Any]:
    """A variable that runs a user's code when it is read or set has to hold an array."""
    floats = {}
    for (_, path, name, child), q in zip(models.arrays(model), values, strict=True):
        hook = variables.hook(child, ("get", "set"))
        if hook and isinstance(q, QuantizedWeights) and id(q) not in floats:
            where = dotted((*path, name))
            warnings.warn(f"{op} turned {where!r} into floats: it has its own {hook}", stacklevel=2)
            floats[id(q)] = q.dequantize(q.dtype)
    return [floats.get(id(value), value) for value in values]


def named(op: str, model: Any) -> Named:
    if isinstance(model, nnx.Variable):
        value = of_tree(op, _held(model), is_module=True)
        return Named(value.leaves, lambda values, _: _with(model, value.rebuild(values)))

    arrays, parts, ties = models.arrays(model), [], collections.defaultdict(list)
    for _, path, name, child in arrays:
        prefix, part = dotted((*path, name)), of_tree(op, _held(child), is_module=True)
        parts.append((prefix, part))
        for inner in part.leaves:
            ties[id(child), inner].append(dotted(filter(None, (prefix, inner))))

    whole = joined(op, parts, list)

    def build(by_name: Mapping[str, Any], swapped: Collection[str]) -> Any:
        values, copy = whole.rebuild(by_name), nnx.clone(model, graph=True)
        is_quantized = any(isinstance(value, QuantizedWeights) for value in values)
        if not (is_quantized and isinstance(copy, nnx.Module)):
            _fill(copy, values)
        elif suit_our_layers(op, _uses_with(copy, values), whole.leaves, swapped):
            copy = models.accelerated(op, copy)
            _fill(copy, values)
        else:
            _fill(copy, _floats_for_hooks(op, copy, values))
            methods.trace_methods(copy)
        return copy

    shared = [names for names in ties.values() if len(names) > 1]
    is_traced = any(has_traced_methods(node) for nodes, *_ in arrays for node in nodes)
    return Named(whole.leaves, build, shared, dict.fromkeys(whole.leaves, not is_traced))

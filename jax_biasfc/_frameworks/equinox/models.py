"""Walks an Equinox model: swaps its layers, lists its weights, and puts quantized ones in place."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar

import equinox as eqx
import jax

from jax_biasfc._formats.weights import QuantizedWeights
from jax_biasfc._frameworks import patches, weight_paths
from jax_biasfc._frameworks.classes import Swap, swap_for
from jax_biasfc._frameworks.equinox import layers
from jax_biasfc._frameworks.equinox.layers import copy_as
from jax_biasfc._frameworks.weight_paths import Matrix, WeightPath

_Model = TypeVar("_Model")

_SWAPS = (
    Swap(eqx.nn.Linear, layers.Linear, "weight"),
    Swap(eqx.nn.Embedding, layers.Embedding, "weight", is_embedding=True),
)
_MATRIX = Matrix(2, 1, True)
# These wrappers rescale their layer's weights at every call, so they need them as an array.
_NORMALIZERS = (eqx.nn.SpectralNorm, eqx.nn.WeightNorm)


def check(op: str, model: Any) -> None:
    if jax.tree_util.all_leaves([model]):
        raise TypeError(
            f"{op}: model must be an Equinox module, or a pytree of them; got a "
            f"{type(model).__name__}. A function goes to bfc.accelerate."
        )


def _swap(node: Any) -> Swap | None:
    swap = swap_for(node, _SWAPS)
    return swap if swap and not swap.obstacle(node) else None


def _map_layers(fun: Callable[[Swap, Any], Any], model: _Model) -> _Model:
    def visit(node: Any) -> Any:
        return fun(swap, node) if (swap := _swap(node)) else node

    return jax.tree.map(
        visit, model, is_leaf=lambda v: isinstance(v, QuantizedWeights) or bool(_swap(v))
    )


def accelerated(model: _Model) -> _Model:
    """A copy of `model`, in which every `Linear` that would lose nothing by it has our class."""
    return _map_layers(
        lambda swap, v: v if swap.is_embedding else copy_as(v, swap.faster_class(v)), model
    )


def _shared_uses(shared: Any, path: tuple[str, ...]) -> Iterator[WeightPath]:
    """The ties of an `eqx.nn.Shared` show only once they are filled in."""
    filled, stored = shared(), set(map(id, jax.tree.leaves(shared.pytree)))
    is_derived = any(patches.is_plain(v) and id(v) not in stored for v in jax.tree.leaves(filled))
    for use in uses(filled, (*path, "pytree"), shared):
        yield use.pinned("its Shared computes one array from another") if is_derived else use


def uses(node: Any, path: tuple[str, ...] = (), holder: Any = None) -> Iterator[WeightPath]:
    """Every path to each of the leaves under `node`, which lies in the module `holder`."""
    if isinstance(node, eqx.nn.Shared):
        yield from _shared_uses(node, path)
        return
    swap, where = swap_for(node, _SWAPS), weight_paths.dotted(path)
    holder = node if isinstance(node, eqx.Module) or holder is None else holder
    for name, child in weight_paths.children(node):
        if swap and name == swap.weights:
            use = WeightPath(where, name, id(child), child, _MATRIX, swap.is_embedding)
            reason = swap.obstacle(node) or swap.needs_floats(node, child, _MATRIX)
            yield use.pinned(reason) if reason else use
        elif isinstance(child, QuantizedWeights) or jax.tree_util.all_leaves([child]):
            reason = weight_paths.outside_our_layers(holder, name, child)
            yield WeightPath(where, name, id(child), child, reason=reason)
        else:
            for use in uses(child, (*path, name), holder):
                if isinstance(node, _NORMALIZERS):
                    use = use.pinned(f"a {type(node).__name__} rescales it")
                elif _swap(node):  # `_map_layers` does not look inside a layer that it swaps.
                    use = use.pinned(f"it lies inside a {type(node).__name__}")
                yield use


def installed(model: _Model, weights: Mapping[int, QuantizedWeights]) -> _Model:
    """A copy of `model` with `weights` for the arrays that have those keys among `uses(model)`."""

    def convert(swap: Swap, layer: Any) -> Any:
        held = vars(layer).get("weight")
        changes = {"weight": weights[id(held)]} if id(held) in weights else {}
        return copy_as(layer, swap.faster_class(layer), **changes)

    return _map_layers(convert, model)

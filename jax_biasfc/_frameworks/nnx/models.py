"""Walks an NNX model: swaps its layers, lists its weights, and puts quantized ones in place."""

from collections.abc import Iterator, Mapping
from typing import Any, TypeVar

from flax import nnx

from jax_biasfc._formats.weights import QuantizedWeights
from jax_biasfc._frameworks import patches, weight_paths
from jax_biasfc._frameworks.classes import Swap, swap_for
from jax_biasfc._frameworks.nnx import layers, variables
from jax_biasfc._frameworks.weight_paths import Matrix, WeightPath

_Model = TypeVar("_Model")

_SWAPS = (
    Swap(nnx.Linear, layers.Linear, "kernel", attributes=("_activation",)),
    Swap(nnx.LinearGeneral, layers.LinearGeneral, "kernel"),
    Swap(nnx.Embed, layers.Embed, "embedding", ("__call__", "attend"), is_embedding=True),
)
# These wrappers rescale their layer's `Param`s at every call, and would skip anything else.
_NORMALIZERS = (nnx.SpectralNorm, nnx.WeightNorm)
_NOT_WEIGHTS = (nnx.Cache, nnx.BatchStat, nnx.Intermediate, nnx.Perturbation, nnx.OptState)


def _obstacle(swap: Swap, layer: Any) -> str | None:
    return swap.obstacle(layer) or layers.setting(layer)


def check(op: str, model: Any) -> None:
    if not isinstance(model, nnx.Module):
        raise TypeError(
            f"{op}: model must be a flax.nnx.Module; got a {type(model).__name__}. "
            "A function goes to bfc.accelerate."
        )


def accelerated(op: str, model: _Model) -> _Model:
    """A copy of `model`, in which every layer that would lose nothing by it has our class."""
    check(op, model)
    model = nnx.clone(model, graph=True)
    for _, layer in nnx.iter_graph(model, graph=True):
        if (swap := swap_for(layer, _SWAPS)) and not _obstacle(swap, layer):
            object.__setattr__(layer, "__class__", swap.faster_class(layer))
    return model


def _children(node: Any) -> list[tuple[str, Any]]:
    if isinstance(node, nnx.Pytree):
        return sorted((str(name), child) for name, child in vars(node).items())
    if isinstance(node, nnx.Variable | QuantizedWeights):
        return []
    if isinstance(node, dict):  # JAX would sort the keys, which may be of any types.
        return [(str(key), child) for key, child in node.items()]
    return weight_paths.children(node)


def _arrays(
    nodes: tuple[Any, ...], path: tuple[str, ...]
) -> Iterator[tuple[tuple[Any, ...], tuple[str, ...], str, Any]]:
    """Under the last of `nodes`: each array's holders, the last one's path, its name, and itself.

    What is shared comes once for each of its paths, where `nnx.iter_graph` gives only the first.
    """
    swap = swap_for(nodes[-1], _SWAPS)
    for name, child in _children(nodes[-1]):
        if (
            isinstance(child, nnx.Variable)
            or patches.is_plain(child)
            or (swap and name == swap.weights)
        ):
            yield nodes, path, name, child
        elif not any(child is node for node in nodes):
            yield from _arrays((*nodes, child), (*path, name))


def arrays(model: Any) -> list[tuple[tuple[Any, ...], tuple[str, ...], str, Any]]:
    """What `_arrays` finds in a whole model."""
    return list(_arrays((model,), ()))


def _matrix(swap: Swap, layer: Any) -> Matrix:
    if swap.theirs is nnx.LinearGeneral:
        return Matrix(len(layer.axis) + len(layer.out_features), len(layer.axis), False)
    return Matrix(2, 1, swap.is_embedding)


def _use(nodes: tuple[Any, ...], path: str, name: str, variable: Any) -> WeightPath:
    layer, weights = nodes[-1], variables.read(variable)
    swap = swap_for(layer, _SWAPS)
    if swap is None or name != swap.weights:
        holder = next(node for node in reversed(nodes) if isinstance(node, nnx.Module))
        reason = weight_paths.outside_our_layers(holder, name, weights)
        reason = None if isinstance(variable, _NOT_WEIGHTS) else reason
        return WeightPath(path, name, id(variable), weights, reason=reason)
    matrix = _matrix(swap, layer)
    use = WeightPath(path, name, id(variable), weights, matrix, swap.is_embedding)
    if not isinstance(variable, nnx.Variable):
        return use.pinned(f"it is a {type(variable).__name__}, and no nnx.Variable")
    if hook := variables.hook(variable, ("get", "set")):
        return use.pinned(f"its variable has its own {hook}")
    if wrapper := next((node for node in nodes if isinstance(node, _NORMALIZERS)), None):
        return use.pinned(f"a {type(wrapper).__name__} rescales it")
    reason = _obstacle(swap, layer) or swap.needs_floats(layer, weights, matrix)
    return use.pinned(reason) if reason else use


def uses(model: Any) -> list[WeightPath]:
    """Every path to each of the arrays of a model."""
    return [
        _use(nodes, weight_paths.dotted(path), name, variable)
        for nodes, path, name, variable in arrays(model)
    ]


def kept_in_floats(model: Any) -> dict[str, str | None]:
    """The paths that tracing must leave alone, each with a reason if the user should hear of it."""
    kept: dict[str, str | None] = {}
    for _, path, name, variable in arrays(model):
        where = weight_paths.dotted((*path, name))
        if isinstance(variable, (nnx.LoRAParam, *_NOT_WEIGHTS)):
            kept[where] = None
        elif hook := variables.hook(variable, ("get", "set")):
            kept[where] = f"its variable has its own {hook}"
    return kept


def install(model: Any, weights: Mapping[int, QuantizedWeights]) -> None:
    """Replaces the variables that have these keys among `uses(model)`. Ties are kept."""
    found = [(nodes[-1], name, v) for nodes, _, name, v in arrays(model) if id(v) in weights]
    holders = {id(v): variables.holding(weights[id(v)], v) for *_, v in found}
    for layer, name, variable in found:
        setattr(layer, name, holders[id(variable)])

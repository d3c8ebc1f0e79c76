"""The NNX side of `traced_methods.py`."""

import contextlib
import dataclasses
from collections.abc import Iterator
from typing import Any

from flax import nnx

from jax_biasfc._base import private_names
from jax_biasfc._formats.weights import QuantizedWeights
from jax_biasfc._frameworks import classes, traced_methods
from jax_biasfc._frameworks.nnx import models, variables
from jax_biasfc._frameworks.nnx.variables import Quantized

_WAS = "quantized_from"  # in a variable's metadata, unless it was a `Param`


class _Unwatched(nnx.Module):
    """As the first base, it keeps a user's `__init_subclass__` from learning of our class."""

    def __init_subclass__(cls, **options: Any) -> None:
        vars(nnx.Pytree)["__init_subclass__"].__func__(cls, **options)


def remembering(holder: Quantized, original: nnx.Variable) -> Quantized:
    if type(original) not in (nnx.Param, Quantized):
        holder.set_metadata(**{_WAS: type(original)})
    return holder


def _packed(module: Any) -> Iterator[tuple[Any, ...]]:
    """For each of the packed weights under `module`, the nodes that lead to it."""
    for nodes, *_, child in models.arrays(module):
        if isinstance(variables.read(child), QuantizedWeights):
            yield nodes


@dataclasses.dataclass(frozen=True)
class _NNX:
    def subclass(self, user: Any, members: dict[str, Any]) -> type:
        bases = (_Unwatched, user) if classes.watches_subclasses(user, nnx.Module) else (user,)
        return private_names.nnx_subclass(user, bases, members)

    def holds_packed(self, module: Any) -> bool:
        return any(_packed(module))

    @contextlib.contextmanager
    def as_written(self, module: Any) -> Iterator[None]:
        """A model may pick its variables by class, as `StateAxes({nnx.Param: 0})` does."""
        found = [v for _, v in nnx.iter_graph(module, graph=True) if type(v) is Quantized]
        for variable in found:
            object.__setattr__(variable, "__class__", variable.get_metadata().get(_WAS, nnx.Param))
        try:
            yield
        finally:
            for variable in found:
                object.__setattr__(variable, "__class__", Quantized)


def trace_methods(model: Any) -> None:
    """Changes the class of each module that holds packed weights."""
    holders = {id(node): node for nodes in _packed(model) for node in nodes}
    for node in holders.values():
        if isinstance(node, nnx.Module):
            object.__setattr__(node, "__class__", traced_methods.traced_class(_NNX(), type(node)))

"""The Equinox side of `traced_methods.py`."""

import contextlib
import dataclasses
from typing import Any, TypeVar

import equinox as eqx
import jax

from jax_biasfc._frameworks.equinox.layers import copy_as
from jax_biasfc._frameworks.traced_methods import traced_class
from jax_biasfc._quantizer.uses import is_weights

_Model = TypeVar("_Model")


class _Unwatched:
    """As the first base, it keeps a user's `__init_subclass__` from learning of our class."""

    def __init_subclass__(cls) -> None:
        pass


@dataclasses.dataclass(frozen=True)
class _Equinox:
    def subclass(self, user: Any, members: dict[str, Any]) -> type:
        return type(user)(user.__name__, (_Unwatched, user), members)

    def holds_packed(self, module: Any) -> bool:
        return any(map(is_weights, jax.tree.leaves(module, is_leaf=is_weights)))

    def as_written(self, module: Any) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()


def trace_methods(node: _Model) -> _Model:
    """A copy of `node`, in which each module that holds packed weights has traced methods."""
    library = _Equinox()
    if is_weights(node) or not library.holds_packed(node):
        return node
    copy: Any = jax.tree.map(trace_methods, node, is_leaf=lambda child: child is not node)
    # Calling a `Shared` computes nothing: it returns the modules with their ties filled in.
    kind: Any = type(copy)
    has_methods = issubclass(kind, eqx.Module) and not issubclass(kind, eqx.nn.Shared)
    return copy_as(copy, traced_class(library, kind)) if has_methods else copy

"""Chooses the class that gives a library's layer our methods, under a user's subclass too."""

import dataclasses
import functools
from typing import Any, Generic

from jax_biasfc._frameworks import patches, weight_paths
from jax_biasfc._frameworks.weight_paths import Matrix


@functools.cache
def _beneath(user: type, ours: type) -> type:
    """`user`, inheriting from `ours` what it would have taken from the framework's layer."""

    def reduce(layer: Any, protocol: int) -> tuple[Any, ...]:
        # pickle finds a class by its name, and this one's name leads to `user`.
        return _blank, (user, ours), layer.__getstate__()

    members: dict[str, Any] = {"__module__": user.__module__}
    if user.__reduce__ is object.__reduce__ and user.__reduce_ex__ is object.__reduce_ex__:
        members["__reduce_ex__"] = reduce
        members["_made_from"] = functools.partial(_beneath, user, ours)  # for `traced_methods.py`
    return type(user)(user.__name__, (user, ours), members)


def _blank(user: type, ours: type) -> Any:
    """What pickled layers are rebuilt from, so it keeps its name."""
    return object.__new__(_beneath(user, ours))


def watches_subclasses(user: type, theirs: type) -> bool:
    """Whether making a subclass of `user` would run code that the library's class does not."""
    users = (base for base in user.__mro__ if base not in theirs.__mro__)
    return any("__init_subclass__" in vars(base) for base in users if base is not Generic)


@dataclasses.dataclass(frozen=True)
class Swap:
    """A library's layer, and our subclass of it that calls `fc`."""

    theirs: type
    ours: type
    weights: str  # the attribute that holds the matrix
    methods: tuple[str, ...] = ("__call__",)  # those that `ours` replaces
    attributes: tuple[str, ...] = ()  # those that `ours` adds, and would misread if a user's
    is_embedding: bool = False

    def obstacle(self, layer: Any) -> str | None:
        """What `layer`, one of `theirs`, would lose by taking our methods."""
        is_ours = isinstance(layer, self.ours)
        if name := patches.own_method(layer, self.ours if is_ours else self.theirs, self.methods):
            return f"it has its own {name}"
        if is_ours:
            return None
        if name := next((name for name in self.attributes if hasattr(layer, name)), None):
            return f"it has its own {name}"
        if watches_subclasses(type(layer), self.theirs):
            return "its class has an __init_subclass__, which a subclass of ours would run"
        return None

    def needs_floats(self, layer: Any, weights: Any, matrix: Matrix) -> str | None:
        """Why a layer that has no obstacle still cannot hold `weights` quantized."""
        return (
            patches.around(self.theirs, "__call__")
            or patches.other_reader(layer, self.weights)
            or weight_paths.unfit(weights, matrix)
        )

    def faster_class(self, layer: Any) -> type:
        """The class for a layer that has no obstacle."""
        kind: Any = type(layer)
        if isinstance(layer, self.ours):
            return type(layer)
        return self.ours if kind is self.theirs else _beneath(kind, self.ours)


def swap_for(layer: Any, swaps: tuple[Swap, ...]) -> Swap | None:
    return next((swap for swap in swaps if isinstance(layer, swap.theirs)), None)

"""Lets the methods of an NNX or Equinox module take its `QuantizedWeights` for arrays.

The module gets a subclass whose methods run the original ones through `accelerate`. Only the
outermost call does so: inside it the weights are arrays, and the methods run as they are.
"""

import contextlib
import functools
import inspect
from collections.abc import Callable, Hashable
from typing import Any, Protocol

import jax

from jax_biasfc._calling.errors import Untraceable
from jax_biasfc._calling.function import accelerate
from jax_biasfc._frameworks import patches

# The libraries' other methods manage containers, caches and modes, and read no weights.
_STOCK_METHODS = ("__call__", "attend")
_ORIGINAL = "_jax_biasfc_original"


class Library(Hashable, Protocol):
    """What differs between NNX and Equinox. Pickled modules refer to it."""

    def subclass(self, user: type, members: dict[str, Any]) -> type: ...

    def holds_packed(self, module: Any) -> bool: ...

    def as_written(self, module: Any) -> contextlib.AbstractContextManager[None]:
        """Undoes, for a traced call, any other change that quantizing made to `module`."""


class _HandsOutModules(Untraceable):
    """A traced method would return copies of modules, with floats for their packed weights."""


def has_traced_methods(node: Any) -> bool:
    return _ORIGINAL in vars(type(node))


def needs_python(error: Exception) -> bool:
    """Whether `error` says that the code cannot be traced as a whole, and not that it is wrong."""
    return isinstance(error, jax.errors.JAXTypeError | jax.errors.JAXIndexError | Untraceable)


def _method_names(user: type) -> list[str]:
    owners = {name: base for base in reversed(user.__mro__) for name in vars(base)}
    names = []
    for name, base in owners.items():
        member = vars(base)[name]
        is_method = callable(member) and hasattr(type(member), "__get__")
        if not is_method or isinstance(member, staticmethod) or inspect.isgeneratorfunction(member):
            continue
        is_users = not name.startswith("_") and not patches.is_stock_class(base)
        if is_users or name in _STOCK_METHODS:
            names.append(name)
    return names


def _method(library: Library, user: type, name: str) -> Callable[..., Any]:
    def original(module: Any, /, *args: Any, **kwargs: Any) -> Any:
        return inspect.getattr_static(user, name).__get__(module, type(module))(*args, **kwargs)

    def traced(module: Any, /, *args: Any, **kwargs: Any) -> Any:
        with library.as_written(module):
            result = original(module, *args, **kwargs)
        if any(map(has_traced_methods, jax.tree.leaves(result, is_leaf=has_traced_methods))):
            raise _HandsOutModules
        return result

    accelerated = accelerate(traced, as_arrays=True)

    @functools.wraps(inspect.getattr_static(user, name), updated=())
    def method(module: Any, /, *args: Any, **kwargs: Any) -> Any:
        if not library.holds_packed(module):
            return original(module, *args, **kwargs)
        try:
            return accelerated(module, *args, **kwargs)
        except Exception as error:
            if not needs_python(error):
                raise
            # The trace worked on a copy, so nothing has happened yet. The methods that this one
            # calls are now traced one by one.
            return original(module, *args, **kwargs)

    return method


@functools.cache
def traced_class(library: Library, user: type) -> type:
    """The class for a module of the class `user` that holds packed weights, at any depth."""
    names = [] if _ORIGINAL in vars(user) else _method_names(user)
    if not names:
        return user
    # This class and `user` may both be made at run time, and then pickle finds neither by name.
    recipe = vars(user).get("_made_from", user)

    def reduce(module: Any, protocol: int) -> tuple[Any, ...]:
        return _blank, (library, recipe), module.__getstate__()

    members: dict[str, Any] = {name: _method(library, user, name) for name in names}
    members |= {_ORIGINAL: user, "__module__": user.__module__, "__doc__": user.__doc__}
    has_own = user.__reduce__ is not object.__reduce__ or (
        user.__reduce_ex__ is not object.__reduce_ex__ and recipe is user
    )
    return library.subclass(user, members if has_own else members | {"__reduce_ex__": reduce})


def _blank(library: Library, recipe: Any) -> Any:
    """What pickled modules are rebuilt from, so it keeps its name."""
    return object.__new__(traced_class(library, recipe if isinstance(recipe, type) else recipe()))

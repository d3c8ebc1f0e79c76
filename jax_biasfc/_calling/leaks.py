"""Refuses a function whose tracers would get out inside objects that JAX cannot see into."""

import contextlib
import gc
import types
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
from jax.extend.core import Jaxpr

from jax_biasfc._calling.errors import UntraceableTypeError, UntraceableValueError
from jax_biasfc._calling.snapshot import Snapshot


@contextlib.contextmanager
def refused_in(arguments: list[Any]) -> Iterator[set[int]]:
    """Checks that the code inside stores no tracer in `arguments`, and undoes it if it does.

    Yields the ids of the tracers that they held already, from a transformation around this one.
    """
    before = Snapshot(arguments)
    foreign = set(map(id, before.tracers))
    try:
        yield foreign
    finally:
        holders = [a for a in arguments if not foreign.issuperset(map(id, Snapshot([a]).tracers))]
        if holders:
            before.restore()
    if holders:
        raise UntraceableValueError(
            "accelerate: the function stores an array that it computed in a "
            f"{type(holders[0]).__name__} that it was given, where only a tracer would be left. "
            "Return the array."
        )


def _contents(value: Any) -> list[Any]:
    """What `value` refers to, short of globals, classes and traces, which lead to everything."""
    if isinstance(value, type | types.ModuleType | types.FrameType | jax.core.Trace | Jaxpr):
        return []
    if isinstance(value, types.FunctionType):
        return [value.__closure__, value.__defaults__, value.__kwdefaults__, vars(value)]
    if isinstance(value, np.ndarray):  # The garbage collector does not look into these.
        return list(value.flat) if value.dtype == object else []
    return gc.get_referents(value)


def _tracers(root: Any, seen: dict[int, Any]) -> Iterator[Any]:
    """Those that can be reached from `root` other than through the objects `seen`, by their ids."""
    pending = [root]
    while pending:
        value = pending.pop()
        if id(value) not in seen:
            seen[id(value)] = value
            if isinstance(value, jax.core.Tracer):
                yield value
            else:
                pending += _contents(value)


def count_tracers(objects: list[Any]) -> int:
    return sum(1 for _ in _tracers(objects, {}))


def check_result(objects: list[Any], foreign: set[int]) -> None:
    """Checks that the `objects` in a result hide no tracer, other than the `foreign` ones."""
    seen = dict.fromkeys(foreign)
    for root in objects:
        for _ in _tracers(root, seen):
            raise UntraceableTypeError(
                f"accelerate: the function returns a {type(root).__name__} that holds an array "
                "where JAX cannot reach it, so only a tracer would be left. Return arrays in a "
                "pytree: see jax.tree_util.register_dataclass for a class, and "
                "jax.tree_util.Partial for a function."
            )

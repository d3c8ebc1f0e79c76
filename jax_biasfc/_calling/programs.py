"""Keeps the compiled programs of one function, and decides when one of them still holds."""

import threading
import types
import weakref
from collections.abc import Callable
from typing import Any

import jax

from jax_biasfc._calling.arguments import Skeleton
from jax_biasfc._calling.snapshot import Snapshot

# Takes a skeleton and its arrays. It returns a box with the `skeleton` of the user's result first.
Function = Callable[[Skeleton, list[Any]], Any]

_MOST_PROGRAMS = 4096
# Fewer of those that hold arrays from the arguments as constants, as each keeps its arrays alive.
_MOST_WITH_CONSTANTS = 256


class _Unkeyed:
    """Hands a skeleton to `jax.jit` as a static argument that is no part of its cache's key."""

    def __init__(self, skeleton: Skeleton) -> None:
        self.skeleton = skeleton

    def __hash__(self) -> int:
        return 0

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Unkeyed)


class _Program:
    """The function for one state of its untraced arguments, and for arrays of any shapes."""

    def __init__(self, function: Function, snapshot: Snapshot) -> None:
        self.snapshot = snapshot
        # For each trace that JAX still has: its result's skeleton, and how its objects first were.
        self._results = weakref.WeakKeyDictionary[Any, tuple[Skeleton, Any]]()
        self._changes_arguments = False
        this: Any = weakref.proxy(self)  # With no cycle, its constants are freed as it goes.

        def accelerated(current: _Unkeyed, arrays: list[Any]) -> Any:
            before = Snapshot(current.skeleton.untraced)
            output = function(current.skeleton, arrays)
            this._changes_arguments |= Snapshot(current.skeleton.untraced).contradicts(before)
            this._keep(output[0])
            return output

        self._jitted = jax.jit(accelerated, static_argnums=0, inline=True)

    def _keep(self, box: Any) -> None:
        # JAX keeps the box in global caches. The user's objects would outlive the function there,
        # along with any tracers that they came with.
        result = vars(box).pop("skeleton")
        # The nodes of a pytree are made anew for each call, but every call returns these leaves.
        self._results[box] = result, Snapshot(result.untraced).key if result.has_objects else None

    def __call__(self, skeleton: Skeleton, arrays: list[Any]) -> Any:
        box, *rest = self._jitted(_Unkeyed(skeleton), arrays)
        return types.SimpleNamespace(skeleton=self._results[box][0]), *rest

    def is_intact(self) -> bool:
        """False if running it would skip a change to an argument, or return a changed object."""
        return not self._changes_arguments and all(
            key is None or Snapshot(result.untraced).key == key
            for result, key in list(self._results.values())
        )


class Programs:
    """`function`, jitted, and traced again whenever anything in its skeleton has changed."""

    def __init__(self, function: Function) -> None:
        self._function = function
        self._programs: dict[Any, _Program] = {}
        self._lock = threading.Lock()

    def __call__(self, skeleton: Skeleton, arrays: list[Any]) -> Any:
        snapshot = Snapshot(skeleton.untraced)
        key = skeleton.form, snapshot.key
        program = self._programs.get(key)
        if program is None or not program.is_intact():
            program = _Program(self._function, snapshot)
            # A tracer of a transformation around us must not outlive it in a program's constants.
            if snapshot.is_complete and not snapshot.tracers:
                with self._lock:
                    self._make_room(snapshot)
                    self._programs[key] = program
        return program(skeleton, arrays)

    def _make_room(self, new: Snapshot) -> None:
        """Drops the oldest programs, and those that hold arrays which their objects have lost."""
        programs = self._programs
        if new.arrays:
            holding = [(key, old) for key, old in programs.items() if old.snapshot.arrays]
            for age, (key, old) in enumerate(reversed(holding), 1):
                if age >= _MOST_WITH_CONSTANTS or new.supersedes(old.snapshot):
                    del programs[key]
        if len(programs) >= _MOST_PROGRAMS:
            del programs[next(iter(programs))]

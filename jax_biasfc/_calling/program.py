"""One state of a function's untraced arguments, jitted for arrays of any shapes."""

import threading
import weakref
from collections.abc import Mapping
from typing import Any, Protocol

import jax

from jax_biasfc._base import jax_compat
from jax_biasfc._calling import arguments, arithmetic, numbers, tracing
from jax_biasfc._calling.arguments import Skeleton
from jax_biasfc._calling.guards import Structure
from jax_biasfc._calling.snapshot import Snapshot, changeable_parts
from jax_biasfc._calling.tracing import Box, Outputs, Trace


class Function(Protocol):
    """Runs under a trace. `tracer` stands in for `tracing.trace`."""

    def __call__(self, args: Any, kwargs: Any, tracer: Any = ...) -> Any: ...


class OtherArguments(Exception):
    """A plain program was given arguments that it is not for."""


class _Present(threading.local):
    """Threads may call one program with equal objects, and each may change its own afterwards."""

    def __init__(self, skeleton: Skeleton) -> None:
        self.skeleton = skeleton


class Program:
    """`jitted` takes a list of `skeleton`'s arrays. If `is_plain`, it takes the call's arguments.

    A program is plain if the key of JAX's cache tells apart all calls that ours does. A call can
    then go to `jitted` unread, which raises if it is not the one for that call.

    Attributes:
        present: holds the skeleton of this thread's call, whose objects any new trace reads.
        fixed: the Python numbers that are part of the signature, by position among the arrays.
        traced: the others, each with the value that it changed to and the one that it had first.
        takes_unread: whether calls may go to `jitted` unread.
        is_fragile: whether `is_intact` could ever be false.
        reads: how many calls were read in full to find it.
    """

    def __init__(
        self,
        function: Function,
        skeleton: Skeleton,
        snapshot: Snapshot,
        fixed: Mapping[int, Any],
        traced: Mapping[int, Any],
        places: tuple[tuple[int, bool], ...],
        is_transformed: bool,
    ) -> None:
        self.snapshot, self.fixed, self.traced = snapshot, fixed, traced
        self.present, self._places = _Present(skeleton), places
        self._risks = frozenset[arithmetic.Risks]()
        self.is_plain = self.takes_unread = (
            not skeleton.others
            and places == tuple((i, False) for i in sorted(traced))
            and (structure := Structure(skeleton.tree)).is_exact
            and not changeable_parts(structure.objects)
        )
        self.is_fragile = self._changes_arguments = False
        self.reads = 0
        self._function, self._is_transformed = function, is_transformed
        # For each trace that JAX still has: its result's skeleton, and how its objects first were.
        self._results = weakref.WeakKeyDictionary[Box, tuple[Skeleton, list[Any], Any]]()
        this: Any = weakref.proxy(self)  # With no cycle, its constants are freed as it goes.

        def accelerated(*args: Any, **kwargs: Any) -> Any:
            return this._run_plain(args, kwargs) if this.is_plain else this._run(*args)

        self.jitted = jax.jit(accelerated, inline=jax_compat.INLINE_WHILE_TRACING)

    def call(self, skeleton: Skeleton, args: Any, kwargs: Any, arrays: list[Any]) -> Any:
        """Raises `NeedsValue` in place of a result that 32 bits have spoiled."""
        self.present.skeleton, risks = skeleton, self._risks
        if risks:
            _check(risks, arrays)
        result = self.jitted(*args, **kwargs) if self.is_plain else self.jitted(arrays)
        if self._risks is not risks:  # It has just been traced.
            _check(self._risks, arrays)
        return result

    def trace(self, skeleton: Skeleton, args: Any, kwargs: Any, arrays: list[Any]) -> None:
        """As `call`, but nothing is compiled or run."""
        self.present.skeleton = skeleton
        self.jitted.trace(*args, **kwargs) if self.is_plain else self.jitted.trace(arrays)
        _check(self._risks, arrays)

    def _run_plain(self, args: Any, kwargs: Any) -> Any:
        if tracing.is_jit_disabled():  # Then JAX has not looked at the arguments.
            return self._function(args, kwargs)
        arrays, tree = jax.tree.flatten((args, kwargs))
        if tree != self.present.skeleton.tree or numbers.places(arrays) != self._places:
            raise OtherArguments
        return self._run(arrays)

    def _run(self, arrays: list[Any]) -> Any:
        skeleton, is_debugging = self.present.skeleton, tracing.is_debugging(arrays)
        arrays = [self.fixed.get(i, array) for i, array in enumerate(arrays)]
        (args, kwargs), objects = skeleton.fill(arrays)
        if is_debugging:
            return self._function(args, kwargs)
        positions = {id(arrays[i]): i for i in self.traced}

        def tracer(fun: Any, inner: Skeleton, seen: list[Any]) -> Trace:
            outer = {i: positions[id(a)] for i, a in enumerate(seen) if id(a) in positions}
            samples = [{i: _like(seen[i], self.traced[outer[i]][k]) for i in outer} for k in (0, 1)]
            try:
                checked = numbers.trace_with(fun, inner, seen, samples)
            except Exception as error:
                if self.reads:  # The samples are an earlier call's, and may not suit these shapes.
                    raise numbers.NeedsValue from error
                raise
            if self._is_transformed and not checked.is_differentiable:
                raise numbers.NeedsValue
            if risks := checked.arithmetic.risks(outer):
                self._risks |= {risks}
            # An unread call could come from `grad`, and nobody looks at its numbers.
            self.takes_unread &= checked.is_differentiable and not risks
            return checked.trace

        before = Snapshot(skeleton.untraced)
        result = self._function(args, kwargs, tracer if positions else tracing.trace)
        self._changes_arguments |= Snapshot(skeleton.untraced).contradicts(before)
        return self._returned(result, arguments.changes(skeleton, arrays, objects))

    def _returned(self, result: Any, changed: dict[int, Any]) -> Any:
        """`result` itself if JAX can return it, and else its `Outputs`."""
        skeleton, arrays, _ = arguments.split(result)
        # The nodes of a pytree are made anew for each call, but every call returns these leaves.
        watched = changeable_parts(skeleton.leaves[i] for i in skeleton.others)
        if self._changes_arguments or watched:
            self.is_fragile, self.takes_unread = True, False
        if not (skeleton.others or changed or Snapshot(skeleton.untraced).arrays):
            return result
        # JAX keeps the box in global caches. The user's objects would outlive the function there,
        # along with any tracers that they came with.
        box = Box(skeleton)
        self._results[box] = vars(box).pop("skeleton"), watched, Snapshot(watched).key
        return Outputs(box, arrays, changed)

    def result(self, outputs: Outputs) -> Any:
        return self._results[outputs.box][0].fill(outputs.arrays)[0]

    def is_intact(self) -> bool:
        """False if running it would skip a change to an argument, or return a changed object."""
        return not self._changes_arguments and all(
            not watched or Snapshot(watched).key == key
            for _, watched, key in list(self._results.values())
        )


def _like(array: Any, value: Any) -> Any:
    """A Python number of the array's kind: a float may come where an int came first."""
    kind = type(array.dtype.type(0).item())
    return value if type(value) is kind else kind(1)


def _check(risks: frozenset[arithmetic.Risks], arrays: list[Any]) -> None:
    if any(arithmetic.overflows(each, arrays) for each in risks):
        raise numbers.NeedsValue

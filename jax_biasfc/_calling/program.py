"""One state of a function's untraced arguments, jitted for arrays of any shapes."""

import weakref
from collections.abc import Mapping
from typing import Any, Protocol

import jax

from jax_biasfc._base import equations, jax_compat
from jax_biasfc._calling import arguments, numbers, tracing
from jax_biasfc._calling.arguments import Skeleton
from jax_biasfc._calling.guards import Structure
from jax_biasfc._calling.snapshot import Snapshot, changeable_parts
from jax_biasfc._calling.tracing import Box, Outputs, Trace


class Function(Protocol):
    """Runs under a trace. `tracer` stands in for `tracing.trace`."""

    def __call__(self, args: Any, kwargs: Any, tracer: Any = ...) -> Any: ...


class OtherArguments(Exception):
    """A plain program was given arguments that it is not for."""


def number_places(arrays: list[Any]) -> tuple[int, ...]:
    return tuple(i for i, array in enumerate(arrays) if numbers.is_like_number(array))


class Program:
    """`jitted` takes a list of `skeleton`'s arrays. If `is_plain`, it takes the call's arguments.

    A program is plain if the key of JAX's cache tells apart all calls that ours does. A call can
    then go to `jitted` unread, which raises if it is not the one for that call.

    Attributes:
        skeleton: that of the present call, whose objects any new trace reads.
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
        places: tuple[int, ...],
        is_transformed: bool,
    ) -> None:
        self.skeleton, self.snapshot, self.fixed, self.traced = skeleton, snapshot, fixed, traced
        self._places = places
        self.is_plain = self.takes_unread = (
            not skeleton.others
            and traced.keys() == set(places)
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

        self.jitted = jax.jit(accelerated, inline=True)

    def _run_plain(self, args: Any, kwargs: Any) -> Any:
        arrays, tree = jax.tree.flatten((args, kwargs))
        if tracing.is_debugging(arrays):
            return self._function(args, kwargs)
        if tree != self.skeleton.tree or number_places(arrays) != self._places:
            raise OtherArguments
        return self._run(arrays)

    def _run(self, arrays: list[Any]) -> Any:
        skeleton, is_debugging = self.skeleton, tracing.is_debugging(arrays)
        arrays = [self.fixed.get(i, array) for i, array in enumerate(arrays)]
        (args, kwargs), objects = skeleton.fill(arrays)
        if is_debugging:
            return self._function(args, kwargs)
        values = {id(arrays[i]): pair for i, pair in self.traced.items()}

        def tracer(fun: Any, inner: Skeleton, seen: list[Any]) -> Trace:
            places = [i for i, array in enumerate(seen) if id(array) in values]
            samples = [{i: _like(seen[i], values[id(seen[i])][k]) for i in places} for k in (0, 1)]
            try:
                trace = numbers.trace_with(fun, inner, seen, samples, self._is_transformed)
            except Exception as error:
                if self.reads:  # The samples are an earlier call's, and may not suit these shapes.
                    raise numbers.NeedsValue from error
                raise
            # An unread call could come from `grad`, for which the loop must stay a scan.
            self.takes_unread &= not _has_while(trace)
            return trace

        before = Snapshot(skeleton.untraced)
        result = self._function(args, kwargs, tracer if values else tracing.trace)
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


def _has_while(trace: Trace) -> bool:
    return any(
        jax_compat.kind(inner) == "while"
        for eqn in jax_compat.opened(trace.jaxpr)[0].eqns
        for inner in (eqn, *equations.equations_inside(eqn))
    )

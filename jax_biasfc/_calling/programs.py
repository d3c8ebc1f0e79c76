"""Keeps the programs of one function, and finds the one for a call.

There are three ways to it, each slower and more general than the one before. A call goes unread to
the newest plain program, or a guard knows it for one like an earlier call, or it is read in full.
"""

import collections
import dataclasses
import threading
import warnings
from collections.abc import Callable
from typing import Any

import jax

from jax_biasfc._calling import arguments, guards, tracing
from jax_biasfc._calling.arguments import Skeleton
from jax_biasfc._calling.guards import Guard
from jax_biasfc._calling.numbers import NeedsValue
from jax_biasfc._calling.numbers import places as number_places
from jax_biasfc._calling.program import Function, OtherArguments, Program
from jax_biasfc._calling.snapshot import Snapshot
from jax_biasfc._calling.tracing import Outputs

# A small program takes about 20 memory mappings, and Linux allows a process 65,530 by default.
_MOST_PROGRAMS = 256
_MOST_GUARDS = 4  # A call may try each in turn.
_PROGRAMS_BEFORE_WARNING = 8
# What a jitted function raises, before it runs, for leaves or static data that it cannot take.
REFUSALS = (OtherArguments, NeedsValue, TypeError, ValueError, OverflowError)


@dataclasses.dataclass
class _Numbers:
    """What is known of the Python numbers of calls that are otherwise alike, by position."""

    first: dict[int, Any] = dataclasses.field(default_factory=dict)
    traced: set[int] = dataclasses.field(default_factory=set)
    needed: set[int] = dataclasses.field(default_factory=set)


class Programs:
    """`function`, jitted, and traced again whenever anything in its skeleton has changed.

    Attributes:
        plain: the program that calls may go to unread.
        pytree_classes: those of earlier arguments, but for NNX's. Only arguments of these are left
            to JAX to flatten. An NNX model may have a cycle, and once JAX has overflowed the stack
            on one, Python takes the stack for full from then on.
    """

    def __init__(self, function: Function, name: str) -> None:
        self._function, self._name = function, name
        self._lock = threading.Lock()
        self._has_warned = False
        self.clear()

    def clear(self) -> None:
        self.plain: Program | None = None
        self.pytree_classes: set[type] = set()
        self._guarded: list[tuple[Guard, Program]] = []
        self._programs: dict[Any, Program] = {}
        self._numbers: dict[int, _Numbers] = {}
        self._counts = collections.Counter[int]()  # of programs that differ only in values

    def call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if tracing.is_jit_disabled():
            return self._function(args, kwargs)
        read = flattened = None
        is_usual = self.pytree_classes.issuperset(map(type, (*args, *kwargs.values())))
        for guard, program in self._guarded:
            if not is_usual and guard.skeleton.graph is None:
                continue
            try:
                if guard.flatten is not read:
                    read, flattened = guard.flatten, guard.flatten((args, kwargs))
                if program.is_fragile or (arrays := guard.arrays(flattened)) is None:
                    continue
                result = program.call(guard.skeleton, args, kwargs, arrays)
            except REFUSALS:
                break
            if type(result) is not Outputs:
                return result
            if result.changed:
                guard.update(flattened, arrays, result.changed)
            return program.result(result)
        return self._read_and_call(args, kwargs)

    def _read_and_call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        skeleton, arrays, objects = arguments.split((args, kwargs), for_jit=True)
        snapshot = Snapshot(skeleton.untraced)
        if not objects:
            self.pytree_classes.update(map(type, (*args, *kwargs.values())))
        given = arrays[: len(skeleton.leaves) - len(skeleton.others)]
        numbers = {i: value for i, value in enumerate(given) if type(value) in (int, float)}
        places = number_places(given)
        is_transformed = bool(places) and any(isinstance(a, jax.core.Tracer) for a in arrays)
        shared = skeleton.form, snapshot.key, places, is_transformed
        known = self._known(hash(shared)) if numbers else _Numbers()

        def use(traced: set[int], method: Callable[..., Any]) -> tuple[Program, Any]:
            """Calls `method` of the program that traces those numbers, which may be a new one."""
            fixed = {i: value for i, value in numbers.items() if i not in traced}
            key = shared, tuple((i, repr(value)) for i, value in fixed.items())
            found = self._programs.get(key)
            checked = {**(found.traced if found else {})}
            if found is None or not (found.is_intact() and numbers.keys() <= {*fixed, *checked}):
                checked |= {i: (numbers[i], known.first[i]) for i in numbers.keys() & traced}
                found = Program(
                    self._function, skeleton, snapshot, fixed, checked, places, is_transformed
                )
                self._keep(key, found)
            try:
                return found, method(found, skeleton, args, kwargs, arrays)
            except NeedsValue:
                with self._lock:
                    self._drop(key)
                raise

        while True:
            _sort_changed(known, numbers, lambda traced: use(traced, Program.trace))
            try:
                program, result = use(set(known.traced), Program.call)
                break
            except NeedsValue:  # For these shapes or values, unlike for earlier ones.
                known.traced.clear()
        program.reads += 1
        if program.reads == 1:
            self._count(skeleton, snapshot)
        # A guard that keeps turning calls away is built ever more rarely.
        if program.reads.bit_count() == 1 and snapshot.is_complete and not snapshot.arrays:
            self._add_guard(
                program, guards.guard_for((args, kwargs), skeleton, arrays, program.fixed)
            )
        if type(result) is not Outputs:
            return result
        arguments.update(skeleton, arrays, objects, result.changed)
        return program.result(result)

    def _known(self, key: int) -> _Numbers:
        """A hash serves as the key, since it keeps no object alive and each trace is checked."""
        with self._lock:
            if key not in self._numbers and len(self._numbers) >= _MOST_PROGRAMS:
                del self._numbers[next(iter(self._numbers))]
            return self._numbers.setdefault(key, _Numbers())

    def _add_guard(self, program: Program, guard: Guard | None) -> None:
        if guard and not program.is_fragile:
            self._guarded = [(guard, program), *self._guarded[: _MOST_GUARDS - 1]]
            self.plain = program if program.takes_unread else self.plain

    def _count(self, skeleton: Skeleton, snapshot: Snapshot) -> None:
        if self._has_warned:
            return
        alike = hash((skeleton.form, tuple(map(type, snapshot.key))))
        self._counts[alike] += 1
        if self._counts[alike] == _PROGRAMS_BEFORE_WARNING:
            self._has_warned = True
            warnings.warn(
                f"accelerate: {self._name} has been compiled for {_PROGRAMS_BEFORE_WARNING} values "
                "of its arguments, and each new value will compile again. A Python number stays "
                "in the signature if the function needs its value, as for a shape or an `if`, or "
                "if it is in a static field or in an object that is no pytree. Pass what changes "
                "as an array, and branch on it with jnp.where or lax.cond.",
                stacklevel=5,  # the caller of the accelerated function
            )

    def _keep(self, key: Any, program: Program) -> None:
        """Also drops the oldest program, and those that hold arrays which their objects lost."""
        new = program.snapshot
        # A tracer of a transformation around us must not outlive it in a program's constants.
        if not new.is_complete or new.tracers:
            return
        with self._lock:
            self._drop(key)
            for other, old in list(self._programs.items()) if new.arrays else ():
                if old.snapshot.arrays and new.supersedes(old.snapshot):
                    self._drop(other)
            if len(self._programs) >= _MOST_PROGRAMS:
                self._drop(next(iter(self._programs)))
            self._programs[key] = program

    def _drop(self, key: Any) -> None:
        if program := self._programs.pop(key, None):
            self._guarded = [entry for entry in self._guarded if entry[1] is not program]
            self.plain = None if self.plain is program else self.plain


def _sort_changed(
    known: _Numbers, numbers: dict[int, Any], trace: Callable[[set[int]], Any]
) -> None:
    """Finds which of the numbers that have changed can be traced, trying them all at once first."""
    unsettled = sorted(numbers.keys() - known.traced - known.needed)
    known.first = numbers | known.first
    groups = [[i for i in unsettled if repr(numbers[i]) != repr(known.first[i])]]
    while groups and (group := groups.pop()):
        try:
            trace(known.traced | set(group))
            known.traced.update(group)
        except NeedsValue:
            if len(group) == 1:
                known.needed.update(group)
            else:
                groups += group[: len(group) // 2], group[len(group) // 2 :]

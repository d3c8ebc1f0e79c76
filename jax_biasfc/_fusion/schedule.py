"""The steps of a chain, and the rules for which step may take a piece of work."""

import collections
import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple

from jax_biasfc._fusion import cost, operations
from jax_biasfc._fusion.operations import Operation, Translation
from jax_biasfc._fusion.strided import Storage, Strided

_REGISTERS = 160  # as in cpp/row_program.h
# Results that are computed side by side all exist at once.
_SIDE_BY_SIDE_BYTES = 1 << 20


@dataclasses.dataclass
class Rows:
    """A row program. Each instruction has a register of its own, numbered by its position."""

    shape: tuple[int, ...]  # with no axis of size 1
    reduces: bool = False
    instructions: dict[tuple[Any, ...], int] = dataclasses.field(default_factory=dict)
    # The registers whose values these arrays get. Only those that something reads are stored.
    stores: dict[Strided, int] = dataclasses.field(default_factory=dict)

    def emit(self, operation: Operation, *arguments: Any) -> int:
        return self.instructions.setdefault((operation, *arguments), len(self.instructions))

    def fitted(self, array: Strided) -> Strided:
        """The array in this program's shape. One with an entry for each row repeats along it."""
        array = array.squeezed()
        return array if array.shape == self.shape else array.broadcast(self.shape)

    @property
    def loads(self) -> list[Strided]:
        return [key[1] for key in self.instructions if key[0] is Operation.LOAD]

    def has_room_for(self, operands: int) -> bool:
        return len(self.instructions) + operands + operations.LONGEST <= _REGISTERS


@dataclasses.dataclass
class Call:
    target: str
    operands: Sequence[Strided | None]  # `None` is absent
    results: Sequence[Strided]
    attributes: dict[str, Any]


@dataclasses.dataclass
class Product:
    """`out = addend + x . w`. Each array has two axes of groups, and then those of its matrix."""

    x: Strided
    w: Strided
    out: Strided
    addend: Strided | None

    target: ClassVar[str] = "product"

    @property
    def operands(self) -> list[Strided | None]:
        return [self.x, self.w, self.addend]

    @property
    def results(self) -> list[Strided]:
        return [self.out]


class LoopStart(NamedTuple):
    counter: Strided
    rounds: int
    is_reversed: bool


class LoopEnd(NamedTuple):
    start: int


# The calls and products of a list run side by side.
Step = Rows | list[Call | Product] | LoopStart | LoopEnd


def arrays_of(step: Step) -> list[Strided]:
    """All that it reads or writes."""
    arrays: list[Strided] = [step.counter] if isinstance(step, LoopStart) else []
    if isinstance(step, Rows):
        arrays = [*step.loads, *step.stores]
    elif isinstance(step, list):
        arrays = [a for call in step for a in (*call.operands, *call.results) if a is not None]
    return [*arrays, *(start.scalar for array in arrays for start in array.starts)]


class Schedule:
    def __init__(self) -> None:
        self.steps: list[Step] = []
        self._readers: dict[Storage, int] = {}  # for each `x`, the last step of calls that reads it
        self._last_calls = -1
        self._result_bytes = collections.Counter[int]()  # of each step of calls
        self._floor = -1  # No work may join a step up to this one: it starts or ends a loop.

    def _note_read(self, array: Strided, number: int) -> None:
        array.storage.last_read = max(array.storage.last_read, number)
        self._note_starts(array, number)

    def _note_starts(self, array: Strided, number: int) -> None:
        for start in array.starts:
            self._note_read(start.scalar, number)

    def _note_write(self, array: Strided, number: int) -> None:
        storage = array.storage
        is_first = storage.last_write < 0 or number < storage.first_write
        storage.first_write = number if is_first else storage.first_write
        storage.last_write = max(storage.last_write, number)
        self._note_starts(array, number)

    def _rows_for(
        self, operands: Sequence[Strided], result: Strided, after: int, reduces: bool
    ) -> int:
        """The step that computes the last of the operands, or else the last step, or a new one."""
        shape = operands[0].squeezed().shape
        ready = max(array.storage.last_write for array in operands)
        if not cost.is_small(math.prod(shape)):  # `placement` has put it where it is needed.
            after = max(after, self._last_calls)
        for number in (ready, len(self.steps) - 1):
            if number <= after or not isinstance(step := self.steps[number], Rows):
                continue
            is_per_row = step.reduces and not reduces and shape == step.shape[:-1]
            if (
                (shape == step.shape or is_per_row)
                and step.has_room_for(len(operands))
                and all(
                    array.storage.last_write < number or step.fitted(array) in step.stores
                    for array in operands
                )
                # A program may overwrite only the very entries that it has loaded.
                and all(
                    array.storage is not result.storage or array == step.fitted(result)
                    for array in (step.loads if result.storage.last_read == number else ())
                )
            ):
                return number
        self.steps.append(Rows(shape))
        return len(self.steps) - 1

    def compute(
        self,
        translation: Translation,
        operands: Sequence[Strided],
        result: Strided,
        *,
        overwrites: bool = False,
        reduces: bool = False,
    ) -> None:
        """The operands have one shape. So has the result, but for the last axis if it `reduces`."""
        starts = [start.scalar for array in (*operands, result) for start in array.starts]
        after = max((self._floor, *(scalar.storage.last_write for scalar in starts)))
        if overwrites:
            is_in_place = result.is_whole and result.shape == operands[0].shape
            after = max(after, result.storage.last_read - is_in_place, result.storage.last_write)
        step = self.steps[number := self._rows_for(operands, result, after, reduces)]
        assert isinstance(step, Rows)
        step.reduces |= reduces
        registers = map(functools.partial(self._register, step, number), operands)
        step.stores[step.fitted(result)] = translation(step.emit, *registers)
        self._note_write(result, number)

    def _register(self, step: Rows, number: int, array: Strided) -> int:
        array, given = step.fitted(array), array.storage.given
        if array in step.stores:
            return step.stores[array]
        if given is not None and given.is_literal:
            return operations.constant(step.emit, given.constant, given.aval.dtype)
        self._note_read(array, number)
        return step.emit(Operation.LOAD, array)

    def call(self, call: Call | Product) -> None:
        """Products run side by side where they can, so that threads wait for each other once."""
        operands = [array for array in call.operands if array is not None]
        starts = [start.scalar for array in (*operands, *call.results) for start in array.starts]
        after = max(
            self._floor,
            *(array.storage.last_write for array in (*operands, *starts, *call.results)),
            *(array.storage.last_read for array in call.results),
        )
        x = operands[0].storage
        earlier = (self._readers.get(x, -1), self._last_calls)
        size = sum(array.size * array.storage.dtype.itemsize for array in call.results)
        room = _SIDE_BY_SIDE_BYTES - size
        number = next((n for n in earlier if n > after and self._result_bytes[n] <= room), None)
        if number is None:
            number = self._last_calls = len(self.steps)
            self.steps.append([])
        calls = self.steps[number]
        assert isinstance(calls, list)
        calls.append(call)
        self._readers[x] = number
        self._result_bytes[number] += size
        for array in operands:
            self._note_read(array, number)
        for array in call.results:
            self._note_write(array, number)
            self._note_read(array, number)  # A call cannot skip a result that goes unused.

    def start_loop(self, start: LoopStart) -> int:
        self._floor = len(self.steps)
        self.steps.append(start)
        self._note_write(start.counter, self._floor)
        return self._floor

    def end_loop(self, start: int, kept: Sequence[Strided]) -> None:
        """What the loop reads from before it, and what is `kept`, must last through all rounds."""
        end = self._floor = len(self.steps)
        used = {array.storage for step in self.steps[start:] for array in arrays_of(step)}
        for storage in used:
            if storage.first_write <= start and storage.last_read >= start:
                storage.last_read = end
        for array in (*kept, *arrays_of(self.steps[start])):
            self._note_write(array, start)
            self._note_write(array, end)
            self._note_read(array, end)
        self.steps.append(LoopEnd(start))

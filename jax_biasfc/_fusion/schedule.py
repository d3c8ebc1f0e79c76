"""The steps of a chain, and the rules for which step may take a piece of work."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

from jax_biasfc._fusion import operations
from jax_biasfc._fusion.operations import Operation, Translation
from jax_biasfc._fusion.strided import Strided

_REGISTERS = 64  # as in cpp/row_program.h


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

    def has_room_for(self, operands: int) -> bool:
        return len(self.instructions) + operands + operations.LONGEST <= _REGISTERS


@dataclasses.dataclass
class Call:
    target: str
    operands: Sequence[Strided | None]  # `None` is absent
    results: Sequence[Strided]
    attributes: dict[str, Any]


class Schedule:
    def __init__(self) -> None:
        # A list of calls runs side by side.
        self.steps: list[Rows | list[Call]] = []
        self._readers: dict[Any, int] = {}  # for each `x`, the last step of calls that reads it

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

    def _rows_for(self, operands: Sequence[Strided], after: int, reduces: bool) -> int:
        """The step that computes the last of the operands, or else the last step, or a new one."""
        shape = operands[0].squeezed().shape
        ready = max(array.storage.last_write for array in operands)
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
        after = max((scalar.storage.last_write for scalar in starts), default=-1)
        if overwrites:
            after = max(after, result.storage.last_read, result.storage.last_write)
        step = self.steps[number := self._rows_for(operands, after, reduces)]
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

    def call(self, call: Call) -> None:
        """Products of one `x` run side by side, so that threads wait for each other once."""
        operands = [array for array in call.operands if array is not None]
        needed = [*operands, *(start.scalar for array in operands for start in array.starts)]
        ready, x = max(array.storage.last_write for array in needed), operands[0].storage
        number = self._readers.get(x, -1)
        if number <= ready or call.results[0].storage is x:
            number = self._readers[x] = len(self.steps)
            self.steps.append([])
        calls = self.steps[number]
        assert isinstance(calls, list)
        calls.append(call)
        for array in operands:
            self._note_read(array, number)
        for array in call.results:
            self._note_write(array, number)
            self._note_read(array, number)  # A call cannot skip a result that goes unused.

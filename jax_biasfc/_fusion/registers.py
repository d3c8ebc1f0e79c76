"""Turns a row program's numbered values into instructions on few registers, which stay in L1."""

import collections
from collections.abc import Sequence
from typing import Any

from jax_biasfc._fusion.operations import Operation
from jax_biasfc._fusion.schedule import Rows
from jax_biasfc._fusion.strided import Strided

_Instruction = tuple[Any, ...]  # an operation and its arguments


def _reads(instruction: _Instruction) -> tuple[int, ...]:
    return instruction[1:] if instruction[0] > Operation.LOAD else ()


def _needed(numbered: dict[int, _Instruction], stored: Sequence[int]) -> dict[int, _Instruction]:
    wanted = set(stored)
    for number in reversed(numbered):
        wanted.update(_reads(numbered[number]) if number in wanted else ())
    return {number: instruction for number, instruction in numbered.items() if number in wanted}


def _contracted(
    numbered: dict[int, _Instruction], stored: Sequence[int]
) -> dict[int, _Instruction]:
    """A product that only one sum reads joins that sum, as it does in XLA."""
    uses = collections.Counter([*stored, *(v for i in numbered.values() for v in _reads(i))])
    for number, (operation, *terms) in numbered.items():
        for term, other in (terms, terms[::-1]) if operation is Operation.ADD else ():
            if uses[term] == 1 and numbered[term][0] is Operation.MULTIPLY:
                numbered[number] = (Operation.MULTIPLY_ADD, *numbered[term][1:], other)
    return _needed(numbered, stored)


def allocate(step: Rows, stores: Sequence[Strided]) -> tuple[list[Strided], list[list[int]]]:
    """The arrays that it loads, and its instructions. Accesses number the loads, then `stores`."""
    stored = [step.stores[array] for array in stores]
    numbered = _contracted(_needed(dict(enumerate(step.instructions)), stored), stored)
    loads = {key[1]: number for number, key in numbered.items() if key[0] is Operation.LOAD}
    last_read = {value: number for number, key in numbered.items() for value in _reads(key)}
    # A register that has been loaded may be the array itself. So a store to that array waits for
    # the register's last use. If that is another store, which may wait too, it takes a copy.
    copied = {loads[array] for array in stores if array in loads}.intersection(stored)
    waiting = collections.defaultdict(list)
    for access, (array, value) in enumerate(zip(stores, stored, strict=True), len(loads)):
        old = loads.get(array, value)
        waiting[max(value, old if old in copied else last_read.get(old, value))].append(access)
    for number, accesses in waiting.items():
        for value in (stored[access - len(loads)] for access in accesses):
            last_read[value] = max(last_read.get(value, number), number)

    free, register = list(range(len(numbered) + 1))[::-1], dict[int, int]()
    accesses_of = {array: access for access, array in enumerate(loads)}
    program: list[list[int]] = []
    for number, (operation, *arguments) in numbered.items():
        reads = _reads(numbered[number])
        if operation is Operation.LOAD:
            arguments = [accesses_of[arguments[0]]]
        register[number] = free.pop()
        program.append([operation, register[number], *([register[v] for v in reads] or arguments)])
        if number in copied:
            loaded, register[number] = register[number], free.pop()
            program.append([Operation.OR, register[number], loaded, loaded])
            free.append(loaded)
        values = [stored[access - len(loads)] for access in waiting[number]]
        program += [
            [Operation.STORE, a, register[v]] for a, v in zip(waiting[number], values, strict=True)
        ]
        free += [register[v] for v in sorted({*reads, *values}) if last_read[v] == number]
    return list(loads), program

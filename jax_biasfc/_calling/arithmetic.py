"""Carries out what Python's operators and JAX's indexing do to traced numbers.

Python's ints never overflow, and JAX's wrap around. A function that is right for the first values
of a step count may thus be wrong for later ones, so its arithmetic is recorded, to be repeated.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

RESHAPING = frozenset({"convert_element_type", "broadcast_in_dim", "reshape", "squeeze"})
# JAX computes `2**n` with logical shifts. They are left out, so that such an `n` is never traced:
# Python gives a float for a negative one.
OPERATIONS: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(RESHAPING, np.array),
    **{"add": np.add, "sub": np.subtract, "mul": np.multiply, "div": np.divide, "rem": np.fmod},
    **{"neg": np.negative, "abs": np.abs, "sign": np.sign, "round": np.round, "pow": np.power},
    **{"lt": np.less, "le": np.less_equal, "gt": np.greater, "ge": np.greater_equal},
    **{"eq": np.equal, "ne": np.not_equal, "max": np.maximum, "min": np.minimum},
    **{"and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor, "not": np.invert},
    **{"shift_left": np.left_shift, "shift_right_arithmetic": np.right_shift},
    "select_n": lambda which, *cases: cases[int(which)],
}
# The operations that overflow on everyday values, for float64 operands.
_GROWING: dict[str, Callable[..., Any]] = {
    "mul": np.multiply,
    "pow": np.power,
    "shift_left": lambda a, b: a * 2**b,
}


class Number(NamedTuple):
    value: Any  # a NumPy scalar
    step: int | None = None  # the one that computed it, if it depends on the arguments


class _Step(NamedTuple):
    kind: str  # an operation, or "argument"
    dtype: Any
    operands: tuple[Any, ...]  # `Number`s, or the argument's position and Python type

    def compute(self, values: Sequence[Any]) -> Any:
        return np.array(OPERATIONS[self.kind](*values)).astype(self.dtype)[()]

    def may_overflow(self) -> bool:
        return self.kind in _GROWING and self.dtype.kind == "i"


class Arithmetic:
    """The operations of one trace that depend on its numbers."""

    def __init__(self) -> None:
        self._steps: list[_Step] = []

    def argument(self, position: int, value: int | float, dtype: Any) -> Number:
        self._steps.append(_Step("argument", dtype, (position, type(value))))
        return Number(np.array(value, dtype)[()], len(self._steps) - 1)

    def apply(self, kind: str, operands: Sequence[Number], dtype: Any) -> Number:
        step = _Step(kind, dtype, tuple(operands))
        value = step.compute([operand.value for operand in operands])
        if all(operand.step is None for operand in operands):
            return Number(value)
        self._steps.append(step)
        return Number(value, len(self._steps) - 1)

    def risks(self, positions: Mapping[int, int]) -> "Risks":
        """What may overflow and what leads to it, with the arguments at their new `positions`."""
        kept = {i for i, step in enumerate(self._steps) if step.may_overflow()}
        found = []
        operands: tuple[Any, ...]
        for i, step in reversed(list(enumerate(self._steps))):
            if i not in kept:
                continue
            if step.kind == "argument":
                operands = positions[step.operands[0]], step.operands[1]
            else:
                kept.update(o.step for o in step.operands if o.step is not None)
                operands = tuple(o if o.step is None else Number(0, o.step) for o in step.operands)
            found.append((i, step._replace(operands=operands)))
        return tuple(reversed(found))


Risks = tuple[tuple[int, _Step], ...]  # equal for equal arithmetic, whatever the values were


@np.errstate(all="ignore")
def overflows(risks: Risks, arguments: Sequence[Any]) -> bool:
    """Whether an int wraps around. An argument that is an array would in plain Python too."""
    known: dict[int, Any] = {}
    for i, step in risks:
        if step.kind == "argument":
            position, kind = step.operands
            if type(arguments[position]) is kind:
                known[i] = np.array(arguments[position]).astype(step.dtype)[()]
        elif all(operand.step is None or operand.step in known for operand in step.operands):
            values = [known.get(operand.step, operand.value) for operand in step.operands]
            known[i] = step.compute(values)
            if step.may_overflow() and not math.isclose(
                known[i], _GROWING[step.kind](*map(np.float64, values))
            ):
                return True
    return False

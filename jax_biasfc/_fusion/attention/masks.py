"""Turns what a program does to its scores into the kernel's steps, which cpp/attention.h defines.

A mask or a bias that compares positions becomes short arrays for the rows and for the keys. Any
other is passed as an array, with no more axes than it varies along.
"""

import enum
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from jax_biasfc._base.dtypes import FLOAT32, INT32
from jax_biasfc._fusion.attention import expressions
from jax_biasfc._fusion.attention.expressions import (
    BOOL,
    CONVERT,
    Constant,
    Expression,
    Operation,
    apply,
    operands_of,
)
from jax_biasfc._fusion.attention.layouts import Leaf, Run
from jax_biasfc._fusion.attention.softmax import (
    FLOATS,
    Add,
    Change,
    Multiply,
    Replace,
    Scale,
    Tanh,
    reciprocal,
)

_MOST_TESTS = 6  # A mask with more is passed as an array.
_ABSORBING = -1e30  # To add a score or a bias to this leaves it as it is.
_LOWEST, _HIGHEST = Constant(-(2**31), INT32), Constant(2**31 - 1, INT32)
_MIRRORED = {"lt": "gt", "le": "ge", "gt": "lt", "ge": "le", "eq": "eq", "ne": "ne"}


class Kind(enum.IntEnum):
    SCALE, TANH, ADD, MULTIPLY, ADD_DISTANCE, ADD_ABS_DISTANCE, REPLACE_HIDDEN = range(7)
    ADD_TO_HIDDEN = 7


class Test(NamedTuple):
    array: Expression
    low: Expression | None = None
    high: Expression | None = None
    is_negated: bool = False


Condition = tuple[tuple[Test, ...], ...]  # Some test of each tuple must pass.


class Step(NamedTuple):
    kind: Kind
    value: float = 0.0
    array: Expression | None = None
    origin: Expression | None = None
    slope: Expression | None = None
    condition: Condition = ()

    @property
    def tested(self) -> list[Expression]:
        return [e for tests in self.condition for t in tests for e in (t.array, t.low, t.high) if e]

    @property
    def sides(self) -> list[Expression]:
        return [*filter(None, (self.array, self.origin, self.slope)), *self.tested]


class _Choice(NamedTuple):
    """An array that has only two values. A constant has no condition."""

    condition: Condition
    if_so: Any
    if_not: Any

    def where(self, is_so: bool) -> Condition | None:
        """`None` if that takes too many tests."""
        if is_so:
            return self.condition
        if sum(map(len, self.condition)) > _MOST_TESTS:
            return None
        picks = itertools.product(*self.condition)
        return tuple(tuple(t._replace(is_negated=not t.is_negated) for t in pick) for pick in picks)


def _combined(operation: Operation, choices: Sequence[_Choice]) -> _Choice | None:
    """From its truth table, if all lines of that but one have the same result."""
    varying = [i for i, choice in enumerate(choices) if choice.condition]
    table = {}
    for line in itertools.product((True, False), repeat=len(varying)):
        is_so = dict(zip(varying, line, strict=True))
        given = (c.if_so if is_so.get(i, True) else c.if_not for i, c in enumerate(choices))
        operands = map(Constant, given, (operand.dtype for operand in operation.operands))
        table[line] = apply(operation.kind, operation.dtype, *operands).value  # type: ignore[union-attr]
    if len(set(table.values())) == 1:
        return _Choice((), *[table.popitem()[1]] * 2)
    for line, result in table.items():
        others = {other for key, other in table.items() if key != line}
        conditions = [choices[i].where(is_so) for i, is_so in zip(varying, line, strict=True)]
        if len(others) == 1 and None not in conditions:
            every = dict.fromkeys(tests for condition in conditions for tests in condition or ())
            return _Choice(tuple(every), result, others.pop())
    return None


class Lowering:
    def __init__(self, rows: Sequence[Run], keys: Sequence[Run]) -> None:
        self._rows, self._keys = rows, keys

    def steps(self, changes: Iterable[Change]) -> list[Step]:
        found: list[Step] = []
        for change in changes:
            match change:
                case Scale(factor) if found and found[-1].kind in (Kind.SCALE, Kind.TANH):
                    found[-1] = found[-1]._replace(value=found[-1].value * factor)
                case Scale(factor):
                    found.append(Step(Kind.SCALE, factor))
                case Tanh():
                    found.append(Step(Kind.TANH, 1.0))
                case Multiply(factor):
                    found.append(Step(Kind.MULTIPLY, array=factor))
                case Add(bias):
                    found += self._added(bias)
                case Replace(mask, keeps, fill):
                    found += self._replaced(mask, keeps, fill)
        return found

    def _by_row(self, expression: Expression) -> bool:
        return not expressions.varies(expression, self._keys)

    def _by_key(self, expression: Expression) -> bool:
        return not expressions.varies(expression, self._rows)

    def _terms(self, expression: Expression, sign: int = 1) -> Iterator[tuple[int, Expression]]:
        """Takes a sum apart, as far as it varies along the keys."""
        operands = operands_of(expression, "add", "sub", "neg")
        if not operands or self._by_row(expression):
            yield sign, expression
        for i, operand in enumerate(() if self._by_row(expression) else operands):
            is_negated = i == len(operands) - 1 and not operands_of(expression, "add")
            yield from self._terms(operand, -sign if is_negated else sign)

    def _difference(self, expression: Expression) -> tuple[int, Expression, Expression] | None:
        """It as `sign * (key - origin)`, where one varies by key and the other by row."""
        terms, dtype = list(self._terms(expression)), expression.dtype
        of_keys = [(sign, term) for sign, term in terms if not self._by_row(term)]
        if len(of_keys) != 1 or not self._by_key(of_keys[0][1]):
            return None
        ((own, key),), origin = of_keys, None
        for sign, term in terms:
            if term is not key and origin is None:
                origin = apply("neg", dtype, term) if sign == own else term
            elif term is not key and origin is not None:
                origin = apply("sub" if sign == own else "add", dtype, origin, term)
        return own, key, origin or Constant(0, dtype)

    def _range(self, kind: str, left: Expression, bound: Expression) -> _Choice | None:
        """For a comparison of int32 with a bound that does not vary along the keys."""
        if (inner := operands_of(left, "abs")) and kind not in ("eq", "ne"):
            is_within = kind in ("lt", "le")
            below = "le" if kind in ("le", "gt") else "lt"
            limits = (below, bound), (_MIRRORED[below], apply("neg", INT32, bound))
            upper, lower = (self._range(which, inner[0], limit) for which, limit in limits)
            if upper is None or lower is None:
                return None
            return _Choice(upper.condition + lower.condition, is_within, not is_within)
        if (found := self._difference(left)) is None:
            return None
        (sign, key, origin), is_negated = found, kind in ("lt", "gt", "ne")
        low = _LOWEST if kind in ("le", "gt") else bound
        high = _HIGHEST if kind in ("ge", "lt") else bound
        # The kernel's ranges wrap around as these sums do, so this is exact for all integers.
        if sign < 0:
            low, high = (apply("sub", INT32, origin, end) for end in (high, low))
        elif origin != Constant(0, INT32):
            low, high = (apply("add", INT32, origin, end) for end in (low, high))
        return _Choice(((Test(key, low, high, is_negated),),), True, False)

    def _choice(self, expression: Expression) -> _Choice | None:
        if isinstance(expression, Constant):
            return _Choice((), expression.value, expression.value)
        found, is_test = None, expression.dtype == BOOL
        if isinstance(expression, Operation) and not (is_test and self._by_row(expression)):
            kind, operands = expression.kind, expression.operands
            choices = list(map(self._choice, operands))
            if all(choices):
                found = _combined(expression, choices)  # type: ignore[arg-type]
            elif kind in _MIRRORED and operands[0].dtype == INT32:
                if self._by_row(operands[1]):
                    found = self._range(kind, *operands)
                elif self._by_row(operands[0]):
                    found = self._range(_MIRRORED[kind], *operands[::-1])
        if found and sum(map(len, found.condition)) <= _MOST_TESTS:
            return found
        return _Choice(((Test(expression),),), True, False) if is_test else None

    def _condition(self, mask: Expression, keeps: bool) -> Condition:
        """Where a boolean array is `keeps`. With no tests, that is everywhere."""
        choice = self._choice(mask)
        assert choice is not None
        if choice.condition:
            condition = choice.where(choice.if_so == keeps)
            if condition and sum(map(len, condition)) <= _MOST_TESTS:
                return condition
        elif choice.if_so == keeps:
            return ()
        return ((Test(mask, is_negated=not keeps),),)

    def _replaced(self, mask: Expression, keeps: bool, fill: float) -> list[Step]:
        condition = self._condition(mask, keeps)
        return [Step(Kind.REPLACE_HIDDEN, fill, condition=condition)] * bool(condition)

    def _factors(self, expression: Expression) -> list[Expression]:
        if self._by_row(expression):
            return [expression]
        if operands := operands_of(expression, "neg"):
            return [Constant(-1.0, FLOAT32), *self._factors(operands[0])]
        if (operands := operands_of(expression, "div")) and self._by_row(operands[1]):
            return [reciprocal(operands[1]), *self._factors(operands[0])]
        operands = operands_of(expression, "mul")
        return [f for operand in operands for f in self._factors(operand)] or [expression]

    def _distance(self, bias: Expression) -> Step | None:
        """For a slope times a difference of positions, as in ALiBi."""
        if self._by_row(bias):
            return None
        factors = self._factors(bias)
        varying, *others = [factor for factor in factors if not self._by_row(factor)]
        slope: Expression = Constant(1.0, FLOAT32)
        for factor in filter(self._by_row, factors):
            slope = apply("mul", FLOAT32, slope, factor)
        is_abs = False
        while inner := operands_of(varying, "abs", "neg", CONVERT):
            if inner[0].dtype not in (INT32, FLOAT32):
                break
            if operands_of(varying, "neg") and not is_abs:
                slope = apply("neg", FLOAT32, slope)
            is_abs, varying = is_abs or bool(operands_of(varying, "abs")), inner[0]
        if others or (found := self._difference(varying)) is None:
            return None
        sign, key, origin = found
        if self._by_key(bias) and not (isinstance(key, Leaf) and key.root is None):
            return None  # It is small as it is, and it may be a mask.
        slope = slope if sign > 0 or is_abs else apply("neg", FLOAT32, slope)
        return Step(Kind.ADD_ABS_DISTANCE if is_abs else Kind.ADD_DISTANCE, 0.0, key, origin, slope)

    def _added(self, bias: Expression) -> list[Step]:
        if (choice := self._choice(bias)) and choice.if_so == choice.if_not == 0:
            return []
        if choice and choice.condition and 0 in (choice.if_so, choice.if_not):
            condition = choice.where(choice.if_so == 0)
            if condition and sum(map(len, condition)) <= _MOST_TESTS:
                return [Step(Kind.ADD_TO_HIDDEN, choice.if_so + choice.if_not, condition=condition)]
        if self._by_row(bias):
            return [Step(Kind.ADD, array=bias)]
        operands = operands_of(bias, "select_n") if bias.dtype == FLOAT32 else ()
        for side, fill in enumerate(operands[1:]):
            is_mask = isinstance(fill, Constant) and fill.value <= _ABSORBING
            if is_mask and (distance := self._distance(operands[2 - side])):
                hidden = self._replaced(operands[0], side == 0, fill.value)  # type: ignore[union-attr]
                return [distance, *(step._replace(kind=Kind.ADD_TO_HIDDEN) for step in hidden)]
        operands = operands_of(bias, CONVERT) if bias.dtype == FLOAT32 else ()
        if operands and operands[0].dtype in FLOATS:
            return self._added(operands[0])
        if operands := operands_of(bias, "add"):
            steps = [step for operand in operands for step in self._added(operand)]
            # Terms that are there to cancel, as in `mask * 1e9 + -1e9`, would round a score away
            # if they were added to it in turn.
            may_cancel = any(self._by_row(term) and self._by_key(term) for term in operands)
            may_cancel |= any(step.value > 0 for step in steps)
            is_small = sum(step.kind is Kind.ADD for step in steps) > 1 and self._by_key(bias)
            if not may_cancel and not is_small:
                return steps
        distance = self._distance(bias) if bias.dtype == FLOAT32 else None
        return [distance or Step(Kind.ADD, array=bias)]

"""Writes what is computed from a softmax as a polynomial, so that equal values compare equal.

JAX has two rules for the derivative of a softmax, each version orders their terms in its own way,
and a program may not stop the gradient of the maximum. All come to the same polynomial.
"""

import collections
import itertools
import math
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from jax_biasfc._fusion.attention import expressions, softmax
from jax_biasfc._fusion.attention.expressions import Constant, Expression, Operation, Reader
from jax_biasfc._fusion.attention.layouts import Leaf, Place, Run
from jax_biasfc._fusion.attention.softmax import (
    Add,
    Change,
    Multiply,
    Replace,
    Scale,
    Softmax,
    Tanh,
)
from jax_biasfc._fusion.graph import Value

Term = frozenset[tuple[Any, int]]  # factors, and their powers
Polynomial = dict[Term, float]

# The factors. A `Multiply`, a `Tanh`, and a `Replace` by zero stand for what they multiply by.
EXP, TOTAL = "e^(score - largest)", "the sum of those in a row"


class Product(NamedTuple):
    """Another product with a result for each score. In a backward pass it is d_out . v."""

    leaf: Leaf


class RowSum(NamedTuple):
    term: Term


def factor(which: Any, power: int = 1) -> Polynomial:
    return {frozenset([(which, power)]): 1.0}


def _collected(terms: Iterable[tuple[Term, float]]) -> Polynomial:
    sums: Polynomial = collections.defaultdict(float)
    for term, coefficient in terms:
        sums[term] += coefficient
    return {term: coefficient for term, coefficient in sums.items() if coefficient}


def _joined(a: Term, b: Term) -> Term:
    powers = collections.Counter(dict(a))
    powers.update(dict(b))
    return frozenset((f, 1 if isinstance(f, Replace) else n) for f, n in powers.items() if n)


def times(*polynomials: Polynomial) -> Polynomial:
    result: Polynomial = {frozenset(): 1.0}
    for other in polynomials:
        pairs = [(_joined(a, b), x * y) for a, x in result.items() for b, y in other.items()]
        result = _collected(pairs)
    return result


def plus(a: Polynomial, b: Polynomial, sign: float = 1.0) -> Polynomial:
    return _collected([*a.items(), *((term, sign * x) for term, x in b.items())])


def ratio(a: Polynomial, b: Polynomial) -> float | None:
    """The number that `b` must be multiplied by to give `a`, if there is one."""
    if not a or a.keys() != b.keys():
        return None
    first, *others = (a[term] / b[term] for term in a)
    return first if all(math.isclose(other, first, rel_tol=1e-6) for other in others) else None


def _power(base: Polynomial | None, exponent: float) -> Polynomial | None:
    if base is None or exponent not in range(-4, 5):
        return None
    if exponent < 0:
        if len(base) != 1 or any(f != TOTAL for term in base for f, _ in term):
            return None
        base = {frozenset((f, -n) for f, n in term): 1 / x for term, x in base.items()}
    return times(*[base] * abs(int(exponent)))


def _keeps_hidden(change: Change) -> bool:
    """Whether a score of -inf is still that afterwards."""
    if isinstance(change, Replace):
        return change.fill == -math.inf
    return change.factor > 0 if isinstance(change, Scale) else isinstance(change, Add)


class Algebra:
    def __init__(self, reader: Reader, found: Softmax, places: Mapping[Value, Place]) -> None:
        """`places` has the values that are computed from the scores, and are as large."""
        self._reader, self._softmax, self._places = reader, found, places
        self._sums: dict[Leaf, Polynomial | None] = {}
        # Where these hide a key, EXP is zero already.
        last = itertools.takewhile(_keeps_hidden, reversed(found.changes))
        masks = (change for change in last if isinstance(change, Replace))
        self._implied = {(mask._replace(fill=0.0), 1) for mask in masks}

    def of(self, value: Value) -> Polynomial | None:
        """`None` if it is no polynomial in our factors."""
        if value not in self._places:
            return None
        size = self._softmax.size
        return self._of(self._reader.expression(value, self._places[value], scores=size))

    def slope(self) -> Polynomial:
        """The derivative of the scores by q . k."""
        slopes: list[Polynomial] = []
        for change in self._softmax.changes:
            if isinstance(change, Scale):
                slopes.append({frozenset(): change.factor})
            elif isinstance(change, Tanh):
                slopes.append(plus(times(), factor(change, 2), -1))
            elif isinstance(change, Multiply | Replace):
                slopes.append(
                    factor(change._replace(fill=0.0) if type(change) is Replace else change)
                )
        return times(*slopes)

    def _is_given(self, expression: Expression) -> bool:
        """Whether it owes nothing to the scores, nor to their gradient."""
        return not any(
            softmax.is_dot(leaf, self._softmax.size)
            or (leaf.root and leaf.root.maker and self._is_from_scores(leaf.root.maker.operands))
            for leaf in expressions.leaves(expression)
        )

    def _is_from_scores(self, values: Iterable[Value]) -> bool:
        return any(value in self._places for value in values)

    def _of(self, expression: Expression) -> Polynomial | None:
        if isinstance(expression, Constant):
            return _collected([(frozenset(), float(expression.value))])
        if self._is_given(expression):
            return factor(Multiply(expression))
        if isinstance(expression, Leaf):
            return self._of_leaf(expression)
        if expression.kind == "tanh":
            return factor(Tanh(expression))
        return self._of_operation(expression) if expression.dtype in softmax.FLOATS else None

    def _of_operation(self, operation: Operation) -> Polynomial | None:
        kind, operands = operation.kind, operation.operands
        if kind == "select_n":
            mask, if_not, if_so = operands[0], *map(self._of, operands[1:])
            kept = if_so if if_not == {} else if_not if if_so == {} else None
            is_known = kept is not None and self._is_given(mask)
            return times(kept or {}, factor(Replace(mask, if_not == {}, 0.0))) if is_known else None
        a = self._of(operands[0])
        if kind in (expressions.CONVERT, "neg"):
            return a if a is None or kind != "neg" else plus({}, a, -1)
        if kind == "pow" and isinstance(operands[1], Constant):
            return _power(a, operands[1].value)
        if kind == "div" and self._is_given(operands[1]):
            b = self._of(softmax.reciprocal(operands[1]))
        else:
            b = _power(self._of(operands[-1]), -1 if kind == "div" else 1)
        if kind in ("mul", "div") and {} in (a, b):
            return {}  # The gradient that goes through the maximum is zero, times its location.
        if a is None or b is None or kind not in ("mul", "div", "add", "sub"):
            return None
        return times(a, b) if kind in ("mul", "div") else plus(a, b, -1 if kind == "sub" else 1)

    def _of_leaf(self, leaf: Leaf) -> Polynomial | None:
        found = self._softmax
        if leaf == Leaf(found.exp, ((Run(found.size, 1), 1),)):
            return factor(EXP)
        if softmax.is_dot(leaf, found.size):
            return None if leaf.root is found.product.root else factor(Product(leaf))
        if leaf not in self._sums:
            self._sums[leaf] = self.row_sum(leaf)
        return self._sums[leaf]

    def row_sum(self, leaf: Leaf) -> Polynomial | None:
        """For a leaf that is a sum over the keys."""
        node = softmax.maker_of(leaf)
        if node.kind != "reduce_sum" or (terms := self.of(node.operands[0])) is None:
            return None
        if softmax.reduced(node, self._places[node.operands[0]]) != (self._softmax.keys, leaf):
            return None
        sums = []
        for term, coefficient in terms.items():
            by_row = frozenset((f, n) for f, n in term if f == TOTAL or isinstance(f, RowSum))
            is_total = term - by_row - self._implied == {(EXP, 1)}
            summed = TOTAL if is_total else RowSum(term - by_row)
            sums.append((_joined(by_row, frozenset([(summed, 1)])), coefficient))
        return _collected(sums)

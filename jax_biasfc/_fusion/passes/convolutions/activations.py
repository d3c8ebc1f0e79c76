"""Recognizes an activation, however its factors and terms are ordered."""

import dataclasses
import enum
import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from jax_biasfc._base import dtypes, equations
from jax_biasfc._fusion.graph import Node, Value
from jax_biasfc._fusion.passes.convolutions import calls

_MOST_NODES = 12  # No known activation takes more.


class Activation(enum.IntEnum):
    """In the order of `ImageActivation` in cpp/convolution.h."""

    NONE, RELU, RELU6, TANH_GELU, SILU, GELU, HARD_SWISH = range(7)


@dataclasses.dataclass(frozen=True)
class _Sum:
    """A sum of products, each with its coefficient. A factor is the text of a function of z."""

    terms: Mapping[tuple[str, ...], float]

    def __add__(self, other: "_Sum | float") -> "_Sum":
        more = _sum(other).terms
        return _Sum({**self.terms, **{k: self.terms.get(k, 0) + v for k, v in more.items()}})

    def __mul__(self, other: "_Sum | float") -> "_Sum":
        products = (
            _Sum({tuple(sorted(a + b)): u * v})
            for a, u in self.terms.items()
            for b, v in _sum(other).terms.items()
        )
        return functools.reduce(_Sum.__add__, products)

    def __str__(self) -> str:
        """A coefficient may be off by a rounding of float32. A bound or a shift may not."""
        terms = sorted(self.terms.items())
        return " + ".join(f"{c + 0.0:.{7 if k else 9}g} {' '.join(k)}" for k, c in terms)


def _sum(value: _Sum | float) -> _Sum:
    return value if isinstance(value, _Sum) else _Sum({(): value})


def _function(name: str, *arguments: _Sum | float) -> _Sum:
    """Those that take two arguments are symmetric."""
    return _Sum({(f"{name}({', '.join(sorted(str(_sum(a)) for a in arguments))})",): 1})


def _relu6(z: _Sum) -> _Sum:
    return _function("min", _function("max", z, 0), 6)


_Z = _Sum({("z",): 1})
_TANH = _function("tanh", (_Z + _Z * _Z * _Z * 0.044715) * math.sqrt(2 / math.pi))
_KNOWN = {
    str(_function("max", _Z, 0)): Activation.RELU,
    str(_relu6(_Z)): Activation.RELU6,
    str(_Z * (_TANH + 1) * 0.5): Activation.TANH_GELU,
    str(_Z * _function("logistic", _Z)): Activation.SILU,
    str(_Z * _function("erfc", _Z * -math.sqrt(0.5)) * 0.5): Activation.GELU,
    str(_Z * (_function("erf", _Z * math.sqrt(0.5)) + 1) * 0.5): Activation.GELU,
    str(_Z * _relu6(_Z + 3) * (1 / 6)): Activation.HARD_SWISH,
}


def _applied(node: Node, operands: Sequence[_Sum]) -> _Sum | None:
    a, b = operands[0], operands[-1]
    if max(len(operand.terms) for operand in operands) > 2:
        return None
    match node.kind:
        case "add":
            return a + b
        case "mul":
            return a * b
        case "neg":
            return a * -1
        case "div" if b.terms.keys() == {()} and b.terms[()]:
            return a * (1 / b.terms[()])
        case "integer_pow" if equations.exponent(node.eqn) == 3:
            return a * a * a
        case "clamp":
            return _function("min", _function("max", *operands[:2]), b)
        case "max" | "min" | "tanh" | "logistic" | "erf" | "erfc":
            return _function(node.kind, *operands)
    return None


class Found(NamedTuple):
    activation: Activation
    result: Value
    # Tests of z > 0, which can as well be made on the result. Then z need not be stored.
    signs: Sequence[Node] = ()


def _is_sign(node: Node | None, z: Value) -> bool:
    is_greater = node is not None and node.kind == "gt" and node.operands[0] is z
    return bool(node and is_greater and calls.number(node.operands[1]) == 0)


def after(z: Value, users: Mapping[Value, Sequence[Any]]) -> Found:
    """The longest activation of z of which nothing else needs a part."""
    found, known = Found(Activation.NONE, z), {z: _Z}
    parts: dict[Value, set[Node]] = {z: set()}  # the nodes that compute each value from z
    pending = list(users[z])
    while pending and len(known) <= _MOST_NODES:
        node = pending.pop(0)
        if node is None or len(node.results) != 1 or (result := node.results[0]) in known:
            continue
        given = [known[v] if v in known else calls.number(v) for v in node.operands]
        is_same = (result.aval.shape, result.aval.dtype) == (z.aval.shape, dtypes.FLOAT32)
        operands = [_sum(operand) for operand in given if operand is not None]
        if not is_same or len(operands) < len(given) or not (form := _applied(node, operands)):
            continue
        known[result] = form
        parts[result] = inside = {node}.union(*(parts.get(v, ()) for v in node.operands))
        pending += users[result]
        if (activation := _KNOWN.get(str(form))) is not None:
            hidden = [z, *(part.results[0] for part in inside if part is not node)]
            others = [user for value in hidden for user in users[value] if user not in inside]
            is_relu = activation is Activation.RELU
            if all(is_relu and _is_sign(user, z) for user in others):
                found = Found(activation, result, others)
    return found

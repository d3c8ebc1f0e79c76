"""The instructions of a row program, and JAX's elementwise primitives in terms of them."""

import enum
import functools
from collections.abc import Callable
from typing import Any

import numpy as np
from jax.extend.core import JaxprEqn

from jax_biasfc._base import dtypes, equations, jax_compat
from jax_biasfc._base.dtypes import DType


class Operation(enum.IntEnum):
    """In the order of cpp/row_program.h, which describes them."""

    CONSTANT, LOAD, STORE, SUM, LARGEST, ROUND_TO_BF16, ROUND_TO_F16, INT_TO_FLOAT = range(8)
    SQRT, RSQRT, EXP, LOGISTIC, TANH, ERF, ERFC, LOG, LOG1P, EXPM1, SIN, COS, FLOOR = range(8, 21)
    ADD, SUBTRACT, MULTIPLY, DIVIDE, POWER, MAX, MIN, LESS, LESS_OR_EQUAL, EQUAL = range(21, 31)
    INT_ADD, INT_SUBTRACT, INT_MULTIPLY, INT_MAX, INT_MIN = range(31, 36)
    INT_LESS, INT_LESS_OR_EQUAL, INT_EQUAL, AND, OR, XOR, SELECT, MULTIPLY_ADD = range(36, 44)


# `emit(operation, *registers)` adds an instruction, and returns the register of its result.
Emit = Callable[..., int]
# Takes an `Emit` and the operands' registers, and returns the result's.
Translation = Callable[..., int]
# No translation emits more instructions than this.
LONGEST = 10

FOLDS = {"reduce_sum": Operation.SUM, "reduce_max": Operation.LARGEST}
_ROUNDINGS = {
    dtypes.BFLOAT16: Operation.ROUND_TO_BF16,
    np.dtype(np.float16): Operation.ROUND_TO_F16,
}
_BOOL = np.dtype(bool)


def constant(emit: Emit, value: Any, dtype: DType = dtypes.INT32) -> int:
    word = np.asarray(value, dtype).astype(np.float32 if dtypes.is_float(dtype) else np.int32)
    return emit(Operation.CONSTANT, int(word.view(np.uint32)))


def rounded(emit: Emit, register: int, dtype: DType) -> int:
    """Registers hold float32, so a narrow float is rounded after each operation."""
    return emit(_ROUNDINGS[dtype], register) if dtype in _ROUNDINGS else register


def _one(operation: Operation) -> Translation:
    return lambda emit, *registers: emit(operation, *registers)


def _swapped(operation: Operation) -> Translation:
    return lambda emit, a, b: emit(operation, b, a)


def _with_bits(operation: Operation, bits: int) -> Translation:
    return lambda emit, a: emit(operation, a, constant(emit, bits))


product = _one(Operation.MULTIPLY)
_not, _abs = _with_bits(Operation.XOR, 1), _with_bits(Operation.AND, 2**31 - 1)


def _arithmetic(prefix: str) -> dict[str, Translation]:
    """What floats and integers both have."""
    names = ["ADD", "SUBTRACT", "MULTIPLY", "MAX", "MIN", "LESS", "LESS_OR_EQUAL", "EQUAL"]
    add, subtract, multiply, most, least, less, at_most, equal = (
        Operation[prefix + name] for name in names
    )
    plain = {"add": add, "add_any": add, "sub": subtract, "mul": multiply, "max": most}
    plain |= {"min": least, "lt": less, "le": at_most, "eq": equal}
    return {kind: _one(operation) for kind, operation in plain.items()} | {
        "gt": _swapped(less),
        "ge": _swapped(at_most),
        "ne": lambda emit, a, b: _not(emit, emit(equal, a, b)),
        "square": lambda emit, a: emit(multiply, a, a),
        "clamp": lambda emit, low, a, high: emit(least, emit(most, a, low), high),
    }


# Each of these takes as long as several additions do.
FUNCTIONS = (
    *("sqrt", "rsqrt", "exp", "logistic", "tanh", "erf", "erfc"),
    *("log", "log1p", "expm1", "sin", "cos", "floor"),
)
# A power is taken one entry at a time. That suits an optimizer's `decay ** step`.
_MOST_POWERS = 16
_BITWISE = {kind: _one(Operation[kind.upper()]) for kind in ("and", "or", "xor")}
_OF_FLOATS = _arithmetic("") | {kind: _one(Operation[kind.upper()]) for kind in FUNCTIONS}
_OF_FLOATS |= {
    "one_minus_square": lambda emit, a: emit(
        Operation.MULTIPLY,
        *(
            emit(op, constant(emit, 1, dtypes.FLOAT32), a)
            for op in (Operation.ADD, Operation.SUBTRACT)
        ),
    ),
    "div": _one(Operation.DIVIDE),
    "neg": _with_bits(Operation.XOR, -(2**31)),
    "abs": _abs,
    "is_finite": lambda emit, a: emit(
        Operation.LESS, _abs(emit, a), constant(emit, np.inf, dtypes.FLOAT32)
    ),
}
_OF_TYPE = dict.fromkeys((dtypes.FLOAT32, *dtypes.NARROW_FLOATS), _OF_FLOATS) | {
    dtypes.INT32: _arithmetic("INT_") | _BITWISE,
    _BOOL: _BITWISE | {"not": _not},
}


def _power(exponent: int, emit: Emit, base: int, *_: int) -> int:
    result = base
    for _factor in range(abs(exponent) - 1):
        result = emit(Operation.MULTIPLY, result, base)
    if exponent < 0:
        return emit(Operation.DIVIDE, constant(emit, 1, dtypes.FLOAT32), result)
    return result


def _power_of_integer(emit: Emit, base: int, exponent: int) -> int:
    """As a float, a large exponent is even. So the sign is the base's if the integer is odd."""
    size = emit(Operation.POWER, _abs(emit, base), emit(Operation.INT_TO_FLOAT, exponent))
    sign = emit(Operation.INT_MULTIPLY, exponent, constant(emit, -(2**31)))
    return emit(Operation.OR, size, emit(Operation.AND, base, sign))


def _conversion(old: DType, new: DType) -> Translation | None:
    """Floats become integers by rules of saturation that are left to XLA."""
    if dtypes.is_float(new) and not dtypes.is_float(old):
        return _one(Operation.INT_TO_FLOAT)
    if dtypes.is_float(new) or (new == dtypes.INT32 and not dtypes.is_float(old)):
        return lambda _, register: register
    if new == _BOOL and not dtypes.is_float(old):
        return lambda emit, a: _not(emit, emit(Operation.INT_EQUAL, a, constant(emit, 0)))
    return None


def _unrounded(eqn: JaxprEqn, kind: str) -> Translation | None:
    first, *others, result = (aval.dtype for aval in equations.avals_of(eqn))
    if kind == "convert_element_type":
        return _conversion(first, result)
    if kind == "copy":
        return lambda _, register: register
    if kind == "select_n":
        return _one(Operation.SELECT) if first == _BOOL and len(others) == 2 else None
    if kind in ("integer_pow", "pow") and dtypes.is_float(first):
        exponent = equations.exponent(eqn) or 0
        if exponent in (-2, -1, 1, 2, 3, 4):
            return functools.partial(_power, int(exponent))
        if kind == "integer_pow" or equations.avals_of(eqn)[-1].size > _MOST_POWERS:
            return None
        if dtypes.is_float(others[0]):
            return _one(Operation.POWER)
        return _power_of_integer if others[0] == dtypes.INT32 else None
    if result not in (first, _BOOL) or set(others) - {first}:
        return None
    return _OF_TYPE.get(first, {}).get(kind)


def translation(eqn: JaxprEqn) -> Translation | None:
    """`None` unless it is elementwise, and a row program has its operation and its types."""
    kind, dtype = jax_compat.kind(eqn), equations.avals_of(eqn)[-1].dtype
    exact = _unrounded(eqn, kind)
    if exact is None or kind in ("select_n", "max", "min", "neg", "abs", "clamp"):
        return exact
    return lambda emit, *registers: rounded(emit, exact(emit, *registers), dtype)

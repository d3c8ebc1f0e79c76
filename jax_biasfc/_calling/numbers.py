"""Decides whether a function does the same with a traced number as with a Python one.

Code can tell the two apart without failing: by `isinstance`, by catching the error, by printing the
number, or by arithmetic that 32 bits cannot hold. So it is traced both ways, and the two jaxprs are
reduced to the work that they do on arrays. Arithmetic on the numbers, which Python does in one and
JAX in the other, is carried out here. Indexing is compared only by its effect, since JAX spells it
in another way for an index that it knows.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend.core import JaxprEqn, Literal

from jax_biasfc._base import equations, jax_compat
from jax_biasfc._calling import tracing
from jax_biasfc._calling.arguments import Skeleton
from jax_biasfc._calling.snapshot import Snapshot
from jax_biasfc._calling.tracing import Trace

# 1 - 0.999 is off by 1.3e-5 in float32, as it is in every jitted Adam, and must pass.
_TOLERANCE = 1e-4
_RESHAPING = frozenset({"convert_element_type", "broadcast_in_dim", "reshape", "squeeze"})
# What Python's operators and JAX's indexing do to a traced number.
_ARITHMETIC: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(_RESHAPING, np.array),
    **{"add": np.add, "sub": np.subtract, "mul": np.multiply, "div": np.divide, "rem": np.fmod},
    **{"neg": np.negative, "abs": np.abs, "sign": np.sign, "round": np.round, "pow": np.power},
    **{"lt": np.less, "le": np.less_equal, "gt": np.greater, "ge": np.greater_equal},
    **{"eq": np.equal, "ne": np.not_equal, "max": np.maximum, "min": np.minimum},
    **{"and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor, "not": np.invert},
    **{"shift_left": np.left_shift, "shift_right_arithmetic": np.right_shift},
    "shift_right_logical": np.right_shift,
    "select_n": lambda which, *cases: cases[int(which)],
}
_READING = frozenset({"slice", "dynamic_slice", "gather", "concatenate", "stack"})
_UPDATE_OPERAND = {"dynamic_update_slice": 1, "scatter": 2}


class NeedsValue(Exception):
    """The function must see some of the numbers as Python's."""


class _Array(NamedTuple):
    """Names a value that is not known while tracing, by where it comes from."""

    origin: Any
    starts: Any = ()  # of each slice that was taken since, or `None` if some are not known


class _Outline:
    """The work of a jaxpr, as one flat list. A value is an `_Array`, or the number all over it."""

    def __init__(self, trace: Trace, numbers: Mapping[int, Any], keeps_loops: bool) -> None:
        self.work: list[Any] = []
        self._keeps_loops = keeps_loops
        inputs = [
            np.array(numbers[i], aval.dtype)[()] if i in numbers else _Array(i)
            for i, aval in enumerate(trace.jaxpr.in_avals)
        ]
        values = self._walk(trace.jaxpr, inputs)
        typed = [
            value if isinstance(value, np.generic) and not aval.shape else (value, _type(aval))
            for value, aval in zip(values, trace.jaxpr.out_avals, strict=True)
        ]
        result = trace.shapes.box.skeleton
        self.tree = result.tree
        self.summary = [self.work, result.leaves_with(typed), sorted(trace.shapes.changed)]

    def _walk(self, function: Any, inputs: Sequence[Any]) -> list[Any]:
        jaxpr = jax_compat.opened(function)[0]
        # A branch or a loop's body takes the last of its equation's operands.
        values = dict(zip(reversed(jaxpr.invars), reversed(inputs), strict=False))

        def read(atom: Any) -> Any:
            if not isinstance(atom, Literal):
                return values.get(atom, _Array("constant"))
            aval: Any = atom.aval
            is_number = not aval.shape and isinstance(aval.dtype, np.dtype)
            return np.array(atom.val, aval.dtype)[()] if is_number else _Array("constant")

        for eqn in jaxpr.eqns:
            results = self._evaluate(eqn, list(map(read, eqn.invars)))
            values.update(zip(eqn.outvars, results, strict=True))
        return list(map(read, jaxpr.outvars))

    def _evaluate(self, eqn: JaxprEqn, operands: list[Any]) -> list[Any]:
        kind, inside = jax_compat.kind(eqn), jax_compat.functions(eqn)
        avals = equations.avals_of(eqn)
        if kind == "jit":
            return self._walk(inside[0], operands)
        if kind == "integer_pow":
            kind, operands = "pow", [*operands, np.float64(equations.exponent(eqn))]
        if kind in _ARITHMETIC and all(isinstance(value, np.generic) for value in operands):
            return [np.array(_ARITHMETIC[kind](*operands)).astype(avals[-1].dtype)[()]]
        if kind in _ARITHMETIC and all(map(_is_index, operands, eqn.invars)):
            return [_Array("constant", None)]
        if kind == "unstack" and not isinstance(operands[0], _Array):
            return operands * len(eqn.outvars)
        if kind in _RESHAPING:
            return operands[:1]
        if kind in _READING:
            return [_part(eqn, operands)]
        if kind in _UPDATE_OPERAND:
            kind, operands, inside = "update", [operands[0], operands[_UPDATE_OPERAND[kind]]], []
        if kind in ("scan", "while"):
            self._enter_loop(eqn, operands)
            return [_Array("loop")] * len(eqn.outvars)
        for function in inside:
            self.work.append(tuple(self._walk(function, operands)))
        if inside:  # A number that it closes over is an operand in one of the traces only.
            operands = operands[: kind == "cond"]
        elif kind not in ("update", "pow"):
            shapes = [getattr(aval, "shape", None) for aval in avals]
            options = [value for value in eqn.params.values() if isinstance(value, int | tuple)]
            self.work.append(repr((shapes, options)))
        self.work.append((kind, *operands, *(_type(var.aval) for var in eqn.outvars)))
        return [_Array((len(self.work), i)) for i in range(len(eqn.outvars))]

    def _enter_loop(self, eqn: JaxprEqn, operands: list[Any]) -> None:
        """A `fori_loop` is a scan if its bounds are known, and else a `while` that carries them."""
        kind = jax_compat.kind(eqn)
        if kind == "scan":
            scan = jax_compat.scan(eqn)
            body, varying = scan.body, [*scan.carried, *scan.sliced]
        else:
            body = eqn.params["body_jaxpr"]
            varying = list(range(len(operands) - len(eqn.outvars), len(operands)))
        self.work.append(kind if self._keeps_loops else "loop")
        self._walk(body, [_Array("loop") if i in varying else v for i, v in enumerate(operands)])


def _is_index(value: Any, atom: Any) -> bool:
    """Whether it is one integer or bool that owes nothing to the arrays, as in `jnp.roll`."""
    is_constant = not isinstance(value, _Array) or value.origin == "constant"
    return is_constant and not atom.aval.shape and atom.aval.dtype in (bool, "int32", "int64")


def _part(eqn: JaxprEqn, operands: list[Any]) -> _Array:
    whole, kind = operands[0], jax_compat.kind(eqn)
    if not isinstance(whole, _Array):
        return _Array("constant", None)
    starts = eqn.params["start_indices"] if kind == "slice" else operands[1:]
    if "slice" not in kind or whole.starts is None or _Array in map(type, starts):
        return _Array(whole.origin, None)
    avals = equations.avals_of(eqn)
    sizes = zip(starts, avals[0].shape, avals[-1].shape, strict=True)
    clamped = tuple(max(0, min(int(start), size - taken)) for start, size, taken in sizes)
    return _Array(whole.origin, (*whole.starts, clamped) if any(clamped) else whole.starts)


def _type(aval: Any) -> str:
    return f"{getattr(aval, 'dtype', None)}{getattr(aval, 'shape', None)}"


def _agree(a: Any, b: Any) -> bool:
    if type(a) in (tuple, list) and type(b) is type(a):
        return len(a) == len(b) and all(map(_agree, a, b))
    if all(isinstance(value, int | float | np.generic) for value in (a, b)):
        a, b = (value.item() if isinstance(value, np.generic) else value for value in (a, b))
        if isinstance(a, float) and isinstance(b, float):
            return math.isclose(a, b, rel_tol=_TOLERANCE) or (math.isnan(a) and math.isnan(b))
        return bool(a == b)
    if isinstance(a, _Array) and isinstance(b, _Array):
        return a.origin == b.origin and (a.starts == b.starts or None in (a.starts, b.starts))
    return Snapshot([a]).key == Snapshot([b]).key


def trace_with(
    fun: Callable[..., Any],
    skeleton: Skeleton,
    arrays: list[Any],
    samples: Sequence[Mapping[int, Any]],
    keeps_loops: bool,
) -> Trace:
    """Traces `fun`, or raises `NeedsValue` if it treats numbers unlike the arrays at their keys.

    There are two `samples` of the numbers, since `fun` may happen to do with a tracer what it does
    with one value. An error is the function's own if the first sample gives it.
    With `keeps_loops`, a scan may not turn into a `while`, which `grad` cannot go back through.
    """
    before = Snapshot(skeleton.untraced)
    fixed = [tracing.trace(fun, skeleton, arrays, samples[0])]
    try:
        if Snapshot(skeleton.untraced).contradicts(before):
            raise NeedsValue  # It changes its arguments, so it is traced at every call anyway.
        traced = tracing.trace(fun, skeleton, arrays)
        fixed += [tracing.trace(fun, skeleton, arrays, numbers) for numbers in samples[1:]]
        for trace, numbers in zip(fixed, samples, strict=True):
            with np.errstate(all="ignore"):
                a, b = _Outline(trace, {}, keeps_loops), _Outline(traced, numbers, keeps_loops)
            if a.tree != b.tree or not _agree(a.summary, b.summary):
                raise NeedsValue
    except Exception as error:  # Code that needs a value fails on a tracer in ways of its own.
        before.restore()
        raise NeedsValue from error
    return traced


def is_like_number(leaf: Any) -> bool:
    """Whether `jax.jit` would take a Python number or bool for the same argument as `leaf`."""
    if type(leaf) in (int, float):
        return True
    is_scalar = isinstance(leaf, jax.Array | np.ndarray | np.generic) and not leaf.shape
    return is_scalar and (getattr(leaf, "weak_type", False) or leaf.dtype == bool)

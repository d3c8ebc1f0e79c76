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
from jax_biasfc._calling import leaks, tracing
from jax_biasfc._calling.arguments import Skeleton
from jax_biasfc._calling.arithmetic import OPERATIONS, RESHAPING, Arithmetic, Number
from jax_biasfc._calling.snapshot import Snapshot
from jax_biasfc._calling.tracing import Trace

# 1 - 0.999 is off by 1.3e-5 in float32, as it is in every jitted Adam, and must pass.
_TOLERANCE = 1e-4
_READING = frozenset({"slice", "dynamic_slice", "gather", "concatenate", "stack"})
_UPDATE_OPERAND = {"dynamic_update_slice": 1, "scatter": 2}
_LARGEST_COMPARED = 4096  # elements of a constant. Larger ones are weights.


class NeedsValue(Exception):
    """The function must see some of the numbers as Python's."""


class _Array(NamedTuple):
    """Names a value that is not known while tracing, by where it comes from."""

    origin: Any
    # A small constant's bytes, and the start of each slice taken since. `None` if some are unknown.
    starts: Any = ()


class _Outline:
    """The work of a jaxpr, as one flat list. A value is an `_Array`, or a `Number` all over it.

    Attributes:
        summary: all that decides the results.
        for_derivatives: what else decides whether `grad` can go back through it.
    """

    def __init__(self, trace: Trace, numbers: Mapping[int, Any]) -> None:
        self.arithmetic = Arithmetic()
        self._work: list[Any] = []
        self._loops: list[str] = []
        self._callbacks: list[Any] = []
        self._rules: list[Any] = []
        inputs = [
            self.arithmetic.argument(i, numbers[i], aval.dtype) if i in numbers else _Array(i)
            for i, aval in enumerate(trace.jaxpr.in_avals)
        ]
        values = self._walk(trace.jaxpr, inputs)
        typed = [
            value if isinstance(value, Number) and not aval.shape else (value, _type(aval))
            for value, aval in zip(values, trace.jaxpr.out_avals, strict=True)
        ]
        result = trace.shapes.box.skeleton
        self.tree = result.tree
        # Callbacks and derivative rules run after the trace, when a tracer in a closure is useless.
        late = leaks.count_tracers(self._callbacks)
        self.summary = [self._work, result.leaves_with(typed), sorted(trace.shapes.changed), late]
        self.for_derivatives = self._loops, leaks.count_tracers(self._rules)

    def _walk(self, function: Any, inputs: Sequence[Any]) -> list[Any]:
        jaxpr, constants = jax_compat.opened(function)
        values = dict(zip(jaxpr.constvars, map(_constant, constants), strict=False))
        # A branch or a loop's body takes the last of its equation's operands.
        values.update(zip(reversed(jaxpr.invars), reversed(inputs), strict=False))

        def read(atom: Any) -> Any:
            if not isinstance(atom, Literal):
                return values.get(atom, _Array("constant"))
            aval: Any = atom.aval
            is_number = not aval.shape and isinstance(aval.dtype, np.dtype)
            return Number(np.array(atom.val, aval.dtype)[()]) if is_number else _constant(atom.val)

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
            kind, operands = "pow", [*operands, Number(np.float64(equations.exponent(eqn)))]
        if kind in OPERATIONS and all(isinstance(value, Number) for value in operands):
            return [self.arithmetic.apply(kind, operands, avals[-1].dtype)]
        if kind in OPERATIONS and all(map(_is_index, operands, eqn.invars)):
            return [_Array("constant", None)]
        if kind == "unstack" and not isinstance(operands[0], _Array):
            return operands * len(eqn.outvars)
        if kind in RESHAPING:
            return operands[:1]
        if kind in _READING:
            return [_part(eqn, operands)]
        if kind in _UPDATE_OPERAND:
            kind, operands, inside = "update", [operands[0], operands[_UPDATE_OPERAND[kind]]], []
        if kind in ("scan", "while"):
            self._enter_loop(eqn, operands)
            return [_Array("loop")] * len(eqn.outvars)
        if kind in ("custom_jvp", "custom_vjp"):
            self._rules += eqn.params.values()
        if kind.endswith("_callback"):
            self._callbacks += eqn.params.values()
        for function in inside:
            self._work.append(tuple(self._walk(function, operands)))
        if inside:  # A number that it closes over is an operand in one of the traces only.
            operands = operands[: kind == "cond"]
        elif kind not in ("update", "pow"):
            shapes = [getattr(aval, "shape", None) for aval in avals]
            options = [it for it in eqn.params.values() if isinstance(it, int | str | tuple)]
            self._work.append(repr((shapes, options)))
        self._work.append((kind, *operands, *(_type(var.aval) for var in eqn.outvars)))
        return [_Array((len(self._work), i)) for i in range(len(eqn.outvars))]

    def _enter_loop(self, eqn: JaxprEqn, operands: list[Any]) -> None:
        """A `fori_loop` is a scan if its bounds are known, and else a `while` that carries them."""
        self._loops.append(kind := jax_compat.kind(eqn))
        if kind == "scan":
            scan = jax_compat.scan(eqn)
            body, varying = scan.body, [*scan.carried, *scan.sliced]
        else:
            body = eqn.params["body_jaxpr"]
            varying = list(range(len(operands) - len(eqn.outvars), len(operands)))
        self._work.append([operands[i] for i in varying if not _is_counter(eqn.invars[i])])
        self._walk(body, [_Array("loop") if i in varying else v for i, v in enumerate(operands)])


def _constant(array: Any) -> _Array:
    is_compared = isinstance(array, np.ndarray) and array.size <= _LARGEST_COMPARED
    return _Array("constant", (array.tobytes(),) if is_compared else ())


def _is_counter(atom: Any) -> bool:
    return not atom.aval.shape and atom.aval.dtype in (bool, "int32", "int64")


def _is_index(value: Any, atom: Any) -> bool:
    """Whether it is one integer or bool that owes nothing to the arrays, as in `jnp.roll`."""
    is_constant = not isinstance(value, _Array) or value.origin == "constant"
    return is_constant and _is_counter(atom)


def _part(eqn: JaxprEqn, operands: list[Any]) -> _Array:
    whole, kind = operands[0], jax_compat.kind(eqn)
    if not isinstance(whole, _Array):
        return _Array("constant", None)
    if "slice" not in kind or whole.starts is None or _Array in map(type, operands[1:]):
        return _Array(whole.origin, None)
    starts = eqn.params["start_indices"] if kind == "slice" else [n.value for n in operands[1:]]
    avals = equations.avals_of(eqn)
    sizes = zip(starts, avals[0].shape, avals[-1].shape, strict=True)
    clamped = tuple(max(0, min(int(start), size - taken)) for start, size, taken in sizes)
    return _Array(whole.origin, (*whole.starts, clamped) if any(clamped) else whole.starts)


def _type(aval: Any) -> str:
    return f"{getattr(aval, 'dtype', None)}{getattr(aval, 'shape', None)}"


def _agree(a: Any, b: Any) -> bool:
    if type(a) in (tuple, list) and type(b) is type(a):
        return len(a) == len(b) and all(map(_agree, a, b))
    if all(isinstance(value, int | float | Number) for value in (a, b)):
        a, b = (value.value.item() if isinstance(value, Number) else value for value in (a, b))
        if isinstance(a, float) and isinstance(b, float):
            return math.isclose(a, b, rel_tol=_TOLERANCE) or (math.isnan(a) and math.isnan(b))
        return bool(a == b)
    if isinstance(a, _Array) and isinstance(b, _Array):
        return a.origin == b.origin and (a.starts == b.starts or None in (a.starts, b.starts))
    return Snapshot([a]).key == Snapshot([b]).key


class Checked(NamedTuple):
    trace: Trace
    arithmetic: Arithmetic
    is_differentiable: bool  # wherever it is with Python's numbers


def trace_with(
    fun: Callable[..., Any],
    skeleton: Skeleton,
    arrays: list[Any],
    samples: Sequence[Mapping[int, Any]],
) -> Checked:
    """Traces `fun`, or raises `NeedsValue` if it treats numbers unlike the arrays at their keys.

    There are two `samples` of the numbers, since `fun` may happen to do with a tracer what it does
    with one value. An error is the function's own if the first sample gives it.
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
                a, b = _Outline(trace, {}), _Outline(traced, numbers)
            if a.tree != b.tree or not _agree(a.summary, b.summary):
                raise NeedsValue
    except Exception as error:  # Code that needs a value fails on a tracer in ways of its own.
        before.restore()
        raise NeedsValue from error
    return Checked(traced, b.arithmetic, a.for_derivatives == b.for_derivatives)


def places(arrays: list[Any]) -> tuple[tuple[int, bool], ...]:
    """Where `jax.jit` would take a Python number for the same argument, and whether for a bool."""
    found = []
    for i, leaf in enumerate(arrays):
        is_scalar = isinstance(leaf, jax.Array | np.ndarray | np.generic) and not leaf.shape
        is_bool = is_scalar and bool(leaf.dtype == bool)
        is_weak = is_scalar and getattr(leaf, "weak_type", False)
        if type(leaf) in (int, float) or is_bool or is_weak:
            found.append((i, is_bool))
    return tuple(found)

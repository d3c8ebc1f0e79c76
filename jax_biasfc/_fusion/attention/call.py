"""Lays out the operands and results of attention, and calls its kernels.

cpp/ffi/attention_arguments.h describes the program that tells them where everything lies.
"""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from jax_biasfc._base.dtypes import FLOAT32, INT32
from jax_biasfc._fusion.attention import expressions, layouts, masks
from jax_biasfc._fusion.attention.expressions import Constant, Expression
from jax_biasfc._fusion.attention.layouts import DeclinedError, Leaf, Run
from jax_biasfc._fusion.attention.masks import Kind
from jax_biasfc._fusion.attention.products import Attention, Result
from jax_biasfc._fusion.attention.softmax import Replace
from jax_biasfc._fusion.graph import Value
from jax_biasfc._runtime import ffi
from jax_biasfc._runtime.kernels import ATTENTION_SIDES

# The limits in cpp/attention.h.
_MOST_AXES, _MOST_STEPS, _MOST_TESTS, _MOST_SIDES = 6, 8, 12, 24
GRADIENTS = ("d_q", "d_k", "d_v")


class _Operand(NamedTuple):
    """A buffer, and where in it each score's entry lies."""

    leaf: Leaf  # Its root is the buffer, unless that is computed.
    computed: Expression | None = None
    digits: Sequence[Run] = ()  # of what is computed, in the order of its memory


def _packed(digits: Sequence[Run]) -> Leaf:
    sizes = [digit.size for digit in digits]
    return Leaf(None, tuple((d, math.prod(sizes[i + 1 :])) for i, d in enumerate(digits)))


def _inputs(operands: Iterable[_Operand]) -> list[Value]:
    """The values that they are made of."""
    leaves = [leaf for o in operands for leaf in expressions.read_leaves(o.computed or o.leaf)]
    values = (v for leaf in leaves for v in (leaf.root, *(s.scalar for s in leaf.starts)))
    return list(dict.fromkeys(filter(None, values)))


def _bits(value: float) -> int:
    with np.errstate(over="ignore"):
        return int(np.float32(value).view(np.uint32))


class Call:
    """All is decided here, before anything is traced. The methods that take arrays then trace."""

    def __init__(self, attention: Attention) -> None:
        assert attention.v is not None
        found, self._results = attention.softmax, attention.results
        self._size, self.width, self.value_width = found.size, found.width, attention.v[1]
        self.has_gradient = any(result.name in GRADIENTS for result in self._results)
        factors = {"q": (found.q, found.width), "k": (found.k, found.width), "v": attention.v}
        factors |= {"d_out": attention.d_out} if attention.d_out else {}

        used = [Run(found.size, 1), *found.keys, *(attention.summed or ())]
        used += [digit for leaf, _ in factors.values() for digit in leaf.digits]
        rows = self._find_rows(attention, self._below_width(used))
        self._lower(attention, masks.Lowering(rows, found.keys))
        sides = list(dict.fromkeys(side for step in self._steps for side in step.sides))
        used += [
            digit
            for side in sides
            for leaf in expressions.read_leaves(side)
            for digit in leaf.digits
        ]
        used += [digit for result in self._results for digit in layouts.flat(result.place)]

        digits = self._below_width(used)
        self._keys, rows = layouts.among(digits, found.keys), layouts.among(digits, rows)
        # Positions come before heads, so that a tile of rows has few of them, and a tight mask.
        tested = [side for step in self._steps for side in step.tested]
        self._rows = sorted(rows, key=lambda d: not any(expressions.varies(t, [d]) for t in tested))
        groups = [digit for digit in digits if digit not in (*self._keys, *rows)]
        self._groups = sorted(groups, key=lambda digit: -found.k.stride(digit))
        self.groups, self.rows, self.keys = map(layouts.size_of, (groups, rows, self._keys))

        self._factors = {name: self._operand(*factor) for name, factor in factors.items()}
        self._sides = {side: self._operand(side) for side in sides}
        self._stored = {name: self._order(name) for name in ("out", *GRADIENTS)}
        self._totals = _packed([*self._groups, *self._rows, Run(2, self._size)])
        self._slots: dict[Value | Expression, None] = {}
        self._programs = self._program()
        tests = sum(len(tests) for step in self._steps for tests in step.condition)
        counts = len(self._steps), tests, len(sides), len(self._slots)
        limits = _MOST_STEPS, _MOST_TESTS, _MOST_SIDES, len(ATTENTION_SIDES)
        if any(count > limit for count, limit in zip(counts, limits, strict=True)):
            raise DeclinedError("it has too many masks and biases")

    @property
    def copies_keys(self) -> bool:
        return any(self._factors[name].computed for name in "kv")

    @property
    def is_differentiable(self) -> bool:
        """Whether the gradient that JAX derives will be recognised too."""
        return [result.name for result in self._results] == ["out"]

    @property
    def side_inputs(self) -> list[Value]:
        return _inputs(self._sides.values())

    def inputs(self, of_gradient: bool) -> list[Value]:
        factors = [o for name, o in self._factors.items() if of_gradient or name != "d_out"]
        return _inputs([*factors, *self._sides.values()])

    def _below_width(self, runs: Sequence[Run]) -> list[Run]:
        """A leaf has one digit for the width and what comes next, if those lie so in memory."""
        return layouts.refined(
            Run(min(size, self._size // stride), stride)
            for size, stride in runs
            if stride < self._size
        )

    def _find_rows(self, attention: Attention, digits: Sequence[Run]) -> Sequence[Run]:
        assert attention.v is not None
        found = attention.softmax
        others = [digit for digit in digits if digit not in layouts.among(digits, found.keys)]
        shared = [d for d in others if not (found.k.stride(d) or attention.v[0].stride(d))]
        if attention.summed is None:
            return shared
        if not set(shared).issuperset(summed := layouts.among(digits, attention.summed)):
            raise DeclinedError("its gradient is summed over different keys")
        return summed

    def _lower(self, attention: Attention, lowering: masks.Lowering) -> None:
        steps = lowering.steps(attention.softmax.changes)
        self._scale = steps.pop(0).value if steps and steps[0].kind is Kind.SCALE else 1.0
        if sum(step.kind is Kind.TANH for step in steps) > 1:
            raise DeclinedError("its scores go through tanh twice")
        self._score_steps, self._steps = len(steps), steps + lowering.steps(attention.steps_after)
        # A row of -inf has weights of NaN. Programs clear those with a second mask, which need not
        # be spelled as the first is.
        self._empty_rows_are_zero = any(isinstance(s, Replace) for s in attention.steps_after)

    def _width_digits(self, width: int, runs: Sequence[Run]) -> list[Run]:
        fine = layouts.refined([Run(self._size, 1), Run(width, self._size), *runs])
        return [digit for digit in fine if digit.stride >= self._size]

    def _operand(self, expression: Expression, width: int | None = None) -> _Operand:
        """In place if its keys are evenly spaced, and its width or else its keys are neighbours."""
        own = expressions.cheapest(expression)
        if isinstance(own, Constant) and own.dtype == INT32:
            return _Operand(Leaf(None, (), own.value))
        wide = self._width_digits(width, own.digits) if width and isinstance(own, Leaf) else []
        if isinstance(own, Leaf):
            keys, last = (
                layouts.joined(Run(digit.size, own.stride(digit)) for digit in digits)
                for digits in (self._keys, wide)
            )
            is_dense = last in ((), (Run(width, 1),)) and own.root if width else keys[0].stride <= 1
            if len(keys) == 1 and is_dense:
                return _Operand(own)
        digits = [d for d in (*self._groups, *self._rows) if expressions.varies(own, [d])]
        digits += self._keys * expressions.varies(own, self._keys) + wide
        return _Operand(_packed(digits), own, digits)

    def _order(self, name: str) -> list[Run]:
        """The digits of a result as it is stored: in the program's own order, if a kernel can."""
        width = self.width if name in ("d_q", "d_k") else self.value_width
        lines = self._keys if name in ("d_k", "d_v") else self._rows
        places = [r.place for r in self._results if r.name.replace("sums", "out") == name]
        wide = self._width_digits(width, [digit for p in places for digit in layouts.flat(p)])
        place = places[0] if places else ()
        digits = [*self._groups, *lines, *wide]
        wanted = layouts.among(digits, layouts.flat(place))
        keys = layouts.joined(Run(key.size, _packed(wanted).stride(key)) for key in self._keys)
        is_possible = place and wanted[len(wanted) - len(wide) :] == wide and len(keys) == 1
        return wanted if is_possible else digits

    def _slot(self, what: Value | Expression) -> int:
        self._slots[what] = None
        return list(self._slots).index(what)

    def _program(self) -> tuple[list[int], list[int]]:
        """That of attention, and what follows it in that of the gradient."""
        factors = {name: operand.leaf for name, operand in self._factors.items()}
        stored = {name: _packed(digits) for name, digits in self._stored.items()}
        forward = [factors["q"], factors["k"], factors["v"], stored["out"], self._totals]
        backward = [factors["d_out"], *map(stored.get, GRADIENTS)] if self.has_gradient else []
        every = [*forward, *filter(None, backward), *(side.leaf for side in self._sides.values())]

        def merged(digits: Sequence[Run]) -> list[tuple[int, Run]]:
            """Sizes of axes, each with its minor digit. Neighbours are one where all allow it."""
            axes: list[tuple[int, Run]] = []
            for digit in digits:
                size = digit.size
                if axes and all(a.stride(axes[-1][1]) == a.stride(digit) * size for a in every):
                    size *= axes.pop()[0]
                axes.append((size, digit))
            return axes

        groups, rows = merged(self._groups), merged(self._rows)
        if len(axes := groups + rows) > _MOST_AXES:
            raise DeclinedError("it has too many axes")

        def layout(leaf: Leaf) -> list[int]:
            strides = [leaf.stride(digit) for digit in (*(d for _, d in axes), self._keys[-1])]
            starts = [word for s in leaf.starts for word in (self._slot(s.scalar), *s[1:])]
            return [leaf.offset, *strides, len(leaf.starts), *starts]

        def numbers(*sides: Expression | None) -> list[int]:
            return [-1 if side is None else list(self._sides).index(side) for side in sides]

        sides, steps = [], []
        tests: list[list[int]] = []
        for side in self._sides.values():
            buffer = side.computed or side.leaf.root
            sides += [-1 if buffer is None else self._slot(buffer), *layout(side.leaf)]
        for step in self._steps:
            first = len(tests)
            for options in step.condition:
                for i, test in enumerate(options, 1):
                    tests.append([*numbers(*test[:3]), test.is_negated, i < len(options)])
            arrays = numbers(step.array, step.origin, step.slope)
            steps += [step.kind, _bits(step.value), *arrays, first, len(tests)]
        words = [len(groups), len(axes), *(size for size, _ in axes)]
        words += [self.keys, self.width, self.value_width]
        words += [_bits(self._scale), self._empty_rows_are_zero, self.has_gradient]
        words += [len(self._sides), len(tests), self._score_steps, len(self._steps)]
        words += [*sides, *(word for test in tests for word in test), *steps]
        words += [word for leaf in forward for word in layout(leaf)]
        return words, [word for leaf in filter(None, backward) for word in layout(leaf)]

    def _buffer(self, operand: _Operand, arrays: dict[Value, Array]) -> Array:
        if operand.computed is None:
            assert operand.leaf.root is not None
            return arrays[operand.leaf.root]
        array = expressions.evaluate(operand.computed, operand.digits, arrays)
        return jnp.broadcast_to(array, [digit.size for digit in operand.digits])

    def _buffers(self, arrays: dict[Value, Array]) -> dict[str, Array]:
        computed = {side.computed: side for side in self._sides.values()}
        sides = [
            arrays[what] if isinstance(what, Value) else self._buffer(computed[what], arrays)
            for what in self._slots
        ]
        factors = {name: self._buffer(self._factors[name], arrays) for name in "qkv"}
        return factors | dict(zip(ATTENTION_SIDES, sides, strict=False))

    def _shape(self, name: str) -> Sequence[int]:
        """That of the program's own value where it can be, because XLA may copy to reshape."""
        digits = self._stored[name]
        for result in self._results:
            if result.name == name and layouts.among(digits, layouts.flat(result.place)) == digits:
                return result.value.aval.shape
        return [digit.size for digit in digits]

    def attend(self, *inputs: Array) -> Sequence[Array]:
        """Returns `out` and `totals`."""
        arrays = dict(zip(self.inputs(False), inputs, strict=True))
        has_totals = any(result.name != "out" for result in self._results)
        shapes = self._shape("out"), (self.groups * self.rows * 2 * has_totals,)
        with ffi.for_cpu():
            return ffi.call(
                "attention",
                self._buffers(arrays),
                [(shape, FLOAT32) for shape in shapes],
                program=np.array(self._programs[0], np.int64),
            )

    def _finished(self, result: Result, array: Array, digits: Sequence[Run]) -> Array:
        array = layouts.arranged(array, digits, result.place)
        array = array if result.factor == 1 else array * np.float32(result.factor)
        for dtype in result.roundings:
            array = array.astype(dtype)
        return array

    def forward_results(self, out: Array, totals: Array) -> list[Array]:
        """The program's values, but for its gradients."""
        found, by_row, digits = [], [*self._groups, *self._rows], self._stored["out"]
        for result in self._results:
            if result.name == "out":
                found.append(self._finished(result, out, digits))
            elif result.name not in GRADIENTS:
                largest, total = totals.reshape(-1, 2).T
                if result.name == "sums":
                    place = tuple((digit,) * (digit in by_row) for digit in digits)
                    sums = out.reshape([d.size for d in digits]) * layouts.arranged(
                        total, by_row, place
                    )
                    found.append(self._finished(result, sums, digits))
                else:
                    is_total = result.name == "total"
                    empty_total = 0.0 if self._empty_rows_are_zero else jnp.nan
                    of_empty_row = empty_total if is_total else -jnp.inf
                    array = jnp.where(total == 0, of_empty_row, total if is_total else largest)
                    found.append(self._finished(result, array, by_row))
        return found

    def gradients(self, out: Array, totals: Array, *inputs: Array) -> list[Array]:
        arrays = dict(zip(self.inputs(True), inputs, strict=True))
        wanted = [result for result in self._results if result.name in GRADIENTS]
        names = {result.name for result in wanted}
        d_out = self._buffer(self._factors["d_out"], arrays)
        with ffi.for_cpu():
            found = ffi.call(
                "attention_gradient",
                self._buffers(arrays) | {"out": out, "totals": totals, "d_out": d_out},
                [(self._shape(name) if name in names else (0,), FLOAT32) for name in GRADIENTS],
                program=np.array(self._programs[0] + self._programs[1], np.int64),
            )
        named = dict(zip(GRADIENTS, found, strict=True))
        return [self._finished(r, named[r.name], self._stored[r.name]) for r in wanted]

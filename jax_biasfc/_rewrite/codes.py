"""Recognizes weights that a program computes from integer codes: `(codes - zero_point) * scale`.

Keras and qwix do that ahead of each product. All of it keeps the order of the entries, so each part
is described along one flat axis, whatever shapes the program gave it on the way.
"""

import dataclasses
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_biasfc._base import dtypes, equations, index_eqns
from jax_biasfc._rewrite import history, values
from jax_biasfc._rewrite.sources import Source
from jax_biasfc._rewrite.values import Value
from jax_biasfc._rewrite.views import View

_CODES = tuple(map(np.dtype, (jnp.int8, jnp.uint8, jnp.int4, jnp.uint4)))
_TABLES = (dtypes.FLOAT32, *dtypes.NARROW_FLOATS, dtypes.INT8)
# What a program may use to take half of a byte.
_BITWISE = (
    *("shift_left", "shift_right_arithmetic", "shift_right_logical", "and", "or", "xor"),
    *("add", "sub", "convert_element_type"),
)


@dataclasses.dataclass(frozen=True, eq=False)
class Factor:
    """A small array, spread over the weights."""

    table: Array
    # The weights as nested axes: the size of each, and whether the table runs along it too.
    runs: tuple[tuple[int, bool], ...]
    # If a gather chose a row of the table for each entry of the first run: that, and its indices.
    gather: index_eqns.Gather | None = None
    indices: Value | None = None

    def lies_like(self, other: "Factor") -> bool:
        if self.indices is None or other.indices is None:
            return self.runs == other.runs and self.indices is other.indices
        same_kind = self.runs == other.runs and self.table.size == other.table.size
        return same_kind and history.are_equal(self.indices, other.indices)

    def by_rows(self, width: int) -> tuple[int, Array] | None:
        """For rows of `width` weights: the columns of a table, and the row of it that each takes.

        That is -1 where the gather filled in a value. `None` if no such table is small.
        """
        runs, columns = list(self.runs), 1
        while width > 1:
            size, varies = runs.pop()
            part = min(size, width)
            if max(size, width) % part or (not varies and columns > 1):
                return None
            if self.gather and not runs:
                return None
            runs += [(size // part, varies)] * (size > part)
            width, columns = width // part, columns * (part if varies else 1)
        shape = [size if varies else 1 for size, varies in runs]
        if self.gather is None or self.indices is None:
            rows = jnp.arange(math.prod(shape), dtype=dtypes.INT32).reshape(shape)
        else:
            count = math.prod(shape[1:])
            numbers = jnp.arange(self.table.size // columns, dtype=dtypes.INT32).reshape(-1, count)
            rows = self.gather(numbers, self.indices.array, -1).reshape(shape)
        return columns, jnp.broadcast_to(rows, [size for size, _ in runs]).reshape(-1)


class Coded(NamedTuple):
    codes: View  # one unbroken part of its source
    bits: int
    unsigned: bool
    origin: str | None  # as in `Value`
    zero_point: Factor | None = None
    scale: Factor | None = None

    @property
    def is_plain(self) -> bool:
        return not (self.scale or self.zero_point)


def keeps_values(old: Any, new: Any, rounding: Any = None) -> bool:
    """Whether a convert changes no value, or only rounds as `is_precise` allows."""
    if all(jnp.issubdtype(dtype, jnp.integer) for dtype in (old, new)):
        old, new = jnp.iinfo(old), jnp.iinfo(new)
        return new.min <= old.min and old.max <= new.max
    if new not in dtypes.KERNEL_FLOATS or dtypes.is_complex(old):
        return False
    return old == new or old in _CODES or is_precise(new, rounding)


def is_precise(dtype: Any, rounding: Any) -> bool:
    """Whether a kernel, which computes weights in float32, may skip rounding them to `dtype`.

    It may if the product's result is rounded to that very type, which is `rounding`.
    """
    return dtype in (dtypes.FLOAT32, dtypes.FLOAT64) or (rounding is not None and dtype == rounding)


def _earliest(value: Value, rounding: Any = None) -> Value:
    """The same entries in the same order, before any reshapes and converts that keep them."""
    while value.producer and value.producer.operands and not value.producer.operands[0].is_lazy:
        eqn, kind = value.producer.eqn, value.kind
        old, *_, new = equations.avals_of(eqn)
        if not (
            kind == "stop_gradient"
            or (kind in index_eqns.RESHAPES and index_eqns.keeps_order(eqn))
            or (kind == "convert_element_type" and keeps_values(old.dtype, new.dtype, rounding))
        ):
            break
        value = value.producer.operands[0]
    return value


def _readable(value: Value) -> Array:
    """The value in a type that the kernel reads, and no wider than it must be."""
    array = jnp.asarray(_earliest(value).array)
    if array.dtype in _TABLES:
        return array
    narrow = jnp.int8 if array.dtype in _CODES[2:] else jnp.float16
    return array.astype(narrow if array.dtype in _CODES else jnp.float32)


def _runs(shape: Any, varies: Any) -> tuple[tuple[int, bool], ...]:
    runs: list[tuple[int, bool]] = []
    for size, own in zip(shape, varies, strict=True):
        if size > 1:
            runs.append((size * runs.pop()[0] if runs and runs[-1][1] == own else size, own))
    return tuple(runs)


def _factor(value: Value, shape: tuple[int, ...]) -> Factor | None:
    """`value` as an operand of an elementwise equation whose result has `shape`."""
    if value.is_lazy:
        return None
    own = jax.typeof(value.array).shape or (1,) * len(shape)
    if own != shape:
        return Factor(_readable(value), _runs(shape, [size > 1 for size in own]))
    value = _earliest(value)
    if (producer := value.producer) is None or any(v.is_lazy for v in producer.operands):
        return None
    small, *_, spread = equations.avals_of(producer.eqn)
    kind = value.kind
    if kind == "broadcast_in_dim" and (repeated := index_eqns.repeated_axes(producer.eqn)):
        varies = [axis not in repeated for axis in range(spread.ndim)]
        return Factor(_readable(producer.operands[0]), _runs(spread.shape, varies))
    if kind == "gather" and small.ndim == spread.ndim == 2:
        gather = index_eqns.gather(producer.eqn)
        if gather.indexed == (0,) and gather.kept == {1: 1} and small.shape[1] == spread.shape[1]:
            runs = tuple((size, True) for size in spread.shape)
            return Factor(_readable(producer.operands[0]), runs, gather, producer.operands[1])
    return None


def _of_each_byte(value: Value, roots: list[Value]) -> Any:
    """What `value` is for each of the 256 bytes, if it is computed entry by entry from an array.

    That array is added to `roots`. It is `None` if the value is anything else.
    """
    producer, kind = value.producer, value.kind
    if value.is_lazy or not jnp.issubdtype((aval := jax.typeof(value.array)).dtype, jnp.integer):
        return None
    if not aval.shape:
        return None if isinstance(value.array, jax.core.Tracer) else value.array
    if producer and kind in index_eqns.RESHAPES and index_eqns.keeps_order(producer.eqn):
        return _of_each_byte(producer.operands[0], roots)
    if (
        producer
        and kind in _BITWISE
        and all(a.size in (1, aval.size) for a in equations.avals_of(producer.eqn))
    ):
        tables = [_of_each_byte(operand, roots) for operand in producer.operands]
        if any(table is None for table in tables):
            return None
        with (
            jax.core.eval_context(),
            jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ())),
        ):
            return np.asarray(equations.bind(producer.eqn, tables)[0])
    roots.append(value)
    return np.arange(256, dtype=np.uint8).view(aval.dtype) if aval.dtype in dtypes.BYTES else None


def _stored(value: Value, bits: int, unsigned: bool) -> Coded | None:
    view, origin = value.best, value.origin
    first = len(view.cuts) - len(view.order)
    if view.order != list(range(first, len(view.cuts))) or view.span(first) != view.size:
        view, origin = Source(value.array).view(), "copy"
        if view.source.dtype not in _CODES:
            return None
    return Coded(view, bits, unsigned, origin)


def _halves(value: Value) -> Coded | None:
    """Codes that were unpacked from the low and the high half of each byte in turn."""
    assert value.producer is not None
    eqn, halves = value.producer.eqn, value.producer.operands
    shape = equations.avals_of(eqn)[-1].shape
    if len(halves) != 2 or shape[-1] != 2 or index_eqns.joined_axis(eqn) != len(shape) - 1:
        return None
    roots: list[Value] = []
    low, high = (_of_each_byte(half, roots) for half in halves)
    if (
        low is None
        or high is None
        or not roots
        or any(r.array is not roots[0].array for r in roots)
    ):
        return None
    found, nibbles = np.array([low, high], int), np.array(np.divmod(np.arange(256), 16)[::-1])
    if (found == (nibbles ^ 8) - 8).all():
        return _stored(roots[0], 4, False)
    if (found != nibbles + found[0, 0]).any() or not (codes := _stored(roots[0], 4, True)):
        return None
    zero_point = Factor(jnp.float32(-found[0, 0]), _runs([math.prod(shape)], [False]))
    return codes._replace(zero_point=zero_point if found[0, 0] else None)


def recognized(value: Value, rounding: Any) -> Coded | None:
    """What `value` is computed from, if that is codes. `rounding` is as for `is_precise`."""
    value = _earliest(value, rounding)
    if value.is_lazy or not values.is_viewable(aval := jax.typeof(value.array)):
        return None
    kind, operands = value.kind, value.producer.operands if value.producer else ()
    if kind in ("stack", "concatenate") and (halves := _halves(value)):
        return halves
    if (dtype := value.best.source.dtype) in _CODES:
        return _stored(value, jnp.iinfo(dtype).bits, jnp.iinfo(dtype).min == 0)
    # Narrow integers might wrap around.
    is_float = aval.dtype in dtypes.KERNEL_FLOATS and is_precise(aval.dtype, rounding)
    if not (kind in ("mul", "div", "sub") if is_float else kind == "sub" and aval.dtype == "int32"):
        return None
    for first, second in [operands, operands[::-1]][: 2 if kind == "mul" else 1]:
        if first.is_lazy or jax.typeof(first.array).shape != aval.shape:
            continue
        # A product has one scale and one zero point, so the search ends within three calls.
        if _earliest(first, rounding).kind in ("mul", "div", *["sub"] * (kind == "sub")):
            continue
        if not (coded := recognized(first, rounding)) or not (
            factor := _factor(second, aval.shape)
        ):
            continue
        if kind == "sub":
            return None if coded.zero_point else coded._replace(zero_point=factor)
        if kind == "div":
            inverse = lax.reciprocal(factor.table.astype(dtypes.FLOAT32))
            factor = dataclasses.replace(factor, table=inverse)
        return coded._replace(scale=factor)
    return None

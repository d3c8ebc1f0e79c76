"""What work takes in XLA and in a chain, in nanoseconds. docs/performance.md explains the terms.

The figures are rough, and the same on every CPU, so that a program's bits do not depend on timing.
"""

import math
from typing import Any, NamedTuple

from jax.extend.core import JaxprEqn

from jax_biasfc._base import dot_eqns, dtypes, equations, jax_compat
from jax_biasfc._runtime import costs

_LANES = 16  # A row of this many entries fills a vector.
_SMALL = 1 << 12  # Even one at a time, so many entries take no longer than leaving a chain does.
_INLINED = 1 << 12  # XLA compiles a product of so many multiplications into the code around it.
_NARROW_ROWS = 1 << 11  # So many rows may leave most of each vector empty.

SHALLOW = 8  # as in cpp/cpu/kernels/strided_product.cc
CACHED_BYTES = 12 << 20  # More weights than this come from memory each time that they are read.
CROSSING_BYTES = 4 << 20  # So much still lies in a cache when its turn comes.
SPARE_BYTES = 6 << 20  # What a function may hold beyond XLA's temporaries, to make loops faster.
BRIEF = 60_000  # A program that is over sooner would be over before a thread had woken.


class Times(NamedTuple):
    xla: float
    chain: float

    @property
    def gain(self) -> float:
        return self.xla - self.chain


# Entering a chain, with the values that XLA must then store; and a round of a loop.
ENTRY = Times(xla=0, chain=2500)
# XLA hands a program with products to another thread. One with only a chain it runs at once.
HAND_OFF = Times(xla=15_000, chain=0)
ROUND = Times(xla=10, chain=70)


def total(times: list[Times], repeats: float = 1) -> Times:
    return Times(*(repeats * sum(t[side] for t in times) for side in range(2)))


class Sizes(NamedTuple):
    """`groups` products of `[rows, depth]` and `[depth, columns]`."""

    groups: int
    rows: int
    depth: int
    columns: int

    @classmethod
    def of(cls, eqn: JaxprEqn) -> "Sizes":
        (x, w, _), dot = equations.avals_of(eqn), dot_eqns.dot(eqn)
        groups, depth = (math.prod(x.shape[a] for a in axes[0]) for axes in (dot.batch, dot.summed))
        return cls(groups, x.size // (groups * depth), depth, w.size // (groups * depth))


def _vectors(width: int) -> int:
    return -(-width // _LANES)


def _width(aval: Any) -> int:
    """The length of its rows: the last axis that has more than one entry."""
    return next((size for size in reversed(aval.shape) if size > 1), 1)


def _in_xla(sizes: Sizes) -> float:
    """It compiles the smallest products into the code around them. Others call a library."""
    groups, rows, depth, columns = sizes
    work = rows * depth * columns
    if depth == 1:  # It is elementwise.
        return groups * work * 0.04
    if groups > 1 and work <= _INLINED:
        calls_for_each = jax_compat.XLA_CALLS_FOR_EACH_MATRIX and rows > 1 and depth < SHALLOW
        return groups * (500 if calls_for_each else work * 0.2)
    if rows > 1:  # It copies the weights.
        return 600 + groups * (depth + 8) * max(columns, 4) * (rows + 7) * 0.011
    fills_vectors = min(depth, columns) >= 2 * _LANES and work <= 2 * _INLINED
    return 250 if fills_vectors and groups == 1 else min(work * 0.25, 600) + groups * work * 0.06


def of_product(sizes: Sizes) -> Times:
    groups, rows, depth, columns = sizes
    if columns < min(rows, _LANES // 2):
        rows, columns = columns, rows
    is_narrow = columns < _LANES
    if rows == 1 or (is_narrow and depth <= SHALLOW):  # The kernel takes a row at a time.
        ours = rows * (3 + depth * (_vectors(columns) * 0.55 + bool(columns % _LANES) * 0.4))
    else:  # A weight is loaded once, which takes as long as multiplying it by a few rows.
        ours = 20 + (depth + 8) * _vectors(columns) * (rows + 2) * 0.2 + is_narrow * rows * 4
    return Times(xla=_in_xla(Sizes(groups, rows, depth, columns)), chain=60 + groups * ours)


def of_call(entries: int) -> Times:
    """For one of our kernels, whose operands and results have so many entries."""
    return Times(xla=1500 + entries * 0.05, chain=200 + entries * 0.05)


def of_rows(aval: Any, is_function: bool = False) -> Times:
    """For one elementwise operation, a reduction, or a copy."""
    width = _width(aval)
    vectors = aval.size // width * _vectors(width)
    return Times(
        xla=3 + aval.size * (0.3 if is_function else 0.03),
        chain=15 + vectors * (3 if is_function else 0.4),
    )


def pays(times: Times) -> bool:
    """The margin allows for how rough the figures are. Long work has threads of its own."""
    return times.xla > times.chain * (1.1 if times.chain < BRIEF else 0.9)


def is_packed_in_loops(weights: int) -> bool:
    """Whether so many weights stay in the threads' own caches even as float32."""
    return weights <= 256 << 10


def suits_lone_row(depth: int, columns: int) -> bool:
    """Whether the `dense` kernels multiply one row by these weights about as fast as if packed."""
    return min(depth, columns) >= 128 and depth * columns >= 128 << 10


def is_handed_off(product: JaxprEqn) -> bool:
    """Whether XLA counts a program with this product as too costly for the calling thread."""
    return math.prod(Sizes.of(product)) > _INLINED


def is_small(entries: int) -> bool:
    return entries <= _SMALL


def suits_product(eqn: JaxprEqn) -> bool:
    """Whether a chain takes the product, sooner than end there."""
    sizes, factors = Sizes.of(eqn), equations.avals_of(eqn)[:2]
    in_bf16 = all(aval.dtype == dtypes.BFLOAT16 for aval in factors)
    if in_bf16 and costs.suits_amx(min(sizes.rows, sizes.columns)):
        return False
    times = of_product(sizes)
    return times.chain < 2 * times.xla + ENTRY.chain


def suits_rows(aval: Any) -> bool:
    width = _width(aval)
    return bool(2 * width >= _LANES or aval.size // width <= _NARROW_ROWS)


def ends_chain(crossing: int, largest: int) -> bool:
    """For the bytes that pass between a chain and XLA, which all exist at once."""
    return crossing - largest > CROSSING_BYTES


def outgrows_chain(entries: int, held: int) -> bool:
    """Whether to leave XLA a broadcast of `held` entries, which it may fuse with a sum."""
    return 4 * entries > CROSSING_BYTES and entries > 4 * held


def is_worth_storing(result_bytes: int, operand_bytes: int) -> bool:
    """Whether to keep a value for a whole loop. XLA may never store a large broadcast."""
    return result_bytes <= max(4 * operand_bytes, 64 << 10)

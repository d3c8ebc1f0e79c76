"""What one call takes in a CPU kernel and in XLA. docs/performance.md explains each term.

Times are in nanoseconds. They are rough, and depend on the CPU only through its instructions, so
that a program's bits never depend on a timing.
"""

import dataclasses
import math
from typing import NamedTuple

from jax_biasfc._runtime import backends

# A custom call also ends XLA's fusion, and keeps a small loop from being one function.
_CALL = 4200
_MULTIPLY = 1 / 70  # in XLA
# For each weight, what XLA does before it multiplies.
_PACK_CACHED, _PACK_FROM_MEMORY, _WIDEN, _SLICE, _SORT = 0.075, 0.3, 0.3, 0.22, 1.3
_NARROW_PASS = 0.1  # for each entry of a narrow `x` or result, which XLA converts in a pass apart
_UNFUSED, _FRESH_PAGE = 0.5, 1.0  # for each entry of a result
_SET_UP = 0.15  # for each entry of `x` and of the result, in a batch of matrices

_FROM_MEMORY = 1 << 21  # This many weights lie in no cache when their turn comes.
_FOR_CHAINS = 1 << 20  # A chain's own product is faster on fewer float32 weights.
_LONG_SIDE = 2048  # A matrix with both sides this long gains from prefetching at any row count.
_SHALLOW = 64  # XLA fuses a sum of fewer terms with its neighbours.
_TINY = 1 << 12  # Many products of up to this many multiplications have a kernel of their own.
_FRESH_BYTES = 32 << 20  # From this size on, malloc maps new pages for every array.
_AMX_ROWS = 32  # Beyond this, XLA with AMX outruns the kernels on int8 or bf16.
_FEW_ROWS = 64  # Up to here, reading the weights bounds the time.
_THIN = 32  # A second side with up to this many columns may be the activations.
_COSTLY_TRANSPOSE = 1 << 18  # This many entries are beyond a core's own cache.
_SMALL_CACHE = 1 << 12  # From here on, a call costs less than XLA's copy of a cache.
_ROW_COST = 32  # To write one row takes as long as XLA takes to rewrite this many entries.


@dataclasses.dataclass(frozen=True, kw_only=True)
class ProductWork:
    """`groups` products of `[rows, depth]` and `[depth, columns]`."""

    groups: int
    rows: int
    depth: int
    columns: int
    indexed: bool  # the weights are picked from a stack, which XLA would copy
    weights: str  # a type's name, or "quantized"
    interleaved: bool = False  # the groups' matrices alternate row by row, and XLA would sort them
    is_rewritten: bool = False  # it is the program's own, so a chain may take it if we do not
    in_bf16: bool = False  # the kernel would get both sides as bfloat16
    in_int8: bool = False  # both sides are int8, with no zero points


@dataclasses.dataclass(frozen=True, kw_only=True)
class UpdateWork:
    """Writing `updated` of an array's `entries`, in runs of `width`."""

    entries: int
    updated: int
    width: int


Work = ProductWork | UpdateWork


class Choice(NamedTuple):
    native: bool
    reason: str


def _pace(work: ProductWork) -> float:
    """The time of a kernel's arithmetic over XLA's."""
    instructions = backends.instruction_set()
    if work.interleaved:
        return 3.8
    if (work.in_bf16 or work.in_int8) and not work.indexed and suits_amx(work.rows):
        return math.inf
    if work.in_bf16 and instructions == "avx512bf16":
        return 0.6
    # The lead on very large weights is narrow, so it is claimed only where it has been measured.
    is_measured = instructions in ("avx2", "avx512bw") and work.weights != "float64"
    is_long = is_measured and min(work.depth, work.columns) >= _LONG_SIDE
    return 1.0 if is_long or work.weights in ("int8", "uint8") else 1.08


def _terms(work: ProductWork) -> tuple[dict[str, float], dict[str, float]]:
    """What only XLA would spend, and what only the kernel would, each by its reason."""
    matrix, rows = work.depth * work.columns, work.groups * work.rows
    weights, results, entries = work.groups * matrix, rows * work.columns, work.depth + work.columns
    is_narrow = work.weights not in ("float32", "float64")
    is_tiny = work.rows * matrix <= _TINY
    excess = (_pace(work) - 1) * _MULTIPLY * work.rows * weights
    widening = weights * _WIDEN + min(rows * entries * _NARROW_PASS, weights)
    theirs = {
        "it reads the weights once, where XLA would pack them": weights
        * (_PACK_FROM_MEMORY if matrix >= _FROM_MEMORY else _PACK_CACHED),
        "XLA would widen the weights in memory": widening * is_narrow,
        "XLA would copy the weights out of their stack": weights * _SLICE * work.indexed,
        "XLA would copy the cache to put its heads first": weights * _SORT * work.interleaved,
        "the kernel multiplies pairs of bf16": max(-excess, 0),
        "a large result, written to huge pages": results
        * _FRESH_PAGE
        * (4 * results >= _FRESH_BYTES),
    }
    if work.indexed and work.weights == "bfloat16" and weights * _WIDEN > _CALL:
        theirs["XLA would widen the whole stack to take a matrix from it"] = math.inf
    is_fused = work.depth < _SHALLOW and work.rows > _FEW_ROWS and "int8" not in work.weights
    is_batch = work.groups > 1 and not (is_narrow or work.indexed or work.interleaved or is_tiny)
    ours = {
        "too small to pay for a call": _CALL,
        "XLA uses AMX" if math.isinf(excess) else "XLA is as fast with many rows": max(excess, 0),
        "XLA fuses so short a sum with its neighbours": results * _UNFUSED * is_fused,
        "XLA is faster on many small matrices": rows * entries * _SET_UP * is_batch,
    }
    return theirs, ours


def of_product(work: ProductWork) -> Choice:
    """The reason is the largest cost of the side that loses."""
    if work.weights == "quantized":
        return Choice(True, "XLA would unpack the weights in memory")
    if not work.groups * work.rows * work.depth * work.columns:
        return Choice(False, "it is empty")
    is_plain = work.weights in ("float32", "float64") and not (work.indexed or work.interleaved)
    if work.is_rewritten and is_plain and work.depth * work.columns < _FOR_CHAINS:
        return Choice(False, "alone, it is no faster while its weights are in cache")
    theirs, ours = _terms(work)
    is_native = sum(theirs.values()) > sum(ours.values())
    loser = theirs if is_native else ours
    return Choice(is_native, max(loser, key=loser.__getitem__))


def of_update(work: UpdateWork) -> Choice:
    if work.entries < _SMALL_CACHE or 2 * work.updated > work.entries:
        return Choice(False, "too small to pay for a call")
    if work.updated // work.width * _ROW_COST > work.entries or work.entries // work.width >= 2**31:
        return Choice(False, "it writes too many short rows")
    return Choice(True, "XLA would rewrite the whole array")


def pays_to_swap(long: int, depth: int, short: int) -> bool:
    """Whether `[long, depth] @ [depth, short]` should take its first side for the weights.

    The result then comes out transposed, which slows what XLA fuses with it.
    """
    return short <= _THIN and (long * short < _COSTLY_TRANSPOSE or depth >= 16 * short)


def suits_amx(rows: int) -> bool:
    """Whether to leave XLA a product of two int8 or two bf16 sides, which it runs with AMX."""
    return rows > _AMX_ROWS and backends.has_amx()


def pays_to_round(weights: str, rows: int, *, indexed: bool) -> bool:
    """Whether a kernel follows a `precision` that asks for bf16. If not, it is more exact.

    To round wider weights is to copy them, and with an index their whole stack.
    """
    if weights in ("float32", "float16"):
        return not indexed and isinstance(rows, int) and rows > _FEW_ROWS
    return weights == "bfloat16"


def pays_alone(array_bytes: int) -> bool:
    """Whether a channelwise kernel is faster on the CPU for a call with no neighbours to fuse."""
    return array_bytes >= _FRESH_BYTES

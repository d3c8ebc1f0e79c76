"""What `implementation=None` does. docs/performance.md explains each rule."""

import dataclasses
from typing import NamedTuple

from jax_biasfc._runtime import ffi

_SMALL, _SMALL_WIDE = 1 << 14, 1 << 16  # weights; below this, XLA's inlined loop wins
_FEW_ROWS, _MANY_ROWS = 64, 256
_SHALLOW = 64
_BEYOND_CACHE = 1 << 21  # weights
_LONG_SIDE = 2048
_FRESH_BYTES = 32 << 20  # from this size on, malloc maps new pages for every array


@dataclasses.dataclass(frozen=True, kw_only=True)
class ProductWork:
    """`groups` products of `[rows, depth]` and `[depth, columns]`."""

    groups: int
    rows: int
    depth: int
    columns: int
    indexed: bool  # the weights are picked from a stack, which XLA would copy
    weights: str  # a type's name, or "quantized"


class Choice(NamedTuple):
    native: bool
    reason: str


def choose(work: ProductWork | None, platform: str | None) -> Choice:
    """`work` is `None` for a channelwise op."""
    if not ffi.has_kernels(platform):
        return Choice(False, "no kernels for this platform")
    if platform == "cuda":
        return Choice(False, "the CUDA kernels have not been timed on a GPU")
    if work is not None:
        return _cpu_product(work)
    # A lowering cannot see its neighbours, and among elementwise ones a kernel doubles the time.
    return Choice(False, "XLA fuses it with its neighbours")


def _cpu_product(work: ProductWork) -> Choice:
    matrix = work.depth * work.columns
    wide = work.weights in ("float32", "float64")
    if work.weights == "quantized":
        return Choice(True, "XLA would unpack the weights in memory")
    if work.groups * matrix < (_SMALL_WIDE if wide else _SMALL):
        return Choice(False, "too small to pay for a call")
    if work.weights == "int8" or (not wide and work.rows <= _MANY_ROWS):
        return Choice(True, "XLA would widen the weights in memory")
    if work.depth < _SHALLOW and work.rows > _FEW_ROWS:
        return Choice(False, "XLA fuses so short a sum with its neighbours")
    if work.rows <= _FEW_ROWS:
        return Choice(True, "few rows")
    if work.indexed and work.rows <= _MANY_ROWS:
        return Choice(True, "XLA would copy the weights out of their stack")
    if work.rows <= _MANY_ROWS and matrix >= _BEYOND_CACHE:
        return Choice(True, "large weights, fetched while the kernel multiplies")
    # A narrow lead, so it is claimed only where it has been measured.
    measured = ffi.instruction_set() in ("avx2", "avx512bw") and work.weights != "float64"
    if measured and min(work.depth, work.columns) >= _LONG_SIDE:
        return Choice(True, "very large weights, fetched while the kernel multiplies")
    if work.groups * work.rows * work.columns * 4 >= _FRESH_BYTES:
        return Choice(True, "a large result, written to huge pages")
    return Choice(False, "XLA is as fast with many rows")


def pays_alone(array_bytes: int) -> bool:
    """Whether a channelwise kernel is faster on the CPU for a call with no neighbours to fuse."""
    return array_bytes >= _FRESH_BYTES

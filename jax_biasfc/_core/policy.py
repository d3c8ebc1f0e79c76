"""What `implementation=None` does. docs/performance.md has the measurements behind each rule."""

import dataclasses
from typing import NamedTuple

from jax_biasfc._core import ffi
from jax_biasfc._core.dtypes import DType


@dataclasses.dataclass(frozen=True, kw_only=True)
class ProductWork:
    """`groups` products of `[rows, depth]` and `[depth, columns]`."""

    groups: int
    rows: int
    depth: int
    columns: int
    transposed: bool  # the weights lie as [columns, depth]
    indexed: bool  # the weights are picked from a stack, which XLA would copy
    x_dtype: DType
    weights: str  # a type's name, or "quantized"


@dataclasses.dataclass(frozen=True, kw_only=True)
class ChannelWork:
    """One pass over arrays of `elements` each."""

    elements: int
    read: tuple[DType, ...]  # the types of the full-sized operands
    written: DType | None  # the type of the full-sized result, if there is one


Work = ProductWork | ChannelWork


class Choice(NamedTuple):
    native: bool
    reason: str


def choose(work: Work, platform: str | None) -> Choice:
    if not ffi.has_kernels(platform):
        return Choice(False, "no kernels for this platform")
    if platform == "cuda":
        return Choice(False, "the CUDA kernels have not been timed on a GPU")
    return _cpu_product(work) if isinstance(work, ProductWork) else _cpu_channelwise(work)


def _cpu_product(work: ProductWork) -> Choice:
    if work.groups * work.depth * work.columns < 1 << 14:
        return Choice(False, "too small to pay for a call")
    if work.weights not in ("float32", "float64"):
        return Choice(True, "XLA would widen the weights in memory")
    if work.indexed:
        return Choice(True, "XLA would copy the weights out of their stack")
    if work.rows <= 32:
        return Choice(True, "few rows")
    return Choice(False, "XLA is as fast with many rows")


def _cpu_channelwise(work: ChannelWork) -> Choice:
    if work.elements < 1 << 22:
        return Choice(False, "XLA fuses it with its neighbours")
    return Choice(True, "large arrays")

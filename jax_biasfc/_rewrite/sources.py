"""Weights that a traced function sees as an array, though the rewrite holds no such array.

They are `QuantizedWeights`, or floats that the quantizer is watching. Every use of either is known
to the rewrite, so what the quantizer learns is just what will happen to the packed weights.
"""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import jax
from jax import Array, lax

from jax_biasfc._base import dtypes
from jax_biasfc._formats.weights import QuantizedWeights
from jax_biasfc._rewrite import packed
from jax_biasfc._rewrite.views import View


class Watcher(Protocol):
    """Is told of each use of one array, while the function is traced."""

    def product(self, view: View, roles: str, x: Array) -> Callable[[Array], Array] | None:
        """`roles` has a letter for each cut: "k" if summed, "g" if a batch axis, and else "n".

        `x` has the cuts of "g" as axes, then one axis of rows, and then the cuts of "k". A function
        that is returned is applied to the product's result.
        """

    def lookup(self, view: View, cuts: Sequence[int], is_slice: bool) -> None:
        """Rows are read along `cuts`, by a gather or else by a slice."""

    def whole(self) -> None:
        """Anything else."""


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Watched:
    array: Array
    watcher: Watcher = dataclasses.field(metadata={"static": True})

    @property
    def shape(self) -> tuple[int, ...]:
        return self.array.shape

    @property
    def dtype(self) -> dtypes.DType:
        return self.array.dtype


def is_source(node: Any) -> bool:
    return isinstance(node, QuantizedWeights | Watched)


def stand_in(source: Any) -> Any:
    """The type of the array that the function sees."""
    return jax.typeof(source.array) if isinstance(source, Watched) else packed.stand_in(source)


def view_of(source: Any) -> View:
    view = View.of(source, source.shape) if isinstance(source, Watched) else packed.view_of(source)
    return view.replace(casts=(source.dtype,))


def floats_moved(move: Any, array: Array, indices: Any) -> Array:
    """`move(array, indices)`, where `move` copies some entries, without widening all of them.

    XLA moves bf16 values on the CPU by widening the whole array, and in a loop it keeps that copy.
    It does move integers as they are. The barrier ties the array to the indices, or XLA would take
    the cast to integers out of the loop, which is a copy too.
    """
    if array.dtype != jax.dtypes.bfloat16:
        return move(array, indices)
    array, indices = lax.optimization_barrier((array, indices))
    bits = move(lax.bitcast_convert_type(array, "uint16"), indices)
    return lax.bitcast_convert_type(bits, array.dtype)


def window(view: View, dtype: dtypes.DType | None = None) -> Array:
    """A copy of the entries that `view` takes, in the source's order, and before any cast.

    Packed weights are unpacked to `dtype`, or else to their own.
    """
    if isinstance(view.source, QuantizedWeights):
        return packed.window(view, dtype or view.source.dtype)
    if isinstance(view.source, Watched):
        return view.window(view.source.array)
    return floats_moved(
        lambda array, rest: rest.window(array), view.source, view.replace(source=None)
    )


def is_rows(view: View) -> bool:
    """Whether `view` is some rows of a table, so that to read it is a lookup and no copy."""
    if isinstance(view.source, QuantizedWeights):
        width = view.source.shape[-1]
        rows = view.first_within(width) - 1
        is_table = rows >= 0 and view.span(rows) == math.prod(view.source.shape[-2:])
    else:
        rows, is_table = 0, len(view.cuts) == len(view.source.shape) == 2
    return is_table and not view.cuts[rows].is_whole


def nbytes(view: View) -> int:
    """The stored bytes of the entries that `view` takes."""
    if isinstance(view.source, QuantizedWeights):
        return view.source.nbytes * view.size // view.span(0)
    return view.size * view.source.dtype.itemsize

"""`Source`: where the entries of a `View` are stored. Each kind of weights is a subclass.

`Packed` and `Watched` weights are lazy: the traced function sees an array, though the rewrite holds
none. Every use of either is known to the rewrite, so what the quantizer learns from watched weights
is just what will happen to the packed ones.
"""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, Protocol

import jax
import jax.numpy as jnp
from jax import Array, lax

from jax_biasfc._base import dtypes, mesh_types
from jax_biasfc._base.index_eqns import Gather
from jax_biasfc._formats.weights import QuantizedWeights
from jax_biasfc._rewrite import packed
from jax_biasfc._rewrite.views import View

# Takes an array and indices, and copies some of the array's entries.
Move = Callable[[Array, Any], Array]


class Watcher(Protocol):
    """Is told of each use of one array, while the function is traced."""

    def product(self, view: View, roles: str, x: Array) -> Callable[[Array], Array] | None:
        """`roles` has a letter for each cut: "k" if summed, "g" if a batch axis, and else "n".

        `x` has the cuts of "g" as axes, then one axis of rows, and then the cuts of "k". A function
        that is returned is applied to the product's result.

        A convolution's taps are summed too, and have "t". In `x` they come before those of "k",
        and the rows are a sample of its windows. A depthwise one has "g" for its outputs, and its
        `x` has no axes for those.
        """

    def lookup(self, view: View, cuts: Sequence[int], is_slice: bool) -> None:
        """Rows are read along `cuts`, by a gather or else by a slice."""

    def whole(self) -> None:
        """Anything else."""


def _floats_moved(move: Move, array: Array, indices: Any) -> Array:
    """`move(array, indices)`, without widening all of the array.

    XLA moves bf16 values on the CPU by widening the whole array, and in a loop it keeps that copy.
    It does move integers as they are. The barrier ties the array to the indices, or XLA would take
    the cast to integers out of the loop, which is a copy too.
    """
    if array.dtype != jnp.bfloat16:
        return move(array, indices)
    array, indices = lax.optimization_barrier((array, indices))
    bits = move(lax.bitcast_convert_type(array, "uint16"), indices)
    return lax.bitcast_convert_type(bits, array.dtype)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Source:
    """An ordinary array. The methods that take a view expect one of this source."""

    data: Any

    is_lazy: ClassVar[bool] = False
    is_packed: ClassVar[bool] = False
    is_watched: ClassVar[bool] = False

    @property
    def shape(self) -> tuple[int, ...]:
        return self.data.shape

    @property
    def dtype(self) -> dtypes.DType:
        return self.data.dtype

    @property
    def format(self) -> str:
        return self.dtype.name

    def stand_in(self) -> Any:
        """The type of the array that the function sees."""
        return jax.typeof(self.data)

    def view(self) -> View:
        """All of it, as the function sees it."""
        return View.of(self, self.stand_in().shape)

    def nbytes(self, view: View) -> int:
        """The stored bytes of the entries that `view` takes."""
        return view.size * self.dtype.itemsize

    def window(self, view: View, dtype: dtypes.DType | None = None) -> Array:
        """A copy of the entries that `view` takes, in the source's order, and before any cast.

        Packed weights are unpacked to `dtype`, or else to their own.
        """
        bare = view.replace(source=None)
        return _floats_moved(lambda array, bare: bare.window(array), self.data, bare)

    def is_rows(self, view: View) -> bool:
        """Whether `view` is some rows of a table, so that to read it is a lookup and no copy."""
        return len(view.cuts) == len(self.shape) == 2 and not view.cuts[0].is_whole

    def can_look_up(self, view: View, gather: Gather | None) -> bool:
        """Whether `look_up` serves this gather, or without one a `dynamic_slice`."""
        return not (view.is_sliced or view.is_transposed)

    def look_up(self, view: View, gather: Any, move: Move, indices: Any) -> Array:
        """`move` of the view, which reads only the entries that it takes. Casts may be left out."""
        return _floats_moved(move, self.data.reshape(view.shape), indices)

    def note_copy(self, view: View) -> None:
        """Is told that the program needs `view` as an array."""

    def can_shard(self, axis: int, devices: int) -> bool:
        """Whether devices can each take an equal part of an axis, as a source of their own."""
        return self.shape[axis] % devices == 0

    def specs(self, names: Sequence[mesh_types.MeshAxes], mesh: Any) -> Any:
        """A `PartitionSpec` for each leaf, from the mesh axes that split each axis."""
        return dataclasses.replace(self, data=mesh_types.named(mesh, names).spec)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Watched(Source):
    """Floats that the quantizer may pack."""

    watcher: Watcher = dataclasses.field(metadata={"static": True})

    is_lazy = is_watched = True

    def view(self) -> View:
        return super().view().replace(casts=(self.dtype,))

    def window(self, view: View, dtype: dtypes.DType | None = None) -> Array:
        return view.window(self.data)

    def can_look_up(self, view: View, gather: Gather | None) -> bool:
        # A slice of lazy weights is only another view, which a product may yet read.
        return gather is not None and all(
            gather.sizes[a] == n for a, n in enumerate(view.shape) if a not in gather.indexed
        )

    def look_up(self, view: View, gather: Any, move: Move, indices: Any) -> Array:
        return move(view.arranged(self.window(view)), indices)

    def note_copy(self, view: View) -> None:
        if self.is_rows(view):
            self.watcher.lookup(view, [0], True)
        else:
            self.watcher.whole()


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Packed(Source):
    """`QuantizedWeights`, whose layout only `packed` knows."""

    is_lazy = is_packed = True

    @property
    def format(self) -> str:
        return packed.describe(self.data)

    def stand_in(self) -> Any:
        return packed.stand_in(self.data)

    def view(self) -> View:
        view = packed.view_of(self.data)
        return view.replace(source=Packed(view.source), casts=(self.dtype,))

    def nbytes(self, view: View) -> int:
        return self.data.nbytes * view.size // view.span(0)

    def window(self, view: View, dtype: dtypes.DType | None = None) -> Array:
        return packed.window(view.replace(source=self.data), dtype or self.dtype)

    def is_rows(self, view: View) -> bool:
        rows = view.first_within(self.shape[-1]) - 1
        is_table = rows >= 0 and view.span(rows) == math.prod(self.shape[-2:])
        return is_table and not view.cuts[rows].is_whole

    def can_look_up(self, view: View, gather: Gather | None) -> bool:
        """It must take all of each row that it touches."""
        if gather is None or (along_k := packed.axes_along_k(view)) is None:
            return False
        chosen = gather.chosen_axes(view.shape)
        return all(a not in chosen and gather.sizes[a] == view.shape[a] for a in along_k)

    def look_up(self, view: View, gather: Any, move: Move, indices: Any) -> Array:
        """Looks up the numbers of the rows, and then unpacks those rows."""
        numbers, row = packed.row_numbers(view)
        along_k = [axis for axis, size in enumerate(row.shape) if size > 1]
        places = [gather.kept[axis] for axis in along_k]
        ids = move(numbers, indices).squeeze(places)
        unpacked = packed.rows(self.data, ids.reshape(-1), self.dtype)
        y = jax.vmap(lambda entries: row.arranged(row.window(entries)))(unpacked)
        y = y.reshape(*ids.shape, *(row.shape[axis] for axis in along_k))
        return jnp.moveaxis(y, range(ids.ndim, y.ndim), places)

    def can_shard(self, axis: int, devices: int) -> bool:
        return packed.can_shard(self.data, axis, devices)

    def specs(self, names: Sequence[mesh_types.MeshAxes], mesh: Any) -> Any:
        return Packed(packed.specs(self.data, names, mesh))


def of(argument: Any) -> Source:
    """The source of one of the walker's arguments: an array, `QuantizedWeights` or `Watched`."""
    if isinstance(argument, Source):
        return argument
    return Packed(argument) if isinstance(argument, QuantizedWeights) else Source(argument)


def is_source(argument: Any) -> bool:
    return of(argument).is_lazy


def stand_in(argument: Any) -> Any:
    return of(argument).stand_in()

"""Matches a `gather` or a `dynamic_slice` of a table. Emits one that reads only the chosen rows.

XLA would first unpack or widen the whole table, and in a loop it would keep that copy.
"""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jax_biasfc._base import equations, index_eqns, jax_compat, mesh_types
from jax_biasfc._base.dtypes import DType
from jax_biasfc._base.index_eqns import Gather
from jax_biasfc._formats.weights import QuantizedWeights
from jax_biasfc._rewrite import packed, products, shortcut, sources, values
from jax_biasfc._rewrite.pattern import Emitted, Pattern, Site
from jax_biasfc._rewrite.values import Value
from jax_biasfc._rewrite.views import View
from jax_biasfc._runtime import policy

_SMALL = 1 << 14  # entries; a table below this is widened in a few microseconds


def _is_narrow_table(value: Value) -> bool:
    if value.is_lazy or not value.is_fixed:
        return False
    aval = jax.typeof(value.array)
    if not isinstance(aval, jax.core.ShapedArray) or aval.ndim != 2 or not values.is_static(aval):
        return False
    if aval.size < _SMALL or aval.sharding.mesh.explicit_axes:
        return False
    view = value.best
    is_narrow = bool(view.casts) or aval.dtype == jnp.bfloat16
    return (
        is_narrow
        and not (view.is_sliced or view.is_transposed)
        and policy.default_platform() == "cpu"
    )


@dataclasses.dataclass(frozen=True)
class _Lookup:
    """The equation, on a table that is an array or a view."""

    gather: Gather | None  # `None` for a dynamic_slice
    sizes: tuple[int, ...]
    dtype: DType
    out_sharding: Any

    def _move(self, array: Array, indices: Any, fill: Any = 0) -> Array:
        if self.gather is None:
            return lax.dynamic_slice(array, indices, self.sizes, allow_negative_indices=False)
        return self.gather(array, indices[0], fill)

    def __call__(self, _: None, indices: list[Array], table: Any) -> Array:
        fill = float(self.gather.fill) if self.gather else 0
        if self.out_sharding is not None:
            unsharded = dataclasses.replace(self, out_sharding=None)
            names = mesh_types.axes_in(self.out_sharding)
            return mesh_types.untyped(unsharded, None, indices, table, result_axes=lambda: names)
        if not isinstance(table, View):
            return self._move(table, indices, fill)
        if isinstance(table.source, sources.Watched):
            return self._move(table.arranged(sources.window(table)), indices, fill)
        if isinstance(table.source, QuantizedWeights):
            y = self._packed_rows(table, indices)
        else:
            y = sources.floats_moved(self._move, table.source.reshape(table.shape), indices)
        if self.gather is None or not self.gather.fills:
            return y.astype(self.dtype)
        is_inside = self._move(jnp.ones(table.shape, bool), indices, False)
        return jnp.where(is_inside, y.astype(self.dtype), jnp.asarray(fill, self.dtype))

    def _packed_rows(self, table: View, indices: list[Array]) -> Array:
        """Looks up the numbers of the rows, and then unpacks those rows."""
        assert self.gather is not None
        numbers, row = packed.row_numbers(table)
        along_k = [axis for axis, size in enumerate(row.shape) if size > 1]
        places = [self.gather.kept[axis] for axis in along_k]
        ids = self._move(numbers, indices).squeeze(places)
        unpacked = packed.rows(table.source, ids.reshape(-1), table.source.dtype)
        y = jax.vmap(lambda entries: row.arranged(row.window(entries)))(unpacked)
        y = y.reshape(*ids.shape, *(row.shape[axis] for axis in along_k))
        return jnp.moveaxis(y, range(ids.ndim, y.ndim), places)


def _chosen_axes(gather: Gather, view: View) -> list[int]:
    """`vmap` of `table[i]` has an index for every axis, also for those that it takes whole."""
    shape = view.shape
    return [axis for axis in gather.indexed if not 1 < shape[axis] == gather.sizes[axis]]


def _takes_rows(gather: Gather, view: View) -> bool:
    """Whether it takes all of each row that it touches, so that packed rows serve it."""
    if isinstance(view.source, sources.Watched):
        return all(
            gather.sizes[a] == n for a, n in enumerate(view.shape) if a not in gather.indexed
        )
    along_k, chosen = packed.axes_along_k(view), _chosen_axes(gather, view)
    return along_k is not None and all(
        axis not in chosen and gather.sizes[axis] == view.shape[axis] for axis in along_k
    )


def _emit(site: Site) -> Emitted | None:
    (eqn,) = site.eqns
    table, result = site.value(eqn.invars[0]), equations.avals_of(eqn)[-1]
    if not (table.is_lazy or _is_narrow_table(table)) or result.size == 0:
        return None
    gather, view = index_eqns.gather(eqn) if jax_compat.kind(eqn) == "gather" else None, table.best
    # A slice of a lazy value is only another view, which a product may yet read.
    if table.is_lazy and (gather is None or not _takes_rows(gather, view)):
        return None
    sharding = products.explicit_sharding(result)
    lookup = _Lookup(gather, result.shape, result.dtype, sharding)
    indices = [jnp.asarray(site.array(atom)) for atom in eqn.invars[1:]]
    y = shortcut.bind(lookup, None, indices, view, table.array)
    (value,) = values.follow(eqn, [site.value(atom) for atom in eqn.invars], [y])
    if gather and value.made and isinstance(view.source, sources.Watched):
        cuts = [i for axis in _chosen_axes(gather, view) for i in view.axes[axis]]
        tell = functools.partial(view.source.watcher.lookup, view, cuts, False)
        # Matrices may be experts. They count as looked up only if more than `experts` reads them.
        if gather.takes_matrices(view.shape):
            value = value.replace(made=dataclasses.replace(value.made, on_read=tell))
        else:
            tell()
    return Emitted({eqn.outvars[0]: value})


PATTERN = Pattern(kinds=("gather", "dynamic_slice"), emit=_emit, wants=_is_narrow_table)

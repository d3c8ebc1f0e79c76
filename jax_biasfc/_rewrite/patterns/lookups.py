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
from jax_biasfc._primitive import shortcut
from jax_biasfc._rewrite import products, values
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
    is_narrow = bool(value.best.casts) or aval.dtype == jnp.bfloat16
    return is_narrow and policy.default_platform() == "cpu"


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
        y = table.source.look_up(table, self.gather, self._move, indices)
        if self.gather is None or not self.gather.fills:
            return y.astype(self.dtype)
        is_inside = self._move(jnp.ones(table.shape, bool), indices, False)
        return jnp.where(is_inside, y.astype(self.dtype), jnp.asarray(fill, self.dtype))


def _match(site: Site) -> _Lookup | str | None:
    (eqn,) = site.eqns
    table, result = site.value(eqn.invars[0]), equations.avals_of(eqn)[-1]
    if not (table.is_lazy or _is_narrow_table(table)) or result.size == 0:
        return None
    gather = index_eqns.gather(eqn) if jax_compat.kind(eqn) == "gather" else None
    if not table.best.source.can_look_up(table.best, gather):
        return "it takes no whole rows of the table as that is stored"
    return _Lookup(gather, result.shape, result.dtype, products.explicit_sharding(result))


def _emit(site: Site, lookup: _Lookup) -> Emitted:
    (eqn,), gather = site.eqns, lookup.gather
    operands = list(map(site.value, eqn.invars))
    indices, view = [jnp.asarray(site.array(atom)) for atom in eqn.invars[1:]], operands[0].best
    y = shortcut.bind(lookup, None, indices, view, operands[0].array)
    (value,) = values.follow(eqn, operands, [y])
    if gather and value.producer and view.source.is_watched:
        cuts = [i for axis in gather.chosen_axes(view.shape) for i in view.axes[axis]]
        tell = functools.partial(view.source.watcher.lookup, view, cuts, False)
        # Matrices may be experts. They count as looked up only if more than `experts` reads them.
        if gather.takes_matrices(view.shape):
            value = value.replace(producer=dataclasses.replace(value.producer, on_read=tell))
        else:
            tell()
    return Emitted({eqn.outvars[0]: value})


PATTERN = Pattern(
    name="lookup",
    kinds=("gather", "dynamic_slice"),
    match=_match,
    emit=_emit,
    wants=_is_narrow_table,
)

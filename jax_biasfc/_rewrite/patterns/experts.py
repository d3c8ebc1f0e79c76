"""Mixtures of experts, in which each token is multiplied by the matrices that it picks.

`RAGGED` matches a `ragged_dot`, and `GATHERED` a `dot_general` with matrices gathered from a
stack. Both emit one indexed product, whose kernel reads each chosen matrix once for all its rows.
"""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jax_biasfc._base import axes, dot_eqns, dtypes, equations, index_eqns
from jax_biasfc._formats.weights import QuantizedWeights
from jax_biasfc._rewrite import history, products, report, shortcut, sources, values
from jax_biasfc._rewrite.contraction import Contraction
from jax_biasfc._rewrite.pattern import Emitted, Pattern, Site
from jax_biasfc._rewrite.patterns import dense
from jax_biasfc._rewrite.report import Outcome
from jax_biasfc._rewrite.values import Value
from jax_biasfc._rewrite.views import View
from jax_biasfc._runtime import policy

_SHOWN_TOGETHER = 32  # picks of one matrix that a watcher is shown at a time


@dataclasses.dataclass(frozen=True)
class _Picks:
    """`product` for each entry of `picks`, which numbers a matrix through the `stack` axes.

    Its first letters in `x` and the result, `letters`, are the axes of `picks`. `x` may lack some.
    A negative pick stands for a matrix that is all `fill`.
    """

    product: Contraction  # of one pick
    letters: str
    x: str
    stack: tuple[int, ...]
    fill: str  # "0" or "nan"
    # If the matrices were reshaped or sliced: their new shape, and the part of each axis.
    cuts: tuple[tuple[int, int, int], ...] | None = None

    def matrix(self, table: View, pick: Any) -> View | None:
        view: View | None = table
        for axis in reversed(self.stack):
            pick, index = divmod(pick, table.shape[axis]) if axis != self.stack[0] else (0, pick)
            view = view and view.picked(axis, index)
        if self.cuts is None:
            return view
        view = view and view.reshaped([extent for extent, _, _ in self.cuts])
        for axis, (_, start, size) in enumerate(self.cuts):
            view = view and view.sliced(axis, start, size)
        return view and view.reshaped([size for _, _, size in self.cuts if size > 1])

    def __call__(self, x: Array, picks: Array, table: View) -> Array:
        # A pick that needs no matrix takes one that another pick reads anyway.
        spare = jnp.maximum(picks.max(), 0)

        def one(x: Array, pick: Array) -> Array:
            view = self.matrix(table, jnp.where(pick < 0, spare, pick))
            assert view is not None
            return self.product(x, None, view)

        each: Any = one
        for letter in reversed(self.letters):
            each = jax.vmap(each, (0 if letter in self.x else None, 0))
        y = each(x, picks)
        is_missing = lax.broadcast_in_dim(picks < 0, y.shape, range(picks.ndim))
        # Multiplying by NaN keeps the result linear in `x`, which a constant NaN would not.
        if self.fill == "nan":
            return y * jnp.where(is_missing, jnp.nan, 1).astype(y.dtype)
        return lax.select(is_missing, jnp.zeros_like(y), y)

    def show(self, x: Array, picks: Array, table: View) -> Callable[[Array], Array] | None:
        """Tells the table's watcher of the rows that each matrix gets, padded with zeros.

        It returns what the watcher does to the result.
        """
        count, step = math.prod(table.shape[axis] for axis in self.stack), _SHOWN_TOGETHER
        sizes = dict(zip(self.x + self.letters, x.shape + picks.shape, strict=True))
        x = axes.merge(x, self.x, [self.letters, *self.product.x], sizes)
        picks = jnp.where(picks < 0, count, picks).reshape(-1)
        order, counts = jnp.argsort(picks), jnp.bincount(picks, length=count + 1)[:count]
        ends, steps = jnp.cumsum(counts), -(-counts // step)
        row = axes.fresh(1, taken=self.product.x + self.product.w)
        product = dataclasses.replace(
            self.product, x=row + self.product.x, result=row + self.product.result
        )

        def show(i: Array) -> Any:
            last = jnp.cumsum(steps)
            pick = jnp.minimum((last <= i).sum(), last.argmax()).astype(dtypes.INT32)
            rows = ends[pick] - counts[pick] + (i - last[pick] + steps[pick]) * step
            rows = rows + jnp.arange(step, dtype=rows.dtype)
            taken = x[order[rows]]
            is_own = lax.broadcast_in_dim(rows < ends[pick], taken.shape, [0])
            view = self.matrix(table, pick)
            assert view is not None
            shown = product.inputs_by_cut(lax.select(is_own, taken, jnp.zeros_like(taken)), view)
            return table.source.watcher.product(view, product.roles(view), shown)

        turns = jnp.arange(picks.size // step + min(count, picks.size), dtype=counts.dtype)
        change: Callable[[Array], Array] | None = show(turns[0])
        lax.map(lambda i: show(i) and None, turns[1:])
        return change


def _outcome(each: _Picks, x: Any, picks: Any, table: Value) -> Outcome | None:
    """What becomes of the products. `None` if no kernel can read the matrices in place."""
    one_x = jax.ShapeDtypeStruct(x.shape[x.ndim - len(each.product.x) :], x.dtype)
    view, product = each.matrix(table.best, jnp.zeros((), dtypes.INT32)), each.product
    if view is None or not {"k", "n"} <= {product.roles(view)[i] for i in view.order}:
        return None
    if isinstance(view.source, sources.Watched):
        choice = policy.Choice(False, "it is being quantized")
    elif (reading := product.reading(view)) is None:
        return None
    elif isinstance(view.source, QuantizedWeights):
        choice = products.choose_packed(product, reading, one_x)
    elif view.source.dtype in (*dtypes.KERNEL_FLOATS, dtypes.INT8):
        op, types = product.op(reading, one_x)
        choice = policy.predict(*op.for_each(picks.size, ("x", "index"), types))
    else:
        return None
    read = min(picks.size, math.prod(table.best.shape[axis] for axis in each.stack))
    stored = products.stored_as(view)
    return Outcome(
        f"{each.x},{each.letters}{product.w}->{each.letters}{product.result}",
        report.describe(x),
        report.describe(jax.ShapeDtypeStruct(table.best.shape, view.source.dtype)),
        *choice,
        absorbed=("experts",),
        nbytes=stored["nbytes"] * read,
        format=stored["format"],
        copied=table.origin == "copy",
    )


def _multiplied(
    each: _Picks, x: Array, picks: Array, table: Value, plain: Any, direct: Any, others: Any = None
) -> tuple[Array, Outcome] | None:
    """`plain(x, others, direct)` is the same product as the program had it, for its derivatives."""
    outcome = _outcome(each, x, picks, table)
    is_watched = isinstance(table.best.source, sources.Watched)
    if outcome is None or not (outcome.native or is_watched):
        return None
    change = each.show(x, picks, table.best) if is_watched else None
    fun = history.Either(plain, _OnStored(each))
    direct = None if table.is_lazy else direct
    stored = (picks, table.best)
    y = shortcut.bind(fun, x, others, stored, direct, is_affine=True, outcome=outcome)
    return y if change is None else change(y), outcome


@dataclasses.dataclass(frozen=True)
class _OnStored:
    each: _Picks

    def __call__(self, x: Array, _: Any, stored: tuple[Array, View]) -> Array:
        return self.each(x, *stored)


def _as_floats(x: Any, dtype: dtypes.DType) -> Array:
    return jnp.asarray(x, x.dtype if x.dtype in dtypes.KERNEL_FLOATS else dtype)


def _ragged(site: Site) -> Emitted | None:
    (eqn,) = site.eqns
    (x_type, w_type, sizes_type, out), dot = equations.avals_of(eqn), dot_eqns.ragged_dot(eqn)
    table = site.value(eqn.invars[1])
    if dot is None or sizes_type.ndim != 1 or dense.obstacle(eqn, table.is_lazy, dot.dot):
        return None
    if out.sharding.mesh.explicit_axes or not values.is_static(x_type):
        return None
    x_letters, w_letters, _ = dense.spelled(dot.dot, x_type.ndim, w_type.ndim)
    row, w_letters = x_letters[dot.ragged], axes.without(w_letters, w_letters[dot.group])
    one_x = axes.without(x_letters, row)
    product = Contraction(
        x=one_x,
        w=w_letters,
        result=axes.without(one_x, w_letters) + axes.without(w_letters, one_x),
        dtype=out.dtype,
        precision=None if dot.dot.names_algorithm else dot.dot.precision,
    )
    sizes = jnp.asarray(site.array(eqn.invars[2]))
    ends, rows = jnp.cumsum(sizes, dtype=dtypes.INT32), lax.iota("int32", x_type.shape[dot.ragged])
    picks = (ends[None] <= rows[:, None]).sum(1, dtype=dtypes.INT32)
    picks = jnp.where(picks < len(sizes), picks, -1)  # Rows beyond the last group come out as zero.
    place = axes.without(x_letters, w_letters).index(row)
    x = jnp.moveaxis(_as_floats(site.array(eqn.invars[0]), out.dtype), dot.ragged, 0)
    each = _Picks(product, row, row + one_x, (dot.group,), "0")
    found = _multiplied(each, x, picks, table, _RaggedDot(dot, place), table.array, sizes)
    if found is None:
        return None
    return Emitted({eqn.outvars[0]: Value(jnp.moveaxis(found[0], 0, place))}, [found[1]])


@dataclasses.dataclass(frozen=True)
class _RaggedDot:
    """The equation itself, with the ragged axis first in `x` and in the result."""

    dot: dot_eqns.RaggedDot
    place: int  # of that axis in the equation's result

    def __call__(self, x: Array, sizes: Array, w: Array) -> Array:
        return jnp.moveaxis(self.dot(jnp.moveaxis(x, 0, self.dot.ragged), w, sizes), self.place, 0)


@dataclasses.dataclass(frozen=True)
class _OnGathered:
    product: Contraction

    def __call__(self, x: Array, _: None, w: Array) -> Array:
        return self.product(x, None, View.of(w, w.shape))


def _pick_numbers(gather: index_eqns.Gather, indices: Array, shape: Sequence[int]) -> Array:
    """For each matrix of the result, its number in the stack, or -1 if it is filled in."""
    sizes = [n if size < n else 1 for size, n in zip(gather.sizes, shape, strict=True)]
    numbers = jnp.arange(math.prod(sizes), dtype=dtypes.INT32).reshape(sizes)
    return gather(numbers, indices, -1)


def _gathered(site: Site) -> Emitted | None:
    for product, x_atom, w in dense.readings(site):
        past = history.past(w, (*values.REARRANGING, "slice", "split", "unstack"))
        if past is None or past.root.made is None or history.kind(past.root) != "gather":
            continue
        eqn, (table, indices) = past.root.made.eqn, past.root.made.operands
        gather, (w_type, _, taken) = index_eqns.gather(eqn), equations.avals_of(eqn)
        if not values.is_viewable(w_type) or not gather.takes_matrices(w_type.shape):
            continue
        is_float = all(new in dtypes.KERNEL_FLOATS for _, new in past.converts)
        if not (is_float if table.is_lazy else past.is_exact) or site.value(x_atom).is_lazy:
            continue
        if (found := history.axis_of_each_cut(past.view, taken.shape)) is None:
            continue
        view, is_pick = found[0], [axis not in gather.kept.values() for axis in found[1]]
        pairs = list(zip(view.cuts, is_pick, strict=True))
        if gather.fill not in ("0", "0.0", "nan") or any(p and not c.is_whole for c, p in pairs):
            continue
        cut = history.ByCuts.of(product, x_atom.aval.shape, view)
        spelled, sizes = cut.product, cut.sizes
        kinds = zip(spelled.w, [p for c, p in pairs if c.size > 1], strict=True)
        letters = "".join(letter for letter, p in kinds if p)
        one = [axes.without(s, letters) for s in (spelled.x, spelled.w, spelled.result)]
        # Sums over the picks are added up before they are rounded.
        dtype = (
            dtypes.wide(product.dtype) if axes.without(letters, spelled.result) else product.dtype
        )
        w_atom = site.eqns[0].invars[site.eqns[0].invars[0] is x_atom]
        shared = dense.shared_entries(site.graph, site.eqns[0], x_atom, w_atom)
        spelled = dataclasses.replace(spelled, shared=shared // axes.count(letters, sizes))
        each = _Picks(
            dataclasses.replace(spelled, x=one[0], w=one[1], result=one[2], dtype=dtype),
            letters,
            axes.only(letters, spelled.x) + one[0],
            tuple(a for a, n in enumerate(w_type.shape) if gather.sizes[a] < n),
            "nan" if gather.fill == "nan" else "0",
            tuple(tuple(c) for c, p in pairs if not p),  # type: ignore[misc]
        )
        picks = _pick_numbers(gather, indices.array, w_type.shape)
        x = _as_floats(site.array(x_atom), product.dtype).reshape(cut.x_shape)
        plain = dataclasses.replace(each.product, x=each.x, w=spelled.w, result=letters + one[2])
        result = _multiplied(
            each,
            axes.align(x, spelled.x, each.x),
            picks.reshape(axes.shape_of(letters, sizes)),
            table,
            _OnGathered(plain),
            history.in_stored_order(w.array, view),
        )
        if result is not None:
            y = axes.sum_to(result[0], plain.result, spelled.result).astype(product.dtype)
            return dense.emitted(site, y.reshape(cut.result_shape), result[1])
    return None


RAGGED = Pattern(kinds=("ragged_dot",), emit=_ragged)
GATHERED = Pattern(kinds=("dot_general",), match=dense.match, emit=_gathered)

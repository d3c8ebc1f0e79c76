"""Mixtures of experts, in which each token is multiplied by the matrices that it picks.

`RAGGED` matches a `ragged_dot`, and `GATHERED` a `dot_general` with matrices gathered from a
stack. Both emit one indexed product, whose kernel reads each chosen matrix once for all its rows.
"""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jax_biasfc._base import axes, dot_eqns, dtypes, equations, index_eqns
from jax_biasfc._primitive import shortcut
from jax_biasfc._rewrite import history, products, report, values
from jax_biasfc._rewrite.contraction import Contraction
from jax_biasfc._rewrite.pattern import Emitted, Pattern, Site
from jax_biasfc._rewrite.patterns import dense
from jax_biasfc._rewrite.report import Outcome
from jax_biasfc._rewrite.sources import Source
from jax_biasfc._rewrite.values import Producer, Value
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
        count, together = math.prod(table.shape[axis] for axis in self.stack), _SHOWN_TOGETHER
        sizes = dict(zip(self.x + self.letters, x.shape + picks.shape, strict=True))
        x = axes.merge(x, self.x, [self.letters, *self.product.x], sizes)
        picks = jnp.where(picks < 0, count, picks).reshape(-1)
        order, counts = jnp.argsort(picks), jnp.bincount(picks, length=count + 1)[:count]
        ends, turns_of = jnp.cumsum(counts), -(-counts // together)
        row = axes.fresh(1, taken=self.product.x + self.product.w)
        product = dataclasses.replace(
            self.product, x=row + self.product.x, result=row + self.product.result
        )

        def show(i: Array) -> Any:
            last = jnp.cumsum(turns_of)
            pick = jnp.minimum((last <= i).sum(), last.argmax()).astype(dtypes.INT32)
            rows = ends[pick] - counts[pick] + (i - last[pick] + turns_of[pick]) * together
            rows = rows + jnp.arange(together, dtype=rows.dtype)
            taken = x[order[rows]]
            is_own = lax.broadcast_in_dim(rows < ends[pick], taken.shape, [0])
            view = self.matrix(table, pick)
            assert view is not None
            shown = product.inputs_by_cut(lax.select(is_own, taken, jnp.zeros_like(taken)), view)
            return table.source.watcher.product(view, product.roles(view), shown)

        turns = jnp.arange(picks.size // together + min(count, picks.size), dtype=counts.dtype)
        change: Callable[[Array], Array] | None = show(turns[0])
        lax.map(lambda i: show(i) and None, turns[1:])
        return change


def _outcome(each: _Picks, x: Any, count: int, table: Value) -> Outcome | str:
    """What becomes of `count` picks' products with rows of the type `x`, or why XLA keeps them."""
    product = each.product
    one_x = jax.ShapeDtypeStruct(x.shape[x.ndim - len(product.x) :], x.dtype)
    view = each.matrix(table.best, jnp.zeros((), dtypes.INT32))
    if view is None or not {"k", "n"} <= {product.roles(view)[i] for i in view.order}:
        return "a pick is no matrix of the stack"
    if view.source.is_watched:
        choice = products.WATCHED
    elif (reading := product.reading(view)) is None:
        return "no kernel reads a matrix where it lies"
    elif view.source.is_packed:
        choice = products.choose_packed(product, reading, one_x)
    elif view.source.dtype in (*dtypes.KERNEL_FLOATS, dtypes.INT8):
        op, operands = product.op(reading, one_x)
        choice = policy.predict(*op.for_each(count, ("x", "index"), operands))
    else:
        return f"they are {view.source.dtype}"
    if not (choice.native or view.source.is_watched):
        return choice.reason
    read = min(count, math.prod(table.best.shape[axis] for axis in each.stack))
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
        multiplications=count * product.multiplications(one_x.shape, view.shape),
    )


class _Experts(NamedTuple):
    """What both spellings come to."""

    each: _Picks
    table: Value
    plain: Any  # of `x`, other operands and weights: the product as the program had it
    outcome: Outcome

    def multiplied(self, x: Array, picks: Array, direct: Any, others: Any = None) -> Array:
        """Derivatives are those of `plain(x, others, direct)`."""
        each, table, plain, outcome = self
        change = each.show(x, picks, table.best) if table.best.source.is_watched else None
        fun, stored = history.Either(plain, _OnStored(each)), (picks, table.best)
        direct = None if table.is_lazy else direct
        y = shortcut.bind(fun, x, others, stored, direct, is_affine=True, outcome=outcome)
        return y if change is None else change(y)


@dataclasses.dataclass(frozen=True)
class _OnStored:
    each: _Picks

    def __call__(self, x: Array, _: Any, stored: tuple[Array, View]) -> Array:
        return self.each(x, *stored)


def _float_type(x: Any, dtype: dtypes.DType) -> dtypes.DType:
    return x.dtype if x.dtype in dtypes.KERNEL_FLOATS else dtype


def _match_ragged(site: Site) -> _Experts | str:
    (eqn,) = site.eqns
    (x_type, w_type, sizes_type, out), dot = equations.avals_of(eqn), dot_eqns.ragged_dot(eqn)
    table = site.value(eqn.invars[1])
    if dot is None or sizes_type.ndim != 1:
        return "it has batch axes, or sums over its ragged axis"
    if reason := dense.obstacle(eqn, table.is_lazy, dot.dot):
        return reason
    if out.sharding.mesh.explicit_axes or not values.is_static(x_type):
        return "its mesh is explicit, or its rows are symbolic"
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
    each = _Picks(product, row, row + one_x, (dot.group,), "0")
    shape = axes.shape_of(each.x, dict(zip(x_letters, x_type.shape, strict=True)))
    outcome = _outcome(
        each, jax.ShapeDtypeStruct(shape, _float_type(x_type, out.dtype)), shape[0], table
    )
    plain = _RaggedDot(dot, axes.without(x_letters, w_letters).index(row))
    return outcome if isinstance(outcome, str) else _Experts(each, table, plain, outcome)


def _emit_ragged(site: Site, found: _Experts) -> Emitted:
    (eqn,), dot = site.eqns, found.plain.dot
    x, sizes = site.array(eqn.invars[0]), jnp.asarray(site.array(eqn.invars[2]))
    x = jnp.moveaxis(jnp.asarray(x, _float_type(x, dot.dtype)), dot.ragged, 0)
    ends, rows = jnp.cumsum(sizes, dtype=dtypes.INT32), lax.iota("int32", len(x))
    picks = (ends[None] <= rows[:, None]).sum(1, dtype=dtypes.INT32)
    picks = jnp.where(picks < len(sizes), picks, -1)  # Rows beyond the last group come out as zero.
    y = jnp.moveaxis(found.multiplied(x, picks, found.table.array, sizes), 0, found.plain.place)
    return Emitted({eqn.outvars[0]: Value(y)}, found.outcome, found.table)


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
        return self.product(x, None, Source(w).view())


def _pick_numbers(gather: index_eqns.Gather, indices: Array, shape: Sequence[int]) -> Array:
    """For each matrix of the result, its number in the stack, or -1 if it is filled in."""
    sizes = [n if size < n else 1 for size, n in zip(gather.sizes, shape, strict=True)]
    numbers = jnp.arange(math.prod(sizes), dtype=dtypes.INT32).reshape(sizes)
    return gather(numbers, indices, -1)


class _Gathered(NamedTuple):
    experts: _Experts
    sides: dense.Sides
    producer: Producer  # the gather
    view: View  # the weights, among its results
    cut: history.ByCuts


def _match_gathered(site: Site, sides: dense.Sides) -> _Gathered | str | None:
    product, x_atom, w_atom, w = sides
    past = history.past(w, (*values.REARRANGING, "slice", "split", "unstack"))
    if past is None or (producer := past.root.producer) is None or past.root.kind != "gather":
        return None
    gather, (w_type, _, taken) = index_eqns.gather(producer.eqn), equations.avals_of(producer.eqn)
    if not values.is_viewable(w_type) or not gather.takes_matrices(w_type.shape):
        return None
    table, is_float = (
        producer.operands[0],
        all(new in dtypes.KERNEL_FLOATS for _, new in past.converts),
    )
    if not (is_float if table.is_lazy else past.is_exact):
        return "the picked matrices are rounded"
    if gather.fill not in ("0", "0.0", "nan"):
        return f"a missing matrix is filled with {gather.fill}"
    if site.value(x_atom).is_lazy or not (
        found := history.axis_of_each_cut(past.view, taken.shape)
    ):
        return None
    view, is_pick = found[0], [axis not in gather.kept.values() for axis in found[1]]
    pairs = list(zip(view.cuts, is_pick, strict=True))
    if any(p and not c.is_whole for c, p in pairs):
        return "only some of the picks are multiplied"

    cut = history.ByCuts.of(product, x_atom.aval.shape, view)
    spelled = cut.product
    kinds = zip(spelled.w, [p for c, p in pairs if c.size > 1], strict=True)
    letters = "".join(letter for letter, p in kinds if p)
    count = axes.count(letters, cut.sizes)
    one = dataclasses.replace(
        spelled,
        x=axes.without(spelled.x, letters),
        w=axes.without(spelled.w, letters),
        result=axes.without(spelled.result, letters),
        # Sums over the picks are added up before they are rounded.
        dtype=dtypes.wide(product.dtype)
        if axes.without(letters, spelled.result)
        else product.dtype,
        shared=dense.shared_entries(site.graph, site.eqns[0], x_atom, w_atom) // count,
    )
    each = _Picks(
        one,
        letters,
        axes.only(letters, spelled.x) + one.x,
        tuple(a for a, n in enumerate(w_type.shape) if gather.sizes[a] < n),
        "nan" if gather.fill == "nan" else "0",
        tuple(c for c, p in pairs if not p),
    )
    x_type = axes.shape_of(each.x, cut.sizes), _float_type(x_atom.aval, product.dtype)
    if isinstance(outcome := _outcome(each, jax.ShapeDtypeStruct(*x_type), count, table), str):
        return outcome
    plain = dataclasses.replace(one, x=each.x, w=spelled.w, result=letters + one.result)
    return _Gathered(_Experts(each, table, _OnGathered(plain), outcome), sides, producer, view, cut)


def _emit_gathered(site: Site, found: _Gathered) -> Emitted:
    experts, (product, x_atom, _, w), producer, view, cut = found
    shape, each = equations.avals_of(producer.eqn)[0].shape, experts.each
    picks = _pick_numbers(index_eqns.gather(producer.eqn), producer.operands[1].array, shape)
    x = jnp.asarray(site.array(x_atom), _float_type(x_atom.aval, product.dtype))
    y = experts.multiplied(
        axes.align(x.reshape(cut.x_shape), cut.product.x, each.x),
        picks.reshape(axes.shape_of(each.letters, cut.sizes)),
        history.in_stored_order(w.array, view),
    )
    y = axes.sum_to(y, each.letters + each.product.result, cut.product.result).astype(product.dtype)
    return dense.emitted(site, y.reshape(cut.result_shape), experts.outcome, experts.table)


RAGGED = Pattern(name="experts", kinds=("ragged_dot",), match=_match_ragged, emit=_emit_ragged)
GATHERED = dense.looking_back("experts", _match_gathered, _emit_gathered, either_side=True)

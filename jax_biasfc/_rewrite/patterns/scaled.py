"""Matches a `dot_general` with weights that the program computes from int8 or 4-bit codes.

Emits a `ScaledProduct`, which reads the codes and their scales where they lie.
"""

import dataclasses
import re
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from jax_biasfc._base import axes, dtypes
from jax_biasfc._primitive import shortcut
from jax_biasfc._primitive.scaled_product import ScaledProduct
from jax_biasfc._rewrite import codes, history, report
from jax_biasfc._rewrite.contraction import NAME, Contraction
from jax_biasfc._rewrite.pattern import Emitted, Site
from jax_biasfc._rewrite.patterns import dense
from jax_biasfc._rewrite.report import Outcome
from jax_biasfc._rewrite.views import View
from jax_biasfc._runtime import costs, policy

# Up to here, float32 holds every sum of products of int8 and 4-bit integers exactly.
_MOST_EXACT_DEPTH = (1 << 24) // (128 * 15)
_LETTERS = {"x": "gmk", "index": "g", "scale_row": "gh", "scale": "rc", "zero_point": "rc"}


@dataclasses.dataclass(frozen=True)
class _Call:
    """`op`, on codes or on the weights that the program computes."""

    op: ScaledProduct

    @property
    def as_dot(self) -> Contraction:
        """What a checkpoint's policy is shown."""
        return Contraction(x="gmk", w="nk", result="gmn", dtype=self.op.dtype)

    def __call__(self, x: Array, _: None, w: Any) -> Array:
        if not isinstance(w, Array):
            return self.op(x=x, **w)[0]
        spec, w = "gnk" if self.op.transposed else "gkn", w.reshape(-1, *self.op.matrix)
        wide = x.astype(dtypes.FLOAT32), w.astype(dtypes.FLOAT32)
        return jnp.einsum(f"gmk,{spec}->gmn", *wide).astype(self.op.dtype)


def _tables(coded: codes.Coded, groups: int, height: int, width: int) -> dict[str, Array] | None:
    """The operands that say what each code stands for."""
    scale, zero = coded.scale, coded.zero_point
    if scale is None:
        like = zero or codes.Factor(jnp.ones(()), ((groups * height * width, False),))
        scale = dataclasses.replace(like, table=jnp.ones_like(like.table, dtypes.INT8))
    if zero and zero.table.size == 1 and zero.gather is None:
        table = jnp.broadcast_to(zero.table.reshape(()), scale.table.shape)
        zero = dataclasses.replace(scale, table=table)
    if (zero and not zero.lies_like(scale)) or (found := scale.by_rows(width)) is None:
        return None
    tables = {"scale_row": found[1].reshape(groups, height)}
    tables["scale"] = scale.table.reshape(-1, found[0])
    return tables | ({"zero_point": zero.table.reshape(-1, found[0])} if zero else {})


class _Match(NamedTuple):
    sides: dense.Sides
    view: View  # the weights, among those that were computed from the codes
    coded: codes.Coded
    cut: history.ByCuts
    letters: tuple[str, ...]  # of the codes: the groups, the stored rows, and along those rows
    tables: dict[str, Array]


def _match(site: Site, sides: dense.Sides) -> _Match | str | None:
    product, x_atom, _, w = sides
    past, given = history.past(w, until=dtypes.INT8), site.value(x_atom)
    if past is None or given.is_lazy or not (coded := codes.recognized(past.root, product.dtype)):
        return None
    if coded.is_plain and coded.bits == 8 and not coded.unsigned:  # Dense kernels read those.
        return None
    # Unscaled codes fit every float type that a kernel has.
    rounded = [
        new
        for old, new in past.converts
        if not codes.keeps_values(old, new, new if coded.is_plain else product.dtype)
    ]
    if rounded:
        return f"the weights are rounded to {rounded[0]}"
    cut = history.ByCuts.of(product, x_atom.aval.shape, past.view)
    spelled = cut.product
    if not (matrix := re.search("(k+)(n+)$", cut.roles) or re.search("(n+)(k+)$", cut.roles)):
        return "their last axes are no matrix"
    if product.dtype == dtypes.INT32:
        is_narrow = coded.is_plain and coded.bits == 4 and history.of_int8(given) is not None
        if (
            not is_narrow
            or axes.count(axes.only(spelled.w, spelled.x), cut.sizes) > _MOST_EXACT_DEPTH
        ):
            return "float32 would not hold the sums exactly"
    elif dtypes.FLOAT64 in (product.dtype, x_atom.aval.dtype):
        return "their kernel has no float64"
    letters = tuple(spelled.w[a:b] for a, b in [(0, matrix.start()), *matrix.regs[1:]])
    count, height, width = (axes.count(run, cut.sizes) for run in letters)
    if width * coded.bits % 8:
        return "a row ends within a byte"
    if (tables := _tables(coded, count, height, width)) is None:
        return "the scales and zero points are no tables of whole rows"
    fills = [
        f and f.gather and f.gather.fills and f.gather.fill for f in (coded.scale, coded.zero_point)
    ]
    if any(fills) and fills[0] != "nan":
        return "a missing scale is filled with a number"
    return _Match(sides, past.view, coded, cut, letters, tables)


def _outcome(found: _Match, choice: costs.Choice) -> Outcome:
    (product, x_atom, *_), view, coded, _, _, tables = found
    name = f"{'u' * coded.unsigned}int{coded.bits}"
    table_bytes = sum(tables[n].nbytes for n in ("scale", "zero_point") if n in tables)
    return Outcome(
        str(product),
        report.describe(x_atom.aval),
        f"{name}[{','.join(map(str, view.shape))}]",
        *choice,
        absorbed=("slice",) * coded.codes.is_sliced
        + ("convert",)
        + ("scale",) * (not coded.is_plain),
        nbytes=view.size * coded.bits // 8 + table_bytes * (not coded.is_plain),
        format=name,
        copied=coded.origin == "copy",
        multiplications=product.multiplications(x_atom.aval.shape, view.shape),
    )


def _emit(site: Site, found: _Match) -> Emitted | str:
    (product, x_atom, _, w), view, coded, cut, (groups, outer, inner), tables = found
    spelled, sizes, transposed = cut.product, cut.sizes, cut.roles[-1] == "k"
    depth, columns = (inner, outer) if transposed else (outer, inner)
    rows, count, source = (
        axes.without(spelled.x, spelled.w),
        axes.count(groups, sizes),
        coded.codes.source,
    )
    first = coded.codes.positions(len(coded.codes.cuts) - len(coded.codes.order)) * count
    stored = tables | {"codes": source.data, "index": first + jnp.arange(count, dtype="int32")}
    x = jnp.asarray(site.array(x_atom))
    x = x if x.dtype in dtypes.KERNEL_FLOATS else x.astype(dtypes.FLOAT32)
    x = axes.merge(x.reshape(cut.x_shape), spelled.x, [groups, rows, depth], sizes)
    is_last = product.dtype in dtypes.NARROW_FLOATS and not axes.without(groups, spelled.result)
    letters = _LETTERS | {"codes": axes.fresh(len(source.shape), taken="gmknhrc")}
    op = ScaledProduct(
        name=NAME,
        inputs=tuple((name, letters[name]) for name in ("x", *stored)),
        outputs=((product.dtype if is_last else dtypes.FLOAT32, "gmn"),),
        implementation=None,
        matrix=(axes.count(outer, sizes), axes.count(inner, sizes)),
        transposed=transposed,
        bits=coded.bits,
        unsigned=coded.unsigned,
    )
    if not (choice := policy.predict(op, stored | {"x": x})).native:
        return choice.reason
    outcome = _outcome(found, choice)
    direct = None if coded.is_plain else history.in_stored_order(w.array, view)
    y = shortcut.bind(_Call(op), x, None, stored, direct, is_affine=True, outcome=outcome)
    if coded.scale and coded.scale.gather and coded.scale.gather.fills:
        is_missing = tables["scale_row"] < 0  # Such a row of weights is NaN.
        is_missing = is_missing if transposed else is_missing.any(1, keepdims=True)
        y = y * jnp.where(is_missing[:, None], jnp.nan, 1).astype(y.dtype)
    y = axes.unmerge(y, groups + rows + columns, spelled.result, sizes)
    return dense.emitted(site, y.astype(product.dtype).reshape(cut.result_shape), outcome, w)


PATTERN = dense.looking_back("codes", _match, _emit, integers=True)

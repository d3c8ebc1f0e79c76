"""Matches a `dot_general` with weights that the program computes from int8 or 4-bit codes.

Emits a `ScaledProduct`, which reads the codes and their scales where they lie.
"""

import dataclasses
import math
import re
from typing import Any

import jax.numpy as jnp
from jax import Array

from jax_biasfc._base import axes, dtypes, equations
from jax_biasfc._primitive.scaled_product import ScaledProduct
from jax_biasfc._rewrite import codes, history, report, shortcut
from jax_biasfc._rewrite.contraction import NAME, Contraction
from jax_biasfc._rewrite.pattern import Emitted, Pattern, Site
from jax_biasfc._rewrite.patterns import dense
from jax_biasfc._rewrite.report import Outcome
from jax_biasfc._runtime import policy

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


def _emit(site: Site) -> Emitted | None:
    out = equations.avals_of(site.eqns[0])[-1]
    for product, x_atom, w in dense.readings(site, is_ordered=True, integers=True):
        past = history.past(w, until=dtypes.INT8)
        if past is None or not all(codes.keeps_values(*types) for types in past.converts):
            return None
        coded, given = codes.recognized(past.root), site.value(x_atom)
        if coded is None or given.is_lazy:
            return None
        is_plain = not (coded.scale or coded.zero_point)
        if is_plain and coded.bits == 8 and not coded.unsigned:  # Dense kernels read those.
            return None
        cut = history.ByCuts.of(product, x_atom.aval.shape, past.view)
        spelled, sizes = cut.product, cut.sizes
        if (
            matrix := re.search("(k+)(n+)$", cut.roles) or re.search("(n+)(k+)$", cut.roles)
        ) is None:
            return None
        groups, outer, inner = (spelled.w[a:b] for a, b in [(0, matrix.start()), *matrix.regs[1:]])
        count, height, width = (axes.count(run, sizes) for run in (groups, outer, inner))
        transposed = cut.roles[-1] == "k"
        depth, columns = (inner, outer) if transposed else (outer, inner)
        if out.dtype == dtypes.INT32:
            is_exact = is_plain and coded.bits == 4 and history.of_int8(given) is not None
            if (
                not is_exact
                or axes.count(axes.only(spelled.w, spelled.x), sizes) > _MOST_EXACT_DEPTH
            ):
                return None
        elif dtypes.FLOAT64 in (out.dtype, x_atom.aval.dtype):
            return None
        if width * coded.bits % 8 or (tables := _tables(coded, count, height, width)) is None:
            return None
        gather = coded.scale and coded.scale.gather
        if any(f and f.gather and f.gather.fills for f in (coded.scale, coded.zero_point)) and not (
            gather and gather.fill == "nan"
        ):
            return None

        view, rows = coded.codes, axes.without(spelled.x, spelled.w)
        first = view.positions(len(view.cuts) - len(view.order)) * count
        stored = tables | {"codes": view.source, "index": first + jnp.arange(count, dtype="int32")}
        x = jnp.asarray(site.array(x_atom))
        x = x if x.dtype in dtypes.KERNEL_FLOATS else x.astype(dtypes.FLOAT32)
        x = axes.merge(x.reshape(cut.x_shape), spelled.x, [groups, rows, depth], sizes)
        is_last = out.dtype in dtypes.NARROW_FLOATS and not axes.without(groups, spelled.result)
        letters = _LETTERS | {"codes": axes.fresh(view.source.ndim, taken="gmknhrc")}
        op = ScaledProduct(
            name=NAME,
            inputs=tuple((name, letters[name]) for name in ("x", *stored)),
            outputs=((out.dtype if is_last else dtypes.FLOAT32, "gmn"),),
            implementation=None,
            matrix=(height, width),
            transposed=transposed,
            bits=coded.bits,
            unsigned=coded.unsigned,
        )
        if not (choice := policy.predict(op, stored | {"x": x})).native:
            return None
        name = f"{'u' * coded.unsigned}int{coded.bits}"
        outcome = Outcome(
            str(product),
            report.describe(x_atom.aval),
            f"{name}[{','.join(map(str, past.view.shape))}]",
            *choice,
            absorbed=("slice",) * view.is_sliced + ("convert",) + ("scale",) * (not is_plain),
            nbytes=math.prod(cut.w_shape) * coded.bits // 8
            + sum(tables[n].nbytes for n in ("scale", "zero_point") if n in tables)
            * (not is_plain),
            format=name,
            copied=coded.origin == "copy",
        )
        direct = None if is_plain else history.in_stored_order(w.array, past.view)
        y = shortcut.bind(_Call(op), x, None, stored, direct, is_affine=True, outcome=outcome)
        if gather and gather.fills:  # A row of weights whose scale is missing is NaN.
            is_missing = tables["scale_row"] < 0
            is_missing = is_missing if transposed else is_missing.any(1, keepdims=True)
            y = y * jnp.where(is_missing[:, None], jnp.nan, 1).astype(y.dtype)
        y = axes.unmerge(y, groups + rows + columns, spelled.result, sizes)
        return dense.emitted(site, y.astype(out.dtype).reshape(cut.result_shape), outcome)
    return None


PATTERN = Pattern(kinds=("dot_general",), match=dense.match, emit=_emit)

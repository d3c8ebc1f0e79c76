"""Matches a convolution whose weights are lazy: packed, or being watched by the quantizer.

Its kernel counts as a matrix whose K is its window and its input channels. Convolutions of floats
need no pattern, because the fusion finds them after differentiation.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend.core import JaxprEqn

from jax_biasfc._base import dtypes, equations, window_eqns
from jax_biasfc._base.window_eqns import Convolution
from jax_biasfc._primitive import packed_convolution
from jax_biasfc._primitive.shortcut import shortcut_p
from jax_biasfc._rewrite import packed, products, report
from jax_biasfc._rewrite.pattern import Emitted, Pattern, Site
from jax_biasfc._rewrite.report import Outcome
from jax_biasfc._rewrite.values import MOVING, Producer, Value, is_static
from jax_biasfc._rewrite.views import MemoryAxis, View

# Calibration sees so many of one call's windows. Neighbours are alike, so more would add little.
_MOST_PATCHES = 4096


class _Match(NamedTuple):
    conv: Convolution
    w: Value


def _match(site: Site) -> _Match | str | None:
    (eqn,) = site.eqns
    w = site.value(eqn.invars[1])
    x, _, out = equations.avals_of(eqn)
    if not w.is_lazy:
        return None
    conv = window_eqns.convolution(eqn)
    if not dtypes.is_float(out.dtype) or conv.batch_groups > 1:
        return "it is no plain layer of floats"
    if out.sharding.mesh.explicit_axes or x.sharding.mesh.explicit_axes:
        return "its mesh has explicit axes"
    if w.best.source.is_watched and not (is_static(x, out) and x.size and out.size):
        return "it is empty, or its shapes are symbolic"
    return _Match(conv, w)


def _patches(conv: Convolution, x: Array, out_shape: tuple[int, ...]) -> Array:
    """`[rows, taps..., channels]`, for a fixed sample of the windows of every group."""
    image = jnp.transpose(x, conv.x_axes)
    sizes = [out_shape[axis] for axis in conv.out_axes[:-1]] + [conv.groups]
    count = math.prod(sizes)
    chosen = np.random.default_rng(0).choice(count, min(count, _MOST_PATCHES), replace=False)
    pixel, *outputs, group = np.unravel_index(np.sort(chosen), sizes)
    is_inside = np.ones(pixel.shape, bool)
    for window, output, size in zip(conv.windows, outputs, image.shape[1:-1], strict=True):
        starts = (output * window.stride - window.padding).reshape(-1, *[1] * pixel.ndim)
        at, rest = np.divmod(
            starts + np.arange(window.taps) * window.dilation, window.input_dilation
        )
        is_inside = is_inside[..., None] & (rest == 0) & (at >= 0) & (at < size)
        pixel, group = pixel[..., None] * size + at.clip(0, size - 1), group[..., None]
    rows = image.reshape(-1, image.shape[-1] // conv.groups)[pixel * conv.groups + group]
    return jnp.where(is_inside[..., None], rows, 0)


def _watched(conv: Convolution, x: Array, view: View, out: jax.core.ShapedArray) -> Array:
    *taps, inputs, outputs = (view.axes[axis] for axis in conv.w_axes)
    letters = {i: "t" for axis in taps for i in axis} | dict.fromkeys(inputs, "k")
    letters |= dict.fromkeys(outputs, "g" if conv.groups > 1 and not inputs else "n")
    given = [i for axis in (*taps, inputs) for i in axis]
    wanted = sorted(given, key=lambda i: (letters[i] == "k", i))
    patches = _patches(conv, x, out.shape)
    patches = patches.reshape(len(patches), *(view.cuts[i].size for i in given))
    patches = patches.transpose(0, *(1 + given.index(i) for i in wanted))
    roles = "".join(letters.get(i, "n") for i in range(len(view.cuts)))
    change = view.source.watcher.product(view, roles, patches)
    y = conv(x, view.arranged(view.source.window(view)), out.dtype)
    if change is None:
        return y
    return jnp.moveaxis(change(jnp.moveaxis(y, conv.out_axes[-1], -1)), -1, conv.out_axes[-1])


def _packed(conv: Convolution, x: Array, view: View, dtype: dtypes.DType) -> Array | None:
    """`None` unless the view is all of one matrix."""
    if (parts := packed.parted(view)) is None:
        return None
    (view, first, _), q = parts, view.source.data
    if view.size != view.span(first) or any(cut.size > 1 for cut in view.cuts[:first]):
        return None
    if q.ndim > 2:
        index = view.positions(first)
        q = jax.tree.map(lambda leaf: leaf[index], packed.stack_of(q, q.shape[-2]))
    view = view.replace(cuts=(*[MemoryAxis.whole(1)] * first, *view.cuts[first:]), casts=())
    w, inputs = view.arranged(packed_convolution.unpacked(q)), view.axes[conv.w_axes[-2]]
    ends_k = inputs == tuple(range(len(view.cuts) - len(inputs), len(view.cuts)))
    if ends_k and packed_convolution.may_round(q, w.shape[conv.w_axes[-2]]):
        axis = conv.x_axes[-1]
        last = jnp.moveaxis(x.astype(dtypes.FLOAT32), axis, -1)
        x = jnp.moveaxis(packed_convolution.rounded(last), -1, axis)
    wide = dtypes.wide(dtype)
    return conv(x.astype(wide), w.astype(wide), wide).astype(dtype)


def _outcome(eqn: JaxprEqn, reason: str) -> Outcome:
    """Whether a kernel runs it is for the fusion to say."""
    x, w, out = equations.avals_of(eqn)
    outcome = Outcome(report.CONVOLUTION, report.describe(x), report.describe(w), False, reason)
    if not is_static(x, w, out):
        return outcome
    conv = window_eqns.convolution(eqn)
    depth = math.prod(w.shape[axis] for axis in conv.w_axes[:-1])
    # The gaps of a dilated input are zeros, which no kernel multiplies.
    spread = math.prod(window.input_dilation for window in conv.windows)
    return outcome._replace(multiplications=out.size * depth // spread)


def _of_packed(eqn: JaxprEqn, bits: int, nbytes: int, format: str) -> Outcome:
    w = f"quantized{bits}[{','.join(map(str, equations.avals_of(eqn)[1].shape))}]"
    outcome = _outcome(eqn, "its weights are unpacked for XLA")
    return outcome._replace(w=w, copied=True, nbytes=nbytes, format=format)


def unpacking(w: Value) -> Producer | None:
    """What unpacked these weights, if an accelerated function inside has been here first."""
    while w.producer and w.kind in MOVING:
        w = w.producer.operands[0]
    if w.producer is None or w.producer.eqn.primitive is not shortcut_p:
        return None
    fun = w.producer.eqn.params["routes"].fun
    return w.producer if isinstance(fun, packed_convolution.Unpacked) else None


def left_alone(eqn: JaxprEqn, w: Value | None, reason: str) -> Outcome:
    """What `explain` says of one that this pattern has not taken. `w` may be out of sight."""
    if w and (source := unpacking(w)):
        form = source.eqn.params["routes"].fun.layout.format
        leaves = equations.avals_of(source.eqn)[:-1]
        return _of_packed(eqn, form.bits, sum(a.size * a.dtype.itemsize for a in leaves), str(form))
    outcome, aval = _outcome(eqn, reason), equations.avals_of(eqn)[1]
    if not (is_static(aval) and aval.size) or (w and (w.is_lazy or not w.origin)):
        return outcome
    stored = {"nbytes": aval.size * aval.dtype.itemsize, "format": aval.dtype.name}
    return outcome._replace(**(products.stored_as(w.best) if w else stored))


def _emit(site: Site, found: _Match) -> Emitted | str:
    (eqn,), (conv, w) = site.eqns, found
    x, view, out = jnp.asarray(site.array(eqn.invars[0])), w.best, equations.avals_of(eqn)[-1]
    if view.source.is_watched:
        return Emitted({eqn.outvars[0]: Value(_watched(conv, x, view, out))})
    if (y := _packed(conv, x, view, out.dtype)) is None:
        return "it takes a part of a matrix"
    outcome = _of_packed(eqn, view.source.data.bits, **products.stored_as(view))
    return Emitted({eqn.outvars[0]: Value(y)}, outcome, w)


PATTERN = Pattern(
    name="convolution",
    kinds=("conv_general_dilated",),
    match=_match,
    emit=_emit,
    wants=lambda value: value.is_lazy,
)

"""Decides what becomes of one product, whichever pattern found it, and emits it."""

from collections.abc import Callable
from typing import Any

import jax
from jax import Array
from jax.extend.core import JaxprEqn

from jax_biasfc._base import (
    axes,
    dot_eqns,
    dtypes,
    equations,
    mesh_types,
)
from jax_biasfc._primitive import shortcut
from jax_biasfc._primitive.product import Product
from jax_biasfc._rewrite import packed, report
from jax_biasfc._rewrite.contraction import NAME, Contraction, Reading, known
from jax_biasfc._rewrite.report import Outcome
from jax_biasfc._rewrite.sources import Source
from jax_biasfc._rewrite.values import Value, is_static
from jax_biasfc._rewrite.views import View
from jax_biasfc._runtime import policy
from jax_biasfc._runtime.costs import Choice

WATCHED = Choice(False, "it is being quantized")


def stored_as(view: View) -> dict[str, Any]:
    """The fields of an `Outcome` that tell how the weights are stored."""
    return {"nbytes": view.source.nbytes(view), "format": view.source.format}


def left_alone(product: Contraction, x: Any, w: Any, value: Value, reason: str) -> Outcome:
    """The outcome of a product that XLA computes. `x` and `w` are abstract values."""
    outcome = Outcome(str(product), report.describe(x), report.describe(w), False, reason)
    outcome = outcome._replace(multiplications=product.multiplications(x.shape, w.shape))
    is_weights = is_static(w) and w.size and value.origin and not value.is_lazy
    return outcome._replace(**stored_as(value.best)) if is_weights else outcome


def unseen(spec: str, eqn: JaxprEqn, reason: str) -> Outcome:
    """The same for a product that no pattern has read. Its second operand counts as weights."""
    x, w, *_ = equations.avals_of(eqn)
    outcome = Outcome(spec, report.describe(x), report.describe(w), False, reason)
    outcome = outcome._replace(multiplications=known(dot_eqns.multiplications(eqn)))
    nbytes = known(w.size * w.dtype.itemsize)
    return outcome._replace(nbytes=nbytes, format=w.dtype.name) if nbytes else outcome


def _absorbed(view: View, has_bias: bool) -> tuple[str, ...]:
    is_packed = view.source.is_packed
    found = {
        "slice": view.is_sliced,
        "convert": len(view.casts) > is_packed,
        # Packed weights have no order of their own that a program could know.
        "transpose": view.is_transposed and not is_packed,
        "bias": has_bias,
    }
    return tuple(filter(found.get, found))


def takes_bias(product: Contraction, w: Value) -> bool:
    """Whether a bias may be passed along: the kernel must compute just the outputs that it has."""
    if w.best.source.is_watched:
        return False
    reading = product.reading(w.best) if w.best.is_sliced else None
    return reading is None or not reading.has_spare_outputs


def on_floats(
    product: Contraction, x: Array, w: Value, b: Array | None
) -> tuple[Array | None, Outcome]:
    """The result if the policy wants a kernel, and otherwise `None`."""
    x_type, view = jax.typeof(x), w.best
    reading = product.reading(view)
    is_copied = reading is None
    if reading is None:
        copy = view.compacted(Source(jax.ShapeDtypeStruct((view.size,), view.source.dtype)))
        reading = product.reading(copy)
    if x_type.dtype not in dtypes.KERNEL_FLOATS and product.dtype != dtypes.INT32:
        choice = Choice(False, f"x is {x_type.dtype}")
    elif view.source.dtype not in (*dtypes.KERNEL_FLOATS, dtypes.INT8):
        choice = Choice(False, f"w is {view.source.dtype}")
    elif reading is None:
        choice = Choice(False, "the last axes of w are no matrix")
    else:
        op, types = product.op(reading, x_type)
        choice = policy.predict(op, types)
        if dot_eqns.asks_for_bf16(product.precision) and not op.rounds_to_bf16(types):
            choice = Choice(False, "its precision names an algorithm")
    if not choice.native:
        return None, left_alone(product, x_type, jax.typeof(w.array), w, choice.reason)

    assert reading is not None
    absorbed = _absorbed(reading.view, b is not None)
    outcome = Outcome(
        str(product),
        report.describe(x_type),
        report.describe(types["w"]),
        *choice,
        absorbed,
        multiplications=product.multiplications(x_type.shape, view.shape),
    )
    if w.origin:
        outcome = outcome._replace(**stored_as(view), copied=is_copied or w.origin == "copy")
    if w.storage_view is None:
        return product(x, b, view), outcome
    y = shortcut.bind(product, x, b, view, w.differentiable, is_affine=True, outcome=outcome)
    return y, outcome


def on_lazy(product: Contraction, x: Array, w: Value, b: Array | None) -> tuple[Array, Outcome]:
    """The same for lazy weights, which always gives a result."""
    x, view = x if x.dtype in dtypes.KERNEL_FLOATS else x.astype(product.dtype), w.best
    reading = product.reading(view) if view.source.is_packed else None
    change = None
    if view.source.is_watched:
        inputs = product.inputs_by_cut(x, view)
        change = view.source.watcher.product(view, product.roles(view), inputs)
        choice, name = WATCHED, "watched"
    else:
        choice, name = choose_packed(product, reading, x), f"quantized{view.source.data.bits}"
    outcome = Outcome(
        str(product),
        report.describe(x),
        f"{name}[{','.join(map(str, view.shape))}]",
        *choice,
        _absorbed(view, b is not None) if reading else (),
        copied=not choice.native,
        multiplications=product.multiplications(x.shape, view.shape),
        **stored_as(view),
    )
    y = shortcut.bind(product, x, b, view, is_affine=True, outcome=outcome)
    return y if change is None else change(y), outcome


def choose_packed(product: Contraction, reading: Reading | None, x: Any) -> Choice:
    if reading is None:
        return Choice(False, "it does not sum over just the axes that w was quantized along")
    view, sizes = reading.view, dict(zip(product.x, x.shape, strict=True))
    rows = axes.count(axes.without(product.x, product.w), sizes)
    choice = packed.predict(view.source.data, rows, product.dtype)
    if choice.native and reading.entries >= 2 * (view.size + product.shared):
        times = reading.entries // view.size
        return Choice(
            True, f"it reads {times} times the weights, as the slice is no multiple of 16 outputs"
        )
    return choice


def explicit_sharding(aval: Any) -> Any:
    return mesh_types.explicit(aval, aval.sharding.mesh)


def seeing_dots(saveable: Callable[..., Any] | None) -> Callable[..., Any] | None:
    """A checkpoint policy to which each rewritten product still looks like a `dot_general`."""
    if saveable in (None, jax.checkpoint_policies.nothing_saveable):
        return saveable

    def wrapped(primitive: Any, *avals: Any, **params: Any) -> Any:
        op = params["routes"].fun if primitive is shortcut.shortcut_p else params.get("op")
        op = getattr(op, "as_dot", op)
        if isinstance(op, Contraction):
            x, w = op.x, op.w
        elif isinstance(op, Product) and op.name == NAME:
            x, w = op.letters["x"], op.letters["w"]
        else:
            return saveable(primitive, *avals, **params)
        common = axes.only(x, w)
        summed, batch = (
            (tuple(map(x.index, letters)), tuple(map(w.index, letters)))
            for letters in (axes.without(common, op.result), axes.only(common, op.result))
        )
        dot = dot_eqns.Dot(summed, batch, op.precision)
        return dot_eqns.is_saved(saveable, dot, avals[:2], op.dtype)

    return wrapped

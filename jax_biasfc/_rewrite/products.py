"""Turns one product of a traced function into a `Product`, if the policy wants it native."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
from jax import Array, lax
from jax.extend.core import JaxprEqn

from jax_biasfc._base import axes, dtypes
from jax_biasfc._base.axes import STACK
from jax_biasfc._primitive.product import Product
from jax_biasfc._rewrite import report, shortcut
from jax_biasfc._rewrite.views import Value, View, avals_of
from jax_biasfc._runtime import policy
from jax_biasfc._runtime.policy import Choice

# The name of the ops that stand for a `dot_general`.
NAME = "accelerate"
# Only decides which operand counts as the weights: up to here, the larger one bounds the time.
_THIN = 32


class Outcome(NamedTuple):
    x: Any  # the abstract values, as they are read
    w: Any
    choice: Choice
    absorbed: tuple[str, ...] = ()
    result: Array | None = None  # `None` leaves the equation as it is

    def row(self, where: str) -> report.Row:
        w = self.w if isinstance(self.w, str) else report.describe(self.w)
        return report.Row(where, report.describe(self.x), w, self.absorbed, *self.choice)


def _is_static(*avals: Any) -> bool:
    return all(isinstance(size, int) for aval in avals for size in aval.shape)


def choose(op: Product, types: dict[str, Any]) -> Choice:
    """What lowering will do with `op` on the platform that arrays go to by default."""
    if op.implementation == "native":
        return Choice(True, "implementation='native'")
    if not _is_static(*types.values()):
        return Choice(False, "its shapes are symbolic")
    device = jax.default_device.value or jax.default_backend()
    platform = getattr(device, "platform", device)
    if platform == "gpu":  # Lowering tells NVIDIA's from AMD's.
        platform = "cuda" if "cuda" in jax.devices("gpu")[0].client.platform_version else "rocm"
    return policy.choose(op.work(types), platform)


def _obstacle(eqn: JaxprEqn) -> str | None:
    """Why no kernel may compute this `dot_general`, whatever its size."""
    *operands, result = avals_of(eqn)
    precision = eqn.params["precision"]
    if result.dtype not in dtypes.KERNEL_FLOATS:
        return f"its result is {result.dtype}"
    if result.weak_type:
        return "its result is weakly typed"
    if precision is not None and not isinstance(precision, tuple):
        return "its precision names an algorithm"
    if not _is_static(*operands):
        return "its shapes are symbolic"
    if any(aval.size == 0 for aval in operands):
        return "it is empty"
    if any(
        aval.sharding.spec.unreduced or aval.sharding.spec.reduced for aval in (*operands, result)
    ):
        return "it leaves sums across devices for later"
    return None


def _letters(eqn: JaxprEqn) -> tuple[str, str, str]:
    """Spells a `dot_general` as an einsum."""
    (lhs_sum, rhs_sum), (lhs_batch, rhs_batch) = eqn.params["dimension_numbers"]
    lhs = axes.fresh(avals_of(eqn)[0].ndim)
    shared = dict(zip((*rhs_sum, *rhs_batch), (*lhs_sum, *lhs_batch), strict=True))
    own = axes.fresh(avals_of(eqn)[1].ndim, taken=lhs)
    rhs = "".join(lhs[shared[i]] if i in shared else letter for i, letter in enumerate(own))
    batch = "".join(lhs[i] for i in lhs_batch)
    return lhs, rhs, batch + axes.without(lhs, rhs) + axes.without(rhs, lhs)


def _weights_come_first(lhs: View, rhs: View, lhs_free: int, rhs_free: int) -> bool:
    """Whether this is `w @ x`, and not `x @ w`."""
    only_lhs_is_stacked = lhs.index is not None and rhs.index is None
    lhs_is_narrower = lhs.type.dtype.itemsize < rhs.type.dtype.itemsize
    return lhs_free > rhs_free and (rhs_free <= _THIN or only_lhs_is_stacked or lhs_is_narrower)


def _bias(addend: Value, shape: tuple[int, ...]) -> Array:
    view = addend.direct
    is_readable = not view.transposed and view.type.dtype in dtypes.KERNEL_FLOATS
    return lax.reshape(view.array if is_readable else addend.array, shape)


def dot(eqns: Sequence[JaxprEqn], lhs: Value, rhs: Value, addend: Value | None) -> Outcome:
    """Rewrites a `dot_general`. With `addend`, `eqns` goes on to the `add` that alone uses it.

    The result is that of the last equation if "bias" was absorbed, and otherwise of the first.
    """
    eqn = eqns[0]
    avals = avals_of(eqn)
    if reason := _obstacle(eqn):
        return Outcome(avals[0], avals[1], Choice(False, reason))
    left, right, result = _letters(eqn)
    sizes = dict(zip(left + right, avals[0].shape + avals[1].shape, strict=True))
    free = [axes.count(axes.without(a, b), sizes) for a, b in ((left, right), (right, left))]
    sides = [(lhs, left, avals[0]), (rhs, right, avals[1])]
    if _weights_come_first(lhs.best, rhs.best, *free):
        sides.reverse()
    (x, x_letters, x_aval), (w, w_letters, w_aval) = sides

    out, extras, bias_letters = avals[-1], {}, {}
    if addend is not None:
        order = eqns[1].params["permutation"] if len(eqns) == 3 else range(len(result))
        added, last = "".join(result[i] for i in order), avals_of(eqns[-1])[-1]
        columns = axes.without(added, x_letters)
        shape = tuple(sizes[letter] if letter in columns else 1 for letter in added)
        if jax.typeof(addend.array).shape == shape and last.size == out.size:
            result, out, bias_letters = added, last, {"b": columns}
            extras["b"] = _bias(addend, axes.shape_of(columns, sizes))

    def product(view: View) -> Product:
        stored = "".join(w_letters[view.order.index(axis)] for axis in range(len(w_letters)))
        weights = {"w": stored} if view.index is None else {"w": STACK + stored, "index": ""}
        return Product(
            name=NAME,
            inputs=tuple({"x": x_letters, **weights, **bias_letters}.items()),
            outputs=((out.dtype, result),),
            implementation=None,
            precision=eqn.params["precision"],
            out_sharding=out.sharding if out.sharding.mesh.explicit_axes else None,
        )

    view, op = w.best, product(w.best)
    types = {"x": x_aval, "w": view.type, "index": view.index, **extras}
    if x_aval.dtype not in dtypes.KERNEL_FLOATS:
        choice = Choice(False, f"x is {x_aval.dtype}")
    elif view.type.dtype not in (*dtypes.KERNEL_FLOATS, dtypes.INT8):
        choice = Choice(False, f"w is {view.type.dtype}")
    elif not (op.plan.depth and op.plan.columns):
        choice = Choice(False, "the last axes of w are no matrix")
    else:
        choice = choose(op, {name: types[name] for name in op.letters})
    if not choice.native:
        return Outcome(x_aval, w_aval, choice)

    operands = {"x": x.array, "w": w.direct.stored(), **extras}
    if view.index is None:
        (y,) = op(**operands)
    else:
        indexed = operands | {"w": view.stored(), "index": view.index}
        y = shortcut.bind(op, indexed, product(w.direct), operands)
    absorbed = {
        "slice": view.index is not None,
        "convert": view.type.dtype != w_aval.dtype,
        "transpose": view.transposed,
        "bias": "b" in extras,
    }
    return Outcome(x_aval, view.type, choice, tuple(filter(absorbed.get, absorbed)), y)


def as_called(op: Product, avals: Sequence[Any]) -> Outcome:
    """What becomes of a call of one of our own ops, if it is left alone."""
    types = op.named(avals)
    w = types["w"]
    if bits := getattr(op, "bits", None):  # The codes' own shape would say nothing.
        work = op.work(types)
        w = f"quantized{bits}[{work.depth},{work.columns}]"
    absorbed = ("slice",) * ("index" in types) + ("bias",) * ("b" in types)
    return Outcome(types["x"], w, choose(op, types), absorbed)


def call(op: Product, values: Sequence[Value]) -> Outcome:
    """Gives `w_index` to a call of one of our own ops whose weights were sliced from a stack."""
    sliced = op.named([value.array for value in values])
    unchanged = as_called(op, [jax.typeof(array) for array in sliced.values()])
    views = {name: op.named(values)[name].stacked for name in op.present(op.WEIGHTS)}
    whole = {name: view for name, view in views.items() if view and not view.transposed}
    if "index" in sliced or whole.keys() != views.keys():
        return unchanged
    if any(view.index is not whole["w"].index for view in whole.values()):
        return unchanged
    if any(view.type.dtype != sliced[name].dtype for name, view in whole.items()):
        return unchanged
    inputs = [(name, STACK * (name in whole) + letters) for name, letters in op.inputs]
    fast = op.replace(inputs=(*inputs, ("index", "")))
    indexed = sliced | {name: view.stored() for name, view in whole.items()}
    indexed["index"] = whole["w"].index
    outcome = as_called(fast, [jax.typeof(indexed[name]) for name in fast.letters])
    if not outcome.choice.native:
        return unchanged
    return outcome._replace(result=shortcut.bind(fast, indexed, op, sliced))


def seeing_dots(saveable: Callable[..., Any] | None) -> Callable[..., Any] | None:
    """A checkpoint policy to which each rewritten product still looks like a `dot_general`."""
    if saveable is None:
        return None

    def wrapped(primitive: Any, *avals: Any, **params: Any) -> Any:
        op = params["routes"].op if primitive is shortcut.shortcut_p else params.get("op")
        if not isinstance(op, Product) or op.name != NAME:
            return saveable(primitive, *avals, **params)
        x, w = op.letters["x"], op.letters["w"]
        batch = axes.only(axes.only(x, w), op.result)
        numbers = tuple(
            (tuple(map(x.index, letters)), tuple(map(w.index, letters)))
            for letters in (axes.without(x, op.result), batch)
        )
        return saveable(
            lax.dot_general_p,
            *avals[:2],
            dimension_numbers=numbers,
            precision=op.precision,
            preferred_element_type=op.dtype,
            out_sharding=op.out_sharding,
        )

    return wrapped

"""Matches the program's own calls of our products, such as `fc`.

Emits the same call with `w_index` where its weights were sliced from a stack, and a `Contraction`
where they are packed weights that the program took for an array.
"""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import JaxprEqn

from jax_biasfc._base import axes, dtypes, mesh_types
from jax_biasfc._base.axes import STACK
from jax_biasfc._primitive import shortcut
from jax_biasfc._primitive.op import op_p
from jax_biasfc._primitive.product import Product
from jax_biasfc._primitive.quantized_product import QuantizedProduct
from jax_biasfc._rewrite import products, report
from jax_biasfc._rewrite.contraction import Contraction, known
from jax_biasfc._rewrite.pattern import Emitted, Pattern, Site
from jax_biasfc._rewrite.report import Outcome
from jax_biasfc._rewrite.values import Value, is_static
from jax_biasfc._rewrite.views import View
from jax_biasfc._runtime import policy


def outcome_of(op: Product, avals: Sequence[Any]) -> Outcome:
    """What becomes of a call, if it is left alone."""
    types = op.named(avals)
    w, name = report.describe(types["w"]), types["w"].dtype.name
    stored = [types[weights] for weights in op.present(op.WEIGHTS)]
    work = op.work(types)
    if isinstance(op, QuantizedProduct):  # The codes' own shape would say nothing.
        w, name = f"quantized{op.bits}[{work.depth},{work.columns}]", str(op.format)
    nbytes = sum(t.size * t.dtype.itemsize for t in stored) if is_static(*stored) else 0
    if "index" in types and nbytes:
        nbytes //= types["w"].shape[op.letters["w"].index(STACK)]
    spec = f"{op.letters['x']},{axes.without(op.letters['w'], STACK + axes.LANE)}->{op.result}"
    absorbed = ("slice",) * ("index" in types) + ("bias",) * ("b" in types)
    choice = policy.predict(op, types)
    outcome = Outcome(spec, report.describe(types["x"]), w, *choice, absorbed, nbytes, name)
    return outcome._replace(
        multiplications=known(work.groups * work.rows * work.depth * work.columns)
    )


def _stack_rank(view: View | None) -> int:
    """If `view` is one entry of a stack, as it lies, how many cuts that stack has. Otherwise 0."""
    if view is None or view.is_transposed or view.casts:
        return 0
    rank = len(view.cuts) - len(view.order)
    if view.order != list(range(rank, len(view.cuts))) or view.span(rank) != view.size:
        return 0
    is_reshaped = view.source.shape[1:] != view.shape
    return 0 if is_reshaped and any(mesh_types.axes_of(view.source.data)) else rank


def _same_entry(views: Sequence[Any]) -> bool:
    picks = [view.cuts[: _stack_rank(view)] for view in views if _stack_rank(view)]
    keys = {tuple((c.extent, c.start if c.is_static else id(c.start)) for c in p) for p in picks}
    return len(picks) == len(views) and len(keys) == 1


@dataclasses.dataclass(frozen=True)
class _Call:
    """`op`, on weights that are arrays or views of a stack."""

    op: Product

    @property
    def indexed(self) -> Product:
        inputs = [(name, STACK * (name in self.op.WEIGHTS) + s) for name, s in self.op.inputs]
        return self.op.replace(inputs=(*inputs, ("index", "")))

    def stacks(self, views: Mapping[str, View]) -> dict[str, Array]:
        stacks = {
            name: lax.reshape(view.source.data, (view.span(0) // view.size, *view.shape))
            for name, view in views.items()
        }
        return stacks | {"index": views["w"].positions(_stack_rank(views["w"]))}

    def __call__(self, x: Array, others: dict[str, Array], weights: dict[str, Any]) -> Array:
        if isinstance(weights["w"], View):
            return self.indexed(x=x, **others, **self.stacks(weights))[0]
        return self.op(x=x, **others, **weights)[0]


def _on_lazy(site: Site, op: Product, atoms: dict[str, Any]) -> Emitted | None:
    w, letters = site.value(atoms["w"]), op.letters
    if type(op) is not Product or letters.get("index") or op.dtype not in dtypes.KERNEL_FLOATS:
        return None
    w_letters = axes.without(letters["w"], STACK)
    if axes.without(letters["x"], w_letters + op.result) or axes.without(
        w_letters, letters["x"] + op.result
    ):
        return None
    operands = {name: jnp.asarray(site.array(atom)) for name, atom in atoms.items() if name != "w"}
    if "index" in operands:
        axis = letters["w"].index(STACK)
        # Indexing the positions gives the rules of `w_index` for one that is out of range.
        index = jnp.arange(w.best.shape[axis], dtype=dtypes.INT32)[operands["index"]]
        if (view := w.best.picked(axis, index)) is None:
            return None
        w = w.replace(storage_view=view)
    result = site.eqns[0].outvars[0]
    product = Contraction(
        x=letters["x"],
        w=w_letters,
        result=op.result,
        dtype=dtypes.wide(op.dtype),
        out_sharding=products.explicit_sharding(result.aval),
    )
    sums, outcome = products.on_lazy(product, operands["x"], w, None)
    return Emitted({result: Value(op.epilogue(sums, operands))}, outcome, w)


def product_of(eqn: JaxprEqn) -> Product | None:
    op = eqn.params["op"] if eqn.primitive is op_p else None
    return op if isinstance(op, Product) else None


def _emit(site: Site, op: Product) -> Emitted:
    (eqn,) = site.eqns
    atoms = op.named(eqn.invars)
    if (w := site.value(atoms["w"])).is_lazy and (emitted := _on_lazy(site, op, atoms)):
        return emitted
    weights = {name: site.value(atoms[name]) for name in op.present(op.WEIGHTS)}
    unchanged = outcome_of(op, [atom.aval for atom in eqn.invars])
    views: dict[str, Any] = {
        name: None if w.is_lazy else w.storage_view for name, w in weights.items()
    }
    if "index" in atoms or not _same_entry(list(views.values())):
        is_copy = (
            w.is_lazy
            or w.origin == "copy"
            or (w.storage_view is not None and w.storage_view.is_sliced)
        )
        is_copy |= w.differentiable_view is not None and (
            w.differentiable_view.is_transposed or bool(w.differentiable_view.casts)
        )
        return Emitted({}, unchanged._replace(copied=bool(is_copy and w.origin)), w)

    call = _Call(op)
    types = {name: atom.aval for name, atom in atoms.items()} | jax.eval_shape(call.stacks, views)
    outcome = outcome_of(call.indexed, [types[name] for name in call.indexed.letters])
    if not outcome.native:
        return Emitted({}, unchanged, w)
    others = {name: site.array(atom) for name, atom in atoms.items() if name not in weights}
    has_derivative = "w" not in op.FROZEN and dtypes.is_float(types["w"].dtype)
    y = shortcut.bind(
        call,
        others.pop("x"),
        others,
        views,
        {name: w.array for name, w in weights.items()} if has_derivative else None,
        is_affine=op.activation is None and op.is_linear_in(("x",)) and dtypes.is_float(op.dtype),
        outcome=outcome,
    )
    return Emitted({eqn.outvars[0]: Value(y)}, outcome, w)


PATTERN = Pattern(
    name="call", kinds=(op_p.name,), match=lambda site: product_of(site.eqns[0]), emit=_emit
)

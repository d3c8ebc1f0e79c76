"""The two parts of attention over a cache that would copy it. Its products go to `dense`.

`UPDATES` matches a `dynamic_update_slice` or a `scatter`, and emits one that writes only the new
rows. XLA rewrites all of a bf16 array to update it. It also updates a copy of any array, if the
result is both kept and reshaped for a kernel.

`REPEATS` matches a product with an array whose heads were repeated, as in grouped-query attention,
and emits one in which the repeats are more rows of the other operand.
"""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import JaxprEqn

from jax_biasfc._base import axes, dtypes, equations, index_eqns, jax_compat
from jax_biasfc._primitive.row_update import RowUpdate
from jax_biasfc._rewrite import history, products, values
from jax_biasfc._rewrite.contraction import NAME, Contraction
from jax_biasfc._rewrite.graph import Graph
from jax_biasfc._rewrite.pattern import Emitted, Pattern, Site
from jax_biasfc._rewrite.patterns import dense
from jax_biasfc._rewrite.values import Producer, Value
from jax_biasfc._runtime import policy

_TYPES = (dtypes.FLOAT32, *dtypes.NARROW_FLOATS)


def _is_narrow(value: Value) -> bool:
    return not value.is_lazy and getattr(jax.typeof(value.array), "dtype", None) == jnp.bfloat16


def _is_reshaped_for_product(graph: Graph, var: Any, changes: int) -> bool:
    """Whether a product reads `var` in a shape that a kernel would need it reshaped to.

    It does from two `changes` on: a reshape counts as two, and a pick from a stack as one.
    """
    for user in filter(None, graph.users[var]):
        kinds = {jax_compat.kind(eqn) for eqn in (user, *equations.equations_inside(user))}
        if "dot_general" in kinds and (changes >= 2 or len(kinds) > 1):
            return True
        if (kind := jax_compat.kind(user)) in values.MOVING and user.invars[0] is var:
            for result, aval in zip(
                user.outvars, equations.avals_of(user)[len(user.invars) :], strict=True
            ):
                more = 2 * (kind == "reshape")
                if kind in index_eqns.SLICES:
                    before = equations.avals_of(user)[0].shape
                    more = sum(n > 1 for n in before) - sum(n > 1 for n in aval.shape)
                if _is_reshaped_for_product(graph, result, changes + more):
                    return True
    return False


def _match_update(site: Site) -> JaxprEqn | str | None:
    (eqn,) = site.eqns
    out = (avals := equations.avals_of(eqn))[-1]
    if site.value(eqn.invars[0]).is_lazy or not all(map(values.is_viewable, avals)):
        return None
    if out.dtype not in _TYPES or out.weak_type or out.sharding.mesh.explicit_axes or out.ndim < 2:
        return None
    # Kernels get no axes of size 1.
    is_reshaped = _is_reshaped_for_product(site.graph, eqn.outvars[0], 2 * (1 in out.shape))
    return eqn if out.dtype == jnp.bfloat16 or is_reshaped else "XLA updates it in place"


def _emit_update(site: Site, eqn: JaxprEqn) -> Emitted | str:
    update, operands = index_eqns.update(eqn, [jnp.asarray(site.array(a)) for a in eqn.invars])
    op = RowUpdate.of(NAME, update, operands)
    if not (choice := policy.predict(op, operands)).native:
        return choice.reason
    producer = Producer(eqn, list(map(site.value, eqn.invars)))
    return Emitted({eqn.outvars[0]: Value(op(**operands)[0], producer=producer)})


class _Repeated(NamedTuple):
    x_atom: Any
    cut: history.ByCuts
    once: Value  # the weights before they were repeated
    product: Contraction  # with those


def _match_repeat(site: Site, sides: dense.Sides) -> _Repeated | str | None:
    past = history.past(sides.w)
    if past is None or past.root.producer is None or past.root.kind != "broadcast_in_dim":
        return None
    eqn, (once, *_) = past.root.producer.eqn, past.root.producer.operands
    found = history.axis_of_each_cut(past.view, equations.avals_of(eqn)[-1].shape)
    repeated = index_eqns.repeated_axes(eqn)
    if found is None or repeated is None or once.is_lazy:
        return None
    cut = history.ByCuts.of(sides.product, sides.x_atom.aval.shape, found[0])
    pairs = zip(cut.product.w, found[1], strict=True)
    rows = "".join(letter for letter, axis in pairs if axis in repeated)
    if axes.without(rows, axes.only(cut.product.x, cut.product.result)):
        return None
    if not past.is_exact:
        return "the repeated heads are rounded"
    product = dataclasses.replace(cut.product, w=axes.without(cut.product.w, rows))
    return _Repeated(sides.x_atom, cut, once, product)


def _emit_repeat(site: Site, found: _Repeated) -> Emitted | str:
    x_atom, cut, once, product = found
    once = history.reshaped(once, axes.shape_of(product.w, cut.sizes))
    x = lax.reshape(site.array(x_atom), cut.x_shape)
    y, outcome = products.on_floats(product, x, once, None)
    if y is None:
        return outcome.reason
    outcome = outcome._replace(absorbed=(*outcome.absorbed, "repeat"))
    return dense.emitted(site, lax.reshape(y, cut.result_shape), outcome, once)


UPDATES = Pattern(
    name="update",
    kinds=("dynamic_update_slice", "scatter"),
    match=_match_update,
    emit=_emit_update,
    wants=_is_narrow,
)
REPEATS = dense.looking_back("repeat", _match_repeat, _emit_repeat, either_side=True)

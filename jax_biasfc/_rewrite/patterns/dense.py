"""Matches a `dot_general`, with the `add` of a bias after it. Emits one `Contraction`."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import jax
from jax import Array, lax
from jax.extend.core import JaxprEqn

from jax_biasfc._base import axes, dot_eqns, dtypes, index_eqns, jax_compat
from jax_biasfc._base.equations import avals_of
from jax_biasfc._rewrite import products
from jax_biasfc._rewrite.contraction import Contraction
from jax_biasfc._rewrite.graph import Graph, variables
from jax_biasfc._rewrite.pattern import Emitted, Pattern, Site
from jax_biasfc._rewrite.report import Outcome
from jax_biasfc._rewrite.values import Value, is_static
from jax_biasfc._runtime import costs, exporting

_Match = TypeVar("_Match")


class Sides(NamedTuple):
    """A `dot_general`, with one of its operands taken for the weights."""

    product: Contraction
    x_atom: Any
    w_atom: Any
    w: Value


def span(graph: Graph, eqn: JaxprEqn) -> list[JaxprEqn]:
    chain = [eqn, *filter(None, [graph.only_user(eqn, "transpose")])]
    add = graph.only_user(chain[-1], "add")
    return [*chain, add] if add else [eqn]


def letters_of(eqn: JaxprEqn) -> tuple[str, str, str]:
    """Spells a `dot_general` as an einsum."""
    return spelled(dot_eqns.dot(eqn), *(aval.ndim for aval in avals_of(eqn)[:2]))


@functools.lru_cache
def spelled(dot: dot_eqns.Dot, lhs_rank: int, rhs_rank: int) -> tuple[str, str, str]:
    (lhs_sum, rhs_sum), (lhs_batch, rhs_batch), _ = dot
    lhs = axes.fresh(lhs_rank)
    shared = dict(zip((*rhs_sum, *rhs_batch), (*lhs_sum, *lhs_batch), strict=True))
    own = iter(axes.fresh(rhs_rank, taken=lhs))
    rhs = "".join(lhs[shared[i]] if i in shared else next(own) for i in range(rhs_rank))
    batch = "".join(lhs[i] for i in lhs_batch)
    return lhs, rhs, batch + axes.without(lhs, rhs) + axes.without(rhs, lhs)


def obstacle(eqn: JaxprEqn, is_lazy: bool, dot: dot_eqns.Dot, integers: bool = False) -> str | None:
    """Why no kernel may compute this product, whatever its size."""
    *operands, result = avals_of(eqn)
    if result.dtype not in dtypes.KERNEL_FLOATS and not (integers and result.dtype == dtypes.INT32):
        return f"its result is {result.dtype}"
    if result.weak_type:
        return "its result is weakly typed"
    # Packed weights have the values of float32 under any algorithm, and serve any number of rows.
    if dot.names_algorithm and not is_lazy:
        return "its precision names an algorithm"
    may_vary = is_lazy or (exporting.is_keeping_kernels() and any(map(is_static, operands)))
    if not is_static(*operands) and not may_vary:
        return "its shapes are symbolic"
    if any(aval.size == 0 for aval in operands):
        return "it is empty"
    if any(
        aval.sharding.spec.unreduced or aval.sharding.spec.reduced for aval in (*operands, result)
    ):
        return "it leaves sums across devices for later"
    return None


def _weights_come_first(eqn: JaxprEqn, lhs: Value, rhs: Value) -> bool:
    """Whether this is `w @ x`, and not `x @ w`."""
    (left, right, result), (*avals, _) = letters_of(eqn), avals_of(eqn)
    if lhs.is_lazy != rhs.is_lazy:
        return lhs.is_lazy
    if not is_static(*avals):
        return is_static(avals[0])
    sizes = dict(zip(left + right, avals[0].shape + avals[1].shape, strict=True))
    lhs_free, rhs_free = (
        axes.count(axes.without(*p), sizes) for p in ((left, right), (right, left))
    )
    if lhs_free <= rhs_free:
        return False
    only_lhs_is_stacked = lhs.best.is_sliced and not rhs.best.is_sliced
    lhs_is_narrower = lhs.best.source.dtype.itemsize < rhs.best.source.dtype.itemsize
    depth = axes.count(axes.without(left, result), sizes)
    return costs.pays_to_swap(lhs_free, depth, rhs_free) or only_lhs_is_stacked or lhs_is_narrower


def shared_entries(graph: Graph, eqn: JaxprEqn, x: Any, w: Any) -> int:
    """How many entries of the array behind `w` the other products with `x` take."""
    total, root = 0, graph.root(w)
    for user in graph.users[x] if variables([x]) else ():
        if user and user is not eqn and jax_compat.kind(user) == "dot_general":
            others: list[Any] = [atom for atom in user.invars if atom is not x and atom is not w]
            total += sum(atom.aval.size for atom in others if graph.root(atom) is root)
    return total


def _bias(
    site: Site, plain: Contraction, w_shape: Sequence[int]
) -> tuple[Contraction, Array] | None:
    """The product that ends in the `add`, and its bias, if that adds one value for each output."""
    dot, *between, add = site.eqns
    (addend,) = (atom for atom in add.invars if atom is not site.eqns[-2].outvars[0])
    order = index_eqns.permutation(between[0]) if between else range(len(plain.result))
    result, sizes = (
        "".join(plain.result[i] for i in order),
        dict(zip(plain.w, w_shape, strict=True)),
    )
    columns, out, value = axes.without(result, plain.x), avals_of(add)[-1], site.value(addend)
    shape = tuple(sizes[letter] if letter in columns else 1 for letter in result)
    if (
        value.is_lazy
        or jax.typeof(value.array).shape != shape
        or out.size != avals_of(dot)[-1].size
    ):
        return None
    view = value.differentiable
    is_readable = not view.is_transposed and view.source.dtype in dtypes.KERNEL_FLOATS
    b = lax.reshape(view.source.data if is_readable else value.array, axes.shape_of(columns, sizes))
    return dataclasses.replace(
        plain, result=result, out_sharding=products.explicit_sharding(out)
    ), b


def _sides(site: Site, is_swapped: bool = False) -> Sides:
    eqn = site.eqns[0]
    (*letters, result), atoms = letters_of(eqn), eqn.invars
    x = int(_weights_come_first(eqn, *map(site.value, atoms)) != is_swapped)
    product = Contraction(
        x=letters[x],
        w=letters[1 - x],
        result=result,
        dtype=avals_of(eqn)[-1].dtype,
        precision=dot_eqns.dot(eqn).precision,
        is_alone=not site.fuse,
    )
    return Sides(product, atoms[x], atoms[1 - x], site.value(atoms[1 - x]))


def looking_back(
    name: str,
    match: Callable[[Site, Sides], _Match | str | None],
    emit: Callable[[Site, _Match], Emitted | str],
    *,
    either_side: bool = False,
    integers: bool = False,
) -> Pattern[_Match]:
    """A pattern that reads through the equations which computed a product's weights.

    With `either_side`, the operand that `dense` would take for `x` is tried as the weights too.
    """

    def first_match(site: Site) -> _Match | str | None:
        eqn, reason = site.eqns[0], None
        is_sharded = avals_of(eqn)[-1].sharding.mesh.explicit_axes
        if is_sharded or obstacle(eqn, False, dot_eqns.dot(eqn), integers):
            return None
        for is_swapped in (False, True)[: 1 + either_side]:
            sides = _sides(site, is_swapped)
            is_array = is_static(sides.w_atom.aval) and not sides.w.is_lazy
            found = match(site, sides) if is_array else None
            if found is not None and not isinstance(found, str):
                return found
            reason = reason or found
        return reason

    return Pattern(name=name, kinds=("dot_general",), span=span, match=first_match, emit=emit)


def emitted(site: Site, y: Array, outcome: Outcome, weights: Value) -> Emitted:
    """The result of the `dot_general` alone. The walker runs the rest of its `span`."""
    return Emitted({site.eqns[0].outvars[0]: Value(y)}, outcome, weights)


def _emit(site: Site, sides: Sides) -> Emitted:
    """It declines nothing, so that `explain` says why XLA keeps a product."""
    eqn, (product, x_atom, w_atom, w) = site.eqns[0], sides
    out, dot = avals_of(eqn)[-1], dot_eqns.dot(eqn)
    w.note_read()
    # `on_floats` decides whether a kernel can follow this one algorithm.
    asks_for_bf16 = dot_eqns.asks_for_bf16(dot.precision) and not w.is_lazy
    reason = obstacle(eqn, w.is_lazy, dot._replace(precision=None) if asks_for_bf16 else dot)
    is_watched = w.is_lazy and w.best.source.is_watched
    if is_watched and site.value(x_atom).is_lazy and out.size > w.best.size:
        reason = "it makes weights of two factors"  # These are an adapter's, and stay in floats.
    if reason:
        return Emitted({}, products.left_alone(product, x_atom.aval, w_atom.aval, w, reason), w)

    product = dataclasses.replace(
        product,
        precision=None if dot.names_algorithm and not asks_for_bf16 else dot.precision,
        out_sharding=products.explicit_sharding(out),
        shared=shared_entries(site.graph, eqn, x_atom, w_atom) if w.best.is_sliced else 0,
    )
    b = None
    if len(site.eqns) > 1 and products.takes_bias(product, w):
        product, b = _bias(site, product, w.best.shape) or (product, None)
    x = site.array(x_atom)
    x = x if isinstance(x, jax.Array) else jax.numpy.asarray(x)
    y, outcome = (products.on_lazy if w.is_lazy else products.on_floats)(product, x, w, b)
    last = eqn if b is None else site.eqns[-1]
    return Emitted({} if y is None else {last.outvars[0]: Value(y)}, outcome, w)


PATTERN = Pattern(name="dense", kinds=("dot_general",), span=span, match=_sides, emit=_emit)

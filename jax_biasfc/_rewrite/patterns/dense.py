"""Matches a `dot_general`, with the `add` of a bias after it. Emits one `Contraction`."""

import dataclasses
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import jax
from jax import Array, lax
from jax.extend.core import JaxprEqn

from jax_biasfc._base import axes, dot_eqns, dtypes, index_eqns, jax_compat
from jax_biasfc._base.equations import avals_of
from jax_biasfc._rewrite import products, sources
from jax_biasfc._rewrite.contraction import Contraction
from jax_biasfc._rewrite.graph import Graph, variables
from jax_biasfc._rewrite.pattern import Emitted, Pattern, Site
from jax_biasfc._rewrite.report import Outcome
from jax_biasfc._rewrite.values import Value, is_static
from jax_biasfc._runtime import policy


def match(graph: Graph, eqn: JaxprEqn) -> list[JaxprEqn]:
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
    if not is_static(*operands) and not is_lazy:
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
    if lhs.is_lazy != rhs.is_lazy or not is_static(*avals):
        return lhs.is_lazy
    sizes = dict(zip(left + right, avals[0].shape + avals[1].shape, strict=True))
    lhs_free, rhs_free = (
        axes.count(axes.without(*p), sizes) for p in ((left, right), (right, left))
    )
    if lhs_free <= rhs_free:
        return False
    only_lhs_is_stacked = lhs.best.is_sliced and not rhs.best.is_sliced
    lhs_is_narrower = lhs.best.source.dtype.itemsize < rhs.best.source.dtype.itemsize
    depth = axes.count(axes.without(left, result), sizes)
    return policy.pays_to_swap(lhs_free, depth, rhs_free) or only_lhs_is_stacked or lhs_is_narrower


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
    b = lax.reshape(view.source if is_readable else value.array, axes.shape_of(columns, sizes))
    return dataclasses.replace(
        plain, result=result, out_sharding=products.explicit_sharding(out)
    ), b


def readings(
    site: Site, is_ordered: bool = False, integers: bool = False
) -> Iterator[tuple[Contraction, Any, Value]]:
    """For a pattern that looks back from the weights: the product, the atom of `x`, and `w`.

    Each operand is the weights in turn, or with `is_ordered`, only the one that `dense` would take.
    """
    eqn = site.eqns[0]
    dot, out, (*letters, result) = dot_eqns.dot(eqn), avals_of(eqn)[-1], letters_of(eqn)
    operands = [site.value(atom) for atom in eqn.invars]
    if obstacle(eqn, False, dot, integers) or out.sharding.mesh.explicit_axes:
        return
    precision, first = dot.precision, int(not _weights_come_first(eqn, *operands))
    for w in (first, 1 - first)[: 1 if is_ordered else 2]:
        if not operands[w].is_lazy:
            product = Contraction(
                x=letters[1 - w], w=letters[w], result=result, dtype=out.dtype, precision=precision
            )
            yield product, eqn.invars[1 - w], operands[w]


def emitted(site: Site, y: Array, outcome: Outcome) -> Emitted:
    """The result of the `dot_general` alone. The walker runs the rest of what `match` found."""
    return Emitted({site.eqns[0].outvars[0]: Value(y)}, [outcome])


def _emit(site: Site) -> Emitted:
    eqn = site.eqns[0]
    (x_letters, w_letters, result), (x_atom, w_atom) = letters_of(eqn), eqn.invars
    if _weights_come_first(eqn, site.value(x_atom), site.value(w_atom)):
        x_letters, w_letters, x_atom, w_atom = w_letters, x_letters, w_atom, x_atom
    w, out, dot = site.value(w_atom), avals_of(eqn)[-1], dot_eqns.dot(eqn)
    w.note_read()
    # `on_floats` decides whether a kernel can follow this one algorithm.
    asks_for_bf16 = dot_eqns.asks_for_bf16(dot.precision) and not w.is_lazy
    reason = obstacle(eqn, w.is_lazy, dot._replace(precision=None) if asks_for_bf16 else dot)
    is_watched = w.is_lazy and isinstance(w.best.source, sources.Watched)
    if is_watched and site.value(x_atom).is_lazy and out.size > w.best.size:
        reason = "it makes weights of two factors"  # These are an adapter's, and stay in floats.
    if reason:
        spec = f"{x_letters},{w_letters}->{result}"
        return Emitted({}, [products.left_alone(spec, x_atom.aval, w_atom.aval, w, reason)])

    product = Contraction(
        x=x_letters,
        w=w_letters,
        result=result,
        dtype=out.dtype,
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
    return Emitted({} if y is None else {last.outvars[0]: Value(y)}, [outcome])


PATTERN = Pattern(kinds=("dot_general",), match=match, emit=_emit)

"""Gives `grad` of a marked function two marks: one for its forward pass, and one for its backward.

Between the two, the linear part of the function is one equation, so that it is transposed whole.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import Array
from jax.extend import core
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir, partial_eval

from jax_biasfc._base import jax_compat
from jax_biasfc._fusion.attention import recomputing
from jax_biasfc._fusion.graph import mark_p
from jax_biasfc._fusion.mark import Region, call_marked
from jax_biasfc._primitive.differentiation import jvp_of

# Its operands are residuals and then tangents.
_linear_p = Primitive("jax_biasfc_linear")
_linear_p.multiple_results = True


def _of_some(
    region: Callable[..., Any], values: Sequence[Any], places: Sequence[int]
) -> Callable[..., Any]:
    """The region as a function of the arguments at those places."""

    def partial(*arrays: Any) -> list[Array]:
        given = dict(zip(places, arrays, strict=True))
        return region(*(given.get(i, value) for i, value in enumerate(values)))

    return partial


def _is_unknown(tangent: Any) -> bool:
    """Reverse mode runs each rule under partial evaluation, with tangents that are not known."""
    return isinstance(tangent, partial_eval.JaxprTracer) and not tangent.is_known()


def _mark_jvp(values: Sequence[Any], tangents: Sequence[Any], *, region: Region) -> Any:
    count = len(region.jaxpr.invars)
    results, slopes = list(values[count:]), list(tangents[count:])
    moving = [i for i in range(count) if not isinstance(tangents[i], ad.Zero)]
    kept = [i for i, slope in enumerate(slopes) if not isinstance(slope, ad.Zero)]
    if not kept or not moving or not all(_is_unknown(tangents[i]) for i in moving):
        return results, slopes
    whole = core.jaxpr_as_fun(recomputing.keeping_whole(region.jaxpr, moving))
    function = _of_some(whole, values[:count], moving)

    def split(*arrays: Array) -> Any:
        every = function(*arrays)
        return [every[i] for i in kept], every

    _, linear, marked = call_marked(
        lambda: jax.linearize(split, *(values[i] for i in moving), has_aux=True)
    )
    given = [tangents[i] for i in moving]
    jaxpr, residuals = jax_compat.constants_first(jax.make_jaxpr(linear)(*map(jax.typeof, given)))
    if jaxpr.effects:  # A custom rule's backward pass may have some.
        return results, slopes
    new = _linear_p.bind(*residuals, *given, region=Region(jaxpr))
    for i, slope in zip(kept, new, strict=True):
        slopes[i] = slope
    return marked, slopes


def _transpose(cotangents: Sequence[Any], *values: Any, region: Region) -> list[Any]:
    unknown = [i for i, value in enumerate(values) if ad.is_undefined_primal(value)]
    is_used = [not isinstance(g, ad.Zero) for g in cotangents]
    jaxpr, _ = partial_eval.dce_jaxpr(region.jaxpr, is_used, instantiate=True)
    linear = _of_some(Region(jaxpr), values, unknown)
    transposed = jax.linear_transpose(linear, *(values[i].aval for i in unknown))
    gradients = call_marked(
        lambda: transposed([g for g in cotangents if not isinstance(g, ad.Zero)])
    )
    return list(map(dict(zip(unknown, gradients, strict=True)).get, range(len(values))))


def _run(*values: Any, region: Region) -> list[Array]:
    return call_marked(functools.partial(region, *values))


def _batch(values: Sequence[Array], dims: Sequence[Any], *, region: Region) -> Any:
    traced = jax.make_jaxpr(jax.vmap(region, tuple(dims)))(*values)
    jaxpr, consts = jax_compat.constants_first(traced)
    return _linear_p.bind(*consts, *values, region=Region(jaxpr)), [0] * len(jaxpr.outvars)


ad.primitive_jvps[mark_p] = _mark_jvp
_linear_p.def_impl(lambda *values, region: region(*values))
_linear_p.def_abstract_eval(lambda *_, region: [atom.aval for atom in region.jaxpr.outvars])
ad.primitive_jvps[_linear_p] = lambda values, tangents, *, region: jvp_of(region, values, tangents)
ad.primitive_transposes[_linear_p] = _transpose
batching.primitive_batchers[_linear_p] = _batch
mlir.register_lowering(_linear_p, mlir.lower_fun(_run))

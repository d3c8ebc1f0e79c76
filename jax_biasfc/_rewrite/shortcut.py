"""A product that reads its weights from their stack, but is differentiated through their slice.

The gradient of `stack[i]` is as large as the stack, so a scan that paid for it at every step would
be quadratic in its layers. This primitive takes both the slice and the stack. Its value reads only
the stack, which leaves the slice for XLA to drop. Its derivatives read only the slice.

It is no `custom_jvp`, because partial evaluation may drop such a rule, and higher derivatives
would then silently miss the weights.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import Array
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from jax_biasfc._primitive.differentiation import jvp_of
from jax_biasfc._primitive.product import Product

shortcut_p = Primitive("jax_biasfc_shortcut")


@dataclasses.dataclass(frozen=True)
class Routes:
    """Two functions of the same operands, with the same value."""

    fast: Callable[..., Array]
    plain: Callable[..., Array]
    op: Product  # what `fast` calls
    types: tuple[Any, ...]  # and on what

    def __str__(self) -> str:
        return str(self.op)


def bind(
    fast: Product, indexed: dict[str, Array], plain: Product, sliced: dict[str, Array]
) -> Array:
    """`fast(**indexed)`, with the derivatives of `plain(**sliced)`."""
    split = len(fast.letters)
    values = [*(indexed[n] for n in fast.letters), *(sliced[n] for n in plain.letters)]
    routes = Routes(
        lambda *values: fast(**fast.named(values[:split]))[0],
        lambda *values: plain(**plain.named(values[split:]))[0],
        fast,
        tuple(map(jax.typeof, values[:split])),
    )
    return shortcut_p.bind(*values, routes=routes)


def _batch(values: Sequence[Array], dims: Sequence[Any], *, routes: Routes) -> tuple[Array, int]:
    fast, plain = (jax.vmap(f, in_axes=tuple(dims)) for f in (routes.fast, routes.plain))
    return shortcut_p.bind(*values, routes=dataclasses.replace(routes, fast=fast, plain=plain)), 0


def _jvp(values: Sequence[Array], tangents: Sequence[Any], *, routes: Routes) -> Any:
    return jvp_of(routes.plain, values, tangents)


def _transpose(g: Any, *values: Any, routes: Routes) -> list[Any]:
    unknown = {i: v.aval for i, v in enumerate(values) if ad.is_undefined_primal(v)}

    def linear(inputs: dict[int, Array]) -> Array:
        return routes.plain(*(inputs.get(i, value) for i, value in enumerate(values)))

    (gradients,) = jax.linear_transpose(linear, unknown)(ad.instantiate_zeros(g))
    return [gradients.get(i) for i in range(len(values))]


def _lower(ctx: mlir.LoweringRuleContext, *values: Any, routes: Routes) -> Any:
    return mlir.lower_fun(routes.fast, multiple_results=False)(ctx, *values)


shortcut_p.def_impl(lambda *values, routes: routes.fast(*values))
shortcut_p.def_abstract_eval(
    lambda *avals, routes: jax.make_jaxpr(routes.plain)(*avals).out_avals[0]
)
mlir.register_lowering(shortcut_p, _lower)
batching.primitive_batchers[shortcut_p] = _batch
ad.primitive_jvps[shortcut_p] = _jvp
ad.primitive_transposes[shortcut_p] = _transpose

"""A function that reads its weights where they are stored, but is differentiated where they were.

The stored weights may be a stack that the program slices, or narrow floats that it widens. Their
derivative must not be taken there. That of `stack[i]` is as large as the stack, so a scan would be
quadratic in its layers; and the gradients of widened weights would be summed in the narrow type.
This primitive takes the weights both ways. Its value, and its derivative for `x`, read only the
stored ones, which leaves the others for XLA to drop.

It also hides from JAX the reshapes that reading may need, so that a differentiated loop keeps the
stored arrays as constants, and saves no copy of them for each step.

It is no `custom_jvp`, because partial evaluation may drop such a rule, and higher derivatives
would then silently miss the weights.
"""

import dataclasses
import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import Array
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir, xla

from jax_biasfc._base import mesh_types
from jax_biasfc._primitive.differentiation import jvp_of
from jax_biasfc._runtime import exporting

shortcut_p = Primitive("jax_biasfc_shortcut")
Route = Callable[..., Array]  # a function of the primitive's operands


def _mapped(route: Route, dims: tuple[Any, ...]) -> Route:
    return jax.vmap(route, in_axes=dims)


def _slope(route: Route, _: None) -> Route:
    """An affine function has the same derivative everywhere, so it is taken at zero."""

    def slope(dx: Array, *others: Array) -> Array:
        zero = ad.zeros_like_aval(jax.typeof(dx))
        return jax.jvp(lambda x: route(x, *others), [zero], [dx])[1]

    return slope


def _transposed(route: Route, x: Any) -> Route:
    return lambda g, *others: jax.linear_transpose(lambda x: route(x, *others), x)(g)[0]


@dataclasses.dataclass(frozen=True)
class Routes:
    """Two ways to the same value. Equal ones are traced and lowered once."""

    fun: Callable[[Any, Any, Any], Array]
    tree: Any  # of `(x, others, stored, direct)`
    is_affine: bool
    outcome: Any  # for `explain`, if the rewritten function is traced again
    transforms: tuple[tuple[Callable[[Route, Any], Route], Any], ...] = ()
    # The ops in `fun` are made only when it is lowered, and must then learn of this.
    keeps_kernels: bool = dataclasses.field(default_factory=exporting.is_keeping_kernels)

    def __str__(self) -> str:
        return self.outcome.spec if self.outcome else "read"

    @property
    def is_product(self) -> bool:
        """What `dots_saveable` asks. Lookups and copies have no `x`."""
        return self.tree.children()[0].num_leaves > 0

    def then(self, transform: Callable[[Route, Any], Route], argument: Any = None) -> "Routes":
        if transform is _slope and (_slope, None) in self.transforms:
            return self
        return dataclasses.replace(self, transforms=(*self.transforms, (transform, argument)))

    def route(self, is_fast: bool) -> Route:
        def run(*values: Array) -> Array:
            x, others, stored, direct = self.tree.unflatten(values)
            with exporting.keeps_kernels(self.keeps_kernels):
                return self.fun(x, others, stored if is_fast or direct is None else direct)

        for transform, argument in self.transforms:
            run = transform(run, argument)
        return run

    @property
    def followed(self) -> list[int]:
        """The operands whose derivatives go by the plain route."""
        x, others, _, direct = self.tree.unflatten(range(self.tree.num_leaves))
        if (_slope, None) in self.transforms:
            others = None
        return jax.tree.leaves((None if self.is_affine else x, others, direct))


def bind(
    fun: Callable[[Any, Any, Any], Array],
    x: Array | None,
    others: Any,
    stored: Any,
    direct: Any = None,
    *,
    is_affine: bool = False,
    outcome: Any = None,
) -> Array:
    """`fun(x, others, stored)`, with the derivatives of `fun(x, others, direct)`.

    Args:
        fun: hashable, and best compared by value.
        x: the input. `None` is allowed unless `is_affine`.
        others: a pytree, such as a bias.
        stored, direct: pytrees for the same weights. Without `direct` they have no derivative.
        is_affine: whether `fun` is linear in `x`, but for a term that `others` add. If not, the
            derivative for `x` reads `direct` too.
        outcome: what `explain` is to say if it meets this call.
    """
    values, tree = jax.tree.flatten((x, others, stored, direct))
    routes = Routes(fun, tree, is_affine, outcome)
    return shortcut_p.bind(*mesh_types.vary_together(values), routes=routes)


@functools.lru_cache(maxsize=512)
def _abstract_eval(*avals: Any, routes: Routes) -> Any:
    return jax.make_jaxpr(routes.route(is_fast=True))(*avals).out_avals[0]


def _batch(values: Sequence[Array], dims: Sequence[Any], *, routes: Routes) -> tuple[Array, int]:
    return shortcut_p.bind(*values, routes=routes.then(_mapped, tuple(dims))), 0


def _is_zero(tangent: Any) -> bool:
    return isinstance(tangent, ad.Zero) or tangent.dtype == jax.dtypes.float0


def _jvp(values: Sequence[Array], tangents: Sequence[Any], *, routes: Routes) -> Any:
    moving = [i for i in routes.followed if not _is_zero(tangents[i])]
    plain = [t if i in moving else ad.Zero(jax.typeof(values[i])) for i, t in enumerate(tangents)]
    if moving and not routes.is_affine:
        return jvp_of(routes.route(is_fast=False), values, plain)
    y, terms = shortcut_p.bind(*values, routes=routes), []
    if routes.is_affine and not _is_zero(tangents[0]):
        terms.append(shortcut_p.bind(tangents[0], *values[1:], routes=routes.then(_slope)))
    if moving:
        terms.append(jvp_of(routes.route(is_fast=False), values, plain)[1])
    zero = ad.Zero(jax.typeof(y).to_tangent_aval())
    return y, functools.reduce(operator.add, terms) if terms else zero


def _transpose(g: Any, *values: Any, routes: Routes) -> list[Any]:
    unknown = {i: v.aval for i, v in enumerate(values) if ad.is_undefined_primal(v)}
    gradients: dict[int, Array] = {}
    if isinstance(g, ad.Zero):
        return [None] * len(values)
    # Stored weights are unknown only along with the direct ones, and then go unread.
    known = [ad.zeros_like_aval(unknown[i]) if i in unknown else v for i, v in enumerate(values)]
    if followed := {i: unknown[i] for i in routes.followed if i in unknown}:

        def linear(inputs: dict[int, Array]) -> Array:
            return routes.route(is_fast=False)(*(inputs.get(i, v) for i, v in enumerate(known)))

        (gradients,) = jax.linear_transpose(linear, followed)(g)
    if routes.is_affine and 0 in unknown:
        back = routes.then(_slope).then(_transposed, unknown[0])
        gradients[0] = shortcut_p.bind(g, *known[1:], routes=back)
    return [gradients.get(i) for i in range(len(values))]


def _lower(ctx: mlir.LoweringRuleContext, *values: Any, routes: Routes) -> Any:
    is_portable = "cpu" in ctx.module_context.platforms and not routes.keeps_kernels
    if is_portable and getattr(routes.fun, "UNPACKS", False):
        exporting.warn_of_unpacking(ctx.module_context)
    return mlir.lower_fun(routes.route(is_fast=True), multiple_results=False)(ctx, *values)


shortcut_p.def_impl(functools.partial(xla.apply_primitive, shortcut_p))
shortcut_p.def_abstract_eval(_abstract_eval)
mlir.register_lowering(shortcut_p, _lower)
batching.primitive_batchers[shortcut_p] = _batch
ad.primitive_jvps[shortcut_p] = _jvp
ad.primitive_transposes[shortcut_p] = _transpose

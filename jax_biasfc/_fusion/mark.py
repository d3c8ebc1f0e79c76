"""Marks a function's results, so that the lowering can compute them again in chains.

The function stays in the jaxpr as it was. The mark takes its arguments and its results, and returns
those results. So every transformation sees ordinary equations, and most rules only step aside.
Where chains are lowered in place of the results, XLA drops the equations that computed those.
"""

import collections
import dataclasses
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import Array, lax
from jax.extend import core
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Var
from jax.interpreters import ad, batching, mlir, partial_eval

from jax_biasfc._base import equations, jax_compat
from jax_biasfc._fusion import emit, exported, partition, passes, roles
from jax_biasfc._fusion.estimates import Setting
from jax_biasfc._fusion.graph import Graph, mark_p
from jax_biasfc._primitive.op import op_p
from jax_biasfc._primitive.shortcut import shortcut_p
from jax_biasfc._runtime import exporting, policy


@dataclasses.dataclass(frozen=True, eq=False)
class Region:
    """Holds the jaxpr where JAX neither prints nor searches it a second time."""

    jaxpr: Jaxpr
    keeps_kernels: bool = dataclasses.field(default_factory=exporting.is_keeping_kernels)

    def __call__(self, *arrays: Any) -> list[Array]:
        return core.jaxpr_as_fun(ClosedJaxpr(self.jaxpr, ()))(*arrays)

    def __str__(self) -> str:
        return f"{len(self.jaxpr.eqns)} equations"


def _plain(*values: Any, region: Region) -> list[Any]:
    return list(values[len(region.jaxpr.invars) :])


def _is_ordinary(jaxpr: Jaxpr, may_vary: bool) -> bool:
    """Whether computing it twice is harmless, and its arrays have no mesh.

    Their shapes must be fixed too, unless they `may_vary`.
    """
    for eqn in jaxpr.eqns:
        for inner in (eqn, *equations.equations_inside(eqn)):
            # `rng_uniform` declares no effect, but gives other numbers each time.
            has_effects = inner.effects or inner.primitive.name == "rng_uniform"
            # Only the program around a collective binds its axis.
            is_shared = inner.primitive.name == "shard_map" or equations.is_collective(inner)
            if has_effects or is_shared or jax_compat.is_high(inner):
                return False
    variables = [*jaxpr.invars, *(var for eqn in jaxpr.eqns for var in eqn.outvars)]
    return all(
        isinstance(aval, jax.core.ShapedArray)
        and aval.sharding.mesh.empty
        and (may_vary or not exporting.is_symbolic(aval))
        for aval in {var.aval for var in variables}
    )


def _holds_product(jaxpr: Jaxpr) -> bool:
    return any(
        inner.primitive in (op_p, shortcut_p) or jax_compat.kind(inner) in roles.PRODUCTS
        for eqn in jaxpr.eqns
        for inner in (eqn, *equations.equations_inside(eqn))
    )


def why_not(jaxpr: Jaxpr) -> str:
    """Why the function gets no mark, for `explain`. Empty if it gets one."""
    if not policy.may_chain():
        return "only a program for one CPU device is fused"
    if not _is_ordinary(jaxpr, exporting.is_keeping_kernels()):
        return "a function with effects, a mesh or symbolic shapes is not fused"
    return "" if _holds_product(jaxpr) else "it has no product"


def planned(
    jaxpr: Jaxpr, is_program: bool = True, after_passes: Callable[[Graph], None] = lambda _: None
) -> Graph:
    graph = Graph.of(jaxpr)
    graph.is_program = is_program
    passes.run(graph)
    after_passes(graph)
    partition.run(graph)
    return graph


def run_marked(function: ClosedJaxpr) -> list[Array]:
    """Evaluates a function of no arguments, and marks its results if chains might pay."""
    results = core.jaxpr_as_fun(function)()
    jaxpr, consts = jax_compat.constants_first(function)
    if why_not(jaxpr):
        return results
    given = set(jaxpr.invars)
    is_made = [isinstance(atom, Var) and atom not in given for atom in jaxpr.outvars]
    places = list(itertools.compress(range(len(results)), is_made))
    jaxpr, is_read = partial_eval.dce_jaxpr(jaxpr, is_made)
    operands = [*itertools.compress(consts, is_read), *(results[i] for i in places)]
    marked = mark_p.bind(*operands, region=Region(jaxpr))
    for i, result in zip(places, marked, strict=True):
        results[i] = result
    return results


def call_marked(fun: Callable[[], Any]) -> Any:
    traced, shapes = jax.make_jaxpr(fun, return_shape=True)()
    return jax.tree.unflatten(jax.tree.structure(shapes), run_marked(traced))


def _transpose(cotangents: Sequence[Any], *values: Any, region: Region) -> list[Any]:
    pairs = zip(cotangents, _plain(*values, region=region), strict=True)
    passed = [g if ad.is_undefined_primal(value) else None for g, value in pairs]
    return [None] * len(region.jaxpr.invars) + passed


def _split_known(trace: Any, *values: Any, region: Region) -> list[Any]:
    """Partial evaluation would take all results for unknown if one is, such as a rule's tangent."""
    results = _plain(*values, region=region)
    is_unknown = [not result.is_known() for result in results]
    if all(is_unknown) or all(value.is_known() for value in values):
        return list(trace.default_process_primitive(mark_p, values, {"region": region}))
    if any(is_unknown):
        jaxpr, is_read = partial_eval.dce_jaxpr(region.jaxpr, is_unknown)
        operands = list(itertools.compress(values, [*is_read, *is_unknown]))
        smaller = dataclasses.replace(region, jaxpr=jaxpr)
        marked = iter(trace.default_process_primitive(mark_p, operands, {"region": smaller}))
        return [old if old.is_known() else next(marked) for old in results]
    return results


def _batch(values: Sequence[Array], dims: Sequence[Any], *, region: Region) -> Any:
    count, placed = len(region.jaxpr.invars), _plain(*dims, region=region)
    try:
        mapped = jax.make_jaxpr(jax.vmap(region, tuple(dims[:count]), placed))(*values[:count])
    except ValueError:  # A loop around the mark may map other values than the function does.
        return _plain(*values, region=region), placed
    jaxpr, consts = jax_compat.constants_first(mapped)
    if not _is_ordinary(jaxpr, region.keeps_kernels):
        return _plain(*values, region=region), placed
    return mark_p.bind(*consts, *values, region=Region(jaxpr, region.keeps_kernels)), placed


def _drop_unused(used: list[bool], eqn: JaxprEqn) -> tuple[list[bool], JaxprEqn | None]:
    jaxpr, read = partial_eval.dce_jaxpr(eqn.params["region"].jaxpr, used)
    kept = [*read, *used]
    smaller = eqn.replace(
        invars=list(itertools.compress(eqn.invars, kept)),
        outvars=list(itertools.compress(eqn.outvars, used)),
        params={"region": dataclasses.replace(eqn.params["region"], jaxpr=jaxpr)},
    )
    return kept, smaller if any(used) else None


def _donors(values: Sequence[Any], given: Sequence[Any], made: Sequence[Any]) -> list[int | None]:
    """For each result, the donated argument that JAX will give it: the first left of its type.

    That is a guess if the function is only part of a program. A wrong one costs a copy.
    """
    waiting = collections.defaultdict[Any, collections.deque[int]](collections.deque)
    for i, (value, aval) in enumerate(zip(values, given, strict=True)):
        if jax_compat.is_donated(value):
            waiting[aval.shape, aval.dtype].append(i)
    queues = [waiting[aval.shape, aval.dtype] for aval in made]
    return [queue.popleft() if queue else None for queue in queues]


def _lower(ctx: mlir.LoweringRuleContext, *values: Any, region: Region) -> Any:
    module, count = ctx.module_context, len(region.jaxpr.invars)
    context, platforms = module.axis_context, ctx.platforms or module.platforms
    is_alone = isinstance(context, mlir.ShardingContext) and context.num_devices == 1
    is_exported = module.lowering_parameters.for_export
    # Unless the user has said otherwise, an exported program must run without this library.
    if "cpu" not in platforms or not is_alone or (is_exported and not region.keeps_kernels):
        return values[count:]
    if is_exported:
        graph = exported.planned(region.jaxpr)
    else:
        graph = planned(region.jaxpr, jax_compat.is_lowering_main())
    if not graph.is_improved:
        return values[count:]

    setting = Setting(streams=False, is_brief=False) if is_exported else Setting.of(graph)
    donors = _donors(values[:count], ctx.avals_in[:count], ctx.avals_out)

    def chained(*arrays: Array) -> list[Array]:
        return emit.run(graph, arrays, setting, donors)

    def on_each(*arrays: Array) -> list[Array]:
        given, made = arrays[:count], list(arrays[count:])
        return lax.platform_dependent(cpu=lambda: chained(*given), default=lambda: made)

    if len(platforms) > 1:
        return mlir.lower_fun(on_each)(ctx, *values)
    return mlir.lower_fun(chained)(ctx.replace(avals_in=ctx.avals_in[:count]), *values[:count])


mark_p.def_impl(_plain)
mark_p.def_abstract_eval(_plain)
ad.primitive_transposes[mark_p] = _transpose
partial_eval.custom_partial_eval_rules[mark_p] = _split_known
batching.primitive_batchers[mark_p] = _batch
jax_compat.define_pruning(mark_p, _drop_unused)
# One rule serves all platforms: JAX fails to choose between uncached ones in a program for several.
mlir.register_lowering(mark_p, _lower, cacheable=False)

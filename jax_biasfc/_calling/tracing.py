"""Traces the user's function to a jaxpr, whatever it takes and returns."""

import sys
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
from jax.extend.core import ClosedJaxpr

from jax_biasfc._calling import arguments, leaks
from jax_biasfc._calling.arguments import Skeleton
from jax_biasfc._calling.errors import UntraceableValueError
from jax_biasfc._rewrite import sources


@jax.tree_util.register_static
class Box:
    """Carries a result's skeleton out of a trace, whether or not that can be hashed."""

    def __init__(self, skeleton: Skeleton) -> None:
        self.skeleton = skeleton


class Outputs(NamedTuple):
    """What a call gave, in a form that JAX can return."""

    box: Box
    arrays: list[Any]  # of the result
    changed: dict[int, Any]  # new values of NNX variables, by position among the arguments' arrays


class Trace(NamedTuple):
    jaxpr: ClosedJaxpr
    shapes: Outputs


def call(fun: Callable[..., Any], skeleton: Skeleton, arrays: list[Any]) -> Outputs:
    """Calls `fun` on the positional and keyword arguments in `skeleton`."""
    (args, kwargs), objects = skeleton.fill(arrays)
    result, outputs, _ = arguments.split(fun(*args, **kwargs))
    return Outputs(Box(result), outputs, arguments.changes(skeleton, arrays, objects))


def trace(
    fun: Callable[..., Any],
    skeleton: Skeleton,
    arrays: list[Any],
    numbers: Mapping[int, Any] | None = None,
) -> Trace:
    """`fun` sees weights of `sources` as arrays, and `numbers` for the arrays at their keys."""
    known = numbers or {}
    boxes = []  # JAX would keep a box in its global caches, along with the user's objects.

    def traced(arrays: list[Any]) -> Any:
        with leaks.refused_in(skeleton.untraced) as foreign:
            outputs = call(fun, skeleton, [known.get(i, a) for i, a in enumerate(arrays)])
        leaks.check_result(outputs.box.skeleton.untraced, foreign)
        boxes.append(outputs.box)
        return outputs.arrays, outputs.changed

    seen = [sources.stand_in(a) if sources.is_source(a) else a for a in arrays]
    foreign_mutation = getattr(sys.modules.get("flax.errors"), "TraceContextError", ())
    try:
        jaxpr, shapes = jax.make_jaxpr(traced, return_shape=True)(seen)
    except foreign_mutation as error:
        raise UntraceableValueError(
            "accelerate: the function changes an NNX model that it closes over, and the change "
            f"would be lost. Pass the model as an argument. Or: {arguments.USE_NNX}"
        ) from error
    return Trace(jaxpr, Outputs(boxes.pop(), *shapes))


def is_jit_disabled() -> bool:
    config: Any = jax.config
    return bool(config.jax_disable_jit)


def is_debugging(arrays: list[Any]) -> bool:
    """Whether JAX wants Python to run: `jit` is off, or it seeks the op that made a NaN."""
    return is_jit_disabled() or (
        (jax.debug_nans.value or jax.debug_infs.value)
        and not any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(arrays))
    )

"""`accelerate`."""

import contextvars
import functools
import inspect
import operator
import sys
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import jax

from jax_biasfc._base import checks
from jax_biasfc._calling import arguments, leaks
from jax_biasfc._calling.arguments import Skeleton
from jax_biasfc._calling.programs import Programs
from jax_biasfc._formats.weights import NO_ARRAY, QuantizedWeights
from jax_biasfc._rewrite import graph, sources
from jax_biasfc._rewrite.walker import Walker

_P = ParamSpec("_P")
_Result = TypeVar("_Result")
# JAX forgets where equations came from when it inlines a `jit`. So for `explain`, an accelerated
# function does without its own.
is_explaining = contextvars.ContextVar("is_explaining", default=False)


def unbound(op: str, fun: Any) -> tuple[Callable[..., Any], tuple[Any, ...]]:
    """Makes a callable object, or a method's, an argument: it is then read at every call."""
    if not callable(fun):
        raise TypeError(f"{op}: fun must be callable; got a {type(fun).__name__}")
    if inspect.ismethod(fun):
        return fun.__func__, (fun.__self__,)
    return (fun, ()) if inspect.isfunction(fun) else (operator.call, (fun,))


def run(walker: Walker, fun: Callable[..., Any], skeleton: Skeleton, arrays: list[Any]) -> Any:
    """Traces `fun` on the arguments in `skeleton`, and evaluates it with its products rewritten.

    `arrays` may hold weights of `sources`, which `fun` sees as arrays.
    """

    def traced(arrays: list[Any]) -> Any:
        (args, kwargs), objects = skeleton.fill(arrays)
        with leaks.refused_in(skeleton.untraced) as foreign:
            result, outputs, _ = arguments.split(fun(*args, **kwargs))
        leaks.check_result(result.untraced, foreign)
        return _Box(result), outputs, arguments.changes(skeleton, arrays, objects)

    foreign_mutation = getattr(sys.modules.get("flax.errors"), "TraceContextError", ())
    try:
        seen = [sources.stand_in(a) if sources.is_source(a) else a for a in arrays]
        jaxpr, shapes = jax.make_jaxpr(traced, return_shape=True)(seen)
    except (TypeError, AttributeError) as error:
        # JAX's functions refuse the weights in words of their own, which name the class.
        if QuantizedWeights.__name__ not in str(error) or NO_ARRAY in str(error):
            raise
        raise TypeError(f"accelerate: {NO_ARRAY} The function raised: {error}") from error
    except foreign_mutation as error:
        raise ValueError(
            "accelerate: the function changes an NNX model that it closes over, and the change "
            f"would be lost. Pass the model as an argument. Or: {arguments.USE_NNX}"
        ) from error
    # NNX's transformations hand all of a model's state back, which must not unpack its weights.
    _, outputs, changed = shapes
    returned = graph.returned_arguments(jaxpr) if changed else {}
    places = enumerate(sorted(changed), len(outputs))
    same = [at for at, i in places if returned.get(at) == i and sources.is_source(arrays[i])]
    box, outputs, changed = jax.tree.unflatten(
        jax.tree.structure(shapes), walker(jaxpr, arrays, same)
    )
    return box, outputs, {i: new for i, new in changed.items() if new is not None}


@jax.tree_util.register_static
class _Box:
    """Carries a result's skeleton out of a trace, whether or not that can be hashed."""

    def __init__(self, skeleton: Skeleton) -> None:
        self.skeleton = skeleton


def accelerate(fun: Callable[_P, _Result], *, as_arrays: bool = False) -> Callable[_P, _Result]:
    """The same function, with its dense products sent through `fc` where that is faster.

    A product absorbs the widening, transposing and slicing of its weights, and a bias after it.
    Results change by rounding only. `explain` shows what became of each product.

    As under `jax.jit`, `fun` is traced and compiled once for each signature. Arrays are traced.
    Other arguments pass through, and all that they hold is part of the signature. New values that
    `fun` gives the variables of an NNX model among its arguments reach the caller's model.

    With `as_arrays`, `fun` sees each `QuantizedWeights` among its arguments as an array of its
    `shape` and `dtype`. Products and lookups read the packed form, and any other use a copy.
    """
    function, head = unbound("accelerate", fun)
    as_arrays = checks.flag("accelerate", "as_arrays", as_arrays)

    def accelerated(skeleton: Skeleton, arrays: list[Any]) -> Any:
        return run(Walker(marks=not is_explaining.get()), function, skeleton, arrays)

    # One for each function, so that its programs and constants are freed along with it.
    programs = Programs(accelerated)

    @functools.wraps(fun, updated=())
    def wrapper(*args: _P.args, **kwargs: _P.kwargs) -> _Result:
        skeleton, arrays, objects = arguments.split(((*head, *args), kwargs), as_arrays)
        box, outputs, changed = (accelerated if is_explaining.get() else programs)(skeleton, arrays)
        arguments.update(skeleton, arrays, objects, changed)
        return box.skeleton.fill(outputs)[0]

    return wrapper

"""`accelerate` and `explain`."""

import functools
import inspect
import operator
import sys
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import jax

from jax_biasfc._rewrite import arguments, leaks
from jax_biasfc._rewrite.arguments import Skeleton
from jax_biasfc._rewrite.programs import Programs
from jax_biasfc._rewrite.report import Explanation
from jax_biasfc._rewrite.rewrite import Rewriter

_P = ParamSpec("_P")
_Result = TypeVar("_Result")


def _unbound(op: str, fun: Any) -> tuple[Callable[..., Any], tuple[Any, ...]]:
    """Makes a callable object, or a method's, an argument: it is then read at every call."""
    if not callable(fun):
        raise TypeError(f"{op}: fun must be callable; got a {type(fun).__name__}")
    if inspect.ismethod(fun):
        return fun.__func__, (fun.__self__,)
    return (fun, ()) if inspect.isfunction(fun) else (operator.call, (fun,))


def _run(rewriter: Rewriter, fun: Callable[..., Any], skeleton: Skeleton, arrays: list[Any]) -> Any:
    """Traces `fun` on the arguments in `skeleton`, and evaluates it with its products rewritten."""

    def traced(arrays: list[Any]) -> Any:
        (args, kwargs), objects = skeleton.fill(arrays)
        with leaks.refused_in(skeleton.untraced) as foreign:
            result, outputs, _ = arguments.split(fun(*args, **kwargs))
        leaks.check_result(result.untraced, foreign)
        return _Box(result), outputs, arguments.changes(skeleton, arrays, objects)

    foreign_mutation = getattr(sys.modules.get("flax.errors"), "TraceContextError", ())
    try:
        jaxpr, shapes = jax.make_jaxpr(traced, return_shape=True)(arrays)
    except foreign_mutation as error:
        raise ValueError(
            "accelerate: the function changes an NNX model that it closes over, and the change "
            f"would be lost. Pass the model as an argument. Or: {arguments.USE_NNX}"
        ) from error
    return jax.tree.unflatten(jax.tree.structure(shapes), rewriter(jaxpr, *arrays))


@jax.tree_util.register_static
class _Box:
    """Carries a result's skeleton out of a trace, whether or not that can be hashed."""

    def __init__(self, skeleton: Skeleton) -> None:
        self.skeleton = skeleton


def accelerate(fun: Callable[_P, _Result]) -> Callable[_P, _Result]:
    """The same function, with its dense products sent through `fc` where that is faster.

    A product absorbs the widening, transposing and slicing of its weights, and a bias after it.
    Results change by rounding only. `explain` shows what became of each product.

    As under `jax.jit`, `fun` is traced and compiled once for each signature. Arrays are traced.
    Other arguments pass through, and all that they hold is part of the signature. New values that
    `fun` gives the variables of an NNX model among its arguments reach the caller's model.
    """
    function, head = _unbound("accelerate", fun)

    def accelerated(skeleton: Skeleton, arrays: list[Any]) -> Any:
        return _run(Rewriter(), function, skeleton, arrays)

    # One for each function, so that its programs and constants are freed along with it.
    programs = Programs(accelerated)

    @functools.wraps(fun, updated=())
    def wrapper(*args: _P.args, **kwargs: _P.kwargs) -> _Result:
        skeleton, arrays, objects = arguments.split(((*head, *args), kwargs))
        box, outputs, changed = programs(skeleton, arrays)
        arguments.update(skeleton, arrays, objects, changed)
        return box.skeleton.fill(outputs)[0]

    return wrapper


def explain(fun: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Explanation:
    """What `accelerate(fun)` does with each product, for these arguments. Nothing is run.

    Arrays may be `jax.ShapeDtypeStruct`s. The result prints as a table. It is also a tuple of
    rows, with the fields `where`, `x`, `w`, `absorbed`, `native` and `reason`.
    """
    rewriter, (function, head) = Rewriter(), _unbound("explain", fun)
    skeleton, arrays, _ = arguments.split(((*head, *args), kwargs))
    jax.eval_shape(lambda arrays: _run(rewriter, function, skeleton, arrays), arrays)
    return Explanation(rewriter.rows)

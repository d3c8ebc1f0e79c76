"""`accelerate`."""

import contextvars
import functools
import inspect
import operator
import sys
import types
from collections.abc import Callable
from typing import Any, Generic, ParamSpec, TypeVar

import jax

from jax_biasfc._base import checks, private_names
from jax_biasfc._calling import arguments, guards, jitted, tracing
from jax_biasfc._calling.arguments import Skeleton
from jax_biasfc._calling.numbers import NeedsValue
from jax_biasfc._calling.program import Function
from jax_biasfc._calling.programs import REFUSALS, Programs
from jax_biasfc._calling.snapshot import changeable_parts
from jax_biasfc._calling.tracing import Outputs, Trace
from jax_biasfc._formats.weights import NO_ARRAY, QuantizedWeights
from jax_biasfc._rewrite import graph, sources
from jax_biasfc._rewrite.walker import Walker
from jax_biasfc._runtime import exporting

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


def run(walker: Walker, fun: Callable[..., Any], skeleton: Skeleton, arrays: list[Any]) -> Outputs:
    """Traces `fun` on the arguments in `skeleton`, and evaluates it with its products rewritten.

    `arrays` may hold weights of `sources`, which `fun` sees as arrays.
    """
    return _evaluate(walker, tracing.trace(fun, skeleton, arrays), arrays)


def _evaluate(walker: Walker, trace: Trace, arrays: list[Any]) -> Outputs:
    # NNX's transformations hand all of a model's state back, which must not unpack its weights.
    jaxpr, shapes = trace
    returned = graph.returned_arguments(jaxpr) if shapes.changed else {}
    places = enumerate(sorted(shapes.changed), len(shapes.arrays))
    same = [at for at, i in places if returned.get(at) == i and sources.is_source(arrays[i])]
    box, outputs, changed = jax.tree.unflatten(
        jax.tree.structure(shapes), walker(jaxpr, arrays, same)
    )
    return Outputs(box, outputs, {i: new for i, new in changed.items() if new is not None})


def _wants_arrays(fun: Callable[..., Any], call: Any) -> bool:
    """Whether `fun`, which failed, would work if it saw its `QuantizedWeights` as arrays."""
    skeleton, arrays, _ = arguments.split(call, as_arrays=True)
    if not any(isinstance(array, QuantizedWeights) for array in arrays):
        return False
    try:
        tracing.trace(fun, skeleton, arrays)
    except Exception:  # The first error is the one to report.
        return False
    return True


def _rewritten(
    fun: Callable[..., Any],
    args: Any,
    kwargs: Any,
    tracer: Any = tracing.trace,
    *,
    as_arrays: bool,
    fuse: bool,
    export_kernels: bool,
) -> Any:
    """One call of `accelerate(fun)`, with nothing cached."""
    if export_kernels:
        with exporting.keeps_kernels(True):
            options = {"as_arrays": as_arrays, "fuse": fuse, "export_kernels": False}
            return _rewritten(fun, args, kwargs, tracer, **options)
    skeleton, arrays, objects = arguments.split((args, kwargs), as_arrays)
    if not tracing.is_debugging(arrays):
        try:
            trace = tracer(fun, skeleton, arrays)
        except Exception as error:  # Each library refuses the weights with an error of its own.
            if as_arrays or type(error) is NeedsValue or not _wants_arrays(fun, (args, kwargs)):
                raise
            raise TypeError(f"accelerate: {NO_ARRAY} The function raised: {error}") from error
        outputs = _evaluate(
            Walker(marks=fuse and not is_explaining.get(), fuse=fuse), trace, arrays
        )
    elif any(map(sources.is_source, arrays)):
        floats = [a.dequantize(a.dtype) if sources.is_source(a) else a for a in arrays]
        outputs = tracing.call(fun, skeleton, floats)
    else:
        return fun(*args, **kwargs)
    arguments.update(skeleton, arrays, objects, outputs.changed)
    return outputs.box.skeleton.fill(outputs.arrays)[0]


class Accelerated(Generic[_P, _Result]):
    """What `accelerate` returns. It has the methods of a jitted function."""

    __wrapped__: Any

    def __init__(self, fun: Callable[_P, _Result], options: dict[str, Any]) -> None:
        functools.update_wrapper(self, fun, updated=())
        self._options = options
        self._prepare()

    def _prepare(self, may_close: bool = True) -> None:
        # What holds no arrays and cannot change, such as a Linen module, need not be read again.
        # Nor need a `partial` of such things, for as long as its keywords stay the same.
        function, head = unbound("accelerate", fun := self.__wrapped__)
        keywords = fun.keywords if type(fun) is functools.partial else None
        self._keywords = self._first_keywords = None
        if head and may_close and jax.tree_util.all_leaves(head):
            parts = changeable_parts(head)
            if not parts:
                function, head = fun, ()
            elif list(map(id, parts)) == [id(keywords)] and (copy := guards.strict_copy(keywords)):
                function, head, self._keywords, self._first_keywords = fun, (), keywords, copy
        self._head = head
        self._function: Function = functools.partial(_rewritten, function, **self._options)
        name = getattr(self, "__name__", type(self.__wrapped__).__name__)
        # One for each function, so that its programs and constants are freed along with it.
        self._programs = Programs(self._function, name)

    def __call__(self, /, *args: _P.args, **kwargs: _P.kwargs) -> _Result:
        if self._first_keywords != self._keywords:
            self._prepare(may_close=False)
        given: Any = self._head + args
        if is_explaining.get():
            return self._function(given, kwargs)
        programs = self._programs
        plain = programs.plain
        if (
            plain is not None
            and plain.takes_unread
            and programs.pytree_classes.issuperset(map(type, (*given, *kwargs.values())))
        ):
            try:
                result = plain.jitted(*given, **kwargs)
                return plain.result(result) if type(result) is Outputs else result
            except REFUSALS:
                if tracing.is_jit_disabled():  # Then the error is the function's own.
                    raise
                programs.plain = None
        return programs.call(given, kwargs)

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __repr__(self) -> str:
        return f"<accelerated {self.__wrapped__!r}>"

    def __deepcopy__(self, memo: Any) -> "Accelerated[_P, _Result]":
        return self  # as a function does

    def __reduce__(self) -> Any:
        """Programs are not pickled. A function that was decorated is found through its name."""
        fun, path = self.__wrapped__, getattr(self, "__qualname__", "")
        home = sys.modules.get(self.__module__)
        found = functools.reduce(lambda o, name: getattr(o, name, None), path.split("."), home)
        if found is self and self.__module__ != "__main__":
            return path
        if found is self and inspect.isfunction(fun):
            # A worker lacks the script, so cloudpickle must get the code. pickle needs a name.
            fun.__qualname__ = f"{path}.__wrapped__"
        return functools.partial(accelerate, **self._options), (fun,)

    def trace(self, /, *args: _P.args, **kwargs: _P.kwargs) -> jax.stages.Traced:
        """As for `jax.jit`: every leaf of the arguments is traced, Python numbers too."""

        @functools.wraps(self, updated=())
        def staged(*args: Any, **kwargs: Any) -> Any:
            return self._function(self._head + args, kwargs)

        return jax.jit(staged).trace(*args, **kwargs)

    def lower(self, /, *args: _P.args, **kwargs: _P.kwargs) -> jax.stages.Lowered:
        return self.trace(*args, **kwargs).lower()

    def eval_shape(self, /, *args: _P.args, **kwargs: _P.kwargs) -> Any:
        return self.trace(*args, **kwargs).out_info

    def clear_cache(self) -> None:
        self._programs.clear()


class _Rejitted(Accelerated[_P, _Result]):
    """An accelerated function whose arguments are static, donated and sharded as `fun`'s were."""

    def _prepare(self, may_close: bool = True) -> None:
        function, head = unbound("accelerate", self.__wrapped__)
        original, self._head = (head[0], ()) if function is operator.call else (function, head)
        self._plain = jitted.around(original, functools.partial(_rewritten, **self._options))
        self._jitted = jax.jit(self._plain, **private_names.jit_options(original))

    def __call__(self, /, *args: _P.args, **kwargs: _P.kwargs) -> _Result:
        function = self._plain if is_explaining.get() else self._jitted
        return function(*self._head, *args, **kwargs)

    def trace(self, /, *args: _P.args, **kwargs: _P.kwargs) -> jax.stages.Traced:
        return self._jitted.trace(*self._head, *args, **kwargs)

    def clear_cache(self) -> None:
        self._jitted.clear_cache()  # type: ignore[attr-defined]


def accelerate(
    fun: Callable[_P, _Result],
    *,
    as_arrays: bool = False,
    fuse: bool = True,
    export_kernels: bool = False,
) -> Accelerated[_P, _Result]:
    """The same function, with its dense products sent through `fc` where that is faster.

    A product absorbs the widening, transposing and slicing of its weights, and a bias after it.
    Results change by rounding only. `explain` shows what became of each product.

    It may stand wherever `jax.jit(fun)` stood, and is traced and compiled once for each signature.
    Arrays are traced. Other arguments pass through, and all that they hold is part of the
    signature. A Python int or float is traced once it has changed, unless `fun` needs its value.
    New values that `fun` gives the variables of an NNX model among its arguments reach the caller's
    model. If `fun` is jitted already, its static and donated arguments and its shardings stay.

    With `as_arrays`, `fun` sees each `QuantizedWeights` among its arguments as an array of its
    `shape` and `dtype`. Products and lookups read the packed form, and any other use a copy.

    With `fuse=False` each product runs alone, as a call of `fc` would, and XLA does all other work,
    convolutions and attention included.

    With `export_kernels`, `jax.export` keeps the kernels of products and convolutions, also for
    symbolic sizes. Export with `disabled_checks=export_checks()`. The program then needs
    `import jax_biasfc` to run.
    """
    given = {"as_arrays": as_arrays, "fuse": fuse, "export_kernels": export_kernels}
    options = {name: checks.flag("accelerate", name, value) for name, value in given.items()}
    is_jitted = private_names.is_jitted(fun.__func__ if inspect.ismethod(fun) else fun)
    return (_Rejitted if is_jitted else Accelerated)(fun, options)

"""`explain`."""

import inspect
import sys
from collections.abc import Callable, Iterator
from typing import Any

import jax

from jax_biasfc._calling import arguments
from jax_biasfc._calling.function import Accelerated, is_explaining, run, unbound
from jax_biasfc._formats.weights import QuantizedWeights
from jax_biasfc._rewrite.notes import Notes
from jax_biasfc._rewrite.report import Explanation
from jax_biasfc._rewrite.walker import Walker
from jax_biasfc._runtime import exporting


def _argument_names(fun: Callable[..., Any], count: int) -> list[str]:
    """Those of its first positional arguments. One that has no name goes by its position."""
    try:
        parameters = inspect.signature(fun).parameters.values()
    except (TypeError, ValueError):  # Compiled functions may have no signature.
        return list(map(str, range(count)))
    names = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    return [*names[:count], *map(str, range(len(names), count))]


def _is_weights(node: Any) -> bool:
    return type(node) is QuantizedWeights


def _named_nodes(name: str, tree: Any) -> Iterator[tuple[str, Any]]:
    """Its leaves with their dotted paths. Quantized weights and NNX's objects count as leaves."""
    pairs = jax.tree.leaves_with_path(tree, lambda n: _is_weights(n) or arguments.is_nnx(n))
    for keys, node in pairs:
        inner = jax.tree_util.keystr(keys, simple=True, separator=".")
        yield ".".join(filter(None, (name, inner))), node


def _paths(named: list[tuple[str, Any]], as_arrays: bool) -> list[str]:
    """One for each of the arrays that `arguments.split` finds in these arguments."""
    paths, objects = [], []
    for path, node in (pair for name, tree in named for pair in _named_nodes(name, tree)):
        if arguments.is_nnx(node):
            objects.append((path, node))
        else:
            paths += [path] * len(arguments.split(node, as_arrays)[1])
    if objects:
        state = sys.modules["flax.nnx"].split([node for _, node in objects], graph=True)[1]
        for path, variable in _named_nodes("", state):
            number, _, inner = path.partition(".")
            count = len(jax.tree.leaves(variable, _is_weights if as_arrays else None))
            paths += [".".join(filter(None, (objects[int(number)][0], inner)))] * count
    return paths


def explain(fun: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Explanation:
    """What the program of `accelerate(fun)` does with each product and convolution. Nothing is run.

    Arrays may be `jax.ShapeDtypeStruct`s. If `fun` is accelerated already, its own options hold:
    pass `accelerate(fun, as_arrays=True)` for quantized parameters.

    The result prints as a table, or as a summary if that would be long. It is also a tuple of rows,
    with the fields `where`, `x`, `w`, `absorbed`, `native` and `reason`, and the attributes `kind`,
    `path`, `multiplications`, `call`, `spec`, `nbytes`, `format`, `copied` and `repeats`.
    """
    if inspect.ismethod(fun) and isinstance(fun.__func__, Accelerated):
        args, fun = (fun.__self__, *args), fun.__func__
    options = {}
    if isinstance(fun, Accelerated):
        options, fun = fun._options, fun.__wrapped__
    as_arrays, fuse = options.get("as_arrays", False), options.get("fuse", True)
    function, head = unbound("explain", fun)
    skeleton, arrays, _ = arguments.split(((*head, *args), kwargs), as_arrays)
    names = [""] * len(head) + _argument_names(fun, len(args))
    named = [*zip(names, (*head, *args), strict=True), *sorted(kwargs.items())]
    walker = Walker(notes := Notes(), fuse=fuse, paths=_paths(named, as_arrays))
    before = is_explaining.set(True)
    try:
        with exporting.keeps_kernels(options.get("export_kernels", False)):
            traced = jax.make_jaxpr(lambda given: run(walker, function, skeleton, given)[1:])
            return notes.explanation(traced(arrays), fuse)
    finally:
        is_explaining.reset(before)

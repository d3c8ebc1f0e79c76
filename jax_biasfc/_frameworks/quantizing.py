"""Quantizes a model through `quantize_params`, as the flat dict that `save` and `load` see."""

import glob
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from jax_biasfc._frameworks import named, selection
from jax_biasfc._frameworks.weight_paths import WeightPath
from jax_biasfc._quantizer.batches import checked_batches
from jax_biasfc._quantizer.params import excluded_paths, quantize_leaves, quantized_params
from jax_biasfc._quantizer.request import Request
from jax_biasfc._quantizer.uses import LeafUsage, find_uses, is_weights


class Call(NamedTuple):
    fun: Callable[..., Any]  # of a model or its leaves, and then `args`
    args: tuple[Any, ...]


def model_call(op: str, model: Any, example: Any, method: Any, calibration: Any) -> Call | None:
    """What to trace, if the arguments ask for that."""
    if example is None and calibration is None:
        if method is not None:
            raise TypeError(f"{op}: method needs example or calibration, for its arguments")
        return None
    if example is None:
        example = tuple(checked_batches(op, calibration, ())[0])
    if not isinstance(example, tuple):
        raise TypeError(
            f"{op}: example must be a tuple of the model's arguments, such as (x,); got a "
            f"{type(example).__name__}"
        )
    if callable(method):
        return Call(method, example)
    method = "__call__" if method is None else method
    if not isinstance(method, str) or not callable(getattr(model, method, None)):
        raise TypeError(
            f"{op}: a {type(model).__name__} has no method {method!r}. Pass `method`: the name of "
            "the one to trace, or a function of the model and its arguments."
        )
    return Call(lambda model, *args: getattr(model, method)(*args), example)


def options(
    op: str, calibration: Any, bits_per_weight: Any, embedding_bits: Any, others: Mapping[str, Any]
) -> dict[str, Any]:
    """The keywords for `quantize_params`."""
    if embedding_bits != 8:
        raise ValueError(
            f"{op}: with example, calibration or bits_per_weight, embedding_bits must be left at "
            f"8; got {embedding_bits!r}. A budget in bits_per_weight may give embeddings fewer."
        )
    given = {"calibration": calibration, "bits_per_weight": bits_per_weight}
    return {**others, **{name: value for name, value in given.items() if value is not None}}


def quantize_named(
    op: str,
    leaves: dict[str, Any],
    call: Call,
    exclude: Any,
    options: Mapping[str, Any],
    kept: Iterable[str] = (),
) -> tuple[dict[str, Any], set[str]]:
    """`leaves` quantized, but for the names in `kept`. Also the names that `exclude` covers."""
    excluded = excluded_paths(op, exclude, list(leaves))
    ids = {id(leaves[name]) for name in excluded}
    globs = [glob.escape(name) for name in leaves.keys() & {*excluded, *kept}]
    small = quantized_params(op, call.fun, leaves, call.args, exclude=globs, **options)
    return small, {name for name, leaf in leaves.items() if id(leaf) in ids}


def left_over(
    op: str, small: dict[str, Any], call: Call, matrices: Mapping[str, str | None]
) -> list[WeightPath]:
    """Those of `matrices` that are still floats, each with its reason if it came with none."""
    names = [name for name in matrices if name in small and not is_weights(small[name])]
    found = find_uses(op, call.fun, small, call.args) if names else []
    whole = {path for uses in found if uses.is_needed_whole for path in uses.paths}
    used = {path for uses in found if uses.summed for path in uses.paths}

    def reason(name: str) -> str:
        if name in whole:
            return "the model needs it whole, as a convolution or a sum does"
        return "its floats are kept" if name in used else "the traced call does not use it"

    left = {
        id(small[name]): WeightPath("", name, 0, small[name], reason=matrices[name] or reason(name))
        for name in reversed(names)
    }
    uses = list(reversed(left.values()))
    if uses and not any(map(is_weights, small.values())):
        raise ValueError(f"{op}: found no weights to quantize{selection.listed(uses)}")
    return uses


def _as_its_layer_reads(use: WeightPath) -> LeafUsage:
    """What tracing would have learned."""
    assert use.matrix is not None
    (rank, split, transposed), shape = use.matrix, tuple(use.weights.shape)
    stack = len(shape) - rank
    summed = range(stack + split, len(shape)) if transposed else range(stack, stack + split)
    return LeafUsage(
        paths=(use.full_path,),
        shape=shape,
        summed=tuple(summed),
        stack=tuple(range(stack)),
        is_multiplied=True,  # An embedding may well be the output layer too.
        is_looked_up=use.is_embedding,
        is_needed_whole=False,
    )


def quantize_module(
    op: str,
    model: Any,
    call: Call | None,
    uses: Sequence[WeightPath],
    exclude: Any,
    options: Mapping[str, Any],
    kept: Mapping[str, str | None],
) -> Any:
    """An NNX or Equinox model, quantized. Without `call`, only the layers that we know are.

    `kept` holds the paths that must stay in floats, with a reason if the user should hear of it.
    """
    target = named.of_tree(op, model)
    if call is None:
        chosen, left = selection.select(op, uses, exclude)
        if not chosen:
            raise ValueError(f"{op}: found no weights to quantize{selection.listed(left)}")
        pairs = [(use.weights, _as_its_layer_reads(use)) for use in chosen]
        results = quantize_leaves(Request.checked(op, **options), pairs)
        by_key = {use.key: q for use, q in zip(chosen, results, strict=True)}
        small = target.leaves | {u.full_path: by_key[u.key] for u in uses if u.key in by_key}
        selection.warn_of(op, left, selection.TRY_TRACING)
        return target.rebuild(small)

    fun = call.fun
    call = Call(lambda leaves, *args: fun(target.rebuild(leaves), *args), call.args)
    small, excluded = quantize_named(op, target.leaves, call, exclude, options, kept)
    names = [use.full_path for use in uses if use.matrix or use.reason]
    matrices = {n: kept.get(n) for n in names if n not in excluded and kept.get(n, True)}
    selection.warn_of(op, left_over(op, small, call, matrices))
    return target.rebuild(small)

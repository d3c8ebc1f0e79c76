"""What the frameworks' quantizers share. They see a model as the flat dict that `save` sees."""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

from jax_biasfc._formats.weights import QuantizedWeights
from jax_biasfc._frameworks import named, selection
from jax_biasfc._frameworks.weight_paths import WeightPath
from jax_biasfc._quantizer import left
from jax_biasfc._quantizer.options import Options
from jax_biasfc._quantizer.params import quantize_call
from jax_biasfc._quantizer.rounding import quantize_leaves
from jax_biasfc._quantizer.uses import is_weights

_TRY_TRACING = " With `example`, it finds the weights of every product."


class Call(NamedTuple):
    fun: Callable[..., Any]  # of a model or its leaves, and then `args`
    args: tuple[Any, ...]  # If there are none, calibration's first batch stands in.


def model_call(op: str, model: Any, example: Any, method: Any, calibration: Any) -> Call | None:
    """What to trace, if the arguments ask for that."""
    if example is None and calibration is None:
        if method is not None:
            raise TypeError(f"{op}: method needs example or calibration, for its arguments")
        return None
    if not isinstance(example, tuple | None):
        raise TypeError(
            f"{op}: example must be a tuple of the model's arguments, such as (x,); got a "
            f"{type(example).__name__}"
        )
    if callable(method):
        return Call(method, example or ())
    method = "__call__" if method is None else method
    if not isinstance(method, str) or not callable(getattr(model, method, None)):
        raise TypeError(
            f"{op}: a {type(model).__name__} has no method {method!r}. Pass `method`: the name of "
            "the one to trace, or a function of the model and its arguments."
        )
    return Call(lambda model, *args: getattr(model, method)(*args), example or ())


def options_for(
    op: str, call: Call | None, calibration: Any, exclude: Any, embedding_bits: Any, given: Any
) -> Options:
    """For an NNX or Equinox model. With nothing to trace and no budget, its layers are swapped."""
    return Options.checked(
        op,
        given=given,
        calibration=calibration,
        exclude=exclude,
        embedding_bits=embedding_bits,
        swaps_layers=call is None and given["bits_per_weight"] is None,
    )


def by_layers(
    options: Options, uses: Sequence[WeightPath], depth: int = 2
) -> dict[int, QuantizedWeights]:
    """By key, the quantized weights of the layers that we know. `depth` is that of `left.warn`."""
    op = options.op
    chosen, reasons = selection.select(op, uses, options.excluded(use.full_path for use in uses))
    if not any(use.matrix for use in uses):
        raise ValueError(
            f"{op}: the model has no layer that can take quantized weights{left.listed(reasons)}"
        )
    results, more = quantize_leaves(options, list(chosen.values()))
    left.warn(op, reasons | more, _TRY_TRACING * bool(reasons), depth)
    return {key: results[leaf] for key, leaf in chosen.items() if leaf in results}


def by_tracing(
    options: Options,
    leaves: dict[str, Any],
    call: Call,
    matrices: Collection[str],
    kept: Mapping[str, str | None],
    depth: int = 2,
) -> dict[str, Any]:
    """`leaves` quantized, with a warning about those of `matrices` that were left.

    `kept` holds the names that must stay in floats, with a reason if the user should hear of it.
    """
    small, found = quantize_call(options, call.fun, leaves, call.args, kept)
    reasons = {name: why for name in matrices if (why := found.get(name) or kept.get(name))}
    has_weights = left.TOO_SMALL in reasons.values() or any(map(is_weights, small.values()))
    if reasons and not has_weights:
        raise ValueError(f"{options.op}: found no weights to quantize{left.listed(reasons)}")
    left.warn(options.op, reasons, depth=depth)
    return small


def quantize_module(
    options: Options,
    model: Any,
    call: Call | None,
    uses: Sequence[WeightPath],
    kept: Mapping[str, str | None],
) -> Any:
    """An NNX or Equinox model whose methods are traced. Without `call`, it goes `by_layers`."""
    target = named.of_tree(options.op, model)
    if call is None:
        by_key = by_layers(options, uses, depth=3)
        small = target.leaves | {u.full_path: by_key[u.key] for u in uses if u.key in by_key}
    else:
        fun = call.fun
        call = Call(lambda leaves, *args: fun(target.rebuild(leaves), *args), call.args)
        matrices = [use.full_path for use in uses if use.matrix or use.reason]
        kept = {**kept, **dict.fromkeys(options.excluded(target.leaves))}
        small = by_tracing(options, target.leaves, call, matrices, kept, depth=3)
    return target.rebuild(small)

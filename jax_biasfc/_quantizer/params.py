"""`quantize_params`."""

import math
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any

import jax

from jax_biasfc._formats.activations import Rounding
from jax_biasfc._formats.weights import QuantizedWeights
from jax_biasfc._quantizer import left
from jax_biasfc._quantizer.batches import Batches
from jax_biasfc._quantizer.calibration import Calibration
from jax_biasfc._quantizer.leaves import Leaf
from jax_biasfc._quantizer.options import Options
from jax_biasfc._quantizer.rounding import quantize_leaves
from jax_biasfc._quantizer.uses import find_uses, is_weights, leaves_by_path, with_keywords

# The entries from which a leaf that stays in floats is worth a warning. A framework's quantizer
# knows which leaves are its layers' weights, and names those at any size.
_LARGE = 1 << 14


def quantize_params(
    fun: Callable[..., Any],
    params: Any,
    *args: Any,
    bits: int = 8,
    bits_per_weight: float | None = None,
    calibration: Iterable[Sequence[Any]] | None = None,
    exclude: str | Iterable[str] = (),
    quantize_activations: Rounding = False,
    kwargs: Mapping[str, Any] | None = None,
    **format_options: Any,
) -> Any:
    """`params`, with `QuantizedWeights` for the weights of `fun`'s products and lookups.

    It traces `fun(params, *args)` to learn how each leaf is used, and runs it only to calibrate.
    Pass the result to `accelerate(fun, as_arrays=True)`. A leaf stays as it is if the function
    also needs it whole, if it is a mask or a table of angles, or if it would not shrink. A
    `UserWarning` lists the large ones, unless `exclude` names them.

    Args:
        fun: any function that JAX can trace.
        params: a pytree, such as a dict of arrays or a model.
        args: the other arguments. Arrays may be `jax.ShapeDtypeStruct`s.
        bits: 4, 5, 6 or 8. Lookup tables always get 8.
        bits_per_weight: a budget in place of `bits`: the mean over the quantized leaves, with
            their scales. Each leaf's format is chosen to fit it. Lookup tables get 6 bits or more.
        calibration: tuples like `args` that hold typical data, in a sequence that can be read more
            than once. Rounding then minimises the error in each product's outputs.
        exclude: globs of dotted paths. Leaves at or under them stay in floats.
        quantize_activations: as in `quantize`.
        kwargs: keyword arguments of `fun`. Every batch of `calibration` gets the same ones.
        format_options: `quantize`'s `group_size`, `zero_point`, `scale_dtype`, `offset`, `table`
            and `format_version`. Here scales are float16 by default. A budget keeps those that are
            given.
    """
    given = format_options | {
        "bits": bits,
        "bits_per_weight": bits_per_weight,
        "quantize_activations": quantize_activations,
    }
    options = Options.checked(
        "quantize_params", given=given, calibration=calibration, exclude=exclude
    )
    leaves, fun = dict(leaves_by_path(params)), with_keywords(options.op, fun, kwargs)
    small, reasons = quantize_call(options, fun, params, args, options.excluded(leaves))
    large = {
        path: reason
        for path, reason in reasons.items()
        if math.prod(leaves[path].shape) >= _LARGE and reason != left.VECTORS
    }
    left.warn(options.op, large)
    return small


def quantize_call(
    options: Options, fun: Any, params: Any, args: Sequence[Any], kept: Collection[str]
) -> tuple[Any, dict[str, str]]:
    """`params` quantized, but for the paths in `kept`, and why each other matrix was left."""
    op, arrays, batches = options.op, dict(leaves_by_path(params)), None
    if options.calibration is not None:
        batches = Batches(op, options.calibration, args)
        args = batches.example
        if any(isinstance(a, jax.ShapeDtypeStruct) for a in jax.tree.leaves(fun)):
            raise TypeError(f"{op}: with calibration, kwargs must hold values; got abstract arrays")
    leaves = [
        Leaf(arrays[uses.paths[0]], uses)
        for uses in find_uses(op, fun, params, args, with_convolutions=not options.is_as_released)
        if not any(path in kept for path in uses.paths)
    ]
    for leaf in leaves:
        if is_weights(leaf.array) and not leaf.uses.obstacle:
            _check_quantized(options, leaf)
    results, reasons = quantize_leaves(
        options,
        [leaf for leaf in leaves if not is_weights(leaf.array)],
        None if batches is None else lambda chosen: Calibration(op, fun, params, chosen, batches),
    )
    new = {id(leaf.array): q for leaf, q in results.items()}
    return jax.tree.map(lambda a: new.get(id(a), a), params, is_leaf=is_weights), reasons


def _check_quantized(options: Options, leaf: Leaf) -> None:
    """A leaf that is quantized already stays so, if it is all that the options ask for.

    It may have fewer bits, so that one call can quantize what an earlier one excluded.
    """
    q: QuantizedWeights = leaf.array
    wanted, own = options.formats(leaf.uses.is_looked_up)[0], q._whole.format
    if (
        options.bits_per_weight is not None
        or options.calibration is not None
        or own.bits > wanted.bits
        or options.quantize_activations not in (False, q._whole.quantize_activations)
        or any(getattr(own, name) != getattr(wanted, name) for name in options.format_options)
    ):
        raise ValueError(
            f"{options.op}: {leaf.path!r} is already quantized, as {q}, and to round it again "
            "would add to its error. Pass the float weights, or name it in `exclude`."
        )

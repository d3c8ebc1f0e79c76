"""`quantize_params`."""

import dataclasses
import fnmatch
import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import jax

from jax_biasfc._base import progress
from jax_biasfc._formats.layout import Layout
from jax_biasfc._formats.quantize import _round
from jax_biasfc._formats.weights import QuantizedWeights
from jax_biasfc._quantizer import budget, feedback, sensitivity
from jax_biasfc._quantizer.batches import checked_batches
from jax_biasfc._quantizer.calibration import Calibration, Matrix
from jax_biasfc._quantizer.leaves import Leaf, Writer, layout_for
from jax_biasfc._quantizer.moments import Metric
from jax_biasfc._quantizer.request import Request
from jax_biasfc._quantizer.uses import LeafUsage, find_uses, is_weights, leaves_by_path

# A few huge inputs, as GPT-2's output layer has, drown the others in their blocks of rounded x.
# This is about three times the squared error of 4-bit weights, which no bits could make up for.
_MOST_X_NOISE = 0.02


def quantize_params(
    fun: Callable[..., Any],
    params: Any,
    *args: Any,
    bits: int = 8,
    bits_per_weight: float | None = None,
    calibration: Iterable[Sequence[Any]] | None = None,
    exclude: str | Iterable[str] = (),
    quantize_activations: bool = False,
    **format_options: Any,
) -> Any:
    """`params`, with `QuantizedWeights` for the weights of `fun`'s products and lookups.

    It traces `fun(params, *args)` to learn how each leaf is used, and runs it only to calibrate.
    Pass the result to `accelerate(fun, as_arrays=True)`. A leaf that the function also needs whole,
    or does not use, stays as it is.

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
        format_options: `quantize`'s `group_size`, `zero_point`, `scale_dtype`, `offset` and
            `table`. Here scales are float16 by default. A budget keeps those that are given.
    """
    return quantized_params(
        "quantize_params",
        fun,
        params,
        args,
        bits=bits,
        bits_per_weight=bits_per_weight,
        calibration=calibration,
        exclude=exclude,
        quantize_activations=quantize_activations,
        **format_options,
    )


def quantized_params(
    op: str, fun: Any, params: Any, args: Sequence[Any], /, *, exclude: Any = (), **options: Any
) -> Any:
    """`quantize_params`, whose errors name `op`."""
    request = Request.checked(op, **options)
    if request.calibration is not None and not args:
        args, _ = checked_batches(op, request.calibration, args)
    arrays = dict(leaves_by_path(params))
    excluded = excluded_paths(op, exclude, list(arrays))
    pairs = [
        (arrays[uses.paths[0]], uses)
        for uses in find_uses(op, fun, params, args)
        if uses.summed and excluded.isdisjoint(uses.paths)
    ]
    results = quantize_leaves(request, pairs, fun, params, args)
    quantized = {id(array): q for (array, _), q in zip(pairs, results, strict=True)}
    return jax.tree.map(lambda leaf: quantized.get(id(leaf), leaf), params, is_leaf=is_weights)


def excluded_paths(op: str, exclude: Any, paths: Sequence[str]) -> set[str]:
    """Those of `paths` that lie at or under one of the globs in `exclude`."""
    is_many = isinstance(exclude, Iterable) and not isinstance(exclude, str)
    found: set[str] = set()
    for glob in exclude if is_many else [exclude]:
        if not isinstance(glob, str):
            raise TypeError(f"{op}: exclude must hold globs of dotted paths; got {glob!r}")
        matches = [p for p in paths if any(fnmatch.fnmatchcase(p, g) for g in (glob, glob + ".*"))]
        if not matches:
            raise ValueError(
                f"{op}: exclude holds {glob!r}, which matches no leaf. Paths look like "
                f"{', '.join(map(repr, paths[:4]))}."
            )
        found.update(matches)
    return found


def quantize_leaves(
    request: Request,
    pairs: Sequence[tuple[Any, LeafUsage]],
    fun: Any = None,
    params: Any = None,
    args: Sequence[Any] = (),
) -> list[QuantizedWeights]:
    """Quantizes each array as its uses need. Only calibration calls `fun(params, *batch)`."""
    op, leaves, calibration = request.op, [Leaf(*pair) for pair in pairs], None
    choices = {leaf: _layouts(request, leaf) for leaf in leaves}
    if request.calibration is not None:
        _, count = checked_batches(op, request.calibration, args)
        calibration = Calibration(op, fun, params, leaves, request.calibration, count)
    if not leaves or (calibration is None and request.bits_per_weight is None):
        return [_nearest(leaf, choices[leaf][0]) for leaf in leaves]
    for leaf in leaves:
        if isinstance(leaf.array, jax.ShapeDtypeStruct | jax.core.Tracer):
            raise TypeError(
                f"{op}: calibration and bits_per_weight need the weights' values; but "
                f"{leaf.path!r} is abstract. bfc.load needs no target in the quantized formats."
            )

    def metrics(is_asked_again: bool) -> Iterable[tuple[Matrix, Metric]]:
        if calibration is not None:
            return calibration.metrics(is_asked_again)
        return (((leaf, i), Metric.uniform(leaf.k)) for leaf in leaves for i in range(leaf.count))

    layouts = {leaf: own[0] for leaf, own in choices.items()}
    if request.bits_per_weight is not None:
        allowed = budget.allowed_bytes(op, request.bits_per_weight, choices)
        errors = budget.expected_errors(choices, metrics(True))
        if calibration is None:
            weights = sensitivity.guessed(leaves)
        else:
            weights = sensitivity.measured(calibration, leaves)
        layouts = budget.spend(allowed, choices, {a: weights[a] * errors[a] for a in leaves})
    return _fitted(layouts, metrics(False), may_spare_x=request.bits_per_weight is not None)


def _layouts(request: Request, leaf: Leaf) -> list[Layout]:
    options = request.choices(leaf.uses.is_looked_up)
    return list(dict.fromkeys(layout_for(leaf.uses, leaf.array.dtype, each) for each in options))


def _nearest(leaf: Leaf, layout: Layout) -> QuantizedWeights:
    """`leaf`, with each weight rounded to the nearest code."""
    rounded: Any = functools.partial(_round, layout=layout, zero_point=layout.format.zero_point)
    for _ in leaf.stack_shape(layout):
        rounded = jax.vmap(rounded)
    if isinstance(leaf.array, jax.ShapeDtypeStruct):
        return QuantizedWeights(jax.eval_shape(rounded, leaf.array), layout)
    # Without waiting, NumPy leaves would all be on their way to the device at once.
    return QuantizedWeights(jax.block_until_ready(rounded(leaf.array)), layout)


def _fitted(
    layouts: Mapping[Leaf, Layout], metrics: Iterable[tuple[Matrix, Metric]], may_spare_x: bool
) -> list[QuantizedWeights]:
    """Each leaf, rounded to suit its matrices' metrics, which come in order."""
    results = []
    with progress.bar("Rounding", sum(leaf.size for leaf in layouts), " weights") as advance:
        for (leaf, number), metric in metrics:
            if number == 0:
                writer, layout = Writer(leaf, layouts[leaf]), layouts[leaf]
            if may_spare_x and metric.x_noise > _MOST_X_NOISE:
                layout = dataclasses.replace(layout, quantize_activations=False)
            for columns in feedback.rounded(leaf, number, metric, layouts[leaf].format):
                writer.add(columns)
                advance(columns.codes.size)
            if number == leaf.count - 1:
                results.append(_placed(QuantizedWeights(writer.packed, layout), leaf))
            del metric  # The next one may need a pass, which wants the room.
    return results


def _placed(q: QuantizedWeights, leaf: Leaf) -> QuantizedWeights:
    """`q` on the devices that rounding to nearest would have left it on."""
    if not isinstance(leaf.array, jax.Array) or not leaf.array.committed:
        return jax.device_put(q)
    if len(leaf.array.devices()) == 1:
        return jax.device_put(q, *leaf.array.devices())
    return jax.device_put(q, jax.tree.map(lambda a: a.sharding, _nearest(leaf, q._whole)))

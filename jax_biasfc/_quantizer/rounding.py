"""Gives each leaf its format, and rounds it: to the nearest codes, or to suit its inputs."""

import dataclasses
import functools
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jax_biasfc._base import progress
from jax_biasfc._formats.activations import ROUNDINGS, run_of
from jax_biasfc._formats.layout import Layout
from jax_biasfc._formats.weights import QuantizedWeights
from jax_biasfc._quantizer import budget, feedback, left, nearest, sensitivity
from jax_biasfc._quantizer.calibration import Calibration, Matrix
from jax_biasfc._quantizer.leaves import Leaf, Writer, layout_for
from jax_biasfc._quantizer.moments import Metric
from jax_biasfc._quantizer.options import Options

# A few huge inputs, as GPT-2's output layer has, drown the others in their blocks of rounded x.
# This is about three times the squared error of 4-bit weights. Each further bit quarters it.
_MOST_X_NOISE = 0.02
# An error of 3% of a typical input drowns nothing. Without this floor, over half of GPT-2's layers
# would give up their integer kernels at 8 bits.
_HARMLESS_X_NOISE = 1e-3


def quantize_leaves(
    options: Options,
    leaves: Sequence[Leaf],
    calibrate: Callable[[Sequence[Leaf]], Calibration] | None = None,
) -> tuple[dict[Leaf, QuantizedWeights], dict[str, str]]:
    """Those of `leaves` that it pays to quantize, and by path why each of the others was left."""
    choices: dict[Leaf, list[Layout]] = {}
    reasons, harmed = {}, {}
    formats = functools.cache(options.formats)
    for leaf in leaves:
        obstacle = leaf.uses.obstacle
        if not obstacle and leaf.uses.is_looked_up and not _may_be_finite(leaf):
            obstacle = left.NOT_FINITE
        if obstacle and leaf.uses.summed and options.is_as_released:
            harmed[leaf.path], obstacle = obstacle, None
        if obstacle:
            reasons[leaf.path] = obstacle
        elif layouts := _smaller_layouts(options, leaf, formats(leaf.uses.is_looked_up)):
            choices[leaf] = layouts
        else:
            reasons[leaf.path] = left.TOO_SMALL
    if harmed:
        warnings.warn(
            f"{options.op}: format_version={options.format_version} quantizes these tables, as "
            "earlier releases did, and that can ruin the results. After you restore a checkpoint, "
            "put their floats back. For new weights, quantize without format_version, and then "
            f"call bfc.convert.{left.listed(harmed)}",
            stacklevel=2,
        )
    results = _rounded(options, choices, calibrate)
    for leaf, q in results.items():
        results[leaf] = q._converted(options.op, options.version_of(q._whole.format))
    return results, reasons


def _rounded(
    options: Options,
    choices: dict[Leaf, list[Layout]],
    calibrate: Callable[[Sequence[Leaf]], Calibration] | None,
) -> dict[Leaf, QuantizedWeights]:
    if not choices or (calibrate is None and options.bits_per_weight is None):
        return nearest.rounded({leaf: own[0] for leaf, own in choices.items()})
    for leaf in choices:
        if not leaf.has_values:
            raise TypeError(
                f"{options.op}: calibration and bits_per_weight need the weights' values; but "
                f"{leaf.path!r} is abstract. bfc.load needs no target in the quantized formats."
            )
    return _searched(options, choices, calibrate(list(choices)) if calibrate else None)


@jax.jit
def _is_finite(array: Any) -> jax.Array:
    return jnp.isfinite(array).all()


def _may_be_finite(leaf: Leaf) -> bool:
    with jax.core.eval_context():  # A function that is being traced may close over its weights.
        return not leaf.has_values or bool(_is_finite(leaf.array))


def _smaller_layouts(options: Options, leaf: Leaf, formats: Sequence[Any]) -> list[Layout]:
    """Padding to whole panels and blocks makes a narrow matrix larger than its floats are."""
    dtype, rounds_x = leaf.array.dtype, options.quantize_activations
    layouts = dict.fromkeys(layout_for(leaf.uses, dtype, form, rounds_x) for form in formats)
    if options.is_as_released:
        return list(layouts)
    return [own for own in layouts if leaf.nbytes(own) < leaf.size * own.dtype.itemsize]


def _searched(
    options: Options, choices: budget.Choices, calibration: Calibration | None
) -> dict[Leaf, QuantizedWeights]:
    leaves = list(choices)

    def metrics(is_asked_again: bool) -> Iterable[tuple[Matrix, Metric]]:
        if calibration is not None:
            return calibration.metrics(is_asked_again)
        return (((leaf, i), Metric.uniform(leaf.k)) for leaf in leaves for i in range(leaf.count))

    layouts = {leaf: own[0] for leaf, own in choices.items()}
    if options.bits_per_weight is not None:
        allowed = budget.allowed_bytes(options.op, options.bits_per_weight, choices)
        errors = budget.expected_errors(choices, metrics(True))
        if calibration is None:
            weights = sensitivity.guessed(leaves)
        else:
            weights = sensitivity.measured(calibration, leaves)
        layouts = budget.spend(allowed, choices, {a: weights[a] * errors[a] for a in leaves})
    return _fitted(layouts, metrics(False))


def _with_safe_activations(layout: Layout, metric: Metric) -> Layout:
    """Falls back from rows of x to blocks, and from those to floats, while they lose too much."""
    most = max(_MOST_X_NOISE / 4 ** (layout.bits - 4), _HARMLESS_X_NOISE)
    rounding = layout.quantize_activations
    while rounding and metric.x_noise_in(run_of(rounding, layout.group_size)) > most:
        rounding = ROUNDINGS[ROUNDINGS.index(rounding) - 1]
    return dataclasses.replace(layout, quantize_activations=rounding)


def _fitted(
    layouts: Mapping[Leaf, Layout], metrics: Iterable[tuple[Matrix, Metric]]
) -> dict[Leaf, QuantizedWeights]:
    """Each leaf, rounded to suit its matrices' metrics, which come in order."""
    results = {}
    with progress.bar("Rounding", sum(leaf.size for leaf in layouts), " weights") as advance:
        for (leaf, number), metric in metrics:
            if number == 0:
                writer, layout = Writer(leaf, layouts[leaf]), layouts[leaf]
            layout = _with_safe_activations(layout, metric)
            for columns in feedback.rounded(leaf, number, metric, layout.format):
                writer.add(columns)
                advance(columns.codes.size)
            if number == leaf.count - 1:
                results[leaf] = nearest.placed(QuantizedWeights(writer.packed, layout), leaf)
            del metric  # The next one may need a pass, which wants the room.
    return results

"""Gives each leaf its format, and rounds it: to the nearest codes, or to suit its inputs."""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jax_biasfc._base import mesh_types, progress
from jax_biasfc._formats.layout import Layout
from jax_biasfc._formats.quantize import _round
from jax_biasfc._formats.weights import QuantizedWeights
from jax_biasfc._quantizer import budget, feedback, left, sensitivity
from jax_biasfc._quantizer.calibration import Calibration, Matrix
from jax_biasfc._quantizer.leaves import Leaf, Writer, layout_for
from jax_biasfc._quantizer.moments import Metric
from jax_biasfc._quantizer.options import Options

# A few huge inputs, as GPT-2's output layer has, drown the others in their blocks of rounded x.
# This is about three times the squared error of 4-bit weights. Each further bit quarters it.
_MOST_X_NOISE = 0.02
_SMALL_MATRIX, _LARGE_STACK = 1 << 15, 1 << 20  # weights
_STEPS = 64  # through such a stack, each of which needs 4 times its share of it in temporaries


def quantize_leaves(
    options: Options,
    leaves: Sequence[Leaf],
    calibrate: Callable[[Sequence[Leaf]], Calibration] | None = None,
) -> tuple[dict[Leaf, QuantizedWeights], dict[str, str]]:
    """Those of `leaves` that it pays to quantize, and by path why each of the others was left."""
    choices: dict[Leaf, list[Layout]] = {}
    reasons = {}
    formats = functools.cache(options.formats)
    for leaf in leaves:
        if leaf.uses.obstacle:
            reasons[leaf.path] = leaf.uses.obstacle
        elif leaf.uses.is_looked_up and not _may_be_finite(leaf.array):
            reasons[leaf.path] = left.NOT_FINITE
        elif layouts := _smaller_layouts(options, leaf, formats(leaf.uses.is_looked_up)):
            choices[leaf] = layouts
        else:
            reasons[leaf.path] = left.TOO_SMALL
    if not choices or (calibrate is None and options.bits_per_weight is None):
        zero_point = bool(options.format_options.get("zero_point"))
        return {leaf: _nearest(leaf, own[0], zero_point) for leaf, own in choices.items()}, reasons
    for leaf in choices:
        if not _has_values(leaf.array):
            raise TypeError(
                f"{options.op}: calibration and bits_per_weight need the weights' values; but "
                f"{leaf.path!r} is abstract. bfc.load needs no target in the quantized formats."
            )
    return _searched(options, choices, calibrate(list(choices)) if calibrate else None), reasons


def _has_values(array: Any) -> bool:
    return not isinstance(array, jax.ShapeDtypeStruct | jax.core.Tracer)


@jax.jit
def _is_finite(array: Any) -> jax.Array:
    return jnp.isfinite(array).all()


def _may_be_finite(array: Any) -> bool:
    with jax.core.eval_context():  # A function that is being traced may close over its weights.
        return not _has_values(array) or bool(_is_finite(array))


def _smaller_layouts(options: Options, leaf: Leaf, formats: Sequence[Any]) -> list[Layout]:
    """Padding to whole panels and blocks makes a narrow matrix larger than its floats are."""
    dtype, rounds_x = leaf.array.dtype, options.quantize_activations
    layouts = dict.fromkeys(layout_for(leaf.uses, dtype, form, rounds_x) for form in formats)
    return [own for own in layouts if leaf.nbytes(own) < leaf.size * own.dtype.itemsize]


def _nearest(leaf: Leaf, layout: Layout, zero_point: bool) -> QuantizedWeights:
    """`leaf`, with each weight rounded to the nearest code."""
    rounded: Any = functools.partial(_round, layout=layout, zero_point=zero_point)
    for _ in leaf.stack_shape(layout):
        rounded = jax.vmap(rounded)
    is_of_many_small = math.prod(layout.shape) <= _SMALL_MATRIX and leaf.size >= _LARGE_STACK
    # A loop over a stack that is spread over devices would gather it.
    if is_of_many_small and mesh_types.mesh_of(leaf.array).size <= 1:
        rounded = jax.jit(functools.partial(_in_steps, rounded))
    if isinstance(leaf.array, jax.ShapeDtypeStruct):
        return QuantizedWeights(jax.eval_shape(rounded, leaf.array), layout)
    # Without waiting, NumPy leaves would all be on their way to the device at once.
    return QuantizedWeights(jax.block_until_ready(rounded(leaf.array)), layout)


def _in_steps(rounded: Callable[[Any], Any], w: Any) -> Any:
    """`quantize` cuts a matrix into tiles to save memory, but these are too small to cut."""
    steps = next(n for n in range(min(len(w), _STEPS), len(w) + 1) if len(w) % n == 0)

    def step(places: Any) -> Any:
        # Without the barrier, XLA on the CPU widens a whole bfloat16 stack ahead of the loop.
        stack, places = jax.lax.optimization_barrier((w, places))
        return rounded(stack[places])

    parts = jax.lax.map(step, jnp.arange(len(w), dtype=jnp.int32).reshape(steps, -1))
    return jax.tree.map(lambda a: a.reshape(len(w), *a.shape[2:]), parts)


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


def _fitted(
    layouts: Mapping[Leaf, Layout], metrics: Iterable[tuple[Matrix, Metric]]
) -> dict[Leaf, QuantizedWeights]:
    """Each leaf, rounded to suit its matrices' metrics, which come in order."""
    results = {}
    with progress.bar("Rounding", sum(leaf.size for leaf in layouts), " weights") as advance:
        for (leaf, number), metric in metrics:
            if number == 0:
                writer, layout = Writer(leaf, layouts[leaf]), layouts[leaf]
            if metric.x_noise > _MOST_X_NOISE / 4 ** (layout.bits - 4):
                layout = dataclasses.replace(layout, quantize_activations=False)
            for columns in feedback.rounded(leaf, number, metric, layout.format):
                writer.add(columns)
                advance(columns.codes.size)
            if number == leaf.count - 1:
                results[leaf] = _placed(QuantizedWeights(writer.packed, layout), leaf)
            del metric  # The next one may need a pass, which wants the room.
    return results


def _placed(q: QuantizedWeights, leaf: Leaf) -> QuantizedWeights:
    """`q` on the devices that rounding to nearest would have left it on."""
    if not isinstance(leaf.array, jax.Array) or not leaf.array.committed:
        return jax.device_put(q)
    if len(leaf.array.devices()) == 1:
        return jax.device_put(q, *leaf.array.devices())
    nearest = _nearest(leaf, q._whole, q._whole.format.zero_point)
    return jax.device_put(q, jax.tree.map(lambda a: a.sharding, nearest))

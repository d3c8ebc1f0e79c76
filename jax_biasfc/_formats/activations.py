"""What `quantize_activations` does to `x`."""

from typing import Any, Literal

import jax.numpy as jnp
from jax import Array, lax

from jax_biasfc._base import checks
from jax_biasfc._formats.packings.packing import BLOCK
from jax_biasfc._formats.parts import pad_to, round_up

Rounding = bool | Literal["row"]
# From the finest to the coarsest. Stored dicts hold a choice's place here.
ROUNDINGS: tuple[Rounding, ...] = (False, True, "row")


def checked_rounding(op: str, value: Any, format_version: int | None = None) -> Rounding:
    needs = f"{op}: quantize_activations must be True or False, or 'row'; got {value!r}"
    if not isinstance(value, str):
        try:
            return checks.flag(op, "quantize_activations", value)
        except TypeError:
            raise TypeError(needs) from None
    if value != "row":
        raise ValueError(needs)
    if format_version in (1, 2):
        raise ValueError(
            f"{op}: format version {format_version} cannot hold quantize_activations='row'. "
            "Use True, or another format_version."
        )
    return "row"


def run_of(rounding: Rounding, group_size: int | None) -> int | None:
    """How many values of `x` share a step, beside weights with such groups. `None` is a row."""
    if rounding != "row":
        return BLOCK
    return group_size and max(group_size, BLOCK)


def round_activations(x: Array, run: int | None = BLOCK) -> Array:
    """Rounds `x` to int8 steps in runs along its last axis. Gradients pass straight through.

    The kernels take these very steps, multiplying by a reciprocal where one might divide, so that
    both round every value the same way.
    """
    x = x.astype(jnp.float32)
    *rows, k = x.shape
    run = BLOCK if run == BLOCK else max(min(run or k, k), 1)
    padded = round_up(k, run)
    blocks = pad_to(lax.stop_gradient(x), -1, padded).reshape(*rows, padded // run, run)
    largest = jnp.abs(blocks).max(-1, keepdims=True)
    inverse = jnp.where(largest > 1e-36, 127 / largest, 0)  # below this the reciprocal overflows
    step = jnp.where(jnp.isfinite(blocks).all(-1, keepdims=True), largest * (1 / 127), jnp.nan)
    rounded = (jnp.rint(blocks * inverse) * step).reshape(*rows, padded)[..., :k]
    return rounded + (x - lax.stop_gradient(x))

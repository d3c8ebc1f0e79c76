"""Decides which of a model's weights are quantized, rounds them, and reports the rest."""

import collections
import dataclasses
import functools
import math
import warnings
from collections.abc import Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jax_biasfc._base import checks, mesh_types
from jax_biasfc._formats.quantize import quantize
from jax_biasfc._formats.weights import QuantizedWeights
from jax_biasfc._frameworks.weight_paths import WeightPath

_OPTIONS = (
    *("bits", "group_size", "zero_point", "quantize_activations"),
    *("scale_dtype", "offset", "table"),
)
_SMALL_MATRIX, _LARGE_STACK = 1 << 15, 1 << 20  # weights
_STEPS = 64  # through such a stack, each of which needs 4 times its share of it in temporaries
_MOST_NAMED = 3  # weights for each reason, in a message
TRY_TRACING = " With `example`, it finds the weights of every product."


def listed(left: Sequence[WeightPath]) -> str:
    by_reason = collections.defaultdict(list)
    for use in left:
        by_reason[use.reason].append(repr(use.full_path))
    return "".join(
        f"\n  {', '.join(paths[:_MOST_NAMED])}"
        + f" and {len(paths) - _MOST_NAMED} more" * (len(paths) > _MOST_NAMED)
        + f": {reason}"
        for reason, paths in by_reason.items()
    )


def _patterns(op: str, exclude: Any, uses: Sequence[WeightPath]) -> list[str]:
    patterns = list(exclude) if isinstance(exclude, Iterable) else [exclude]
    patterns = [exclude] if isinstance(exclude, str) else patterns
    for pattern in patterns:
        if not isinstance(pattern, str):
            raise TypeError(f"{op}: exclude must hold globs of dotted paths; got {pattern!r}")
        if not any(use.matches(pattern) for use in uses):
            paths = list(dict.fromkeys(use.path for use in uses if use.matrix))
            raise ValueError(
                f"{op}: exclude holds {pattern!r}, which matches no layer. Paths look like "
                f"{', '.join(map(repr, paths[:4]))}."
            )
    return patterns


def select(
    op: str, uses: Sequence[WeightPath], exclude: Any
) -> tuple[list[WeightPath], list[WeightPath]]:
    """One use of each array that is to be quantized, and one of each matrix that cannot be."""
    patterns, tied = _patterns(op, exclude, uses), collections.defaultdict(list)
    for use in uses:
        tied[use.key].append(use)
    chosen, left = [], []
    for group in tied.values():
        if any(use.matches(pattern) for use in group for pattern in patterns):
            continue
        first = next((use for use in group if use.matrix), None)
        if other := next((use for use in group if first and use.matrix != first.matrix), None):
            assert first is not None
            left.append(first.pinned(other.reason or f"it is tied to {other.full_path!r}"))
        elif first is None:
            left += [use for use in group if use.reason][:1]
        elif isinstance(first.weights, QuantizedWeights):
            raise ValueError(f"{op}: {first.path!r} is already quantized; exclude it")
        else:
            is_embedding = any(use.is_embedding for use in group)
            chosen.append(dataclasses.replace(first, is_embedding=is_embedding))
    return chosen, left


def _is_of_many_small(stack: Any, rank: int) -> bool:
    """Whether a stack is large, its matrices small, and a loop over them would gather nothing."""
    is_small = math.prod(stack.shape[-rank:]) <= _SMALL_MATRIX
    return is_small and stack.size >= _LARGE_STACK and mesh_types.mesh_of(stack).size <= 1


def _quantized(use: WeightPath, options: dict[str, Any]) -> QuantizedWeights:
    assert use.matrix is not None
    rank, split, transposed = use.matrix
    fun: Any = functools.partial(quantize, w_num_col_dims=split, transpose_w=transposed, **options)
    for _ in range(use.weights.ndim - rank):
        fun = jax.vmap(fun)
    w = use.weights
    if w.ndim == rank or not _is_of_many_small(w, rank):
        return fun(w)
    # `quantize` cuts a matrix into tiles to save memory, but these are too small to cut.
    steps = next(n for n in range(min(w.shape[0], _STEPS), w.shape[0] + 1) if w.shape[0] % n == 0)

    def in_steps(w: Any) -> QuantizedWeights:
        def step(places: Any) -> QuantizedWeights:
            # Without the barrier, XLA on the CPU widens a whole bfloat16 stack ahead of the loop.
            stack, places = jax.lax.optimization_barrier((w, places))
            return fun(stack[places])

        parts = jax.lax.map(step, jnp.arange(w.shape[0], dtype=jnp.int32).reshape(steps, -1))
        return jax.tree.map(lambda a: a.reshape(w.shape[0], *a.shape[2:]), parts)

    return jax.jit(in_steps)(w)


def quantize_all(
    op: str, uses: Sequence[WeightPath], exclude: Any, embedding_bits: int, options: dict[str, Any]
) -> dict[int, QuantizedWeights]:
    """Quantizes each array once, by key, if all of its uses agree on that and on its layout."""
    if unknown := [name for name in options if name not in _OPTIONS]:
        raise TypeError(f"{op}: got the option {unknown[0]}; it takes {', '.join(_OPTIONS)}")
    checks.one_of(op, "embedding_bits", embedding_bits, (8, 6, 5, 4))
    chosen, left = select(op, uses, exclude)
    if not any(use.matrix for use in uses):
        raise ValueError(
            f"{op}: the model has no layer that can take quantized weights{listed(left)}"
        )
    for_embeddings = options | {"bits": embedding_bits}
    if embedding_bits != 4:  # Only 4-bit codes index a table.
        for_embeddings.pop("table", None)
    result = {u.key: _quantized(u, for_embeddings if u.is_embedding else options) for u in chosen}
    warn_of(op, left, TRY_TRACING)
    return result


def warn_of(op: str, left: Sequence[WeightPath], advice: str = "", depth: int = 2) -> None:
    """`depth` counts our functions between this one and the user's code."""
    if left:
        warnings.warn(
            f"{op} left these matrices as they were. Name them in `exclude` if that is what you "
            f"want.{advice}{listed(left)}",
            stacklevel=depth + 2,
        )

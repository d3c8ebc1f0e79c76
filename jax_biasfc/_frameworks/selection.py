"""Decides which of a model's weights are quantized, rounds them, and reports the rest."""

import collections
import dataclasses
import fnmatch
import functools
import math
import warnings
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jax_biasfc._base import checks, mesh_types
from jax_biasfc._formats.quantize import quantize
from jax_biasfc._formats.weights import QuantizedWeights
from jax_biasfc._frameworks import patches

_OPTIONS = (
    *("bits", "group_size", "zero_point", "quantize_activations"),
    *("scale_dtype", "offset", "table"),
)
_SMALL_MATRIX, _LARGE_STACK = 1 << 15, 1 << 20  # weights
_STEPS = 64  # through such a stack, each of which needs 4 times its share of it in temporaries
_MOST_NAMED = 3  # weights for each reason, in a message
TRY_TRACING = " With `example`, it finds the weights of every product."


class Matrix(NamedTuple):
    """How a layer reads its weights. Any axes ahead of `rank` are a stack."""

    rank: int
    w_num_col_dims: int
    transpose_w: bool


@dataclasses.dataclass(frozen=True)
class Use:
    """One path by which a model holds an array. It has either a `matrix` or a `reason`."""

    path: str  # of the layer
    name: str  # of the array in the layer
    key: int  # the same for all uses of tied weights
    weights: Any
    matrix: Matrix | None = None
    is_embedding: bool = False
    # Why the layer cannot take quantized weights. `None` for what nobody would expect to be
    # quantized, such as a bias or a cache.
    reason: str | None = None

    @property
    def full_path(self) -> str:
        return dotted(filter(None, (self.path, self.name)))

    def pinned(self, reason: str) -> "Use":
        """This use, kept in floats."""
        return dataclasses.replace(self, matrix=None, reason=reason) if self.matrix else self

    def matches(self, pattern: str) -> bool:
        # Weights outside our layers may be named themselves, as they may have no layer to name.
        paths = (self.path,) if self.matrix else (self.path, self.full_path)
        return any(fnmatch.fnmatchcase(p, g) for p in paths for g in (pattern, pattern + ".*"))


def dotted(path: Iterable[Any]) -> str:
    return ".".join(map(str, path))


def _is_float(weights: Any) -> bool:
    return patches.is_plain(weights) and jnp.issubdtype(weights.dtype, jnp.floating)


def unfit(weights: Any, matrix: Matrix) -> str | None:
    """Why `weights` cannot be quantized as `matrix`, if someone has replaced them."""
    if not patches.is_plain(weights):
        return f"it is a {type(weights).__name__}"
    if not _is_float(weights) or weights.ndim < matrix.rank:
        return f"it is {weights.dtype}{list(weights.shape)}"
    return None


def outside_our_layers(holder: Any, name: str, weights: Any) -> str | None:
    """The reason to report for an array that no layer of ours reads, if it looks like a matrix."""
    kind = type(holder).__name__
    # A bias or a norm's scale has several axes too, once its layer has heads or is stacked.
    if name in ("bias", "scale") or kind.endswith("Norm") or isinstance(weights, QuantizedWeights):
        return None
    is_matrix = _is_float(weights) and sum(size > 1 for size in weights.shape) > 1
    return f"held by {kind}" if is_matrix else None


def listed(left: Sequence[Use]) -> str:
    by_reason = collections.defaultdict(list)
    for use in left:
        by_reason[use.reason].append(repr(use.full_path))
    return "".join(
        f"\n  {', '.join(paths[:_MOST_NAMED])}"
        + f" and {len(paths) - _MOST_NAMED} more" * (len(paths) > _MOST_NAMED)
        + f": {reason}"
        for reason, paths in by_reason.items()
    )


def _patterns(op: str, exclude: Any, uses: Sequence[Use]) -> list[str]:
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


def select(op: str, uses: Sequence[Use], exclude: Any) -> tuple[list[Use], list[Use]]:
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


def _quantized(use: Use, options: dict[str, Any]) -> QuantizedWeights:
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
    op: str, uses: Sequence[Use], exclude: Any, embedding_bits: int, options: dict[str, Any]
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


def warn_of(op: str, left: Sequence[Use], advice: str = "", depth: int = 2) -> None:
    """`depth` counts our functions between this one and the user's code."""
    if left:
        warnings.warn(
            f"{op} left these matrices as they were. Name them in `exclude` if that is what you "
            f"want.{advice}{listed(left)}",
            stacklevel=depth + 2,
        )

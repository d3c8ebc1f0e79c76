"""What the Flax and Equinox layers share. It imports neither."""

import collections
import contextlib
import dataclasses
import fnmatch
import functools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jax_biasfc._base import checks, dtypes
from jax_biasfc._formats.quantize import quantize
from jax_biasfc._formats.weights import QuantizedWeights
from jax_biasfc._ops.fc import fc
from jax_biasfc._rewrite.views import widens


@contextlib.contextmanager
def needing(package: str, module: str) -> Iterator[None]:
    """Names the extra to install when an import inside finds no `package`."""
    try:
        yield
    except ModuleNotFoundError as error:
        if (error.name or "").partition(".")[0] != package:
            raise
        raise ModuleNotFoundError(
            f"{module} needs {package}, which is an optional extra: "
            f"pip install 'jax_biasfc[{package}]'",
            name=package,
        ) from error


def dense(
    x: Any, w: Any, b: Any, dtype: Any = None, preferred: Any = None, **options: Any
) -> Array:
    """`fc` by Flax's rules for types, except that weights are not widened in memory.

    Flax casts all three operands to `dtype`, takes the product in `preferred`, and adds `b`.
    """
    x = jnp.asarray(x)
    dtype = dtypes.promote(x, w, b) if dtype is None else jax.dtypes.canonicalize_dtype(dtype)
    if not jnp.issubdtype(dtype, jnp.inexact):
        raise ValueError(f"A dense layer's dtype must be inexact; got {dtype}")
    if not isinstance(w, QuantizedWeights) and not widens(w.dtype, dtype):
        w = jnp.asarray(w, dtype)
    result = dtype if preferred is None else preferred
    if b is not None:
        b = b if widens(b.dtype, dtype) else jnp.asarray(b, dtype)
        result = jnp.promote_types(result, dtype)
    return fc(x.astype(dtype), w, b, preferred_element_type=jnp.dtype(result), **options)


@functools.cache
def _beneath(user: type, ours: type) -> type:
    """`user`, inheriting from `ours` what it would have taken from the framework's layer."""

    def reduce(layer: Any, protocol: int) -> tuple[Any, ...]:
        # pickle finds a class by its name, and this one's name leads to `user`.
        return _blank, (user, ours), layer.__getstate__()

    members: dict[str, Any] = {"__module__": user.__module__}
    if user.__reduce__ is object.__reduce__ and user.__reduce_ex__ is object.__reduce_ex__:
        members["__reduce_ex__"] = reduce
    return type(user)(user.__name__, (user, ours), members)


def _blank(user: type, ours: type) -> Any:
    """What pickled layers are rebuilt from, so it keeps its name."""
    return object.__new__(_beneath(user, ours))


def faster_class(
    layer: Any, theirs: type, ours: type, methods: tuple[str, ...] = ("__call__",)
) -> type | None:
    """The class that gives `layer` our `methods`, or `None` if a user has written their own."""
    kind: Any = type(layer)
    if isinstance(layer, ours):
        inherited = ours
    elif isinstance(layer, theirs):
        inherited = theirs
    else:
        return None
    if any(getattr(kind, name) is not getattr(inherited, name) for name in methods):
        return None
    return kind if inherited is ours else ours if kind is theirs else _beneath(kind, ours)


@dataclasses.dataclass(frozen=True)
class Use:
    """One place where a model holds weights."""

    path: str  # of the layer
    key: int  # the same for all uses of tied weights
    weights: Any
    # The layer's own rank for them, and their layout. Any axes ahead of those are a stack.
    # `None` if the layer cannot take quantized weights.
    layout: tuple[int, int, bool] | None  # rank, w_num_col_dims, transpose_w
    is_embedding: bool = False


def dotted(path: Iterable[Any]) -> str:
    return ".".join(map(str, path))


def _matches(path: str, pattern: str) -> bool:
    return any(fnmatch.fnmatchcase(path, glob) for glob in (pattern, pattern + ".*"))


def quantize_all(
    op: str, uses: Sequence[Use], exclude: Any, embedding_bits: int, options: dict[str, Any]
) -> dict[int, QuantizedWeights]:
    """Quantizes each array once, by key, if all of its uses agree on that and on its layout."""
    allowed = ("bits", "group_size", "zero_point", "quantize_activations")
    if unknown := [name for name in options if name not in allowed]:
        raise TypeError(f"{op}: got the option {unknown[0]}; it takes {', '.join(allowed)}")
    checks.one_of(op, "embedding_bits", embedding_bits, (8, 4))
    patterns = [exclude] if isinstance(exclude, str) else list(exclude)
    paths = list(dict.fromkeys(use.path for use in uses if use.layout))
    for pattern in patterns:
        if not any(_matches(use.path, pattern) for use in uses):
            raise ValueError(
                f"{op}: exclude holds {pattern!r}, which matches no layer. Paths look like "
                f"{', '.join(map(repr, paths[:4]))}."
            )
    if not paths:
        raise ValueError(f"{op}: the model has no layer that can take quantized weights")

    tied = collections.defaultdict(list)
    for use in uses:
        tied[use.key].append(use)
    result = {}
    for key, group in tied.items():
        weights, layout = group[0].weights, group[0].layout
        if layout is None or any(use.layout != layout for use in group):
            continue
        if any(_matches(use.path, pattern) for use in group for pattern in patterns):
            continue
        if isinstance(weights, QuantizedWeights):
            raise ValueError(f"{op}: {group[0].path!r} is already quantized; exclude it")
        rank, split, transposed = layout
        is_embedding = any(use.is_embedding for use in group)
        chosen: dict[str, Any] = options | {"bits": embedding_bits} if is_embedding else options
        fun: Any = functools.partial(
            quantize, w_num_col_dims=split, transpose_w=transposed, **chosen
        )
        for _ in range(weights.ndim - rank):
            fun = jax.vmap(fun)
        result[key] = fun(weights)
    return result

"""`Batches`: a calibration set, which is a sequence of tuples of a function's arguments."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_biasfc._base import dtypes


def is_array(leaf: Any) -> bool:
    return isinstance(leaf, jax.Array | np.ndarray | np.generic | jax.ShapeDtypeStruct)


class Batches:
    """Its sizes may differ between batches, but not its structure. One batch is held at a time."""

    def __init__(self, op: str, calibration: Any, args: Sequence[Any]) -> None:
        self._op, self._calibration = op, calibration
        # The example's arguments are the first batch's if `args` is empty.
        self.example, self.count = _checked(op, calibration, _as_arrays(op, "args", args))

    def __iter__(self) -> Iterator[tuple[Any, ...]]:
        for index, batch in enumerate(self._calibration):
            yield _as_arrays(self._op, f"calibration[{index}]", batch)


def _as_arrays(op: str, name: str, batch: Sequence[Any]) -> tuple[Any, ...]:
    """With NumPy's arrays for other libraries' tensors, such as a PyTorch `DataLoader` gives."""

    def converted(leaf: Any) -> Any:
        if is_array(leaf) or not hasattr(type(leaf), "__array__"):
            return leaf
        try:
            return np.asarray(leaf)
        except (TypeError, RuntimeError) as error:
            raise TypeError(
                f"{op}: {name} holds a {type(leaf).__name__} that NumPy cannot read, so convert it "
                f"to an array first: {error}"
            ) from error

    return jax.tree.map(converted, tuple(batch))


def _checked(op: str, calibration: Any, args: tuple[Any, ...]) -> tuple[tuple[Any, ...], int]:
    needs = f"{op}: calibration must be a sequence of tuples of arguments, such as [(x1,), (x2,)]"
    if isinstance(calibration, Iterator):
        raise TypeError(
            f"{needs}, which can be read more than once; got a {type(calibration).__name__}. "
            "Pass list(calibration)."
        )
    is_many = isinstance(calibration, Iterable) or hasattr(calibration, "__getitem__")
    if not is_many or is_array(calibration) or isinstance(calibration, str | bytes | Mapping):
        raise TypeError(f"{needs}; got a {type(calibration).__name__}")
    example, count, is_empty = args, 0, True
    for count, batch in enumerate(calibration, 1):
        name = f"calibration[{count - 1}]"
        if not isinstance(batch, tuple | list):
            raise TypeError(f"{needs}; but {name} is a {type(batch).__name__}")
        batch = _as_arrays(op, name, batch)
        if count == 1 and not args:
            example = batch
        _check_batch(op, name, batch, example)
        sizes = [leaf.size for leaf in jax.tree.leaves(batch) if is_array(leaf) and leaf.ndim]
        is_empty = is_empty and bool(sizes) and not any(sizes)
    if is_empty:
        raise ValueError(
            f"{op}: calibration is empty, and needs at least one batch with data in it. To "
            "quantize without, pass None."
        )
    return example, count


def _kind(leaf: Any) -> str | None:
    """What a batch's leaf must have in common with the example's."""
    if isinstance(leaf, int | float):
        leaf = np.asarray(leaf)
    if not is_array(leaf):
        return None
    kind = "floats" if dtypes.is_float(leaf.dtype) else str(leaf.dtype)
    kind = "integers" if jnp.issubdtype(leaf.dtype, jnp.integer) else kind
    return f"{kind} of rank {leaf.ndim}" if leaf.ndim else "a scalar"


def _check_batch(op: str, name: str, batch: tuple[Any, ...], example: tuple[Any, ...]) -> None:
    structure: Any
    pairs, structure = jax.tree.flatten_with_path(batch)
    known, wanted = jax.tree.flatten(example)
    if structure != wanted:
        raise ValueError(
            f"{op}: {name} must have the structure of the function's arguments, {wanted}; "
            f"got {structure}"
        )
    for (path, leaf), other in zip(pairs, known, strict=True):
        place = name + jax.tree_util.keystr(path)
        if isinstance(leaf, jax.ShapeDtypeStruct | jax.core.Tracer):
            raise TypeError(f"{op}: {place} must hold values; got an abstract array")
        if _kind(leaf) != _kind(other):
            needed, got = (_kind(a) or f"a {type(a).__name__}" for a in (other, leaf))
            raise ValueError(f"{op}: {place} must be {needed}, as in the example; got {got}")
        is_float = isinstance(leaf, float) or (is_array(leaf) and dtypes.is_float(leaf.dtype))
        # Infinity may be a mask's. It is refused only if it reaches a product.
        if is_float and np.isnan(leaf).any():
            raise ValueError(f"{op}: {place} holds NaN, and calibration needs numbers")

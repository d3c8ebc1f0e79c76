"""The shapes of a fully connected layer, which `fc`, `xw_plus_b` and `fc_int8` share."""

import dataclasses
import math
from typing import Any

import jax.numpy as jnp
from jax import Array

from jax_biasfc._base import axes, checks, mesh_types
from jax_biasfc._base.dtypes import INT32
from jax_biasfc._formats.weights import QuantizedWeights
from jax_biasfc._ops import quantized_layer


@dataclasses.dataclass(frozen=True)
class Layer:
    """A fully connected layer whose shapes agree."""

    x: Array  # its leading axes, which are the rows, then `k_shape`
    w: Any  # an array or QuantizedWeights; with `index`, a stack of them
    b: Array | None  # of `n_shape`
    index: Array | None
    k_shape: tuple[int, ...]
    n_shape: tuple[int, ...]
    transpose_w: bool  # Quantized weights know their own order, and leave this unread.

    def lettered(self, **addends: Array | None) -> tuple[dict[str, tuple[Array | None, str]], str]:
        """Each operand with a letter for each of its axes, as in einsum, and the result's letters.

        `addends` are more operands, each a scalar or of `n_shape`.
        """
        rows = axes.fresh(self.x.ndim - len(self.k_shape))
        k = axes.fresh(len(self.k_shape), rows)
        n = axes.fresh(len(self.n_shape), rows + k)
        stack = "" if self.index is None else axes.STACK
        operands: dict[str, tuple[Array | None, str]] = {
            "x": (self.x, rows + k),
            "w": (self.w, stack + (n + k if self.transpose_w else k + n)),
            "index": (self.index, ""),
            "b": (self.b, n),
        }
        for name, array in addends.items():
            operands[name] = (array, n if array is not None and array.ndim else "")
        return operands, rows + n


def _index(op: str, w_index: Any, w: Any) -> Array | None:
    if w_index is None:
        return None
    index = checks.array(op, "w_index", w_index)
    if not jnp.issubdtype(index.dtype, jnp.integer):
        raise TypeError(f"{op}: w_index must be an integer; got {index.dtype}")
    if index.ndim:
        raise ValueError(f"{op}: w_index must be a scalar; got shape {index.shape}. Use jax.vmap.")
    if w.ndim < 3 or w.shape[0] == 0:
        raise ValueError(
            f"{op}: with w_index, w must be a stack of at least one matrix; got shape {w.shape}"
        )
    # Wrapping a negative index around must not overflow a narrow type.
    return index.astype(INT32 if index.dtype.itemsize < 4 else index.dtype)


def checked_layer(
    op: str,
    x: Array,
    w: Any,
    b: Array | None,
    transpose_w: Any,
    x_num_col_dims: Any = None,
    w_num_col_dims: Any = None,
    w_index: Any = None,
) -> Layer:
    index = _index(op, w_index, w)
    w_shape = w.shape if index is None else w.shape[1:]
    if isinstance(w, QuantizedWeights):
        k_shape, n_shape = quantized_layer.matrix_shapes(
            op, w, index is not None, transpose_w=transpose_w, w_num_col_dims=w_num_col_dims
        )
        reading = "it was quantized"
    else:
        transpose_w = transpose_w is not None and checks.flag(op, "transpose_w", transpose_w)
        split = checks.matrix_split(op, w_shape, 1 if w_num_col_dims is None else w_num_col_dims)
        k_shape, n_shape = checks.matrix_axes(w_shape, split, transpose_w)
        reading = "[N, K]" if transpose_w else "[K, N]"
    k, n = math.prod(k_shape), math.prod(n_shape)

    if x.ndim == 0:
        raise ValueError(f"{op}: x must have rank 1 or more; got a scalar")
    rows = x.ndim - 1
    if x_num_col_dims is not None:
        rows = checks.bounded(
            op, "x_num_col_dims", x_num_col_dims, 0, rows, f"x of shape {x.shape}"
        )
    if (x_k := math.prod(x.shape[rows:])) != k:
        raise ValueError(
            f"{op}: x of shape {x.shape} has K = {x_k}, but w of shape {w_shape}, read as "
            f"{reading}, has K = {k}. They must be equal: check transpose_w and how each is "
            "flattened."
        )
    if b is not None:
        if b.shape not in (shapes := (n_shape, (n,), (1, n))):
            allowed = " or ".join(dict.fromkeys(map(str, shapes)))
            raise ValueError(f"{op}: b must have shape {allowed}; got {b.shape}")
        b = mesh_types.reshape_tail(b, 0, n_shape)
    x = mesh_types.reshape_tail(x, rows, k_shape)
    return Layer(x, w, b, index, k_shape, n_shape, bool(transpose_w))

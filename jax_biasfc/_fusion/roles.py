"""Which equations a chain can run, and as fast as XLA would."""

import enum
import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn

from jax_biasfc._base import dot_eqns, dtypes, equations, index_eqns, window_eqns
from jax_biasfc._fusion import cost, operations
from jax_biasfc._runtime import exporting, ffi
from jax_biasfc._runtime.kernels import KERNELS

# The limits in cpp/row_program.h.
MAX_RANK, MAX_REDUCED_WIDTH = 6, 1 << 16
# The codes of `Type` in cpp/problems.h. A truth value is a byte.
TYPES = {
    np.dtype(name): code
    for name, code in [
        *(("float32", 0), (jnp.bfloat16, 2), ("float16", 3)),
        *(("int8", 4), ("int32", 5), ("uint8", 6), ("bool", 6)),
    ]
}
PRODUCTS = ("dot_general", "conv_general_dilated")
SAME = ("copy", "copy_p", "name", "stop_gradient")


class Role(enum.Enum):
    VIEW = enum.auto()  # other strides on the same memory
    MAP = enum.auto()  # elementwise
    REDUCE = enum.auto()
    JOIN = enum.auto()  # a concatenation, or padding
    UPDATE = enum.auto()  # a `dynamic_update_slice`
    CALL = enum.auto()  # a custom call of ours
    DOT = enum.auto()  # a product that alone would be left to XLA
    LOOP = enum.auto()  # a `scan` whose body is one chain; `partition` gives this role


def is_scalar(aval: Any) -> bool:
    return is_held(aval) and not aval.shape


def is_held(aval: Any) -> bool:
    return getattr(aval, "dtype", None) in TYPES and sum(n != 1 for n in aval.shape) <= MAX_RANK


def last_run(axes: Sequence[int], shape: Sequence[int]) -> int:
    """How many of the shape's last axes are among `axes`, or have one entry."""
    is_kept = [size > 1 and axis not in axes for axis, size in enumerate(shape)]
    return [*is_kept[::-1], True].index(True)


def _reduction(eqn: JaxprEqn, kind: str) -> Role | None:
    """Sums along rows are a row program's, and sums down columns are a product with ones."""
    (first, result), axes = equations.avals_of(eqn), equations.reduced_axes(eqn)
    if not dtypes.is_float(first.dtype) or first.dtype != result.dtype:
        return None
    in_rows = first.shape[first.ndim - last_run(axes, first.shape) :]
    is_along_rows = math.prod(in_rows) * result.size == first.size
    fits = max(in_rows, default=1) <= MAX_REDUCED_WIDTH
    is_fast = is_along_rows or kind == "reduce_sum" or cost.is_small(first.size)
    return Role.REDUCE if fits and is_fast else None


def _is_view(eqn: JaxprEqn, kind: str) -> bool:
    first, *others = equations.avals_of(eqn)
    if kind == "convert_element_type":
        return bool(first.dtype == others[0].dtype)
    if kind in operations.FOLDS:  # The gradient of a broadcast often sums over axes of one entry.
        return bool(first.size == others[0].size)
    if kind == "reshape":
        return index_eqns.keeps_order(eqn)
    if kind == "broadcast_in_dim":
        return index_eqns.repeated_axes(eqn) is not None
    if kind == "dynamic_slice":
        return all(start.dtype == dtypes.INT32 for start in others[:-1])
    return kind in (*SAME, *index_eqns.SLICES, "squeeze", "transpose")


def role_of(eqn: JaxprEqn, kind: str | None) -> Role | None:
    avals = equations.avals_of(eqn)
    if kind is None or not eqn.invars or not eqn.outvars or not all(map(is_held, avals)):
        return None
    if kind == "ffi_call":
        kernel = KERNELS.get(ffi.target_of(equations.custom_call(eqn).target))
        has_work = avals[0].size and avals[len(eqn.invars)].size
        return Role.CALL if kernel and kernel.joins_chains and has_work else None
    if not all(aval.size for aval in avals):
        return None
    if _is_view(eqn, kind):
        return Role.VIEW
    if any(map(exporting.is_symbolic, avals)):  # It is being exported, and no chain will run it.
        return None
    if kind == "dot_general":
        is_plain = not dot_eqns.dot(eqn).names_algorithm
        is_plain &= all(dtypes.is_float(aval.dtype) for aval in avals)
        return Role.DOT if is_plain and cost.suits_product(eqn) else None
    if kind == "dynamic_update_slice":
        return Role.UPDATE if all(start.dtype == dtypes.INT32 for start in avals[2:-1]) else None

    if kind in operations.FOLDS:
        return _reduction(eqn, kind)
    if kind in ("concatenate", "stack"):
        return Role.JOIN if len(eqn.invars) <= 64 and all(map(cost.suits_rows, avals)) else None
    if kind == "pad":
        is_plain = all(min(low, high) >= 0 == gap for low, high, gap in window_eqns.paddings(eqn))
        return Role.JOIN if is_plain and cost.suits_rows(avals[0]) else None
    return Role.MAP if operations.translation(eqn) and cost.suits_rows(avals[-1]) else None

"""Which equations a chain can run, and as fast as XLA would."""

import enum
import math
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn

from jax_biasfc._base import dot_eqns, dtypes, equations, index_eqns
from jax_biasfc._fusion import cost, operations
from jax_biasfc._runtime import ffi, policy
from jax_biasfc._runtime.kernels import KERNELS

# The limits in cpp/row_program.h.
MAX_RANK, _MAX_REDUCED_WIDTH = 6, 1 << 16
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
    JOIN = enum.auto()  # a concatenation
    UPDATE = enum.auto()  # a `dynamic_update_slice`
    CALL = enum.auto()  # a custom call of ours
    DOT = enum.auto()  # a product that alone would be left to XLA


def is_scalar(aval: Any) -> bool:
    return _is_held(aval) and not aval.shape


def _is_held(aval: Any) -> bool:
    return getattr(aval, "dtype", None) in TYPES and sum(n != 1 for n in aval.shape) <= MAX_RANK


def _width(aval: Any) -> int:
    """The length of its rows: the last axis that has more than one entry."""
    return next((size for size in reversed(aval.shape) if size > 1), 1)


def _is_last(axes: Any, shape: Any) -> bool:
    """Whether `axes` are the last of those that have more than one entry, and in their order."""
    own, every = ([a for a in given if shape[a] > 1] for given in (axes, range(len(shape))))
    return own == every[len(every) - len(own) :]


def dot_work(eqn: JaxprEqn) -> policy.ProductWork:
    """Its weights' type is the wider one, which XLA multiplies in."""
    (x, w, _), dot = equations.avals_of(eqn), dot_eqns.dot(eqn)
    groups, depth = (math.prod(x.shape[a] for a in axes[0]) for axes in (dot.batch, dot.summed))
    return policy.ProductWork(
        groups=groups,
        rows=x.size // (groups * depth),
        depth=depth,
        columns=w.size // (groups * depth),
        indexed=False,
        weights=max(x.dtype, w.dtype, key=lambda dtype: dtype.itemsize).name,
    )


def _is_view(eqn: JaxprEqn, kind: str) -> bool:
    first, *others = equations.avals_of(eqn)
    if kind == "convert_element_type":
        return bool(first.dtype == others[0].dtype)
    if kind == "reshape":
        return index_eqns.keeps_order(eqn)
    if kind == "broadcast_in_dim":
        return index_eqns.repeated_axes(eqn) is not None
    if kind == "dynamic_slice":
        return all(start.dtype == dtypes.INT32 for start in others[:-1])
    return kind in (*SAME, *index_eqns.SLICES, "squeeze", "transpose")


def role_of(eqn: JaxprEqn, kind: str | None) -> Role | None:
    avals = equations.avals_of(eqn)
    if kind is None or not eqn.invars or not eqn.outvars or not all(map(_is_held, avals)):
        return None
    if kind == "ffi_call":
        kernel = KERNELS.get(ffi.target_of(equations.custom_call(eqn).target))
        has_work = avals[0].size and eqn.outvars[0].aval.size
        return Role.CALL if kernel and kernel.joins_chains and has_work else None
    if not all(aval.size for aval in avals):
        return None
    if _is_view(eqn, kind):
        return Role.VIEW
    if kind == "dot_general":
        is_plain = not dot_eqns.dot(eqn).names_algorithm
        is_plain &= all(dtypes.is_float(aval.dtype) for aval in avals)
        return Role.DOT if is_plain and cost.joins_chain(dot_work(eqn)) else None
    if kind == "dynamic_update_slice":
        return Role.UPDATE if all(start.dtype == dtypes.INT32 for start in avals[2:-1]) else None

    first, result = avals[0], avals[-1]
    if kind in operations.FOLDS and dtypes.is_float(first.dtype):
        width = first.size // result.size
        fits = 1 < width <= _MAX_REDUCED_WIDTH and first.dtype == result.dtype
        is_last = _is_last(sorted(equations.reduced_axes(eqn)), first.shape)
        is_fast = cost.suits_rows(first.size, width if is_last else 1)
        return Role.REDUCE if fits and is_fast else None
    if not cost.suits_rows(result.size, _width(result)):
        return None
    if kind in ("concatenate", "stack"):
        is_fast = all(cost.suits_rows(result.size, _width(piece)) for piece in avals[:-1])
        return Role.JOIN if is_fast and len(eqn.invars) <= 64 else None
    return Role.MAP if operations.translation(eqn) else None

"""The type rules that every op follows."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

DType = np.dtype[Any]

FLOAT32: DType = np.dtype(np.float32)
FLOAT64: DType = np.dtype(np.float64)
INT8: DType = np.dtype(np.int8)
UINT8: DType = np.dtype(np.uint8)
INT32: DType = np.dtype(np.int32)
BYTES = (INT8, UINT8)
BFLOAT16: DType = np.dtype(jnp.bfloat16)
NARROW_FLOATS: tuple[DType, ...] = (BFLOAT16, np.dtype(np.float16))
KERNEL_FLOATS = (FLOAT32, FLOAT64, *NARROW_FLOATS)


def is_float(dtype: DType) -> bool:
    return bool(jnp.issubdtype(dtype, jnp.floating))


def is_complex(dtype: DType) -> bool:
    return bool(jnp.issubdtype(dtype, jnp.complexfloating))


def promote(*operands: Any) -> DType:
    """The type that `jax.numpy` gives a mix of `operands`, or the default float for integers."""
    inexact = [a for a in operands if a is not None and jnp.issubdtype(a.dtype, jnp.inexact)]
    # jax.numpy will not mix 8-bit floats with any other float. Here they yield to the wider one.
    if len({a.dtype for a in inexact if not getattr(a, "weak_type", False)}) > 1:
        inexact = [a for a in inexact if a.dtype.itemsize > 1] or [FLOAT32]
    with jax.numpy_dtype_promotion("standard"):
        kinds = [a if isinstance(a, Array) else getattr(a, "dtype", a) for a in inexact]
        return jnp.result_type(float, *kinds)


def wide(*dtypes: DType) -> DType:
    """The type that arithmetic on `dtypes` is done in: at least float32."""
    return np.result_type(FLOAT32, *(d for d in dtypes if d == FLOAT64 or is_complex(d)))


def kernel_result(dtype: DType, arithmetic: DType) -> DType:
    """`dtype` if kernels that compute in `arithmetic` can store it, and otherwise `arithmetic`."""
    return dtype if arithmetic == FLOAT32 and dtype in NARROW_FLOATS else arithmetic

"""Checks that several ops share. Every message names the op, the argument and what it needs."""

import functools
import inspect
import operator
from collections.abc import Callable, Collection, Hashable
from typing import Any, TypeVar, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jax_biasfc._base import dtypes, formulas
from jax_biasfc._base.dtypes import DType

_Function = TypeVar("_Function", bound=Callable[..., Any])
# The keyword-only arguments that are arrays. All others are options.
_TRACED = ("w_index", "x_zero_point", "w_zero_point", "out_zero_point")


def jitted(fun: _Function) -> _Function:
    """Jits a public function, so that an eager call is cheap. Its options are static."""
    options = [
        name
        for name, parameter in inspect.signature(fun).parameters.items()
        if parameter.kind is parameter.KEYWORD_ONLY and name not in _TRACED
    ]
    compiled = jax.jit(fun, static_argnames=options)

    @functools.wraps(fun)
    def checked(*args: Any, **kwargs: Any) -> Any:
        try:
            return compiled(*args, **kwargs)
        except (TypeError, ValueError) as error:
            if str(error).startswith(f"{fun.__name__}: "):
                raise
            refusal = error
        # jit refuses a string operand or an unhashable option before our checks can name it.
        jax.eval_shape(lambda: fun(*args, **kwargs))
        raise refusal

    return cast(_Function, checked)


def array(op: str, name: str, value: Any) -> Array:
    is_array = isinstance(value, Array | np.ndarray | np.generic | int | float | complex)
    if not is_array and not hasattr(value, "__jax_array__"):
        got = "None" if value is None else f"a {type(value).__name__}"
        raise TypeError(f"{op}: {name} must be an array; got {got}")
    if not isinstance(value, np.ndarray | np.generic):
        value = jnp.asarray(value)
    if not (jnp.issubdtype(value.dtype, jnp.number) or value.dtype == bool):
        raise TypeError(f"{op}: {name} must hold numbers; got {value.dtype}")
    return jnp.asarray(value)


def one_of(op: str, name: str, value: Any, allowed: Collection[Any]) -> None:
    if not isinstance(value, Hashable) or value not in allowed:
        raise ValueError(f"{op}: {name} must be one of {tuple(allowed)}; got {value!r}")


def activation(op: str, value: Any) -> None:
    one_of(op, "activation", value, formulas.ACTIVATIONS)


def integer(op: str, name: str, value: Any) -> int:
    if not isinstance(value, int | np.integer):
        raise TypeError(f"{op}: {name} must be an integer; got {value!r}")
    return operator.index(value)


def flag(op: str, name: str, value: Any) -> bool:
    if not isinstance(value, int | np.bool_ | np.integer) or value not in (True, False):
        raise TypeError(f"{op}: {name} must be True or False; got {value!r}")
    return bool(value)


def bounded(op: str, name: str, value: Any, low: int, high: int, context: str) -> int:
    if not low <= integer(op, name, value) <= high:
        raise ValueError(f"{op}: {name} must lie in [{low}, {high}] for {context}; got {value}")
    return int(value)


def dtype(op: str, name: str, value: Any) -> DType:
    try:
        return jax.dtypes.canonicalize_dtype(jnp.dtype(value))
    except TypeError:
        raise TypeError(f"{op}: {name} must be a dtype; got {value!r}") from None


def float_type(op: str, name: str, value: Any) -> DType:
    if not dtypes.is_float(result := dtype(op, name, value)):
        raise TypeError(f"{op}: {name} must be a real float type; got {result}")
    return result


def result_type(op: str, preferred: Any, *operands: Any) -> DType:
    promoted = dtypes.promote(*operands)
    if preferred is None:
        return promoted
    if dtypes.is_complex(result := dtype(op, "preferred_element_type", preferred)):
        return result
    if dtypes.is_complex(promoted):
        raise TypeError(
            f"{op}: preferred_element_type must be complex for complex operands; got {result}"
        )
    return float_type(op, "preferred_element_type", result)


def operand(value: Array, result: DType, *, keep: Collection[DType] = ()) -> Array:
    """Casts an operand to a type that kernels read, unless it has one, and drops its weakness."""
    stays = value.dtype in (*dtypes.KERNEL_FLOATS, *keep) or dtypes.is_complex(value.dtype)
    target = value.dtype if stays and not jax.typeof(value).weak_type else dtypes.wide(result)
    return jax.lax.convert_element_type(value, target)


def float_operands(
    op: str, x: Array, w: Any, b: Any, preferred: Any
) -> tuple[Array, Any, Array | None, DType]:
    """A product's operands, in types that kernels read, and its result's type.

    `w` is an array, or quantized weights, which pass as they are.
    """
    b = None if b is None else array(op, "b", b)
    result = result_type(op, preferred, x, w, b)
    w = operand(w, result, keep=[dtypes.INT8]) if isinstance(w, Array) else w
    return operand(x, result), w, None if b is None else operand(b, result), result


def precision(op: str, value: Any) -> None:
    """Rejects what `lax.dot_general` would, also when a kernel does the product."""
    vector = jax.ShapeDtypeStruct((1,), jnp.float32)
    try:
        if value is not None:
            jax.eval_shape(lambda v: jax.lax.dot(v, v, precision=value), vector)
    except ValueError as error:
        raise ValueError(f"{op}: precision={value!r} is not valid. {error}") from None


def matrix_split(op: str, shape: tuple[int, ...], w_num_col_dims: Any) -> int:
    if len(shape) < 2:
        raise ValueError(f"{op}: w must have rank 2 or more; got shape {shape}")
    return bounded(op, "w_num_col_dims", w_num_col_dims, 1, len(shape) - 1, f"w of shape {shape}")


def matrix_axes(
    shape: tuple[Any, ...], w_num_col_dims: int, transpose_w: bool
) -> tuple[tuple[Any, ...], tuple[Any, ...]]:
    """The parts of the weights' shape that make K and N."""
    first, second = shape[:w_num_col_dims], shape[w_num_col_dims:]
    return (second, first) if transpose_w else (first, second)

"""Finds what someone has changed in a layer or around it, which converting it must not drop."""

import dis
import functools
import itertools
import types
import warnings
from collections.abc import Iterable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_biasfc._formats.weights import QuantizedWeights

# Where a stock method, and the wrappers that its library puts around it, may have been written.
_STOCK = frozenset({"jax", "jaxlib", "flax", "equinox", "jax_biasfc", "contextlib"})


def _package(module: Any) -> str:
    return str(module).partition(".")[0]


def is_stock(function: Any) -> bool:
    """Whether `function` is as its library wrote it, with nobody else's wrapper or code."""
    while function is not None:
        if isinstance(function, types.FunctionType):
            # Not `__module__`, which `functools.wraps` copies from the function that it wraps.
            home = function.__globals__
            is_at_home = function.__code__.co_filename == home.get("__file__")
            if _package(home.get("__name__")) not in _STOCK or not is_at_home:
                return False
        elif _package(type(function).__module__) not in _STOCK:
            return False
        function = getattr(function, "__wrapped__", None)
    return True


def is_stock_class(kind: type) -> bool:
    return _package(kind.__module__) in _STOCK


def around(theirs: type, method: str) -> str | None:
    """What would make the library's own `method` do more than its product at this moment."""
    if not is_stock(getattr(theirs, method)):
        return f"{theirs.__name__}.{method} has been replaced"
    # qwix adds its adapters by swapping the code of these functions while a model's call lasts.
    if not all(map(is_stock, (jax.lax.dot_general, jnp.dot, jnp.matmul, jnp.take))):
        return "a library such as qwix intercepts JAX's products"
    return None


def is_plain(weights: Any) -> bool:
    """Whether these are weights that `fc` reads, and not another library's stand-in for them."""
    return isinstance(weights, jax.Array | np.ndarray | jax.ShapeDtypeStruct | QuantizedWeights)


def dequantized(layer: Any, weights: QuantizedWeights, reason: str) -> jax.Array:
    """Floats for a layer that turns out, once quantized, to need its library's own code."""
    warnings.warn(
        f"A quantized {type(layer).__name__} rebuilds its float weights at every call, because "
        f"{reason}. Pass it to `exclude` when you quantize, as that is faster.",
        stacklevel=2,
    )
    return weights.dequantize(weights.dtype)


def _functions(member: Any) -> Iterator[types.FunctionType]:
    """The functions behind a class's member: a method, a property, or a wrapper of either."""
    pending, seen = [member], set()
    while pending:
        value = pending.pop()
        if value is None or id(value) in seen:
            continue
        seen.add(id(value))
        if isinstance(value, types.FunctionType):
            yield value
        if callable(value) or hasattr(type(value), "__get__"):
            names = ("__wrapped__", "__func__", "fget", "func", "method")
            pending += (getattr(value, name, None) for name in names)


def _reads(code: types.CodeType, name: str) -> bool:
    """Whether `code` loads an attribute `name`, for more than quantized weights could tell it."""
    for step, following in itertools.pairwise(dis.get_instructions(code)):
        if isinstance(step.argval, types.CodeType) and _reads(step.argval, name):
            return True
        is_load = step.opname in ("LOAD_ATTR", "LOAD_CONST")  # the constant is for `getattr`
        if is_load and step.argval == name and following.argval not in ("shape", "ndim", "dtype"):
            return True
    return False


@functools.lru_cache(maxsize=1024)
def _reading_method(kind: type, name: str) -> str | None:
    """A method of a user's that reads the attribute, other than those that make the layer."""
    for base in kind.__mro__:
        if not is_stock_class(base):
            for method, member in vars(base).items():
                if method not in ("__init__", "__post_init__", "__check_init__") and any(
                    _reads(f.__code__, name) for f in _functions(member)
                ):
                    return method
    return None


def other_reader(layer: Any, name: str) -> str | None:
    """Why code that we did not write needs the layer's attribute `name` to be an array."""
    kind: Any = type(layer)
    if name not in vars(layer) or getattr(layer, name) is not vars(layer)[name]:
        return f"its {name} is computed"
    if method := _reading_method(kind, name):
        return f"{kind.__name__}.{method} reads it"
    for attribute, value in vars(layer).items():
        if any(not is_stock(f) and _reads(f.__code__, name) for f in _functions(value)):
            return f"its {attribute} reads it"
    return None


def own_method(layer: Any, inherited: type, methods: Iterable[str]) -> str | None:
    """The first of `methods` that the layer or its class has in place of the `inherited` one."""
    for name in methods:
        if name in vars(layer) or getattr(type(layer), name) is not getattr(inherited, name):
            return name
    return None

"""The ops in plain JAX: their definition, and what `implementation="xla"` runs.

Each function takes the arguments of its namesake in `jax_biasfc`, less `implementation`.
"""

import functools
import inspect
from collections.abc import Callable
from typing import Any, ParamSpec

from jax import Array

from jax_biasfc._ops import axpy as _axpy
from jax_biasfc._ops import bias_add as _bias_add
from jax_biasfc._ops import fc as _fc
from jax_biasfc._ops import fc_int8 as _fc_int8
from jax_biasfc._ops import gemv as _gemv

__all__ = ["axpy", "bias_add", "fc", "fc_int8", "gemv", "xw_plus_b"]

_Arguments = ParamSpec("_Arguments")


def _in_plain_jax(op: Callable[_Arguments, Array]) -> Callable[_Arguments, Array]:
    @functools.wraps(op)
    def plain(*args: Any, **kwargs: Any) -> Array:
        if "implementation" in kwargs:
            raise TypeError(f"reference.{op.__name__}: takes no implementation, as it is plain JAX")
        kwargs["implementation"] = "xla"
        return op(*args, **kwargs)

    signature = inspect.signature(op)
    kept = [p for name, p in signature.parameters.items() if name != "implementation"]
    vars(plain)["__signature__"] = signature.replace(parameters=kept)
    plain.__module__ = __name__  # Pickle finds a function by its module and its name.
    plain.__doc__ = f"`jax_biasfc.{op.__name__}` in plain JAX, with no `implementation` to choose."
    return plain


axpy = _in_plain_jax(_axpy.axpy)
bias_add = _in_plain_jax(_bias_add.bias_add)
fc = _in_plain_jax(_fc.fc)
fc_int8 = _in_plain_jax(_fc_int8.fc_int8)
gemv = _in_plain_jax(_gemv.gemv)
xw_plus_b = _in_plain_jax(_fc.xw_plus_b)

"""Gives a channelwise op its kernel when it is called outside any traced function."""

import functools
from collections.abc import Callable
from typing import Any, ParamSpec

import jax
import numpy as np
from jax import Array

from jax_biasfc._core import policy

_Arguments = ParamSpec("_Arguments")


def _is_real_on_cpu(operand: Any) -> bool:
    if np.iscomplexobj(operand):
        return False
    if isinstance(operand, Array):
        return [device.platform for device in operand.devices()] == ["cpu"]
    return jax.default_backend() == "cpu"


def native_when_alone(op: Callable[_Arguments, Array]) -> Callable[_Arguments, Array]:
    """Within `jit` the default leaves these ops to XLA, which fuses them. Alone, it cannot."""

    @functools.wraps(op)
    def choose(*args: _Arguments.args, **kwargs: _Arguments.kwargs) -> Array:
        if kwargs.get("implementation") is None:
            values = [*args, *kwargs.values()]
            arrays = [value for value in values if isinstance(value, Array | np.ndarray)]
            if (
                not any(isinstance(value, jax.core.Tracer | complex) for value in values)
                and any(policy.pays_alone(array.nbytes) for array in arrays)
                and all(map(_is_real_on_cpu, arrays))
            ):
                kwargs["implementation"] = "native"
        return op(*args, **kwargs)

    return choose

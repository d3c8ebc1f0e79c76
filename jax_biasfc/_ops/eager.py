"""Gives a channelwise op its kernel when it is called outside any traced function."""

import functools
from collections.abc import Callable
from typing import Any, ParamSpec

import jax
import numpy as np
from jax import Array
from jax.extend.core import get_opaque_trace_state

from jax_biasfc._runtime import policy

_Arguments = ParamSpec("_Arguments")


def _is_eager() -> bool:
    """The operands do not tell: a traced function may close over all of them."""
    state = get_opaque_trace_state()
    with jax.core.eval_context():
        return state == get_opaque_trace_state()


def _runs_on_one_cpu(arrays: list[Array]) -> bool:
    # Only a committed array keeps a call away from the default device.
    default = jax.default_device.value or jax.default_backend()
    return (
        jax.sharding.get_abstract_mesh().empty
        and all([device.platform for device in array.devices()] == ["cpu"] for array in arrays)
        and (getattr(default, "platform", default) == "cpu" or any(a.committed for a in arrays))
    )


def _kernel_pays(values: list[Any]) -> bool:
    """Whether "native" is faster for these arguments, and accepts all that the default does."""
    return (
        any(isinstance(v, Array | np.ndarray) and policy.pays_alone(v.nbytes) for v in values)
        and not any(map(np.iscomplexobj, values))
        and _runs_on_one_cpu([value for value in values if isinstance(value, Array)])
    )


def native_when_alone(op: Callable[_Arguments, Array]) -> Callable[_Arguments, Array]:
    """Within `jit` the default leaves these ops to XLA, which fuses them. Alone, it cannot."""

    @functools.wraps(op)
    def choose(*args: _Arguments.args, **kwargs: _Arguments.kwargs) -> Array:
        values = [*args, *kwargs.values()]
        if kwargs.get("implementation") is None and _is_eager() and _kernel_pays(values):
            kwargs["implementation"] = "native"
        return op(*args, **kwargs)

    return choose

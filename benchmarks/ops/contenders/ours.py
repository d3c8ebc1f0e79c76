"""jax_biasfc, called as a user would."""

import os
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import jax.numpy as jnp
import numpy as np

import jax_biasfc as bfc

from ..race import Spelling
from ..tasks import BITS, GROUP, LAYOUTS, Task
from .chain import backward, chained, on_device

IMPLEMENTATION: Any = os.environ.get("BENCHMARK_IMPLEMENTATION") or None
# Within jit the default leaves these ops to XLA, so the kernels have to be asked for.
CHANNELWISE = IMPLEMENTATION or "native"


def weights(task: Task, layout: str) -> Any:
    w = np.ascontiguousarray(task.w(layout))
    if not task.quantized:
        return jnp.asarray(w)
    return bfc.QuantizedWeights.from_arrays(
        w,
        task.scale(layout),
        bits=BITS[task.format],
        group_size=GROUP,
        transpose_w=layout == "nk",
        quantize_activations=task.rounds_x,
    )


def layer(task: Task, layout: str) -> Callable[..., Any]:
    """The task's `fun(x, w)`."""
    options = {"transpose_w": layout == "nk", "implementation": IMPLEMENTATION}
    if task.format == "i8":
        return partial(bfc.fc_int8, **options)
    return partial(bfc.fc, b=task.b, **options)


def spellings(task: Task) -> Iterator[Spelling]:
    def fun(small: Any, *large: Any) -> Any:
        if task.op == "gemv":
            return bfc.gemv(large[0], small, task.b, implementation=IMPLEMENTATION)
        if task.op.startswith("axpy"):
            return bfc.axpy(small, large[0], large[1], implementation=CHANNELWISE)
        return bfc.bias_add(large[0], small.ravel(), axis=task.axis, implementation=CHANNELWISE)

    if task.op == "fc":
        for layout in LAYOUTS:
            yield chained(layout, layer(task, layout), task, on_device(weights(task, layout)))
    elif task.op == "gemv":
        yield chained("", fun, task, on_device(*task.arrays))
    else:
        yield chained("", backward(fun, task), task, on_device(*task.arrays))

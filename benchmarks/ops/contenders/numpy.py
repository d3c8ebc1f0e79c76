"""NumPy. It has no product for narrow weights, so it widens them on every call."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from ..race import Spelling, eager, rotation
from ..tasks import BITS, GROUP, LAYOUTS, Task


def _rotating(*arrays: np.ndarray) -> Iterator[Any]:
    return rotation(lambda: [a.copy() for a in arrays], sum(a.nbytes for a in arrays))


def _fc(task: Task) -> Iterator[Spelling]:
    def layer(layout: str, x: np.ndarray, w: np.ndarray, *scale: np.ndarray) -> np.ndarray:
        if task.format == "i8":  # BLAS in float64 is exact, and faster than the integer loop.
            return (x.astype(np.float64) @ w.astype(np.float64).T).astype(np.int32)
        if scale:
            w = (w.reshape(len(w), -1, GROUP) * scale[0][..., None]).reshape(w.shape)
        w = w.astype(np.float32, copy=False)
        y = x @ w if layout == "kn" else (w @ x.T).T if layout == "swapped" else x @ w.T
        y += task.b
        return y

    for layout in LAYOUTS if task.format == "f32" else ("nk",):
        weights = _rotating(task.w(layout), *([task.scale(layout)] if task.quantized else []))
        yield eager(layout, partial(layer, layout), task.x, weights)
    if task.format == "f32":
        swapped = eager("nk w @ x.T", partial(layer, "swapped"), task.x, weights)
        yield replace(swapped, max_rows=16)


def _others(task: Task) -> dict[str, Callable[..., Any]]:
    def axpy(scale: np.ndarray, x: np.ndarray, y: np.ndarray) -> np.ndarray:
        out = scale * x
        out += y
        return out

    def axpy_grad(scale: np.ndarray, x: np.ndarray, g: np.ndarray) -> tuple[np.ndarray, ...]:
        axes = "nchw" if task.axis == 1 else "nhwc"
        return np.einsum(f"{axes},{axes}->nc", x, g, dtype=np.float32), scale * g

    ways: dict[str, dict[str, Callable[..., Any]]] = {
        "bias_add": {"add": lambda b, x: x + b},
        "bias_add_grad": {"sum": lambda b, g: g.sum(task.summed, dtype=np.float32)},
        "axpy": {"multiply-add": axpy},
        "axpy_grad": {"einsum": axpy_grad},
        "gemv": {
            "einsum": lambda x, a: np.einsum("ghw,gw->gh", a, x) + task.b,
            "matmul": lambda x, a: (a @ x[..., None])[..., 0] + task.b,
        },
    }
    return ways[task.op]


def spellings(task: Task) -> Iterator[Spelling]:
    if task.op != "fc":
        arrays = _rotating(*task.arrays)
        yield from (eager(name, fun, task.x, arrays) for name, fun in _others(task).items())
    elif BITS[task.format] > 4 and not task.rounds_x:
        yield from _fc(task)

"""Temporaries over the weights' size, bits a weight, and the time to quantize."""

import ctypes
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from itertools import product
from typing import Any

import jax
import jax.numpy as jnp

import jax_biasfc as bfc

from ..machine import PEAK_RESET, resident
from ..timing import clock
from .contenders import ours
from .results import Figure, Filters
from .tasks import BITS, LAYOUTS, Task, random

# Temporaries grow with K + N, so the smallest size in the target is the worst.
SHAPE = (2048, 2048)
MANY_ROWS = 128
QUANTIZED_SHAPE = (4096, 14336)
M_MMAP_THRESHOLD = -3


def peak_growth(call: Callable[[], Any]) -> tuple[Any, int]:
    """A call's result, and how far it lifts the peak of resident memory, less the code it loads."""
    if not PEAK_RESET.exists():
        return call(), 0
    ctypes.CDLL(None).malloc_trim(0)  # Or freed memory would serve the call unseen.
    PEAK_RESET.write_text("5")
    before = resident("VmRSS") - resident("RssFile")
    result = jax.block_until_ready(call())
    return result, resident("VmHWM") - resident("RssFile") - before


def _temporaries(task: Task, layout: str, rows: int, backward: bool) -> tuple[int, int]:
    """XLA's planned bytes, and the growth of resident memory, in a process that is new."""
    if PEAK_RESET.exists():  # glibc would otherwise learn to keep large blocks for reuse.
        ctypes.CDLL(None).mallopt(M_MMAP_THRESHOLD, 16 << 10)
    # Give XLA's threads their stacks and heaps before anything is counted.
    (jnp.ones((512, 512)) @ jnp.ones((512, 512))).block_until_ready()
    fun, x = ours.layer(task, layout), task.x(rows)
    if backward:
        fun, x = partial(_backward, fun, task), random((rows, task.shape[1]))
    x, w = jax.block_until_ready((jnp.array(x), ours.weights(task, layout)))
    compiled = jax.jit(fun).lower(x, w).compile()
    analysis: Any = compiled.memory_analysis()
    result, grown = peak_growth(partial(compiled, x, w))
    return analysis.temp_size_in_bytes, max(0, grown - result.nbytes)


def _backward(fun: Callable[..., Any], task: Task, g: jax.Array, w: Any) -> jax.Array:
    x = jnp.zeros((len(g), task.shape[0]))
    return jax.vjp(lambda x: fun(x, w), x)[1](g)[0]


def _cases(filters: Filters) -> Iterator[tuple[Task, str, int, bool]]:
    for shape, format in product(filters.layers(SHAPE), BITS):
        task = Task("fc", format, shape)
        # Packed weights are the same in both layouts.
        for layout in LAYOUTS[: 1 if task.quantized else 2]:
            for rows in filters.rows or (16, MANY_ROWS):
                if not filters.allow(task.label(rows), formats=format, layouts=layout):
                    continue
                if rows <= 16 or task.quantized:
                    yield task, layout, rows, False
                if rows > 16 and task.quantized and not task.rounds_x:
                    yield task, layout, rows, True


def _layers(filters: Filters) -> Iterator[Figure]:
    # The kernels keep their scratch space, so only a process's first call shows it.
    with ProcessPoolExecutor(1, max_tasks_per_child=1) as fresh:
        for task, layout, rows, backward in _cases(filters):
            planned, grown = fresh.submit(_temporaries, task, layout, rows, backward).result()
            yield Figure(
                "memory",
                f"temporaries {task.label(rows)} {layout}{' backward' if backward else ''}",
                (planned + grown) / task.bytes,
                # Even a 16-bit copy would be nearly twice the weights.
                1 / 16 if rows <= 16 else 1,
                f"XLA {planned / 1e3:.0f} kB + peak growth {grown / 1e3:.0f} kB",
            )


def _quantization(filters: Filters) -> Iterator[Figure]:
    w = jnp.array(random(QUANTIZED_SHAPE))
    for bits, zero_point in product((8, 4), (False, True)):
        if not filters.allow(formats=f"q{bits}"):
            continue
        name = f"q{bits}{' with zero points' if zero_point else ''}"

        def quantize(bits: int = bits, zero_point: bool = zero_point) -> Any:
            return jax.block_until_ready(bfc.quantize(w, bits=bits, zero_point=zero_point))

        first, again = clock(quantize), clock(quantize)
        size = 8 * quantize().nbytes / w.size
        yield Figure("memory", f"bits a weight, {name}", size, bits + 1 + zero_point / 4)
        label = f"seconds to quantize {'x'.join(map(str, w.shape))}, {name}"
        yield Figure("memory", label, again, 1, f"{first:.2f} with compilation")


def run(filters: Filters) -> Iterator[Figure]:
    yield from _layers(filters)
    if not (filters.rows or filters.shapes or filters.match):
        yield from _quantization(filters)

"""Rows from 1 to 256 and the layers of real models, beside plain jax.numpy, in search of cliffs."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import pairwise, product
from statistics import median
from typing import Any

import jax
import jax.numpy as jnp

from ..timing import Call, paired, warm_up
from .contenders import ours
from .contenders.chain import chained, on_device
from .results import Filters, Timing
from .tasks import LAYOUTS, Task

# Dense where tiles end and kernels hand over.
ROWS = (1, 2, 3, 4, 5, 6, 7, 8, 9, 12, 16, 17, 24, 32, 33, 48, 64, 65, 128, 129, 256)
ROW_SHAPE = (2048, 2048)
ROW_KINDS = (("f32", "kn"), ("bf16", "nk"), ("q4", "kn"), ("q8a", "nk"), ("i8", "kn"))
MODEL_ROWS = (1, 24)
MODEL_KINDS = (("f32", "kn"), ("bf16", "nk"), ("q4", "kn"))
MODELS = {
    (400, 120): "LeNet-5",
    (784, 10): "MNIST classifier",
    (312, 1200): "TinyBERT",
    (576, 192): "SmolLM-135M",
    (1536, 576): "SmolLM-135M",
    (384, 1536): "MiniLM",
    (2048, 1000): "ResNet-50",
    (1280, 1001): "MobileNetV2",
    (896, 4864): "Qwen2.5-0.5B",
    (1600, 4800): "GPT-2 XL",
    (8192, 2048): "Llama 3.2 1B",
    (4544, 4672): "Falcon-7B",
}
STEP = 1.3  # From one number of rows to the next, the most that time may leave proportion.
OUTLIER = 2.5  # The most that a weight may cost, over its median cost in the other layers.
SMALL = 500_000  # With fewer weights than this, the time is mostly dispatch.


def _plain(task: Task, layout: str, x: jax.Array, w: jax.Array) -> jax.Array:
    w = w.T if layout == "nk" else w
    if task.format == "i8":
        return jnp.dot(x, w, preferred_element_type=jnp.int32)
    return x @ w + task.b


def _points(task: Task, layout: str, note: str = "") -> Iterator[tuple[Timing, Call]]:
    """Each of the task's rows, with our call. Beside quantized weights, jax.numpy has float32."""
    weights = on_device(ours.weights(task, layout))
    base = replace(task, format="f32") if task.quantized else task
    base_weights = on_device(ours.weights(base, layout)) if task.quantized else weights
    spellings = (
        chained("", ours.layer(task, layout), task, weights),
        chained("", partial(_plain, base, layout), base, base_weights),
    )
    size = math.prod(task.shape)
    layers = 4 if size < SMALL else 1
    for rows in task.rows:
        label = f"{task.label(rows)} {layout} {note}".strip()
        call, plain = (spelling.build(rows, layers) for spelling in spellings)
        if not task.agrees(call()[-1], task.expected(rows)):
            raise RuntimeError(f"jax_biasfc disagrees with NumPy: {label}")
        warm_up(call)
        seconds, other = (t / layers for t in paired(call, plain, seconds=0.04, repeats=3))
        peer, flops = f"plain jax.numpy {base.format}", 2 * rows * size if rows >= 16 else 0
        yield Timing("sweep", label, seconds, peer, other, task.bytes, flops), call


def _over_rows(task: Task, layout: str) -> Iterator[Timing]:
    points = list(_points(task, layout))
    yield points[0][0]
    for (m0, (before, call0)), (m1, (after, call1)) in pairwise(
        zip(task.rows, points, strict=True)
    ):
        low, high, growth = 1 / STEP, STEP * m1 / m0, after.seconds / before.seconds
        if not low <= growth <= high:  # Noise does this too, so time the two side by side.
            later, earlier = paired(call1, call0, seconds=0.2, repeats=7)
            if not low <= later / earlier <= high:
                after.cliff = f"{later / earlier:.2f} times the time of M={m0}"
        yield after


def _over_models(
    format: str, layout: str, shapes: Sequence[Any], rows: tuple[int, ...]
) -> Iterator[Timing]:
    found = {
        shape: [t for t, _ in _points(Task("fc", format, shape, rows), layout, MODELS[shape])]
        for shape in shapes
    }
    for i in range(len(rows)):
        costs = {s: found[s][i].seconds / math.prod(s) for s in shapes if math.prod(s) >= SMALL}
        for shape in shapes:
            if shape in costs and (excess := costs[shape] / median(costs.values())) > OUTLIER:
                found[shape][i].cliff = f"{excess:.1f} times the median time a weight"
            yield found[shape][i]


def run(filters: Filters) -> Iterator[Timing]:
    def kinds(default: Sequence[tuple[str, str]]) -> list[tuple[str, str]]:
        pairs = product(filters.formats, LAYOUTS) if filters.formats else default
        return [(format, layout) for format, layout in pairs if filters.allow(layouts=layout)]

    if filters.allow("rows"):
        for shape, (format, layout) in product(filters.layers(ROW_SHAPE), kinds(ROW_KINDS)):
            yield from _over_rows(Task("fc", format, shape, tuple(filters.rows) or ROWS), layout)
    if filters.allow("models") and not filters.shapes:
        for format, layout in kinds(MODEL_KINDS):
            yield from _over_models(format, layout, list(MODELS), tuple(filters.rows) or MODEL_ROWS)

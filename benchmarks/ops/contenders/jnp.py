"""jax.numpy: the plain spelling, and those that experts use."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ..race import Spelling
from ..tasks import BITS, GROUP, LAYOUTS, Task
from .chain import backward, chained, on_device

Ways = dict[str, Callable[..., Any]]
# With more rows multiply-sum has lost already, and XLA may build all M x K x N products.
MAX_ROWS = {"multiply-sum": 4, "row doubled": 1}


def products(task: Task, layout: str) -> Ways:
    total = jnp.int32 if task.format == "i8" else jnp.float32
    dot = partial(jnp.einsum, f"mk,{layout}->mn", preferred_element_type=total)

    def swapped(x: jax.Array, w: jax.Array) -> jax.Array:
        # The barrier keeps XLA from folding the transpose back into the product.
        return jax.lax.optimization_barrier(jnp.dot(w, x.T, preferred_element_type=total)).T

    def multiply_sum(x: jax.Array, w: jax.Array) -> jax.Array:
        x, w = x.astype(total), w.astype(total)
        if len(x) == 1:  # A leading axis of 1 can send XLA down a far slower path.
            return ((x.T * w).sum(0) if layout == "kn" else (x * w).sum(1))[None]
        return (x[:, :, None] * w).sum(1) if layout == "kn" else (x[:, None] * w).sum(2)

    def two_rows(x: jax.Array, w: jax.Array) -> jax.Array:
        # Some releases have a kernel for two narrow matrices, but none for matrix times vector.
        return jax.lax.optimization_barrier(dot(jnp.tile(x, (2, 1)).astype(w.dtype), w))[:1]

    ways: Ways = {"dot": dot, "multiply-sum": multiply_sum}
    if task.format in ("bf16", "i8"):
        ways["row doubled"] = two_rows
    if layout == "nk" and not task.quantized:
        ways["w @ x.T"] = swapped
    if task.format in ("bf16", "f16"):
        ways["x cast down"] = lambda x, w: dot(x.astype(w.dtype), w)
    if task.format == "bf16" and layout == "nk":
        ways["w @ x.T cast down"] = lambda x, w: swapped(x.astype(w.dtype), w)
    return ways


def _fc(task: Task, layout: str) -> Iterator[Spelling]:
    axis = layout.index("k")
    operands = [np.ascontiguousarray(task.w(layout))]
    if BITS[task.format] == 4:  # Two codes a byte: the first half of K is in the low nibbles.
        low, high = np.split(operands[0], 2, axis)
        operands = [low & 15 | high << 4]
    if task.quantized:
        operands.append(task.scale(layout))
    weights = on_device(*operands)

    def scaled(codes: jax.Array, scale: jax.Array) -> jax.Array:
        groups = codes.reshape(*scale.shape[: axis + 1], GROUP, *scale.shape[axis + 1 :])
        return (groups * jnp.expand_dims(scale, axis + 1)).reshape(codes.shape)

    def layer(product: Callable[..., Any], x: jax.Array, w: jax.Array, *scale: Any) -> jax.Array:
        if BITS[task.format] == 4:
            xs, scales = jnp.split(x, 2, 1), jnp.split(scale[0], 2, axis)
            low, high = scaled(w << 4 >> 4, scales[0]), scaled(w >> 4, scales[1])
            return product(xs[0], low) + product(xs[1], high) + task.b
        y = product(x, scaled(w, *scale) if scale else w)
        return y if task.format == "i8" else y + task.b

    for name, product in products(task, layout).items():
        spelling = chained(f"{layout} {name}", partial(layer, product), task, weights)
        yield replace(spelling, max_rows=MAX_ROWS.get(name, spelling.max_rows))


def _others(task: Task) -> Ways:
    def dot(spec: str, *operands: jax.Array) -> jax.Array:
        return jnp.einsum(spec, *operands, preferred_element_type=jnp.float32)

    def total(v: jax.Array) -> jax.Array:
        return v.sum(task.summed, dtype=jnp.float32).astype(v.dtype)

    def by_samples(v: jax.Array) -> jax.Array:
        """Sum over space with a product, which XLA threads better than a reduction."""
        ones = jnp.ones([v.shape[i] for i in (1, 2, 3) if i != task.axis], v.dtype)
        return dot(f"{axes},hw->nc", v, ones)

    if task.op == "gemv":
        return {
            "dot": lambda x, a: dot("ghw,gw->gh", a, x) + task.b,
            "multiply-sum": lambda x, a: (a * x[:, None]).sum(2) + task.b,
        }
    axes = "nchw" if task.axis == 1 else "nhwc"
    plain = (lambda s, x, y: s * x + y) if task.op.startswith("axpy") else (lambda b, x: x + b)
    ways: Ways = {"plain": backward(plain, task)}
    if task.op == "bias_add_grad":
        ways["sum"] = lambda b, g: total(g)
        ways["dot"] = lambda b, g: by_samples(g).sum(0).astype(g.dtype)
    if task.op == "axpy_grad":
        ways["sum"] = lambda s, x, g: (total(x * g), s * g)
        ways["dot"] = lambda s, x, g: (dot(f"{axes},{axes}->nc", x, g).astype(g.dtype), s * g)
    return ways


def spellings(task: Task) -> Iterator[Spelling]:
    if task.op != "fc":
        arrays = on_device(*task.arrays)
        yield from (chained(name, fun, task, arrays) for name, fun in _others(task).items())
    elif not task.rounds_x:
        for layout in LAYOUTS:
            yield from _fc(task, layout)

"""Layers chained in one JAX program, for us and for jax.numpy alike."""

from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp

from ...timing import Call
from ..race import Spelling, rotation
from ..tasks import Task


def on_device(*operands: Any) -> Iterator[Any]:
    """Rotating copies in XLA's own memory. device_put alone could share NumPy's huge pages."""
    tree = jax.device_put(operands)
    nbytes = sum(leaf.size * jax.dtypes.itemsize_bits(leaf.dtype) for leaf in jax.tree.leaves(tree))
    return rotation(lambda: jax.block_until_ready(jax.tree.map(jnp.copy, tree)), nbytes // 8)


def chained(name: str, fun: Callable[..., Any], task: Task, weights: Iterator[Any]) -> Spelling:
    """The spelling `fun(x, *weights)`.

    Weights are arguments and every result is returned, so XLA can fold, share or drop nothing.
    """

    def program(x: jax.Array, layers: list[Any]) -> list[Any]:
        results = [fun(x, *layers[0])]
        for layer in layers[1:]:
            # As in a model, a layer waits for the one before. This leaves x as it was.
            x = x.at[0, 0].set(jnp.where(results[-1][0, 0] == -(2**31), 0, x[0, 0]))
            results.append(fun(x, *layer))
        return results

    def build(rows: int, layers: int) -> Call:
        x = jnp.asarray(task.x(rows))
        compiled = jax.jit(program).lower(x, [next(weights)] * layers).compile()
        return lambda: jax.block_until_ready(compiled(x, [next(weights) for _ in range(layers)]))

    return Spelling(name, build)


def backward(fun: Callable[..., jax.Array], task: Task) -> Callable[..., Any]:
    """A channelwise `fun(small, *large)`, or the gradients of it that cost something."""
    if task.op == "bias_add_grad":
        return lambda b, g: jax.vjp(lambda b: fun(b, g), b)[1](g)
    if task.op == "axpy_grad":
        return lambda scale, x, g: jax.vjp(lambda s, x: fun(s, x, g), scale, x)[1](g)
    return fun

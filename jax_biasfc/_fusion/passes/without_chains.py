"""Gives single kernels two kinds of work at which XLA is slow, where there is no chain to take it.

They serve exported programs, so their calls are stored formats, and their sizes may be symbolic.
"""

import dataclasses
import math
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_biasfc._base import dot_eqns, dtypes, equations, index_eqns
from jax_biasfc._base.dot_eqns import Dot
from jax_biasfc._base.window_eqns import Window
from jax_biasfc._fusion.graph import Graph, Value
from jax_biasfc._fusion.passes.convolutions import activations, calls
from jax_biasfc._fusion.passes.convolutions.activations import Activation
from jax_biasfc._runtime import ffi

_NARROWEST = 16  # Shorter rows leave a vector partly empty.


@dataclasses.dataclass(frozen=True)
class _OnLayer:
    """`[..., rows, depth]` times the matrices of one layer of a cache, read where they lie."""

    dot: Dot

    def __call__(self, x: Array, cache: Array, layer: Array) -> list[Array]:
        (batch, _), ((summed,), (along,)) = self.dot.batch, self.dot.summed
        own = [axis for axis in range(x.ndim) if axis not in (*batch, summed)]
        x, is_nk = lax.transpose(x, (*batch, *own, summed)), along == cache.ndim - 2
        groups, columns = math.prod(cache.shape[1:-2]), cache.shape[-2 if is_nk else -1]
        first = jnp.clip(layer.reshape(()), 0, cache.shape[0] - 1) * jnp.asarray(
            groups, dtypes.INT32
        )
        operands = {"x": x.reshape(groups, -1, x.shape[-1]), "w": cache}
        operands["index"] = first + jnp.arange(groups, dtype=dtypes.INT32)
        result = (*operands["x"].shape[:2], columns), dtypes.FLOAT32
        with ffi.for_cpu():
            (y,) = ffi.call("dense", operands, [result], transpose_w=is_nk, activation=0)
        return [y.reshape(*x.shape[:-1], columns)]


def _layer_of_cache(w: Value) -> list[Value] | None:
    """The stack and the index, if `w` is one entry of an array that has just been updated.

    To read an array that is yet to be updated would make XLA copy all of it.
    """
    node = w.maker
    if node is not None and node.kind == "gather":  # JAX indexes so if a size is symbolic.
        gather = index_eqns.gather(node.eqn)
        is_entry = gather.indexed == gather.numbers.collapsed_slice_dims == (0,)
        is_entry &= not gather.fills and node.operands[1].aval.shape == (1,)
    else:
        node = node.operands[0].maker if node is not None and node.kind == "squeeze" else None
        sizes = node.results[0].aval.shape if node and node.kind == "dynamic_slice" else ()
        is_entry = sizes == (1, *w.aval.shape)
    if node is None or not is_entry:
        return None
    stack, layer, *_ = node.operands
    is_updated = stack.maker is not None and stack.maker.kind in index_eqns.UPDATES
    is_whole = stack.aval.shape[1:] == w.aval.shape and layer.aval.dtype == dtypes.INT32
    return [stack, layer] if is_updated and is_whole else None


def cache_products(graph: Graph) -> None:
    """XLA would copy a layer's keys and values out of a scanned model's cache."""
    for node in [node for node in graph.nodes if node.kind == "dot_general"]:
        dot, (x, w) = dot_eqns.dot(node.eqn), node.operands
        if (
            all(aval.dtype == dtypes.FLOAT32 and aval.size for aval in equations.avals_of(node.eqn))
            and not dot.names_algorithm
            and w.aval.ndim >= 2
            and tuple(dot.batch[1]) == tuple(range(w.aval.ndim - 2))
            and len(dot.summed[1]) == 1
            and (found := _layer_of_cache(w))
        ):
            reason = "XLA would copy a layer out of its cache"
            graph.replace(node.results, _OnLayer(dot), [x, *found], reason=reason)


def _gelu(z: Array) -> list[Array]:
    """A depthwise convolution with one tap of 1 leaves only its epilogue."""
    x, width = z.reshape(1, -1, z.shape[-1]), z.shape[-1]
    operands: dict[str, Any] = {"x": x, "w": np.ones(width, np.float32)}
    options = {"w_strides": (0, 0, 0, 1), "groups": width, "activation": int(Activation.GELU)}
    return [calls.call("convolution", operands, x.shape, [Window()], **options).reshape(z.shape)]


def exact_gelu(graph: Graph) -> None:
    """XLA computes both branches of `erfc` for every entry."""
    users = graph.users()
    for node in [node for node in graph.nodes if node.kind == "erfc"]:
        # Its argument is z times a constant, perhaps by way of a negation.
        z = node.operands[0]
        while z.maker is not None and z.maker.kind in ("mul", "div", "neg"):
            z = next((v for v in z.maker.operands if calls.number(v) is None), z.maker.operands[0])
            width = z.aval.shape[-1] if z.aval.ndim else 0
            is_wide = isinstance(width, int) and width >= _NARROWEST and z.aval.size
            if is_wide and (found := activations.after(z, users)).activation is Activation.GELU:
                graph.replace([found.result], _gelu, [z], reason="exact GELU")
                break

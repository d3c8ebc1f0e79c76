"""Time the CUDA kernels beside XLA and PyTorch: python -m benchmarks ops gpu

Each result is checked before it is timed. The exit code is 1 if wrong, and 2 if too slow.
"""

import argparse
import importlib.util
import math
import os
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from statistics import median
from time import perf_counter
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import jax_biasfc as bfc

BF16, F32 = jnp.bfloat16, jnp.float32
COPY_TARGET = 0.85
BF16_TARGETS = {"bf16 KN": 1.0, "bf16 NK": 1.0, "int8": 1.6, "int4": 2.4}  # times XLA's, one row
QUANTIZED: dict[str, dict[str, Any]] = {
    "int8": {"bits": 8},
    "int4": {"bits": 4},
    "int4, groups of 128": {"bits": 4, "group_size": 128},
    "int4, int8 x": {"bits": 4, "quantize_activations": True},
}


@dataclass(frozen=True)
class Sizes:
    width: int = 8192  # K and N
    # Each has its own weights, which so come from memory: 1.3 GB with 4 bits. The chain also lasts
    # longer than it takes to dispatch.
    layers: int = 32
    array_bytes: int = 1 << 30
    calls: int = 10


@dataclass(frozen=True)
class Cell:
    name: str
    nbytes: int  # the least that must move
    ours: float  # seconds
    peers: dict[str, float]
    at_least: dict[str, float]  # targets, as multiples of a peer's speed

    def missed(self) -> list[str]:
        return [
            peer for peer, ratio in self.at_least.items() if self.peers[peer] / self.ours < ratio
        ]

    def __str__(self) -> str:
        def ratio(peer: str) -> str:
            verdict = "MISSED" if peer in self.missed() else "met"
            target = f" [{self.at_least[peer]} {verdict}]" if peer in self.at_least else ""
            return f"{self.peers[peer] / self.ours:.2f}x {peer}{target}"

        speed = f"{self.ours * 1e6:8.1f} us {self.nbytes / self.ours / 1e9:5.0f} GB/s"
        return f"{self.name:32}{speed}  {', '.join(map(ratio, self.peers))}"


def normal(seed: int, shape: tuple[int, ...], dtype: Any) -> Array:
    return jax.random.normal(jax.random.key(seed), shape, dtype)


def nbytes(tree: Any) -> int:
    return (
        sum(leaf.size * jax.dtypes.itemsize_bits(leaf.dtype) for leaf in jax.tree.leaves(tree)) // 8
    )


def clock(call: Callable[[], Any], wait: Callable[[Any], Any], calls: int) -> float:
    """Seconds a call. Calls are queued back to back, so the device never waits for the host."""
    samples = []
    for _ in range(6):
        start = perf_counter()
        for _ in range(calls):
            result = call()
        wait(result)
        samples.append((perf_counter() - start) / calls)
    return median(samples[1:])


def check(name: str, got: Any, expected: Any) -> None:
    for a, b in zip(jax.tree.leaves(got), jax.tree.leaves(expected), strict=True):
        error = float(
            jnp.linalg.norm(a.astype(F32) - b.astype(F32)) / jnp.linalg.norm(b.astype(F32))
        )
        if not error <= {F32.dtype: 1e-4, BF16.dtype: 1e-2}.get(a.dtype, 0):
            sys.exit(f"{name} is wrong: its relative error is {error:.1e}")


def time_torch(fun: Callable[..., Any], arrays: list[Array], calls: int) -> dict[str, float]:
    """Times `fun(torch, *tensors)`, replayed as a CUDA graph as XLA's programs are."""
    if not importlib.util.find_spec("torch"):
        return {}
    import torch

    on_gpu = jax.default_backend() == "gpu"
    if on_gpu and not torch.cuda.is_available():
        return {}
    call = partial(fun, torch, *map(torch.from_dlpack, jax.block_until_ready(arrays)))
    call()
    if not on_gpu:
        return {"PyTorch": clock(call, id, calls)}
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, capture_error_mode="thread_local"):
        call()
    return {"PyTorch": clock(graph.replay, lambda _: torch.cuda.synchronize(), calls)}


def channelwise(sizes: Sizes, dtype: Any, axis: int) -> Iterator[Cell]:
    batch = max(1, sizes.array_bytes // (256 * 32 * 32 * np.dtype(dtype).itemsize))
    shape = (batch, 256, 32, 32) if axis == 1 else (batch, 32, 32, 256)
    along = (-1, 256, 1, 1) if axis == 1 else (-1, 1, 1, 256)
    spatial = (2, 3) if axis == 1 else (1, 2)
    x, y = normal(0, shape, dtype), normal(1, shape, dtype)
    b, scale = normal(2, (256,), dtype), normal(3, (batch, 256), dtype)
    bias_add, axpy = partial(bfc.bias_add, axis=axis), partial(bfc.axpy, channel_axis=axis)

    def bias_gradient(g: Array, b: Array, **options: Any) -> Array:
        return jax.vjp(lambda b: bias_add(g, b, **options), b)[1](g)[0]

    def axpy_gradient(scale: Array, x: Array, g: Array, **options: Any) -> tuple[Array, ...]:
        return jax.vjp(lambda scale, x: axpy(scale, x, g, **options), scale, x)[1](g)

    # The op, its operands, how many full-sized arrays it moves, and PyTorch's spelling.
    ops: dict[str, tuple[Callable[..., Any], list[Array], int, Callable[..., Any]]] = {
        "bias_add": (bias_add, [x, b], 2, lambda _, x, b: x + b.view(along)),
        "bias_add gradient": (bias_gradient, [x, b], 1, lambda _, g, b: g.sum((0, *spatial))),
        "axpy": (axpy, [scale, x, y], 3, lambda torch, s, x, y: torch.addcmul(y, s.view(along), x)),
        "axpy gradient": (
            axpy_gradient,
            [scale, x, y],
            3,
            lambda _, s, x, g: ((g * x).sum(spatial), g * s.view(along)),
        ),
    }
    copy = clock(partial(jax.jit(jnp.copy), x), jax.block_until_ready, sizes.calls)
    for op, (fun, operands, passes, in_torch) in ops.items():
        name = f"{op} {np.dtype(dtype).name} {'NCHW' if axis == 1 else 'NHWC'}"
        ours, xla = (
            partial(jax.jit(partial(fun, implementation=how)), *operands)
            for how in ("native", "xla")
        )
        check(name, ours(), xla())
        peers = {
            "copy": copy * passes / 2,
            "XLA": clock(xla, jax.block_until_ready, sizes.calls),
            **time_torch(in_torch, operands, sizes.calls),
        }
        seconds = clock(ours, jax.block_until_ready, sizes.calls)
        yield Cell(name, passes * x.nbytes, seconds, peers, {"copy": COPY_TARGET})


def dequantizing(transposed: bool, x: Array, w: tuple[Array, Array]) -> Array:
    """What a user would write for XLA to fuse, on plain int8 or int4 arrays."""
    codes, scale = w
    matrix = (codes.astype(BF16) * scale).reshape(x.shape[-1], -1)
    return x @ (matrix.T if transposed else matrix)


def products(sizes: Sizes, rows: int) -> Iterator[Cell]:
    n = sizes.width
    x, w = normal(0, (rows, n), BF16), normal(1, (n, n), BF16) / math.sqrt(n)

    def copies(weights: Any) -> list[Any]:
        return [jax.tree.map(jnp.copy, weights) for _ in range(sizes.layers)]

    def chain(layer: Callable[..., Any], x: Any, stack: Any) -> Any:
        for weights in stack:
            x = layer(x, weights)
        return x

    def timed(layer: Callable[..., Array], weights: Any, x: Array = x) -> float:
        stack = copies(weights)
        compiled = jax.jit(partial(chain, layer)).lower(x, stack).compile()
        return clock(partial(compiled, x, stack), jax.block_until_ready, sizes.calls) / sizes.layers

    def cell(
        name: str, op: Callable[..., Array], weights: Any, peers: dict[str, float], x: Array = x
    ) -> Cell:
        ours = partial(op, implementation="native")
        check(name, ours(x, weights), op(x, weights, implementation="xla"))
        targets = {}
        if rows == 1 and name in BF16_TARGETS:
            targets = {"XLA bf16": BF16_TARGETS[name]} | (
                {"XLA fused": 1.0} if "XLA fused" in peers else {}
            )
        return Cell(
            f"{rows} x {n} x {n} {name}", nbytes(weights), timed(ours, weights, x), peers, targets
        )

    def fused(bits: int, group: int) -> Iterator[float]:
        for transposed in (False, True):
            shape = (n, n // group, group) if transposed else (n // group, group, n)
            blocks, top = w.reshape(shape), 2 ** (bits - 1) - 1
            scale = jnp.abs(blocks).max(2 if transposed else 1, keepdims=True) / top
            codes = jnp.clip(jnp.rint(blocks / scale), -top, top).astype(f"int{bits}")
            yield timed(partial(dequantizing, transposed), (codes, scale))

    # Each peer has its better layout.
    bf16 = {"XLA bf16": min(timed(jnp.matmul, w), timed(lambda x, w: x @ w.T, w))}
    for spelling in (lambda x, w: x @ w, lambda x, w: x @ w.T):
        layers = time_torch(
            lambda _, x, *stack, f=spelling: chain(f, x, stack), [x, *copies(w)], sizes.calls
        )
        for seconds in layers.values():
            bf16["PyTorch bf16"] = min(seconds / sizes.layers, bf16.get("PyTorch bf16", math.inf))
    yield cell("bf16 KN", bfc.fc, w, bf16)
    yield cell("bf16 NK", partial(bfc.fc, transpose_w=True), w, bf16)
    for name, options in QUANTIZED.items():
        q, peers = bfc.quantize(w, **options), dict(bf16)
        if name in BF16_TARGETS:
            packed = timed(partial(bfc.fc, implementation="xla"), q)
            peers["XLA fused"] = min(packed, *fused(options["bits"], 32))
        yield cell(name, bfc.fc, q, peers)
    x8, w8 = ((normal(2, shape, F32) * 30).astype(jnp.int8) for shape in (x.shape, w.shape))
    fc_int8 = partial(bfc.fc_int8, scale=np.float32(1 / 30 / math.sqrt(n)), transpose_w=True)
    xla = timed(partial(fc_int8, implementation="xla"), w8, x8)
    yield cell("fc_int8", fc_int8, w8, {"XLA": xla, **bf16}, x8)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", nargs="*", type=int, default=[1, 16], help="of the products")
    parser.add_argument("--width", type=int, default=Sizes.width, help="their K and N")
    parser.add_argument("--no-channelwise", action="store_true")
    parser.add_argument("--rehearse", action="store_true", help="tiny sizes, on any device")
    arguments = parser.parse_args()
    if arguments.width <= 0 or arguments.width % 32:
        parser.error("--width must be a positive multiple of 32")
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # PyTorch needs memory too.
    if jax.default_backend() != "gpu" and not arguments.rehearse:
        sys.exit("JAX sees no GPU. To try this script without one, pass --rehearse.")
    sizes = Sizes(128, 2, 1, 1) if arguments.rehearse else Sizes(arguments.width)
    suites = [products(sizes, rows) for rows in arguments.rows]
    if not arguments.no_channelwise:
        suites += [channelwise(sizes, dtype, axis) for dtype in (F32, BF16) for axis in (1, -1)]
    print(f"{jax.devices()[0].device_kind}, jax {jax.__version__}. Ratios are peer time over ours.")
    missed = []
    for suite in suites:
        for cell in suite:
            print(cell, flush=True)
            missed += cell.missed()
    if arguments.rehearse:
        print("This was a rehearsal: the times mean nothing.")
    elif missed:
        print(f"{len(missed)} targets missed.")
        sys.exit(2)

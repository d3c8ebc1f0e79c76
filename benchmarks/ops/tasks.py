"""What is timed against the peers: shapes, operands, and the result that NumPy expects."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from math import prod
from typing import Any

import ml_dtypes
import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

GROUP = 32
LAYOUTS = ("kn", "nk")
FLOATS: dict[str, Any] = {"f32": np.float32, "bf16": ml_dtypes.bfloat16, "f16": np.float16}
# q8 and q4 are quantized weights, q8a and q4a also quantize the activations, i8 is fc_int8.
BITS = {"f32": 32, "bf16": 16, "f16": 16, "q8": 8, "q4": 4, "q8a": 8, "q4a": 4, "i8": 8}

LAYERS = ((768, 3072), (4096, 4096), (768, 50257))
CHANNEL_AXIS: dict[tuple[int, ...], int] = {(32, 256, 56, 56): 1, (16, 14, 14, 1024): 3}
CHANNELWISE = ("bias_add", "bias_add_grad", "axpy", "axpy_grad")
GEMVS = ((100000, 3, 3), (4096, 16, 16), (32, 1024, 128))


def random(shape: tuple[int, ...], dtype: Any = np.float32, seed: int = 0) -> np.ndarray:
    """Values in [-1, 1). A block of prime length repeats, because drawing them all is slow."""
    block = np.random.default_rng(seed).uniform(-1, 1, 65537).astype(dtype)
    return np.resize(block, shape)


def _spread(size: int, count: int) -> np.ndarray:
    return np.linspace(0, size - 1, min(size, count)).astype(int)


@dataclass(frozen=True)
class Task:
    """One op on one set of weights. Only `fc` has rows; the others have the single entry 0."""

    op: str
    format: str
    shape: tuple[int, ...]
    rows: tuple[int, ...] = (0,)

    def label(self, rows: int) -> str:
        shape = "x".join(map(str, self.shape))
        return f"{self.format} {shape} M={rows}" if rows else f"{self.op} {self.format} {shape}"

    def suite(self, rows: int) -> str:
        if self.op != "fc":
            return "channelwise"
        if self.format == "f32":
            return "few" if rows <= 16 else "prompt"
        if self.format in FLOATS:
            return "narrow"
        return "int8" if self.format == "i8" else "activations" if self.rounds_x else "weights"

    @property
    def quantized(self) -> bool:
        return self.format.startswith("q")

    @property
    def rounds_x(self) -> bool:
        return self.format.endswith("a")

    @property
    def bytes(self) -> int:
        """The least traffic: weights and scales, or every large array of a channelwise op."""
        passes = {"bias_add": 2, "axpy": 3, "axpy_grad": 3}.get(self.op, 1)
        bits = BITS[self.format] + (32 // GROUP if self.quantized else 0)
        return passes * prod(self.shape) * bits // 8

    @property
    def tolerance(self) -> float:
        """Relative error allowed. Peers may round x to 16 bits when the weights are narrow."""
        return {"f32": 1e-4, "i8": 0.0}.get(self.format, 2e-2)

    # Operands of fc.

    @cached_property
    def _diagonals(self) -> np.ndarray:
        if self.format in FLOATS:
            return random((sum(self.shape) - 1,), FLOATS[self.format], seed=1)
        limit = 2 ** (BITS[self.format] - 1)
        return np.random.default_rng(1).integers(-limit, limit, sum(self.shape) - 1, np.int8)

    def w(self, layout: str) -> np.ndarray:
        """A view of the weights or their codes. w[k, n] depends on k + n: no transpose to pay."""
        return sliding_window_view(self._diagonals, self.shape[layout == "kn"])

    def scale(self, layout: str) -> np.ndarray:
        """One scale a group. An output's are equal, so peers without groups can take part."""
        k, n = self.shape
        scale = np.broadcast_to(1 + random((n, 1), seed=2) / 2, (n, -(-k // GROUP)))
        return np.ascontiguousarray(scale if layout == "nk" else scale.T)

    @cached_property
    def b(self) -> np.ndarray:
        return random(self.shape[1:2], seed=3)

    def x(self, rows: int) -> np.ndarray:
        """The operand that does not rotate: activations, gemv's vectors, a bias or scales."""
        if self.op == "gemv":
            return random(self.shape[::2])
        if self.op == "fc":
            x = random((rows, self.shape[0]))
            return np.floor(x * 128).astype(np.int8) if self.format == "i8" else x
        shape = tuple(1 if i in self.summed else n for i, n in enumerate(self.shape))
        return random(shape, FLOATS[self.format])

    # Operands of the other ops.

    @property
    def axis(self) -> int:
        return CHANNEL_AXIS[self.shape]

    @property
    def summed(self) -> tuple[int, ...]:
        """The axes along which the bias or the scale is shared."""
        kept = (0, self.axis) if self.op.startswith("axpy") else (self.axis,)
        return tuple(i for i in range(4) if i not in kept)

    @cached_property
    def arrays(self) -> tuple[np.ndarray, ...]:
        """The large operands: (a,), (x,), (cotangent,), (x, y) or (x, cotangent)."""
        seeds = (4, 5) if self.op.startswith("axpy") else (4,)
        return tuple(random(self.shape, FLOATS[self.format], seed) for seed in seeds)

    # The check, in float64 on a sample of each result that includes its edges.

    def _sample(self, result: np.ndarray) -> np.ndarray:
        if self.op in CHANNELWISE:
            axis = self.axis if result.ndim == 4 else -1
            return result.take(_spread(result.shape[axis], 3), axis).astype(np.float64).ravel()
        index = np.ix_(_spread(result.shape[0], 8), _spread(result.shape[1], 64))
        return result[index].astype(np.float64).ravel()

    def agrees(
        self, result: Any, expected: list[np.ndarray], to_numpy: Callable[..., Any] = np.asarray
    ) -> bool:
        outputs = result if isinstance(result, tuple) else (result,)
        return all(
            np.linalg.norm(self._sample(to_numpy(got)) - want)
            <= self.tolerance * np.linalg.norm(want)
            for got, want in zip(outputs, expected, strict=True)
        )

    def expected(self, rows: int) -> list[np.ndarray]:
        x = self.x(rows).astype(np.float64)
        if self.op == "gemv":
            return [self._sample(np.einsum("ghw,gw->gh", self.arrays[0], x) + self.b)]
        if self.op == "fc":
            columns = _spread(self.shape[1], 64)
            w = self.w("nk")[columns].astype(np.float64)
            w *= self.scale("nk")[columns, :1] if self.quantized else 1
            y = np.einsum("mk,nk->mn", x[_spread(rows, 8)], w)
            return [(y if self.format == "i8" else y + self.b[columns]).ravel()]
        channels = _spread(self.shape[self.axis], 3)
        x, *big = (a.take(channels, self.axis).astype(np.float64) for a in (x, *self.arrays))
        results = {
            "bias_add": lambda: [big[0] + x],
            "bias_add_grad": lambda: [big[0].sum(self.summed)],
            "axpy": lambda: [x * big[0] + big[1]],
            "axpy_grad": lambda: [(big[0] * big[1]).sum(self.summed), x * big[1]],
        }
        return [result.ravel() for result in results[self.op]()]


def tasks() -> Iterator[Task]:
    for shape in LAYERS:
        for format in BITS:
            many = (128, 1024) if format == "f32" else () if format in FLOATS else (128,)
            yield Task("fc", format, shape, (1, 4, 16, *many))
    for op in CHANNELWISE:
        for format in ("f32", "bf16"):
            yield from (Task(op, format, shape) for shape in CHANNEL_AXIS)
    yield from (Task("gemv", "f32", shape) for shape in GEMVS)

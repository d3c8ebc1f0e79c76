"""PyTorch, with the packed-weight ops behind its quantization tools and its compiler."""

import warnings
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.nn.functional import linear, pad

from ..race import Spelling, eager, rotation
from ..tasks import FLOATS, GROUP, Task

torch.set_grad_enabled(False)
warnings.filterwarnings("ignore", message=".*deprecated")
FBGEMM = "fbgemm" in torch.backends.quantized.supported_engines

Way = tuple[str, Callable[..., Any], Iterator[Any]]


def tensor(array: np.ndarray) -> torch.Tensor:
    if array.dtype == FLOATS["bf16"]:
        return tensor(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(np.require(array, requirements=["C", "W"]))


def to_numpy(result: torch.Tensor) -> np.ndarray:
    if result.dtype == torch.bfloat16:
        return result.view(torch.int16).numpy().view(FLOATS["bf16"])
    return result.numpy()


def _rotating(*tensors: torch.Tensor) -> Iterator[Any]:
    return rotation(lambda: [t.clone() for t in tensors], sum(t.nbytes for t in tensors))


def _float(task: Task, w: torch.Tensor, b: torch.Tensor) -> Iterator[Way]:
    nk, kn, narrow_b = _rotating(w), _rotating(tensor(task.w("kn"))), b.to(w.dtype)
    if task.format == "f16" and FBGEMM:
        pack = partial(torch.ops.quantized.linear_prepack_fp16, w.float(), b)
        packed = rotation(lambda: [pack()], task.bytes)
        yield "packed fp16", torch.ops.quantized.linear_dynamic_fp16, packed
    yield "nk linear", lambda x, w: linear(x.to(w.dtype), w, narrow_b), nk
    yield "kn addmm", lambda x, w: torch.addmm(narrow_b, x.to(w.dtype), w), kn
    if task.format != "f32":
        yield "nk widened", lambda x, w: linear(x, w.float(), b), nk
    elif torch.backends.mkldnn.is_available():
        ops = torch.ops.mkldnn
        packed = rotation(lambda: [ops._reorder_linear_weight(w, 16)], task.bytes)
        yield "packed oneDNN", lambda x, w: ops._linear_pointwise(x, w, b, "none", [], ""), packed


def _quantized(task: Task, w: torch.Tensor, b: torch.Tensor) -> Iterator[Way]:
    n, scale = len(w), tensor(task.scale("kn"))
    if task.format == "q8":
        weights = _rotating(w, scale[0].bfloat16())
        product = torch._weight_int8pack_mm
        yield "int8pack", lambda x, w, s: product(x.bfloat16(), w, s) + b, weights
    elif task.format == "q4":
        extra = -n % 16
        codes = torch._convert_weight_to_int4pack_for_cpu(pad(w + 8, (0, 0, 0, extra)).int(), 1)
        scale = pad(torch.stack([scale, torch.zeros_like(scale)], -1), (0, 0, 0, extra))

        def int4(x: torch.Tensor, w: torch.Tensor, s: torch.Tensor) -> torch.Tensor:
            return torch._weight_int4pack_mm_for_cpu(x.bfloat16(), w, GROUP, s)[:, :n] + b

        yield "int4pack", int4, _rotating(codes, scale.bfloat16())
    elif task.format == "q8a" and FBGEMM:
        zeros = torch.zeros(n, dtype=torch.long)
        q = torch._make_per_channel_quantized_tensor(w, scale[0].double(), zeros, 0)
        packed = rotation(lambda: [torch.ops.quantized.linear_prepack(q, b)], w.nbytes)
        # True holds x to 7 bits, without which the sums saturate.
        yield "dynamic int8", lambda x, w: torch.ops.quantized.linear_dynamic(x, w, True), packed


def _fc(task: Task) -> Iterator[Way]:
    w, b = tensor(task.w("nk")), tensor(task.b)
    if task.format == "i8":
        yield "nk _int_mm", lambda x, w: torch._int_mm(x, w.T), _rotating(w)
        yield "kn _int_mm", torch._int_mm, _rotating(tensor(task.w("kn")))
    else:
        yield from (_quantized if task.quantized else _float)(task, w, b)


def _others(task: Task) -> Iterator[Way]:
    b, arrays = tensor(task.b), _rotating(*map(tensor, task.arrays))
    ways: dict[str, dict[str, Callable[..., Any]]] = {
        "bias_add": {"add": lambda b, x: x + b},
        "bias_add_grad": {"sum": lambda b, g: g.sum(task.summed)},
        "axpy": {"addcmul": lambda s, x, y: torch.addcmul(y, s, x)},
        "axpy_grad": {"sum": lambda s, x, g: ((x * g).sum(task.summed), s * g)},
        "gemv": {
            "a @ x": lambda x, a: torch.baddbmm(b[:, None], a, x[..., None])[..., 0],
            "x @ a.T": lambda x, a: torch.baddbmm(b, x[:, None], a.mT)[:, 0],
            "multiply-sum": lambda x, a: (a * x[:, None]).sum(2) + b,
        },
    }
    yield from ((name, fun, arrays) for name, fun in ways[task.op].items())


def spellings(task: Task) -> Iterator[Spelling]:
    for name, fun, weights in _fc(task) if task.op == "fc" else _others(task):
        yield eager(name, fun, lambda rows: tensor(task.x(rows)), weights)

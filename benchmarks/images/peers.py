"""ONNX Runtime and PyTorch. Each runs in a process of its own, from a file of the model."""

import warnings
from pathlib import Path
from typing import Any

import numpy as np

from ..machine import CORES
from ..timing import Usage, clock, usage

ONNX, TORCH = "ONNX Runtime", "PyTorch"
_current: list[Any] = []


def _first(result: Any) -> Any:
    return getattr(result, "logits", result)


def write(model: Any, x: np.ndarray, stem: Path) -> None:
    """The ONNX graph has fixed shapes, which lets ONNX Runtime do all that it can."""
    import torch

    torch.save(model, stem.with_suffix(".pt"))
    with warnings.catch_warnings(action="ignore"), torch.no_grad():
        torch.onnx.export(model, (torch.tensor(x),), stem.with_suffix(".onnx"), dynamo=False)


def _onnx_runtime(stem: Path, x: np.ndarray) -> Any:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = CORES
    session = onnxruntime.InferenceSession(stem.with_suffix(".onnx"), options)
    inputs = {session.get_inputs()[0].name: x}
    return lambda: session.run(None, inputs)[0]


def _torch(stem: Path, x: np.ndarray) -> Any:
    """In the faster of its two layouts."""
    import torch

    def in_layout(layout: Any) -> Any:
        model = torch.load(stem.with_suffix(".pt"), weights_only=False).to(memory_format=layout)
        images = torch.tensor(x).contiguous(memory_format=layout)
        return torch.inference_mode()(lambda: _first(model(images)).numpy())

    torch.set_flush_denormal(True)
    torch.set_num_threads(CORES)
    calls = [*map(in_layout, [torch.contiguous_format, torch.channels_last][: 1 + (x.ndim == 4)])]
    return min(calls, key=lambda call: min(clock(call), clock(call)))


def start(peer: str, stem: Path, x: np.ndarray) -> np.ndarray:
    _current.clear()
    _current.append({ONNX: _onnx_runtime, TORCH: _torch}[peer](stem, x))
    return _current[0]()


def turn(seconds: float, warm: bool) -> Usage:
    return usage(_current[0], seconds, warm)

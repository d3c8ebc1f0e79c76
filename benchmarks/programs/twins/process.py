"""What PyTorch's process is asked to do."""

import importlib
from typing import Any

import numpy as np

from ...timing import Usage, usage

_current: list[Any] = []


def _tensors(tree: Any) -> Any:
    import torch

    if isinstance(tree, dict):
        return {key: _tensors(value) for key, value in tree.items()}
    if isinstance(tree, list | tuple):
        return [_tensors(value) for value in tree]
    if not isinstance(tree, np.ndarray):
        return tree
    if tree.dtype.name == "bfloat16":
        return torch.tensor(tree.astype(np.float32)).bfloat16()
    return torch.tensor(tree, dtype=torch.int64 if tree.dtype.kind == "i" else None)


def start(function: str, arguments: dict[str, Any], calls: int) -> list[np.ndarray]:
    """Builds a twin, and gives the results of its first calls."""
    import torch

    # As XLA does. Otherwise Adam's moments decay until they slow PyTorch down.
    torch.set_flush_denormal(True)
    module, _, name = function.partition(".")
    call = getattr(importlib.import_module(f".{module}", __package__), name)(**_tensors(arguments))
    _current[:] = [call]
    return [call().double().numpy() for _ in range(calls)]


def turn(seconds: float, warm: bool) -> Usage:
    return usage(_current[0], seconds, warm)

"""Speeds up JAX programs on a CPU, and quantizes their weights."""

import importlib
from types import ModuleType
from typing import TYPE_CHECKING

from jax_biasfc import _moved, reference  # noqa: F401  (_moved serves old pickles)
from jax_biasfc._calling.explaining import explain
from jax_biasfc._calling.function import accelerate
from jax_biasfc._formats.quantize import quantize
from jax_biasfc._formats.weights import QuantizedWeights
from jax_biasfc._frameworks.files import load, metadata, save
from jax_biasfc._frameworks.versions import convert
from jax_biasfc._ops.axpy import axpy
from jax_biasfc._ops.bias_add import bias_add
from jax_biasfc._ops.fc import fc, xw_plus_b
from jax_biasfc._ops.fc_int8 import fc_int8
from jax_biasfc._ops.gemv import gemv
from jax_biasfc._primitive.product import dots_saveable
from jax_biasfc._quantizer.params import quantize_params
from jax_biasfc._quantizer.report import quantization_report
from jax_biasfc._runtime.ffi import export_checks

__all__ = [
    "QuantizedWeights",
    "accelerate",
    "axpy",
    "bias_add",
    "convert",
    "dots_saveable",
    "explain",
    "export_checks",
    "fc",
    "fc_int8",
    "gemv",
    "load",
    "metadata",
    "quantization_report",
    "quantize",
    "quantize_params",
    "reference",
    "save",
    "xw_plus_b",
]

if TYPE_CHECKING:
    from jax_biasfc import equinox as equinox
    from jax_biasfc import keras as keras
    from jax_biasfc import linen as linen
    from jax_biasfc import nnx as nnx


def __getattr__(name: str) -> ModuleType:
    # These libraries are optional, and slow to import.
    if name in ("equinox", "keras", "linen", "nnx"):
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

"""Fast dense-layer kernels for JAX."""

from jax_biasfc import reference
from jax_biasfc._core.ffi import export_checks
from jax_biasfc._core.product import dots_saveable
from jax_biasfc._ops.axpy import axpy
from jax_biasfc._ops.bias_add import bias_add
from jax_biasfc._ops.fc import fc, xw_plus_b
from jax_biasfc._ops.fc_int8 import fc_int8
from jax_biasfc._ops.gemv import gemv
from jax_biasfc._quantization.quantize import quantize
from jax_biasfc._quantization.weights import QuantizedWeights

__all__ = [
    "QuantizedWeights",
    "axpy",
    "bias_add",
    "dots_saveable",
    "export_checks",
    "fc",
    "fc_int8",
    "gemv",
    "quantize",
    "reference",
    "xw_plus_b",
]

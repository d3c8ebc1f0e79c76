"""One record for each custom call. cpp/ffi/targets.h is the same list in C++."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np

# Exported programs hold these names, so each must go on accepting all that it ever has.
PREFIX = "jax_biasfc_"


@dataclasses.dataclass(frozen=True, kw_only=True)
class Kernel:
    """Operands, results and attributes are in the order that its check in C++ takes them."""

    operands: tuple[str, ...]
    results: tuple[str, ...] = ("out",)
    # The type of each, by NumPy's name. That of an array ends in [].
    attributes: Mapping[str, str] = dataclasses.field(default_factory=dict)
    joins_chains: bool = True
    is_stored: bool = True  # whether an exported program may hold it
    # If not zero, operand `w` is a stack of weights with this many axes to a matrix, of which
    # `index` may pick one. Threads that wait in a chain then prefetch it.
    matrix_rank: int = 0

    def typed(self, attributes: Mapping[str, Any]) -> dict[str, Any]:
        """The attributes in their order, and in the types that the handler insists on."""
        assert attributes.keys() == self.attributes.keys()
        return {
            name: np.asarray(attributes[name], kind.removesuffix("[]"))[()]
            for name, kind in self.attributes.items()
        }


_PACKED = (
    *("w", "w_scale", "w_zero_point", "w_offset"),
    *("w_block_scale", "w_block_offset", "w_exponent"),
)
_FORMAT = {"packing": "int32", "table": "int8[]", "unsigned_codes": "bool", "group_size": "int64"}
_EPILOGUE = ("scale", "bias", "residual", "gate")
_WINDOWS = {"windows": "int64[]"}
_CONVOLUTION = _WINDOWS | {"w_strides": "int64[]", "groups": "int64", "activation": "int32"}
# The arrays of attention's masks and biases, and the starts of its slices.
ATTENTION_SIDES = tuple(f"side{i}" for i in range(12))

KERNELS = {
    "dense": Kernel(
        operands=("x", "w", "index", "b"),
        attributes={"transpose_w": "bool", "activation": "int32"},
        matrix_rank=2,
    ),
    "interleaved": Kernel(
        operands=("x", "w", "index"), attributes={"heads": "int64", "transpose_w": "bool"}
    ),
    "scaled": Kernel(
        operands=("x", "w", "index", "scale_row", "scale", "zero_point"),
        attributes={"bits": "int32", "unsigned_codes": "bool", "transpose_w": "bool"},
    ),
    "int8": Kernel(
        operands=("x", "w", "index", "b", "scale"),
        attributes={"transpose_w": "bool", "activation": "int32", "rounding": "int32"},
    ),
    "int8_zero_points": Kernel(
        operands=(
            "x",
            "w",
            "index",
            "b",
            "scale",
            "x_zero_point",
            "w_zero_point",
            "out_zero_point",
        ),
        attributes={"transpose_w": "bool", "activation": "int32", "rounding": "int32"},
    ),
    "quantized": Kernel(
        operands=("x", "w", "w_scale", "w_zero_point", "index", "b"),
        attributes={
            "bits": "int32",
            "group_size": "int64",
            "sum_over_n": "bool",
            "quantize_x": "bool",
            "activation": "int32",
        },
        matrix_rank=3,
    ),
    "quantized_v2": Kernel(
        operands=("x", *_PACKED, "index", "b"),
        attributes=_FORMAT | {"sum_over_n": "bool", "quantize_x": "bool", "activation": "int32"},
        matrix_rank=3,
    ),
    "quantized_rows": Kernel(
        operands=("x", *_PACKED, "index", "b"),
        attributes=_FORMAT | {"activation": "int32"},
        matrix_rank=3,
    ),
    "attention": Kernel(
        operands=("q", "k", "v", *ATTENTION_SIDES),
        results=("out", "totals"),
        attributes={"program": "int64[]"},
        is_stored=False,
    ),
    "attention_gradient": Kernel(
        operands=("q", "k", "v", *ATTENTION_SIDES, "out", "totals", "d_out"),
        results=("d_q", "d_k", "d_v"),
        attributes={"program": "int64[]"},
        is_stored=False,
    ),
    "bias_add": Kernel(operands=("x", "b"), attributes={"activation": "int32"}, joins_chains=False),
    "axpy": Kernel(
        operands=("x", "y", "scale"), attributes={"activation": "int32"}, joins_chains=False
    ),
    "bias_grad": Kernel(operands=("g",), results=("sums",), joins_chains=False),
    "axpy_grad": Kernel(operands=("g", "x", "scale"), results=("sums", "dx"), joins_chains=False),
    "set_rows": Kernel(operands=("array", "index", "values")),
    "convolution": Kernel(operands=("x", "w", *_EPILOGUE), attributes=_CONVOLUTION),
    "quantized_convolution": Kernel(
        operands=("x", *_PACKED, *_EPILOGUE),
        attributes=_CONVOLUTION | _FORMAT | {"quantize_x": "bool"},
    ),
    "weight_gradient": Kernel(
        operands=("x", "g"), attributes=_WINDOWS | {"groups": "int64"}, is_stored=False
    ),
    "max_pool": Kernel(operands=("x",), attributes=_WINDOWS | {"padding": "float32"}),
    "max_pool_gradient": Kernel(operands=("x", "g"), attributes=_WINDOWS, is_stored=False),
}

"""The custom-call targets, called as an exported program calls them.

The good calls pin each target's operands and attributes, which are a stored format. The bad ones
must come back as errors, and leave the process running.
"""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import run
from jax import ShapeDtypeStruct as Spec

# CUDA shares these checks, but its targets take one more result.
pytestmark = pytest.mark.cpu

ABSENT = np.zeros(0, np.int8)
NONE, RELU = np.int32(0), np.int32(1)


def full(shape, value=1, dtype=np.float32):
    return np.full(shape, value, dtype)


VIEW, CHANNELS = full((2, 3, 4, 5), 2), full((2, 1, 4, 1), 3)
# For each target: operands, results with their right values, and attributes.
GOOD = {
    "dense": (
        {"x": full((1, 2, 3)), "w": full((1, 3, 4)), "index": ABSENT, "b": full(4, 2)},
        {"out": full((1, 2, 4), 5)},
        {"transpose_w": False, "activation": RELU},
    ),
    "interleaved": (
        {"x": full((2, 2, 3)), "w": full((1, 3, 2, 4), [[1], [2]]), "index": ABSENT},
        {"out": full((2, 2, 4), [[[3]], [[6]]])},
        {"heads": np.int64(2), "transpose_w": False},
    ),
    "scaled": (
        {
            "x": full((1, 2, 3)),
            "codes": full((1, 3, 2), 0x7F, np.int8),
            "index": ABSENT,
            "scale_row": np.array([[0, -5, 9]], np.int32),
            "scale": full((2, 2), [[1, 2], [10, 20]]),
            "zero_point": full((2, 2), 1, np.int8),
        },
        {"out": full((1, 2, 4), [-24, 72, -48, 144])},
        {"bits": np.int32(4), "unsigned_codes": False, "transpose_w": False},
    ),
    "set_rows": (
        {"array": full((2, 3)), "index": np.array([1, 2, -1], np.int32), "values": full((3, 3), 7)},
        {"out": full((2, 3), [[1], [7]])},
        {},
    ),
    "int8": (
        {
            "x": full((1, 2, 3), 1, np.int8),
            "w": full((1, 4, 3), 1, np.int8),
            "index": ABSENT,
            "b": full(4, 2, np.int32),
            "scale": full(4, 0.5),
        },
        {"out": full((1, 2, 4), 3, np.int8)},
        {"transpose_w": True, "activation": NONE, "rounding": np.int32(2)},
    ),
    "int8_zero_points": (
        {
            "x": full((1, 2, 3), 200, np.uint8),
            "w": full((1, 3, 4), 1, np.int8),
            "index": ABSENT,
            "b": full(4, 2, np.int32),
            "scale": full(4, 0.5),
            "x_zero_point": np.array([198, 202], np.int32),
            "w_zero_point": full((1, 4), -2, np.int32),
            "out_zero_point": full(4, 130, np.int32),
        },
        {"out": full((1, 2, 4), [[140], [122]], np.uint8)},
        {"transpose_w": False, "activation": NONE, "rounding": np.int32(0)},
    ),
    "quantized": (
        {
            "x": full((1, 2, 32)),
            "codes": full((1, 1, 4, 16), 0x33333333, np.int32),
            "scale": full((1, 1, 1, 16), 0.5),
            "zero_point": full((1, 1, 1, 16), 1, np.int8),
            "index": full(1, 2**31 - 1, np.int32),
            "b": full(4),
        },
        {"out": full((1, 2, 4), 33)},
        {
            "bits": np.int32(4),
            "group_size": np.int64(32),
            "sum_over_n": False,
            "quantize_x": False,
            "activation": NONE,
        },
    ),
    "quantized_v2": (
        {
            "x": full((1, 2, 32)),
            "codes": full((1, 1, 4, 64), 0x33, np.uint8),
            "scale": full((1, 1, 2, 16), 3, np.int8),
            "zero_point": ABSENT,
            "offset": full((1, 1, 2, 16), -1, np.int8),
            "block_scale": full((1, 1, 1, 16), 0.5, np.float16),
            "block_offset": full((1, 1, 1, 16), 4, np.float16),
            "exponent": full((1, 1, 1, 16), 128, np.uint8),
            "index": ABSENT,
            "b": full(4),
        },
        {"out": full((1, 2, 4), 32 * (9 * 3 * 0.5 - 4) * 2 + 1)},
        {
            "packing": np.int32(4),
            "table": np.arange(16, dtype=np.int8) * 3,
            "unsigned_codes": False,
            "group_size": np.int64(16),
            "sum_over_n": False,
            "quantize_x": False,
            "activation": NONE,
        },
    ),
    "quantized_rows": (
        {
            # One step serves the row, so the small values are rounded to 0.
            "x": full((1, 2, 64), [127] * 32 + [0.25] * 32),
            "codes": full((1, 1, 16, 64), 3, np.uint8),
            "scale": full((1, 1, 1, 16), 0.5, np.float16),
            "zero_point": full((1, 1, 1, 16), 1, np.int8),
            **dict.fromkeys(["offset", "block_scale", "block_offset", "exponent", "index"], ABSENT),
            "b": full(4),
        },
        {"out": full((1, 2, 4), 32 * 127 + 1)},
        {
            "packing": np.int32(0),
            "table": np.zeros(16, np.int8),
            "unsigned_codes": False,
            "group_size": np.int64(0),
            "activation": NONE,
        },
    ),
    "bias_add": ({"x": VIEW, "b": CHANNELS}, {"out": VIEW + 3}, {"activation": NONE}),
    "axpy": (
        {"x": VIEW, "y": VIEW + 5, "scale": CHANNELS},
        {"out": VIEW + 11},
        {"activation": NONE},
    ),
    "bias_grad": ({"g": VIEW}, {"sums": full((2, 1, 4, 1), 30)}, {}),
    "axpy_grad": (
        {"g": VIEW, "x": VIEW + 5, "scale": CHANNELS},
        {"sums": full((2, 1, 4, 1), 210), "dx": VIEW * 3},
        {},
    ),
}


def send(target, **changes):
    operands, results, attributes = (
        {name: changes.get(name, value) for name, value in part.items()} for part in GOOD[target]
    )
    types = [Spec(result.shape, result.dtype) for result in results.values()]
    handler = jax.ffi.ffi_call(f"jax_biasfc_{target}", types)
    return run(lambda *args: handler(*args, **attributes), *operands.values())


@pytest.mark.parametrize("target", GOOD)
def test_good_call(target):
    for result, expected in zip(send(target), GOOD[target][1].values(), strict=True):
        np.testing.assert_array_equal(result, expected, strict=True)


@pytest.mark.parametrize("leading", [(), (1, 1)])
@pytest.mark.parametrize("target", ["dense", "int8", "int8_zero_points", "quantized"])
def test_products_take_any_leading_axes(target, leading):
    operands, results, _ = GOOD[target]
    changes = {n: a.reshape(leading + a.shape[1:]) for n, a in operands.items() if a.ndim > 2}
    np.testing.assert_array_equal(send(target, **changes)[0], results["out"], strict=True)


@pytest.mark.parametrize("target", GOOD)
def test_each_buffer_is_checked(target):
    operands, results, _ = GOOD[target]
    for name, good in (operands | results).items():
        shape = list(good.shape)
        shape[-2 if good.ndim == 4 and name != "exponent" else -1] += 32
        longer = np.zeros(shape, good.dtype)
        stacks = name in ("x", "w", "codes") and "index" in operands
        other_rank = good.ravel()[0] if stacks else good[None]
        for bad in (longer, other_rank, np.zeros(good.shape if good.size else 1, np.int16)):
            message = r"jax_biasfc: .* (must have|must hold|go with|needs an)"
            with pytest.raises(jax.errors.JaxRuntimeError, match=message):
                send(target, **{name: bad})


@pytest.mark.parametrize(
    ("target", "changes", "message"),
    [
        ("dense", {"activation": np.int32(5)}, "activation"),
        ("dense", {"activation": np.int64(0)}, "decode"),
        ("dense", {"transpose_w": True}, "w must have shape"),
        ("dense", {"x": full((0, 2, 3))}, "groups of x"),
        ("dense", {"x": full((3, 3))}, "as many rows"),
        ("dense", {"w": full((2, 3, 4))}, "a matrix for each group"),
        ("dense", {"w": full((0, 3, 4)), "index": full(1, 0, np.int32)}, "at least one"),
        ("interleaved", {"heads": np.int64(0)}, "heads must divide"),
        ("interleaved", {"heads": np.int64(1)}, "w must have shape"),
        ("scaled", {"bits": np.int32(2)}, "bits"),
        ("scaled", {"scale": full((0, 2))}, "must have a row"),
        ("scaled", {"codes": full((1, 3, 2), 0, jnp.int4)}, "whole matrices"),
        ("set_rows", {"values": full((3, 0))}, "whole rows"),
        ("int8", {"rounding": np.int32(-1)}, "rounding"),
        ("int8", {"activation": np.int32(3)}, "activation"),
        ("int8", {"scale": ABSENT}, "scale must have shape"),
        ("int8", {"out": full((1, 2, 4), 0, np.int32)}, "takes no scale"),
        (
            "int8",
            {"x": full((1, 2, 2**17), 0, "i1"), "w": full((1, 4, 2**17), 0, "i1")},
            "overflow",
        ),
        ("int8", {"x": full((1, 2, 3), 1, np.uint8)}, "x must have one of the types s8"),
        ("int8_zero_points", {"out": full((1, 2, 4))}, "takes out_zero_point"),
        (
            "int8_zero_points",
            {"x": full((1, 2, 33026), 0, "u1"), "w": full((1, 33026, 4), 0, "i1")},
            "overflow",
        ),
        ("quantized", {"bits": np.int32(0)}, "bits"),
        ("quantized", {"bits": np.int32(8)}, "codes must have shape"),
        ("quantized", {"scale": full((2, 1, 1, 16))}, "scale must have shape"),
        ("quantized", {"group_size": np.int64(-32)}, "group_size"),
        ("quantized", {"sum_over_n": True, "quantize_x": True}, "quantize_x"),
        ("quantized_v2", {"packing": np.int32(99)}, "packing"),
        ("quantized_v2", {"packing": np.int32(-1)}, "packing"),
        ("quantized_v2", {"table": np.zeros(15, np.int8)}, "16 values"),
        ("quantized_v2", {"group_size": np.int64(8)}, "group_size"),
        ("quantized_v2", {"group_size": np.int64(0)}, "scale must have shape"),
        ("quantized_v2", {"unsigned_codes": True}, "no table"),
        ("quantized_v2", {"zero_point": full((1, 1, 2, 16), 0, np.int8)}, "neither"),
        ("quantized_v2", {"block_scale": ABSENT}, "go with s8"),
        ("quantized_v2", {"offset": ABSENT}, "needs an offset"),
        ("quantized_v2", {"exponent": full((1, 1, 0, 16), 0, np.uint8)}, "each output"),
        ("quantized_rows", {"group_size": np.int64(32)}, "more than 32"),
        ("bias_add", {"activation": np.int32(-1)}, "activation"),
        ("bias_add", {"out": VIEW.astype(jnp.bfloat16)}, "the result must have one of the types"),
        ("axpy_grad", {"scale": ABSENT}, "scale must have shape"),
        ("bias_add", {"b": full((1, 3, 1, 5))}, "b must have shape"),
    ],
    ids=lambda value: "+".join(value) if isinstance(value, dict) else value,
)
def test_bad_combination(target, changes, message):
    with pytest.raises(jax.errors.JaxRuntimeError, match=message):
        send(target, **changes)

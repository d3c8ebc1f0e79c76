"""`fc_int8`, bit for bit."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
from helpers import assert_same_bits, call, normal, ops_for, results_of

ROUNDINGS = {
    "half_even": np.rint,
    "toward_zero": np.trunc,
    "half_away": lambda v: np.trunc(v + np.copysign(0.5, v)),
}


def codes(rng, *shape):
    return rng.integers(-128, 128, shape, np.int8)


def definition(
    x, w, b=None, scale=None, *, activation=None, out_dtype=None, rounding="half_even", **layout
):
    value = oracle.fc(x, w, **layout).value
    if b is not None and b.dtype.kind == "i":
        value, b = (value + b).clip(-(2**31), 2**31 - 1).reshape(value.shape), None
    value = value.astype(np.int32)
    if scale is not None:
        value = value.astype(np.float32) * np.float32(scale)
        value = value if b is None else value + b.astype(np.float32)
    value = oracle.ACTIVATIONS[activation](value)
    if scale is not None and out_dtype is None:
        return ROUNDINGS[rounding](value.astype(np.float64)).clip(-127, 127).astype(np.int8)
    with np.errstate(over="ignore"):
        return value.astype(out_dtype or np.int32)


def check_exactly(ops, calls, **options):
    for c, result, message in results_of(ops, calls, **options):
        np.testing.assert_array_equal(
            result, definition(*c.args, **c.options), message, strict=True
        )


@pytest.mark.parametrize("transpose_w", [False, True])
def test_tile_edges(rng, transpose_w):
    edges = [(1, 1, 1), (1, 65, 129), (5, 513, 25), (32, 33, 17), (33, 515, 63), (193, 9, 15)]
    calls = []
    for m, k, n in [*edges, (2, 19, 4097), (2, 16451, 9), (3, 0, 5), (0, 3, 5), (3, 5, 0)]:
        w = codes(rng, *((n, k) if transpose_w else (k, n)))
        calls.append(call("fc_int8", codes(rng, m, k), w, transpose_w=transpose_w))
    check_exactly(ops_for("native"), calls)


def test_shapes_as_for_fc(ops, rng):
    a, scale = functools.partial(codes, rng), normal(rng, 4, 5) / 200
    check_exactly(
        ops,
        [
            call("fc_int8", a(6), a(6, 5), a(1, 5), activation="relu"),
            call("fc_int8", a(2, 3, 4), a(5, 3, 4), None, 0.01, x_num_col_dims=1, transpose_w=True),
            call("fc_int8", a(2, 6), a(2, 3, 4, 5), a(4, 5), scale, w_num_col_dims=2),
            call("fc_int8", a(2, 6), a(3, 6, 5), None, scale[0, :1], w_index=-1),
        ],
    )


def test_the_deepest_sum_is_exact(ops):
    x, w = np.full((1, 131071), -128, np.int8), np.full((131071, 2), [-128, 127], np.int8)
    for _, y, message in results_of(ops, [call("fc_int8", x, w)]):
        assert y.tolist() == [[131071 * 128 * 128, -131071 * 128 * 127]], message


def test_integer_bias_saturates(ops):
    x, w = np.array([[1], [-1], [0]], np.int8), np.full((1, 4), 2, np.int8)
    b = np.array([2**31 - 1, -(2**31), 2**31 - 2, 1 - 2**31], np.int32)
    check_exactly(
        ops, [call("fc_int8", x, w, b), call("fc_int8", x, w, b, 1, out_dtype=jnp.float32)]
    )


@pytest.mark.parametrize(
    ("rounding", "expected"),
    [
        ("half_even", [-127, -2, -2, 0, 0, 0, 1, 2, 2, 127]),
        ("toward_zero", [-127, -2, -1, 0, 0, 0, 0, 1, 2, 127]),
        ("half_away", [-127, -3, -2, -1, 0, 1, 1, 2, 3, 127]),
    ],
)
def test_ties_and_clamping(ops, rounding, expected):
    values = np.array([-128, -2.5, -1.5, -0.5, 0.49999997, 0.5, 0.75, 1.5, 2.5, 1e30], np.float32)
    ones = np.ones((1, 10), np.int8)
    only = call("fc_int8", ones[0, :1], ones, None, values, rounding=rounding)
    for _, y, message in results_of(ops, [only]):
        assert y.tolist() == expected, message


def test_every_mode_matches_the_definition_and_the_reference(rng):
    x, w = codes(rng, 6, 40), codes(rng, 40, 21)
    x[0] = 0  # With a negative scale, this row is -0.0.
    per_column = normal(rng, 21) / 1000
    biases = [None, rng.integers(-9999, 9999, 21, np.int32), normal(rng, 21)]
    outputs = [{"rounding": name} for name in ROUNDINGS]
    outputs += [{"out_dtype": t} for t in (jnp.float32, jnp.bfloat16, jnp.float16)]
    scales = itertools.cycle([per_column, per_column, np.float32(-1 / 256), per_column * 1e4])
    modes = [(b, o, a) for b in biases for o in outputs for a in (None, "relu")]
    modes += [(biases[i % 3], outputs[3 + i % 2], "relu6") for i in range(3)]
    modes += [(biases[2], {"out_dtype": jnp.float8_e5m2}, None)]
    modes.sort(key=lambda mode: str(mode[2]))
    calls = [call("fc_int8", x, w, b, next(scales), activation=a, **o) for b, o, a in modes]
    assert_native_is_reference(calls, definition)


def assert_native_is_reference(calls, definition=None):
    # Fully optimized, because that is when XLA would fuse the multiply and the add.
    reference = results_of(ops_for("reference"), calls, compile=lambda lowered: lowered.compile())
    expected = {id(c): result for c, result, _ in reference}
    for c, result, message in results_of(ops_for("native"), calls):
        assert_same_bits(result, expected[id(c)], message)
        if definition:
            want = definition(*c.args, **c.options)
            np.testing.assert_array_equal(result, want, message, strict=True)


def test_scales_that_are_not_finite(rng):
    x, w = codes(rng, 2, 9), codes(rng, 9, 4)
    x[0], scale = 0, np.array([np.nan, np.inf, -np.inf, -0.0], np.float32)
    outputs = [{}, {"out_dtype": jnp.float32, "activation": "relu"}, {"out_dtype": jnp.bfloat16}]
    assert_native_is_reference([call("fc_int8", x, w, None, scale, **o) for o in outputs])


@pytest.mark.parametrize("activation", ["gelu", "silu"])
def test_smooth_activations(rng, activation):
    args = codes(rng, 30, 40), codes(rng, 40, 21), normal(rng, 21), normal(rng, 21) / 20000
    only = call("fc_int8", *args, activation=activation, out_dtype=jnp.float32)
    native, reference = (
        next(results_of(ops_for(name), [only], compile=lambda lowered: lowered.compile()))[1]
        for name in ("native", "reference")
    )
    assert_same_bits(native, reference)
    np.testing.assert_allclose(native, definition(*args, **only.options), rtol=1e-5, atol=1e-6)


def test_float_bias_is_not_fused_with_the_scale(ops):
    # 3 * float32(1/3) rounds to 1, and a fused multiply-add would keep the 3e-8 that is over.
    x, w = np.full((1, 1), 3, np.int8), np.ones((1, 19), np.int8)
    scale, b = np.full(19, 1 / 3, np.float32), np.full(19, -1, np.float32)
    np.testing.assert_array_equal(ops.fc_int8(x, w, b, scale, out_dtype=jnp.float32), 0)


def test_with_64_bit_types(ops, rng):
    x, w, b = codes(rng, 2, 9), codes(rng, 9, 4), rng.standard_normal(4)
    with jax.enable_x64():
        calls = [call("fc_int8", x, w), call("fc_int8", x, w, b, 0.1, out_dtype=jnp.float64)]
        check_exactly(ops, calls)

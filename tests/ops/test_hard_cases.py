"""Kinds of input that have broken other dense-layer libraries. Memory is in test_memory.py."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
from helpers import (
    assert_kernels,
    call,
    check,
    compile_quickly,
    normal,
    on_each_instruction_set,
    ops_for,
    results_of,
)


@pytest.fixture(params=["native", "reference"])
def ops(request):
    return ops_for(request.param)


def bias_gradients(ops, g):
    """The gradient of `b` in `bias_add` and in `fc`, and of `axpy`'s scale, for `g` `[M, N]`."""

    def program(g, ones):
        b = jnp.zeros(g.shape[1], g.dtype)
        functions = [
            lambda b: ops.bias_add(g, b),
            lambda b: ops.fc(ones[:, :1], jnp.zeros_like(b)[None], b),
            lambda b: ops.axpy(b[None], ones[None], g[None])[0],
        ]
        return [jax.vjp(fun, b)[1](g)[0] for fun in functions]

    ones = np.ones_like(g)
    lowered = jax.jit(program).lower(g, ones)
    if ops.name == "native" and g.size:
        assert_kernels(["bias_grad", "axpy_grad"], program, g, ones)
    results = on_each_instruction_set(lowered.compile(), g, ones)
    return [gradient for gradients in results.values() for gradient in gradients]


@pytest.mark.parametrize(("dtype", "rows"), [(jnp.bfloat16, 1600), (jnp.float16, 4096)])
def test_sums_are_not_kept_in_a_narrow_type(ops, dtype, rows):
    for gradient in bias_gradients(ops, np.ones((rows, 2), dtype)):
        assert gradient.dtype == dtype
        assert gradient.tolist() == [rows, rows]


def test_long_float32_sum(ops):
    g = np.full((4_000_000, 2), 0.1, np.float32)
    for gradient in bias_gradients(ops, g):
        np.testing.assert_allclose(gradient, 4_000_000 * float(g[0, 0]), rtol=1e-5)


@pytest.mark.parametrize("rows", [1, 5])
def test_int8_does_not_saturate(ops, rows):
    sums = {(127, 127): 1032256, (-128, -128): 1048576, (-1, -128): 8192, (-128, -1): 8192}
    calls = [
        call("fc_int8", np.full((rows, 64), x, "i1"), np.full((64, 64), w, "i1"), transpose_w=t)
        for x, w in sums
        for t in (False, True)
    ]
    for c, y, message in results_of(ops, calls):
        np.testing.assert_array_equal(y, sums[c.args[0][0, 0], c.args[1][0, 0]], message)


@pytest.mark.parametrize("activation", ["relu", "relu6"])
def test_nan_survives_a_fused_activation(ops, activation):
    x, w, b = np.ones((3, 17), np.float32), np.ones((17, 19), np.float32), np.ones(19, np.float32)
    nan_x, nan_b = x.copy(), b.copy()
    nan_x[1, 5] = nan_b[-1] = np.nan
    calls = [call("fc", *args, activation=activation) for args in [(nan_x, w, b), (x, w, nan_b)]]
    for c, y, message in results_of(ops, calls):
        expected = np.full((3, 19), 18.0 if activation == "relu" else 6.0)
        expected[1 if c is calls[0] else np.s_[:, -1]] = np.nan
        np.testing.assert_array_equal(y, expected, message)


@pytest.mark.parametrize("rows", [3, 35])
def test_infinity_stays_in_its_row(ops, rng, rows):
    def with_infinity(*shape):
        array = 1 + abs(normal(rng, *shape))
        array[1, ..., 0] = array[1, ..., -1] = np.inf
        return array

    def clean(*shape):
        return 1 + abs(normal(rng, *shape))

    x = with_infinity(rows, 19)
    q = oracle.random_quantized(rng, 19, 13, bits=4, zero_point=True)
    check(
        ops,
        [
            call("fc", x, clean(19, 13)),
            call("fc", x, clean(13, 19).astype(jnp.bfloat16), transpose_w=True),
            call("fc", clean(rows, 19), with_infinity(13, 19), transpose_w=True),
            call("fc", clean(rows, 19), with_infinity(19, 13)),
            call("gemv", with_infinity(rows, 3, 3), with_infinity(rows, 3)),
            call("bias_add", x, clean(19)),
            call(
                "axpy", with_infinity(rows, 3), clean(rows, 3, 5), clean(rows, 3, 5), channel_axis=1
            ),
        ],
    )
    for _, y, message in results_of(ops, [call("fc", x, q)]):
        assert not np.isfinite(y[1]).any(), message
        oracle.fc(np.delete(x, 1, 0), q).check(np.delete(y, 1, 0), message)


def test_empty_input(ops, rng):
    b = normal(rng, 5)
    calls = [
        call("fc", normal(rng, 3, 0), normal(rng, 0, 5), b, activation="relu"),
        call("fc", normal(rng, 3, 0), normal(rng, 5, 0), b, activation="relu", transpose_w=True),
        call("fc", normal(rng, 0, 100), normal(rng, 100, 1)),
    ]
    for c, y, message in results_of(ops, calls):
        expected = np.zeros((0, 1), "f") if c is calls[2] else np.tile(np.maximum(b, 0), (3, 1))
        np.testing.assert_array_equal(y, expected, message, strict=True)
    for gradient in bias_gradients(ops, normal(rng, 0, 5)):
        assert gradient.tolist() == [0] * 5


@pytest.mark.slow
def test_more_than_2_to_the_31_elements(ops):
    b = (np.arange(32769) % 101).astype(jnp.bfloat16)

    @jax.jit
    def make():
        rows = (jnp.arange(65536) % 103).astype(jnp.bfloat16)
        return jnp.broadcast_to(rows[:, None], (65536, 32769))

    y = jax.jit(lambda x: ops.bias_add(x, b, in_place=True), donate_argnums=0)(make())
    np.testing.assert_array_equal(np.asarray(y)[-1].astype(int), b.astype(int) + 65535 % 103)


def test_one_past_a_power_of_two(ops, rng):
    x = normal(rng, 1025, 129)
    check(
        ops,
        [
            call("fc", x, normal(rng, 129, 33)),
            call("fc", x[0], x, transpose_w=True),
            call("fc", x[:, 0], x),
            call("gemv", normal(rng, 16385, 3, 3), normal(rng, 16385, 3)),
            call("bias_add", x, x[:, 0], axis=0),
            call("axpy", x[:1], x, x[::-1]),
        ],
    )


def test_a_row_alone_matches_the_row_in_a_batch(ops, rng):
    x, q = normal(rng, 40, 256), oracle.random_quantized(rng, 256, 96, bits=4, zero_point=True)
    expected = oracle.fc(x[0], q)
    for _, y, message in results_of(ops, [call("fc", x[:rows], q) for rows in (1, 5, 40)]):
        expected.check(y[0], message)


def test_a_matrix_mapped_over_vectors_is_one_product(ops):
    w, xs = (jax.ShapeDtypeStruct(shape, jnp.float32) for shape in [(600, 821), (32, 100, 821)])
    for layer in (ops.gemv, lambda w, v: ops.fc(v, w, transpose_w=True)):
        lowered = jax.jit(jax.vmap(jax.vmap(layer, (None, 0)), (None, 0))).lower(w, xs)
        if ops.name == "native":
            text = compile_quickly(lowered).as_text()
            assert re.findall(r"= \(?f32\[([\d,]+)\].* custom-call\(", text) == ["1,3200,600"]
        else:
            (product,) = re.findall(r"dot_general.*", lowered.as_text())
            assert "tensor<600x821xf32>" in product

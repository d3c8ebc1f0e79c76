"""Version 2 of the weights: what its formats hold, and how floats and codes get into them."""

import functools

import formats
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_same_bits, normal, run

import jax_biasfc as bfc
from jax_biasfc import QuantizedWeights
from jax_biasfc._formats import quantize as quantize_module

HALF = {"scale_dtype": jnp.float16}


def abstract(shape, dtype=jnp.float32, **options):
    return jax.eval_shape(
        functools.partial(bfc.quantize, **options), jax.ShapeDtypeStruct(shape, dtype)
    )


@pytest.mark.parametrize(**formats.each_packing)
def test_dequantize_and_take(rng, packing):
    drawn = [formats.random_weights(rng, 19, 300, packing, **s) for s in formats.SCALINGS]
    ids = np.array([[18, 0], [-2, 16]])
    results = run(lambda qs: [(q.dequantize(), q.take(ids)) for q in qs], [d[0] for d in drawn])
    for (q, w, size), (whole, taken) in zip(drawn, results, strict=True):
        assert np.all(abs(whole - w) <= 2e-7 * size), q
        assert np.all(abs(taken - w[ids]) <= 2e-7 * size[ids]), q


@pytest.mark.parametrize(
    ("bits", "first_bytes"),
    [(5, [0xD1, 0x10, 0xF0, 0xB0, 0x70]), (6, [0x21, 0x20, 0xA0, 0xE0, 0xE6, 0x98])],
)
def test_the_documented_bits(bits, first_bytes):
    qvalue = np.zeros((32, 1), np.int8)
    qvalue[[0, 20, 24, 28], 0] = [1, 6, -8, 15]
    stored = QuantizedWeights.from_arrays(qvalue, np.ones((1, 1)), bits=bits).to_dict()
    assert stored["codes_v3"][0, :, 0].tolist() == first_bytes


ROUNDED = [
    ({"bits": 4, **HALF}, 1 / 14),
    ({"bits": 5, "group_size": 16, "scale_dtype": jnp.bfloat16}, 1 / 30),
    ({"bits": 6, "group_size": None, "zero_point": True, **HALF}, 1 / 63),
    ({"bits": 8, "group_size": 96, "offset": True, **HALF}, 1 / 254),
    ({"bits": 4, "table": "normal", **HALF}, 27 / 220),
    ({"bits": 4, "scale_dtype": jnp.float8_e8m0fnu}, 1 / 7),
    ({"bits": 5, "offset": True, "scale_dtype": jnp.int8}, 1 / 28),
]


@pytest.mark.parametrize(("options", "bound"), ROUNDED, ids=str)
def test_weights_of_any_size_keep_their_accuracy(rng, options, bound):
    w = normal(rng, 300, 37)
    w[:, :5] *= np.array([1e-20, 1e20, 1e-30, 5e37, 0], np.float32)
    w[:, 5] = rng.choice([-1, 1], 300) * np.finfo(np.float32).max
    w[7, 6], w[299, 7] = np.nan, -np.inf
    back = run(lambda w: bfc.quantize(w, **options).dequantize(), w).astype(float)
    assert np.isnan(back[7, 6]) and np.isnan(back[299, 7])
    w, back = (np.delete(a, [6, 7], axis=1) for a in (w, back))
    errors = abs(back - w).max(0) / np.maximum(abs(w).max(0), 1e-37)
    assert errors[5] <= 2.05 * bound and np.delete(errors, 5).max() <= 1.01 * bound


@pytest.mark.parametrize(
    ("shape", "options"),
    [
        ((300, 37), {"bits": 4, "zero_point": True}),
        ((37, 300), {"group_size": None, "transpose_w": True, "offset": True, **HALF}),
        ((5, 600, 7), {"bits": 6, "group_size": 16, "k_axes": (1,), "scale_dtype": jnp.int8}),
        ((300, 300), {"bits": 5, "group_size": 96, "scale_dtype": jnp.bfloat16}),
    ],
    ids=str,
)
def test_tiles_give_the_arrays_of_one_piece(rng, shape, options):
    w, layout = normal(rng, *shape), abstract(shape, **options)._whole
    assert w.size > quantize_module._WHOLE

    def both(w):
        whole = quantize_module._Tiling.of(layout, True).round(w, "zero_point" in options)
        return bfc.quantize(w, **options)._packed, whole

    assert_same_bits(*run(both, w))


@pytest.mark.parametrize(
    ("shape", "dtype", "options"),
    [
        ((2048, 2048), jnp.bfloat16, {"bits": 4, "group_size": 16, "scale_dtype": jnp.bfloat16}),
        ((16, 1 << 18), jnp.float32, {"group_size": None, "transpose_w": True}),
        ((32, 512, 256), jnp.bfloat16, {"zero_point": True}),
    ],
    ids=str,
)
def test_quantize_needs_little_memory(shape, dtype, options):
    quantize = functools.partial(bfc.quantize, **options)
    w = jax.ShapeDtypeStruct(shape, dtype)
    compiled = jax.jit(jax.vmap(quantize) if len(shape) == 3 else quantize).lower(w).compile()
    assert compiled.memory_analysis().temp_size_in_bytes <= w.size * w.dtype.itemsize / 4


@pytest.mark.parametrize(
    ("options", "bits"),
    [
        ({"bits": 4, **HALF}, 4.5),
        ({"bits": 6, "group_size": 16, "scale_dtype": jnp.int8}, 6.5625),
        ({"bits": 4, "group_size": 128, "zero_point": True, "scale_dtype": jnp.bfloat16}, 4.1875),
    ],
    ids=str,
)
def test_bits_per_weight(options, bits):
    assert bits < abstract((4096, 1024), **options).bits_per_weight < bits + 0.04


@pytest.mark.parametrize("options", [{"bits": 4}, {"zero_point": True}, {"bits": 5, **HALF}])
def test_the_largest_float16_stays_finite(rng, options):
    w = (rng.choice([-65504, 65504, 1], (64, 8))).astype(np.float16)
    q = run(functools.partial(bfc.quantize, transpose_w=True, **options), w.T)
    for back in run(lambda q: (q.dequantize(q.dtype), q.take(np.arange(8), q.dtype)), q):
        np.testing.assert_allclose(back.T.astype(float), w, atol=65504 / 7)


def test_summed_axes_anywhere(rng):
    w, x = normal(rng, 3, 40, 5, 2), normal(rng, 4, 40, 2)

    def results(w, x):
        q = bfc.quantize(w, k_axes=(-1, 1))
        plain = bfc.quantize(w.transpose(1, 3, 0, 2), w_num_col_dims=2)
        ours = q.dequantize(), q.take(np.array([2, 0])), bfc.fc(x, q, x_num_col_dims=1)
        back = plain.dequantize().transpose(2, 0, 3, 1)
        return ours, (back, back[np.array([2, 0])], bfc.fc(x, plain, x_num_col_dims=1))

    for ours, expected in zip(*run(results, w, x), strict=True):
        np.testing.assert_allclose(ours, expected, rtol=1e-5, atol=1e-5, strict=True)


@pytest.mark.parametrize("options", [{}, HALF])
def test_transpose_and_reshape_move_no_data(rng, options):
    q = run(functools.partial(bfc.quantize, **options), normal(rng, 64, 24))
    views = [q.T, q.reshape(2, 32, -1), q.reshape((64, 1, 4, 6)), q.T.reshape(3, 8, 64), q.T.T]
    assert all(jax.tree.leaves(v)[-1] is jax.tree.leaves(q)[-1] for v in (q.T, q.T.T))
    w, *got = run(lambda qs: [q.dequantize() for q in qs], [q, *views])
    expected = [w.T, w.reshape(2, 32, 24), w.reshape(64, 1, 4, 6), w.T.reshape(3, 8, 64), w]
    assert_same_bits(got, expected)
    for view in views:
        assert jax.tree.structure(QuantizedWeights.from_dict(view.to_dict())) == (
            jax.tree.structure(view)
        )
    for shape in [(32, 48), (24, 64), (-1,), (128, 12), (1, 1536)]:
        with pytest.raises(ValueError, match="would mix the summed axes"):
            q.reshape(shape)
    with pytest.raises(ValueError, match="as many weights"):
        q.reshape(5, 5)
    with pytest.raises(ValueError, match="one matrix of rank 2"):
        _ = views[1].T


def test_a_stack_is_reshaped_apart_from_its_matrices():
    stack = jax.eval_shape(jax.vmap(bfc.quantize), jax.ShapeDtypeStruct((6, 64, 24), jnp.float32))
    reshaped = jax.eval_shape(lambda q: q.reshape(2, 3, 64, 4, 6), stack)
    assert (reshaped.shape, reshaped._stack_shape) == ((2, 3, 64, 4, 6), (2, 3))
    with pytest.raises(ValueError, match="would mix"):
        stack.reshape(6 * 64, 24)


@pytest.mark.parametrize("traced", [False, True])
def test_from_arrays_loses_nothing(rng, traced):
    codes, zeros = (rng.integers(0, 16, shape, np.uint8) for shape in [(64, 3), (2, 3)])
    scale, offset = (normal(rng, 2, 3, dtype=np.float16).astype(np.float32) for _ in range(2))
    powers, table = 2.0 ** rng.integers(-100, 100, (4, 3)), rng.integers(-128, 128, 16)
    step, shift, wide = scale.repeat(32, 0), offset.repeat(32, 0), codes.astype(np.float32)
    cases = [
        ({"zero_point": zeros}, (wide - zeros.repeat(32, 0)) * step),
        ({"zero_point": zeros, **HALF}, (wide - zeros.repeat(32, 0)) * step),
        ({}, wide * step),
        ({"qvalue": codes * 17, "bits": 8}, wide * 17 * step),
        ({"offset": offset, **HALF}, wide * step + shift),
        (
            {"qvalue": codes.astype(int) - 16, "bits": 5, "offset": offset},
            (wide - 16) * step + shift,
        ),
        (
            {"scale": powers, "table": table, "scale_dtype": jnp.float8_e8m0fnu},
            table[codes] * powers.repeat(16, 0),
        ),
    ]
    calls = [{"qvalue": codes, "scale": scale, "bits": 4} | options for options, _ in cases]
    names = ("qvalue", "scale", "zero_point", "offset")
    arrays = [{name: c[name] for name in names if name in c} for c in calls]

    def load(given):
        pairs = zip(calls, given if traced else arrays, strict=True)
        return [QuantizedWeights.from_arrays(**c | a).dequantize() for c, a in pairs]

    for got, (_, expected) in zip(run(load, arrays), cases, strict=True):
        np.testing.assert_array_equal(got, expected.astype(np.float32))


@pytest.mark.parametrize("dtype", [jnp.float16, jnp.bfloat16, jnp.float8_e8m0fnu])
def test_a_scale_that_would_be_rounded(dtype):
    def load(scale):
        return QuantizedWeights.from_arrays(np.ones((32, 2), int), scale, bits=4, scale_dtype=dtype)

    scale = np.array([[0.5, 0.1]], np.float32)
    with pytest.raises(ValueError, match=r"scale holds 0\.1, which scale_dtype=\w+ cannot hold"):
        load(scale)
    np.testing.assert_array_equal(run(lambda s: load(s).dequantize(), scale)[0], [0.5, np.nan])


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"table": "normal"}, ValueError, r"bits, with a table, must be one of \(4,\); got 8"),
        ({"table": "nf4", "bits": 4}, ValueError, "table must be .*NF4"),
        ({"table": np.linspace(-1, 1, 16), "bits": 4}, ValueError, "table must be .*NF4"),
        ({"table": range(1, 17), "bits": 4}, ValueError, "table must hold values of both signs"),
        ({"table": [200] * 16, "bits": 4}, ValueError, "table must be .*from 200 to 200"),
        ({"table": "normal", "bits": 4, "zero_point": True}, ValueError, "zero_point cannot"),
        ({"offset": True, "zero_point": True}, ValueError, "zero_point cannot be combined"),
        ({"offset": 0.5}, TypeError, "offset must be True or False"),
        ({"offset": True, "scale_dtype": jnp.float8_e8m0fnu}, ValueError, "an offset is stored"),
        ({"scale_dtype": np.float64}, ValueError, "scale_dtype must be float32"),
        ({"scale_dtype": "half a float"}, TypeError, "scale_dtype must be a dtype"),
        ({"scale_dtype": np.int8, "group_size": 96}, ValueError, "int8 scales need"),
        ({"scale_dtype": np.int8, "group_size": None}, ValueError, "int8 scales need"),
        ({"k_axes": (0, 1)}, ValueError, "k_axes must name some axes"),
        ({"k_axes": ()}, ValueError, "k_axes must name some axes"),
        ({"k_axes": (2,)}, ValueError, r"each of k_axes must lie in \[-2, 1\]"),
        ({"k_axes": (1,), "transpose_w": True}, ValueError, "k_axes replaces transpose_w"),
    ],
)
def test_bad_options(options, error, message):
    with pytest.raises(error, match=f"^quantize: {message}"):
        bfc.quantize(np.eye(2), **options)


def test_weights_are_no_array():
    q, x = abstract((64, 16)), np.ones((1, 64), np.float32)
    for use in [lambda: x @ q, lambda: jnp.asarray(x) @ q, lambda: q[0], lambda: q.astype(float)]:
        with pytest.raises(TypeError, match="as_arrays=True"):
            use()

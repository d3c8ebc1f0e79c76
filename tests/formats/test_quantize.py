"""`quantize`, and what `QuantizedWeights` can tell and give back."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
from helpers import assert_same_bits, call, normal, ops_for, results_of, run

import jax_biasfc as bfc

FORMATS = [{"bits": bits, "zero_point": zero} for bits in (8, 4) for zero in (False, True)]


def quantized(w, **options):
    return run(functools.partial(bfc.quantize, **options), w)


def abstract(shape, dtype=jnp.float32, **options):
    quantize = functools.partial(bfc.quantize, **options)
    return jax.eval_shape(quantize, jax.ShapeDtypeStruct(shape, dtype))


def assert_within_half_a_step(w, restored, bits=8, zero_point=False, group_size=32):
    for start in range(0, len(w), group_size):
        group, back = (a[start : start + group_size].astype(np.float64) for a in (w, restored))
        low, high = group.min(0, initial=0), group.max(0, initial=0)
        step = (
            (high - low) / (2**bits - 1)
            if zero_point
            else abs(group).max(0) / (2 ** (bits - 1) - 1)
        )
        assert np.all(abs(back - group) <= 0.5001 * step)


@pytest.mark.parametrize("options", FORMATS, ids=str)
def test_error_is_half_a_step_at_any_magnitude(rng, options):
    w = normal(rng, 100, 21)
    w[:, :4] *= np.array([1e-20, 1e20, 1e-30, 5e37], np.float32)
    w[:, 4], w[:, 5], w[:, 6] = 5 + w[:, 4] / 9, -abs(w[:, 5]), 0.3
    w[32:64, 7] = w[:, 8] = 0
    restored = bfc.quantize(w, **options).dequantize()
    assert_within_half_a_step(w, np.asarray(restored), **options)
    np.testing.assert_array_equal(np.asarray(restored)[w == 0], 0)


@pytest.mark.parametrize("group_size", [64, 96, 1024, None])
def test_groups_run_along_k(rng, group_size):
    size = min(group_size or 200, 200)
    w = normal(rng, 200, 3) * (100.0 ** (np.arange(200) // size))[:, None].astype(np.float32)
    stored = quantized(w, group_size=group_size).to_dict()
    assert stored["scale_v3"].shape == (1, -(-200 // size), 64)
    assert_within_half_a_step(w, oracle.unpack(stored), group_size=size)


def test_layouts_pack_the_same_matrix(rng):
    w = normal(rng, 70, 20)
    plain = quantized(w, bits=4)
    for same, options in [
        (w.T, {"transpose_w": True}),
        (w.reshape(7, 10, 4, 5), {"w_num_col_dims": 2}),
        (w.T.reshape(20, 7, 10), {"transpose_w": True}),
    ]:
        q = quantized(same, bits=4, **options)
        assert (q.shape, q.ndim) == (same.shape, same.ndim)
        assert_same_bits(jax.tree.leaves(q), jax.tree.leaves(plain))
        assert_same_bits(run(lambda q: q.dequantize(), q), oracle.unpack(q.to_dict()))


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16, jnp.float8_e4m3fn, jnp.float64])
def test_weights_of_any_float_type(rng, dtype):
    w = normal(rng, 32, 3, dtype=dtype)
    with jax.enable_x64(dtype == jnp.float64):
        q = quantized(w, zero_point=True)
        wide, narrow = run(lambda q: (q.dequantize(), q.dequantize(dtype)), q)
    assert (q.dtype, wide.dtype) == (dtype, jnp.float32)
    assert_within_half_a_step(w, wide, zero_point=True)
    assert_same_bits(narrow, wide.astype(dtype))


@pytest.mark.parametrize("shape", [(0, 3), (5, 0)])
@pytest.mark.parametrize("group_size", [32, None])
def test_empty(shape, group_size):
    q = quantized(np.zeros(shape, np.float32), group_size=group_size, zero_point=True)
    assert run(lambda q: q.dequantize(), q).shape == shape


@pytest.mark.parametrize("options", [*FORMATS[1:3], {"quantize_activations": True}], ids=str)
def test_weights_that_are_not_finite_never_give_finite_results(rng, options):
    w, x = normal(rng, 64, 5), normal(rng, 12, 64)
    w[0, 0], w[63, 1], w[40, 2], x[0] = np.nan, np.inf, -np.inf, 0
    q = quantized(w, **options)
    for name in ("native", "reference"):
        for _, y, message in results_of(ops_for(name), [call("fc", x[:2], q), call("fc", x, q)]):
            assert np.isnan(y[:, :3]).all() and np.isfinite(y[:, 3:]).all(), message


@pytest.mark.parametrize("rounds_x", [False, True])
def test_products_of_very_small_and_large_weights(ops, rng, rounds_x):
    sizes = np.array([1e-20, 1, 1e20], np.float32)
    q = oracle.pack(
        rng.integers(-8, 8, (64, 3)), np.tile(sizes, (2, 1)), np.ones((2, 3)),
        bits=4, group_size=32, quantize_activations=rounds_x,
    )  # fmt: skip
    only = call("fc", normal(rng, 2, 64), bfc.QuantizedWeights.from_dict(q))
    for _, y, message in results_of(ops, [only]):
        oracle.fc(*only.args).check(y, message)


@pytest.mark.parametrize(
    ("options", "bits_per_weight"), list(zip(FORMATS, [9, 9.25, 5, 5.25], strict=True)), ids=str
)
def test_bits_per_weight(options, bits_per_weight):
    assert 0 <= abstract((4096, 1024), **options).bits_per_weight - bits_per_weight < 0.04


def test_vmap_gives_a_stack(rng):
    ws, quantize = normal(rng, 40, 3, 9), functools.partial(bfc.quantize, bits=4, zero_point=True)
    stack, last = run(lambda ws: (jax.vmap(quantize, 1)(ws), quantize(ws[:, 2])), ws)
    assert stack.shape == (3, 40, 9)
    assert stack.nbytes == 3 * last.nbytes
    assert_same_bits(jax.tree.map(lambda leaf: leaf[2], stack), last)
    assert_same_bits(run(lambda q: q.dequantize(), stack), oracle.unpack(stack.to_dict()))


def test_no_gradient_reaches_the_weights(rng):
    gradient = run(jax.grad(lambda w: bfc.quantize(w).dequantize().sum()), normal(rng, 32, 3))
    np.testing.assert_array_equal(gradient, 0)


@pytest.mark.parametrize(
    "layout",
    [
        {"transpose_w": True, "bits": 4, "zero_point": True},
        {"transpose_w": True, "shape": (150, 2, 5, 8), "w_num_col_dims": 2, "group_size": None},
        {},
    ],
    ids=str,
)
def test_take(rng, layout):
    q = oracle.random_quantized(rng, 40, 300, **layout)
    all_ids = [3, np.array([[0, -1], [17, 17]]), np.array([-2, 39], np.int8), np.zeros(0, int)]
    all_ids += [np.array([999, -999]), np.array([255], np.uint8)]

    def both(q, all_ids):
        w = q.dequantize(jnp.bfloat16)
        return [(q.take(ids, jnp.bfloat16), w[jnp.int32(ids)]) for ids in all_ids]

    for taken, expected in run(both, q, all_ids):
        assert_same_bits(taken, expected)


def test_take_from_a_list_and_from_a_stack(rng):
    layers = [oracle.random_quantized(rng, 9, 5, transpose_w=True) for _ in range(2)]
    stack, w = jax.tree.map(lambda *a: np.stack(a), *layers), oracle.unpack(layers[1].to_dict())
    assert_same_bits(run(lambda q: q.take([4, 0]), layers[1]), w[[4, 0]])
    assert_same_bits(stack.take(-1), w)
    with pytest.raises(TypeError, match="take: ids must be integers; got float32"):
        stack.take(1.0)


def test_repr():
    assert repr(abstract((64, 16))) == (
        "QuantizedWeights(shape=(64, 16), dtype=float32, bits=8, group_size=32, nbytes=1156)"
    )
    q = abstract(
        (4, 4, 64), jnp.bfloat16, bits=4, group_size=None, zero_point=True, transpose_w=True,
        w_num_col_dims=2, quantize_activations=True,
    )  # fmt: skip
    assert repr(q) == (
        "QuantizedWeights(shape=(4, 4, 64), dtype=bfloat16, bits=4, group_size=None, "
        "zero_point=True, transpose_w=True, w_num_col_dims=2, quantize_activations=True, "
        "nbytes=594)"
    )


@pytest.mark.parametrize(
    "leaf",
    [lambda a: 0, lambda a: a.shape, lambda a: np.zeros(a.shape), lambda a: np.zeros((1, 1, 1))],
)
def test_repr_of_any_leaves(leaf):
    assert repr(jax.tree.map(leaf, abstract((64, 16)))).startswith(
        "QuantizedWeights(shape=(64, 16)"
    )


def test_codes_that_were_cast_are_refused(rng):
    cast = jax.tree.map(lambda a: np.asarray(a, np.float32), oracle.random_quantized(rng, 32, 3))
    with pytest.raises(ValueError, match=r"tag_v3 as uint8\[2, 1, 1\]; got float32"):
        bfc.fc(normal(rng, 32), cast)


@pytest.mark.parametrize(
    ("w", "options", "error", "message"),
    [
        (np.eye(2), {"bits": 2}, ValueError, r"bits must be one of \(4, 5, 6, 8\); got 2"),
        (np.eye(2), {"bits": 4.0}, TypeError, "bits must be an integer"),
        (np.eye(2), {"group_size": 48}, ValueError, "group_size .*multiple of 32.*got 48"),
        (np.eye(2), {"group_size": -32}, ValueError, "group_size .*None.*got -32"),
        (np.eye(2), {"w_num_col_dims": 2}, ValueError, "w_num_col_dims"),
        (np.eye(2), {"zero_point": np.zeros(2)}, TypeError, "zero_point must be True or False"),
        (np.ones(2), {}, ValueError, "w must have rank 2"),
        (np.eye(2, dtype=np.int8), {}, TypeError, "w must hold real floats; got int8.*from_arrays"),
        (np.eye(2) * 1j, {}, TypeError, "w must hold real floats"),
    ],
)
def test_bad_arguments(w, options, error, message):
    with pytest.raises(error, match=f"^quantize: {message}"):
        bfc.quantize(w, **options)

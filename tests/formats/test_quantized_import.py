"""`QuantizedWeights.from_arrays`."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
from helpers import assert_same_bits, normal, run

from jax_biasfc import QuantizedWeights


@pytest.mark.parametrize(
    ("shape", "tile", "options", "group_size"),
    [
        ((128, 20), (32, 1), {"bits": 4}, 32),
        ((128, 20), (64, 1), {"bits": 8, "group_size": 64}, 64),
        ((70, 20), (32, 1), {"bits": 8, "group_size": 32}, 32),
        ((70, 20), (70, 1), {"bits": 4}, None),
        ((70, 20), (70, 20), {"bits": 8}, None),
        ((64, 20), (32, 5), {"bits": 8}, 32),
        ((20, 128), (1, 64), {"bits": 4, "transpose_w": True}, 64),
        ((64, 4, 5), (32, 4, 1), {"bits": 4}, 32),
        ((4, 64, 5), (1, 64, 1), {"bits": 8, "w_num_col_dims": 2}, 64),
        ((4, 64, 5), (4, 32, 1), {"bits": 8, "w_num_col_dims": 2}, 32),
        ((5, 4, 16), (1, 2, 16), {"bits": 8, "transpose_w": True}, 32),
    ],
    ids=str,
)
def test_loses_nothing(rng, shape, tile, options, group_size):
    limit = 2 ** (options["bits"] - 1)
    scale = normal(rng, *(-(-size // t) for size, t in zip(shape, tile, strict=True)))
    qvalue, zero_point = (rng.integers(-limit, limit, s) for s in (shape, scale.shape))
    q = run(functools.partial(QuantizedWeights.from_arrays, **options), qvalue, scale, zero_point)
    of_weight = np.ix_(*(np.arange(size) // t for size, t in zip(shape, tile, strict=True)))
    expected = (qvalue - zero_point[of_weight]).astype(np.float32) * scale[of_weight]
    assert q.group_size == group_size
    assert_same_bits(oracle.unpack(q.to_dict()), expected)


def test_narrow_types_as_qwix_stores_them(rng):
    qvalue, scale = rng.integers(-8, 8, (64, 3)), normal(rng, 2, 3, dtype=jnp.bfloat16)
    q = QuantizedWeights.from_arrays(
        jnp.asarray(qvalue.astype(jnp.int4)), scale, bits=4, dtype=jnp.bfloat16
    )
    assert (q.dtype, q.bits) == (jnp.bfloat16, 4)
    np.testing.assert_array_equal(
        oracle.unpack(q.to_dict()), qvalue * oracle.wide(scale).repeat(32, 0)
    )


def test_traced_values_out_of_range_give_nan():
    qvalues = np.array([7, 8, -9]).reshape(3, 1, 1)
    load = functools.partial(QuantizedWeights.from_arrays, scale=np.ones((1, 1)), bits=4)
    weights = run(lambda qvalues: jax.vmap(load)(qvalues).dequantize(), qvalues)
    np.testing.assert_array_equal(weights.ravel(), [7, np.nan, np.nan])


CODES, SCALE = np.zeros((64, 3), np.int8), np.ones((2, 3), np.float32)


@pytest.mark.parametrize(
    ("args", "options", "error", "message"),
    [
        ((CODES + 8, SCALE), {}, ValueError, r"qvalue must lie in \[-8, 7\].*such as uint8"),
        ((CODES - 9, SCALE), {}, ValueError, "qvalue must lie in"),
        ((CODES + np.int64(2**32), SCALE), {}, ValueError, "qvalue must lie in"),
        ((CODES.astype("u1") + 16, SCALE), {}, ValueError, r"\[0, 15\]"),
        ((CODES, SCALE, CODES[:2] + 8), {}, ValueError, "zero_point must lie in"),
        ((CODES, SCALE, CODES[:1]), {}, ValueError, "zero_point must have scale's shape"),
        ((CODES, SCALE, SCALE), {}, TypeError, "zero_point must hold integers"),
        ((CODES * 1.0, SCALE), {}, TypeError, "qvalue must hold integers"),
        ((CODES, CODES[:2]), {}, TypeError, "scale must hold floats"),
        ((CODES, SCALE[0]), {}, ValueError, "same rank"),
        ((CODES, SCALE[:, :2]), {}, ValueError, "must divide"),
        ((CODES, np.ones((8, 3))), {}, ValueError, "multiple of 32"),
        ((CODES[:50], SCALE), {}, ValueError, "pass group_size"),
        ((CODES, SCALE), {"transpose_w": True}, ValueError, "does not fit"),
        ((CODES, SCALE), {"group_size": 64}, ValueError, "group_size=64 needs 1 groups"),
        ((CODES, SCALE), {"bits": 3}, ValueError, "bits"),
        ((CODES, SCALE), {"dtype": np.int8}, TypeError, "dtype must be a real float"),
    ],
)
def test_bad_arguments(args, options, error, message):
    with pytest.raises(error, match=f"^QuantizedWeights.from_arrays: .*{message}"):
        QuantizedWeights.from_arrays(*args, **{"bits": 4} | options)

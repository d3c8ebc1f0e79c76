"""Rounding a model on the host gives the bytes that `quantize` gives."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_biasfc as bfc
from jax_biasfc._quantizer import nearest


@pytest.mark.cpu
@pytest.mark.parametrize(
    "options",
    [
        {"bits": 8},
        {"bits": 5, "zero_point": True, "group_size": 64, "scale_dtype": jnp.float32},
        {"bits": 4, "table": "normal", "offset": True, "scale_dtype": jnp.float32},
    ],
    ids=str,
)
def test_the_host_rounds_as_quantize_does(options, monkeypatch, rng):
    w = rng.standard_normal((3, 70, 40), np.float32) * np.logspace(-30, 30, 40, dtype=np.float32)
    w[0, 3, 1], w[1, 69, 2], w[2, 40, 3], w[1, :, 4] = np.nan, np.inf, -np.inf, 0
    fun = functools.partial(bfc.quantize_params, _product, **options)
    expected = jax.jit(fun)(w)  # A tracer goes to `quantize`.
    monkeypatch.setattr(nearest, "_on_device", None)
    monkeypatch.setattr(nearest, "_TILE", 1 << 12)  # so that runs begin and end inside matrices
    q = fun(w)
    is_finite = np.isfinite(expected.dequantize())
    assert 0.95 < is_finite.mean() < 1
    jax.tree.map(np.testing.assert_array_equal, q, expected)


def _product(w):
    return jnp.einsum("ek,ekn->en", jnp.ones(w.shape[:2]), w)

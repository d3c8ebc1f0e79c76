"""Products whose two sides are both bfloat16, or that ask to be rounded to it."""

import functools

import helpers
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import call, check, compile_quickly, kernels_in, normal, on_each_instruction_set
from jax import lax

import jax_biasfc as bfc

BF16 = jnp.bfloat16
ALGORITHM = lax.DotAlgorithmPreset.BF16_BF16_F32


def results(fun, *args):
    """What `fun` gives on each instruction set. It must call the dense kernel."""
    compiled = compile_quickly(jax.jit(fun).lower(*args))
    assert set(kernels_in(compiled)) == {"dense"}
    return on_each_instruction_set(compiled, *args)


def exact(x, w, dtype):
    return x.astype(dtype).astype(np.float64) @ w.astype(dtype).astype(np.float64)


def test_each_kernel_with_an_odd_depth():
    rng, calls = np.random.default_rng(0), []
    for rows in (1, 7, 17, 70):
        x, w = normal(rng, rows, 259, dtype=BF16), normal(rng, 259, 263, dtype=BF16)
        calls.append(call("fc", x, w, preferred_element_type=jnp.float32))
        calls.append(call("fc", x, w.T, transpose_w=True, returns=BF16))
    check(helpers.ops_for("native"), calls)


@pytest.mark.cpu
def test_only_the_bf16_set_multiplies_pairs():
    """vdpbf16ps adds the second of a pair first, and these sums tell which came first."""
    x, w = np.ones((70, 32), BF16), np.zeros((32, 128), BF16)
    w[:4] = np.array([2**24, 0, -(2**24), 1])[:, None]
    fc = functools.partial(bfc.fc, preferred_element_type=jnp.float32, implementation="native")
    for name, y in results(fc, x, w).items():
        assert (y == (name != "avx512bf16")).all(), name


@pytest.mark.cpu
@pytest.mark.parametrize(
    ("rows", "weights", "precision", "multiplied_as"),
    [
        (1, BF16, ALGORITHM, BF16),
        (65, np.float32, "BF16_BF16_F32", BF16),
        (64, np.float32, ALGORITHM, np.float32),
        (65, BF16, None, np.float32),
        (65, BF16, "bfloat16", np.float32),
    ],
)
def test_x_is_rounded_only_for_the_algorithm(rows, weights, precision, multiplied_as):
    rng = np.random.default_rng(0)
    x, w = normal(rng, rows, 96), normal(rng, 96, 40, dtype=weights)
    fc = functools.partial(bfc.fc, precision=precision, implementation="native")
    for name, y in results(fc, x, w).items():
        assert y.dtype == np.float32
        np.testing.assert_allclose(y, exact(x, w, multiplied_as), atol=1e-4, err_msg=name)


@pytest.mark.cpu
def test_accelerate_follows_the_algorithm():
    def fun(x, w):
        return jnp.dot(x, w.astype(x.dtype), precision=ALGORITHM)

    rng = np.random.default_rng(0)
    x, w = normal(rng, 3, 256), normal(rng, 256, 256, dtype=BF16)
    for name, y in results(bfc.accelerate(fun), x, w).items():
        np.testing.assert_allclose(y, exact(x, w, BF16), atol=1e-4, err_msg=name)

    def gradient(f):
        return helpers.run(jax.grad(lambda x: jnp.sum(f(x, w) ** 2)), x)

    got, expected = gradient(bfc.accelerate(fun)), gradient(fun)
    np.testing.assert_allclose(got, expected, atol=2**-7 * np.abs(expected).max())
    (row,) = bfc.explain(fun, x, w.astype(np.float32))
    assert not row.native and "algorithm" in row.reason

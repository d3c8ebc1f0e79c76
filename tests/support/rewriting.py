"""What the tests of `accelerate` and of the model layers share."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import compile_quickly, kernels_in

import jax_biasfc as bfc


@pytest.fixture(autouse=True)
def compiled_quickly(standard_promotion):
    """For tests that compile hundreds of tiny programs, and never care how fast they run."""
    before = jax.config.read("jax_disable_most_optimizations")
    jax.config.update("jax_disable_most_optimizations", True)
    yield
    jax.config.update("jax_disable_most_optimizations", before)


def normal(*shape, dtype=jnp.float32, seed=0):
    values = np.random.default_rng([seed, *shape]).normal(size=shape) / np.sqrt(shape[-1])
    return jax.device_put(values.astype(np.float32).astype(dtype))


def assert_close(actual, expected):
    """Same structure and types, and values within a few roundings of the largest one."""
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    for got, want in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        assert (got.shape, got.dtype) == (want.shape, want.dtype)
        exact = not jnp.issubdtype(want.dtype, jnp.inexact)
        steps = 0 if exact else float(jnp.finfo(want.dtype).eps) * (3 if want.itemsize < 4 else 40)
        got, want = np.asarray(got).astype(complex), np.asarray(want).astype(complex)
        largest = np.abs(want[np.isfinite(want)]).max(initial=0)
        np.testing.assert_allclose(got, want, rtol=0, atol=steps * largest)


def run_native(fun, *args):
    """`jit(fun)(*args)`, which must call a kernel."""
    compiled = compile_quickly(jax.jit(fun).lower(*args))
    assert kernels_in(compiled)
    return compiled(*args)


def assert_same(fun, *args, under=lambda f: f):
    """`accelerate(fun)` calls a kernel and agrees with `fun`, under a transformation."""
    expected = compile_quickly(jax.jit(under(fun)).lower(*args))(*args)
    assert_close(run_native(under(bfc.accelerate(fun)), *args), expected)


def absorbed(fun, *args):
    """For each product, what it absorbed, or `None` if it was left to XLA."""
    return [set(row.absorbed) if row.native else None for row in bfc.explain(fun, *args)]

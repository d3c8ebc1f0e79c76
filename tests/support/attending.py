"""For tests of attention: compiles a program, and holds it against JAX's own result."""

import jax
import jax.numpy as jnp
import numpy as np
from helpers import compile_quickly, kernels_in

import jax_biasfc as bfc


def arrays(*shapes, dtype=jnp.float32):
    rng = np.random.default_rng(len(shapes))
    return [rng.standard_normal(shape).astype(np.float32).astype(dtype) for shape in shapes]


def compiled(fun, *args, **options):
    return compile_quickly(jax.jit(bfc.accelerate(fun), **options).lower(*args))


def assert_agree(actual, expected, tolerance=None):
    """Within some roundings of the largest entry, with NaN in the same places."""
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    for got, want in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        assert (got.shape, got.dtype) == (want.shape, want.dtype)
        share = tolerance or (1e-5 if want.dtype.itemsize >= 4 else 4e-2)
        got, want = (np.asarray(a).astype(np.float64) for a in (got, want))
        largest = np.abs(want[np.isfinite(want)]).max(initial=1e-2)
        np.testing.assert_allclose(got, want, rtol=0, atol=share * largest)


def check(fun, *args, forward=1, backward=0, tolerance=None):
    """`accelerate(fun)` has so many of attention's kernels, and gives what `fun` gives."""
    program = compiled(fun, *args)
    kernels = kernels_in(program)
    counts = kernels.count("attention"), kernels.count("attention_gradient")
    assert counts == (forward, backward), counts
    expected = compile_quickly(jax.jit(fun).lower(*args))(*args)
    assert_agree(program(*args), expected, tolerance)
    return program


def with_gradients(fun, count=3):
    """Also returns the gradients of the first arguments, for a cotangent with no pattern."""

    def both(*args):
        out, back = jax.vjp(lambda *first: fun(*first, *args[count:]), *args[:count])
        return out, back(arrays(out.shape, dtype=out.dtype)[0])

    return both

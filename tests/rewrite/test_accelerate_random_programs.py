"""Random programs give the same results through `accelerate`, under the real policy."""

import functools
import random

import hypothesis
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import compile_quickly, kernels_in
from hypothesis import strategies
from jax import lax
from rewriting import normal

import jax_biasfc as bfc

pytestmark = pytest.mark.cpu
WIDTH, LAYERS = 256, 2
ROWS, SCALE = np.array([3, 200]), np.full((1, WIDTH), 1.003 / 256, np.float32)


def rounded(array):
    return array.astype(jnp.bfloat16).astype(jnp.float32)


def codes(w):
    return (w * 256).astype(jnp.int8)


# Ways to spell a matrix, given one. Every program is linear in `x`, so that it can be transposed.
MATRICES = [
    lambda w: w,
    lambda w: w.T,
    lambda w: w.astype(jnp.float32),
    lambda w: w.astype(jnp.float32).T,
    lambda w: w.reshape(4, 64, WIDTH).swapaxes(0, 1).reshape(WIDTH, WIDTH),
    lambda w: lax.stop_gradient(w.astype(jnp.float32)),
    # JAX has no derivative of `apply`, and one through a rounding would differ in its last bit.
    lambda w: lax.stop_gradient(w).at[ROWS].apply(jnp.negative),
    lambda w: lax.stop_gradient(w).at[ROWS].max(0),
    lambda w: rounded(lax.stop_gradient(w)),
    lambda w: codes(w) * rounded(jnp.asarray(SCALE)),
    lambda w: rounded(codes(w) * SCALE),
]
PRODUCTS = [
    lambda h, w: h @ w,
    lambda h, w: (w @ h.T).T,
    lambda h, w: jnp.einsum("mk,hkd->mhd", h, w.reshape(2, WIDTH, -1)).reshape(h.shape),
    lambda h, w: jnp.einsum("mhd,hdn->mn", h.reshape(-1, 4, 64), w.reshape(4, 64, WIDTH)),
    lambda h, w: jnp.concatenate([h @ part for part in jnp.split(w, [64], axis=1)], axis=1),
    lambda h, w: jnp.concatenate([h @ w[:192].T, h[:, :64]], axis=1),
    lambda h, w: bfc.fc(h, w, preferred_element_type=jnp.float32),
]


def block(rng, depth):
    """A random function `(h, w, stack) -> h`, where `w` is a matrix."""
    kind = rng.choice(["scan", "loop", "cond", "checkpoint", "jit", "custom", "pair", "pick"])
    if depth == 0:
        spell, product = rng.choice(MATRICES), rng.choice(PRODUCTS)
        return lambda h, w, stack: product(h, spell(w))
    inner, other, spell = block(rng, depth - 1), block(rng, 0), rng.choice(MATRICES)
    cast, index = rng.choice([jnp.float32, None]), rng.randrange(LAYERS)

    def run(h, w, stack):
        w, stack = spell(w), stack.astype(cast or stack.dtype)
        match kind:
            case "scan":
                return lax.scan(lambda h, w: (inner(h, w, stack), None), h, stack, reverse=index)[0]
            case "loop":
                return lax.scan(lambda h, _: (inner(h, w, stack), None), h, length=3)[0]
            case "cond":
                return lax.cond(jnp.asarray(index) > 0, inner, other, h, w, stack)
            case "checkpoint":
                return jax.checkpoint(inner)(h, w, stack)
            case "jit":
                return jax.jit(inner)(h, w, stack)
            case "custom":
                ruled = jax.custom_jvp(other)
                ruled.defjvp(lambda p, t: (other(*p), 2 * jax.jvp(other, p, t)[1]))
                return ruled(inner(h, w, stack), w, stack)
            case "pair":
                return inner(h, w, stack) + other(h, w, stack)
        return inner(h, stack[index], stack)

    return run


def transformed(f, x, w, stack):
    def of_x(x, **options):
        return f(x, w, stack, **options)

    return {
        "jit": of_x(x),
        "vmap": jax.vmap(functools.partial(of_x, axis="pair"), axis_name="pair")(
            jnp.stack([x, -2 * x])
        ),
        "grad": jax.grad(lambda *a: jnp.sin(f(*a)).sum(), (0, 1, 2))(x, w, stack),
        "jvp": jax.jvp(f, (x, w, stack), (x[::-1], w.T, stack[::-1]))[1],
        "linear_transpose": jax.linear_transpose(of_x, x)(x),
    }


# Each example compiles ten programs.
@hypothesis.settings(max_examples=max(hypothesis.settings().max_examples // 5, 3))
@hypothesis.given(seed=strategies.integers(0, 2**32))
def test_random_programs(seed):
    rng = random.Random(seed)
    body, last = block(rng, rng.choice([1, 2, 2])), rng.choice([jnp.float16, jnp.bfloat16])
    types = [rng.choice([jnp.float32, jnp.bfloat16, jnp.float16]) for _ in range(2)]
    args = (
        normal(rng.choice([1, 3, 20]), WIDTH),
        normal(WIDTH, WIDTH, dtype=types[0]),
        normal(LAYERS, WIDTH, WIDTH, dtype=types[1]),
    )
    output = normal(WIDTH, WIDTH, dtype=last, seed=1)

    def program(x, w, stack, axis=None):
        h = body(x, w, stack)
        return (lax.ppermute(h, axis, [(0, 1), (1, 0)]) if axis else h) @ output

    with jax.numpy_dtype_promotion("standard"):
        plain, ours = (
            compile_quickly(jax.jit(transformed, static_argnums=0).lower(f, *args))
            for f in (program, bfc.accelerate(program))
        )
    assert kernels_in(ours)
    expected = jax.tree.leaves(plain(*args))
    for (path, got), want in zip(jax.tree.leaves_with_path(ours(*args)), expected, strict=True):
        assert (got.shape, got.dtype) == (want.shape, want.dtype), path
        tolerance = 4 * float(jnp.finfo(want.dtype).eps) if want.itemsize < 4 else 2e-5
        got, want = np.asarray(got, np.float64), np.asarray(want, np.float64)
        np.testing.assert_allclose(got, want, 0, tolerance * np.abs(want).max(), err_msg=str(path))

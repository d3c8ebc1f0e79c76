"""The values of `bias_add` and `axpy`, and of their gradients."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
from helpers import (
    call,
    check,
    compile_quickly,
    kernels_in,
    normal,
    on_each_instruction_set,
    ops_for,
)

# [N, outer, C, inner] on both sides of a vector, a span of 2048 and a patch of 128 rows.
EDGES = [(2, 3, 17, 1), (1, 1031, 3, 1), (2, 129, 2049, 1), (3, 2, 5, 7), (2, 1, 3, 2051)]


def test_bias_add_axes(ops, rng):
    a = functools.partial(normal, rng)
    x = a(2, 3, 4, 5)
    check(
        ops,
        [
            call("bias_add", x, a(5)),
            call("bias_add", x, a(4, 5)),
            call("bias_add", x, a(2, 3, 4, 5)),
            call("bias_add", x, a(2), axis=0),
            call("bias_add", x, a(3), axis=1, activation="relu"),
            call("bias_add", x, a(3, 4), axis=-3),
            call("bias_add", x, a(3), axis=np.int64(1), in_place=True),
            call("bias_add", x, a(), axis=17),
            call("bias_add", a(), a()),
            call("bias_add", a(2, 1, 5), a(1), axis=1),
            call("bias_add", a(0, 5), a(5)),
            call("bias_add", a(5, 0), a(0)),
        ],
    )


def test_axpy_scale_shapes(ops, rng):
    a = functools.partial(normal, rng)
    x, y = a(2, 3, 4, 5), a(2, 3, 4, 5)
    full_rank = [(2, 3, 1, 1), (2, 1, 1, 5), (1, 3, 1, 1), (1, 1, 1, 5), (1, 1, 1, 1)]
    full_rank += [(2, 1, 4, 1), (1, 3, 1, 5), (2, 3, 4, 5)]
    check(
        ops,
        [
            call("axpy", a(2, 5), x, y),
            call("axpy", a(2, 3), x, y, channel_axis=1, activation="relu"),
            call("axpy", a(2, 4), x, y, channel_axis=-2),
            call("axpy", a(2, 3), a(2, 3), a(2, 3)),
            call("axpy", a(2, 3), a(2, 0, 3), a(2, 0, 3)),
            *(call("axpy", a(*shape), x, y, channel_axis=0) for shape in full_rank),
        ],
    )


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16, jnp.float16, jnp.float64])
def test_tile_edges_forward_and_backward(rng, dtype):
    ops, a = ops_for("native"), functools.partial(normal, rng, dtype=dtype)
    cases = [(a(s[2]), a(s[0], s[2]), a(*s), a(*s)) for s in EDGES]

    def passes(b, scale, x, g):
        biased, bias_vjp = jax.vjp(lambda b: ops.bias_add(x, b, axis=2), b)
        scaled, axpy_vjp = jax.vjp(lambda s, x: ops.axpy(s, x, g, channel_axis=2), scale, x)
        return biased, scaled, *bias_vjp(g), *axpy_vjp(g)

    with jax.enable_x64(dtype == jnp.float64):
        compiled = compile_quickly(jax.jit(lambda cs: [passes(*c) for c in cs]).lower(cases))
        results = on_each_instruction_set(compiled, cases)
    assert kernels_in(compiled) == sorted(
        ["bias_add", "bias_grad", "axpy", "axpy_grad"] * len(cases)
    )
    for i, (b, scale, x, g) in enumerate(cases):
        expected = [
            oracle.bias_add(x, b, axis=2),
            oracle.axpy(scale, x, g, channel_axis=2),
            oracle.einsum("noci->c", g),
            oracle.einsum("noci,noci->nc", g, x),
            oracle.einsum("noci,nc->noci", g, scale),
        ]
        for instruction_set, result in results.items():
            for want, got in zip(expected, result[i], strict=True):
                assert got.dtype == dtype
                want.check(got, f"{x.shape} on {instruction_set}")


def test_in_place_never_changes_values(ops, rng):
    original, b = normal(rng, 40, 30), normal(rng, 30)
    x = jnp.array(original)
    y = ops.bias_add(x, b, in_place=True)
    np.testing.assert_array_equal(y, original + b)
    np.testing.assert_array_equal(x, original)
    used_again = jax.jit(lambda x: ops.bias_add(x, b, in_place=True) - x, donate_argnums=0)
    np.testing.assert_array_equal(used_again(x), original + b - original)

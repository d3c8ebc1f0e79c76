"""Reverse mode."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import check_like_reference, compile_quickly, integers, kernels_in, ops_for, run
from layers import LAYERS, loss, mainly, subsets

import jax_biasfc as bfc


@pytest.mark.parametrize("name", LAYERS)
def test_every_subset(rng, name):
    layer = LAYERS[name]

    def program(ops, *args):
        return {
            str(s): jax.value_and_grad(lambda *args: loss(layer.apply(ops, *args)), s)(*args)
            for s in subsets(layer.differentiable)
        }

    check_like_reference(program, *layer.draw(rng))


@pytest.mark.parametrize("name", mainly("fc", "axpy"))
def test_grad_of_grad(rng, name):
    layer = LAYERS[name]

    def program(ops, *args):
        fun, values = layer.of_floats(ops, args)
        first = jax.grad(lambda values: loss(fun(*values)))
        return jax.grad(lambda values: sum(map(jnp.sum, first(values))))(values)

    check_like_reference(program, *layer.draw(rng))


@pytest.mark.parametrize(
    ("name", "argnums", "backward"),
    [
        ("fc", (0,), ["dense"]),
        ("fc", (1,), ["dense"]),
        ("fc", (2,), ["bias_grad"]),
        ("fc", (0, 1, 2), ["bias_grad", "dense", "dense"]),
        ("fc-quantized", (0,), ["quantized"]),
        ("bias_add", (0, 1), ["bias_grad"]),
        ("axpy", (0, 1, 2), ["axpy_grad"]),
    ],
    ids=str,
)
def test_backward_runs_only_the_kernels_it_needs(rng, name, argnums, backward):
    layer, native = LAYERS[name], ops_for("native")
    args = layer.draw(rng)
    forward = kernels_in(jax.jit(lambda *args: layer.apply(native, *args)).lower(*args))
    gradient = jax.jit(jax.grad(lambda *args: loss(layer.apply(native, *args)), argnums))
    assert kernels_in(compile_quickly(gradient.lower(*args))) == sorted(forward + backward)


def test_weights_that_are_int8_or_used_twice(rng):
    def program(ops, x, w, codes):
        def tied(x, w):
            return loss(ops.fc(ops.fc(ops.fc(x, w), codes), w, transpose_w=True))

        return jax.grad(tied, (0, 1))(x, w)

    check_like_reference(
        program, integers(rng, 2, 3), integers(rng, 3, 4), integers(rng, 4, 4, dtype=np.int8)
    )


def test_unused_result_has_zero_gradients(ops, rng):
    x, w = integers(rng, 2, 3), integers(rng, 3, 4)
    dx, dw = run(jax.grad(lambda x, w: (ops.fc(x, w), x.sum())[1], (0, 1)), x, w)
    np.testing.assert_array_equal(dx, np.ones((2, 3)))
    np.testing.assert_array_equal(dw, np.zeros((3, 4)))


@pytest.mark.parametrize(("m", "k", "n"), [(0, 3, 4), (2, 0, 4), (2, 3, 0)])
def test_empty(ops, m, k, n):
    args = np.ones((m, k), np.float32), np.ones((k, n), np.float32), np.ones(n, np.float32)
    gradients = run(jax.grad(lambda *args: ops.fc(*args).sum(), (0, 1, 2)), *args)
    for gradient, arg, value in zip(gradients, args, (n, m, m), strict=True):
        np.testing.assert_array_equal(gradient, value * arg, strict=True)


def test_without_jit(rng):
    x, w = integers(rng, 2, 3), integers(rng, 3, 4)
    dw = jax.grad(lambda w: bfc.fc(x, w, implementation="native").sum())(w)
    np.testing.assert_array_equal(dw, x.T @ np.ones((2, 4)))

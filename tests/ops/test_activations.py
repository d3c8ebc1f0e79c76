"""Activations equal `jax.nn`'s, in value and derivative."""

import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
from helpers import compile_quickly, on_each_instruction_set, ops_for, run

NAMES = ["relu", "relu6", "gelu", "silu"]
KINKS = [
    -1e-30,
    -0.0,
    0.0,
    1e-30,
    np.nextafter(np.float32(6), 0),
    6,
    np.nextafter(np.float32(6), 7),
]
FAR = [np.nan, np.inf, -np.inf, 88, -88, 100, -100, 1e10, -1e10]


def through_each_op(ops, activation, z):
    """`activation(z)` for a vector, from ops whose sums come to exactly `z`."""
    zeros, ones = jnp.zeros((1, len(z)), z.dtype), jnp.ones((1, len(z)), z.dtype)
    return [
        ops.fc(ones[0, :1], zeros, z, activation=activation),
        ops.bias_add(z, 0, activation=activation),
        ops.axpy(ones, z[None], zeros, activation=activation)[0],
    ]


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.float64])
def test_values(ops, dtype):
    z = np.concatenate([np.linspace(-12, 12, 1001), KINKS, FAR, [3e38, -3e38]]).astype(dtype)
    with jax.enable_x64(dtype == jnp.float64):
        program = jax.jit(lambda z: {name: through_each_op(ops, name, z) for name in NAMES})
        results = on_each_instruction_set(compile_quickly(program.lower(z)), z)
    for name in NAMES:
        expected = oracle.bias_add(z, 0, activation=name)
        for instruction_set, result in results.items():
            for y in result[name]:
                expected.check(y, f"{name} on {instruction_set}")


@pytest.mark.parametrize("implementation", ["native", "reference"])
@pytest.mark.parametrize("name", NAMES)
def test_derivatives(implementation, name):
    ops = ops_for(implementation)
    z = np.concatenate([np.linspace(-8, 8, 33), KINKS, FAR]).astype(np.float32)

    def both_modes(fun, z):
        ones = jnp.ones_like(z)
        return jax.jvp(fun, [z], [ones])[1], jax.vjp(fun, z)[1](ones)[0]

    def program(z):
        ours = [both_modes(lambda z, i=i: through_each_op(ops, name, z)[i], z) for i in range(3)]
        return both_modes(getattr(jax.nn, name), z), ours

    expected, results = run(program, z)
    for result in results:
        np.testing.assert_allclose(result, expected, rtol=1e-6, atol=1e-6)


def test_derivative_is_taken_before_rounding(ops):
    # 5.96875 + 0.0234375 is below relu6's kink, but rounds to 6 in bfloat16.
    x, b = np.array([5.96875], jnp.bfloat16), np.array([0.0234375], jnp.bfloat16)
    one = np.ones((1, 1), jnp.bfloat16)
    functions = [
        lambda x: ops.fc(x, one, b, activation="relu6")[0],
        lambda x: ops.bias_add(x, b, activation="relu6")[0],
        lambda x: ops.axpy(one, x[None], b[None], activation="relu6")[0, 0],
    ]
    for value, gradient in run(lambda x: [jax.value_and_grad(f)(x) for f in functions], x):
        assert (value, gradient[0]) == (6, 1)

"""Which types go in, and which come out."""

import functools
import inspect

import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
from helpers import call, check, integers, normal, ops_for, run
from jax.numpy import bfloat16, float16, float32, float64

import jax_biasfc as bfc

float8 = jnp.float8_e4m3fn


def every_op(make, first, second, third, returns):
    """One call of each float op, on operands of these three types."""
    x, w, b = make(3, 19, dtype=first), make(19, 19, dtype=second), make(19, dtype=third)
    return [
        call("fc", x, w, b, returns=returns),
        call("gemv", w, x, b, returns=returns),
        call("axpy", make(1, 19, dtype=third), x, make(3, 19, dtype=second), returns=returns),
    ]


@pytest.mark.parametrize(
    "types",
    [
        (bfloat16, bfloat16, bfloat16, bfloat16),
        (float16, float16, float16, float16),
        (float32, bfloat16, float16, float32),
        (bfloat16, float32, bfloat16, float32),
        (bfloat16, float16, bfloat16, float32),
        (bfloat16, bfloat16, float32, float32),
        (float64, float64, float64, float64),
        (float32, float64, bfloat16, float64),
        (bfloat16, bfloat16, float64, float64),
        (bfloat16, float8, bfloat16, bfloat16),
        (float8, float8, float8, float8),
    ],
    ids=lambda types: "-".join(t.__name__ for t in types),
)
def test_floats_promote_and_round_once(ops, rng, types):
    calls = every_op(functools.partial(normal, rng), *types)
    with jax.enable_x64(float64 in types):
        check(ops, calls)


def test_integers_and_bools(ops, rng):
    make = functools.partial(integers, rng)
    calls = every_op(make, jnp.int32, jnp.uint8, jnp.bool, float32)
    calls += every_op(make, jnp.int8, jnp.int8, jnp.int8, float32)
    calls += every_op(make, bfloat16, jnp.int8, jnp.int32, bfloat16)
    calls += every_op(make, jnp.bool, jnp.int4, float16, float16)
    check(ops, calls)


def test_integers_give_float64_when_that_is_the_default(ops, rng, x64):
    big = np.array([2**40 + 1])
    calls = every_op(functools.partial(integers, rng), jnp.int64, jnp.int8, jnp.bool, float64)
    check(ops, [*calls, call("bias_add", big, big, returns=float64)])


def test_bias_add_and_xw_plus_b_promote(ops, rng):
    calls = []
    for x_type, b_type, returns in [
        (bfloat16, bfloat16, bfloat16),
        (float16, float32, float32),
        (float32, bfloat16, float32),
        (jnp.int32, float16, float16),
        (jnp.bool, jnp.int8, float32),
        (float8, float8, float8),
    ]:
        x, b = normal(rng, 9, 9, dtype=x_type), normal(rng, 9, dtype=b_type)
        calls += [call("bias_add", x, b, returns=returns, in_place=True)]
        calls += [call("xw_plus_b", x, x, b, returns=returns)]
    check(ops, calls)


@pytest.mark.parametrize("enable_x64", [False, True])
def test_python_scalars_stay_weak(ops, rng, enable_x64):
    default = float64 if enable_x64 else float32
    with jax.enable_x64(enable_x64):
        check(
            ops,
            [
                call("bias_add", normal(rng, 9, dtype=bfloat16), 0.1, returns=bfloat16),
                call("bias_add", normal(rng, 9), 3),
                call("bias_add", normal(rng, 9, dtype=float16), True, returns=float16),
                call("bias_add", normal(rng, 9, dtype=float16), np.float32(0.1)),
                call("bias_add", integers(rng, 9, dtype=np.int8), 0.5, returns=default),
                call("bias_add", 1, 2.5, returns=default),
            ],
        )
        weak = jax.eval_shape(lambda: ops.fc(jnp.full((2, 3), 1.0), jnp.ones((3, 4), bfloat16)))
        assert weak.dtype == bfloat16


def test_numpy_arrays_of_any_type_and_order(ops, rng):
    x, w, b = rng.integers(-9, 9, (6, 10))[::2, ::-1], normal(rng, 7, 10).T, np.arange(7.0)
    check(ops, [call("fc", x, w, b)])


def test_preferred_element_type(ops, rng):
    calls = []
    for given, returns in [
        (bfloat16, float32),
        (float32, bfloat16),
        (float16, bfloat16),
        (float32, float8),
    ]:
        x, w, b = (normal(rng, *shape, dtype=given) for shape in [(3, 19), (19, 19), (19,)])
        options = {"preferred_element_type": returns, "returns": returns}
        calls += [call("fc", x, w, b, activation="relu", **options), call("gemv", w, x, **options)]
    check(ops, calls)


def test_preferred_element_type_with_float64(ops, rng, x64):
    calls = []
    for given, returns in [(float64, float32), (float32, float64), (float64, bfloat16)]:
        x, w, b = (normal(rng, *shape, dtype=given) for shape in [(3, 19), (19, 19), (19,)])
        calls += [call("fc", x, w, b, preferred_element_type=returns, returns=returns)]
    check(ops, calls)


@pytest.mark.parametrize("name", ["default", "xla"])
def test_complex_goes_to_xla(rng, name):
    def make(*shape, dtype):
        value = normal(rng, *shape) + 1j * normal(rng, *shape)
        return (value if dtype == jnp.complex64 else value.real).astype(dtype)

    calls = every_op(make, jnp.complex64, bfloat16, float32, jnp.complex64)
    calls += every_op(make, float32, jnp.int8, jnp.complex64, jnp.complex64)
    check(ops_for(name), [*calls, call("bias_add", normal(rng, 3), 1j, returns=jnp.complex64)])


@pytest.mark.parametrize(
    ("types", "activation"),
    [
        ((bfloat16, bfloat16, bfloat16), None),
        ((float16, float16, float16), "relu"),
        ((float32, bfloat16, float16), None),
        ((bfloat16, float32, float64), "relu"),
    ],
)
def test_gradients_have_their_arguments_types_and_round_once(ops, rng, types, activation):
    shapes = [(70, 33), (33, 70), (70,)]
    x, w, b = (normal(rng, *s, dtype=t) for s, t in zip(shapes, types, strict=True))
    g = normal(rng, 70, 70, dtype=bfloat16).astype(float16)  # exact in every type

    def gradients(g, *args):
        y, pull_back = jax.vjp(functools.partial(ops.fc, activation=activation), *args)
        return pull_back(g.astype(y.dtype))

    with jax.enable_x64(float64 in types):
        results = run(gradients, g, x, w, b)
    g = g * (oracle.fc(x, w, b).value > 0) if activation else g
    expected = [("mn,kn->mk", g, w), ("mk,mn->kn", x, g), ("mn->n", g)]
    for result, dtype, terms in zip(results, types, expected, strict=True):
        assert result.dtype == dtype
        oracle.einsum(*terms).check(result)


def test_channelwise_gradients_with_mixed_types(ops, rng):
    scale, x = normal(rng, 2, 9, dtype=float16), normal(rng, 2, 70, 9, dtype=bfloat16)
    y, g = normal(rng, 2, 70, 9, dtype=bfloat16), normal(rng, 2, 70, 9)
    d_scale, dx, dy = run(lambda g, *args: jax.vjp(ops.axpy, *args)[1](g), g, scale, x, y)
    assert (d_scale.dtype, dx.dtype, dy.dtype) == (float16, bfloat16, bfloat16)
    oracle.einsum("nsc,nsc->nc", g, x).check(d_scale)
    oracle.einsum("nsc,nc->nsc", g, scale).check(dx)
    oracle.einsum("nsc->nsc", g).check(dy)


def test_gradient_of_a_python_scalar(ops):
    x = np.ones((301, 3), bfloat16)
    assert run(jax.grad(lambda b: ops.bias_add(x, b).astype(float32).sum()), 0.5) == 903


def test_reference_has_the_same_arguments():
    for name in bfc.reference.__all__:
        ours = dict(inspect.signature(getattr(bfc, name)).parameters)
        assert ours.pop("implementation").default is None
        assert ours == inspect.signature(getattr(bfc.reference, name)).parameters

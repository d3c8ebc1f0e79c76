"""Forward mode, linearization and transposition."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import check_like_reference, integers
from layers import LAYERS, loss, mainly

import jax_biasfc as bfc


@pytest.mark.parametrize("name", LAYERS)
def test_jvp_along_each_argument_and_all(rng, name):
    layer = LAYERS[name]

    def program(ops, args, tangents):
        results = {}
        for which in [layer.differentiable, *zip(layer.differentiable)]:
            fun, values = layer.of_floats(ops, args, which)
            results[str(which)] = jax.jvp(fun, values, tuple(tangents[i] for i in which))
        return results

    check_like_reference(program, layer.draw(rng), layer.draw(rng))


@pytest.mark.parametrize("name", mainly("fc", "bias_add"))
def test_linearize_jacfwd_and_jacrev(rng, name):
    layer = LAYERS[name]

    def program(ops, args, tangents):
        fun, values = layer.of_floats(ops, args)
        y, linear = jax.linearize(fun, *values)
        argnums = range(len(values))
        return {
            "linearize": (y, linear(*(tangents[i] for i in layer.differentiable))),
            "transposed": jax.linear_transpose(linear, *values)(y),
            "jacfwd": jax.jacfwd(fun, argnums)(*values),
            "jacrev": jax.jacrev(fun, argnums)(*values),
        }

    check_like_reference(program, layer.draw(rng), layer.draw(rng))


@pytest.mark.parametrize("name", mainly("fc", "axpy"))
def test_second_derivatives(rng, name):
    layer = LAYERS[name]

    def program(ops, *args):
        fun, values = layer.of_floats(ops, args)

        def along_itself(*values):
            return jax.jvp(fun, values, values)[1]

        return {
            "hessian": jax.hessian(lambda first: loss(fun(*first, *values[2:])))(values[:2]),
            "jvp of jvp": jax.jvp(along_itself, values, values),
            "grad of jvp": jax.grad(lambda values: along_itself(*values).sum())(values),
        }

    check_like_reference(program, *layer.draw(rng))


@pytest.mark.parametrize("name", mainly("fc", "axpy"))
def test_transpose_of_a_pullback_or_a_mapped_linearization(rng, name):
    layer = LAYERS[name]

    def program(ops, *args):
        fun, values = layer.of_floats(ops, args)
        y, pull_back = jax.vjp(fun, *values)
        pairs = [jnp.stack([value, -2 * value]) for value in values]
        mapped = jax.vmap(jax.linearize(fun, *values)[1])
        return (
            y,
            jax.linear_transpose(pull_back, y)(values),
            jax.linear_transpose(mapped, *pairs)(jnp.stack([y, y + 1])),
        )

    check_like_reference(program, *layer.draw(rng))


def test_linear_transpose_of_an_op(rng):
    def program(ops, x, w, stack):
        linear_maps = [
            (lambda x: ops.fc(x, w), x),
            (lambda w: ops.fc(x, w), w),
            (lambda x: ops.fc(x, stack, w_index=1), x),
            (lambda stack: ops.fc(x, stack, w_index=1), stack),
            (lambda a: ops.gemv(a, x), stack),
            (lambda pair: ops.bias_add(*pair), (x, x[0])),
            (lambda pair: ops.axpy(pair[0], x, pair[1]), (x[:1], x)),
        ]
        return [jax.linear_transpose(fun, at)(fun(at)) for fun, at in linear_maps]

    check_like_reference(program, integers(rng, 3, 4), integers(rng, 4, 4), integers(rng, 3, 4, 4))


@pytest.mark.parametrize(
    "fun", [lambda x: bfc.fc(x, np.eye(2), activation="relu"), lambda x: bfc.fc(x, x)]
)
def test_what_is_not_linear_has_no_transpose(fun):
    x = np.eye(2, dtype=np.float32)
    with pytest.raises(ValueError, match=r"fc: cannot transpose.*not linear"):
        jax.eval_shape(jax.linear_transpose(fun, x), x)

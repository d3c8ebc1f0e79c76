"""`checkpoint`, `scan` and `cond`, nested with the other transforms."""

import functools

import jax
import jax.numpy as jnp
import pytest
from helpers import check_like_reference, integers
from jax import lax
from layers import LAYERS, loss, mainly

import jax_biasfc as bfc


@pytest.mark.parametrize("name", mainly("fc-quantized", "axpy"))
def test_checkpoint(rng, name):
    layer = LAYERS[name]

    def program(ops, *args):
        fun, values = layer.of_floats(ops, args)
        kept = [jax.checkpoint(fun, policy=policy) for policy in (None, bfc.dots_saveable)]
        return [jax.grad(lambda values, f=f: loss(f(*values)))(values) for f in kept]

    check_like_reference(program, *layer.draw(rng))


def test_dots_saveable_keeps_our_products_and_xlas_and_nothing_else():
    def block(x):
        x = bfc.fc(x, jnp.ones((4, 5)), activation="gelu")
        return jnp.sin(jnp.sin(bfc.bias_add(x, jnp.ones(5))) @ jnp.ones((5, 6)))

    def saved_widths(policy):
        fun = jax.checkpoint(block, policy=policy)
        pull_back = jax.eval_shape(lambda x: jax.vjp(fun, x)[1], jnp.ones((2, 4)))
        return sorted(a.shape[1] for a in jax.tree.leaves(pull_back) if a.shape[1:] != (4,))

    assert saved_widths(None) == []
    assert saved_widths(jax.checkpoint_policies.dots_saveable) == [6]
    assert saved_widths(bfc.dots_saveable) == [5, 6]


@pytest.mark.parametrize("indexed", [pytest.param(False, marks=pytest.mark.slow), True])
def test_scan_over_layers(rng, indexed):
    def network(ops, x, ws, bs):
        @functools.partial(jax.checkpoint, policy=bfc.dots_saveable)
        def step(x, layer):
            w, b = layer
            if indexed:
                return ops.fc(x, ws, b, w_index=w, activation="relu6"), x
            return ops.fc(x, w, b, activation="relu6"), x

        return loss(lax.scan(step, x, (jnp.arange(3) if indexed else ws, bs))[1])

    def program(ops, xs, ws, bs):
        fun = functools.partial(network, ops)
        mapped = jax.vmap(fun, (0, None, None))
        return {
            "grad of vmap": jax.grad(lambda *a: mapped(*a).sum(), (0, 1, 2))(xs, ws, bs),
            "vmap of grad": jax.vmap(jax.grad(fun, 1), (0, None, None))(xs, ws, bs),
            "jvp": jax.jvp(fun, (xs, ws, bs), (xs, ws, bs)),
        }

    check_like_reference(program, integers(rng, 2, 5), integers(rng, 3, 5, 5), integers(rng, 3, 5))


def test_recurrence_with_shared_weights_and_a_branch(rng):
    def program(ops, state, w, inputs):
        def total(state, w, inputs):
            def step(state, x):
                mixed = ops.axpy(x[:1], ops.gemv(w, state), x, activation="relu6")
                return lax.cond(x[0, 0] > 0, ops.bias_add, lambda y, b: y, mixed, w[0]), state

            return loss(lax.scan(step, state, inputs)[1])

        return jax.value_and_grad(total, (0, 1, 2))(state, w, inputs)

    check_like_reference(program, integers(rng, 2, 5), integers(rng, 5, 5), integers(rng, 6, 2, 5))

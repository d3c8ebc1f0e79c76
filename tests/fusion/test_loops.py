"""Loops: what leaves them, and those that run inside a chain."""

import re

import hypothesis
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_same_bits, chains_in, compile_quickly, configured, kernels_in
from hypothesis import strategies as st
from jax import lax
from rewriting import normal

import jax_biasfc as bfc

pytestmark = [pytest.mark.cpu, pytest.mark.usefixtures("standard_promotion")]

WIDTH = 96


def checked(fun, *args, tolerance=2e-5, donated=(), is_eager=False):
    """The compiled program, which gives JAX's results, and the same bits on any threads."""
    program = compile_quickly(jax.jit(bfc.accelerate(fun), donate_argnums=donated).lower(*args))

    def run():
        return program(*jax.tree.map(lambda x: jax.device_put(x, may_alias=False), args))

    # jaxlib 0.10.2 itself goes wrong on some loops whose carries change places.
    with jax.disable_jit(is_eager):
        expected = fun(*args) if is_eager else compile_quickly(jax.jit(fun).lower(*args))(*args)
    actual, expected = run(), jax.tree.map(jnp.asarray, expected)
    for got, want in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        assert (got.shape, got.dtype) == (want.shape, want.dtype)
        got, want = np.float64(got), np.float64(want)
        np.testing.assert_allclose(got, want, rtol=0, atol=tolerance * (1 + abs(want).max()))
    for threads in (1, 3):
        with configured(threads=threads):
            assert_same_bits(run(), actual)
    return program


def lstm(weights, xs, h):
    def step(carry, x):
        i, f, g, o = jnp.split(x @ weights[0] + carry[0] @ weights[1] + weights[2], 4, -1)
        c = jax.nn.sigmoid(f) * carry[1] + jax.nn.sigmoid(i) * jnp.tanh(g)
        h = jax.nn.sigmoid(o) * jnp.tanh(c)
        return (h, c), h

    return lax.scan(step, (h, h), xs)[1]


def lstm_args(rows):
    weights = normal(20, 4 * WIDTH), normal(WIDTH, 4 * WIDTH), normal(4 * WIDTH)
    return weights, normal(12, rows, 20), normal(rows, WIDTH)


@pytest.mark.parametrize("rows", [1, 7, 16])
def test_a_recurrence_is_one_call(rows):
    program = checked(lstm, *lstm_args(rows))
    (steps,) = chains_in(program)
    assert "loop" in steps
    assert ("split" in steps) == (rows > 1)
    assert " while(" not in program.as_text()


@pytest.mark.parametrize("is_outside", [False, True])
def test_a_recurrence_is_trained_in_chains(is_outside):
    def loss(*args):
        return jnp.sum(lstm(*args) ** 2)

    args = lstm_args(4)
    fast = jax.grad(bfc.accelerate(loss)) if is_outside else bfc.accelerate(jax.grad(loss))
    program = compile_quickly(jax.jit(fast).lower(*args))
    assert " ".join(chains_in(program)).count("loop") == 2
    assert " while(" not in program.as_text()
    for got, want in zip(program(*args), jax.jit(jax.grad(loss))(*args), strict=True):
        np.testing.assert_allclose(got, want, atol=1e-5)


def test_each_policy_has_its_own_episode():
    def episode(w, v, state):
        def step(state, _):
            state = jnp.tanh(jnp.tanh(v @ (state @ w)) + state)
            return state, state.sum()

        return lax.scan(step, state, length=200)

    program = checked(jax.vmap(episode), normal(9, 32, 70), normal(9, 32, 70), normal(9, 32))
    assert "split" in chains_in(program)[0]


@pytest.mark.parametrize(("samples", "shape"), [(4096, (40,)), (5003, (20,)), (3001, (3, 70))])
def test_a_long_sum_with_few_results_is_cut_into_slices(samples, shape):
    def descend(a, y, v):
        return lax.fori_loop(0, 20, lambda _, v: v + jnp.tanh(y - v @ a.T) @ a, v)

    a = normal(samples, shape[-1]) / 10
    program = checked(descend, a, normal(*shape[:-1], samples), normal(*shape), tolerance=1e-4)
    (steps,) = chains_in(program)
    assert steps.count("dense") == 3 + bool(samples % 8)


def test_batches_of_tiny_matrices():
    def fun(a, b):
        return lax.fori_loop(0, 10, lambda _, b: jnp.tanh(a @ b + b), b)

    assert "dense" in chains_in(checked(fun, normal(301, 5, 5), normal(301, 5, 12)))[0]


def test_donated_carries_may_be_returned_in_each_others_places():
    def fun(w, a, b):
        a, b = lax.scan(lambda c, _: ((jnp.tanh(c[0] @ w), c[1] + c[0]), None), (a, b), length=9)[0]
        return b, a

    args = normal(WIDTH, WIDTH), normal(8, WIDTH), normal(8, WIDTH, seed=1)
    assert "loop" in chains_in(checked(fun, *args, donated=(1, 2)))[0]


def test_threads_share_a_donated_array_that_is_overwritten_after_their_loop():
    def fun(w, bias, h):
        h = lax.scan(lambda h, _: (jnp.tanh(h @ w + bias), None), h, length=40)[0]
        return h.sum(0)

    args = normal(WIDTH, WIDTH), normal(WIDTH), normal(16, WIDTH)
    assert "split" in chains_in(checked(fun, *args, donated=1))[0]


def test_weights_are_padded_in_their_own_type_with_64_bit_types_enabled():
    def fun(w, h):
        return lax.scan(lambda h, _: (jnp.tanh(h @ w), None), h, length=30)[0]

    with jax.enable_x64(True):
        assert "loop" in chains_in(checked(fun, normal(90, 90), normal(8, 90)))[0]


def test_a_sine_does_not_depend_on_the_entries_that_share_its_vector():
    def fun(w, h, angles):
        def step(carry, _):
            h = jnp.tanh(carry[0] @ w)
            return (h, carry[1] * 0.99), jnp.sin(carry[1])

        return lax.scan(step, (h, angles), length=60)

    angles = np.float32([1e6, *range(1, 12)])
    program = checked(fun, normal(WIDTH, WIDTH), normal(12, WIDTH), angles)
    assert "split" in chains_in(program)[0]


def test_a_generator_with_hidden_state_stays_in_its_loop():
    def fun(w, h):
        def step(h, _):
            return jnp.tanh(h @ w), lax.rng_uniform(0.0, 1.0, ())

        return lax.scan(step, h, length=9)

    _, drawn = bfc.accelerate(fun)(normal(WIDTH, WIDTH), normal(8, WIDTH))
    assert len(np.unique(drawn)) > 1


# Each takes two values of the body, the weights, and the number of the round.
MOVES = [
    lambda a, b, w, i: a,
    lambda a, b, w, i: jnp.tanh(a + b),
    lambda a, b, w, i: 0.5 * a * b,
    lambda a, b, w, i: a @ w,
    lambda a, b, w, i: a @ w.T + b,
    lambda a, b, w, i: b + 0.1 * a @ (a.T @ b),  # Rows meet.
    lambda a, b, w, i: a - b.mean(0),
    lambda a, b, w, i: a - b.max(1, keepdims=True),
    lambda a, b, w, i: jnp.concatenate([a[1:], b[:1]]),
    lambda a, b, w, i: jnp.concatenate([b[:, 40:], a[:, :40]], 1),
    lambda a, b, w, i: jnp.pad(a[:, 3:], ((0, 0), (1, 2)), constant_values=0.5),
    lambda a, b, w, i: a.T.reshape(a.shape),
    lambda a, b, w, i: lax.dynamic_update_slice(a, b[:2], (i, 0)),
    lambda a, b, w, i: a * lax.dynamic_slice_in_dim(b, i, 1),
    lambda a, b, w, i: a + 0.1 * i,
    lambda a, b, w, i: jnp.ones_like(a),
    lambda a, b, w, i: lax.scan(lambda c, _: (jnp.tanh(c @ w + b), None), a, length=4)[0],
    lambda a, b, w, i: jnp.cumsum(a, 1) / 9,  # Only XLA runs it.
]


@hypothesis.settings(max_examples=max(20, hypothesis.settings().max_examples))
@hypothesis.given(st.randoms(use_true_random=False))
def test_random_loops(random):
    """Any value may be carried or stacked, so that carries swap, repeat, and outlive each other."""
    count = random.randint(1, 6)
    moves = [(random.choice(MOVES), *random.choices(range(5 + i), k=2)) for i in range(count)]
    carried, stacked = (random.choices(range(5 + count), k=n) for n in (2, random.randint(0, 2)))
    is_reversed, length = random.random() < 0.3, random.choice([1, 5, 30])
    order, donated = random.sample(range(4), 4), random.choice([(), (0, 2, 3)])

    def fun(w, xs, a, b):
        def step(carry, x):
            i, first, second, h = carry
            values = [first, second, x, a, h]
            for move, left, right in moves:
                values.append(move(values[left], values[right], w, i))
            # Rounding errors must not grow from round to round.
            h = 0.3 * values[-1] / (1 + abs(values[-1])) + x
            kept = [values[n] if n < 5 else 0.2 * jnp.tanh(values[n]) for n in carried]
            return (i + 1, *kept, jnp.tanh(h @ w)), [values[n] for n in stacked]

        (i, *last), stacks = lax.scan(step, (0, a, b, a), xs, reverse=is_reversed)
        # A donated array goes to the first result of its shape.
        return i, [(*last, b)[n] for n in order], stacks, last[2].T @ last[0]

    args = (
        normal(WIDTH, WIDTH),
        normal(length, 8, WIDTH),
        normal(8, WIDTH),
        normal(8, WIDTH, seed=1),
    )
    # Hypothesis fails the test if few programs have chains.
    hypothesis.assume(
        chains_in(checked(fun, *args, tolerance=1e-4, donated=donated, is_eager=True))
    )


def _bodies(text):
    """The computations of a compiled program that its loops run, and all that those call."""
    blocks = dict(re.findall(r"^(?:ENTRY )?(%[\w.\-]+) .*?\{\n(.*?)^\}", text, re.M | re.S))
    found, pending = {}, re.findall(r"body=(%[\w.\-]+)", text)
    while pending:
        if (name := pending.pop()) in blocks and name not in found:
            found[name] = blocks[name]
            pending += re.findall(r"%[\w.\-]+", blocks[name])
    return "".join(found.values())


@pytest.mark.parametrize("has_effects", [False, True])
@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16, "quantized"])
def test_a_product_that_never_changes_leaves_the_loop(dtype, has_effects):
    def fun(w, encoded, h):
        def step(state):
            i, h, same = state
            if has_effects:
                jax.debug.callback(lambda i: None, i)
            return i + 1, jnp.sort(h * (jnp.tanh(same) @ w).sum(0)), same

        return lax.while_loop(lambda state: state[0] < 3, step, (0, h, encoded))[1]

    w = normal(128, 128)
    w, dtype = (bfc.quantize(w), jnp.float32) if dtype == "quantized" else (w.astype(dtype), dtype)
    args = w, normal(40, 128, dtype=dtype), normal(128, dtype=dtype)
    program = jax.jit(bfc.accelerate(fun, as_arrays=True)).lower(*args).compile()
    inside = _bodies(program.as_text())
    assert " sort(" in inside
    assert not re.search(
        r"jax_biasfc_(dense|quantized)|steps = .*(product|dense|quantized)", inside
    )
    assert kernels_in(program) or w.dtype == jnp.float32
    plain = w.dequantize() if isinstance(w, bfc.QuantizedWeights) else w
    got, want = np.float32(program(*args)), np.float32(fun(plain, *args[1:]))
    assert np.linalg.norm(got - want) < (1e-4 if dtype == jnp.float32 else 0.1) * np.linalg.norm(
        want
    )

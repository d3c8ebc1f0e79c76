"""Backward passes and optimizers in chains, wherever `grad` stands."""

import functools
import itertools

import hypothesis
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import chains_in, compile_quickly, on_each_instruction_set
from hypothesis import strategies as st
from rewriting import normal

import jax_biasfc as bfc

pytestmark = [pytest.mark.cpu, pytest.mark.usefixtures("standard_promotion")]


def assert_near(actual, expected, tolerance=1e-4):
    for got, want in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        assert (got.shape, got.dtype) == (want.shape, want.dtype)
        got, want = np.float64(got), np.float64(want)
        assert np.linalg.norm(got - want) <= tolerance * np.linalg.norm(want)


def loss(layers, x):
    for w, b in layers:
        x = jax.nn.gelu(jax.nn.standardize(x @ w + b))
    return jnp.mean(x**2)


def layers_of(*sizes):
    return [(normal(k, n).copy(), normal(n).copy()) for k, n in itertools.pairwise(sizes)]


def step_of(optimizer):
    def step(layers, state, x):
        value, grads = jax.value_and_grad(loss)(layers, x)
        updates, state = optimizer.update(grads, state, layers)
        return optax.apply_updates(layers, updates), state, value

    return step


def test_a_donated_step_is_one_call_that_copies_nothing():
    optimizer = optax.adamw(1e-2, eps=1e-3)
    layers, x = layers_of(100, 128, 70, 10), normal(70, 100)
    args = layers, optimizer.init(layers), x
    expected = jax.jit(step_of(optimizer))(*args)
    fast = jax.jit(bfc.accelerate(step_of(optimizer)), donate_argnums=(0, 1))
    program = compile_quickly(fast.lower(*args))
    assert len(chains_in(program)) == 1
    assert not [
        line for line in program.as_text().splitlines() if " copy(" in line and "f32[1" in line
    ]
    address, actual = layers[0][0].unsafe_buffer_pointer(), program(*args)
    assert actual[0][0][0].unsafe_buffer_pointer() == address
    assert_near(actual, expected)


@pytest.mark.parametrize(("rows", "dtype"), [(1, jnp.float32), (32, jnp.bfloat16)])
def test_a_weights_gradient_is_not_copied_on_its_way_to_the_update(rows, dtype):
    def step(w, v, x):
        grad = jax.grad(lambda w: (jnp.tanh(x @ w.astype(dtype)) @ v).astype(w.dtype).sum())(w)
        return 0.5 * w - grad * grad - grad

    args = normal(384, 512), normal(512, 384).astype(dtype), normal(rows, 384).astype(dtype)
    program = compile_quickly(jax.jit(bfc.accelerate(step)).lower(*args))
    (steps,) = chains_in(program)
    assert steps.count("dense") == 2 + (rows > 1)
    assert steps.endswith("dense rows")
    assert_near(program(*args), jax.jit(step)(*args), 1e-4 if rows == 1 else 0.02)


@pytest.mark.parametrize(("width", "rows"), [(1024, 64), (256, 4096)])
@pytest.mark.parametrize("is_outside", [False, True])
def test_temporaries_stay_near_xlas(width, rows, is_outside):
    def temporaries(change):
        fun = jax.grad(change(loss)) if is_outside else change(step_of(optimizer))
        args = (layers, x) if is_outside else (layers, jax.eval_shape(optimizer.init, layers), x)
        program = compile_quickly(jax.jit(fun).lower(*args))
        assert bool(chains_in(program)) == (change is bfc.accelerate)
        return program.memory_analysis().temp_size_in_bytes

    optimizer, x = optax.adam(1e-2), jax.ShapeDtypeStruct((rows, width), np.float32)
    layers = jax.eval_shape(lambda: [(jnp.zeros((width, width)), jnp.zeros(width))] * 4)
    assert temporaries(bfc.accelerate) <= 1.1 * temporaries(lambda f: f) + 8e6


@jax.custom_vjp
def clipped(x):
    return x


clipped.defvjp(lambda x: (x, None), lambda _, g: (jnp.clip(g, -1e-4, 1e-4),))
TRANSFORMS = {
    "grad": jax.grad,
    "of each example": lambda f: jax.vmap(jax.grad(f), (None, 0)),
    "of a map": lambda f: jax.grad(lambda w, x: jax.vmap(f, (None, 0))(w, x).sum()),
    "linearize": lambda f: lambda w, x: jax.linearize(lambda w: f(w, x), w)[1](w),
    "jacrev": lambda f: jax.jacrev(lambda w, x: f(w, x) * jnp.arange(2.0)),
    "forward over reverse": lambda f: lambda w, x: jax.jvp(lambda w: jax.grad(f)(w, x), [w], [w]),
    "reverse twice": lambda f: jax.grad(lambda w, x: (jax.grad(f, 1)(w, x) ** 2).sum()),
    "checkpoint": lambda f: jax.grad(jax.checkpoint(f)),
    "in a scan": lambda f: jax.grad(
        lambda w, x: jax.lax.scan(lambda total, x: (total + f(w, x), None), 0.0, x)[0]
    ),
    "custom rule": lambda f: jax.grad(lambda w, x: f(w, x), 1),
}


@pytest.mark.parametrize("name", TRANSFORMS)
def test_transforms_of_an_accelerated_function(name):
    def fun(w, x):
        x = clipped(x) if name == "custom rule" else x
        return jnp.sum(jnp.tanh(jnp.tanh(x @ w) @ w.T) ** 2)

    args = normal(240, 336), normal(3, 4, 240)
    program = compile_quickly(jax.jit(TRANSFORMS[name](bfc.accelerate(fun))).lower(*args))
    assert chains_in(program) or name in ("forward over reverse", "checkpoint")
    assert_near(program(*args), compile_quickly(jax.jit(TRANSFORMS[name](fun)).lower(*args))(*args))


def test_a_custom_rule_may_get_its_value_and_its_tangent_from_one_accelerated_call():
    w = normal(256, 256)

    def gradient(change):
        both = change(lambda w, x, slope: (x @ w @ w, slope @ w @ w))
        ruled = jax.custom_jvp(lambda x: x @ w @ w)
        ruled.defjvp(lambda at, along: both(w, *at, *along))
        return jax.jit(jax.grad(lambda x: jnp.sin(ruled(x)).sum()))(normal(2, 256))

    assert_near(gradient(bfc.accelerate), gradient(lambda f: f))


@hypothesis.given(st.randoms(use_true_random=False))
def test_random_contractions(random):
    """Any axes in any order, from transposed operands to a transposed result with an addend."""
    sizes = {letter: random.choice([1, 2, 5, 17, 33]) for letter in "abcdefg"}
    kinds = {letter: random.choice(["xw", "xwo", "xo", "wo", ""]) for letter in sizes}
    while np.prod([size for letter, size in sizes.items() if kinds[letter]]) > 1e6:
        kinds[random.choice("abcdefg")] = ""
    x, w, out = (
        "".join(random.sample(own, len(own)))
        for own in ([letter for letter in sizes if side in kinds[letter]] for side in "xwo")
    )
    dtype, summed = random.choice([jnp.float32] * 3 + [jnp.bfloat16]), random.random()
    axes = tuple(axis for axis in range(len(out)) if random.random() < summed)

    last = functools.partial(jnp.einsum, f"{x},{w}->{out}")

    def fun(big, a, b, c):
        zero = (big @ big)[0, 0].astype(dtype)  # It makes a chain pay.
        y = last(a + zero, b)
        return last(a, b + zero) + c, y.astype(jnp.float32).sum(axes)

    rng = np.random.default_rng(0)
    arrays = [rng.integers(-1, 2, [sizes[a] for a in s]).astype(dtype) for s in (x, w, out)]
    args = np.zeros((64, 64), np.float32), *arrays
    program = compile_quickly(jax.jit(bfc.accelerate(fun)).lower(*args))
    y = np.einsum(f"{x},{w}->{out}", *map(np.float64, arrays[:2])).astype(dtype)
    for actual in on_each_instruction_set(program, *args).values():
        assert_near(actual, (y + arrays[2], y.astype(np.float32).sum(axes)), 1e-6)

"""Attention as programs write it: that it becomes one kernel, and gives what JAX gives."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from attending import arrays, assert_agree, check, compiled, with_gradients
from helpers import (
    assert_same_bits,
    compile_quickly,
    configured,
    kernels_in,
    on_each_instruction_set,
    run,
)
from jax import lax

import jax_biasfc as bfc

pytestmark = [pytest.mark.cpu, pytest.mark.usefixtures("standard_promotion")]

T, S = 20, 70
LOWEST = float(jnp.finfo(jnp.float32).min)
Q, K, V = arrays((2, 3, T, 8), (2, 3, S, 8), (2, 3, S, 5))
LENGTHS = np.array([33, 0], np.int32)  # The second request sees nothing at all.


def attend(change=lambda s, *_: s, softmax=jax.nn.softmax):
    return lambda q, k, v, *rest: softmax(change(q @ k.mT, *rest)) @ v


def positions(scores):
    rows, keys = scores.shape[-2:]
    return jnp.arange(rows)[:, None] + (keys - rows), jnp.arange(keys)


def causal(scores):
    i, j = positions(scores)
    return j <= i


def padding(scores, lengths):
    return positions(scores)[1] < lengths[:, None, None, None]


def distance(scores):
    return jnp.subtract(*positions(scores))


def slopes(scores):
    return 0.5 ** jnp.arange(1.0, scores.shape[1] + 1)[:, None, None]


def hugging_face(s, lengths):
    """A slice of a mask for the longest input, combined in floats, and added."""
    rows, keys = s.shape[-2:]
    order = jnp.broadcast_to(jnp.arange(keys + 9), (1, keys + 9))
    longest = (order[:, None, :, None] >= order[:, None, None, :]).astype(bool)
    own = lax.dynamic_slice(longest, (0, 0, lengths[0], 0), (1, 1, rows, keys))
    own = jnp.broadcast_to(own, (2, 1, rows, keys))
    given = jnp.broadcast_to(padding(s, lengths).astype(jnp.int32), own.shape)
    mask = jnp.logical_and(given, own).astype(jnp.float32)
    return s + lax.select(mask > 0, jnp.zeros(mask.shape), jnp.full(mask.shape, LOWEST))


def documents(s, lengths):
    i, j = positions(s)
    return jnp.where((i // (lengths[0] + 1) == j // (lengths[0] + 1)) & (j <= i), s, -1e9)


# None of these needs an array with an entry for each row and key.
CHANGES = {
    "causal": lambda s, _: jnp.where(causal(s), s / jnp.sqrt(8), -jnp.inf),
    "inverted, then scaled": lambda s, _: jnp.where(~causal(s), -1e9, s) * 0.3,
    "lengths, -inf": lambda s, n: jnp.where(padding(s, n), s, -jnp.inf),
    "lengths, finite": lambda s, n: jnp.where(padding(s, n) & causal(s), s, LOWEST),
    "a fill within reach": lambda s, n: jnp.where(padding(s, n), s * 400, -1e3),
    "added": lambda s, n: s + (1.0 - padding(s, n)) * -1e30 - (distance(s) < 0) * 1e30,
    "window": lambda s, _: jnp.where((distance(s) >= 0) & (distance(s) < 7), s, -1e30),
    "both ways": lambda s, n: jnp.where(abs(distance(s)) > n[0], -1e30, s),
    "prefix": lambda s, n: jnp.where(causal(s) | padding(s, 2 * n), s, -1e30),
    "documents": documents,
    "hugging face": hugging_face,
    "alibi": lambda s, _: jnp.where(causal(s), s - slopes(s) * distance(s), LOWEST),
    "alibi, both ways": lambda s, _: s + -abs(distance(s)).astype(float) * slopes(s),
    "alibi as a mask": lambda s, _: s + jnp.where(causal(s), -distance(s) * slopes(s), -jnp.inf),
    "capped": lambda s, _: jnp.where(causal(s), jnp.tanh(s / 5) * 5, -2.38e38),
    "a temperature": lambda s, n: s / n[0],
}


@pytest.mark.parametrize("name", CHANGES)
def test_masks_and_biases(name):
    fun = with_gradients(attend(CHANGES[name]))
    # The gradient of scores in the thousands is mostly their rounding.
    program = check(fun, Q, K, V, LENGTHS, backward=1, tolerance=2e-3 * ("reach" in name))
    assert not re.search(rf"\[[\d,]*{T},{S}\]", program.as_text())


def test_masks_and_biases_that_are_arrays():
    bias, noise = arrays((3, T, S), (2, 1, T, S))

    def change(s, bias, mask):
        return jnp.where(mask & np.tri(T, S, S - T, dtype=bool), s + bias, -1e30)

    check(with_gradients(attend(change)), Q, K, V, bias, noise > 0, backward=1)


def by_hand(s):
    e = jnp.exp(s - s.max(-1, keepdims=True))
    return e / e.sum(-1, keepdims=True)


def dropped(s):
    keep = jax.random.bernoulli(jax.random.key(0), 0.8, s.shape)
    return jnp.where(keep, jax.nn.softmax(s) / 0.8, 0)


def with_where(s):
    return jax.nn.softmax(s, where=padding(s, LENGTHS))


def with_head_mask(s):
    return jnp.einsum("...hqk,h->...hqk", jax.nn.softmax(s), np.array([1, 0, 2], np.int32))


@pytest.mark.parametrize(
    ("softmax", "has_rule"),
    [
        (by_hand, False),
        (dropped, True),
        (with_head_mask, False),
        *((with_where, r) for r in (0, 1)),
    ],
)
def test_other_softmaxes(softmax, has_rule):
    with jax.softmax_custom_jvp(bool(has_rule)):
        check(with_gradients(attend(softmax=softmax)), Q, K, V, backward=1)


def test_division_after_the_product():
    def fun(q, k, v):
        largest = (s := q @ k.mT).max(-1, keepdims=True)
        total = (e := jnp.exp(s - largest)).sum(-1, keepdims=True)
        return e @ v / total, largest + jnp.log(total)

    check(fun, Q, K, V)


def test_empty_rows_that_the_program_clears():
    def cleared(s):
        mask = padding(s, LENGTHS)
        weights = jax.nn.softmax(jnp.where(mask, s, -jnp.inf))
        return jnp.where(mask.any(-1, keepdims=True), weights, 0)

    def with_epsilon(q, k, v):
        s = jnp.where(mask := padding(s := q @ k.mT, LENGTHS), s, -jnp.inf)
        e = jnp.where(mask, jnp.exp(s - s.max(-1, keepdims=True)), 0)
        return e @ v / (e.sum(-1, keepdims=True) + 1e-9)

    check(with_gradients(attend(softmax=cleared)), Q, K, V, backward=1)
    check(with_epsilon, Q, K, V)


def test_terms_of_a_bias_that_cancel():
    def change(s, mask):
        shown_again = jnp.where(causal(s), 0, -1e9) + jnp.where(distance(s) == -3, 1e9, 0)
        return s + (mask * 1e9 + -1e9) + shown_again

    check(attend(change), Q, K, V, (arrays((T, S))[0] > 0).astype(np.float32))


def test_two_results_that_split_the_width_differently():
    def fun(q, k, v):
        weights = jax.nn.softmax(q @ k.mT)
        return [(n * weights @ v).reshape(6, T, n, -1).swapaxes(1, 2) for n in (2, 4)]

    check(fun, Q, K, K + 1)


@pytest.mark.parametrize("which", range(2))
def test_one_gradient_alone(which):
    check(jax.grad(lambda *a: attend()(*a).sum(), which), Q, K, V, backward=1)


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_jax_nn_with_every_option(dtype):
    def fun(q, k, v, bias):
        options = {"query_seq_lengths": LENGTHS // 2, "key_value_seq_lengths": LENGTHS}
        return jax.nn.dot_product_attention(
            q, k, v, bias, is_causal=True, local_window_size=(9, 0), **options
        )

    args = arrays((2, T, 6, 16), (2, S, 2, 16), (2, S, 2, 16), (1, 6, 1, S), dtype=dtype)
    check(with_gradients(fun), *args, backward=1)


def repeated(q, k, v):
    k, v = (jnp.repeat(a, 2, 2) for a in (k, v))
    return jnp.einsum("bhts,bshd->bthd", jax.nn.softmax(jnp.einsum("bthd,bshd->bhts", q, k)), v)


def regrouped(q, k, v):
    """As Gemma does it: the heads are one axis for the softmax, and two for the products."""
    s = jnp.einsum("btkgd,bskd->btkgs", q.reshape(2, T, 2, 2, -1), k).reshape(2, T, 4, S)
    weights = jax.nn.softmax(jnp.where(jnp.tri(T, S, dtype=bool)[:, None], s, -1e30))
    return jnp.einsum("btkgs,bskd->btkgd", weights.reshape(2, T, 2, 2, S), v).reshape(q.shape)


def keys_first(q, k, v):
    s = jnp.einsum("bskd,btkd->bkst", k, q[:, :, ::2])
    return jnp.einsum("bkst,bskd->bkdt", jax.nn.softmax(s, -2), v)


def in_two_axes(q, k, v):
    """As attention over the pixels of an image does it."""
    k, v = (a.reshape(2, 7, 10, 2, -1)[:, :, :9] for a in (k, v))
    s = jnp.einsum("btkd,bxykd->bktxy", q[:, :, 2:], k)
    return jnp.einsum("bktxy,bxykd->btkd", jax.nn.softmax(s, (-2, -1)), v)


def mapped(q, k, v):
    return jax.vmap(jax.vmap(attend(), (1, None, None), 1))(q, k[:, :, 0], v[:, :, 1])


@pytest.mark.parametrize("fun", [repeated, regrouped, keys_first, in_two_axes, mapped])
def test_layouts(fun):
    check(with_gradients(fun), *arrays((2, T, 4, 16), (2, S, 2, 16), (2, S, 2, 16)), backward=1)


def test_in_a_checkpointed_scan():
    @jax.checkpoint
    def layer(x, w):
        q, k, v = jnp.split((x @ w).reshape(1, S, 6, 8), 3, 2)
        return x + jax.nn.dot_product_attention(q, k, v, is_causal=True).reshape(x.shape), None

    fun = jax.grad(lambda w, x: jnp.square(lax.scan(layer, x, w)[0]).sum())
    w, x = arrays((2, 16, 48), (S, 16))
    check(fun, w / 4, x, forward=2, backward=1)


@pytest.mark.parametrize("is_checkpointed", [False, True])
def test_a_mask_that_is_made_outside_a_loop(is_checkpointed):
    def fun(q, k, v, lengths):
        mask = causal(scores := jax.ShapeDtypeStruct((T, T), bool)) & padding(scores, lengths)

        def layer(x, _):
            return attend(lambda s: jnp.where(mask, s, -1e30))(x, x, x), None

        return lax.scan(jax.checkpoint(layer) if is_checkpointed else layer, q, length=2)[0].sum()

    options = {"forward": 2, "backward": 1} if is_checkpointed else {}
    program = check(jax.grad(fun) if is_checkpointed else fun, Q, K, V, LENGTHS // 3, **options)
    assert f"{T},{T}]" not in program.as_text()


def layers(w, x, bias, is_scanned):
    mask = causal(bias)

    def layer(x, w):
        q, k, v = jnp.split((x @ w).reshape(1, S, 6, 64), 3, 2)
        mixed = jax.nn.dot_product_attention(q, k, v, bias, mask[None, None])
        return x + jnp.tanh(mixed.reshape(x.shape)), None

    x = lax.scan(layer, x, w)[0] if is_scanned else layer(layer(x, w[0])[0], w[1])[0]
    return jnp.square(x).mean()


@pytest.mark.parametrize("is_scanned", [False, True])
def test_differentiated_from_outside(is_scanned):
    fun, (w, x, bias) = (
        functools.partial(layers, is_scanned=is_scanned),
        arrays((2, 128, 384), (S, 128), (S, S)),
    )
    # No kernel gives the gradient of a bias.
    for which, count in [(0, 1), (2, 0)] if is_scanned else [(0, 2)]:
        fast = jax.jit(jax.value_and_grad(bfc.accelerate(fun), which))
        program = compile_quickly(fast.lower(w / 11, x, bias))
        assert kernels_in(program).count("attention_gradient") == count
        assert bool(re.search(rf"2,(1,)?{S},(1,)?{S}\]", program.as_text())) == (count == 0)
        expected = run(jax.value_and_grad(fun, which), w / 11, x, bias)
        assert_agree(program(w / 11, x, bias), expected)


def test_huge_scores():
    """Small integers times a power of two are exact, so every score has one right value."""
    q, k = (np.round(2 * a) * 2.0**20 for a in (Q, K))
    check(attend(lambda s: jnp.where(causal(s), s, LOWEST)), q, k, V)
    check(attend(lambda s: s + jnp.where(causal(s), 0, -(2.0**30))), q, k, V)


def test_same_bits_on_any_threads_and_right_on_every_instruction_set():
    fun, args = with_gradients(attend(CHANGES["causal"])), [*arrays(*[(3, 520, 16)] * 3), LENGTHS]
    program = compiled(fun, *args)
    for result in on_each_instruction_set(program, *args).values():
        assert_agree(result, jax.jit(fun)(*args))
    with configured(threads=1):
        alone = jax.device_get(program(*args))
    with configured(threads=4):
        assert_same_bits(program(*args), alone)


def test_temporaries_grow_with_the_length():
    def temporaries(length):
        fun = jax.grad(lambda *a: jax.nn.dot_product_attention(*a, is_causal=True).sum(), (0, 1, 2))
        args = [jax.ShapeDtypeStruct((1, length, 2, 16), jnp.float32)] * 3
        return compiled(fun, *args).memory_analysis().temp_size_in_bytes

    assert temporaries(40_000) <= 10 * temporaries(4_000)


def decoding(layout, is_scanned):
    """Each layer writes one position of a stacked cache, for each request, and then reads it."""

    def layer(at, i, carry):
        cache, x = carry
        place = {"b": jnp.arange(2), "h": slice(None), "t": at, "d": slice(None)}
        cache = [a.at[(i, *map(place.get, layout))].set(x[:, :, 0].astype(a.dtype)) for a in cache]
        s = jnp.einsum(f"bhgd,{layout}->bhgt", x, cache[0][i]) / 4
        weights = jax.nn.softmax(jnp.where(padding(s, at + 1), s, -1e30))
        return cache, jnp.einsum(f"bhgt,{layout}->bhgd", weights, cache[1][i])

    def step(cache, x, at):
        if is_scanned:
            return lax.fori_loop(0, 2, functools.partial(layer, at), (cache, x))
        return layer(at, 1, layer(at, 0, (cache, x)))

    return step


@pytest.mark.parametrize(
    ("layout", "dtype", "is_scanned"),
    [("bthd", jnp.bfloat16, True), ("bhtd", jnp.float16, False), ("bthd", jnp.float32, False)],
)
def test_a_cache_is_read_where_it_lies_and_only_as_far_as_it_is_filled(layout, dtype, is_scanned):
    sizes = {"b": 2, "t": 1024, "h": 3, "d": 32}
    step, (x,) = decoding(layout, is_scanned), arrays((2, 3, 2, 32))
    cache = arrays(*[(2, *map(sizes.get, layout))] * 2, dtype=dtype)
    expected = np.asarray(jax.jit(step)(cache, x, LENGTHS)[1])
    for array in cache:
        np.moveaxis(array, 1 + layout.index("t"), 0)[100:] = np.nan
    program = compiled(step, cache, x, LENGTHS, donate_argnums=0)
    assert kernels_in(program).count("attention") == 2 - is_scanned
    assert program.memory_analysis().temp_size_in_bytes < cache[0].nbytes / 8
    assert_agree(program(cache, x, LENGTHS)[1], expected, 1e-5 if dtype == jnp.float32 else 1e-2)


def returns_weights(q, k, v):
    weights = jax.nn.softmax(q @ k.mT)
    return weights @ v, weights


def wrong_total(q, k, v):
    e = jnp.exp((s := q @ q.mT) - s.max(-1, keepdims=True))
    return e / e.sum(-1)[..., None, :] @ q


def shown_again(s):
    """The second mask is needed, because tanh undoes the first."""
    s = jnp.tanh(jnp.where(mask := causal(s), s, -jnp.inf))
    e = jnp.where(mask, jnp.exp(s - s.max(-1, keepdims=True)), 0)
    return e / e.sum(-1, keepdims=True)


def with_edges(q, k, v):
    """The second product looks like the gradient of v, but its other side varies by key."""
    weights = jax.nn.softmax(q @ k.mT)
    return weights @ v, jnp.einsum("bhqk,bhqkd->bhkd", weights, q[..., None, :5] * v[:, :, None])


def unnormalized(s):
    return jnp.exp(s - s.max(-1, keepdims=True))


@jax.custom_vjp
def doubles_some(s):
    return s


doubles_some.defvjp(lambda s: (s, None), lambda _, g: (jnp.where(g > 0, 2 * g, g),))

DECLINED = {
    "returned": returns_weights,
    "another gradient": with_gradients(attend(doubles_some)),
    "the bias learns": jax.grad(lambda *a: attend(jnp.add)(*a[:3], a[0][0, 0, :, :1]).sum()),
    "the largest only": attend(lambda s: jnp.where(s > s.mean(-1, keepdims=True), s, -1e9)),
    "squared": attend(softmax=lambda s: jax.nn.softmax(s) ** 2),
    "values from weights": lambda q, k, v: (w := jax.nn.softmax(q @ k.mT)) @ (w.mT @ q),
    "another row's total": wrong_total,
    "a total of some keys": attend(softmax=shown_again),
    "features of edges": with_edges,
    "one key": lambda q, k, v: attend(softmax=unnormalized)(q, k[:, :, :1], v[:, :, :1]),
    "keys of no width": lambda q, k, v: attend()(q[..., :0], k[..., :0], v),
    "values of no width": lambda q, k, v: attend()(q, k, v[..., :0]),
}


@pytest.mark.parametrize("name", DECLINED)
def test_what_is_not_attention_is_left_alone(name):
    check(DECLINED[name], Q, K, V, forward=0)


@pytest.mark.parametrize(
    ("fun", "taken", "left"),
    [
        (attend(), (1, 64, 64, 128), (1, 64, 64, 768)),
        (attend(), (1000, 8, 8, 8), (1000, 2, 4, 8)),
        (with_gradients(attend()), (100, 16, 100, 8), (100, 1, 100, 8)),
        (lambda q, k, v: attend()(q, k.reshape(1, 8, -1).mT, v), (1, 99, 999, 8), (1, 1, 999, 8)),
    ],
)
def test_where_it_pays(fun, taken, left):
    def is_taken(groups, rows, keys, width):
        args = (jax.ShapeDtypeStruct((groups, n, width), jnp.float32) for n in (rows, keys, keys))
        return "attention" in kernels_in(jax.jit(bfc.accelerate(fun)).lower(*args))

    assert is_taken(*taken)
    assert not is_taken(*left)


def test_float64_is_left_alone(x64):
    check(attend(), *(a.astype(np.float64) for a in (Q, K, V)), forward=0, tolerance=1e-12)

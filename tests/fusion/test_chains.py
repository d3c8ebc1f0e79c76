"""Chains: what they take, that they give plain JAX's results, and when they step aside."""

import functools
import re

import hypothesis
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_same_bits, chains_in, compile_quickly, kernels_in
from helpers import on_each_instruction_set as on_each
from hypothesis import strategies as st
from jax import lax
from jax.experimental import checkify
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P
from rewriting import assert_close, normal

import jax_biasfc as bfc
from jax_biasfc._fusion import cost, read_ahead
from jax_biasfc._fusion.operations import Operation

pytestmark = [pytest.mark.cpu, pytest.mark.usefixtures("standard_promotion")]

WIDTH = 256
IDENTITY = np.eye(WIDTH, dtype=np.float32)


def compiled(fun, *args, **options):
    return compile_quickly(jax.jit(bfc.accelerate(fun), **options).lower(*args))


def others_in(program):
    """What XLA still runs beside the chains."""
    return re.findall(r" (fusion|dot|copy|while|conditional)\(", program.as_text())


def after_products(fun):
    """Hands `fun` two arrays that come from kernels, which leave finite values as they are."""
    return lambda w, a, b, *rest: fun(a @ w, b @ w, *rest)


def check(fun, *rest, rows=3, is_whole=True, compare=assert_close):
    args = IDENTITY, 16 * normal(rows, WIDTH), 16 * normal(rows, WIDTH, seed=1), *rest
    program = compiled(after_products(fun), *args)
    (steps,) = chains_in(program)
    assert not (is_whole and others_in(program))
    with jax.disable_jit():  # Within a program, XLA skips some roundings of narrow floats.
        expected = fun(*args[1:])
    for actual in on_each(program, *args).values():
        compare(actual, expected)
    return steps


def test_exact_operations():
    def fun(a, b, i, j, byte):
        a, b = jnp.where(i > 0, a, special), jnp.where(j > 1, a, b)
        i, j, p, q = i + (a > 0), j - (b > 0), a < b, a >= 0
        return (
            (a + b, a - b, a * b, -a, abs(a), a * a, jnp.maximum(a, b), jnp.minimum(b, a)),
            (a <= b, a > b, a == b, a != b, jnp.isfinite(a), lax.clamp(-1.0, a, 0.5), a.max(-1)),
            (i * j, i & j, i | j, i ^ j, jnp.maximum(i, j), jnp.minimum(i, j), i.astype(bool)),
            (i < j, i <= j, i == j, i != j, p & q, p | q, p ^ q, ~p, jnp.where(p, byte, 7)),
            [x.astype(t) for x in (a, i, p) for t in (jnp.bfloat16, jnp.float16, jnp.float32)],
            (a + byte, i + byte.astype(jnp.int32)),
        )

    special = np.resize(np.float32([np.nan, np.inf, -np.inf, 1e38, 70000]), WIDTH)
    rng = np.random.default_rng(0)
    i, j = rng.integers(-3, 4, (2, 3, WIDTH), np.int32) ** 11
    byte = rng.integers(0, 256, (3, WIDTH), np.uint8)
    check(fun, i, j, byte, is_whole=False, compare=assert_same_bits)


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16, jnp.float16])
def test_what_lies_between_the_products_of_models(dtype):
    def fun(a, b):
        a, b = a.astype(dtype), b.astype(dtype)
        functions = jnp.exp, jnp.tanh, jax.nn.silu, jax.nn.relu, jax.nn.gelu, lax.erf, lax.erfc
        return (
            [f(a) for f in functions],
            (jnp.sqrt(abs(a)), a / (2 + b**2), a**3, (3 + abs(a)) ** -1, abs(a) ** 2.0),
            (jax.nn.softmax(a), jax.nn.standardize(a), a * lax.rsqrt(jnp.mean(b * b, -1)[:, None])),
            (a.sum(0), abs(a).sum(), a.reshape(3, 4, -1).max((1, 2))),
        )

    check(fun)


def test_a_norm_is_one_step_and_products_of_one_input_are_another():
    def fun(w, x):
        x = x @ w[0]
        x *= lax.rsqrt(jnp.mean(x * x, -1, keepdims=True) + 1e-5)
        return jax.nn.silu(x @ w[1]) * (x @ w[2])

    args = [normal(WIDTH, WIDTH, seed=i) for i in range(3)], normal(2, WIDTH)
    program = compiled(fun, *args)
    assert chains_in(program) == ["dense rows dense+dense rows"]
    assert_close(program(*args), fun(*args))


def _cut(x, draw):
    axis = draw(st.integers(0, x.ndim - 1))
    return axis, draw(st.integers(1, x.shape[axis]))


def _moves(draw, x):
    """One random way to rearrange `x`, as a function of such an array and a scalar."""
    axis, size = _cut(x, draw)
    order, step = draw(st.permutations(range(x.ndim))), draw(st.integers(1, 3))
    shape = (-1, draw(st.sampled_from([n for n in (1, 2, 3, 4, 16) if x.size % n == 0])))
    return draw(
        st.sampled_from(
            [
                lambda x, at: x.transpose(order),
                lambda x, at: x.reshape(shape),
                lambda x, at: x.reshape(shape[1], 1, -1),
                lambda x, at: lax.slice_in_dim(x, size - 1, None, step, axis),
                lambda x, at: lax.dynamic_slice_in_dim(x, at, size, axis),
                lambda x, at: jnp.concatenate([x, 2 * x], axis),
                lambda x, at: jnp.stack(jnp.split(x, [size], axis)[:1] * 2, axis),
                lambda x, at: jnp.broadcast_to(x.sum(axis, keepdims=True), x.shape),
                lambda x, at: x - x.max(axis, keepdims=True),
                lambda x, at: x + at,
                lambda x, at: jnp.copy(x),
                lambda x, at: lax.dynamic_update_slice_in_dim(
                    x, -lax.slice_in_dim(x, 0, size, axis=axis), at, axis
                ),
                lambda x, at: lax.dynamic_update_slice_in_dim(
                    x, jnp.ones_like(lax.slice_in_dim(x, 0, size, axis=axis)), at - step, axis
                ),
                lambda x, at: jnp.tensordot(x, x, [[a for a in order if a != axis]] * 2)[:9, :9],
                lambda x, at: jnp.cumsum(x, axis),  # which cuts the chain
            ]
        )
    )


@hypothesis.settings(max_examples=max(40, hypothesis.settings().max_examples))
@hypothesis.given(st.data(), st.integers(-9, 9))
def test_random_programs(data, at):
    """Any earlier value may be read again, also after an update that could overwrite it."""
    types, moves = [jax.ShapeDtypeStruct((3, 2, 8), np.float32)] * 3, []
    for _ in range(data.draw(st.integers(2, 8))):
        i = len(types) - 1 - data.draw(st.integers(0, len(types) - 1))
        moves.append((i, _moves(data.draw, types[i])))
        types.append(jax.eval_shape(moves[-1][1], types[i], at))
    kept = data.draw(st.sets(st.integers(0, len(types) - 2), max_size=3))

    def fun(a, b, given, at):
        values = [a[:, :16].reshape(3, 2, 8), b[:, 1:17].reshape(3, 2, 8), given]
        for i, move in moves:
            values.append(move(values[i], at))
        return a, b, values[-1], [values[i] for i in kept]

    rng = np.random.default_rng(0)
    a, b, given = (
        rng.integers(-2, 3, shape).astype(np.float32) for shape in [(3, WIDTH)] * 2 + [(3, 2, 8)]
    )
    args = IDENTITY, a, b, jnp.asarray(given), np.int32(at)
    program = compiled(after_products(fun), *args)
    assert chains_in(program)
    assert_close(program(*args), compile_quickly(jax.jit(fun).lower(*args[1:]))(*args[1:]))
    np.testing.assert_array_equal(args[3], given)


def block(x, cache, w, at):
    """A small layer of attention, which updates its cache."""
    q, k = ((x @ w[name]).reshape(4, 1, -1) for name in "qk")
    cache = lax.dynamic_update_slice(cache, k.astype(cache.dtype), (0, at, 0))
    scores = jnp.where(jnp.arange(cache.shape[1]) <= at, q @ cache.swapaxes(1, 2), -jnp.inf)
    return x + (jax.nn.softmax(scores) @ cache).reshape(x.shape) @ w["o"], cache


def block_args(dtype=jnp.float32):
    w = {name: normal(WIDTH, WIDTH, seed=i) for i, name in enumerate("qko")}
    return normal(1, WIDTH), normal(4, 32, WIDTH // 4, dtype=dtype).copy(), w, np.int32(5)


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_a_donated_cache_is_updated_in_place(dtype):
    args = block_args(dtype)
    program, expected = compiled(block, *args, donate_argnums=1), block(*args)
    assert len(chains_in(program)) == 1
    assert "copy" not in others_in(program)
    address, actual = args[1].unsafe_buffer_pointer(), program(*args)
    assert actual[1].unsafe_buffer_pointer() == address
    np.testing.assert_allclose(actual[0], expected[0], atol=1e-4)
    assert_close(actual[1], expected[1])


def test_a_cache_that_is_passed_twice_keeps_its_old_values_for_the_other_use():
    def inner(x, cache, same, w, at):
        y, cache = block(x, cache, w, at)
        return y + same[:, 5].reshape(y.shape), cache

    def fun(x, cache, w, at):
        return bfc.accelerate(inner)(x, cache, cache, w, at)

    x, cache, w, at = block_args()
    expected = inner(x, cache, cache, w, at)
    assert_close(jax.jit(fun, donate_argnums=1)(x, cache, w, at), expected)


def test_a_donated_square_is_not_transposed_in_place():
    def fun(square, x, w, at):
        return lax.dynamic_update_slice(square, x @ w @ w, (at, 0)).T

    args = normal(WIDTH, WIDTH).copy(), normal(2, WIDTH), IDENTITY, np.int32(3)
    program, expected = compiled(fun, *args, donate_argnums=0), fun(*args)
    assert chains_in(program)
    assert_close(program(*args), expected)


def test_part_of_a_cache_may_be_copied_after_its_update():
    def fun(cache, x, w, at):
        old = cache[:2]
        return lax.dynamic_update_slice(cache, x @ w @ w, (at, 0)), jnp.copy(old) + 1

    args = normal(32, WIDTH), normal(2, WIDTH), IDENTITY, np.int32(1)
    program = compiled(fun, *args)
    assert chains_in(program)
    assert_close(program(*args), fun(*args))


def scanned(x, cache, w, at):
    return lax.scan(lambda carry, i: (block(*carry, w, at + i), i), (x, cache), jnp.arange(3))


def looped(x, cache, w, at):
    def body(carry):
        return *block(*carry[:2], w, carry[2]), carry[2] + 1

    return lax.while_loop(lambda carry: carry[2] < 8, body, (x, cache, at))


def branched(x, cache, w, at):
    return lax.cond(at > 0, block, lambda x, cache, *_: (x, cache), x, cache, w, at)


@pytest.mark.parametrize(
    "fun", [scanned, looped, branched, jax.checkpoint(block), jax.jit(block), bfc.accelerate(block)]
)
def test_inside_other_functions(fun):
    program = compiled(fun, *block_args())
    assert [(s.count("dense"), s.count("attention")) for s in chains_in(program)] == [(3, 1)]
    assert_close(program(*block_args()), fun(*block_args()))


def test_quantized_weights_of_both_versions():
    x, cache, w, at = block_args()
    w |= {"q": bfc.quantize(w["q"], bits=4), "o": bfc.quantize(w["o"], bits=5)}
    program = jax.jit(bfc.accelerate(block, as_arrays=True)).lower(x, cache, w, at).compile()
    (steps,) = chains_in(program)
    assert {"quantized", "quantized_v2"} < set(re.findall(r"\w+", steps))
    plain = w | {name: w[name].dequantize() for name in "qo"}
    assert_close(program(x, cache, w, at), block(x, cache, plain, at))


def test_what_no_chain_can_run_lies_between_two():
    def fun(w, x):
        return jnp.sort(jnp.tanh(x @ w) @ w) @ w @ w

    args = normal(WIDTH, WIDTH), normal(2, WIDTH)
    program = compiled(fun, *args)
    assert sorted(chains_in(program)) == ["dense dense", "dense rows dense"]
    assert_close(program(*args), fun(*args))


@pytest.mark.parametrize("side", ["operands", "results"])
def test_temporaries_do_not_pile_up_around_a_chain(side):
    def fun(weights, x):
        totals = []
        for w in weights:
            x = x @ (jnp.tan(w) if side == "operands" else w)
            totals.append(jnp.tan(x[0, :, None] * x).sum() if side == "results" else 0)
        return x, totals

    weights = [jax.ShapeDtypeStruct((1024, 1024), np.float32)] * 12
    program = compiled(fun, weights, np.ones((1, 1024), np.float32))
    assert max(steps.count("dense") for steps in chains_in(program)) <= 3


def test_a_large_broadcast_is_left_for_xla_to_fuse():
    def fun(w, x, table):
        return abs((x @ w @ w)[:, None] - table).min(1)

    program = compiled(fun, IDENTITY, IDENTITY[:64], jax.ShapeDtypeStruct((5000, WIDTH), "f4"))
    assert chains_in(program) == ["dense dense"]
    assert program.memory_analysis().temp_size_in_bytes < 1 << 20


def test_parts_of_a_cache_outlive_its_updates_without_a_copy_of_the_whole():
    def fun(w, x, cache, at):
        seen = []
        for i in range(4):
            x = jnp.tanh(x @ w)
            cache = lax.dynamic_update_slice(cache, x, (at + i, 0))
            cache = lax.dynamic_update_slice(cache, cache[4:7], (at - 2, 0))
            seen.append(lax.dynamic_slice(cache, (at + i - 3, 0), (4, WIDTH)))
        return cache, seen[0], jnp.stack(seen[1:])

    args = normal(WIDTH, WIDTH), normal(1, WIDTH), normal(1024, WIDTH).copy(), np.int32(5)
    program, expected = compiled(fun, *args, donate_argnums=2), fun(*args)
    assert chains_in(program)
    assert program.memory_analysis().temp_size_in_bytes < args[2].nbytes / 8
    assert_close(program(*args), expected)


def test_more_views_in_a_row_than_python_can_nest_calls():
    def fun(w, x, rows):
        for _ in range(600):
            rows = rows[1:]
        return x @ w @ w + rows[0], rows

    args = IDENTITY, normal(2, WIDTH), normal(602, WIDTH)
    assert_close(compiled(fun, *args)(*args), fun(*args))


def test_of_two_zeros_the_negative_one_is_the_smaller():
    check(
        lambda a, b: (jnp.maximum(0 * a, 0 * b), jnp.minimum(0 * a, 0 * b)),
        compare=assert_same_bits,
    )


def test_edges_of_the_arithmetic():
    signalling = np.full(WIDTH, 0x7F800001, np.uint32).view(np.float32)
    zeros = np.resize(np.float32([[0.0, -0.0], [-0.0, 0.0]]).repeat(WIDTH // 2, 1), (3, WIDTH))

    def fun(a, b, signalling, zeros):
        pick = functools.partial(jnp.where, a < np.inf)
        return pick(signalling, b).astype(jnp.bfloat16), pick(zeros, b).max(-1)

    check(fun, signalling, zeros, compare=assert_same_bits)


def test_functions_over_their_whole_range():
    large = np.geomspace(1e-37, 1e38, WIDTH // 2 - 4)
    x = np.float32([*large, *-large, 0, -0.0, np.inf, -np.inf, np.nan, -1, 9, 9.1])
    functions = jnp.log, jnp.log1p, jnp.expm1, jnp.sin, jnp.cos, jnp.floor, jnp.tanh, lax.erfc

    def fun(a, b, x, step):
        x = jnp.where(a < np.inf, x, b)
        return [f(x) for f in functions], x[0, -3:] ** step, x[0, -3:] ** (step + 0.5)

    def compare(actual, expected):
        jax.tree.map(functools.partial(np.testing.assert_allclose, rtol=2e-5), actual, expected)

    check(fun, x, np.int32(3), compare=compare)


def test_a_row_of_a_scaled_cache_is_all_that_is_computed():
    def fun(w, cache, at):
        return jnp.tanh((cache * 2.0)[at] @ w) @ w

    program = compiled(fun, IDENTITY, jax.ShapeDtypeStruct((20000, WIDTH), "f4"), np.int32(3))
    assert chains_in(program)
    assert program.memory_analysis().temp_size_in_bytes < 1 << 20


def test_products_that_are_reduced_at_once_do_not_all_exist():
    def fun(weights, x):
        return sum(jnp.max(x @ w, axis=-1) for w in weights)

    weights = [jax.ShapeDtypeStruct((32, 8000), np.float32)] * 16
    program = compiled(fun, weights, jax.ShapeDtypeStruct((64, 32), np.float32))
    assert program.memory_analysis().temp_size_in_bytes < 2 * 64 * 8000 * 4


def test_a_large_softmax_pays_for_a_chain_of_products_that_xla_would_keep():
    def fun(x, between=jax.nn.softmax):
        weights = between(x @ x.swapaxes(-1, -2))
        return weights @ x, weights  # Attention's own kernel would not give the weights.

    x = normal(16, 128, 48)
    program = compiled(fun, x)
    assert chains_in(program) == ["dense rows dense"]
    assert_close(program(x), fun(x))


def test_waiting_threads_are_told_of_later_weights_that_lie_outside_the_chain(monkeypatch):
    hints, after = [], read_ahead.after
    monkeypatch.setattr(read_ahead, "after", lambda *at: hints.append(after(*at)) or hints[-1])

    def fun(small, large, x):
        h = (x @ small @ small).astype(small.dtype)
        return h @ (h[0, :, None] * h[1]) @ large

    wide = 2 * cost.CACHED_BYTES // (2 * WIDTH)
    shapes = (WIDTH, WIDTH), (WIDTH, wide), (2, WIDTH)
    compiled(fun, *(jax.ShapeDtypeStruct(shape, jnp.bfloat16) for shape in shapes))
    small, *rest = [[2 * vector.shape[0] for vector in hint] for hint in hints]
    assert small[0] == 2 * WIDTH * WIDTH
    assert [len(hint) for hint in (small, *rest)] == [2, 1, 1, 0]
    assert sum(small) == rest[0][0] < 2 * WIDTH * wide


def test_one_call_of_a_kernel_is_no_chain():
    w = IDENTITY.astype(jnp.bfloat16)
    program = compiled(lambda w, x: jnp.tanh(x @ w), w, w[:2])
    assert (kernels_in(program), chains_in(program)) == (["dense"], [])


def test_a_program_that_gains_nothing_is_left_as_it_was():
    def fun(w, x):
        return lax.scan(lambda h, _: (jnp.tanh(h @ w), h), x, length=9)

    def operations(f):
        text = jax.jit(f).lower(IDENTITY[:3, :3], IDENTITY[0, :3]).as_text()
        return re.findall(r"stablehlo\.\w+", text)

    assert operations(bfc.accelerate(fun)) == operations(fun)


def test_results_that_go_unused_are_not_computed():
    fast = bfc.accelerate(lambda w, x: (x @ w @ w, jnp.tanh(x) @ w))
    program = jax.jit(lambda *args: fast(*args)[0]).lower(IDENTITY, IDENTITY[:2]).compile()
    assert chains_in(program) == ["dense dense"]


def mlp(x, w):
    return jnp.tanh(x @ w) @ w, w.sum()


def test_vmap_keeps_the_chain_and_what_is_not_mapped():
    args = normal(3, 2, WIDTH), normal(WIDTH, WIDTH)
    mapped = functools.partial(jax.vmap, in_axes=(1, None), out_axes=(0, None))
    program = jax.jit(mapped(bfc.accelerate(mlp))).lower(*args).compile()
    assert len(chains_in(program)) == 1
    assert_close(program(*args), mapped(mlp)(*args))


def test_derivatives_have_chains_too():
    x, w = normal(2, WIDTH), normal(WIDTH, WIDTH)

    def derivatives(transform):
        transposed = jax.linear_transpose(lambda x: transform(lambda x, w: x @ w @ w)(x, w), x)
        return jax.grad(lambda *a: transform(mlp)(*a)[0].sum(), (0, 1))(x, w), transposed(x)

    program = jax.jit(lambda: derivatives(bfc.accelerate)).lower().compile()
    assert len(chains_in(program)) >= 2
    assert_close(program(), derivatives(lambda f: f))


def test_checkify_still_sees_every_operation():
    fast = bfc.accelerate(lambda x, w: mlp(x, w)[0] / (x @ w))
    error, _ = checkify.checkify(fast, checkify.div_checks)(np.zeros((1, WIDTH), "f4"), IDENTITY)
    assert "division by zero" in error.get()


def test_effects_happen_once():
    seen = []

    def fun(x, w):
        jax.debug.callback(seen.append, x[0, 0])
        return mlp(x, w)

    jax.block_until_ready(bfc.accelerate(fun)(IDENTITY[:1], IDENTITY))
    jax.effects_barrier()
    assert seen == [1]


def test_no_chain_is_exported_or_shared_among_devices():
    x, w, fast = normal(4, WIDTH), normal(WIDTH, WIDTH), jax.jit(bfc.accelerate(mlp))
    assert chains_in(fast.lower(x, w))
    assert "jax_biasfc_" not in re.sub(r"loc\(.*", "", jax.export.export(fast)(x, w).mlir_module())
    rows = NamedSharding(jax.sharding.Mesh(jax.devices()[:2], "rows"), P("rows"))
    assert not chains_in(fast.lower(jax.device_put(x, rows), w))
    assert_close(fast(jax.device_put(x, rows), w), mlp(x, w))


def test_the_program_is_the_same_each_time():
    """Otherwise the persistent compilation cache would miss."""
    texts = {jax.jit(bfc.accelerate(scanned)).lower(*block_args()).as_text() for _ in range(3)}
    assert len(texts) == 1


# A row program that squares four floats, in the words of docs/architecture.md.
SQUARE = [2, 1, 4, 2, 1, *(0, 0, 0, 0, 0, 1), *(1, 0, 0, 0, 0, 1), 3]
SQUARE += [*(1, 0, 0, 0, 0), *(Operation.MULTIPLY, 1, 0, 0, 0), *(2, 1, 1, 0, 0)]


def send(steps, words):
    types = [jax.ShapeDtypeStruct((4,), np.float32), jax.ShapeDtypeStruct((1,), np.uint8)]
    call = jax.ffi.ffi_call("jax_biasfc_chain", types)
    return np.asarray(
        call(jnp.arange(4.0), steps=steps, program=np.array([0, *words], np.int64))[0]
    )


@pytest.mark.parametrize(
    ("steps", "changes", "message"),
    [
        ("rows rows", {}, "ends too soon"),
        ("", {}, "longer than its steps"),
        ("rows+rows", {}, "alone"),
        ("columns", {}, "no such step"),
        ("rows", {2: 5}, "outside its buffer"),
        ("rows", {7: 1}, "outside its buffer"),
        ("rows", {10: -1}, "outside its buffer"),
        ("rows", {10: 2**62}, "outside its buffer"),
        ("rows", {11: 0}, "out of range"),  # a store to an operand
        ("rows", {23: 99}, "bad instruction"),
        ("rows", {25: 5}, "bad instruction"),  # a register that holds nothing
    ],
)
def test_a_bad_program_is_an_error(steps, changes, message):
    np.testing.assert_array_equal(send("rows", SQUARE), [0, 1, 4, 9])
    with pytest.raises(jax.errors.JaxRuntimeError, match=message):
        send(steps, [changes.get(i, word) for i, word in enumerate(SQUARE)])

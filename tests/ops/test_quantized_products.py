"""`fc` on `QuantizedWeights`. The weights are packed by `oracle`, as docs/formats.md describes."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
from helpers import (
    assert_kernels,
    call,
    check,
    check_like_reference,
    integers,
    normal,
    ops_for,
    results_of,
    run,
)
from oracle import random_quantized

import jax_biasfc as bfc

# (M, K, N, group) around a panel of 16 columns, a block of 32, and the kernels for few and many
# rows. The groups divide K, leave a short one, or exceed it.
EDGES = [
    (1, 1, 1, 32),
    (1, 257, 65, 64),
    (3, 96, 17, 96),
    (6, 70, 33, None),
    (11, 300, 49, 128),
    (193, 33, 15, 1024),
    (2, 16451, 9, 160),
]


@pytest.mark.parametrize("rounds_x", [False, True])
@pytest.mark.parametrize("zero_point", [False, True])
@pytest.mark.parametrize("bits", [8, 4])
def test_tile_edges(rng, bits, zero_point, rounds_x):
    options = {"bits": bits, "zero_point": zero_point, "quantize_activations": rounds_x}
    calls = [
        call(
            "fc",
            normal(rng, m, k),
            random_quantized(rng, k, n, group_size=g, **options),
            normal(rng, n),
        )
        for m, k, n, g in EDGES
    ]
    check(ops_for("native"), calls)


def test_stored_zero_points_may_be_any_int8(rng):
    codes, zeros = rng.integers(-8, 8, (64, 64)), np.arange(-128, 128, 2).reshape(2, 64)
    stored = oracle.pack(
        codes, np.full((2, 64), 0.01), zeros, bits=4, group_size=32, quantize_activations=True
    )
    q = bfc.QuantizedWeights.from_dict(stored)
    check(ops_for("native"), [call("fc", normal(rng, m, 64), q) for m in (1, 9)])


@pytest.mark.parametrize(("bits", "zero_point"), [(8, True), (4, False)])
def test_tile_edges_of_the_gradient(rng, bits, zero_point):
    def dx(g, q):
        layer = functools.partial(bfc.fc, w=q, implementation="native")
        return jax.linear_transpose(layer, jnp.zeros((len(g), q.shape[0])))(g)[0]

    cases = [
        (
            normal(rng, m, n),
            random_quantized(rng, k, n, bits=bits, group_size=g, zero_point=zero_point),
        )
        for m, k, n, g in EDGES
    ]
    assert_kernels(["quantized"], dx, *cases[0])
    for (g, q), result in zip(cases, run(lambda cs: [dx(*c) for c in cs], cases), strict=True):
        oracle.einsum("mn,kn->mk", g, oracle.unpack(q.to_dict())).check(result, repr(q))


def test_stands_in_for_w(ops, rng):
    a, q = functools.partial(normal, rng), functools.partial(random_quantized, rng)
    folded = {"shape": (4, 5, 7, 10), "w_num_col_dims": 2, "transpose_w": True}
    stack = jax.tree.map(lambda *a: np.stack(a), *(q(70, 20, bits=4) for _ in range(3)))
    check(
        ops,
        [
            call("fc", a(70), q(70, 20, group_size=None), a(1, 20), activation="gelu"),
            call("fc", a(2, 3, 70), q(70, 20, bits=4, zero_point=True, group_size=64)),
            call("fc", a(2, 10, 7), q(70, 20, **folded), a(4, 5), x_num_col_dims=1),
            call("fc", a(2, 70), q(70, 20, quantize_activations=True, **folded), transpose_w=True),
            call("fc", a(2, 70), stack, a(20), w_index=-1),
            call("fc", a(2, 70), stack, w_index=7),
            call("xw_plus_b", a(70), q(70, 20, transpose_w=True), a(20)),
        ],
    )


def test_empty(ops, rng):
    calls = [
        call("fc", normal(rng, m, k), random_quantized(rng, k, n, **options), normal(rng, n))
        for m, k, n in [(0, 5, 3), (2, 0, 3), (2, 5, 0)]
        for options in ({"zero_point": True}, {"group_size": None, "quantize_activations": True})
    ]
    check(ops, calls)


def test_dtype_only_sets_the_results_type(ops, rng):
    x, q = normal(rng, 2, 40), functools.partial(random_quantized, rng, 40, 9)
    narrow = x.astype(jnp.bfloat16)
    check(
        ops,
        [
            call("fc", narrow, q(dtype="bfloat16"), returns=jnp.bfloat16),
            call(
                "fc", narrow, q(dtype="bfloat16", quantize_activations=True), returns=jnp.bfloat16
            ),
            call("fc", x, q(dtype="bfloat16")),
            call("fc", narrow, q()),
            call("fc", integers(rng, 40, dtype=np.int8), q(dtype="float16"), returns=jnp.float16),
            call("fc", x, q(), preferred_element_type=jnp.float16, returns=jnp.float16),
        ],
    )


def test_float64_operands(rng, x64):
    def program(ops, x, q, b):
        y, pull_back = jax.vjp(lambda x, b: ops.fc(x, q, b), x, b)
        return y, pull_back(y), ops.fc(x, q, b, preferred_element_type=jnp.float32)

    q = random_quantized(rng, 40, 9, bits=4, exact=True)
    check_like_reference(
        program, integers(rng, 2, 40, dtype=float), q, integers(rng, 9, dtype=float)
    )


@pytest.mark.parametrize("zero_point", [None, 127, -128])
def test_int8_activations_do_not_saturate(ops, zero_point):
    codes, ones = np.tile([-128, 127], (64, 1)), np.ones((2, 2))
    zeros = zero_point and ones * zero_point
    stored = oracle.pack(codes, ones, zeros, bits=8, group_size=32, quantize_activations=True)
    x = np.array([[127] * 64, [-127] * 64], np.float32)
    check(ops, [call("fc", x, bfc.QuantizedWeights.from_dict(stored))])


def test_int8_activations_of_any_size(ops, rng):
    q = random_quantized(rng, 70, 9, bits=4, quantize_activations=True)
    x = normal(rng, 5, 70) * np.array([[0], [1e-20], [1e20], [1], [1]], np.float32)
    x[3, 69], x[4, 0] = np.nan, np.inf
    for _, y, message in results_of(ops, [call("fc", x, q)]):
        oracle.fc(x[:3], q).check(y[:3], message)
        assert np.isnan(y[3:]).all(), message


@pytest.mark.parametrize("rounds_x", [False, True])
def test_derivatives_pass_straight_through_to_x_and_never_to_q(ops, rng, rounds_x):
    x, g = normal(rng, 3, 40), normal(rng, 3, 9)
    q = random_quantized(rng, 40, 9, quantize_activations=rounds_x)
    q = bfc.convert(q, format_version=1)  # whose scales are floats, and could have a gradient

    def program(x, q, g):
        tangent = jax.jvp(lambda x: ops.fc(x, q), [x], [x])[1]
        total = jax.grad(lambda *args: (ops.fc(*args) * g).sum(), (0, 1, 2), allow_int=True)
        dx, dq, db = total(x, q, g[0])
        return tangent, dx, jax.tree.leaves(dq)[1], db

    tangent, dx, d_scale, db = run(program, x, q, g)
    w = oracle.unpack(q.to_dict())
    oracle.fc(x, w).check(tangent)
    oracle.einsum("mn,kn->mk", g, w).check(dx)
    oracle.einsum("mn->n", g).check(db)
    np.testing.assert_array_equal(d_scale, 0)


@pytest.mark.parametrize("indexed", [False, True])
def test_scan_over_a_stack(rng, indexed):
    layers = [random_quantized(rng, 5, 5, bits=4, exact=True) for _ in range(3)]

    def program(ops, x, stack):
        def step(x, layer):
            return ops.fc(x, stack, w_index=layer) if indexed else ops.fc(x, layer), None

        layers = jnp.arange(3) if indexed else stack
        return jax.value_and_grad(lambda x: jax.lax.scan(step, x, layers)[0].sum())(x)

    check_like_reference(
        program, integers(rng, 2, 5), jax.tree.map(lambda *a: np.stack(a), *layers)
    )


def test_arguments_that_contradict_q(ops, rng):
    x, q = normal(rng, 32), random_quantized(rng, 32, 32)
    stack = jax.tree.map(lambda a: np.asarray(a)[None], q)
    for w, options, message in [
        (q, {"transpose_w": True}, "transpose_w=True contradicts w"),
        (q, {"w_num_col_dims": 2}, "w_num_col_dims=2 contradicts w"),
        (q, {"w_index": 0}, "w must be a stack"),
        (stack, {}, "w must have one stack axis with w_index, and none without"),
        (random_quantized(rng, 31, 32), {}, "K = 32.*K = 31"),
    ]:
        with pytest.raises(ValueError, match=f"fc: .*{message}"):
            ops.fc(x, w, **options)
    for op, args in [(ops.gemv, (q, x)), (ops.fc_int8, (x.astype(np.int8), q)), (ops.fc, (q, q))]:
        with pytest.raises(TypeError, match="must be an array; got a QuantizedWeights"):
            op(*args)

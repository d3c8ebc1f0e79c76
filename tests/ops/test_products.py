"""The values of `fc`, `xw_plus_b` and `gemv`."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
from helpers import assert_kernels, call, check, integers, normal, ops_for, run

import jax_biasfc as bfc

# (M, K, N) on both sides of what the kernels work in: vectors of 4 to 16 lanes, tiles of 4 to 12
# rows, 32 rows for dot products, strips 256 deep, blocks of 192 rows and 4096 columns, and a depth
# that is cut into slices. cpp/tests walks every edge.
EDGES = [
    (1, 1, 1),
    (1, 65, 129),
    (3, 7, 8),
    (5, 257, 25),
    (7, 15, 49),
    (16, 64, 64),
    (32, 33, 17),
    (33, 259, 63),
    (193, 9, 15),
    (2, 19, 4097),
    (2, 16451, 9),
]


@pytest.mark.parametrize("transpose_w", [False, True])
@pytest.mark.parametrize("w_dtype", [jnp.float32, jnp.bfloat16, jnp.float16, jnp.int8, jnp.float64])
def test_tile_edges(rng, w_dtype, transpose_w):
    dtype = np.float64 if w_dtype == jnp.float64 else np.float32
    calls = []
    for m, k, n in EDGES:
        w = rng.uniform(-128.9, 127.9, (n, k) if transpose_w else (k, n)).astype(w_dtype)
        x, b = normal(rng, m, k, dtype=dtype), normal(rng, n, dtype=dtype)
        calls.append(call("fc", x, w, b, transpose_w=transpose_w, returns=dtype))
    with jax.enable_x64(dtype == np.float64):
        check(ops_for("native"), calls)


def test_fc_flattens(ops, rng):
    a = functools.partial(normal, rng)
    check(
        ops,
        [
            call("fc", a(6), a(6, 5)),
            call("fc", a(2, 3, 6), a(6, 5), a(5)),
            call("fc", a(2, 3, 6), a(5, 6), a(1, 5), transpose_w=True),
            call("fc", a(2, 3, 6), a(18, 5), a(5), x_num_col_dims=1),
            call("fc", a(2, 3), a(6, 5), x_num_col_dims=0),
            call("fc", a(2, 6), a(6, 4, 5), a(4, 5)),
            call("fc", a(2, 6), a(6, 4, 5), a(20)),
            call("fc", a(2, 6), a(2, 3, 4, 5), a(1, 20), w_num_col_dims=2),
            call("fc", a(2, 3, 4), a(4, 3, 5), x_num_col_dims=1, w_num_col_dims=2),
            call("fc", a(2, 6), a(4, 5, 2, 3), a(4, 5), w_num_col_dims=2, transpose_w=True),
            call("fc", a(2, 3, 4), a(5, 3, 4), a(5), x_num_col_dims=1, transpose_w=True),
            call("fc", a(2, 300), a(300, 200), a(200), activation="silu", precision="highest"),
        ],
    )


@pytest.mark.parametrize("transpose_w", [False, True])
def test_w_index_follows_jax_numpy(ops, rng, transpose_w):
    x, w, b = integers(rng, 2, 9), integers(rng, 3, 9, 9), integers(rng, 9)
    indices = [0, 2, -1, -3, 3, -4, 2**31 - 1, -(2**31), np.int8(-2), np.uint8(200)]
    indices += [np.uint32(1), np.uint32(2**31 - 1)]

    def both(x, w, b, indices):
        fc = functools.partial(ops.fc, x, b=b, transpose_w=transpose_w)
        return [(fc(w, w_index=i), w[i]) for i in indices]

    for index, (y, picked) in zip(indices, run(both, x, w, b, indices), strict=True):
        np.testing.assert_array_equal(y, x @ (picked.T if transpose_w else picked) + b, str(index))


def test_w_index_of_64_bits(ops, rng, x64):
    x, w = integers(rng, 2, 9), integers(rng, 3, 9, 4)
    y = run(lambda *indices: [ops.fc(x, w, w_index=i) for i in indices], 1, -1)
    np.testing.assert_array_equal(y, x @ w[[1, -1]])


def test_w_index_with_other_options(ops, rng):
    a = functools.partial(normal, rng)
    check(
        ops,
        [
            call("fc", a(6), a(1, 6, 5), w_index=0, activation="relu"),
            call("fc", a(2, 6), a(3, 2, 3, 4, 5), a(4, 5), w_index=1, w_num_col_dims=2),
            call("fc", a(2, 6), a(200, 6, 5), w_index=np.int16(-2)),
            call("fc", a(40, 6), integers(rng, 3, 6, 5, dtype=np.int8), w_index=2),
        ],
    )


def test_xw_plus_b(ops, rng):
    a = functools.partial(normal, rng)
    i = functools.partial(integers, rng, dtype=np.int32)
    check(
        ops,
        [
            call("xw_plus_b", a(3, 6), a(6, 5), a(5)),
            call("xw_plus_b", a(6), a(6, 5), a(1, 5)),
            call("xw_plus_b", a(3, 6), a(5, 6), a(5), transpose_w=True),
            call("xw_plus_b", a(3, 6), a(6, 1), a(1)),
            call("xw_plus_b", i(3, 6), i(6, 5), i(5)),
        ],
    )


@pytest.mark.parametrize(
    "shapes",
    [
        pytest.param([((5, 7), (7,)), ((4, 5, 7), (7,)), ((1, 5, 7), (4, 7))], id="shared"),
        pytest.param([((5, 7), (4, 7)), ((6, 3, 7), (6, 7))], id="wrong-in-mace"),
        pytest.param(
            [((2, 1, 5, 7), (3, 7)), ((3, 5, 7), (2, 1, 7)), ((2, 1, 3, 5, 7), (4, 3, 7))],
            id="broadcast",
        ),
        pytest.param([((1001, n, n), (1001, n)) for n in (2, 3, 4, 16)], id="tiny"),
        pytest.param([((3, 3), (1001, 3)), ((3, 17, 65), (3, 65))], id="not-tiny"),
        pytest.param([((1, 5, 7), (0, 7)), ((2, 5, 0), (2, 0)), ((2, 0, 7), (7,))], id="empty"),
    ],
)
def test_gemv(ops, rng, shapes):
    operands = [(normal(rng, *a), normal(rng, *x), normal(rng, a[-2])) for a, x in shapes]
    check(ops, [call("gemv", *args) for args in operands] + [call("gemv", *operands[0][:2])])


@pytest.mark.cpu
def test_default_takes_a_kernel_only_where_it_pays():
    def layer(k, n):
        return jnp.ones((1, k)), jax.ShapeDtypeStruct((k, n), jnp.bfloat16)

    assert_kernels([], bfc.fc, *layer(4, 4))
    assert_kernels(["dense"], bfc.fc, *layer(4096, 4096))


@pytest.mark.parametrize("jit_disabled", [False, True])
def test_eager_call(ops, rng, jit_disabled):
    x, w, b = normal(rng, 3, 5), normal(rng, 5, 4), normal(rng, 4)
    with jax.disable_jit(jit_disabled):
        y = ops.fc(x, w, b)
    assert isinstance(y, jax.Array)
    oracle.fc(x, w, b).check(y)


def test_precision_reaches_xla():
    x = np.ones((2, 2), np.float32)
    for op in (bfc.fc, bfc.gemv, bfc.reference.fc, bfc.reference.gemv):
        assert (
            "precision = [HIGH, HIGH]"
            in jax.jit(functools.partial(op, precision="high")).lower(x, x).as_text()
        )

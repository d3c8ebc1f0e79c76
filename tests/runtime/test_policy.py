"""Each of the default's thresholds from both sides, and back ends that lack a kernel."""

import pathlib

import helpers
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_biasfc as bfc
from jax_biasfc._runtime import backends, policy

pytestmark = pytest.mark.cpu


def takes_kernel(rows, depth, columns, weights="float32", stacked=False, groups=()):
    """Whether the default lowers this product to a custom call. Nothing is allocated."""
    x = jax.ShapeDtypeStruct((*groups, rows, depth), np.float32)
    w = jax.ShapeDtypeStruct((*groups, *[2] * stacked, depth, columns), weights)

    def fc(x, w):
        return bfc.fc(x, w, w_index=1 if stacked else None)

    return bool(helpers.kernels_in(jax.jit(jax.vmap(fc) if groups else fc).lower(x, w)))


# For each threshold, the nearest product that takes the kernel, and the nearest that does not.
EDGES = {
    "small": ((1, 256, 256), (1, 255, 257)),
    "small, narrow weights": ((1, 128, 128, "bfloat16"), (1, 127, 129, "bfloat16")),
    "small, int8 weights": ((999, 128, 128, "int8"), (999, 127, 129, "int8")),
    "small, in groups": (
        (1, 64, 64, "float32", False, (16,)),
        (1, 64, 64, "float32", False, (15,)),
    ),
    "narrow weights": ((256, 128, 128, "bfloat16"), (257, 128, 128, "bfloat16")),
    "few rows": ((64, 256, 256), (65, 256, 256)),
    "few rows, in groups": (
        (16, 64, 128, "float32", False, (99,)),
        (17, 64, 128, "float32", False, (99,)),
    ),
    "tiny, in groups": (
        (16, 16, 16, "float32", False, (999,)),
        (17, 16, 16, "float32", False, (999,)),
    ),
    "shallow": ((65, 64, 2**16), (65, 63, 2**16)),
    "shallow, few rows": ((64, 63, 2**16), (65, 63, 2**16)),
    "stacked": ((256, 256, 256, "float32", True), (257, 256, 256, "float32", True)),
    "stacked, bf16": ((999, 128, 128, "bfloat16", True), (999, 128, 128, "float16", True)),
    "beyond the cache": ((256, 1024, 2048), (256, 1024, 2047)),
    "beyond the cache, many rows": ((256, 1024, 2048), (257, 1024, 2048)),
    "fresh pages": ((8192, 64, 1024), (8191, 64, 1024)),
}


@pytest.mark.parametrize("edge", EDGES)
def test_threshold(edge):
    assert [takes_kernel(*product) for product in EDGES[edge]] == [True, False]


def rewritten_to_kernel(fun, *shapes, dtype="bfloat16"):
    arrays = [jax.ShapeDtypeStruct(shape, dtype) for shape in shapes]
    return bool(helpers.kernels_in(jax.jit(bfc.accelerate(fun)).lower(*arrays)))


@pytest.mark.parametrize(
    ("native", "plain"),
    [
        ((512, 1024, 32), (512, 1024, 33)),
        ((2**14, 256, 16), (2**14, 255, 16)),
        ((2**14 - 1, 64, 16), (2**14, 64, 16)),
    ],
)
def test_thresholds_of_weights_that_come_first(native, plain):
    sizes = [((n, k), (k, m)) for n, k, m in (native, plain)]
    found = [rewritten_to_kernel(jnp.matmul, *shapes, dtype="float32") for shapes in sizes]
    assert found == [True, False]


def test_thresholds_of_caches():
    def scores(q, k):
        return jnp.einsum("hgd,thd->hgt", q, k)

    def update(cache, new):
        return jax.lax.dynamic_update_slice(cache, new, (1, 0))

    by_rows = [rewritten_to_kernel(scores, (2, rows, 64), (512, 2, 64)) for rows in (32, 33)]
    assert by_rows == [True, False]
    for native, plain in [
        (((64, 64), (1, 64)), ((63, 65), (1, 65))),
        (((128, 128), (64, 128)), ((128, 128), (65, 128))),
        (((128, 128), (8, 64)), ((128, 128), (9, 64))),
    ]:
        assert [rewritten_to_kernel(update, *shapes) for shapes in (native, plain)] == [True, False]
    assert not rewritten_to_kernel(update, (512, 512), (1, 512), dtype="float32")


@pytest.mark.parametrize("has_amx", [False, True])
def test_threshold_of_rewritten_integers(has_amx, monkeypatch):
    def fun(x, w):
        return jnp.matmul(x, w, preferred_element_type=jnp.int32)

    monkeypatch.setattr(backends, "has_amx", lambda: has_amx)
    found = [rewritten_to_kernel(fun, (m, 128), (128, 128), dtype="int8") for m in (32, 33)]
    assert found == [True, not has_amx]


def test_amx_is_detected():
    if not (cpuinfo := pathlib.Path("/proc/cpuinfo")).exists():
        pytest.skip("needs Linux")
    assert backends.has_amx() == ("amx_tile" in cpuinfo.read_text())


def bf16_takes_kernel(rows, x_type="bfloat16", depth=256, **options):
    x, w = (
        jax.ShapeDtypeStruct((rows, depth), x_type),
        jax.ShapeDtypeStruct((depth, 512), "bfloat16"),
    )
    return bool(helpers.kernels_in(jax.jit(lambda x, w: bfc.fc(x, w, **options)).lower(x, w)))


@pytest.mark.parametrize("instruction_set", ["avx512", "avx512bf16"])
def test_many_rows_of_bf16(instruction_set, monkeypatch):
    monkeypatch.setattr(backends, "instruction_set", lambda: instruction_set)
    monkeypatch.setattr(backends, "has_amx", lambda: False)
    has_pairs = instruction_set == "avx512bf16"
    assert bf16_takes_kernel(257) == has_pairs
    assert bf16_takes_kernel(257, "float32", precision="BF16_BF16_F32") == has_pairs
    assert not bf16_takes_kernel(257, "float32")
    assert not bf16_takes_kernel(257, depth=63)


def test_bf16_with_amx(monkeypatch):
    monkeypatch.setattr(backends, "has_amx", lambda: True)
    assert [bf16_takes_kernel(rows) for rows in (32, 33)] == [True, False]
    assert bf16_takes_kernel(33, "float32")


@pytest.mark.parametrize("has_amx", [False, True])
def test_fc_int8_and_chains_with_amx(has_amx, monkeypatch):
    def lowered(fun, rows, dtype):
        x, w = (jax.ShapeDtypeStruct(shape, dtype) for shape in ((rows, 128), (128, 128)))
        return helpers.kernels_in(jax.jit(lambda x, w: fun(x, w)).lower(x, w))

    def layers(x, w):
        return jnp.tanh(jnp.tanh(x @ w) @ w) @ w

    monkeypatch.setattr(backends, "has_amx", lambda: has_amx)
    for fun, dtype in (bfc.fc_int8, "int8"), (bfc.accelerate(layers), "bfloat16"):
        assert [bool(lowered(fun, rows, dtype)) for rows in (32, 33)] == [True, not has_amx]


def test_quantized_weights_take_the_kernel_at_any_size():
    x, q = np.ones((1, 2), np.float32), jax.eval_shape(bfc.quantize, np.ones((2, 1), np.float32))
    helpers.assert_kernels(["quantized"], bfc.fc, x, q)


@pytest.mark.parametrize(
    ("instruction_set", "depth", "columns", "weights", "native"),
    [
        ("avx2", 2048, 2048, "float32", True),
        ("avx2", 2047, 2048, "float32", False),
        ("avx2", 2048, 2047, "float32", False),
        ("avx2", 2048, 2048, "float64", False),
        ("portable", 2048, 2048, "float32", False),
    ],
)
def test_very_large_weights(instruction_set, depth, columns, weights, native, monkeypatch):
    monkeypatch.setattr(backends, "instruction_set", lambda: instruction_set)
    work = policy.ProductWork(
        groups=1, rows=257, depth=depth, columns=columns, indexed=False, weights=weights
    )
    assert policy.choose(work, "cpu").native == native


def test_a_call_on_its_own():
    assert [policy.pays_alone(size) for size in (32 << 20, (32 << 20) - 1)] == [True, False]


def test_a_kernel_that_the_back_end_lacks(monkeypatch):
    monkeypatch.setattr(backends, "has_handler", lambda platform, target: target != "int8")
    x, w = np.ones((1, 131), np.int8), np.ones((131, 137), np.int8)
    helpers.assert_kernels([], bfc.fc_int8, x, w)
    helpers.assert_kernels(["dense"], bfc.fc, x.astype(np.float32), w)
    np.testing.assert_array_equal(bfc.fc_int8(x, w), np.full((1, 137), 131))
    with pytest.raises(ValueError, match=r"fc_int8: .*needs the int8 kernel.* cpu has none"):
        bfc.fc_int8(x, w, implementation="native")


@pytest.mark.parametrize("name", ["xla", "reference"])
def test_the_xla_path_holds_no_primitive_of_ours(name):
    ops, x, w = helpers.ops_for(name), jnp.ones((2, 32)), jnp.ones((32, 32))

    def every_op(x, w, q):
        y = ops.fc(x, w, w[0], activation="gelu") + ops.fc(x, q) + ops.xw_plus_b(x, w, w[0])
        y += ops.gemv(w, x) + ops.bias_add(x, w[0]) + ops.axpy(x, x, x)
        codes = x.astype(np.int8), w.astype(np.int8)
        return (y + ops.fc_int8(*codes, None, 1.0, out_dtype=y.dtype)).sum()

    jaxpr = jax.make_jaxpr(jax.value_and_grad(every_op))(x, w, jax.eval_shape(bfc.quantize, w))
    assert "jax_biasfc" not in str(jaxpr)

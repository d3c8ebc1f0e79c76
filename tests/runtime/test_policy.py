"""A clear case of each side of each of the default's terms, and back ends that lack a kernel."""

import pathlib

import helpers
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_biasfc as bfc
from jax_biasfc._runtime import backends, costs, policy

pytestmark = pytest.mark.cpu


def takes_kernel(rows, depth, columns, weights="float32", stacked=False, groups=()):
    """Whether the default lowers this product to a custom call. Nothing is allocated."""
    x = jax.ShapeDtypeStruct((*groups, rows, depth), np.float32)
    w = jax.ShapeDtypeStruct((*groups, *[2] * stacked, depth, columns), weights)

    def fc(x, w):
        return bfc.fc(x, w, w_index=1 if stacked else None)

    return bool(helpers.kernels_in(jax.jit(jax.vmap(fc) if groups else fc).lower(x, w)))


# For each term of the cost, a product that takes the kernel, and a like one that does not.
PAIRS = {
    "a call": ((1, 512, 512), (1, 128, 128)),
    "widening": ((1, 160, 160, "bfloat16"), (1, 64, 64, "bfloat16")),
    "widening int8": ((999, 160, 160, "int8"), (9, 32, 32, "int8")),
    "groups": ((1, 64, 64, "float32", False, (64,)), (1, 64, 64, "float32", False, (4,))),
    "rows": ((16, 1024, 1024), (128, 1024, 1024)),
    "rows, narrow weights": ((128, 1024, 1024, "float16"), (1024, 1024, 1024, "float16")),
    "rows, in groups": (
        (4, 64, 128, "float32", False, (99,)),
        (32, 64, 128, "float32", False, (99,)),
    ),
    "a short sum": ((100, 128, 2**14, "float16"), (100, 16, 2**14, "float16")),
    "a stack": ((128, 1024, 1024, "float32", True), (512, 1024, 1024, "float32", True)),
    "a bf16 stack": ((4096, 256, 256, "bfloat16", True), (4096, 256, 256, "float16", True)),
    "weights from memory": ((128, 1024, 4096), (128, 1024, 512)),
    "fresh pages": ((16384, 128, 1024), (2048, 128, 1024)),
}


@pytest.mark.parametrize("term", PAIRS)
def test_cost(term):
    assert [takes_kernel(*product) for product in PAIRS[term]] == [True, False]


def rewritten_to_kernel(fun, *shapes, dtype="bfloat16"):
    arrays = [jax.ShapeDtypeStruct(shape, dtype) for shape in shapes]
    return bool(helpers.kernels_in(jax.jit(bfc.accelerate(fun)).lower(*arrays)))


@pytest.mark.parametrize(("columns", "is_native"), [(8, True), (512, False)])
def test_weights_that_come_first(columns, is_native):
    shapes = (4096, 512), (512, columns)
    assert rewritten_to_kernel(jnp.matmul, *shapes, dtype="float32") == is_native


def test_caches():
    def scores(q, k):
        return jnp.einsum("hgd,thd->hgt", q, k)

    def update(cache, new):
        return jax.lax.dynamic_update_slice(cache, new, (1, 0))

    for rows, is_read_in_place in [(8, True), (128, False)]:
        arrays = [
            jax.ShapeDtypeStruct(shape, "bfloat16") for shape in [(2, rows, 64), (512, 2, 64)]
        ]
        found = helpers.kernels_in(jax.jit(bfc.accelerate(scores)).lower(*arrays))
        assert ("interleaved" in found) == is_read_in_place
    for native, plain in [
        (((128, 128), (1, 128)), ((16, 16), (1, 16))),
        (((128, 128), (16, 128)), ((128, 128), (120, 128))),
        (((128, 128), (2, 64)), ((128, 128), (60, 64))),
    ]:
        assert [rewritten_to_kernel(update, *shapes) for shapes in (native, plain)] == [True, False]
    assert not rewritten_to_kernel(update, (512, 512), (1, 512), dtype="float32")


@pytest.mark.parametrize("has_amx", [False, True])
def test_rewritten_integers(has_amx, monkeypatch):
    def fun(x, w):
        return jnp.matmul(x, w, preferred_element_type=jnp.int32)

    monkeypatch.setattr(backends, "has_amx", lambda: has_amx)
    found = [rewritten_to_kernel(fun, (m, 128), (128, 128), dtype="int8") for m in (8, 128)]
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
    assert bf16_takes_kernel(1024) == has_pairs
    assert bf16_takes_kernel(1024, "float32", precision="BF16_BF16_F32") == has_pairs
    assert not bf16_takes_kernel(1024, "float32")
    assert not bf16_takes_kernel(1024, depth=16)


def test_bf16_with_amx(monkeypatch):
    monkeypatch.setattr(backends, "has_amx", lambda: True)
    assert [bf16_takes_kernel(rows) for rows in (8, 128)] == [True, False]
    assert bf16_takes_kernel(128, "float32")


@pytest.mark.parametrize("has_amx", [False, True])
def test_fc_int8_and_chains_with_amx(has_amx, monkeypatch):
    def lowered(fun, rows, dtype):
        x, w = (jax.ShapeDtypeStruct(shape, dtype) for shape in ((rows, 128), (128, 128)))
        return helpers.kernels_in(jax.jit(lambda x, w: fun(x, w)).lower(x, w))

    def layers(x, w):
        return jnp.tanh(jnp.tanh(x @ w) @ w) @ w

    monkeypatch.setattr(backends, "has_amx", lambda: has_amx)
    for fun, dtype in (bfc.fc_int8, "int8"), (bfc.accelerate(layers), "bfloat16"):
        assert [bool(lowered(fun, rows, dtype)) for rows in (8, 128)] == [True, not has_amx]


def test_quantized_weights_take_the_kernel_at_any_size():
    x, q = np.ones((1, 2), np.float32), jax.eval_shape(bfc.quantize, np.ones((2, 1), np.float32))
    helpers.assert_kernels(["quantized"], bfc.fc, x, q)


@pytest.mark.parametrize(
    ("instruction_set", "depth", "columns", "weights", "native"),
    [
        ("avx2", 4096, 4096, "float32", True),
        ("avx2", 1024, 4096, "float32", False),
        ("avx2", 2048, 1024, "float32", False),
        ("avx2", 4096, 4096, "float64", False),
        ("portable", 4096, 4096, "float32", False),
    ],
)
def test_very_large_weights(instruction_set, depth, columns, weights, native, monkeypatch):
    monkeypatch.setattr(backends, "instruction_set", lambda: instruction_set)
    work = costs.ProductWork(
        groups=1, rows=1024, depth=depth, columns=columns, indexed=False, weights=weights
    )
    assert policy.choose(work, "cpu").native == native


def test_a_call_on_its_own():
    assert [costs.pays_alone(size) for size in (1 << 30, 1 << 20)] == [True, False]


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

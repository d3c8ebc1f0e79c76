"""JAX's switches: `debug_nans`, `disable_jit`, x64 and donation."""

import functools

import helpers
import jax
import jax.numpy as jnp
import meshes
import numpy as np
import pytest
from meshes import normal

import jax_biasfc as bfc

NATIVE = helpers.ops_for("native")
X, W, B = normal(4, 32), normal(32, 32), normal(32)


def block(ops, x, w, b):
    h = ops.bias_add(ops.fc(x, w, b, activation="relu"), b)
    return ops.gemv(w, ops.axpy(b[None], h, x)).sum()


def step(ops):
    return jax.value_and_grad(functools.partial(block, ops), (0, 1, 2))


def test_debug_nans_is_silent_on_clean_values():
    with jax.debug_nans():
        results = step(NATIVE)(X, W, B)
        # The reference passes this product through a select whose other side is NaN.
        ones = np.ones((2, 2), np.int8)
        y = NATIVE.fc_int8(ones, ones, np.float32([1, 2]), 0.5, out_dtype=np.float32)
    meshes.assert_close(results, helpers.run(step(bfc.reference), X, W, B))
    np.testing.assert_array_equal(y, [[2, 3], [2, 3]])


def test_debug_nans_finds_a_nan_that_a_kernel_makes():
    infinite = np.full_like(X, np.inf)
    with jax.debug_nans(), pytest.raises(FloatingPointError, match="jax_biasfc"):
        jax.jit(lambda x: NATIVE.fc(x, W, activation="relu") + 1)(infinite).block_until_ready()


def test_disable_jit_still_runs_the_kernels(monkeypatch):
    x, w, b = X[:3], W, B  # a shape that no other test has compiled
    expected, q = helpers.run(step(bfc.reference), x, w, b), bfc.quantize(w)
    called, ffi_call = set(), jax.ffi.ffi_call

    def recorded(target, *args, **options):
        called.add(target.removeprefix("jax_biasfc_"))
        return ffi_call(target, *args, **options)

    monkeypatch.setattr(jax.ffi, "ffi_call", recorded)
    with jax.disable_jit():
        results, y = step(NATIVE)(x, w, b), NATIVE.fc(x, q)
    meshes.assert_close((results, y), (expected, x @ np.asarray(q.dequantize())))
    assert called == {"dense", "quantized", "bias_add", "axpy", "bias_grad", "axpy_grad"}


@pytest.mark.cpu
@pytest.mark.parametrize("mode", meshes.MODES)
def test_x64_keeps_every_digit_across_devices(mode, x64):
    mesh, x, w = meshes.square(mode), normal(4, 32, dtype=float), normal(32, 8, dtype=float)
    fc = functools.partial(NATIVE.fc, out_sharding=meshes.spec(""))
    with jax.set_mesh(mesh):
        y = fc(meshes.put(mesh, x, "_ ab"), meshes.put(mesh, w, "ab"))
    meshes.assert_close(y, x @ w, 1e-14)


def test_x64_leaves_narrower_types_alone(x64):
    q = jax.vmap(bfc.quantize)(np.stack([-W, W]))
    y = NATIVE.fc(X, q, B, w_index=np.int64(1))
    meshes.assert_close(y, X @ np.asarray(q.dequantize())[1] + B)
    assert NATIVE.bias_add(X, 1.0).dtype == np.float32


@pytest.mark.cpu
@pytest.mark.parametrize("mode", [None, *meshes.MODES])
def test_in_place_writes_into_a_donated_buffer(mode):
    def addresses(array):
        return [shard.data.unsafe_buffer_pointer() for shard in array.addressable_shards]

    values = normal(64, 32)
    x = (meshes.put(meshes.square(mode), values, "a b") if mode else jnp.asarray(values)) + 0
    before, add = (
        addresses(x),
        jax.jit(lambda x: NATIVE.bias_add(x, B, in_place=True), donate_argnums=0),
    )
    compiled = add.lower(x).compile()
    assert helpers.kernels_in(compiled) == ["bias_add"]
    y = compiled(x)
    assert x.is_deleted() and addresses(y) == before
    np.testing.assert_array_equal(y, values + B)


def test_donated_operand_of_a_product_is_read_before_it_is_overwritten():
    x = jnp.asarray(X) + 0
    y = jax.jit(NATIVE.fc, donate_argnums=0)(x, W)
    assert x.is_deleted()
    meshes.assert_close(y, X @ W)

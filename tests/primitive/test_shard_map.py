"""The ops inside `jax.shard_map`, where each device calls the kernel on its own part."""

import functools

import helpers
import jax
import meshes
import pytest
from jax import lax
from meshes import normal, spec

import jax_biasfc as bfc

pytestmark = pytest.mark.cpu

NATIVE = helpers.ops_for("native")
X, W1, B1, W2, B2 = normal(8, 32), normal(32, 64), normal(64), normal(64, 32), normal(32)


def mapped(fun, values, inputs, result, mode="explicit", **options):
    """`fun` under `shard_map`, with its arguments on the mesh."""
    mesh, texts = meshes.square(mode), inputs.split(",")
    values = [meshes.put(mesh, value, text) for value, text in zip(values, texts, strict=True)]
    specs = {"in_specs": tuple(map(spec, texts)), "out_specs": spec(result)}
    return jax.shard_map(fun, mesh=mesh, **specs, **options), values


def with_gradients(fun):
    def run(*values):
        y, pull_back = jax.vjp(fun, *values)
        return y, pull_back(y)

    return run


def mlp(ops, add_up, x, w1, b1, w2, b2):
    sums = add_up(ops.fc(ops.fc(x, w1, b1, activation="relu"), w2))
    return ops.axpy(b2[None], ops.bias_add(sums, b2), x)


@pytest.mark.parametrize("check_vma", [True, False])
def test_gradients_of_replicated_operands_are_summed_across_devices(check_vma):
    values = X, W1, B1, W2, B2
    local = functools.partial(mlp, NATIVE, lambda sums: lax.psum(sums, "b"))
    fun, placed = mapped(local, values, "a,_ b,b,b,", "a", check_vma=check_vma)
    compiled = helpers.compile_quickly(jax.jit(with_gradients(fun)).lower(*placed))
    whole = functools.partial(mlp, bfc.reference, lambda sums: sums)
    meshes.assert_close(compiled(*placed), helpers.run(with_gradients(whole), *values))
    kernels = {"dense", "bias_add", "axpy", "bias_grad", "axpy_grad"}
    assert set(helpers.kernels_in(compiled)) == kernels
    assert meshes.moved(compiled) == 0


def test_forward_mode_where_only_a_replicated_operand_moves():
    def local(x, w, b):
        return jax.jvp(lambda b: NATIVE.fc(x, w, b), (b,), (b,))[1]

    fun, placed = mapped(local, (X, W1, B1), "ab,,", "ab")
    meshes.assert_close(helpers.run(fun, *placed), X * 0 @ W1 + B1)


@pytest.mark.parametrize("name", ["native", "reference"])
def test_quantized_weights_split_along_n_and_k(name):
    ops, q = helpers.ops_for(name), bfc.quantize(W2, bits=4, zero_point=True)

    def local(x, q):
        assert q.shape == (32, 16)
        return lax.psum(ops.fc(x, q), "b")

    x, w = normal(8, 64), jax.device_get(q.dequantize())
    fun, (placed, q) = mapped(local, (x, q), "_ b,a b", "_ a")
    step = jax.jit(lambda x, q: with_gradients(lambda x: fun(x, q))(x))
    compiled = helpers.compile_quickly(step.lower(placed, q))
    meshes.assert_close(compiled(placed, q), (x @ w, (x @ w @ w.T,)))
    assert helpers.kernels_in(compiled) == ["quantized"] * 2 * (name == "native")


def test_cutting_a_group_is_refused():
    q, mesh = bfc.quantize(W2, group_size=64), meshes.square("auto")
    specs = jax.tree.map(lambda leaf: spec("_ a" if leaf.shape[1] > 1 else ""), q)
    fun = jax.shard_map(bfc.fc, mesh=mesh, in_specs=(spec("_ a"), specs), out_specs=spec("a"))
    with pytest.raises(ValueError, match="whole groups"):
        jax.eval_shape(fun, normal(8, 64), q)


def test_some_axes_manual_and_the_others_explicit():
    fun, (x, w) = mapped(NATIVE.fc, (X, W1), "a,", "a", axis_names={"a"})
    w = meshes.put(x.sharding.mesh, W1, "_ b")
    compiled = helpers.compile_quickly(jax.jit(fun).lower(x, w))
    meshes.assert_close(compiled(x, w), X @ W1)
    assert helpers.kernels_in(compiled) == ["dense"]
    plain, _ = mapped(jax.numpy.dot, (X, W1), "a,", "a", axis_names={"a"})
    assert meshes.moved(compiled) <= meshes.moved(jax.jit(plain).lower(x, w).compile())


def test_some_axes_manual_and_the_others_automatic():
    fun, placed = mapped(bfc.fc, (X, W1), "a,", "a", "auto", axis_names={"a"})
    meshes.assert_close(helpers.run(fun, *placed), X @ W1)
    fun, placed = mapped(NATIVE.fc, (X, W1), "a,", "a", "auto", axis_names={"a"})
    with pytest.raises(ValueError, match="mixes automatic axes"):
        jax.jit(fun).lower(*placed)

"""What is particular to a CUDA build. With a GPU, the rest of the suite runs on it too."""

import re

import helpers
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_biasfc as bfc
from jax_biasfc._runtime import backends, costs, policy

cuda_build = pytest.mark.skipif(not backends.has_kernels("cuda"), reason="built without CUDA")
on_gpu = pytest.mark.skipif(
    not backends.has_kernels("cuda") or jax.default_backend() != "gpu", reason="needs a GPU"
)


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def codes(*shape):
    return np.random.default_rng(shape).integers(-128, 128, shape, np.int8)


def quantized(bits):
    def fc(x, w, **options):
        return bfc.fc(x, bfc.quantize(jax.lax.stop_gradient(w), bits=bits), **options)

    return fc


X, W, B, IMAGE = normal(3, 96), normal(96, 40), normal(40), normal(2, 5, 5, 40)
# The op, its arguments, its target, and those of its gradient.
OPS = {
    "fc": (bfc.fc, (X, W, B), "dense", {"dense", "bias_grad"}),
    "xw_plus_b": (bfc.xw_plus_b, (X, W, B), "dense", {"dense", "bias_grad"}),
    "gemv": (bfc.gemv, (normal(3, 40, 96), X, B), "dense", {"dense", "bias_grad"}),
    "fc-8-bit": (quantized(8), (X, W), "quantized", {"quantized"}),
    "fc-4-bit": (quantized(4), (X, W), "quantized", {"quantized"}),
    "fc_int8": (bfc.fc_int8, (codes(3, 96), codes(96, 40)), "int8", None),
    "bias_add": (bfc.bias_add, (IMAGE, B), "bias_add", {"bias_grad"}),
    "axpy": (bfc.axpy, (normal(2, 40), IMAGE, IMAGE), "axpy", {"axpy_grad"}),
}
each_op = pytest.mark.parametrize("name", OPS)


def program(name, implementation):
    """The op's result and gradients, the arguments, and the targets that "native" calls."""
    op, arguments, target, backward = OPS[name]

    def fun(*arguments):
        if backward is None:
            return op(*arguments, implementation=implementation)
        y, vjp = jax.vjp(lambda *a: op(*a, implementation=implementation), *arguments)
        return y, vjp(y)

    return jax.jit(fun), arguments, {target, *(backward or ())}


def for_cuda(fun, *arguments):
    return fun.trace(*arguments).lower(lowering_platforms=("cuda",))


def assert_close(got, expected):
    for a, b in zip(jax.tree.leaves(got), jax.tree.leaves(expected), strict=True):
        np.testing.assert_allclose(a, b, rtol=0, atol=1e-5 * np.abs(b).max())


@cuda_build
@each_op
def test_op_and_gradient_lower_to_their_targets_with_a_workspace(name):
    fun, arguments, targets = program(name, "native")
    lowered = for_cuda(fun, *arguments)
    assert set(helpers.kernels_in(lowered)) == targets
    for call in re.findall(r"custom_call @jax_biasfc_.*", lowered.as_text()):
        assert call.endswith("xui32>)")


@cuda_build
@each_op
def test_a_cuda_build_runs_its_cpu_kernels(name):
    fun, arguments, targets = program(name, "native")
    arguments = jax.device_put(arguments, jax.devices("cpu")[0])
    compiled = fun.lower(*arguments).compile()
    assert set(helpers.kernels_in(compiled)) == targets
    assert "conditional" not in compiled.as_text()  # The choice of platform leaves no trace.
    assert_close(compiled(*arguments), program(name, "xla")[0](*arguments))


@cuda_build
def test_one_exported_program_holds_both_platforms_calls_for_any_number_of_rows():
    fun, (x, w), _ = program("fc_int8", "native")
    any_rows = jax.ShapeDtypeStruct(jax.export.symbolic_shape("rows, 96"), x.dtype)
    exported = jax.export.export(
        fun, platforms=("cpu", "cuda"), disabled_checks=bfc.export_checks()
    )(any_rows, w)
    calls = re.findall(r"custom_call @jax_biasfc_int8.*", exported.mlir_module())
    assert {"xui32>)" in call for call in calls} == {False, True}
    np.testing.assert_array_equal(exported.call(x, w), x.astype(np.int32) @ w.astype(np.int32))


@cuda_build
@pytest.mark.cpu
@pytest.mark.parametrize(
    "target", sorted({t for op in OPS.values() for t in (op[2], *(op[3] or ()))})
)
def test_cuda_handlers_accept_what_python_sends(target, monkeypatch):
    """On the CPU, XLA decodes a CUDA handler's whole call, and finds only the stream missing."""
    from jax_biasfc import _cuda

    name = next(name for name in OPS if target in program(name, "native")[2])
    jax.ffi.register_ffi_target(f"cuda_{target}", _cuda.handlers()[target], platform="cpu")
    real = jax.ffi.ffi_call

    def redirected(called, types, **options):
        if called == f"jax_biasfc_{target}":
            return real(f"cuda_{target}", types, **options)
        return real(called, types[:-1], **options)

    monkeypatch.setattr(jax.ffi, "ffi_call", redirected)
    monkeypatch.setattr(jax.lax, "platform_dependent", lambda cuda, default: cuda())
    fun, arguments, _ = program(name, "native")
    jax.clear_caches()  # Functions that were lowered earlier would keep their calls.
    with pytest.raises(Exception, match="Failed to get platform stream") as error:
        jax.block_until_ready(fun(*arguments))
    jax.clear_caches()
    assert re.search(r"bad operands at: \d+\)", str(error.value))


@cuda_build
def test_zero_points_take_the_formula(monkeypatch):
    monkeypatch.setattr(policy, "choose", lambda work, platform: costs.Choice(True, "measured"))

    def lowered(implementation):
        fun = jax.jit(lambda x, w: bfc.fc_int8(x, w, x_zero_point=1, implementation=implementation))
        return for_cuda(fun, codes(3, 96), codes(96, 40))

    assert helpers.kernels_in(lowered(None)) == []
    with pytest.raises(ValueError, match=r"needs the int8_zero_points kernel.* cuda has none"):
        lowered("native")


@each_op
def test_the_default_leaves_cuda_to_xla(name):
    fun, arguments, _ = program(name, None)
    assert helpers.kernels_in(for_cuda(fun, *arguments)) == []


@cuda_build
def test_the_policy_alone_turns_a_kernel_on(monkeypatch):
    monkeypatch.setattr(policy, "choose", lambda work, platform: costs.Choice(True, "measured"))
    fun = jax.jit(lambda x, w: bfc.fc(x, w))
    assert helpers.kernels_in(for_cuda(fun, normal(1, 97), normal(97, 41))) == ["dense"]


@pytest.mark.skipif(backends.has_kernels("cuda"), reason="built with CUDA")
def test_a_cpu_build_says_how_to_get_cuda_kernels():
    fun, arguments, _ = program("fc", "native")
    with pytest.raises(ValueError, match="JAX_BIASFC_CUDA=ON"):
        for_cuda(fun, *arguments)


@on_gpu
def test_split_sums_replay_in_a_cuda_graph():
    def layers(x, w, implementation):
        for _ in range(6):
            x = bfc.fc(x, w, implementation=implementation) / 32
        return x

    options = {
        "xla_gpu_enable_command_buffer": "FUSION,CUSTOM_CALL",
        "xla_gpu_graph_min_graph_size": 1,
    }
    graph = jax.jit(lambda x, w: layers(x, w, "native"), compiler_options=options)
    w = jnp.asarray(normal(1024, 1024))
    for x in normal(5, 1, 1024):
        # These would take over any memory that the graph uses without owning it.
        bystanders = [jnp.full(1 << size, 7.0) for size in range(8, 21)]
        got = graph(x, w)
        np.testing.assert_array_equal(got, graph(x, w))
        assert_close(got, layers(x, w, "xla"))
        assert all((np.asarray(array) == 7).all() for array in bystanders)


@on_gpu
def test_indices_beyond_32_bits():
    x = jnp.ones((65536, 32769), jnp.bfloat16)
    b = (np.arange(32769) % 64).astype(jnp.bfloat16)
    y, vjp = jax.vjp(lambda b: bfc.bias_add(x, b, implementation="native"), b)
    expected = b.astype(np.float32) + 1
    np.testing.assert_array_equal(np.asarray(y[-1], np.float32), expected)
    np.testing.assert_array_equal(np.asarray(vjp(y)[0], np.float32), expected * 65536)
    sums = bfc.fc(
        x[0], y, transpose_w=True, preferred_element_type=np.float32, implementation="native"
    )
    np.testing.assert_array_equal(sums, np.full(65536, expected.sum()))

"""`accelerate(export_kernels=True)`: an exported program keeps single kernels, for any sizes."""

import itertools
import re
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import stored_images
from helpers import compile_quickly, kernels_in
from jax import export, lax
from rewriting import assert_close, normal

import jax_biasfc as bfc

pytestmark = [pytest.mark.cpu, pytest.mark.usefixtures("standard_promotion")]
BF16 = jnp.bfloat16


def varying(shape, dtype=jnp.float32):
    return jax.ShapeDtypeStruct(export.symbolic_shape(shape), dtype)


def exported(fun, *args, platforms=None, **options):
    fast = bfc.accelerate(fun, as_arrays=True, export_kernels=True, **options)
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        program = export.export(fast, platforms=platforms, disabled_checks=bfc.export_checks())
        return export.deserialize(program(*args).serialize())


def run(program, *args):
    """Its result, and the kernels that gave it."""
    compiled = compile_quickly(jax.jit(program.call).lower(*args))
    assert "jax_biasfc_chain" not in compiled.as_text()
    return compiled(*args), kernels_in(compiled)


def floats(tree):
    def is_packed(node):
        return isinstance(node, bfc.QuantizedWeights)

    return jax.tree.map(lambda a: a.dequantize() if is_packed(a) else a, tree, is_leaf=is_packed)


@jax.jit
def own_layer(x, w):
    return bfc.fc(x, w, activation="relu")


def encoder(p, tokens):
    x = p["table"][tokens] @ p["packed"]
    x = jax.nn.softmax(x @ x.mT) @ x
    x = lax.scan(lambda x, w: (jnp.tanh(x @ w.astype(x.dtype)), None), x, p["stack"])[0]
    x = own_layer(x, p["stack"][0]) @ (p["codes"] * p["scale"])
    exact = jnp.matmul(jnp.ones_like(x, "int8"), p["codes"], preferred_element_type="int32")
    return x @ p["wide"].T + p["wide"][:, 0], jnp.einsum("nk,bsk->nbs", p["wide"], x), exact


def encoder_params():
    return {
        "table": normal(8, 64),
        "packed": bfc.quantize(normal(64, 256), bits=4),
        "stack": normal(2, 256, 256, dtype=BF16),
        "codes": (normal(256, 256) * 400).astype(jnp.int8),
        "scale": normal(256) / 16,
        "wide": normal(512, 256),
    }


@pytest.mark.parametrize("is_symbolic", [False, True])
def test_every_product_with_weights_keeps_its_kernel(is_symbolic):
    p, batches = encoder_params(), [np.arange(6).reshape(2, 3), np.array([[5]])][: 1 + is_symbolic]
    own_layer(normal(2, 3, 256), p["stack"][0])  # This trace must not be used again.
    program = exported(encoder, p, varying("b, s", jnp.int32) if is_symbolic else batches[0])
    for tokens in batches:
        y, kernels = run(program, p, tokens)
        assert kernels == ["dense"] * 4 + ["int8"] * (not is_symbolic) + ["quantized", "scaled"]
        assert_close(y, jax.jit(encoder)(floats(p), tokens))


def test_a_cache_is_read_in_place_and_exact_gelu_gets_a_kernel():
    def decoder(cache, q, layers):
        def block(carry, layer):
            cache, q = carry
            cache = lax.dynamic_update_slice(cache, q[None], (layer, 0, 1, 0))
            weights = jax.nn.softmax(jnp.einsum("gtd,gsd->gts", q, cache[layer]))
            mixed = jnp.einsum("gts,gsd->gtd", weights, cache[layer])
            return (cache, jax.nn.gelu(4 * mixed, approximate=False)), None

        return lax.scan(block, (cache, q), layers)[0]

    args = normal(3, 2, 8, 16), normal(2, 3, 16), jnp.array([0, 2, -2, 7, -9])
    specs = export.symbolic_args_specs(args, ("_, b, _, _", "b, t, _", None), ["t <= 8"])
    for given in (args, specs):
        y, kernels = run(exported(decoder, *given), *args)
        assert kernels == ["convolution", "dense", "dense"]
        assert_close(y, jax.jit(decoder)(*args))


def test_it_also_serves_jit_other_platforms_and_no_fusing():
    def fun(w, x):
        return jnp.tanh(x @ w) @ w

    q, x = bfc.quantize(normal(32, 32)), normal(2, 32)
    expected = fun(q.dequantize(), x)
    assert_close(bfc.accelerate(fun, as_arrays=True, export_kernels=True)(q, x), expected)
    for options in ({"fuse": False}, {"platforms": ["cpu", "tpu"]}):
        y, kernels = run(exported(fun, q, varying("b, 32"), **options), q, x)
        assert len(kernels) == 2
        assert_close(y, expected)
    portable = export.export(bfc.accelerate(fun), platforms=["cpu", "tpu"])(floats(q), x)
    assert_close(portable.call(floats(q), x), expected)


@pytest.mark.parametrize("shape", ["2, 32, 6, 6", "b, 32, h + 5, w + 5"])
def test_convolutions_keep_their_kernels_and_epilogues(shape):
    p, x = stored_images.arguments()
    program = exported(stored_images.program, p, varying(shape))
    y, kernels = run(program, p, x)
    assert kernels == stored_images.KERNELS
    assert_close(y, jax.jit(stored_images.program)(floats(p), x))
    # Layers pass each other their results with nothing between: no norm, and no change of layout.
    calls = re.findall(r"(%\S+) = \S+ @jax_biasfc_\w+\((%\w+)", program.mlir_module())
    assert all(x == before for (before, _), (_, x) in itertools.pairwise(calls[:3]))


def test_sizes_that_a_kernel_cannot_take_leave_the_convolution_to_xla():
    def fun(w, x, padding="SAME"):
        return lax.conv(x, w, (2,), padding)

    w, x = normal(16, 16, 3), normal(2, 16, 7)
    assert_close(run(exported(fun, w, varying("b, 16, n")), w, x)[0], fun(w, x))
    fast = bfc.accelerate(lambda w, x: fun(w, x, "VALID"), export_kernels=True)
    with pytest.warns(UserWarning, match="convolutions to XLA"):
        program = export.export(fast)(
            *export.symbolic_args_specs((w, x), ("_, _, k", "_, _, k + 4"))
        )
    assert_close(run(program, w, x)[0], fun(w, x, "VALID"))


def test_calls_that_are_no_stored_format_stay_out():
    p, x = floats(stored_images.arguments())
    gradient = jax.grad(lambda p, x: stored_images.program(p, x).sum())
    y, kernels = run(exported(gradient, p, x), p, x)
    assert set(kernels) == {"convolution", "max_pool"}
    assert_close(y, jax.jit(gradient)(p, x))


def test_the_stored_image_program_still_runs():
    p, x = stored_images.arguments()
    y, kernels = run(export.deserialize(stored_images.PATH.read_bytes()), p, x)
    assert kernels == stored_images.KERNELS
    assert_close(y, jax.jit(stored_images.program)(floats(p), x))


def test_a_portable_export_of_quantized_weights_warns_once():
    def layers(p, x):
        return x @ p[0] @ p[1]

    packed = [bfc.quantize(normal(32, 64)), bfc.quantize(normal(64, 16), bits=4)], normal(2, 32)
    for fun, args in [(layers, packed), (stored_images.program, stored_images.arguments())]:
        portable = export.export(bfc.accelerate(fun, as_arrays=True))
        with pytest.warns(UserWarning, match="export_kernels=True") as caught:
            assert "@jax_biasfc_" not in portable(*args).mlir_module()
        assert len(caught) == 1
        with warnings.catch_warnings():
            warnings.simplefilter("error", UserWarning)
            portable(*floats(args))

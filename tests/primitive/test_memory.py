"""What XLA allocates around a kernel. The kernels' own scratch is in benchmarks/ops/memory.py."""

import functools
import re

import jax
import jax.numpy as jnp
import pytest
from helpers import compile_quickly, kernels_in
from jax import ShapeDtypeStruct as Spec

import jax_biasfc as bfc

SIZE = 4096
fc = functools.partial(bfc.fc, implementation="native")


def temporaries(fun, *args):
    compiled = compile_quickly(jax.jit(fun).lower(*args))
    assert kernels_in(compiled)
    # Each call on CUDA has a workspace, whose size does not grow with the weights.
    workspaces = re.findall(r"u32\[(\d+)\]\S* custom-call", compiled.as_text())
    return compiled.memory_analysis().temp_size_in_bytes - 4 * sum(map(int, workspaces))


def value_and_dx(fun):
    return jax.value_and_grad(lambda *args: (fun(*args) ** 2).sum())


def quantized(shape=(SIZE, SIZE), **options):
    quantize = functools.partial(bfc.quantize, **options)
    return jax.eval_shape(jax.vmap(quantize) if len(shape) == 3 else quantize, Spec(shape, "f"))


@pytest.mark.parametrize("transpose_w", [False, True])
@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16, jnp.float16, jnp.int8])
def test_weights_are_never_copied(dtype, transpose_w):
    layer = value_and_dx(functools.partial(fc, transpose_w=transpose_w))
    w = Spec((SIZE, SIZE), dtype)
    assert temporaries(layer, Spec((16, SIZE), "f"), w) < w.size * w.dtype.itemsize / 16


@pytest.mark.cpu
@pytest.mark.parametrize("kind", ["bfloat16", "float16", "int8", "quantized"])
def test_the_default_does_not_widen_weights_for_one_row(kind):
    w = quantized(bits=4) if kind == "quantized" else Spec((SIZE, SIZE), kind)
    assert temporaries(bfc.fc, Spec((1, SIZE), "f"), w) < SIZE * SIZE / 64


@pytest.mark.parametrize("rows", [1, 512])
@pytest.mark.parametrize(
    "options",
    [{}, {"bits": 4, "zero_point": True, "transpose_w": True}, {"quantize_activations": True}],
    ids=str,
)
def test_quantized_weights_are_never_rebuilt(rows, options):
    activations = 4 * rows * SIZE
    used = temporaries(value_and_dx(fc), Spec((rows, SIZE), "f"), quantized(**options))
    assert used < 4 * activations + SIZE * SIZE / 64


@pytest.mark.parametrize("kind", ["bfloat16", "quantized"])
def test_w_index_copies_no_layer_out_of_the_stack(kind):
    def network(x, stack):
        return jax.lax.scan(lambda x, i: (fc(x, stack, w_index=i), None), x, jnp.arange(3))[0]

    stack = quantized((3, SIZE, SIZE)) if kind == "quantized" else Spec((3, SIZE, SIZE), kind)
    assert temporaries(value_and_dx(network), Spec((1, SIZE), "f"), stack) < SIZE * SIZE / 64


@pytest.mark.parametrize("transpose_w", [False, True])
def test_other_products_copy_no_weights(transpose_w):
    int8 = functools.partial(bfc.fc_int8, transpose_w=transpose_w, implementation="native")
    assert temporaries(int8, Spec((1, SIZE), "i1"), Spec((SIZE, SIZE), "i1")) < SIZE
    flattened = functools.partial(fc, w_num_col_dims=2, transpose_w=transpose_w)
    assert temporaries(flattened, Spec((1, SIZE), "f"), Spec((64,) * 4, "f")) < 16 * SIZE


@pytest.mark.cpu
def test_an_operand_that_is_updated_in_place_is_not_copied():
    def attend(cache, row, i):
        cache = jax.lax.dynamic_update_slice(cache, row, (i, 0))
        return cache, fc(row, cache, transpose_w=True), fc(cache, row, transpose_w=True)

    step = jax.jit(attend, donate_argnums=0)
    compiled = step.lower(Spec((SIZE, 64), "f"), Spec((1, 64), "f"), 0).compile()
    assert kernels_in(compiled)
    assert compiled.memory_analysis().temp_size_in_bytes < SIZE


def test_gemv_does_not_replicate_a_shared_side():
    gemv = functools.partial(bfc.gemv, implementation="native")
    assert temporaries(gemv, Spec((1, 512, 512), "f"), Spec((64, 512), "f")) < 1024
    assert temporaries(gemv, Spec((64, 8, SIZE), "f"), Spec((SIZE,), "f")) < 1024


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_in_place_needs_no_second_buffer(dtype):
    x, b = Spec((8, 64, 32, 32), dtype), Spec((64,), dtype)
    add = functools.partial(bfc.bias_add, axis=1, activation="relu", implementation="native")
    assert "output_operand_alias" not in jax.jit(add).lower(x, b).as_text()
    lowered = jax.jit(functools.partial(add, in_place=True), donate_argnums=0).lower(x, b)
    memory = compile_quickly(lowered).memory_analysis()
    assert memory.alias_size_in_bytes == x.size * x.dtype.itemsize
    assert memory.temp_size_in_bytes < 4096


def test_take_reads_only_its_rows():
    table = quantized(bits=4, zero_point=True, transpose_w=True)
    lowered = jax.jit(bfc.QuantizedWeights.take).lower(table, Spec((2,), "i"))
    assert lowered.compile().memory_analysis().temp_size_in_bytes < SIZE * SIZE / 64

"""Convolutions and pooling under `accelerate`, against JAX.

Most operands are small integers, so that every sum is exact and the results must be equal.
"""

import re

import hypothesis
import hypothesis.strategies as st
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import (
    assert_same_bits,
    chains_in,
    compile_quickly,
    configured,
    integers,
    kernels_in,
    normal,
    on_each_instruction_set,
    run,
)
from jax import lax

import jax_biasfc as bfc
from jax_biasfc._runtime import ffi

pytestmark = [pytest.mark.cpu, pytest.mark.usefixtures("standard_promotion")]

LAST, FIRST = ("NHWC", "HWIO", "NHWC"), ("NCHW", "OIHW", "NCHW")
RING = [(0, 0), (1, 1), (1, 1), (0, 0)]


def conv(x, w, stride=1, padding="SAME", layout=LAST, **options):
    return lax.conv_general_dilated(x, w, (stride,) * 2, padding, None, None, layout, **options)


def compiled(fun, *args):
    """It must leave no convolution and no pooling to XLA."""
    program = compile_quickly(jax.jit(bfc.accelerate(fun)).lower(*args))
    left = re.findall(r" (?:convolution|select-and-scatter)\(", program.as_text())
    # XLA spells a long sum of its own as windows too.
    assert not left + re.findall(r" reduce-window\(.*reduce_window", program.as_text())
    return program


def checked(fun, *args, tolerance=0, program=None):
    """The compiled program, once its results agree with JAX's on every instruction set."""
    program, expected = program or compiled(fun, *args), run(fun, *args)
    for name, results in on_each_instruction_set(program, *args).items():
        for got, want in zip(jax.tree.leaves(results), jax.tree.leaves(expected), strict=True):
            assert got.dtype == want.dtype
            got, want = got.astype(np.float64), want.astype(np.float64)
            np.testing.assert_allclose(got, want, tolerance, tolerance, err_msg=name, strict=True)
    return program


def with_gradients(fun):
    def both(*args):
        y, back = jax.vjp(fun, *args)
        return y, back((jnp.arange(y.size) % 5 - 2).astype(y.dtype).reshape(y.shape))

    return both


@st.composite
def geometries(draw):
    def each(low, high):
        return draw(st.tuples(*[st.integers(low, high)] * rank))

    rank, groups = draw(st.integers(1, 3)), draw(st.sampled_from([1, 1, 2, 19]))
    channels, columns = (draw(st.sampled_from([1, 1, 2, 9, 17])) for _ in range(2))
    taps, dilation, spread, lows, highs = (
        each(1, 3),
        each(1, 2),
        each(1, 3),
        each(-1, 2),
        each(0, 2),
    )
    spans = [(n - 1) * d + 1 for n, d in zip(taps, dilation, strict=True)]
    sizes = [span + extra for span, extra in zip(spans, each(1, 3), strict=True)]
    specs = [tuple(draw(st.permutations(range(rank + 2)))) for _ in range(3)]
    x_shape = np.array([draw(st.integers(1, 2)), groups * channels, *sizes])[np.argsort(specs[0])]
    w_shape = np.array([groups * columns, channels, *taps])[np.argsort(specs[1])]
    options = {
        "window_strides": each(1, 3),
        "padding": list(zip(lows, highs, strict=True)),
        "lhs_dilation": spread if draw(st.booleans()) else None,
        "rhs_dilation": dilation,
        "dimension_numbers": lax.ConvDimensionNumbers(*specs),
        "feature_group_count": groups,
    }
    return x_shape, w_shape, options


@hypothesis.given(geometries())
def test_any_geometry_has_the_values_and_gradients_of_jax(geometry):
    (*shapes, options), rng = geometry, np.random.default_rng(0)
    fun = with_gradients(lambda x, w: lax.conv_general_dilated(x, w, **options))
    args = [integers(rng, *shape) for shape in shapes]
    program = compile_quickly(jax.jit(bfc.accelerate(fun)).lower(*args))
    checked(fun, *args, program=program)
    # Once two of the three are sums of shifted inputs, the last is alone, and may stay with XLA.
    assert len(kernels_in(program)) == 3 or "shifted inputs" in str(bfc.explain(fun, *args))


@pytest.mark.parametrize(
    ("x_shape", "w_shape", "options"),
    [
        ((1, 40, 37, 1), (3, 3, 1, 1), {}),
        ((2, 19, 21, 3), (3, 3, 1, 3), {"feature_group_count": 3}),
        ((2, 19, 21, 2), (2, 3, 2, 3), {"rhs_dilation": (3, 2), "padding": [(-1, 2), (4, -2)]}),
        ((2, 3, 19, 21), (2, 3, 1, 5), {"dimension_numbers": FIRST}),
        ((2, 6, 5, 3), (5, 5, 1, 3), {"feature_group_count": 3, "padding": "VALID"}),
    ],
)
def test_a_layer_with_very_few_channels_is_a_sum_of_shifted_inputs(rng, x_shape, w_shape, options):
    def layer(x, w):
        usual = {"padding": "SAME", "dimension_numbers": LAST}
        return lax.conv_general_dilated(x, w, (1, 1), **usual | options)

    x, w = integers(rng, *x_shape), integers(rng, *w_shape)
    assert not kernels_in(checked(layer, x, w))
    assert "shifted inputs" in str(bfc.explain(layer, x, w))
    checked(with_gradients(layer), x, w)
    narrow = [a.astype(jnp.bfloat16) for a in (x, w)]
    assert_same_bits(compiled(layer, *narrow)(*narrow), run(layer, x, w).astype(jnp.bfloat16))


def test_a_stencil_in_a_loop_takes_no_kernel(rng):
    def diffuse(u, w):
        return lax.fori_loop(0, 3, lambda _, u: u + conv(u, w), u)

    u, w = integers(rng, 1, 30, 33, 1), integers(rng, 3, 3, 1, 1)
    program = compile_quickly(jax.jit(bfc.accelerate(diffuse)).lower(u, w))
    assert not kernels_in(program)
    assert_same_bits(program(u, w), run(diffuse, u, w))


def test_layers_as_libraries_write_them(rng):
    def layers(x, w, own, twice, up):
        first = x.transpose(0, 3, 1, 2)
        return [
            with_gradients(fun)(*args)
            for fun, *args in [
                (conv, x, w),  # by Winograd's method
                (lambda x, w: conv(x, w, 2, layout=FIRST), first, w.transpose(3, 2, 0, 1)),
                (lambda x, w: conv(x, w, 2, feature_group_count=32), x, own),
                (lambda x, w: conv(x, w, feature_group_count=32), x, twice),
                (lambda x, w: lax.conv_transpose(x, w, (2, 2), "SAME"), x, up),
                (jax.vmap(lambda w: conv(x, w)), jnp.stack([up, -up])),
            ]
        ]

    shapes = [(2, 8, 7, 32), (3, 3, 32, 48), (5, 5, 1, 32), (3, 3, 1, 64), (4, 4, 32, 8)]
    program = checked(layers, *(integers(rng, *shape) for shape in shapes))
    assert set(kernels_in(program)) == {"convolution", "weight_gradient"}


def test_narrow_floats_are_summed_in_float32(rng):
    def layers(x, w):
        narrow = [with_gradients(conv)(x.astype(t), w.astype(t)) for t in (w.dtype, jnp.float16)]
        return narrow, conv(x, w.astype(jnp.float32))

    x, w = integers(rng, 1, 5, 5, 24), integers(rng, 3, 3, 24, 20, dtype=jnp.bfloat16)
    (narrow, _), wide = compiled(layers, x, w)(x, w)
    exact = run(with_gradients(conv), x, w.astype(np.float32))
    assert_same_bits(wide, exact[0])
    assert_same_bits(narrow, jax.tree.map(lambda a: a.astype(jnp.bfloat16), exact))


def test_an_infinity_stays_one_under_winograds_method(rng):
    x, w = integers(rng, 1, 8, 8, 32), np.abs(integers(rng, 3, 3, 32, 32)) + 1
    x[0, 4, 4, 0] = np.inf
    y = compiled(conv, x, w)(x, w)
    assert np.isposinf(y).sum() == 9 * 32
    assert_same_bits(y, run(conv, x, w))


@pytest.mark.parametrize("layout", [LAST, ("NHWC", "OIHW", "NHWC")], ids=["last", "first"])
def test_a_causal_mask_hides_later_pixels_wholly(rng, layout):
    x, w = normal(rng, 1, 8, 8, 32), normal(rng, 3, 3, 32, 32)
    w[1, 2] = w[2] = 0
    w = w if layout is LAST else w.transpose(3, 2, 0, 1)
    program = compiled(lambda x, w: conv(x, w, layout=layout), x, w)
    other = x.copy()
    other[:, 3:] = 1e8
    before, after = (on_each_instruction_set(program, image, w) for image in (x, other))
    for name in before:
        assert_same_bits(after[name][:, :3], before[name][:, :3])


def test_winograds_method_rounds_no_more_than_a_plain_sum(rng, x64):
    x, w = np.maximum(normal(rng, 1, 10, 10, 128), 0), normal(rng, 3, 3, 128, 32)
    exact = run(conv, x.astype(np.float64), w.astype(np.float64))
    ours, plain = (np.linalg.norm(y - exact) for y in (compiled(conv, x, w)(x, w), run(conv, x, w)))
    assert ours < 1.5 * plain


def test_bits_do_not_depend_on_the_threads(rng):
    x, w = normal(rng, 4, 18, 18, 32), normal(rng, 3, 3, 32, 32)
    program = compiled(with_gradients(conv), x, w)
    with configured(threads=1):
        alone = jax.device_get(program(x, w))
    with configured(threads=3):
        assert_same_bits(program(x, w), alone)


ACTIVATIONS = [
    jax.nn.relu,
    jax.nn.relu6,
    lambda z: jnp.clip(z, 0, 6),
    jax.nn.silu,
    jax.nn.hard_swish,
    jax.nn.gelu,
    lambda z: jax.nn.gelu(z, approximate=False),
    lambda z: z * (lax.erf(z / np.sqrt(2)) + 1) / 2,
]


@pytest.mark.parametrize("layout", [LAST, FIRST], ids=["last", "first"])
def test_a_block_is_one_pass_in_one_layout(rng, layout):
    """Between its first call and its last, the chain has no step of its own."""
    axis = layout[0].index("C")
    spatial = tuple(a for a in range(1, 4) if a != axis)

    def network(x, w, mean, variance, gate):
        mean, variance = (jnp.expand_dims(v, (0, *spatial)) for v in (mean, variance))
        window = [3 if a in spatial else 1 for a in range(4)]
        for activation in ACTIVATIONS:
            padded = jnp.pad(x, [(1, 1) if a in spatial else (0, 0) for a in range(4)])
            z = conv(padded, w, padding="VALID", layout=layout)
            x = activation((z - mean) / jnp.sqrt(variance) * 0.5 + mean + x)
        x = conv(x * jnp.expand_dims(gate, spatial), w, layout=layout)
        x = lax.reduce_window(x, -np.inf, lax.max, window, [1] * 4, "SAME")
        return lax.reduce_window(x, 0.0, lax.add, window, [1] * 4, "SAME") / 9

    x, w = normal(rng, 2, 6, 5, 16), normal(rng, 3, 3, 16, 16) / 12
    if layout is FIRST:
        x, w = x.transpose(0, 3, 1, 2), w.transpose(3, 2, 0, 1)
    vectors = normal(rng, 16), normal(rng, 16) ** 2 + 1, normal(rng, 2, 16)
    (steps,) = chains_in(checked(network, x, w, *vectors, tolerance=2e-5))
    inner = re.sub("^(rows )*|( rows)$", "", steps).split()
    assert inner == ["convolution"] * (len(ACTIVATIONS) + 1) + ["max_pool", "convolution"]


def test_what_only_resembles_an_epilogue_is_left_out_of_it(rng):
    def network(x, w, b, rows):
        def z():
            return conv(x, w)

        shared = z() + b
        return [
            *(b - z(), b / (z() + 0.5), z() + rows, z() * x, z() + x[:1], (z() + x) * b),
            *(jnp.maximum(z(), 1), jnp.clip(z(), 0, 5), (lambda v: v * jax.nn.sigmoid(2 * v))(z())),
            *(shared, jax.nn.relu(shared), z() + 2 * z(), jax.nn.relu(z()) + x),
            conv(jnp.pad(x, [(0, 0), (1, 0), (0, 1), (0, 0)], constant_values=1), w),
            conv(lax.pad(x, 0.0, [(0, 0, 0), (-1, 1, 0), (1, -1, 1), (0, 0, 0)]), w),
            conv(x * rows, w),
            jnp.floor(jnp.clip(z(), 0, np.nextafter(np.float32(6), np.float32(0)))),
        ]

    shapes = (2, 4, 4, 4), (3, 3, 4, 4), (4,), (4, 1)
    checked(network, *(integers(rng, *shape) for shape in shapes), tolerance=1e-6)


def test_other_work_follows_the_change_of_layout(rng):
    def one(x, w):
        def layer(x):
            return conv(x[None], w, layout=FIRST)[0]

        y = layer(x)
        joined = jnp.concatenate([y[:8] - y.max(0), jnp.where(y > 0, y, x)[8:, ::-1]])
        y = layer(joined * y.sum((1, 2), keepdims=True).clip(-2, 2))
        return y.sum(1), y[:, 1:, :1], jnp.pad(y, [(0, 0), (1, 2), (0, 1)], constant_values=3)

    def network(x, w):
        return jax.vmap(one, (0, None))(x, w), one(x[0, :, :2, :1], w)

    checked(network, integers(rng, 3, 16, 4, 5), integers(rng, 16, 16, 3, 3))


def test_pooling_and_its_gradients(rng):
    def pool(initial, combine, size, stride, padding):
        window, strides = (1, size, size, 1), (1, stride, stride, 1)
        return lambda x: lax.reduce_window(x, initial, combine, window, strides, padding)

    def network(x, w):
        y = conv(x, w)
        zero_padded = pool(-np.inf, lax.max, 3, 2, "VALID")(jnp.pad(y, RING))
        # The second axis has no window, but it is padded at its end.
        longer = [(0, 0), (0, 1), (0, 0), (0, 0)]
        along_rows = with_gradients(
            lambda y: lax.reduce_window(y, -np.inf, lax.max, (1, 1, 2, 1), (1,) * 4, longer)
        )
        return (zero_padded, along_rows(y)), [
            with_gradients(pool(*how, *window))(y)
            for how in [(-np.inf, lax.max), (0.0, lax.add)]
            for window in [(2, 2, "VALID"), (3, 2, "SAME")]
        ]

    program = checked(network, integers(rng, 2, 7, 6, 3), integers(rng, 1, 1, 3, 20))
    assert kernels_in(program).count("max_pool_gradient") == 3


def test_training_inside_a_scan_and_with_grad_outside(rng):
    def loss(params, x):
        for w, b in params:
            x = jax.nn.relu(conv(x, w) + b)
        return x.sum()

    def train(loss):
        def step(params, x):
            grads = jax.grad(loss)(params, x)
            return jax.tree.map(lambda p, g: p - jnp.sign(g), params, grads), grads

        return lambda params, xs: lax.scan(step, params, xs)

    params = [(integers(rng, 3, 3, n, 16), integers(rng, 16)) for n in (3, 16)]
    xs = integers(rng, 2, 2, 5, 5, 3)
    inside = checked(train(loss), params, xs)
    outside = compile_quickly(jax.jit(train(bfc.accelerate(loss))).lower(params, xs))
    assert kernels_in(inside).count("weight_gradient") == 2
    assert kernels_in(outside).count("weight_gradient") == 2
    jax.tree.map(np.testing.assert_array_equal, outside(params, xs), inside(params, xs))


def test_a_lone_layer_at_which_xla_is_as_fast_is_left_to_it(rng):
    def kernels(shape, layout):
        x, w = jax.ShapeDtypeStruct(shape, "float32"), np.ones((16, 16, 1, 1), np.float32)
        fun = bfc.accelerate(lambda x, w: conv(x, w, layout=(layout, "OIHW", layout)))
        return kernels_in(fun.lower(x, w))

    assert kernels((1, 16, 128, 128), "NCHW") == []
    assert kernels((1, 128, 128, 16), "NHWC") == ["convolution"]


def test_other_types_and_ranks_are_left_to_xla(rng, x64):
    def others(x, w):
        deep = lax.conv_general_dilated(x[..., None, None], w[..., None, None], (1,) * 4, "SAME")
        kinds = [conv(x.astype(t), w.astype(t), layout=FIRST) for t in ("float64", "complex64")]
        return deep, kinds, conv(x[:0], w, layout=FIRST)

    x, w = integers(rng, 1, 2, 4, 4), integers(rng, 3, 2, 3, 3)
    assert not kernels_in(jax.jit(bfc.accelerate(others)).lower(x, w))


@pytest.mark.parametrize(("length", "kernels"), [(2**20, ["weight_gradient"]), (2**25, [])])
def test_a_layer_in_a_gradients_layout_is_left_to_xla_if_it_is_too_long(length, kernels):
    def layer(x, w):
        return lax.conv_general_dilated(x, w, (1,), "SAME", None, None, ("CWN", "WIO", "WNC"))

    x, w = jax.ShapeDtypeStruct((4, length, 2), "float32"), np.ones((3, 4, 16), np.float32)
    two = bfc.accelerate(lambda x, w: (layer(x, w), layer(x, -w)))
    assert kernels_in(two.lower(x, w)) == kernels * 2


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"w_strides": (1, 12, 4, 1)}, "reach outside w"),
        ({"w_strides": (0, -12, 4, 1)}, "reach outside w"),
        ({"windows": (3, 0, 1, 1, 0)}, "out of range"),
        ({"windows": (3, 1, 1, 1)}, "five numbers"),
        ({"groups": 2}, "must divide"),
        ({"activation": 99}, "not supported"),
    ],
)
def test_the_handler_refuses_what_would_leave_its_buffers(change, message):
    operands = {"x": np.ones((1, 5, 3), np.float32), "w": np.ones((3, 3, 4), np.float32)}
    fine = {"windows": (3, 1, 1, 1, 0), "w_strides": (0, 12, 4, 1), "groups": 1, "activation": 0}
    with pytest.raises(Exception, match=message):
        ffi.call("convolution", operands, [((1, 3, 4), np.float32)], **fine | change)[0].tolist()

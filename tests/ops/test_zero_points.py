"""`fc_int8` on uint8 and with zero points, bit for bit against NumPy in int64."""

import functools
import itertools

import helpers
import jax
import jax.numpy as jnp
import meshes
import numpy as np
import pytest
import stored_zero_points
from jax import export
from jax.sharding import PartitionSpec as P

import jax_biasfc as bfc

BYTES = (np.int8, np.uint8)
TARGET = "int8_zero_points"
NATIVE = helpers.ops_for("native")

# A GPU has no kernel for these, so "native" is refused there.
pytestmark = pytest.mark.cpu


def codes(rng, dtype, *shape):
    return rng.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype, endpoint=True)


def sums(x, w, x_zero=0, w_zero=0):
    centred = x.astype(np.int64) - np.int64(x_zero), w.astype(np.int64) - np.int64(w_zero)
    return np.matmul(*centred).astype(np.int32)


def check(ops, fun, args, expected):
    """Asserts that `fun(ops, *args)` is `expected`, on every instruction set."""
    compiled = helpers.compile_quickly(jax.jit(functools.partial(fun, ops)).lower(*args))
    if ops.name != "default":
        assert set(helpers.kernels_in(compiled)) == ({TARGET} if ops.name == "native" else set())
    for name, results in helpers.on_each_instruction_set(compiled, *args).items():
        for i, (got, want) in enumerate(zip(results, expected, strict=True)):
            np.testing.assert_array_equal(got, want, f"result {i} on {name}", strict=True)
    return compiled


@pytest.mark.parametrize("transpose_w", [False, True])
def test_every_kernel_with_every_pair_of_types(rng, transpose_w):
    # The kernel adds a row of ones, so these lie on either side of its limits on the rows.
    shapes = [(m, 260, 131) for m in (1, 5, 6, 8, 16, 24, 64)]
    shapes += [(200, 70, 19), (2, 40, 4200), (2, 16451, 9), (3, 0, 5)]
    cases = [
        (codes(rng, a, m, k), codes(rng, b, k, n), codes(rng, a), codes(rng, b, n))
        for (m, k, n), (a, b) in zip(shapes, itertools.cycle(itertools.product(BYTES, BYTES)))
    ]

    def program(ops, cases):
        fc = functools.partial(ops.fc_int8, transpose_w=transpose_w)
        return [
            fc(x, w.T if transpose_w else w, x_zero_point=x_zero, w_zero_point=w_zero)
            for x, w, x_zero, w_zero in cases
        ]

    check(NATIVE, program, [cases], [sums(*case) for case in cases])


def test_each_zero_point_is_optional_and_may_be_a_python_int(ops, rng):
    x, w, stack = codes(rng, "u1", 3, 40), codes(rng, "i1", 40, 20), codes(rng, "u1", 2, 40, 4, 5)
    points = codes(rng, "u1", 4, 5)

    def program(ops, x, w, stack):
        return [
            ops.fc_int8(x, w),
            ops.fc_int8(x, w, x_zero_point=128),
            ops.fc_int8(x, w, x_zero_point=np.array([255]), w_zero_point=-128),
            ops.fc_int8(w.T, w, w_zero_point=np.int64(7)),
            ops.fc_int8(w.T, stack, w_index=1, w_zero_point=points).reshape(20, 20),
        ]

    expected = [sums(x, w), sums(x, w, 128), sums(x, w, 255, -128), sums(w.T, w, 0, 7)]
    expected.append(sums(w.T, stack[1].reshape(40, 20), 0, points.ravel()))
    check(ops, program, (x, w, stack), expected)


def test_the_deepest_sums_are_exact(ops):
    x, w = np.full((1, 65793), 255, np.uint8), np.full((65793, 2), [-128, 127], np.int8)
    k, far = 33025, np.array([127, -128], np.int8)

    def program(ops, x, w):
        return ops.fc_int8(x, w), ops.fc_int8(x[:, :k], w[:k], w_zero_point=far)

    largest = [[-65793 * 255 * 128, 65793 * 255 * 127]], [[-k * 255**2, k * 255**2]]
    check(ops, program, (x, w), [np.array(values, np.int32) for values in largest])


def test_the_result_s_zero_point_comes_after_rounding(ops):
    scale = np.array([-1e30, -200, -2.5, -0.5, 0.5, 1.5, 2.5, 200, np.inf, np.nan], np.float32)
    cases = [
        ({"out_zero_point": 1}, np.int8, [-128, -128, -1, 1, 1, 3, 3, 127, 127, 1]),
        ({"out_zero_point": 0}, np.int8, [-128, -128, -2, 0, 0, 2, 2, 127, 127, 0]),
        ({}, np.int8, [-127, -127, -2, 0, 0, 2, 2, 127, 127, 0]),
        ({"out_dtype": np.uint8}, np.uint8, [0, 0, 0, 0, 0, 2, 2, 200, 255, 0]),
        (
            {"out_zero_point": np.uint8(201), "rounding": "half_away"},
            np.uint8,
            [0, 1, 198, 200, 202, 203, 204, 255, 255, 201],
        ),
        (
            {"out_zero_point": -100, "rounding": "toward_zero", "activation": "relu"},
            np.int8,
            [-100, -100, -100, -100, -100, -99, -98, 100, 127, -100],
        ),
    ]

    def program(ops, x, w):
        return [ops.fc_int8(x, w, None, scale, x_zero_point=2, **case[0]) for case in cases]

    args = np.full(1, 3, np.uint8), np.ones((1, 10), np.int8)
    check(ops, program, args, [np.array(values, dtype) for _, dtype, values in cases])


@pytest.mark.parametrize("name", ["native", "xla"])
@pytest.mark.parametrize("transpose_w", [False, True])
def test_vmap_over_any_operands(rng, name, transpose_w):
    shapes = {"x": (2, 9), "w": (9, 5), "x_zero": (), "w_zero": (5,), "out_zero": ()}
    stacks = {name: codes(rng, "u1", 3, *shape) for name, shape in shapes.items()}
    mapped = ["x_zero", "w_zero", "out_zero", "x x_zero", "w w_zero", "x w_zero", "w x_zero"]
    mapped = [names.split() for names in (*mapped, " ".join(shapes))]

    def layer(ops, a):
        points = {f"{name}_point": a[name] for name in ("x_zero", "w_zero", "out_zero")}
        w = a["w"].T if transpose_w else a["w"]
        return ops.fc_int8(a["x"], w, None, 2**-9, transpose_w=transpose_w, **points)

    def program(ops, stacks):
        first = {name: stack[0] for name, stack in stacks.items()}
        return [
            jax.vmap(lambda some: layer(ops, first | some))({n: stacks[n] for n in names})
            for names in mapped
        ]

    def example(names, i):
        x, w, x_zero, w_zero, out_zero = (s[i if n in names else 0] for n, s in stacks.items())
        return (np.rint(sums(x, w, x_zero, w_zero) / 2**9) + out_zero).clip(0, 255).astype("u1")

    expected = [np.stack([example(names, i) for i in range(3)]) for names in mapped]
    check(helpers.ops_for(name), program, [stacks], expected)


def test_experts_have_zero_points_of_their_own(ops, rng):
    x, w, points = codes(rng, "u1", 4, 9), codes(rng, "u1", 3, 9, 5), codes(rng, "u1", 3, 5)
    chosen = np.array([2, 0, 2, 1])

    def program(ops, x, w, points):
        def token(x, i):
            return ops.fc_int8(x, w, w_index=i, x_zero_point=3, w_zero_point=points[i])

        return jax.vmap(token)(x, chosen)

    expected = [sums(row, w[i], 3, points[i]) for row, i in zip(x, chosen, strict=True)]
    check(ops, program, (x, w, points), expected)


@pytest.mark.parametrize("name", ["native", "xla"])
@pytest.mark.parametrize("mode", meshes.MODES)
def test_k_and_n_split_among_devices(rng, mode, name):
    x, w, points = codes(rng, "u1", 4, 64), codes(rng, "i1", 64, 8), codes(rng, "i1", 8)
    b, mesh = rng.integers(-9999, 9999, 8, np.int32), meshes.square(mode)
    sharding = P(None, "b") if mode == "explicit" else None

    def program(ops, x, w, points):
        options = {"x_zero_point": 77, "w_zero_point": points, "out_sharding": sharding}
        return [
            ops.fc_int8(x, w, **options),
            ops.fc_int8(x, w, b, 2**-11, out_zero_point=-9, **options),
        ]

    exact = sums(x, w, 77, points)
    rescaled = (np.rint((exact + b) / 2**11) - 9).clip(-128, 127).astype(np.int8)
    args = meshes.put(mesh, x, "_ a"), meshes.put(mesh, w, "a b"), meshes.put(mesh, points, "b")
    with jax.set_mesh(mesh):
        compiled = check(helpers.ops_for(name), program, args, [exact, rescaled])
    assert (meshes.moved(compiled), meshes.summed_types(compiled)) == (0, {"s32"})


def test_the_scale_has_a_gradient(ops, rng):
    x, w = codes(rng, "u1", 1, 9), codes(rng, "u1", 9, 5)

    def program(ops, scale):
        options = {"x_zero_point": 3, "w_zero_point": 200, "out_dtype": jnp.float32}
        return [jax.grad(lambda scale: ops.fc_int8(x, w, None, scale, **options).sum())(scale)]

    check(ops, program, [np.ones(5, np.float32)], [sums(x, w, 3, 200)[0].astype(np.float32)])


def test_the_default_takes_the_kernel_for_many_rows_of_uint8():
    x, w = np.ones((300, 128), np.uint8), np.ones((128, 128), np.uint8)
    helpers.assert_kernels([TARGET], bfc.fc_int8, x, w)


def test_export_for_any_number_of_rows(ops, rng):
    x, w = codes(rng, "u1", 3, 128), codes(rng, "u1", 128, 128)
    fun = jax.jit(lambda x, zero: ops.fc_int8(x, w, x_zero_point=zero, w_zero_point=9))
    rows = jax.ShapeDtypeStruct(export.symbolic_shape("rows, 128"), x.dtype)
    program = export.export(fun, disabled_checks=bfc.export_checks())(rows, x[0, 0])
    assert (TARGET in program.mlir_module()) == (ops.name == "native")
    y = helpers.run(export.deserialize(program.serialize()).call, x, x[0, 0])
    np.testing.assert_array_equal(y, sums(x, w, x[0, 0], 9))


def test_the_stored_program_still_runs():
    program = export.deserialize(stored_zero_points.PATH.read_bytes())
    values = stored_zero_points.arguments()
    assert f"jax_biasfc_{TARGET}" in program.mlir_module()
    expected = helpers.run(functools.partial(stored_zero_points.program, bfc.reference), *values)
    helpers.assert_same_bits(helpers.run(program.call, *values), expected)

"""`jax.export`: portable programs by default, and our custom calls with `"native"`."""

import functools
import re

import helpers
import jax
import meshes
import numpy as np
import processes
import pytest
import stored_program
from jax import export
from meshes import normal

import jax_biasfc as bfc

pytestmark = pytest.mark.cpu

NATIVE = helpers.ops_for("native")
TARGETS = {"dense", "int8", "quantized", "bias_add", "axpy", "bias_grad", "axpy_grad"}
# Large enough that, outside of an export, the default would take the kernels.
W, B = normal(256, 256, dtype=jax.numpy.bfloat16), normal(256)


def targets(exported):
    return set(re.findall(r"custom_call @jax_biasfc_(\w+)", exported.mlir_module()))


def exported(ops, fun, *args, **options):
    checks = bfc.export_checks() if ops is NATIVE else []
    jitted = jax.jit(functools.partial(fun, ops))
    return export.export(jitted, disabled_checks=checks, **options)(*args)


def any_rows():
    return jax.ShapeDtypeStruct(export.symbolic_shape("rows, 256"), np.float32)


def every_op(ops, x, w, b, q):
    def floats(x, b):
        h = ops.xw_plus_b(ops.fc(x, w, b, activation="gelu"), q, b)
        image = ops.bias_add(h.reshape(-1, 16, 16), b[:16], axis=1)
        return ops.gemv(ops.axpy(x[:, :16], image, image), x[:, :16])

    y, pull_back = jax.vjp(floats, x, b)
    return y, pull_back(y), ops.fc_int8((x * 9).astype(np.int8), (w * 9).astype(np.int8))


@pytest.mark.parametrize("ops", [bfc, NATIVE], ids=["default", "native"])
def test_symbolic_batch_with_quantized_argument_survives_serialization(ops):
    q = bfc.quantize(W, bits=4, zero_point=True)
    program = export.deserialize(exported(ops, every_op, any_rows(), W, B, q).serialize())
    assert targets(program) == (TARGETS if ops is NATIVE else set())
    for rows in 1, 5:
        x = normal(rows, 256)
        expected = helpers.run(functools.partial(every_op, bfc.reference), x, W, B, q)
        meshes.assert_close(helpers.run(program.call, x, W, B, q), expected)
    with pytest.raises(ValueError, match="pytree structure"):
        program.call(x, W, B, bfc.quantize(W, bits=4, zero_point=True, transpose_w=True))


def layer(ops, x, w, b):
    return ops.fc(x, w, b, activation="relu")


@pytest.mark.parametrize("ops", [bfc, NATIVE], ids=["default", "native"])
def test_gradient_of_a_deserialized_program(ops):
    x, w = normal(3, 256), normal(256, 256)
    program = export.deserialize(exported(ops, layer, any_rows(), w, B).serialize(vjp_order=1))
    assert targets(program.vjp()) == ({"dense", "bias_grad"} if ops is NATIVE else set())
    gradients = jax.jit(jax.grad(lambda *a: program.call(*a).sum(), (0, 1, 2)))(x, w, B)
    g = (x @ w + B > 0).astype(np.float32)
    meshes.assert_close(gradients, (g @ w.T, x.T @ g, g.sum(0)))


PORTABLE = """
import pathlib, sys
sys.modules["jax_biasfc"] = None  # Importing it is now an error.
import jax, numpy as np

program = jax.export.deserialize(pathlib.Path(sys.argv[1]).read_bytes())
np.save(sys.argv[2], program.call(np.load(sys.argv[2])))
"""


def test_default_runs_on_several_platforms_without_this_library(tmp_path):
    x, q, platforms = normal(3, 256), bfc.quantize(W), ("cpu", "cuda", "tpu")
    program = exported(
        bfc, lambda ops, x: ops.fc(layer(ops, x, W, B), q), any_rows(), platforms=platforms
    )
    assert program.platforms == platforms
    (tmp_path / "program").write_bytes(program.serialize())
    np.save(tmp_path / "x.npy", x)
    processes.python("-c", PORTABLE, tmp_path / "program", tmp_path / "x.npy")
    expected = np.maximum(x @ W.astype(np.float32) + B, 0) @ np.asarray(q.dequantize())
    meshes.assert_close(np.load(tmp_path / "x.npy"), expected)


def test_native_needs_its_checks_disabled_and_kernels_for_every_platform():
    with pytest.raises(ValueError, match="jax_biasfc_dense"):
        export.export(jax.jit(NATIVE.fc))(any_rows(), W)
    with pytest.raises(ValueError, match=r"fc: implementation='native' has no kernels for .*tpu"):
        exported(NATIVE, layer, any_rows(), W, B, platforms=["cpu", "tpu"])


@pytest.mark.parametrize(
    ("ops", "mode"),
    [(bfc, "auto"), (bfc, "explicit"), (NATIVE, "explicit")],
    ids=["auto", "explicit", "native"],
)
def test_sharded_programs(ops, mode):
    mesh, x = meshes.square(mode), normal(4, 256)
    values = meshes.put(mesh, x, "a"), meshes.put(mesh, W, "_ b"), meshes.put(mesh, B, "b")
    with jax.set_mesh(mesh):
        program = export.deserialize(exported(ops, layer, *values).serialize())
        y = jax.jit(program.call)(*values)
    assert targets(program) == ({"dense"} if ops is NATIVE else set())
    meshes.assert_close(y, np.maximum(x @ W.astype(np.float32) + B, 0))


def test_native_refuses_automatic_axes():
    x = meshes.put(meshes.square("auto"), normal(4, 256), "a")
    with pytest.raises(ValueError, match="exported with automatic mesh axes"):
        exported(NATIVE, layer, x, W, B)


@pytest.mark.parametrize("path", stored_program.PATHS, ids=lambda path: path.stem)
def test_stored_program_still_runs(path):
    program, values = export.deserialize(path.read_bytes()), stored_program.arguments()
    assert targets(program) == TARGETS
    expected = helpers.run(functools.partial(stored_program.program, bfc.reference), *values)
    meshes.assert_close(helpers.run(program.call, *values), expected)

"""Every op and its gradients on automatic and explicit meshes: values, kernels and traffic."""

import dataclasses
import functools

import helpers
import jax
import meshes
import numpy as np
import pytest
from meshes import normal, spec

import jax_biasfc as bfc

pytestmark = pytest.mark.cpu


def int8(*shape):
    return (normal(*shape) * 50).clip(-128, 127).astype(np.int8)


def quantized(*shape, **options):
    return lambda: helpers.run(functools.partial(bfc.quantize, **options), normal(*shape))


@dataclasses.dataclass(eq=False)
class Case:
    op: str
    arguments: tuple  # arrays, or functions that make them
    specs: str  # one for each argument, and after "->" the result's
    kernels: str
    options: dict = dataclasses.field(default_factory=dict)
    gathers: bool = False  # jnp.dot too has to move operands
    whole: bool = False  # the sharding cuts what cannot be cut, so the weights are gathered

    @functools.cached_property
    def values(self):
        return [a() if callable(a) else a for a in self.arguments]

    def program(self, ops, **options):
        """The result, and the gradients of every float argument."""

        def run(*values):
            moving = [i for i, v in enumerate(self.values) if _is_float_array(v)]

            def forward(*some):
                given = dict(enumerate(values)) | dict(zip(moving, some, strict=True))
                return getattr(ops, self.op)(*given.values(), **self.options, **options)

            if self.op == "fc_int8":
                return forward(*(values[i] for i in moving)), ()
            y, pull_back = jax.vjp(forward, *(values[i] for i in moving))
            return y, pull_back(y)

        return run

    @functools.cached_property
    def expected(self):
        return helpers.run(self.program(bfc.reference), *self.values)

    def compile(self, mode, ops):
        mesh = meshes.square(mode)
        inputs, result = self.specs.split("->")
        pairs = zip(self.values, inputs.split(","), strict=True)
        values = [meshes.put(mesh, value, text) for value, text in pairs]
        floats = [v for v in values if _is_float_array(v) and self.op != "fc_int8"]
        shardings = jax.NamedSharding(mesh, spec(result)), tuple(v.sharding for v in floats)
        takes_sharding = mode == "explicit" and self.op not in ("bias_add", "axpy")
        options = {"out_sharding": spec(result)} if takes_sharding else {}
        with jax.set_mesh(mesh):
            run = jax.jit(self.program(ops, **options), out_shardings=shardings)
            compiled = helpers.compile_quickly(run.lower(*values))
            return compiled, jax.device_get(compiled(*values))


def _is_float_array(value):
    return not isinstance(value, bfc.QuantizedWeights) and value.dtype == np.float32


X, B = normal(8, 128), normal(64)
DENSE = X, normal(128, 64), B
GELU = {"activation": "gelu"}
TRAINED, FROZEN = "bias_grad dense dense dense", "bias_grad quantized quantized"
IMAGES = normal(4, 6, 4, 8)
AXPY = normal(4, 8), IMAGES, IMAGES[::-1]
INT8 = int8(8, 128), int8(128, 64), B, abs(B) / 1000


def stack():
    return helpers.run(jax.vmap(bfc.quantize), normal(3, 128, 64))


CASES = {
    "rows": Case("fc", DENSE, "ab,,->ab", TRAINED),
    "columns": Case("fc", DENSE, ",_ ab,ab->_ ab", TRAINED),
    "contraction": Case("fc", DENSE, "_ ab,ab,->", TRAINED, GELU),
    "scattered": Case("fc", DENSE, "_ ab,ab,ab->_ ab", TRAINED, GELU, gathers=True),
    "fsdp": Case("fc", DENSE, "ab,ab,->ab", TRAINED, gathers=True),
    "2x2": Case("fc", DENSE, "a,_ b,b->a b", TRAINED, GELU),
    "2x2 contraction": Case("xw_plus_b", DENSE, "a b,b,->a", TRAINED),
    "heads": Case(
        "fc",
        (normal(2, 4, 32), normal(4, 8, 32), normal(4, 8)),
        "a,b,b->a _ b",
        TRAINED,
        {"transpose_w": True, "w_num_col_dims": 2},
    ),
    "stack": Case("fc", (X, normal(3, 128, 64), B), "a b,_ b,->a", TRAINED, {"w_index": 2}),
    "gemv batch": Case("gemv", (normal(4, 6, 8), normal(4, 8), normal(6)), "a b,a,b->a b", TRAINED),
    "gemv width": Case(
        "gemv", (normal(1, 6, 8), normal(4, 8), normal(6)), "_ _ b,a b,->a", TRAINED
    ),
    "int8 2x2": Case("fc_int8", INT8, "a,_ b,b,b->a b", "int8", {"activation": "relu"}),
    "int8 contraction": Case("fc_int8", INT8, "_ ab,ab,,->", "int8"),
    "quantized columns": Case("fc", (X, quantized(128, 64, bits=4), B), "a,b,b->a b", FROZEN),
    "quantized contraction": Case(
        "fc", (X, quantized(128, 64, bits=4, zero_point=True), B), "_ ab,_ ab,->", FROZEN, GELU
    ),
    "one scale, rounded x": Case(
        "fc",
        (X, quantized(128, 64, group_size=None, quantize_activations=True), B),
        "_ b,a b,a->_ a",
        FROZEN,
    ),
    "quantized heads": Case(
        "fc",
        (normal(8, 4, 32), quantized(4, 32, 2, 16, w_num_col_dims=2), normal(32)),
        "_ b,a b,a->_ a",
        FROZEN,
        {"x_num_col_dims": 1},
    ),
    "quantized stack": Case("fc", (X, stack, B), "_ b,_ a b,a->_ a", FROZEN, {"w_index": 1}),
    "cut group": Case(
        "fc", (X, quantized(128, 64, group_size=128), B), "_ ab,_ ab,->", FROZEN, whole=True
    ),
    "padded": Case(
        "fc",
        (normal(8, 60), quantized(60, 30), normal(30)),
        "_ b,a b,a->_ a",
        FROZEN,
        whole=True,
    ),
    "bias batch, space": Case("bias_add", (IMAGES, normal(8)), "a b,->a b", "bias_add bias_grad"),
    "bias channels": Case(
        "bias_add", (IMAGES, normal(6)), "a b,b->a b", "bias_add bias_grad", {"axis": 1, **GELU}
    ),
    "axpy batch, channels": Case("axpy", AXPY, "a b,a _ _ b,a _ _ b->a _ _ b", "axpy axpy_grad"),
    "axpy space": Case("axpy", AXPY, ",_ a b,_ a b->_ a b", "axpy axpy_grad", GELU),
}


@pytest.mark.parametrize("mode", meshes.MODES)
@pytest.mark.parametrize("name", CASES)
def test_kernels_run_shard_by_shard(name, mode):
    case = CASES[name]
    compiled, results = case.compile(mode, helpers.ops_for("native"))
    meshes.assert_close(results, case.expected)
    assert helpers.kernels_in(compiled) == case.kernels.split()
    if case.gathers:
        assert meshes.moved(compiled) <= meshes.moved(case.compile(mode, bfc.reference)[0])
    elif not case.whole:
        assert meshes.moved(compiled) == 0


@pytest.mark.parametrize(
    "name",
    [
        "2x2 contraction", "gemv width", "int8 2x2", "one scale, rounded x", "quantized heads",
        "quantized stack", "padded", "bias channels", "axpy batch, channels",
    ],
)  # fmt: skip
def test_reference_on_explicit_mesh(name):
    compiled, results = CASES[name].compile("explicit", helpers.ops_for("xla"))
    meshes.assert_close(results, CASES[name].expected)
    assert not helpers.kernels_in(compiled)

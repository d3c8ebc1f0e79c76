"""Products with quantized weights: every packing and scaling, and under JAX's transforms."""

import functools

import formats
import helpers
import jax
import jax.numpy as jnp
import meshes
import numpy as np
import oracle
import pytest
from helpers import compile_quickly, kernels_in, normal, on_each_instruction_set, run
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P
from paths import RELEASED

import jax_biasfc as bfc
from jax_biasfc._formats.packings import PACKINGS

pytestmark = pytest.mark.cpu

NATIVE = helpers.ops_for("native")
# Written once, by the release that introduced the target. It is never regenerated.
STORED = RELEASED / "native_quantized_v2.jaxexport"


def assert_product(actual, x, w, size, message=""):
    x = oracle.wide(x)
    oracle.Sum(x @ w, abs(x) @ size, len(w)).check(np.asarray(actual), message)


@pytest.mark.parametrize(**formats.each_packing)
def test_kernels_read_what_python_packed(rng, packing):
    """The C++ sweep covers the shapes. This shows that both languages mean the same bits."""
    cases = []
    for i, scaling in enumerate(formats.SCALINGS):
        rounds = (i + packing.number) % 2 and not scaling.get("permuted")
        q, w, size = formats.random_weights(
            rng, 21, 300, packing, **scaling, quantize_activations=bool(rounds)
        )
        rows = (1, 3, 40)[i % 3]
        cases.append(((normal(rng, rows, 300), q, normal(rng, rows, 21)), w, size, rounds))

    def with_gradient(x, q, g):
        y, pull_back = jax.vjp(lambda x: NATIVE.fc(x, q), x)
        return y, *pull_back(g)

    args = [case[0] for case in cases]
    compiled = compile_quickly(jax.jit(lambda a: [with_gradient(*c) for c in a]).lower(args))
    assert kernels_in(compiled) == ["quantized_v2"] * 2 * len(cases)
    for name, results in on_each_instruction_set(compiled, args).items():
        for ((x, q, g), w, size, rounds), (y, dx) in zip(cases, results, strict=True):
            x = oracle.rounded_to_int8(x) if rounds else x
            assert_product(y, x, w.T, size.T, f"{q} on {name}")
            assert_product(dx, g, w, size, f"the gradient of {q} on {name}")


@pytest.mark.parametrize("scaling", formats.SCALINGS[2:4], ids=["two levels", "permuted"])
def test_stacks(ops, rng, scaling):
    drawn = [formats.random_weights(rng, 5, 70, PACKINGS[2], **scaling) for _ in range(3)]
    stack, x = jax.tree.map(lambda *a: np.stack(a), *(q for q, *_ in drawn)), normal(rng, 3, 70)

    def three_ways(x, stack):
        picked = jax.vmap(lambda x, i: ops.fc(x, stack, w_index=i))(x, jnp.arange(3))
        scanned = jax.lax.map(lambda pair: ops.fc(*pair), (x, stack))
        return picked, scanned, jax.vmap(ops.fc)(x, stack)

    for y in run(three_ways, x, stack):
        for i, (_, w, size) in enumerate(drawn):
            assert_product(y[i], x[i], w.T, size.T)


@pytest.mark.parametrize("mode", ["auto", "explicit"])
@pytest.mark.parametrize(
    "options",
    [{"bits": 5, "scale_dtype": jnp.float16}, {"offset": True, "scale_dtype": jnp.int8}],
    ids=["float16", "two levels"],
)
def test_one_spec_shards_every_array(rng, mode, options):
    w, x, mesh = normal(rng, 512, 64), normal(rng, 2, 512), meshes.square(mode)
    quantize = functools.partial(bfc.quantize, **options)
    q = jax.device_get(quantize(w))
    expected = x @ np.asarray(q.dequantize())
    with jax.set_mesh(mesh):
        made = quantize(meshes.put(mesh, w, "a b"))
        assert made._packed.codes.sharding.is_equivalent_to(NamedSharding(mesh, P("b", "a")), 3)
        helpers.assert_same_bits(made, q)
        split, x = jax.device_put(q, P("b", "a")), meshes.put(mesh, x, "_ a")
        sharding = P(None, "b") if mode == "explicit" else None
        whole = jax.jit(functools.partial(NATIVE.fc, out_sharding=sharding))
        compiled = whole.lower(x, split).compile()
        assert kernels_in(compiled) == ["quantized_v2"]
        assert meshes.moved(compiled) <= q._packed.exponent.size
        local = jax.shard_map(
            lambda x, q: jax.lax.psum(NATIVE.fc(x, q), "a"),
            in_specs=(P(None, "a"), P("b", "a")),
            out_specs=P(None, "b"),
        )
        for y in compiled(x, split), jax.jit(local)(x, split):
            np.testing.assert_allclose(y, expected, atol=1e-4)


def stored_arguments():
    w = np.sin(np.arange(70 * 18, dtype=np.float32)).reshape(70, 18)
    options = [{"bits": 5, "offset": True, "scale_dtype": jnp.int8}, {"bits": 4, "table": "normal"}]
    return w[:2, :1] * w[:, 0], [bfc.quantize(w, **o, format_version=2) for o in options]


def stored_program(ops, x, weights):
    return [jax.value_and_grad(lambda x, q=q: ops.fc(x, q)[1, 17])(x) for q in weights]


@pytest.mark.parametrize("bits", [4, 5])
def test_export_of_a_lookup_with_any_number_of_ids(rng, bits):
    q = run(functools.partial(bfc.quantize, bits=bits, transpose_w=True), normal(rng, 20, 40))
    ids = jax.ShapeDtypeStruct(jax.export.symbolic_shape("count"), np.int32)
    program = jax.export.export(jax.jit(bfc.QuantizedWeights.take))(q, ids)
    taken, whole = run(lambda q: (program.call(q, np.array([17, 2], "i4")), q.dequantize()), q)
    np.testing.assert_array_equal(taken, whole[[17, 2]])


def test_export():
    x, weights = stored_arguments()
    expected = run(functools.partial(stored_program, bfc.reference), x, weights)
    portable = jax.export.export(jax.jit(functools.partial(stored_program, bfc)))(x, weights)
    stored = jax.export.deserialize(STORED.read_bytes())
    assert "jax_biasfc_quantized_v2" in stored.mlir_module()
    assert "custom_call @jax_biasfc" not in portable.mlir_module()
    for program in stored, jax.export.deserialize(portable.serialize()):
        meshes.assert_close(run(program.call, x, weights), expected)

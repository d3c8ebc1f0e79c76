"""Sharding beyond the plain cases: odd sizes and meshes, types, transforms and refusals."""

import functools

import helpers
import jax
import jax.numpy as jnp
import meshes
import numpy as np
import pytest
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P
from meshes import normal, spec

import jax_biasfc as bfc
from jax_biasfc._runtime import costs, policy

pytestmark = pytest.mark.cpu

NATIVE = helpers.ops_for("native")
X, W, B = normal(8, 128), normal(128, 64), normal(64)


def run(fun, *values):
    compiled = helpers.compile_quickly(jax.jit(fun).lower(*values))
    return compiled, jax.device_get(compiled(*values))


def line():
    return jax.make_mesh((4,), ("c",), (AxisType.Auto,))


@pytest.fixture
def explicit():
    """Enters an explicit mesh, and gives the function that puts arrays on it."""
    with jax.set_mesh(mesh := meshes.square("explicit")):
        yield functools.partial(meshes.put, mesh)


@pytest.mark.parametrize(("x_spec", "w_spec"), [("c", ""), ("_ c", "c"), ("", "_ c")])
def test_sizes_that_the_mesh_does_not_divide(x_spec, w_spec):
    def layer(x, w, b):
        x = jax.lax.with_sharding_constraint(x + 1, jax.NamedSharding(line(), spec(x_spec)))
        w = jax.lax.with_sharding_constraint(w + 1, jax.NamedSharding(line(), spec(w_spec)))
        return (NATIVE.fc(x, w, b) ** 2).sum() / 2  # The ones make any padding count.

    x, w, b = normal(10, 10), normal(10, 6), normal(6)
    compiled, gradients = run(jax.grad(layer, (0, 1, 2)), x, w, b)
    y = (x + 1) @ (w + 1) + b
    meshes.assert_close(gradients, (y @ (w + 1).T, (x + 1).T @ y, y.sum(0)))
    assert helpers.kernels_in(compiled) == ["bias_grad", "dense", "dense", "dense"]


def test_two_meshes_and_parts_of_a_mesh_axis():
    # After the reshape, XLA splits two axes of x along one half of "c" each.
    x, w = meshes.put(line(), X, "c"), meshes.put(meshes.square("auto"), W, "")
    compiled, y = run(lambda x, w: NATIVE.fc(x.reshape(2, 4, 128), w).reshape(8, 64), x, w)
    meshes.assert_close(y, X @ W)
    assert (helpers.kernels_in(compiled), meshes.moved(compiled)) == (["dense"], 0)


@pytest.mark.parametrize("mode", meshes.MODES)
def test_shardings_reach_the_result_with_no_mesh_in_context(mode):
    mesh = meshes.square(mode)
    y = NATIVE.fc(meshes.put(mesh, X, "a"), meshes.put(mesh, W, "_ b"), B)
    meshes.assert_close(y, X @ W + B)
    assert y.sharding.spec == P("a", "b")


@pytest.mark.parametrize("mode", meshes.MODES)
def test_sums_across_devices_are_rounded_once(mode):
    # The devices' sums are 257, 1, -256 and 1, and bfloat16 cannot hold the first.
    values = np.array([256, 1, 1, 0, -256, 0, 1, 0], jnp.bfloat16)
    mesh = meshes.square(mode)

    def sums(x, w):
        db = jax.vjp(lambda b: NATIVE.bias_add(w, b), jnp.zeros(1, w.dtype))[1](w)[0]
        return NATIVE.fc(x, w, out_sharding=P()), db

    with jax.set_mesh(mesh):
        x, w = meshes.put(mesh, np.ones_like(values), "ab"), meshes.put(mesh, values[:, None], "ab")
        compiled, results = run(sums, x, w)
    assert [result.item() for result in results] == [3, 3]
    assert meshes.summed_types(compiled) == {"f32"}


@pytest.mark.parametrize("mode", meshes.MODES)
def test_the_default_judges_each_device_s_part(mode, monkeypatch):
    monkeypatch.setattr(policy, "choose", lambda work, _: costs.Choice(work.rows == 3, ""))
    x, mesh = normal(12, 128), meshes.square(mode)
    for rows, kernels in ("ab", ["dense"]), ("a", []):
        compiled, y = run(bfc.fc, meshes.put(mesh, x, rows), W)
        meshes.assert_close(y, x @ W)
        assert (helpers.kernels_in(compiled), meshes.moved(compiled)) == (kernels, 0)


def test_mixed_mesh_takes_xla():
    mesh = meshes.square("explicit", "auto")
    x, w = meshes.put(mesh, X, "a b"), meshes.put(mesh, W, "b")
    compiled, y = run(bfc.fc, x, w)
    meshes.assert_close(y, X @ W)
    assert meshes.moved(compiled) == 0
    with pytest.raises(ValueError, match="fc: implementation='native' cannot run on a mesh that"):
        NATIVE.fc(x, w)


def test_a_stack_of_weights_is_never_gathered(explicit):
    stack = normal(4, 128, 64)
    fc = functools.partial(NATIVE.fc, out_sharding=spec("ab"))
    compiled, y = run(
        lambda x, w, i: fc(x, w, w_index=i), explicit(X, "ab"), explicit(stack, "_ ab"), 3
    )
    meshes.assert_close(y, X @ stack[3])
    assert meshes.moved(compiled) <= X.size


def test_vmap_and_jvp_keep_out_sharding(explicit):
    def row(x, w, b):
        return NATIVE.fc(x, w, b, out_sharding=P())

    def tangents(x, w, b):
        layer = jax.vmap(row, (0, None, None))
        all_three = jax.jvp(layer, (x, w, b), (x, w, b))[1]
        bias_alone = jax.jvp(lambda b: layer(x, w, b), (b,), (b,))[1]
        assert jax.typeof(all_three).sharding.spec == P("a", None)
        assert jax.typeof(bias_alone) == jax.typeof(all_three)
        return all_three, bias_alone

    _, results = run(tangents, explicit(X, "a b"), explicit(W, "b"), explicit(B, "b"))
    meshes.assert_close(results, (2 * X @ W + B, 0 * X @ W + B))


def test_quantizing_sharded_weights_keeps_them_sharded(explicit):
    def steps(w, ids):
        q = bfc.quantize(w, transpose_w=True)
        return q, q.dequantize(), q.take(ids)

    w, ids = normal(32, 64), np.array([31, 0, 17, 17])
    compiled, (_, restored, rows) = run(steps, explicit(w, "a b"), ids)
    assert meshes.moved(compiled) == 0
    q_shardings, *_ = compiled.output_shardings
    assert {leaf.spec for leaf in jax.tree.leaves(q_shardings)} == {P("a", "b", None)}
    meshes.assert_close(restored, w, 1 / 250)
    np.testing.assert_array_equal(rows, restored[ids])


def test_unreduced_results_go_to_xla(explicit):
    values, partial = (explicit(X, "_ a"), explicit(W, "a")), P(unreduced={"a"})
    _, y = run(lambda x, w: jax.reshard(bfc.fc(x, w, out_sharding=partial), P()), *values)
    meshes.assert_close(y, X @ W)
    with pytest.raises(ValueError, match="reduced or unreduced"):
        NATIVE.fc(*values, out_sharding=partial)


@pytest.mark.parametrize(
    ("specs", "out_sharding", "error", "message"),
    [
        ("_ a,a,", None, ValueError, "contracted axis is sharded.*pass out_sharding"),
        ("a,_ a,", None, ValueError, "along the same mesh axis"),
        (",_ a,b", None, ValueError, "in the same way"),
        (",,", "a", TypeError, "must be a PartitionSpec or a NamedSharding"),
        (",,", P("c"), ValueError, "explicit axes"),
        (",,", P(None, None, "a"), ValueError, "at most 2 entries"),
        (",,", spec("ab"), ValueError, "must divide"),
    ],
)
def test_bad_shardings(specs, out_sharding, error, message, explicit):
    values = map(explicit, (X[:6], W, B), specs.split(","))
    with pytest.raises(error, match="fc: .*" + message):
        bfc.fc(*values, out_sharding=out_sharding)


def test_out_sharding_needs_a_mesh():
    with pytest.raises(ValueError, match=r"fc: out_sharding.*needs a mesh"):
        bfc.fc(X, W, out_sharding=P())


def test_one_device_pays_nothing_for_sharding():
    step = jax.jit(jax.grad(lambda *values: NATIVE.fc(*values).sum(), (0, 1, 2)))
    text = step.lower(X, W, B).as_text()
    assert "jax_biasfc_dense" in text
    assert "sdy." not in text and "Partitioning" not in text


def test_the_formula_takes_a_batch_axis_s_sharding_from_either_side(explicit):
    a, x = normal(4, 8, 16), normal(4, 16)
    y = jax.eval_shape(bfc.reference.gemv, explicit(a, "a"), explicit(x, ""))
    assert y.sharding.spec == P("a", None)

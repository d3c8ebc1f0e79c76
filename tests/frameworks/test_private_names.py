"""Each private name of JAX, Keras and Flax that we use is still there, and means what it did."""

import os

import jax
import jax.numpy as jnp
import pytest

from jax_biasfc._base import private_names as names

os.environ["KERAS_BACKEND"] = "jax"


@pytest.fixture
def keras(standard_promotion):
    return pytest.importorskip("keras")


@pytest.fixture
def dense(keras):
    layer = keras.layers.Dense(2, kernel_initializer="ones", dtype="mixed_bfloat16")
    layer.build((1, 2))
    return layer


@pytest.fixture
def nnx():
    return pytest.importorskip("flax.nnx", exc_type=ImportError)


def test_jax_jit_info():
    device = jnp.ones(1).sharding
    given = {"static_argnums": (1,), "donate_argnums": (0,), "keep_unused": True}
    given |= {"in_shardings": (device,), "out_shardings": device}
    given |= {"compiler_options": {"xla_embed_ir_in_executable": True}}
    jitted = jax.jit(lambda x, n: x, **given)
    assert names.is_jitted(jitted) and not names.is_jitted(jitted.__wrapped__)
    assert given.items() <= names.jit_options(jitted).items()


def test_keras_get_stateless_scope(keras):
    with keras.StatelessScope() as scope:
        assert names.keras_scope() is scope
    assert names.keras_scope() is None


def test_keras_in_symbolic_scope(keras):
    with keras.SymbolicScope():
        assert names.keras_is_symbolic()
    assert not names.keras_is_symbolic()


def test_keras_get_and_set_keras_mask(keras):
    x, mask = jnp.ones((1, 2)), jnp.ones(1, bool)
    assert names.keras_mask(x) is None
    names.set_keras_mask(x, mask)
    assert names.keras_mask(x) is mask


def test_keras_layers_and_flatten_layers(keras, dense):
    outer, inner = keras.Layer(), keras.Layer()
    outer.inner, inner.dense = inner, dense
    assert names.keras_children(outer) == [inner]
    assert names.keras_layers(outer) == [outer, inner, dense]


def test_keras_trainable_and_non_trainable_variables(dense):
    trainable, others = names.keras_variable_lists(dense)
    others.append(trainable.pop())
    assert [v.name for v in dense.weights] == ["kernel", "bias"] and len(trainable) == 1


def test_keras_loss_ids(keras, dense):
    with keras.StatelessScope(collect_losses=True) as scope:
        dense.add_loss(jnp.ones(()))
    assert names.keras_loss_ids(dense) == {id(scope.losses[0])}


def test_keras_value_and_maybe_autocast(dense):
    kernel, seen = dense.kernel, []
    dense.call = lambda x: seen.append(names.keras_autocast(kernel, names.keras_value(kernel))) or x
    dense(jnp.ones((1, 2)))
    assert (names.keras_value(kernel).dtype, seen[0].dtype) == (jnp.float32, jnp.bfloat16)


def test_keras_path(dense):
    names.set_keras_path(dense.kernel, "a/b")
    assert dense.kernel.path == "a/b"


def test_nnx_promote_dtype(nnx):
    layer = nnx.eval_shape(lambda: nnx.Linear(1, 1, rngs=nnx.Rngs(0)))
    assert layer.promote_dtype is names.nnx_promote_dtype()


def test_nnx_pytree_nodes_and_is_pytree(nnx):
    class Opaque(nnx.Module, pytree=False):
        pass

    class Open(nnx.Module):
        pass

    for user in Opaque, Open:
        instance = names.nnx_subclass(user, (user,), {})()
        assert jax.tree_util.all_leaves([instance]) == (user is Opaque)


def test_nnx_graphlib(nnx):
    graph = nnx.split([nnx.Variable(1)], graph=True)[0]
    assert all(names.is_nnx_graph_record(type(record)) for record in (graph, *graph.nodes))


def test_nnx_hashable_mapping(nnx):
    variable = nnx.split([nnx.Variable(1)], graph=True)[0].nodes[-1]
    assert names.is_nnx_frozen_mapping(type(variable.metadata))


def test_linen_flax_id():
    assert names.is_linen_id(type(pytest.importorskip("flax.linen").Dense(1)._id))

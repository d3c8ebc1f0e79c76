"""Saving and loading NNX models."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy
from flax import nnx
from helpers import kernels_in
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import jax_biasfc as bfc

pytestmark = pytest.mark.usefixtures("standard_promotion")


class Model(nnx.Module):
    def __init__(self, seed):
        rngs = nnx.Rngs(seed)
        self.embed = nnx.Embed(48, 64, rngs=rngs)
        self.layers = nnx.List([nnx.Linear(64, 64, rngs=rngs) for _ in "ab"])
        self.layers[1].kernel = self.layers[0].kernel
        self.again = self.layers[0]
        self.heads = nnx.LinearGeneral(64, (2, 32), rngs=rngs)
        self.dropout = nnx.Dropout(0.5, rngs=rngs)
        self.bare = nnx.data({"shift": jnp.full(64, seed)})

    def __call__(self, tokens):
        x = self.again(self.layers[1](self.embed(tokens))) + self.bare["shift"]
        return self.embed.attend(self.dropout(self.heads(x).reshape(-1, 64)))


@pytest.mark.parametrize(
    "convert",
    [
        pytest.param(nnx.clone, marks=pytest.mark.slow),
        lambda model: bfc.nnx.quantize(model, bits=4),
    ],
)
def test_a_model_comes_back_ready_to_call(tmp_path, convert):
    saved, like = convert(Model(3)), nnx.eval_shape(lambda: Model(0))
    bfc.save(tmp_path / "a", saved)
    loaded = bfc.load(tmp_path / "a", like)
    assert isinstance(like.embed.embedding.get_value(), jax.ShapeDtypeStruct)
    assert loaded.layers[0].kernel is loaded.layers[1].kernel and loaded.again is loaded.layers[0]
    assert jax.tree.structure(nnx.state(loaded)) == jax.tree.structure(nnx.state(saved))
    assert type(loaded.heads) is type(saved.heads)
    call, tokens = nnx.jit(lambda model, tokens: model(tokens)), np.arange(3)
    np.testing.assert_array_equal(call(loaded, tokens), call(saved, tokens))
    is_quantized = "quantized" in kernels_in(call.lower(loaded, tokens))
    assert is_quantized == (convert is not nnx.clone)


def test_a_state_has_the_names_of_its_model(tmp_path):
    small = bfc.nnx.quantize(Model(3))
    bfc.save(tmp_path / "a", nnx.state(small))
    assert bfc.load(tmp_path / "a", Model(0)).layers[1].kernel.get_value().bits == 8
    state = bfc.load(tmp_path / "a", nnx.state(Model(0)))
    assert isinstance(state["heads"]["kernel"], bfc.nnx.Quantized)


def test_what_a_model_cannot_hold(tmp_path):
    def pair():
        model = nnx.List([nnx.Linear(32, 32, use_bias=False, rngs=nnx.Rngs(0)) for _ in "ab"])
        model[1].kernel = model[0].kernel
        return model

    w = np.eye(32, dtype=np.float32)
    safetensors.numpy.save_file({"0.kernel": w, "1.kernel": -w}, tmp_path / "a")
    with pytest.raises(ValueError, match=r"like ties '0\.kernel' to '1\.kernel', but they differ"):
        bfc.load(tmp_path / "a", pair())
    bfc.save(tmp_path / "a", {"1.kernel": bfc.quantize(w, transpose_w=True)})
    with pytest.raises(ValueError, match="its layer sums over other axes"):
        bfc.load(tmp_path / "a", pair())


@pytest.mark.cpu
def test_sharding_annotations_place_the_weights(tmp_path):
    def layer():
        init = nnx.with_partitioning(nnx.initializers.normal(), (None, "x"))
        return nnx.Linear(32, 64, kernel_init=init, rngs=nnx.Rngs(0))

    bfc.save(tmp_path / "a", bfc.nnx.quantize(nnx.Linear(32, 64, rngs=nnx.Rngs(0))))
    with jax.set_mesh(jax.make_mesh((4,), ("x",), axis_types=(AxisType.Auto,))):
        loaded = bfc.load(tmp_path / "a", nnx.eval_shape(layer))
    assert loaded.kernel.get_value()._packed.codes.sharding.spec == P("x", None, None)

"""Saving and loading NNX models."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy
from files import FIXTURES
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
@pytest.mark.cpu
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


@pytest.mark.parametrize(
    "options",
    [{"bits": 5}, {"example": (np.ones((1, 64), np.float32),)}],
    ids=["swapped", "traced"],
)
def test_the_kind_of_model_that_was_saved_comes_back(tmp_path, options):
    like = nnx.Linear(64, 32, rngs=nnx.Rngs(0))
    saved = bfc.nnx.quantize(like, **options)
    bfc.save(tmp_path / "a", [saved])
    assert type(bfc.load(tmp_path / "a", like, rename=lambda name: name[2:])) is type(saved)


def test_another_tool_s_square_matrix_fills_a_layer():
    name, x = "model.layers.0.self_attn.q_proj.weight", np.arange(64, dtype=np.float32)
    like = nnx.eval_shape(lambda: nnx.Linear(64, 64, use_bias=False, rngs=nnx.Rngs(0)))
    layer = bfc.load(FIXTURES / "gptq", like, rename={name: "kernel"}.get)
    w = bfc.load(FIXTURES / "gptq")[name].dequantize()
    np.testing.assert_allclose(layer(x), np.asarray(w) @ x, atol=1e-3)

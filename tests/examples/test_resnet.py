"""The ResNet example, on a tiny model with random weights and on the published one."""

import importlib.util
import json
from importlib import resources

import jax
import numpy as np
import pytest
from helpers import chains_in
from paths import ROOT
from safetensors.numpy import save_file

pytestmark = pytest.mark.cpu
SPEC = importlib.util.spec_from_file_location("resnet", ROOT / "examples/resnet.py")
resnet = importlib.util.module_from_spec(SPEC)
SPEC.loader.exec_module(resnet)

FLOWER = str(resources.files("sklearn.datasets.images") / "flower.jpg")
CONFIG = {"model_type": "resnet", "hidden_act": "relu", "id2label": dict(enumerate("abcd"))}


@pytest.fixture
def folder(tmp_path, rng):
    """Named as on the hub."""
    stage = "resnet.encoder.stages.{}.layers.0.{}"
    kernels = {
        "resnet.embedder.embedder": (16, 3, 7, 7),
        stage.format(0, "layer.0"): (16, 16, 3, 3),
        stage.format(0, "layer.1"): (16, 16, 3, 3),
        stage.format(1, "layer.0"): (32, 16, 3, 3),
        stage.format(1, "layer.1"): (32, 32, 3, 3),
        stage.format(1, "shortcut"): (32, 16, 1, 1),
    }
    arrays = {"classifier.1.weight": rng.normal(size=(4, 32)) / 9, "classifier.1.bias": np.ones(4)}
    for name, shape in kernels.items():
        arrays[f"{name}.convolution.weight"] = rng.normal(size=shape) / np.prod(shape[1:]) ** 0.5
        for part in ("running_mean", "running_var", "weight", "bias"):
            arrays[f"{name}.normalization.{part}"] = rng.uniform(0.5, 1, shape[0])
    save_file({k: v.astype("f4") for k, v in arrays.items()}, tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_text(json.dumps(CONFIG))
    return str(tmp_path)


def test_its_convolutions_are_one_chain_and_agree_with_jax(folder):
    (params, _), x = resnet.load(folder), resnet.pixels(FLOWER)[None, :, :32, :32]
    fast, _ = resnet.prepare(params, "float32", x)
    program = fast.lower(params, x).compile()
    assert chains_in(program)[0].count("convolution") >= 6
    np.testing.assert_allclose(fast(params, x), jax.jit(resnet.logits)(params, x), atol=1e-5)


def test_the_command_names_classes_and_refuses_what_is_no_picture(folder, capsys):
    resnet.main(["--model", folder, "--weights", "int8", FLOWER])
    assert capsys.readouterr().out.count("%") == 3
    with pytest.raises(SystemExit):
        resnet.main(["--model", folder, f"{folder}/config.json"])
    assert "cannot identify image file" in capsys.readouterr().err


@pytest.mark.slow
def test_resnet_50_at_8_bits_is_small_and_keeps_a_clear_class():
    (params, names), x = resnet.load(), resnet.pixels(FLOWER.replace("flower", "china"))[None]
    (exact, _), (fast, small) = (resnet.prepare(params, kind, x) for kind in ("float32", "int8"))
    assert [names[str(y.argmax())] for y in (exact(params, x), fast(small, x))] == ["palace"] * 2
    assert sum(leaf.nbytes for leaf in jax.tree.leaves(small)) <= 30e6

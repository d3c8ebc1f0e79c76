"""`bfc.load` on Hugging Face folders. `fixtures/make.py` had the real tools write them."""

import json
import os
import shutil

import numpy as np
import pytest
from files import FIXTURES, copy_of, is_quantized, values, words, write_folder
from safetensors.numpy import load_file, save_file

import jax_biasfc as bfc
from jax_biasfc._files import entries, loading, source

QUANTIZED = (
    *("gptq", "gptq_v2", "gptq_desc_act", "awq", "auto_round"),
    *("compressed", "compressed_zero_points"),
)
INDEX = "model.safetensors.index.json"


def test_what_the_tools_wrote_has_the_values_that_they_give_it():
    loaded = {name: bfc.load(FIXTURES / name) for name in QUANTIZED}
    for name, floats in values(loaded).items():
        expected = dict(np.load(FIXTURES / name / "expected.npz"))
        probe = expected.pop("probe")
        assert {key for key, leaf in loaded[name].items() if is_quantized(leaf)} == set(expected)
        assert all(key.endswith(".weight") for key in floats)
        for key, product in expected.items():
            w = floats[key]
            assert w.dtype == loaded[name][key].dtype == np.float32
            # The tools round each weight, some to bf16. A wrong zero point is off by about 0.2.
            np.testing.assert_allclose(
                w @ probe[: w.shape[1]], product, 0, 0.012, err_msg=name + key
            )
    down = "model.layers.0.mlp.down_proj.weight"
    forms = {name: found[down]._whole.format for name, found in loaded.items()}
    assert {name for name, form in forms.items() if form.permuted} == {"gptq_v2", "gptq_desc_act"}
    assert {name for name, form in forms.items() if not form.zero_point} == {
        "auto_round",
        "compressed",
    }


@pytest.mark.parametrize("group_size", [48, pytest.param(64, marks=pytest.mark.slow), -1])
def test_each_packing_exactly_in_bands_and_pieces(tmp_path, rng, monkeypatch, group_size):
    monkeypatch.setattr(entries, "_CHUNK", 1)
    monkeypatch.setattr(source, "PIECE", 500)
    monkeypatch.setattr(loading, "Workers", lambda pool, spare_bytes: entries.Workers(pool, 2500))
    n, k = 72, 152  # The last panel, the last block and the last group are all short.
    group = np.arange(k) // (group_size if group_size > 0 else k)
    shuffled = rng.permutation(group).astype(np.int32)
    codes, zeros = rng.integers(0, 16, (n, k)), rng.integers(0, 16, (n, group[-1] + 1))
    scale = rng.normal(size=zeros.shape).astype(np.float16)

    def awq(fields):
        return words(fields.T.reshape(-1, n // 8, 8)[..., [0, 2, 4, 6, 1, 3, 5, 7]].reshape(-1, n))

    scheme = {"num_bits": 4, "symmetric": False, "group_size": group_size}
    compressed = {"quant_method": "compressed-tensors", "config_groups": {"a": {"weights": scheme}}}
    gptq = {"qweight": words(codes).T, "scales": scale.T, "g_idx": shuffled}
    cases = {
        "wrapped": ({"quant_method": "gptq"}, gptq | {"qzeros": words((zeros.T - 1) % 16)}),
        "second": (
            {"quant_method": "gptq", "checkpoint_format": "gptq_v2"},
            gptq | {"qzeros": words(zeros.T)},
        ),
        "awq": (
            {"quant_method": "awq", "version": "GEMM"},
            {"qweight": awq(codes), "qzeros": awq(zeros), "scales": scale.T},
        ),
        "packed": (
            compressed,
            {"weight_packed": words(codes), "weight_zero_point": words(zeros.T).T}
            | {"weight_scale": scale, "weight_shape": np.array([n, k]), "weight_g_idx": shuffled},
        ),
        "bytes": (
            compressed,
            {"weight": np.int8(codes - 8), "weight_zero_point": np.int8(zeros - 8)}
            | {"weight_scale": scale},
        ),
    }
    loaded, expected = {}, {}
    for name, (options, tensors) in cases.items():
        at = shuffled if any(part.endswith("g_idx") for part in tensors) else group
        expected[name] = np.float32(codes - zeros[:, at]) * scale[:, at]
        tensors = {f"x.{part}": array for part, array in (tensors | {"bias": scale[:, 0]}).items()}
        folder = write_folder(tmp_path / name, tensors, options | {"group_size": group_size})
        loaded[name] = bfc.load(folder)
        assert set(loaded[name]) == {"x.weight", "x.bias"}
    for name, found in values(loaded).items():
        np.testing.assert_array_equal(found["x.weight"], expected[name], name)


def test_shards_in_a_download_cache(tmp_path):
    blobs, snapshot = tmp_path / "blobs", tmp_path / "snapshots" / "0123"
    blobs.mkdir()
    snapshot.mkdir(parents=True)
    for index, path in enumerate((FIXTURES / "plain").iterdir()):
        shutil.copy(path, blobs / str(index))
        (snapshot / path.name).symlink_to(f"../../blobs/{index}")
    expected = {}
    for shard in snapshot.glob("*.safetensors"):
        expected |= load_file(shard)
    assert bfc.metadata(snapshot) == json.loads((snapshot / "config.json").read_text())
    for _ in ("with the index", "without"):
        loaded = bfc.load(os.fspath(snapshot))
        assert loaded.keys() == expected.keys()
        for name, array in expected.items():
            np.testing.assert_array_equal(loaded[name], array, strict=True)
        (snapshot / INDEX).unlink(missing_ok=True)


def test_a_missing_shard_is_named(tmp_path):
    folder = copy_of("plain", tmp_path)
    (folder / "model-00002-of-00002.safetensors").unlink()
    for _ in ("with the index", "without"):
        with pytest.raises(ValueError, match=r"'model-00002-of-00002\.safetensors' is missing"):
            bfc.load(folder)
        (folder / INDEX).unlink(missing_ok=True)


def test_the_index_decides_which_files_count(tmp_path):
    def loaded():
        return {name: int(array) for name, array in bfc.load(tmp_path).items()}

    old, new = np.array(0, np.int32), np.array(1, np.int32)
    whole, shard = "model.safetensors", "model-00001-of-00001.safetensors"
    save_file({"a": old, "b": old}, tmp_path / whole)
    save_file({"b": new, "c": new}, tmp_path / shard)
    with pytest.raises(ValueError, match="no index says which counts"):
        loaded()
    (tmp_path / INDEX).write_text(json.dumps({"weight_map": {"a": whole, "b": shard, "c": shard}}))
    assert loaded() == {"a": 0, "b": 1, "c": 1}
    (tmp_path / INDEX).write_text(json.dumps({"weight_map": {"b": shard, "c": shard}}))
    assert loaded() == {"b": 1, "c": 1}
    (tmp_path / "config.json").write_text(json.dumps({"transformers_weights": whole}))
    assert loaded() == {"a": 0, "b": 0}


def test_a_file_of_our_own_is_no_shard(tmp_path):
    for name in "ab":
        bfc.save(tmp_path / f"{name}.safetensors", {name: np.ones(2)})
    with pytest.raises(ValueError, match="Pass the file itself"):
        bfc.load(tmp_path)


def test_an_index_stays_in_its_folder_and_tells_the_truth(tmp_path):
    folder = copy_of("plain", tmp_path)
    outside = tmp_path / "outside.safetensors"
    save_file({"w": np.ones(2)}, outside)
    (folder / "door").symlink_to(tmp_path)
    for name, cause in {
        "../outside.safetensors": "points outside its folder",
        str(outside): "points outside its folder",
        "door/outside.safetensors": "points outside its folder",
        "model-00001-of-00002.safetensors": "it lacks 'w'",
        "config.json": "not safetensors, but JSON",
        "a\0b": "names of files",
        "x" * 5000: "is missing",
        "": "points outside its folder",
        7: "names of files",
    }.items():
        (folder / INDEX).write_text(json.dumps({"weight_map": {"w": name}}))
        with pytest.raises(ValueError, match=cause):
            bfc.load(folder)


def test_the_file_that_gptq_once_wrote_for_itself(tmp_path):
    folder = copy_of("gptq_v2", tmp_path)
    options = bfc.metadata(folder)["quantization_config"]
    (folder / "config.json").write_text("{}")
    with pytest.raises(ValueError, match="no quantization_config describes"):
        bfc.load(folder)
    del options["quant_method"]
    (folder / "quantize_config.json").write_text(json.dumps(options), "utf-8-sig")
    np.testing.assert_equal(
        *(
            {n: v.to_dict() for n, v in bfc.load(f).items() if is_quantized(v)}
            for f in (folder, FIXTURES / "gptq_v2")
        )
    )


@pytest.mark.parametrize(
    ("name", "changes", "cause"),
    [
        ("plain", {"quant_method": "bitsandbytes", "bnb_4bit_quant_type": "nf4"}, "NF4"),
        ("plain", {"quant_method": "fp8"}, "'fp8'"),
        ("gptq", {"checkpoint_format": "marlin"}, "'marlin'"),
        ("gptq", {"quant_method": "awq"}, "does not fit its layer"),
        ("awq", {"version": "gemv"}, "'gemv'"),
        ("awq", {"quant_method": "gptq", "version": None}, "does not fit its layer"),
        ("auto_round", {"desc_act": True}, "without g_idx"),
        ("compressed", {"format": "nvfp4-pack-quantized"}, "'nvfp4-pack-quantized'"),
        ("compressed", {"transform_config": {"a": 1}}, "rotate"),
        ("compressed", {"config_groups": {"a": {"weights": {"num_bits": 8}}}}, "is not 64 x 128"),
        (
            "compressed",
            {"config_groups": {"a": {"weights": {"num_bits": 4, "symmetric": False}}}},
            "comes without '.*weight_zero_point'",
        ),
        (
            "compressed",
            {"config_groups": {"a": {"weights": {"num_bits": 4}, "input_activations": {"a": 1}}}},
            "quantizes activations",
        ),
    ],
)
def test_what_cannot_be_read_rightly_is_refused(tmp_path, name, changes, cause):
    with pytest.raises(ValueError, match=f"load: cannot read .*{cause}"):
        bfc.load(copy_of(name, tmp_path, **changes))


def test_groups_of_unequal_sizes_are_refused(tmp_path):
    path = copy_of("gptq_v2", tmp_path) / "model.safetensors"
    tensors = {name: np.array(array) for name, array in load_file(path).items()}
    tensors["model.layers.0.mlp.up_proj.g_idx"][0] = 99
    save_file(tensors, path)
    with pytest.raises(ValueError, match=r"up_proj\.g_idx.*does not put 32 inputs in each group"):
        bfc.load(path.parent)

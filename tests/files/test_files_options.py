"""A folder's options are all read, from every file that holds some: it is understood or refused."""

import json

import jax
import numpy as np
import pytest
from files import FIXTURES, copy_of, values, words, write_folder
from safetensors.numpy import load_file, save_file

import jax_biasfc as bfc

N, K, GROUP = 32, 64, 32


class Layer:
    """A GPTQ layer with scales of one, whose zero points each writer stores in its own way."""

    def __init__(self, rng, bits, symmetric=False):
        self.bits, self.codes = bits, rng.integers(0, 2**bits, (N, K))
        self.zeros = np.full((K // GROUP, N), 2 ** (bits - 1))
        if not symmetric:
            self.zeros = rng.integers(0, 2**bits, self.zeros.shape)
            self.zeros[0, :3] = 0, 2, 3
        self.expected = self.codes - self.zeros.T.repeat(GROUP, 1)

    def as_they_are(self):
        return words(self.zeros, self.bits)

    def wrapped(self):
        return words((self.zeros - 1) % 2**self.bits, self.bits)

    def subtracted(self, bits):
        """As GPTQModel does it for a model of `bits`. Its 3-bit words are out of step."""
        ones = words(np.ones((1, 256)), bits).view(np.uint32)[0]
        if bits == 3:
            ones = np.uint32([0o4444444444, 0o22222222222, 0o11111111111] * 8)
        stored = self.as_they_are().view(np.uint32)
        return (stored - ones[: stored.shape[1]]).view(np.int32)

    def write(self, folder, stored, **options):
        tensors = {"x.qweight": words(self.codes, self.bits).T, "x.qzeros": stored}
        tensors["x.scales"] = np.ones(self.zeros.shape, np.float16)
        return write_folder(folder, tensors, {"quant_method": "gptq", "bits": self.bits} | options)


def by(version):
    return {"meta": {"quantizer": ["optimum:1.24.0", f"gptqmodel:{version}"]}, "sym": False}


def test_each_writer_s_zero_points_are_exact(tmp_path, rng):
    three, four, eight = (Layer(rng, bits) for bits in (3, 4, 8))
    even, even_three = Layer(rng, 4, symmetric=True), Layer(rng, 3, symmetric=True)
    mixed = {"bits": 4, "dynamic": {"+:x": {"bits": 8}, "-:y": {}}}
    cases = {
        "second, labelled first": (even, even.as_they_are(), {"sym": True}),
        "first, labelled second": (even, even.wrapped(), {"sym": True, "format": "gptq_v2"}),
        "symmetric alone": (even, even.as_they_are(), by(5.0) | {"dynamic": {"x": {"sym": True}}}),
        "symmetric, out of step": (even_three, even_three.subtracted(3), {"sym": True}),
        "labelled symmetric": (four, four.wrapped(), {"sym": True}),
        "0.9": (three, three.subtracted(3), by("0.9.0-dev")),
        "6.0": (three, three.subtracted(3), by("6.0.3")),
        "7.0": (three, three.wrapped(), by("7.0.0")),
        "mixed, 7.3.1": (eight, eight.subtracted(4), by("7.3.1") | mixed),
        "mixed, 7.3.2": (eight, eight.subtracted(8), by("7.3.2") | mixed),
        "auto-round": (four, four.subtracted(4), {"autoround_version": "0.9.0", "sym": False}),
        "quantize_config.json": (four, four.subtracted(4), {"meta": {"damp_percent": 0.1}}),
        "quantization_config.json": (four, four.as_they_are(), {}),
    }
    own = {"quantize_config.json": by("2.2.0"), "quantization_config.json": {"format": "gptq_v2"}}
    loaded = {}
    for name, (layer, stored, options) in cases.items():
        folder = layer.write(tmp_path / name, stored, **options)
        if name in own:
            (folder / name).write_text(json.dumps(own[name]))
        loaded[name] = bfc.load(folder)["x.weight"]
    for name, found in values(loaded).items():
        np.testing.assert_array_equal(found, cases[name][0].expected, name)


def test_zero_points_that_cannot_be_told_are_refused(tmp_path, rng):
    three, four = Layer(rng, 3), Layer(rng, 4)
    overwritten = words(np.maximum(four.zeros - 1, 0))
    overwritten[0, 0] |= -1 << 8
    for index, (layer, stored, options, cause) in enumerate(
        [
            (three, three.subtracted(3), by("unknown"), "names no version of GPTQModel"),
            (three, three.wrapped(), {"provider": "auto-round"}, "has lost zero points"),
            (four, overwritten, {}, "has lost zero points"),
            (four, 0 * overwritten, {"sym": True}, "holds only 0, though sym"),
        ]
    ):
        with pytest.raises(ValueError, match=f"x.qzeros.*{cause}"):
            bfc.load(layer.write(tmp_path / str(index), stored, **options))


def scheme(**weights):
    return {"config_groups": {"a": {"weights": {"num_bits": 4} | weights}}}


@pytest.mark.parametrize(
    ("name", "changes", "cause"),
    [
        ("gptq", {"rotation": "hadamard"}, "'rotation' is 'hadamard'"),
        ("gptq", {"adapter": {"name": "lora"}}, "'adapter'"),
        ("gptq", {"activation": {"mode": "w4afp8"}}, "'activation'"),
        ("gptq", {"invented_next_year": 2}, "'invented_next_year'"),
        ("gptq", {"is_marlin_format": True}, "'is_marlin_format'"),
        ("gptq", {"dynamic": {"+:.*": {"adapter": {"rank": 8}}}}, "'adapter'"),
        ("gptq", {"pack_dtype": "int16"}, "pack_dtype is 'int16'"),
        ("gptq", {"bits": 5}, "bits is 5"),
        ("gptq_v2", {"checkpoint_format": "gptq"}, "elsewhere the folder says 'gptq'"),
        ("awq", {"backend": "llm-awq"}, "'llm-awq'"),
        ("awq", {"krot": 8}, "'krot'"),
        ("auto_round", {"act_bits": 8}, "act_bits is 8"),
        ("auto_round", {"rotation_configs": [{"algorithm": "hadamard"}]}, "'rotation_configs'"),
        ("auto_round", {"extra_config": {"x": {"data_type": "mx_fp"}}}, "'mx_fp'"),
        ("auto_round", {"packing_format": "auto_round:llm_compressor"}, "packed as 'auto_round:"),
        ("compressed", scheme(dynamic=True), "'dynamic'"),
        ("compressed", scheme(block_structure=[32, 32]), "'block_structure'"),
        ("compressed", scheme(actorder="group"), "comes without '.*weight_g_idx'"),
        ("compressed", {"moe_sparsity_config": {"method": "novice"}}, "'moe_sparsity_config'"),
    ],
)
def test_an_option_that_is_not_handled_is_named(tmp_path, name, changes, cause):
    with pytest.raises(ValueError, match=f"load: cannot read .*{cause}"):
        bfc.load(copy_of(name, tmp_path, **changes))


def test_a_whole_number_may_have_a_point(tmp_path):
    found = bfc.load(copy_of("compressed", tmp_path, **scheme(num_bits=4.0, group_size=32.0)))
    assert jax.tree.structure(found) == jax.tree.structure(bfc.load(FIXTURES / "compressed"))


def test_options_that_are_off_or_say_how_codes_were_chosen_may_stay(tmp_path):
    changes = {"rotation": None, "adapter": {}, "is_marlin_format": False, "dataset": "c4"}
    changes["extra_config"] = {"lm_head": {"bits": 16, "data_type": "float", "act_bits": 16}}
    found = bfc.load(copy_of("auto_round", tmp_path, **changes))
    assert found.keys() == bfc.load(FIXTURES / "auto_round").keys()


@pytest.mark.parametrize(
    ("name", "file", "contents", "cause"),
    [
        ("gptq", "quantize_config.json", {"rotation": "random"}, "'rotation'"),
        ("gptq", "quantize_config.json", {"bits": 8}, "bits is 8, but elsewhere .* 4"),
        ("gptq", "quant_config.json", {"quant_method": "awq"}, "elsewhere .* 'gptq'"),
        ("plain", "config.json", {"quantization": {"group_size": 64, "bits": 4}}, "MLX"),
        ("plain", "config.json", {"text_config": {"quantization": {"bits": 4}}}, "MLX"),
        ("plain", "hf_quant_config.json", {"quantization": {"quant_algo": "FP8"}}, "ModelOpt"),
        (
            "plain",
            "config.json",
            {"llm_config": {"quantization_config": {"quant_method": "hqq"}}},
            "'hqq'",
        ),
    ],
)
def test_every_file_that_describes_quantization_is_read(tmp_path, name, file, contents, cause):
    (copy_of(name, tmp_path) / file).write_text(json.dumps(contents))
    with pytest.raises(ValueError, match=f"{file}': .*{cause}"):
        bfc.load(tmp_path / name)


def test_codes_and_parts_that_nothing_describes_are_refused_unless_skipped(tmp_path):
    scale = np.ones((2, 1), np.float32)
    for part, dtype in {"scales": np.uint32, "weight_scale": np.int8, "SCB": np.int8}.items():
        tensors = {"x.weight": np.ones((2, 8), dtype), f"x.{part}": scale}
        with pytest.raises(ValueError, match=r"'x\.weight'.*no quantization_config describes"):
            bfc.load(write_folder(tmp_path / part, tensors, None))
        assert list(bfc.load(tmp_path / part, rename={"x.weight": None})) == [f"x.{part}"]
    path = copy_of("compressed", tmp_path) / "model.safetensors"
    extra = "model.layers.0.mlp.up_proj.weight_global_scale"
    save_file({n: np.array(a) for n, a in load_file(path).items()} | {extra: scale}, path)
    with pytest.raises(ValueError, match=r"weight_global_scale.*does not handle"):
        bfc.load(path.parent)
    assert extra not in bfc.load(path.parent, rename={extra: None})

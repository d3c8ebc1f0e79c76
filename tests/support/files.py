"""Files of weights for tests."""

import json
import shutil

import gguf
import jax
import numpy as np
from helpers import run
from paths import ROOT
from safetensors.numpy import save_file

import jax_biasfc as bfc

FIXTURES = ROOT / "tests" / "files" / "fixtures"
# Where each type's blocks hold their float16s, which random bytes would make NaN.
_HALVES = {"Q2_K": (80, 82), "Q3_K": (108,), "Q6_K": (208,), "MXFP4": ()}
_HALVES |= dict.fromkeys(("Q4_1", "Q5_1", "Q4_K", "Q5_K"), (0, 2))


def is_quantized(leaf):
    return isinstance(leaf, bfc.QuantizedWeights)


def values(tree):
    """`tree` with NumPy floats for quantized weights, by one program."""

    def floats(tree):
        return jax.tree.map(
            lambda v: v.dequantize() if is_quantized(v) else v, tree, is_leaf=is_quantized
        )

    return run(floats, tree)


def gguf_blocks(rng, kind, shape):
    """Random bytes for a tensor of that type and shape, with finite scales."""
    weights, size = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[kind]]
    blocks = rng.integers(0, 256, (*shape[:-1], shape[-1] // weights, size), np.uint8)
    for at in _HALVES.get(kind, (0,)):
        blocks[..., at : at + 2].view(np.float16)[..., 0] = rng.normal(0, 0.01, blocks.shape[:-1])
    if kind == "MXFP4":
        blocks[..., 0] = rng.integers(2, 250, blocks.shape[:-1])
    return blocks.reshape(*shape[:-1], -1)


def write_gguf(path, tensors, architecture="test", keys=None):
    """`tensors` has a type's name, or `None` for the array's own, and an array for each name."""
    writer = gguf.GGUFWriter(path, architecture)
    for key, value in (keys or {}).items():
        writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for name, (kind, array) in tensors.items():
        writer.add_tensor(name, array, raw_dtype=kind and gguf.GGMLQuantizationType[kind])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def copy_of(name, tmp_path, **quantization):
    folder = shutil.copytree(FIXTURES / name, tmp_path / name, dirs_exist_ok=True)
    if quantization:
        config = bfc.metadata(folder)
        config["quantization_config"] = config.get("quantization_config", {}) | quantization
        (folder / "config.json").write_text(json.dumps(config))
    return folder


def write_folder(folder, tensors, quantization):
    folder.mkdir()
    save_file(
        {n: np.ascontiguousarray(a) for n, a in tensors.items()}, folder / "model.safetensors"
    )
    (folder / "config.json").write_text(json.dumps({"quantization_config": quantization}))
    return folder


def words(fields, bits=4):
    """Packs the last axis, from the lowest bits up."""
    stream = np.unpackbits(
        fields.astype(np.uint8)[..., None], axis=-1, count=bits, bitorder="little"
    )
    packed = np.packbits(stream.reshape(*fields.shape[:-1], -1), axis=-1, bitorder="little")
    return np.ascontiguousarray(packed).view(np.int32)

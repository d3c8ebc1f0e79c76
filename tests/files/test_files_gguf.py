"""`bfc.load` and `bfc.metadata` on GGUF files. The `gguf` package is the oracle."""

import shutil
from unittest import mock

import gguf
import jax
import numpy as np
import pytest
from files import FIXTURES, gguf_blocks, values, write_gguf

import jax_biasfc as bfc
from jax_biasfc._files import entries, loading
from jax_biasfc._files import gguf_blocks as ours
from jax_biasfc._formats import host_packing

MAY_GROW = ("Q2_K", "Q3_K")
TYPES = (
    *("Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0", "Q4_K", "Q5_K", "Q6_K"),
    *("IQ4_NL", "IQ4_XS", "MXFP4", *MAY_GROW),
)
SPLITS = sorted(FIXTURES.glob("mixed-*.gguf"))


def assert_like_the_package(loaded, paths):
    tensors = [tensor for path in paths for tensor in gguf.GGUFReader(path).tensors]
    assert list(loaded) == [tensor.name for tensor in tensors]
    actual = values(loaded)
    for tensor in tensors:
        expected = gguf.dequantize(tensor.data, tensor.tensor_type)
        # Only a fused multiply and add may differ.
        atol = 2e-7 * np.abs(expected).max() * tensor.tensor_type.name.endswith(("_1", "_K"))
        np.testing.assert_allclose(actual[tensor.name], expected, 0, atol, err_msg=tensor.name)
    return tensors


def test_a_split_set_that_llama_cpp_wrote():
    loaded = bfc.load(SPLITS[0])
    tensors = assert_like_the_package(loaded, SPLITS)
    assert {tensor.tensor_type.name for tensor in tensors} == {*TYPES, "F32", "F16"}
    for tensor in tensors:
        leaf, kind = loaded[tensor.name], tensor.tensor_type.name
        assert isinstance(leaf, bfc.QuantizedWeights) == (kind in TYPES)
        assert leaf.dtype == (np.float16 if kind == "F16" else np.float32)
        assert kind in MAY_GROW or leaf.nbytes <= 1.04 * tensor.n_bytes, kind


def test_every_bit_of_every_type_in_stacks_of_odd_sizes(tmp_path, rng, monkeypatch):
    assert set(ours.TYPES) == set(TYPES)
    monkeypatch.setattr(entries, "_CHUNK", 16 * 512)
    monkeypatch.setattr(loading, "_BYTES_FOR_A_THREAD", 1)
    tensors = {kind: (kind, gguf_blocks(rng, kind, (2, 35, 512))) for kind in TYPES}
    tensors["vector"] = ("Q8_0", gguf_blocks(rng, "Q8_0", (64,)))
    path = write_gguf(tmp_path / "all.gguf", tensors)
    loaded = bfc.load(str(path))
    assert_like_the_package(loaded, [path])
    assert loaded["Q6_K"].shape == (2, 35, 512)
    assert all(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(loaded))


def test_a_stack_of_single_rows_is_converted_many_at_a_time(tmp_path, rng, monkeypatch):
    path = write_gguf(tmp_path / "a.gguf", {"w": ("Q8_0", gguf_blocks(rng, "Q8_0", (300, 1, 32)))})
    packer = mock.Mock(wraps=host_packing.pack_into)
    monkeypatch.setattr(host_packing, "pack_into", packer)
    assert_like_the_package(bfc.load(path), [path])
    assert packer.call_count == 1


def test_products_and_quantized_activations(rng):
    def only_one(name):
        return "w" if name == "blk.0.attn_v.weight" else None

    x = rng.standard_normal((3, 256), np.float32)
    for option, (low, high) in {None: (0, 1e-5), True: (1e-4, 0.1)}.items():
        (q,) = bfc.load(SPLITS[0], rename=only_one, quantize_activations=option).values()
        assert low <= np.abs(bfc.fc(x, q) - x @ np.asarray(q.dequantize()).T).max() < high


def test_plain_types_keep_their_types(tmp_path):
    assert bfc.load(FIXTURES / "plain.gguf")["token_embd.weight"].dtype == jax.numpy.bfloat16
    arrays = {"wide": np.array([1 + 2.0**-40]), "ids": np.arange(6, dtype=np.int16).reshape(2, 3)}
    loaded = bfc.load(write_gguf(tmp_path / "a.gguf", {n: (None, a) for n, a in arrays.items()}))
    for name, array in arrays.items():
        np.testing.assert_array_equal(loaded[name], array, strict=True)


def test_metadata_is_plain():
    fields = gguf.GGUFReader(SPLITS[0]).fields
    expected = {key: f.contents() for key, f in fields.items() if not key.startswith("GGUF.")}
    found = bfc.metadata(SPLITS[0])
    assert found == expected
    assert {type(value) for value in found.values()} == {str, int, float, bool, list}


def test_another_type_is_named_unless_it_is_skipped(tmp_path):
    tensors = {"a": (None, np.ones(3, np.float32)), "b": ("IQ2_XXS", np.zeros((2, 66), np.uint8))}
    path = write_gguf(tmp_path / "a.gguf", tensors)
    with pytest.raises(ValueError, match=r"load: .*a\.gguf.*'b' has the type IQ2_XXS"):
        bfc.load(path)
    assert list(bfc.load(path, rename={"b": None})) == ["a"]


def test_the_parts_of_a_set_are_checked(tmp_path):
    first, second = (tmp_path / path.name for path in SPLITS)
    first.symlink_to(shutil.copy(SPLITS[0], tmp_path / "blob"))
    with pytest.raises(ValueError, match=r"00002-of-00002\.gguf' is missing"):
        bfc.load(first)
    with pytest.raises(ValueError, match="its name must end in -00001-of-00002"):
        bfc.load(tmp_path / "blob")
    shutil.copy(FIXTURES / "plain.gguf", second)
    with pytest.raises(ValueError, match="does not say that it is part 2 of 2"):
        bfc.load(first)
    shutil.copy(SPLITS[1], second)
    with pytest.raises(ValueError, match=r"part 2 of 2\. Pass the first"):
        bfc.load(second)
    assert len(bfc.load(first)) == 20

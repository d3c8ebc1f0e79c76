"""Another tool's file into another library's model: `hugging_face`, `transpose` and `keep`."""

import gguf
import jax
import numpy as np
import pytest
from files import FIXTURES, gguf_blocks, is_quantized, values, write_gguf
from safetensors.numpy import save_file

import jax_biasfc as bfc
from jax_biasfc._files import entries
from jax_biasfc._files.gguf_hugging_face import ARCHITECTURES


def abstract(*shape):
    return jax.ShapeDtypeStruct(shape, np.float32)


def test_a_file_that_llama_cpp_converted_gives_its_folder_back():
    folder = bfc.load(FIXTURES / "plain", hugging_face=True)
    found = bfc.load(FIXTURES / "plain.gguf", hugging_face=True)
    assert found.keys() == folder.keys()
    for name, array in folder.items():
        np.testing.assert_array_equal(np.float32(found[name]), np.float32(array), name)


def test_packed_rows_biases_and_experts(tmp_path, rng, monkeypatch):
    monkeypatch.setattr(entries, "_CHUNK", 1)  # Heads of 12 rows then straddle the pieces.
    tensors = {
        "blk.0.attn_q.weight": ("Q4_K", gguf_blocks(rng, "Q4_K", (36, 256))),
        "blk.0.attn_k.weight": ("Q8_0", gguf_blocks(rng, "Q8_0", (12, 32))),
        "blk.0.attn_q.bias": (None, np.arange(36, dtype=np.float32)),
        "blk.0.ffn_up_exps.weight": ("Q8_0", gguf_blocks(rng, "Q8_0", (2, 12, 32))),
    }
    keys = {"llama.attention.head_count": 3, "llama.attention.head_count_kv": 1}
    path = write_gguf(tmp_path / "a.gguf", tensors, "llama", keys)
    found = bfc.load(path, hugging_face=True, rename=lambda n: n.removeprefix("model.layers.0."))
    assert sum(map(is_quantized, found.values())) == 4
    q, k, bias, experts = (
        gguf.dequantize(array, gguf.GGMLQuantizationType[kind or "F32"])
        for kind, array in tensors.values()
    )

    def halves(w):
        heads = np.split(w, len(w) // 12)
        return np.concatenate([rows for head in heads for rows in (head[::2], head[1::2])])

    expected = {f"block_sparse_moe.experts.{i}.w3.weight": w for i, w in enumerate(experts)}
    for name, w in {"q_proj.weight": q, "k_proj.weight": k, "q_proj.bias": bias}.items():
        expected[f"self_attn.{name}"] = halves(w)
    assert found.keys() == expected.keys()
    for name, w in values(found).items():
        np.testing.assert_allclose(w, expected[name], atol=1e-5, err_msg=name)


@pytest.mark.parametrize("family", ARCHITECTURES)
def test_the_converter_s_own_table_maps_each_name_back(family):
    (code,) = (code for code, name in gguf.MODEL_ARCH_NAMES.items() if name == family)
    table = gguf.get_tensor_name_map(code, 1)
    for layer, theirs in ARCHITECTURES[family].layers.items():
        if name := table.get_name(f"model.layers.0.{theirs.replace('.{}', '')}"):
            assert name == f"blk.0.{layer}"
        else:  # Architectures share rows, some of which this one has no use for.
            assert table.get_name(f"blk.0.{layer}") is None


def test_only_gemma_s_norms_lose_one_and_only_llama_s_rows_move(tmp_path):
    w = np.arange(8, dtype=np.float32)
    tensors = {"blk.0.ffn_norm.weight": (None, w), "blk.0.attn_q.bias": (None, w)}
    for family, norm, less in (("gemma2", "pre_feedforward", 1), ("qwen2", "post_attention", 0)):
        found = bfc.load(write_gguf(tmp_path / family, tensors, family), hugging_face=True)
        np.testing.assert_array_equal(found[f"model.layers.0.{norm}_layernorm.weight"], w - less)
        np.testing.assert_array_equal(found["model.layers.0.self_attn.q_proj.bias"], w)


def test_what_hugging_face_does_not_know_is_named(tmp_path):
    for family, name, cause in [
        ("rwkv7", "output.weight", "architecture is 'rwkv7'"),
        ("llama", "blk.0.attn_q.weight", "llama.attention.head_count is None"),
        ("qwen2", "blk.0.attn_sinks.weight", "no tensor 'blk.0.attn_sinks.weight' in 'qwen2'"),
    ]:
        path = write_gguf(tmp_path / family, {name: (None, np.ones((2, 2), np.float32))}, family)
        with pytest.raises(ValueError, match=cause):
            bfc.load(path, hugging_face=True)
    assert bfc.load(path, hugging_face=True, rename={name: None}) == {}


def test_kernels_are_transposed_if_the_file_is_known_to_have_outputs_first(tmp_path):
    w, stack = np.float32([[1, 2], [3, 4]]), np.arange(12, dtype=np.float32).reshape(2, 2, 3)
    tensors = {"a.kernel": w, "a.bias": w[0], "b.weight": w, "c.kernel": stack}
    like = {name: abstract(*array.shape) for name, array in tensors.items()}
    save_file(tensors, tmp_path / "torch", {"format": "pt"})
    save_file(tensors, tmp_path / "flax", {"format": "flax"})

    def transposed(file, like, **options):
        found = bfc.load(tmp_path / file, like, **options)
        moved = {n for n, array in found.items() if not np.array_equal(array, tensors[n])}
        assert all(np.array_equal(found[n], tensors[n].swapaxes(-1, -2)) for n in moved)
        return moved

    assert transposed("torch", like) == {"a.kernel"}
    assert transposed("torch", like | {"c.kernel": abstract(2, 3, 2)}) == {"a.kernel", "c.kernel"}
    assert transposed("torch", like, transpose="*.weight") == {"b.weight"}
    assert transposed("torch", like, transpose=()) == transposed("flax", like) == set()
    assert transposed("flax", None, transpose=["a", "c.*"]) == {"a.kernel", "c.kernel"}


def test_a_tied_weight_stays_packed_and_is_held_once():
    name = "model.layers.0.self_attn.q_proj.weight"  # It is square.
    like = {"head": {"kernel": abstract(64, 64)}, "embedding": abstract(64, 64)}
    found = bfc.load(
        FIXTURES / "gptq", like, rename=lambda n: ("head.kernel", "embedding") * (n == name)
    )
    assert jax.tree.leaves(found["head"])[0] is jax.tree.leaves(found["embedding"])[0]
    floats = values(found)
    np.testing.assert_array_equal(floats["head"]["kernel"], floats["embedding"].T)


def test_keep(tmp_path):
    path, like = tmp_path / "a", {"w": abstract(2), "head": np.zeros(3), "rotary": [np.zeros(1)]}
    save_file({"w": np.ones(2, np.float32), "head": np.ones(5)}, path)
    found = bfc.load(path, like, keep=["head", "rot*"])
    assert found["head"] is like["head"] and found["rotary"][0] is like["rotary"][0]
    assert found["w"].tolist() == [1, 1]
    for target, keep, cause in [
        (like, "w", "like is abstract there"),
        (like, "tail", "keep holds 'tail', which matches no leaf"),
        (None, "w", "keep needs like"),
    ]:
        with pytest.raises(ValueError, match=cause):
            bfc.load(path, target, keep=keep)


def test_one_error_suggests_the_options_that_would_mend_it():
    def suggested(like, **options):
        with pytest.raises(ValueError, match="does not fit like") as caught:
            bfc.load(FIXTURES / "plain.gguf", like, **options)
        advice = str(caught.value).splitlines()[0]
        return {word for word in ("hugging_face", "transpose", "keep") if word in advice}

    like = bfc.load(FIXTURES / "plain")
    assert "hugging_face" in suggested(like)
    assert suggested(like | {"mask": np.ones(1)}, hugging_face=True) == {"keep"}
    assert suggested(like | {"lm_head.weight": abstract(32, 64)}, hugging_face=True) == {
        "transpose"
    }


def test_a_square_kernel_is_not_transposed_among_others_that_fit_as_they_are(tmp_path):
    path, values = tmp_path / "gpt2.safetensors", np.arange(12, dtype=np.float32)
    stored = {"up.kernel": values.reshape(2, 6), "out.kernel": values[:4].reshape(2, 2)}
    save_file(stored, path, {"format": "pt"})
    like = {name: np.zeros_like(array) for name, array in stored.items()}
    with pytest.raises(ValueError, match=r"square 'out.kernel'.*transpose=\(\)"):
        bfc.load(path, like)
    assert (bfc.load(path, like, transpose=())["out.kernel"] == stored["out.kernel"]).all()

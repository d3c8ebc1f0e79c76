"""The Llama example, beside the logits that `transformers` gave for a tiny random model."""

import importlib.util
import json
import sys

import numpy as np
import pytest
from files import FIXTURES, copy_of, values
from helpers import compile_quickly, kernels_in, run
from paths import ROOT
from processes import python
from safetensors.numpy import save_file

import jax_biasfc as bfc

pytestmark = [pytest.mark.cpu, pytest.mark.usefixtures("standard_promotion")]
SPEC = importlib.util.spec_from_file_location("llama", ROOT / "examples/llama.py")
llama = sys.modules["llama"] = importlib.util.module_from_spec(SPEC)
SPEC.loader.exec_module(llama)

EXPECTED = dict(np.load(FIXTURES / "plain" / "expected.npz"))
IDS, MIXED = EXPECTED["ids"][None], FIXTURES / "mixed-00001-of-00002.gguf"


def all_logits(config, params):
    return run(lambda p: llama.logits(p, llama.hidden(config, p, IDS)[0])[0], params)


@pytest.mark.parametrize(("name", "scan"), [("plain", False), ("plain.gguf", True)])
def test_logits_with_and_without_a_cache(name, scan):
    config, params, _ = llama.load(FIXTURES / name)
    params = llama.stacked(params) if scan else params
    assert len(params["blocks"]) == (1 if scan else 2)
    np.testing.assert_allclose(all_logits(config, params), EXPECTED["logits"], atol=1e-4)
    step, cache = llama.compile_step(config), llama.empty_cache(config, params, 1, 12)
    for start in (0, 3, 6):
        found, cache = step(params, IDS[:, start : start + 3], cache, start)
        np.testing.assert_allclose(found[0], EXPECTED["logits"][start + 2], atol=1e-4)


def test_quantized_weights_of_every_type_are_read_by_kernels():
    config, params, _ = llama.load(MIXED)
    assert len(llama.stacked(params)["blocks"]) == 2  # Their formats differ.
    arguments = params, IDS[:, :4], llama.empty_cache(config, params, 1, 4), 0
    compiled = compile_quickly(llama.compile_step(config).lower(*arguments))
    assert kernels_in(compiled).count("quantized_v2") == 14
    expected = all_logits(config, values(params))[3]
    np.testing.assert_allclose(compiled(*arguments)[0][0], expected, atol=1e-3)


def with_keys(monkeypatch, changes):
    keys = bfc.metadata(FIXTURES / "plain.gguf") | {f"llama.{k}": v for k, v in changes.items()}
    monkeypatch.setattr(bfc, "metadata", lambda _: keys)
    return llama.load(FIXTURES / "plain.gguf")[0]


def test_a_gguf_file_s_keys_are_read_as_llama_cpp_reads_them_or_refused():
    plain = np.array(llama.load(FIXTURES / "plain.gguf")[0].frequencies)
    for changes, factor in [
        ({"rope.scale_linear": 4.0}, 4),
        ({"rope.scaling.factor": 2.0, "rope.scale_linear": 4.0}, 2),
        ({"rope.scaling.factor": 2.0, "rope.scaling.type": "none"}, 1),
        ({"rope.scaling.factor": 0.0, "rope.scaling.type": "linear"}, 1),
    ]:
        with pytest.MonkeyPatch.context() as patch:
            np.testing.assert_allclose(with_keys(patch, changes).frequencies, plain / factor)
    for key, value in {
        "rope.dimension_count": 4,
        "rope.scaling.attn_factor": 1.5,
        "attention.causal": False,
        "final_logit_softcapping": 30.0,
    }.items():
        with pytest.MonkeyPatch.context() as patch, pytest.raises(ValueError, match=key):
            with_keys(patch, {key: value})


def changed_folder(tmp_path, keys, tensors):
    """The plain folder, without the tensors that are given as `None`."""
    folder = copy_of("plain", tmp_path)
    (folder / "config.json").write_text(json.dumps(bfc.metadata(folder) | keys))
    tensors = {n: np.asarray(a) for n, a in (bfc.load(folder) | tensors).items() if a is not None}
    for path in folder.glob("model*"):
        path.unlink()
    save_file(tensors, folder / "model.safetensors")
    return folder


@pytest.mark.parametrize(
    ("keys", "tensors", "cause"),
    [
        ({}, {"lm_head.weight": None}, r"lacks \['head'\]"),
        ({}, {"model.norm.bias": np.ones(32)}, r"has \['norm_bias'\]"),
        ({"attention_bias": True}, {}, "Block 0 lacks .*'q_bias'"),
        ({"model_type": "qwen3"}, {}, "lacks .*'q_norm'"),
        ({"num_hidden_layers": 3}, {}, "number of blocks is 2"),
        ({"head_dim": 4}, {}, "width of q is 32"),
        ({"partial_rotary_factor": 0.5}, {}, "turns is 0.5"),
    ],
)
def test_a_folder_that_is_another_model_is_refused(tmp_path, keys, tensors, cause):
    with pytest.raises(ValueError, match=cause):
        llama.load(changed_folder(tmp_path, keys, tensors))


def test_a_head_s_bias_and_the_stop_tokens_for_generation(tmp_path):
    bias = np.arange(64, dtype=np.float32)
    folder = changed_folder(tmp_path, {}, {"lm_head.bias": bias})
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": [7, 9]}))
    config, params, _ = llama.load(folder)
    assert config.stop_tokens == (2, 7, 9)
    np.testing.assert_allclose(all_logits(config, params), EXPECTED["logits"] + bias, atol=1e-4)


def test_a_gguf_file_s_tokenizers():
    tokenizer = llama.load(MIXED)[2]
    assert tokenizer.encode(str(EXPECTED["text"])).ids == IDS[0].tolist()
    keys = {"model": "gpt2", "pre": "smollm", "merges": ["1 2", "Ġ a"], "token_type": [3] + [1] * 6}
    keys["tokens"] = ["<end>", "1", "2", "12", "Ġ", "a", "Ġa"]
    for pre, ids in {"smollm": [1, 2, 6, 0], "gpt-2": [3, 6, 0]}.items():
        metadata = {f"tokenizer.ggml.{key}": value for key, value in (keys | {"pre": pre}).items()}
        assert llama.gguf_tokenizer(metadata).compile().encode("12 a<end>").ids == ids


def test_the_command_writes_the_likeliest_token(capsys):
    path = FIXTURES / "plain.gguf"
    llama.main([str(EXPECTED["text"]), "--model", str(path), "--tokens", "1", "--scan"])
    piece = bfc.metadata(path)["tokenizer.ggml.tokens"][EXPECTED["logits"][-1].argmax()]
    assert capsys.readouterr().out == f"{EXPECTED['text']}{piece.replace('▁', ' ')}\n"
    with pytest.raises(SystemExit):
        llama.main(["--model", str(path), "--tokens", "9999"])
    assert "The model holds 2048 tokens" in capsys.readouterr().err


COUNTING_CACHE_EVENTS = """
import runpy, sys
import jax

events = []
jax.monitoring.register_event_listener(lambda event, **_: events.append(event))
runpy.run_path(sys.argv.pop(1), run_name="__main__")
print(*(events.count(f"/jax/compilation_cache/cache_{kind}") for kind in ("hits", "misses")))
"""


def test_a_second_run_finds_every_program_in_the_cache(tmp_path):
    options = "--model", MIXED, "--tokens", 2, "--cache", tmp_path / "programs"
    command = "-P", "-c", COUNTING_CACHE_EVENTS, SPEC.origin, *options
    (text, hits, misses), second = (python(*command).rsplit(maxsplit=2) for _ in range(2))
    assert list((tmp_path / "programs").glob("jit_step*"))
    assert second == [text, str(int(hits) + int(misses)), "0"]

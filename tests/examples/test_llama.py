"""The Llama example, beside the logits that `transformers` gave for a tiny random model."""

import importlib.util
import sys

import numpy as np
import pytest
from files import FIXTURES, values
from helpers import compile_quickly, kernels_in, run
from paths import ROOT
from processes import python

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

"""docs/serving.md runs as it stands, on a tiny stand-in for its download and on the real one.

Its blocks are marked `py`, which keeps them from the test of the pages that need no files.
"""

import json
import re
import string

import numpy as np
import processes
import pytest
from paths import ROOT
from safetensors.numpy import save_file

pytestmark = pytest.mark.cpu
PAGE = (ROOT / "docs/serving.md").read_text("utf-8")
WIDTH = 32
CHECKS = """
import os
compiled = []
jax.monitoring.register_event_duration_secs_listener(
    lambda event, *_, **__: compiled.append(event) if "compile" in event else None
)
requests = [[], [""], ["word " * 20], ["word " * 999] * 2, texts * 4]
assert [len(embed(request)) for request in requests] == list(map(len, requests))
assert not compiled, compiled
exact = np.asarray(jax.jit(model)(params, *padded(texts)))[: len(texts)]
assert compiled and os.listdir("compiled")
for found in (embed(texts), np.concatenate([embed([text]) for text in texts]), vectors):
    assert (found * exact).sum(1).min() > 0.995
assert (exact @ exact.T).min() < 0.9
assert "@jax_biasfc_quantized" in exported.mlir_module()
assert bfc.explain(fast, weights, *blank(1, 16)).share_of_work > 0.9
print((embed(texts[1:]) @ question).tolist())
"""


def similarities(folder, monkeypatch):
    """Of the page's question to its two other texts."""
    monkeypatch.chdir(folder)
    blocks = re.findall(r"^```py\n(.*?)^```$", PAGE, re.M | re.S)
    (folder / "page.py").write_text("\n".join([*blocks, CHECKS]), "utf-8")
    return json.loads(processes.python("page.py").splitlines()[-1])


def write_stand_in(folder, rng):
    letters = [*string.ascii_letters, "?"]
    words = ["[PAD]", "[UNK]", *letters, *(f"##{letter}" for letter in letters)]
    model = {"type": "WordPiece", "vocab": {word: i for i, word in enumerate(words)}}
    model |= {"unk_token": "[UNK]", "continuing_subword_prefix": "##"}
    model |= {"max_input_chars_per_word": 100}
    tokenizer = {"version": "1.0", "pre_tokenizer": {"type": "BertPreTokenizer"}, "model": model}
    config = {"hidden_size": WIDTH, "num_attention_heads": 2, "num_hidden_layers": 1}
    tables = {"word": len(words), "position": 256, "token_type": 2}
    arrays = {
        f"embeddings.{name}_embeddings.weight": rng.normal(size=(rows, WIDTH))
        / (1 + 9 * (rows == 2))
        for name, rows in tables.items()
    }
    layers = [f"attention.self.{name}" for name in ("query", "key", "value")]
    layers += [f"{name}.dense" for name in ("attention.output", "intermediate", "output")]
    for name in (*(f"encoder.layer.0.{layer}" for layer in layers), "pooler.dense"):
        arrays[f"{name}.weight"] = rng.normal(size=(WIDTH, WIDTH)) / WIDTH
        arrays[f"{name}.bias"] = rng.normal(size=WIDTH) / WIDTH
    for name in ("embeddings", "encoder.layer.0.attention.output", "encoder.layer.0.output"):
        arrays[f"{name}.LayerNorm.weight"] = np.ones(WIDTH)
        arrays[f"{name}.LayerNorm.bias"] = np.zeros(WIDTH)
    folder.mkdir()
    save_file({name: a.astype("f4") for name, a in arrays.items()}, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config | {"layer_norm_eps": 1e-12}))
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))


def test_on_a_stand_in(tmp_path, monkeypatch, rng):
    write_stand_in(tmp_path / "embedder", rng)
    assert len(similarities(tmp_path, monkeypatch)) == 2


@pytest.mark.slow
def test_on_the_download(tmp_path, monkeypatch):
    words = re.search(r"hf (download .*?)```", PAGE, re.S)[1].replace("\\", "").split()
    monkeypatch.chdir(tmp_path)
    processes.python("-m", "huggingface_hub.cli.hf", *words)
    bread, stocks = similarities(tmp_path, monkeypatch)
    assert bread > 0.4 > 0.15 > stocks

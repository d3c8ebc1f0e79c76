"""The GPT-2 example, on a tiny model with random weights."""

import importlib.util
import json

import jax
import numpy as np
import pytest
from helpers import kernels_in
from paths import ROOT
from rewriting import compiled_quickly  # noqa: F401
from safetensors.numpy import save_file

pytestmark = pytest.mark.cpu
SPEC = importlib.util.spec_from_file_location("gpt2", ROOT / "examples/gpt2.py")
gpt2 = importlib.util.module_from_spec(SPEC)
SPEC.loader.exec_module(gpt2)

# The blocks are wide enough for the kernels to take their bf16 products. The output layer is not.
LETTERS, WIDTH, HEADS, BLOCKS, PROMPT = "abcdefghijklmnopqrstuvwxyz", 128, 2, 2, [2, 0, 1]


@pytest.fixture(scope="module")
def arrays():
    """Named and laid out as on the hub."""
    shapes = {"wte.weight": (26, WIDTH), "wpe.weight": (16, WIDTH)}
    layers = {"ln_1": (1,), "ln_2": (1,), "attn.c_attn": (1, 3), "attn.c_proj": (1, 1)}
    layers |= {"mlp.c_fc": (1, 4), "mlp.c_proj": (4, 1)}
    named = {f"h.{i}.{name}": size for name, size in layers.items() for i in range(BLOCKS)}
    for name, size in (named | {"ln_f": (1,)}).items():
        shapes[f"{name}.weight"] = shape = tuple(WIDTH * n for n in size)
        shapes[f"{name}.bias"] = shape[-1:]
    rng = np.random.default_rng(0)
    scales = {name: 1 if "ln_" in name and "weight" in name else 0.075 for name in shapes}
    return {name: rng.normal(0, scales[name], s).astype("f4") for name, s in shapes.items()}


@pytest.fixture(scope="module")
def folder(arrays, tmp_path_factory):
    path = tmp_path_factory.mktemp("gpt2")
    config = {"model_type": "gpt2", "n_embd": WIDTH, "n_head": HEADS, "n_layer": BLOCKS}
    config |= {"n_positions": 16, "layer_norm_epsilon": 1e-5, "bos_token_id": 0, "eos_token_id": 99}
    level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True}
    model = {"type": "BPE", "vocab": {a: i for i, a in enumerate(LETTERS)}, "merges": []}
    tokenizer = {"version": "1.0", "pre_tokenizer": level, "decoder": level, "model": model}
    (path / "config.json").write_text(json.dumps(config))
    (path / "tokenizer.json").write_text(json.dumps(tokenizer))
    save_file(arrays, path / "model.safetensors")
    return str(path)


def oracle(arrays, tokens):
    """The logits at every position, in float64 and with no cache."""

    def norm(x, name):
        x = (x - x.mean(1, keepdims=True)) / np.sqrt(x.var(1, keepdims=True) + 1e-5)
        return x * arrays[f"{name}.weight"] + arrays[f"{name}.bias"]

    def dense(x, name):
        return x @ arrays[f"{name}.weight"] + arrays[f"{name}.bias"]

    x = arrays["wte.weight"][tokens].astype(float) + arrays["wpe.weight"][: len(tokens)]
    for i in range(BLOCKS):
        parts = np.split(dense(norm(x, f"h.{i}.ln_1"), f"h.{i}.attn.c_attn"), 3 * HEADS, 1)
        heads = []
        for q, k, v in (parts[head::HEADS] for head in range(HEADS)):
            weights = np.tril(np.exp(q @ k.T / np.sqrt(WIDTH / HEADS)))
            heads.append(weights @ v / weights.sum(1, keepdims=True))
        x = x + dense(np.hstack(heads), f"h.{i}.attn.c_proj")
        h = dense(norm(x, f"h.{i}.ln_2"), f"h.{i}.mlp.c_fc")
        h = h / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (h + 0.044715 * h**3)))
        x = x + dense(h, f"h.{i}.mlp.c_proj")
    return norm(x, "ln_f") @ arrays["wte.weight"].T


@pytest.mark.parametrize("flags", [[], ["--plain"]])
def test_greedy_float32_text(arrays, folder, capsys, flags):
    tokens = list(PROMPT)
    for _ in range(10):
        tokens.append(oracle(arrays, tokens)[-1].argmax())
    assert len(set(tokens[len(PROMPT) :])) > 2  # so that positions and the cache matter
    gpt2.main(["cab", "--model", folder, "--weights", "float32", "--tokens", "10", *flags])
    assert capsys.readouterr().out == "".join(LETTERS[token] for token in tokens) + "\n"


@pytest.mark.parametrize(
    ("weights", "kernel", "error"),
    [("bf16", "dense", 0.01), ("int8", "quantized", 0.02), ("int4", "quantized", 0.3)],
)
def test_each_format_decodes_a_batch_natively(arrays, folder, weights, kernel, error):
    config, params, _ = gpt2.load(folder)
    params, tokens = gpt2.convert(params, weights), np.array([PROMPT, PROMPT[::-1]], np.int32)
    args = params, tokens, gpt2.empty_cache(config, 2, 8), 0
    step = gpt2.compile_step(config).lower(*args).compile()
    assert kernels_in(step).count(kernel) >= 4 * BLOCKS + (kernel == "quantized")
    expected = np.array([oracle(arrays, row)[-1] for row in tokens])
    assert np.linalg.norm(step(*args)[0] - expected) < error * np.linalg.norm(expected)
    assert all(array.is_deleted() for array in jax.tree.leaves(args[2]))


def test_perplexity(arrays, folder):
    tokens = [3, 1, 4, 1, 5, 9, 2, 6]
    logits = oracle(arrays, tokens[:-1])
    losses = np.log(np.exp(logits).sum(1)) - logits[range(7), tokens[1:]]
    actual = gpt2.perplexity(*gpt2.load(folder)[:2], tokens, window=8)
    assert actual == pytest.approx(np.exp(losses.mean()), rel=1e-4)


def test_bad_arguments(folder, tmp_path, capsys):
    for flags, message in [
        (["--model", folder, "--tokens", "14"], "The model holds 16 tokens"),
        (["--model", folder, "--tokens", "2", "--temperature", "-1"], "must be 0 or more"),
        (["--model", str(tmp_path)], "lacks config.json"),
        (["--plain", "--weights", "int8"], "--plain needs"),
    ]:
        with pytest.raises(SystemExit):
            gpt2.main(["cab", *flags])
        assert message in capsys.readouterr().err

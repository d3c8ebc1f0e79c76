"""Builds a tokenizer from the keys of a GGUF file, for llama.py."""

import json
from typing import Any

from llama_files import require
from tokenizers import Tokenizer

# A GGUF file only names the way in which its text is cut into words.
_ENDINGS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+"
_SPACES = r" ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
WORDS = {
    "gpt-2": [_GPT2],
    "smollm": [r"\p{N}", _GPT2],
    "llama-bpe": [rf"{_ENDINGS}|\p{{N}}{{1,3}}|{_SPACES}"],
    "qwen2": [rf"{_ENDINGS}|\p{{N}}|{_SPACES}"],
}


def byte_pairs(keys: dict[str, Any], vocabulary: dict[str, int]) -> dict[str, Any]:
    require("way to cut words (or pass --tokenizer)", keys.get("pre"), list(WORDS))
    cuts = [
        {"type": "Split", "pattern": {"Regex": words}, "behavior": "Isolated", "invert": False}
        for words in WORDS[keys["pre"]]
    ]
    as_bytes = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False}
    merges = [pair.split(" ") for pair in keys["merges"]]
    return {
        "model": {
            "vocab": vocabulary,
            "merges": merges,
            "ignore_merges": keys["pre"] == "llama-bpe",
        },
        "pre_tokenizer": {
            "type": "Sequence",
            "pretokenizers": [*cuts, as_bytes | {"use_regex": False}],
        },
        "decoder": as_bytes,
    }


def sentence_pieces(keys: dict[str, Any], vocabulary: dict[str, int]) -> dict[str, Any]:
    """Any two pieces that make a third may merge, and the third's score says how soon."""
    pieces = sorted(vocabulary, key=lambda piece: -keys["scores"][vocabulary[piece]])
    pairs = ((piece[:cut], piece[cut:]) for piece in pieces for cut in range(1, len(piece)))
    merges = [pair for pair in pairs if all(half in vocabulary for half in pair)]
    prefix = [{"type": "Prepend", "prepend": "▁"}] if keys.get("add_space_prefix", True) else []
    steps = [*prefix, {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}]
    spaces = {"type": "Replace", "pattern": {"String": "▁"}, "content": " "}
    unknown = keys["tokens"][keys.get("unknown_token_id", 0)]
    return {
        "model": {"vocab": vocabulary, "merges": merges, "unk_token": unknown}
        | {"byte_fallback": "<0x00>" in vocabulary},
        "normalizer": {"type": "Sequence", "normalizers": steps},
        "decoder": {"type": "Sequence", "decoders": [spaces, {"type": "ByteFallback"}]},
    }


def starting_with(token: str, index: int) -> dict[str, Any]:
    template = [
        {"SpecialToken": {"id": token, "type_id": 0}},
        {"Sequence": {"id": "A", "type_id": 0}},
    ]
    return {
        "type": "TemplateProcessing",
        "single": template,
        "pair": [*template, {"Sequence": {"id": "B", "type_id": 0}}],
        "special_tokens": {token: {"id": token, "ids": [index], "tokens": [token]}},
    }


def gguf_tokenizer(metadata: dict[str, Any]) -> Tokenizer:
    """Builds what a tokenizer.json would say."""
    keys = {key.removeprefix("tokenizer.ggml."): value for key, value in metadata.items()}
    require("tokenizer (or pass --tokenizer)", keys.get("model"), ["gpt2", "llama"])
    tokens, has_pieces = keys["tokens"], keys["model"] == "llama"
    vocabulary = {token: index for index, token in enumerate(tokens)}
    parts = (sentence_pieces if has_pieces else byte_pairs)(keys, vocabulary)
    parts["model"]["type"] = "BPE"
    if keys.get("add_bos_token", has_pieces or keys.get("pre") == "llama-bpe"):
        parts["post_processor"] = starting_with(tokens[keys["bos_token_id"]], keys["bos_token_id"])
    tokenizer = Tokenizer.from_str(json.dumps({"version": "1.0", **parts}))
    kinds = zip(tokens, keys.get("token_type", ()), strict=False)
    tokenizer.add_special_tokens([token for token, kind in kinds if kind in (3, 4)])  # kept whole
    return tokenizer

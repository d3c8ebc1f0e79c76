"""Decoding beside llama.cpp, on random weights in the shapes of Llama 3.2 1B.

Run `python -m benchmarks models large FOLDER` from the repository root on an idle machine. It needs
what `benchmarks models llama-cpp` does, and makes its GGUF files in the folder once.

llama.cpp's `llama-quantize` picks each tensor's type and rounds it. That would take minutes for a
whole model, so it gets a few rows of each matrix, and those are then repeated to the full height.
"""

import argparse
import tempfile
from collections.abc import Iterable
from pathlib import Path

import gguf
import numpy as np

from .. import pages
from ..timing import add_rounds
from . import llama_cpp
from .loading import finish

CASES = {"Decode, a cache of 128": llama_cpp.Case(length=128, start=0, steps=32, tokens=1)}
KINDS = ("BF16", "Q8_0", "Q4_0", "Q4_K_M")
BLOCKS, WIDTH, INNER, HEADS, KV_HEADS, VOCABULARY = 16, 2048, 8192, 32, 8, 128256
DISTINCT_ROWS = 127  # A prime, so that no two heads are alike.

_BLOCK = {
    "attn_norm": (WIDTH,),
    "attn_q": (WIDTH, WIDTH),
    "attn_k": (WIDTH // HEADS * KV_HEADS, WIDTH),
    "attn_v": (WIDTH // HEADS * KV_HEADS, WIDTH),
    "attn_output": (WIDTH, WIDTH),
    "ffn_norm": (WIDTH,),
    "ffn_gate": (INNER, WIDTH),
    "ffn_up": (INNER, WIDTH),
    "ffn_down": (WIDTH, INNER),
}
SHAPES: dict[str, tuple[int, ...]] = {
    "token_embd.weight": (VOCABULARY, WIDTH),  # It is the output layer too.
    "output_norm.weight": (WIDTH,),
    **{f"blk.{i}.{name}.weight": shape for i in range(BLOCKS) for name, shape in _BLOCK.items()},
}

Tensor = tuple[str, np.ndarray, gguf.GGMLQuantizationType]


def _write(path: Path, file_type: int, tensors: Iterable[Tensor]) -> None:
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_file_type(file_type)
    writer.add_block_count(BLOCKS)
    writer.add_context_length(8192)
    writer.add_embedding_length(WIDTH)
    writer.add_feed_forward_length(INNER)
    writer.add_head_count(HEADS)
    writer.add_head_count_kv(KV_HEADS)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_rope_freq_base(5e5)
    # Both readers need a tokenizer. This one spells text in bytes, and its words are numbers.
    tokens = {"<unk>": gguf.TokenType.UNKNOWN}
    tokens |= dict.fromkeys(("<s>", "</s>"), gguf.TokenType.CONTROL)
    tokens |= {f"<0x{byte:02X}>": gguf.TokenType.BYTE for byte in range(256)}
    tokens |= {f"▁{i}": gguf.TokenType.NORMAL for i in range(len(tokens), VOCABULARY)}
    writer.add_tokenizer_model("llama")
    writer.add_token_list(list(tokens))
    writer.add_token_types([int(kind) for kind in tokens.values()])
    writer.add_token_scores([0.0] * VOCABULARY)
    writer.add_bos_token_id(1)
    for name, data, kind in tensors:
        writer.add_tensor(name, data, raw_dtype=kind)
    finish(writer)


def _few_rows() -> Iterable[Tensor]:
    random = np.random.default_rng(0)
    for name, (*rows, k) in SHAPES.items():
        data = random.normal(0, k**-0.5, (DISTINCT_ROWS, k)) if rows else np.ones(k)
        yield name, data.astype(np.float32), gguf.GGMLQuantizationType.F32


def _all_rows(path: Path) -> Iterable[Tensor]:
    for tensor in gguf.GGUFReader(path).tensors:
        shape = (*SHAPES[tensor.name][:-1], tensor.data.shape[-1])  # A packed row is in bytes.
        yield tensor.name, np.resize(tensor.data, shape), tensor.tensor_type


def files(folder: Path) -> list[Path]:
    """The model in each of `KINDS`, 5.4 GB in all. Files that `folder` lacks are made."""
    folder.mkdir(parents=True, exist_ok=True)
    paths = {kind: folder / f"random-1B-{kind}.gguf" for kind in KINDS}
    for kind, path in paths.items():
        if path.exists():
            continue
        llama_cpp.require("llama-quantize")
        with tempfile.TemporaryDirectory(dir=folder) as drafts:
            floats, rounded, whole = (Path(drafts, name) for name in ("floats", "rounded", "whole"))
            _write(floats, gguf.LlamaFileType.ALL_F32, _few_rows())
            llama_cpp.output("llama-quantize", floats, rounded, kind)
            _write(whole, gguf.LlamaFileType[f"MOSTLY_{kind}"], _all_rows(rounded))
            whole.replace(path)  # An interrupted run leaves no part of a file to be found later.
    return list(paths.values())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="where the model's files are kept, 5.4 GB")
    add_rounds(parser)
    arguments = pages.arguments(parser, "large model")
    results = llama_cpp.compare(files(arguments.folder), CASES, arguments.rounds)
    pages.show(arguments, llama_cpp.text(results), llama_cpp.times(results))

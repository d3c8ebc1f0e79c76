"""Other tools' files in Hugging Face's Llamas, with one `load` and a `rename`.

Run `python -m benchmarks.any_model.from_files [FILE_OR_FOLDER ...]` from the repository's root.
It fails if the logits are not the Llama example's, or if any weights are unpacked. The Flax model
fixes the rotary base at 10,000, and so suits only files that have that base.
"""

import argparse
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np
import torchax
from transformers import FlaxLlamaForCausalLM, LlamaConfig, LlamaForCausalLM

import jax_biasfc as bfc
from examples import llama

FIXTURES = Path(__file__).parents[2] / "tests" / "files" / "fixtures"
TOKENS = np.array([[1, 17, 5, 42, 9, 33, 21, 60]], np.int32)
MOST_ERROR = 1e-4
Loaded = tuple[Any, Callable[[Any], Any]]  # weights, and a function from them to the logits


def hugging_face_config(path: Path, is_tied: bool) -> Any:
    keys = bfc.metadata(path)
    if path.is_dir():
        keys.pop("quantization_config", None)  # The models are built as for floats.
        rope = keys.pop("rope_parameters", {})  # as transformers 5 writes it
        return LlamaConfig(**{"rope_theta": rope.get("rope_theta", 1e4)} | keys)
    return LlamaConfig(
        vocab_size=keys["llama.vocab_size"],
        hidden_size=keys["llama.embedding_length"],
        intermediate_size=keys["llama.feed_forward_length"],
        num_hidden_layers=keys["llama.block_count"],
        num_attention_heads=keys["llama.attention.head_count"],
        num_key_value_heads=keys["llama.attention.head_count_kv"],
        rms_norm_eps=keys["llama.attention.layer_norm_rms_epsilon"],
        rope_theta=keys["llama.rope.freq_base"],
        tie_word_embeddings=is_tied,
    )


def into_flax(path: Path, config: Any) -> Loaded:
    model = FlaxLlamaForCausalLM(config, _do_init=False)

    def rename(name: str) -> str | tuple[str, ...]:
        if name == "model.embed_tokens.weight":
            return (
                "model.embed_tokens.embedding",
                *["lm_head.kernel"] * config.tie_word_embeddings,
            )
        return name if "norm" in name else name.replace(".weight", ".kernel")

    params = bfc.load(path, model.params_shape_tree, hugging_face=True, rename=rename)
    return params, lambda params: model(TOKENS, params=params).logits


def into_torchax(path: Path, config: Any) -> Loaded:
    config._attn_implementation = "eager"
    like, fun = torchax.extract_jax(LlamaForCausalLM(config).eval())
    params = bfc.load(path, like, hugging_face=True, keep="*.rotary_emb")

    def logits(params: Any) -> Any:
        # PyTorch computes in its embedding's type, which may be bfloat16. The example uses float32.
        params = jax.tree.map(lambda w: w.astype(np.float32), params)
        return fun(
            params, (jax.numpy.asarray(TOKENS),), {"use_cache": False, "return_dict": False}
        )[0]

    return params, logits


def is_packed(leaf: Any) -> bool:
    return isinstance(leaf, bfc.QuantizedWeights)


def packed_bytes(params: Any) -> int:
    """Tied weights count once."""
    packed = [leaf for leaf in jax.tree.leaves(params, is_leaf=is_packed) if is_packed(leaf)]
    return sum({id(array): array.nbytes for array in jax.tree.leaves(packed)}.values())


def check(path: Path) -> bool:
    read = llama.load_folder if path.is_dir() else llama.load_gguf
    config, own = read(path, bfc.metadata(path), quantize_activations=False)

    def example(params: Any) -> Any:
        return llama.logits(params, llama.hidden(config, params, jax.numpy.asarray(TOKENS))[0])

    expected, is_right = np.asarray(bfc.accelerate(example, as_arrays=True)(own)), True
    for name, fill in {"Flax": into_flax, "PyTorch, through torchax": into_torchax}.items():
        params, fun = fill(path, hugging_face_config(path, is_tied="head" not in own))
        fast = bfc.accelerate(fun, as_arrays=True)
        error = float(np.linalg.norm(fast(params) - expected) / np.linalg.norm(expected))
        rows = bfc.explain(fast, params)
        reads = [row for row in rows if row.w.startswith("quantized") or row.x == "-"]
        share = packed_bytes(params) / packed_bytes(own) * type(rows)(reads).share_in_place
        print(f"| `{path.name}` | {name} | {len(reads)} | {share:.1%} | {error:.0e} |", flush=True)
        is_right = is_right and error <= MOST_ERROR and share == 1
    return is_right


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    tiny = [FIXTURES / "tiny-Q4_K_M.gguf", FIXTURES / "gptq_v2"]
    parser.add_argument("paths", nargs="*", type=Path, default=tiny, metavar="FILE_OR_FOLDER")
    paths = parser.parse_args().paths
    print("| File | Model | Reads of packed weights | In place | Error |\n|---|---|---|---|---|")
    failed = [str(path) for path in paths if not check(path)]
    sys.exit(f"Failed: {', '.join(failed)}" if failed else 0)


if __name__ == "__main__":
    main()

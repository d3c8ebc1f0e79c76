"""A sentence encoder in ordinary JAX, under `accelerate`, beside ONNX Runtime and plain JAX.

Run `python -m benchmarks models encoder` from the repository root on an idle machine. It needs the
bench and gpt2 extras, and downloads all-MiniLM-L6-v2 and its ONNX files once.
"""

import argparse
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from huggingface_hub import hf_hub_download
from jax import Array
from safetensors.numpy import load_file

import jax_biasfc as bfc

from .. import pages
from ..timing import add_rounds, in_turns, process, steady

MODEL, ONNX_MODEL = "sentence-transformers/all-MiniLM-L6-v2", "Xenova/all-MiniLM-L6-v2"
BLOCKS, HEADS, EPSILON = 6, 12, 1e-12
SHAPES = ((1, 16), (32, 128))  # sentences, and tokens in each
SECONDS = 10  # of taking turns at each shape, at the least

Params = dict[str, Array]  # by Hugging Face's names, with matrices as [outputs, inputs]


def encode(params: Params, tokens: Array, types: Array, mask: Array) -> Array:
    """BERT's final state of each token. The inputs are `[batch, count]`, and padding has mask 0."""
    batch, count = tokens.shape

    def dense(x: Array, name: str) -> Array:
        return x @ params[f"{name}.weight"].T + params[f"{name}.bias"]

    def norm(x: Array, name: str) -> Array:
        x = (x - x.mean(-1, keepdims=True)) * jax.lax.rsqrt(x.var(-1, keepdims=True) + EPSILON)
        return x * params[f"{name}.LayerNorm.weight"] + params[f"{name}.LayerNorm.bias"]

    def attend(x: Array, name: str) -> Array:
        q, k, v = (
            dense(x, f"{name}.self.{part}").reshape(batch, count, HEADS, -1)
            for part in ("query", "key", "value")
        )
        scores = jnp.einsum("bthd,bshd->bhts", q, k) * q.shape[-1] ** -0.5
        scores = jnp.where(mask[:, None, None, :], scores, jnp.finfo(scores.dtype).min)
        mixed = jnp.einsum("bhts,bshd->bthd", jax.nn.softmax(scores), v)
        return dense(mixed.reshape(x.shape), f"{name}.output.dense")

    indices = {"word": tokens, "token_type": types, "position": jnp.arange(count)}
    word, kind, position = (
        params[f"embeddings.{name}_embeddings.weight"][rows] for name, rows in indices.items()
    )
    x = norm(word + kind + position, "embeddings")
    for block in (f"encoder.layer.{i}" for i in range(BLOCKS)):
        x = norm(x + attend(x, f"{block}.attention"), f"{block}.attention.output")
        h = jax.nn.gelu(dense(x, f"{block}.intermediate.dense"), approximate=False)
        x = norm(x + dense(h, f"{block}.output.dense"), f"{block}.output")
    return x


def inputs(batch: int, count: int) -> tuple[np.ndarray, ...]:
    """The arguments of `encode`: random words, in sentences that shorten to half of `count`."""
    mask = np.arange(count) < np.linspace(count, count // 2, batch)[:, None]
    tokens = np.random.default_rng(0).integers(2000, 20000, mask.shape) * mask
    return tokens, np.zeros_like(tokens), mask.astype(tokens.dtype)


def load(quantized: bool = False) -> Params:
    """The weights of `encode`. Quantized ones need `accelerate(encode, as_arrays=True)`."""
    arrays = load_file(hf_hub_download(MODEL, "model.safetensors"))
    unused = ("pooler.", "embeddings.position_ids")
    params = {name: jnp.asarray(a) for name, a in arrays.items() if not name.startswith(unused)}
    if not quantized:
        return params
    options: dict[str, Any] = {"group_size": None, "quantize_activations": "row"}
    return bfc.quantize_params(encode, params, *inputs(1, 16), bits=8, **options)


class Side(NamedTuple):
    library: str
    quantized: bool


OURS, ORT, PLAIN = "Ours", "ONNX Runtime", "Plain JAX"
EXACT = Side(ORT, False)
SIDES = (Side(PLAIN, False), Side(OURS, False), EXACT, Side(OURS, True), Side(ORT, True))
# Over the states' norm. ONNX Runtime's int8 file is off by about 0.2.
MAX_ERROR = {Side(OURS, True): 0.1, Side(ORT, True): 0.4}
MAX_FLOAT_ERROR = 1e-4


@functools.cache
def _model(side: Side) -> Callable[..., Any]:
    """A function from inputs on the host to states on the host."""
    if side.library != ORT:
        jax.config.update("jax_platforms", "cpu")
        fun = jax.jit(bfc.accelerate(encode, as_arrays=True) if side.library == OURS else encode)
        params = load(side.quantized)
        return lambda *arrays: np.asarray(fun(params, *arrays))
    import onnxruntime as ort

    path = hf_hub_download(ONNX_MODEL, f"onnx/model{'_quantized' * side.quantized}.onnx")
    session = ort.InferenceSession(path, providers=["CPUExecutionProvider"])
    names = "input_ids", "token_type_ids", "attention_mask"
    return lambda *arrays: session.run(None, dict(zip(names, arrays, strict=True)))[0]


def _states(side: Side, shape: tuple[int, int]) -> Any:
    """Those of the tokens that are not padding."""
    tokens, types, mask = inputs(*shape)
    return _model(side)(tokens, types, mask)[mask == 1]


def _seconds(side: Side, shape: tuple[int, int]) -> float:
    model, arrays = _model(side), inputs(*shape)
    return steady(lambda: [model(*arrays)])


def _rows(shape: tuple[int, int], rounds: int, stored: pages.Programs) -> list[dict[str, str]]:
    """The table's rows for this shape. It adds their times to `stored`."""

    def in_its_process(fun: Callable[..., Any], side: Side) -> Any:
        return process(str(side)).submit(fun, side, shape).result()

    states = {side: in_its_process(_states, side) for side in SIDES}
    size = np.linalg.norm(states[EXACT])
    errors = {side: np.linalg.norm(states[side] - states[EXACT]) / size for side in SIDES}
    for side, error in errors.items():
        if not error < MAX_ERROR.get(side, MAX_FLOAT_ERROR):
            raise RuntimeError(f"{side} is off by {error:.2g} of the states' norm at {shape}")
    seconds = in_turns(functools.partial(in_its_process, _seconds), SIDES, rounds, SECONDS)

    def row(quantized: bool) -> dict[str, str]:
        ours, theirs, plain = Side(OURS, quantized), Side(ORT, quantized), Side(PLAIN, False)
        tokens, weights = "{} x {}".format(*shape), "8 bits" if quantized else "float32"
        times = {pages.OURS: seconds[ours], pages.JIT: seconds[plain], ORT: seconds[theirs]}
        stored[f"{tokens}, {weights}"] = {"kind": "encoder", "seconds": times}
        return {
            "Tokens": tokens,
            "Weights": weights,
            "Ours, ms": f"{seconds[ours] * 1e3:.1f}",
            f"Over {ORT}": f"{seconds[theirs] / seconds[ours]:.2f}",
            "Over plain JAX": f"{seconds[plain] / seconds[ours]:.2f}",
            "Our error": f"{errors[ours]:.2g}",
            f"{ORT}'s error": f"{errors[theirs]:.2g}" * quantized,
        }

    return [row(False), row(True)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_rounds(parser)
    arguments = pages.arguments(parser, "encoder")
    stored: pages.Programs = {}
    rows = [row for shape in SHAPES for row in _rows(shape, arguments.rounds, stored)]
    pages.show(arguments, pages.table(rows), stored)

"""Layers that AWQ quantized. Codes and zero points have 4 bits, and are packed along N."""

from typing import Any

import numpy as np

from jax_biasfc._files import gptq
from jax_biasfc._files.integer_layers import FLOATS, WORDS, Columns, Layer, Matrix
from jax_biasfc._files.options import Options
from jax_biasfc._files.source import Host

PARTS = ("qweight", "qzeros", "scales")
_OUTPUTS = (0, 2, 4, 6, 1, 3, 5, 7)  # that a word's nibbles belong to, from the lowest up

holds_codes = gptq.holds_codes


def check(options: Options) -> None:
    version, bits = options.values.get("format") or "gemm", options.values.get("bits", 4)
    if (version, bits) != ("gemm", 4):
        raise options.error(f"its AWQ version is {version!r} with {bits!r} bits, not 'gemm' with 4")
    if options.values.get("backend") == "llm-awq":
        raise options.error("its backend is 'llm-awq', which has a layout of its own")
    options.check_gptq_family()


def _unpack(words: Host) -> Host:
    apart = np.ascontiguousarray(words).view(np.uint8).reshape(-1, 4)
    halves, codes = (apart & 15, apart >> 4), np.empty((len(apart), 8), np.uint8)
    for nibble, output in enumerate(_OUTPUTS):
        codes[:, output] = halves[nibble % 2][:, nibble // 2]
    return codes.reshape(len(words), -1)


def matrix(layer: Layer, config: dict[str, Any]) -> Matrix:
    codes = layer.get("qweight", WORDS, (None, None))
    k, words = codes.shape
    scale = layer.get("scales", FLOATS, (None, 8 * words))
    zeros = layer.get("qzeros", WORDS, (scale.shape[0], words))

    def band(start: int, stop: int) -> Columns:
        held = codes.columns(start // 8, stop // 8)
        return lambda first, last: _unpack(held[:, first // 8 : last // 8])

    return Matrix(
        n=8 * words,
        k=k,
        bits=4,
        groups=scale.shape[0],
        stated_group_sizes=[options.get("group_size") for options in config["layers"]],
        codes=codes,
        band=band,
        scale=scale,
        scales=scale.read,
        zero_points=lambda: _unpack(zeros.read()),
    )

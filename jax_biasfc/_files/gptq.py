"""Layers that GPTQ quantized. Codes are packed along K, and zero points along N."""

from pathlib import Path
from typing import Any

import numpy as np

from jax_biasfc._files.integer_layers import FLOATS, INDICES, WORDS, Columns, Layer, Matrix, unpack
from jax_biasfc._files.source import BadFile, Host, Tensor

PARTS = ("qweight", "qzeros", "scales", "g_idx")


def _convention(config: dict[str, Any]) -> Any:
    return config.get("checkpoint_format") or config.get("format") or "gptq"


def check(path: Path, config: dict[str, Any]) -> None:
    found = "marlin" if config.get("is_marlin_format") else _convention(config)
    if found not in ("gptq", "gptq_v2"):
        raise BadFile(path, f"its GPTQ format is {found!r}, and not 'gptq' or 'gptq_v2'")


def holds_codes(tensor: Tensor) -> bool:
    return tensor.name.rpartition(".")[2] == "qweight"


def _zero_points(zeros: Tensor, bits: int, n: int, config: dict[str, Any]) -> Host:
    """The first convention stores each zero point less one, and tools differ on what 0 becomes.

    GPTQModel and auto-round subtract from whole words, so a 0 borrows from its neighbour. For
    other tools it wraps around within its own field.
    """
    words, is_first = zeros.read().view(np.uint32), _convention(config) == "gptq"
    writers = str([config.get(key) for key in ("meta", "provider", "quant_method")]).lower()
    if is_first and bits != 3 and ("gptqmodel" in writers or "auto-round" in writers):
        words += 0xFFFFFFFF // (2**bits - 1)
        is_first = False
    return (unpack(words.T, bits, n).T + is_first) & 2**bits - 1


def matrix(layer: Layer, config: dict[str, Any]) -> Matrix:
    codes = layer.get("qweight", WORDS, (None, None))
    words, n = codes.shape
    scale = layer.get("scales", FLOATS, (None, n))
    groups = scale.shape[0]
    # A model may mix widths, so each layer's is taken from its shapes.
    shapes = {bits: (groups, -(-n * bits // 32)) for bits in (2, 3, 4, 8)}
    zeros = layer.get("qzeros", WORDS, *shapes.values())
    fitting = [bits for bits, shape in shapes.items() if shape == zeros.shape]
    bits = next((bits for bits in fitting if bits == config.get("bits")), fitting[-1])
    k, indices = words * 32 // bits, None
    if layer.has("g_idx"):
        indices = layer.get("g_idx", INDICES, *((k - spare,) for spare in range(32 // bits)))
        k = indices.shape[0]
    elif config.get("desc_act") and groups > 1:
        raise codes.error("comes without g_idx, which desc_act needs")

    def band(start: int, stop: int) -> Columns:
        held = codes.columns(start, stop)
        return lambda first, last: unpack(held[:, first:last], bits, k)

    return Matrix(
        n=n,
        k=k,
        bits=bits,
        groups=groups,
        stated_group_sizes=[config.get("group_size")],
        codes=codes,
        band=band,
        scale=scale,
        scales=scale.read,
        zero_points=lambda: _zero_points(zeros, bits, n, config),
        group_of_input=indices,
    )

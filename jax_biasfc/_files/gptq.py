"""Layers that GPTQ quantized. Codes are packed along K, and zero points along N."""

import re
from typing import Any

import numpy as np

from jax_biasfc._files.integer_layers import FLOATS, INDICES, WORDS, Columns, Layer, Matrix, unpack
from jax_biasfc._files.options import Options
from jax_biasfc._files.source import Host, Tensor

PARTS = ("qweight", "qzeros", "scales", "g_idx")
# What GPTQModel subtracts from whole words, in turn, to take one from each field of that width.
# The three words for 3 bits miss their fields, so there it takes off 4, 1 and 2.
_SUBTRACTED = {
    2: [0x55555555],
    3: [0x24924924, 0x92492492, 0x49249249],
    4: [0x11111111],
    8: [0x01010101],
}
# The releases of GPTQModel from which it treats 3 bits field by field, and from which it goes by a
# layer's own width, and no longer by the model's.
_THREE_BITS_MENDED, _MIXED_WIDTHS_MENDED = (7, 0, 0), (7, 3, 2)


def check(options: Options) -> None:
    values = options.values
    if (found := values.get("format") or "gptq") not in ("gptq", "gptq_v2"):
        raise options.error(f"its GPTQ format is {found!r}, and not 'gptq' or 'gptq_v2'")
    if values.get("bits") not in (None, *_SUBTRACTED):
        raise options.error(f"its bits is {values['bits']!r}, and not 2, 3, 4 or 8")
    options.check_gptq_family()


def holds_codes(tensor: Tensor) -> bool:
    return tensor.name.rpartition(".")[2] == "qweight"


def _gptq_model_pattern(zeros: Tensor, bits: int, config: dict[str, Any]) -> int | None:
    """Which of `_SUBTRACTED` this file's GPTQModel used, or `None` if it went field by field."""
    stated = config.get("bits") or bits
    if stated == bits != 3:
        return bits
    if found := re.search(r"gptqmodel:(\d{1,9})\.(\d{1,9})\.?(\d{0,9})", config["writers"]):
        version = tuple(int(number or 0) for number in found.groups())
        width = bits if version >= _MIXED_WIDTHS_MENDED else stated
        if width != 3 or version < _THREE_BITS_MENDED:
            return width
        if bits == 3:
            return None
    raise zeros.error(
        f"has {bits} bits in a model of {stated}, and meta.quantizer names no version of GPTQModel "
        "whose zero points can be read then"
    )


def _is_smeared(stored: Host, bits: int) -> bool:
    """Whether ones fill each word from its first -1 up, as when AutoGPTQ ORs a -1 into it."""
    starts = np.arange(stored.shape[1] - 1) * bits
    is_full = stored == 2**bits - 1
    has_next = starts // 32 == (starts + 2 * bits - 1) // 32
    following = is_full[:, 1:][is_full[:, :-1] & has_next]
    return bool(following.size and following.all())


def _zero_points(zeros: Tensor, bits: int, n: int, config: dict[str, Any]) -> Host:
    """The first convention stores each zero point less one, and tools differ in how they subtract.

    A 0 may wrap around within its field, borrow from the next field, or overwrite all later ones.
    """
    words, largest, middle = zeros.read().view(np.uint32), 2**bits - 1, 2 ** (bits - 1)

    def restored(pattern: int | None) -> Host:
        if pattern is None:
            return (stored + 1) & largest
        added = np.resize(np.array(_SUBTRACTED[pattern], np.uint32), words.shape[1])
        return unpack((words + added).T, bits, n).T

    stored, writers = unpack(words.T, bits, n).T, config["writers"]
    # A symmetric layer's zero points are the middle code, whichever convention the label names.
    if config.get("sym") is None or any(options.get("sym") for options in config["layers"]):
        if (stored == middle).all():
            return stored
        for pattern in (None, *_SUBTRACTED):
            if ((found := restored(pattern)) == middle).all():
                return found
        if config.get("sym") and (stored == stored[0, 0]).all():
            raise zeros.error(f"holds only {stored[0, 0]}, though sym says that it means {middle}")
    if config.get("format") == "gptq_v2":
        return stored
    if "gptqmodel" in writers:
        return restored(_gptq_model_pattern(zeros, bits, config))
    is_auto_round = "auto-round" in writers or "autoround_version" in writers
    if _is_smeared(stored, bits) or (is_auto_round and bits == 3 and (stored == largest).any()):
        raise zeros.error(
            "has lost zero points: its writer stored a 0 as -1, over its neighbours. Quantize the "
            "model again, with sym or as gptq_v2"
        )
    return restored(bits if is_auto_round and bits != 3 else None)


def matrix(layer: Layer, config: dict[str, Any]) -> Matrix:
    codes = layer.get("qweight", WORDS, (None, None))
    words, n = codes.shape
    scale = layer.get("scales", FLOATS, (None, n))
    groups = scale.shape[0]
    # A model may mix widths, so each layer's is taken from its shapes.
    shapes = {bits: (groups, -(-n * bits // 32)) for bits in _SUBTRACTED}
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
        stated_group_sizes=[options.get("group_size") for options in config["layers"]],
        codes=codes,
        band=band,
        scale=scale,
        scales=scale.read,
        zero_points=lambda: _zero_points(zeros, bits, n, config),
        group_of_input=indices,
    )

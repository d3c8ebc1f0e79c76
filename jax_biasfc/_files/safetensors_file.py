"""The tensors of one safetensors file, whoever wrote it.

The `safetensors` package has a reader, but it maps the file, does not tell where the tensors lie,
and aborts the process when a header exhausts its memory.
"""

import math
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from jax_biasfc._files.source import LARGEST_JSON, File, Tensor, check_shape, parse_object

DTYPES = {
    code: np.dtype(dtype)
    for code, dtype in {
        **{"BOOL": np.bool_, "C64": np.complex64, "BF16": jnp.bfloat16},
        **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
        **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
        **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
        **{"F8_E4M3": jnp.float8_e4m3fn, "F8_E4M3FNUZ": jnp.float8_e4m3fnuz},
        **{"F8_E5M2": jnp.float8_e5m2, "F8_E5M2FNUZ": jnp.float8_e5m2fnuz},
        "F8_E8M0": jnp.float8_e8m0fnu,
    }.items()
}
_OTHER_KINDS = {
    b"PK\x03\x04": "a zip archive, such as PyTorch's and NumPy's. Pickles are never opened",
    b"\x80": "a pickle, which is never opened",
    b"{": "JSON. For a Hugging Face model, pass its folder",
    b"GGUF": "a GGUF file",
}
# `save` describes every leaf in the header, and writes one as large as the package allows.
_OUR_START, _OUR_LARGEST = b'{"__metadata__":{"jax_biasfc":', 100_000_000


class Contents(NamedTuple):
    file: File
    tensors: dict[str, Tensor]
    metadata: dict[str, str]

    @property
    def is_from_pytorch(self) -> bool:
        return self.metadata.get("format") == "pt"


def _header_size(file: File) -> int:
    start = file.start(8 + len(_OUR_START))
    size, is_json = int.from_bytes(start[:8], "little"), start[8:9].strip() in (b"{", b"")
    largest = _OUR_LARGEST if start[8:] == _OUR_START else LARGEST_JSON
    if is_json and size <= file.size - 8:
        if size > largest:
            raise file.error(f"its header has {size} bytes, and the limit is {largest}")
        return size
    if size > largest or start[8:9] != b"{":
        for mark, kind in _OTHER_KINDS.items():
            if start.startswith(mark):
                raise file.error(f"it is not safetensors, but {kind}")
    if start[8:9] not in (b"{", b""):
        raise file.error(f"it is neither safetensors nor GGUF: it starts with {start[:9]!r}")
    raise file.error(
        f"it is truncated or corrupt: its header claims {size} bytes, and the file holds "
        f"{file.size}"
    )


def _tensor(file: File, name: str, fields: Any, data: int) -> Tensor:
    """`data` is where the header ends."""
    match fields:
        case {"dtype": str(code), "shape": list(shape), "data_offsets": [int(start), int(stop)]}:
            check_shape(file, name, tuple(shape))
            if code not in DTYPES and stop >= start:
                return Tensor(file, name, data + start, np.dtype("V1"), (stop - start,), code)
            if code in DTYPES and stop - start == math.prod(shape) * DTYPES[code].itemsize:
                return Tensor(file, name, data + start, DTYPES[code], tuple(shape))
    raise file.error(f"it is corrupt: the type, shape and size of {name[:200]!r} do not agree")


def read(file: File) -> Contents:
    end = 8 + _header_size(file)
    header = parse_object(file.path, file.start(end)[8:], "its header")
    metadata = header.pop("__metadata__", None) or {}
    if not isinstance(metadata, dict) or not all(isinstance(v, str) for v in metadata.values()):
        raise file.error("it is corrupt: its __metadata__ must hold only texts")
    tensors = [_tensor(file, name, fields, end) for name, fields in header.items()]
    tensors.sort(key=lambda tensor: (tensor.offset, tensor.nbytes))
    for tensor in tensors:  # Tensors that overlapped could claim any multiple of the file's size.
        if tensor.offset != end:
            raise file.error(f"it is corrupt: {tensor.name[:200]!r} does not start at byte {end}")
        end += tensor.nbytes
    if end != file.size:
        raise file.error(
            f"it is truncated or corrupt: its tensors end at byte {end}, and the file holds "
            f"{file.size}"
        )
    return Contents(file, {tensor.name: tensor for tensor in tensors}, metadata)

"""The tensors of one safetensors file, whoever wrote it."""

import json
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from jax_biasfc._files.source import LARGEST_HEADER, File, Tensor, check_shape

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


class Contents(NamedTuple):
    tensors: dict[str, Tensor]
    metadata: dict[str, str]


def _header_size(file: File) -> int:
    start = file.start(9)
    size = int.from_bytes(start[:8], "little")
    if size <= min(file.size - 8, LARGEST_HEADER) and start[8:].strip() in (b"{", b""):
        return size
    if size > LARGEST_HEADER or start[8:] != b"{":
        for mark, kind in _OTHER_KINDS.items():
            if start.startswith(mark):
                raise file.error(f"it is not safetensors, but {kind}")
    if start[8:] not in (b"{", b""):
        raise file.error(f"it is neither safetensors nor GGUF: it starts with {start!r}")
    raise file.error(
        f"it is truncated or corrupt: its header claims {size} bytes, and the file holds "
        f"{file.size}"
    )


def read(file: File) -> Contents:
    import safetensors  # here, so that importing the kernels takes only JAX

    size = _header_size(file)
    try:
        # This checks the header, and that the tensors fill the file exactly. It does not tell
        # where they lie, and its own reading would hold each tensor twice.
        with safetensors.safe_open(file.path, "numpy"):
            header = json.loads(file.start(8 + size)[8:])
    except (safetensors.SafetensorError, ValueError) as error:
        raise file.error(f"it is truncated or corrupt: {str(error)[:300]!r}") from None
    metadata, tensors = header.pop("__metadata__", None) or {}, {}
    for name, fields in header.items():
        if not isinstance(fields, dict) or fields["dtype"] not in [*DTYPES]:
            kind = fields["dtype"] if isinstance(fields, dict) else fields
            raise file.error(f"{name!r} has the type {kind!r}, which JAX cannot hold as it lies")
        shape, offset = tuple(fields["shape"]), 8 + size + fields["data_offsets"][0]
        check_shape(file, name, shape)
        tensors[name] = Tensor(file, name, offset, DTYPES[fields["dtype"]], shape)
    return Contents(dict(sorted(tensors.items(), key=lambda item: item[1].offset)), metadata)

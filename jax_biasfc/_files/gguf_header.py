"""The header of one GGUF file: its keys, and where its tensors lie.

The `gguf` package has a reader, but it makes NumPy arrays for each word of a vocabulary, which
takes many seconds, and it believes the counts that it reads. Here each count is first held against
the bytes that are left.
"""

import struct
from typing import Any, NamedTuple

import numpy as np

from jax_biasfc._files.source import LARGEST_HEADER, File, check_shape

MAGIC = b"GGUF"
_NUMBERS = dict(enumerate("BbHhIif?")) | {10: "Q", 11: "q", 12: "d"}  # by the format's own numbers
_STRING, _ARRAY = 8, 9
_DEEPEST = 8  # of arrays in arrays


class TensorInfo(NamedTuple):
    name: str
    shape: tuple[int, ...]  # in NumPy's order, which is the reverse of the file's
    kind: int
    offset: int  # from the start of the file


class _Parser:
    def __init__(self, file: File) -> None:
        self.file, self.position = file, 0
        self.limit = min(file.size, LARGEST_HEADER)
        file.stream.seek(0)

    def expect(self, size: int) -> None:
        if (end := self.position + size) <= self.limit:
            return
        if end <= self.file.size:
            raise self.file.error(f"its header claims to be over {LARGEST_HEADER} bytes long")
        raise self.file.error(
            f"it is truncated or corrupt: its header claims at least {end} bytes, and the file "
            f"holds {self.file.size}"
        )

    def take(self, size: int) -> bytes:
        self.expect(size)
        data = self.file.stream.read(size)
        if len(data) != size:
            raise self.file.error("it was truncated while it was being read")
        self.position += size
        return data

    def number(self, code: str) -> Any:
        return struct.unpack(f"<{code}", self.take(struct.calcsize(code)))[0]

    def count(self, least_size: int) -> int:
        count: int = self.number("Q")
        self.expect(count * least_size)
        return count

    def string(self) -> str:
        return self.take(int.from_bytes(self.take(8), "little")).decode(errors="replace")

    def value(self, kind: int, keep_arrays: bool, depth: int = 0) -> Any:
        if kind in _NUMBERS:
            return self.number(_NUMBERS[kind])
        if kind == _STRING:
            return self.string()
        if kind != _ARRAY or depth == _DEEPEST:
            raise self.file.error(
                f"its header is corrupt before byte {self.position}: it has a value of type "
                f"{kind}, within {depth} arrays"
            )
        kind = self.number("I")
        if kind in _NUMBERS:
            dtype = np.dtype(f"<{_NUMBERS[kind]}")
            data = self.take(self.number("Q") * dtype.itemsize)
            return np.frombuffer(data, dtype).tolist() if keep_arrays else []
        items = (self.value(kind, keep_arrays, depth + 1) for _ in range(self.count(8)))
        return [item for item in items if keep_arrays]


def read_header(file: File, *, keep_arrays: bool) -> tuple[dict[str, Any], list[TensorInfo]]:
    """Without `keep_arrays` every list is left empty, which saves a vocabulary's memory."""
    parser = _Parser(file)
    if parser.take(4) != MAGIC:
        raise file.error("it is not a GGUF file")
    if (version := parser.number("I")) not in (2, 3):
        found = "big-endian" if version in (2 << 24, 3 << 24) else f"of version {version}"
        raise file.error(f"it is {found}, and only little-endian GGUF 2 and 3 can be read")
    tensor_count, key_count = parser.count(24), parser.count(13)  # the least that each can take

    keys: dict[str, Any] = {}
    for _ in range(key_count):
        if (key := parser.string()) in keys:
            raise file.error(f"its header has the key {key[:200]!r} twice")
        keys[key] = parser.value(parser.number("I"), keep_arrays)

    tensors: dict[str, TensorInfo] = {}
    for _ in range(tensor_count):
        if (name := parser.string()) in tensors:
            raise file.error(f"its header has the tensor {name[:200]!r} twice")
        shape = tuple(np.frombuffer(parser.take(8 * parser.number("I")), "<u8")[::-1].tolist())
        check_shape(file, name[:200], shape)
        tensors[name] = TensorInfo(name, shape, parser.number("I"), parser.number("Q"))

    alignment = keys.get("general.alignment", 32)
    if type(alignment) is not int or alignment <= 0 or alignment.bit_count() != 1:
        raise file.error(f"its general.alignment must be a power of two; got {alignment!r}")
    start = parser.position + -parser.position % alignment
    return keys, [info._replace(offset=start + info.offset) for info in tensors.values()]

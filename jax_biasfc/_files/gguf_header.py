"""The header of one GGUF file: its keys, and where its tensors lie.

The `gguf` package has a reader, but it makes NumPy arrays for each word of a vocabulary, which
takes many seconds, and it believes the counts that it reads. Here each count is first held against
the bytes that are left, and against a limit.
"""

import struct
from typing import Any, NamedTuple

import numpy as np

from jax_biasfc._files.source import MOST_AXES, File, check_shape

MAGIC = b"GGUF"
_NUMBERS = dict(enumerate("BbHhIif?")) | {10: "Q", 11: "q", 12: "d"}  # by the format's own numbers
_STRING, _ARRAY = 8, 9
_DEEPEST = 8  # of arrays in arrays
_LARGEST_HEADER = 100_000_000  # bytes
# Limits on a whole header, which keep the time for a corrupt one under a second. The largest
# vocabularies have under a million tokens and merges together.
_MOST = {"strings": 2**21, "keys and nested arrays": 2**16, "tensors": 2**16}


class TensorInfo(NamedTuple):
    name: str
    shape: tuple[int, ...]  # in NumPy's order, which is the reverse of the file's
    kind: int
    offset: int  # from the start of the file


class _Parser:
    def __init__(self, file: File) -> None:
        self.file, self.position = file, 0
        self.limit = min(file.size, _LARGEST_HEADER)
        self.left = dict(_MOST)
        file.stream.seek(0)

    def expect(self, size: int) -> None:
        if (end := self.position + size) <= self.limit:
            return
        if end <= self.file.size:
            raise self.file.error(f"its header claims to be over {_LARGEST_HEADER} bytes long")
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

    def count(self, what: str, least_size: int) -> int:
        count: int = self.number("Q")
        self.expect(count * least_size)
        self.left[what] -= count
        if self.left[what] < 0:
            raise self.file.error(f"its header claims more {what} than the limit of {_MOST[what]}")
        return count

    def string(self) -> str:
        return self.take(int.from_bytes(self.take(8), "little")).decode(errors="replace")

    def strings(self, keep: bool) -> list[str]:
        """A list of them, with no call of ours for each, which would take three times as long."""
        count, read, found = self.count("strings", 8), self.file.stream.read, []
        position, limit, from_bytes = self.position, self.limit, int.from_bytes
        for _ in range(count):
            size = from_bytes(read(8), "little")
            position += 8 + size
            if position > limit:
                break
            text = read(size)
            if keep:
                found.append(text.decode(errors="replace"))
        self.expect(position - self.position)
        self.position = position
        return found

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
        if kind == _STRING:
            return self.strings(keep_arrays)
        count = self.count("keys and nested arrays", 8)
        items = (self.value(kind, keep_arrays, depth + 1) for _ in range(count))
        return [item for item in items if keep_arrays]


def read_header(file: File, *, keep_arrays: bool) -> tuple[dict[str, Any], list[TensorInfo]]:
    """Without `keep_arrays` every list is left empty, which saves a vocabulary's memory."""
    parser = _Parser(file)
    if parser.take(4) != MAGIC:
        raise file.error("it is not a GGUF file")
    if (version := parser.number("I")) not in (2, 3):
        found = "big-endian" if version in (2 << 24, 3 << 24) else f"of version {version}"
        raise file.error(f"it is {found}, and only little-endian GGUF 2 and 3 can be read")
    tensor_count = parser.count("tensors", least_size=24)
    key_count = parser.count("keys and nested arrays", least_size=13)

    keys: dict[str, Any] = {}
    for _ in range(key_count):
        if (key := parser.string()) in keys:
            raise file.error(f"its header has the key {key[:200]!r} twice")
        keys[key] = parser.value(parser.number("I"), keep_arrays)

    tensors: dict[str, TensorInfo] = {}
    for _ in range(tensor_count):
        if (name := parser.string()) in tensors:
            raise file.error(f"its header has the tensor {name[:200]!r} twice")
        rank = min(parser.number("I"), MOST_AXES + 1)  # That is enough for it to be refused.
        shape = struct.unpack(f"<{rank}Q", parser.take(8 * rank))[::-1]
        check_shape(file, name[:200], shape)
        tensors[name] = TensorInfo(name, shape, parser.number("I"), parser.number("Q"))

    alignment = keys.get("general.alignment", 32)
    if type(alignment) is not int or alignment <= 0 or alignment.bit_count() != 1:
        raise file.error(f"its general.alignment must be a power of two; got {alignment!r}")
    start = parser.position + -parser.position % alignment
    return keys, [info._replace(offset=start + info.offset) for info in tensors.values()]

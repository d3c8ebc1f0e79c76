"""Bytes from a file that may be broken or hostile.

Nothing is mapped. Mapped pages would count as resident beside the result, and a file that shrinks
under a mapping kills the process.
"""

import contextlib
import dataclasses
import json
import math
import os
import stat
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from jax_biasfc._base.dtypes import DType

Host = np.ndarray[Any, Any]

LARGEST_JSON = 25_000_000  # bytes. Parsing junk can take 25 times as much memory.
MOST_AXES = 32
_MOST_ELEMENTS = 2**44
PIECE = 2**20  # bytes that are read at a time where only some of them are kept
_ALIGNMENT = 64  # On the CPU, JAX takes over an array that is aligned so, where it copies others.
_FOREIGN = {
    b"version https://git-lfs": "a Git LFS pointer, and not the data. Run `git lfs pull`",
    b"/annex/objects/": "a git-annex pointer, and not the data. Run `git annex get`",
    b"<!doctype html": "a web page, as a failed download leaves",
    b"<html": "a web page, as a failed download leaves",
}


class BadFile(ValueError):
    """A file that cannot be read. Whatever `cause` quotes from it must go through `repr`."""

    def __init__(self, path: Path, cause: str) -> None:
        super().__init__(f"cannot read {str(path)!r}: {cause}")


@dataclasses.dataclass(frozen=True, eq=False)
class File:
    path: Path
    stream: BinaryIO
    size: int

    def error(self, cause: str) -> BadFile:
        return BadFile(self.path, cause)

    def start(self, count: int) -> bytes:
        return os.pread(self.stream.fileno(), count, 0)

    def read_into(self, array: Host, offset: int) -> Host:
        """Fills a contiguous array. Several threads may do so at once."""
        rest = array.reshape(-1).view(np.uint8)
        while rest.size:
            count = os.preadv(self.stream.fileno(), [rest[: 2**30].data], offset)
            if not count:
                raise self.error(f"it is truncated: it ends before byte {offset}")
            rest, offset = rest[count:], offset + count
        return array


def open_file(path: Path, files: contextlib.ExitStack) -> File:
    """Opens `path` until `files` closes, so that replacing it meanwhile changes nothing."""
    if not stat.S_ISREG(path.stat().st_mode):  # Opening a pipe would wait for ever.
        raise BadFile(path, "it is not a regular file")
    stream = files.enter_context(path.open("rb"))
    file = File(path, stream, os.fstat(stream.fileno()).st_size)
    if not file.size:
        raise file.error("it is empty")
    start = file.start(64).lstrip().lower()
    for mark, kind in _FOREIGN.items():
        if start.startswith(mark):
            raise file.error(f"it is {kind}")
    return file


def parse_object(path: Path, text: bytes | str, what: str = "it") -> dict[str, Any]:
    try:
        value = json.loads(text)
    except MemoryError:
        raise BadFile(path, f"{what} is too large to parse in the memory that is left") from None
    except (ValueError, RecursionError) as error:
        raise BadFile(path, f"{what} is not valid JSON: {error}") from None
    if not isinstance(value, dict):
        raise BadFile(path, f"{what} holds a JSON {type(value).__name__}, and not an object")
    return value


def read_json(path: Path, largest: int = LARGEST_JSON) -> dict[str, Any]:
    with contextlib.ExitStack() as files:
        file = open_file(path, files)
        if file.size > largest:
            raise file.error(f"it has {file.size} bytes, and the limit is {largest}")
        return parse_object(path, file.stream.read())


def allocate(shape: tuple[int, ...], dtype: DType) -> Host:
    size = math.prod(shape) * dtype.itemsize
    room = np.empty(size + _ALIGNMENT, np.uint8)
    start = -room.ctypes.data % _ALIGNMENT
    return room[start : start + size].view(dtype).reshape(shape)


def is_possible(shape: tuple[Any, ...]) -> bool:
    """A file's size limits no shape that has a zero in it, so this does."""
    is_valid = len(shape) <= MOST_AXES and all(type(size) is int and size >= 0 for size in shape)
    return is_valid and math.prod(size or 1 for size in shape) <= _MOST_ELEMENTS


def check_shape(file: File, name: str, shape: tuple[Any, ...]) -> None:
    if not is_possible(shape):
        raise file.error(f"its header gives {name!r} the impossible shape {shape[:MOST_AXES]}")


@dataclasses.dataclass(frozen=True)
class Tensor:
    """An array where it lies in a file."""

    file: File
    name: str
    offset: int
    dtype: DType
    shape: tuple[int, ...]
    # The file's name for a type that JAX cannot hold as it lies. The tensor is then opaque bytes.
    foreign_type: str | None = None

    def checked(self) -> "Tensor":
        if self.foreign_type is not None:
            raise self.file.error(
                f"{self.name!r} has the type {self.foreign_type!r}, which JAX cannot hold as it "
                "lies. Skip it with rename"
            )
        return self

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def error(self, cause: str) -> BadFile:
        return self.file.error(f"{self.name!r}, {self.dtype.name}{list(self.shape)}, {cause}")

    def read(self) -> Host:
        return self.file.read_into(allocate(self.shape, self.dtype), self.offset)

    def rows(self, start: int, stop: int) -> Host:
        """Those rows of a matrix."""
        offset = self.offset + start * self.shape[1] * self.dtype.itemsize
        return self.file.read_into(np.empty((stop - start, self.shape[1]), self.dtype), offset)

    def columns(self, start: int, stop: int) -> Host:
        """Those columns of a matrix, without ever holding the others."""
        height, width = self.shape
        if stop - start == width:
            return self.read()
        kept = np.empty((height, stop - start), self.dtype)
        step = max(PIECE // (width * self.dtype.itemsize), 1)
        for row in range(0, height, step):
            kept[row : row + step] = self.rows(row, min(row + step, height))[:, start:stop]
        return kept

"""Reads a GGUF file, or a split set of them. It needs the optional `gguf` package."""

import contextlib
import dataclasses
import functools
import math
import re
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from gguf import GGML_QUANT_SIZES, dequantize

from jax_biasfc._base.dtypes import FLOAT32
from jax_biasfc._files import entries
from jax_biasfc._files.entries import Entry, Run, Wanted, Workers
from jax_biasfc._files.gguf_blocks import TYPES, Blocks
from jax_biasfc._files.gguf_header import TensorInfo, read_header
from jax_biasfc._files.gguf_hugging_face import COMPUTED, Folder
from jax_biasfc._files.source import File, Host, Tensor, open_file
from jax_biasfc._formats.parts import PANEL, Parts, round_up

_PLAIN = {
    **{"F32": np.float32, "F16": np.float16, "BF16": jnp.bfloat16, "F64": np.float64},
    **{"I8": np.int8, "I16": np.int16, "I32": np.int32, "I64": np.int64},
}
_KINDS = {int(kind): kind for kind in GGML_QUANT_SIZES}
_MOST_EXPERTS = 4096  # in a stack that is taken apart
_SPLIT_NAME = re.compile(r"(.*)-\d{5}-of-\d{5}(\.gguf)", re.DOTALL | re.IGNORECASE)


def _check_extents(file: File, tensors: list[TensorInfo]) -> None:
    """Tensors that overlapped could claim any multiple of the file's size."""
    end = 0
    for info in sorted(tensors, key=lambda info: info.offset):
        if info.kind not in _KINDS or 0 in info.shape:
            continue
        weights, size = GGML_QUANT_SIZES[_KINDS[info.kind]]
        if math.prod(info.shape[-1:]) % weights:
            raise file.error(
                f"{info.name!r} has the shape {info.shape}, but the rows of a "
                f"{_KINDS[info.kind].name} tensor hold a multiple of {weights} weights"
            )
        if info.offset < end:
            raise file.error(f"its header lays {info.name!r} over another tensor")
        end = info.offset + math.prod(info.shape) // weights * size
        if end > file.size:
            raise file.error(
                f"it is truncated or corrupt: {info.name!r} ends at byte {end}, and the file "
                f"holds {file.size}"
            )


def _spread(part: Host, is_real: Host) -> Host:
    """Puts zeros for the outputs that are padding."""
    whole = np.zeros((*part.shape[:2], len(is_real), *part.shape[3:]), part.dtype)
    whole[:, :, is_real] = part
    return whole


def _entry(file: File, info: TensorInfo, order: Host | None = None) -> Entry:
    """`order` holds, for each row of the result, the file's."""
    kind, shape = _KINDS.get(info.kind), info.shape
    if kind is None or kind.name not in _PLAIN | TYPES:
        raise file.error(
            f"{info.name!r} has the type {info.kind if kind is None else kind.name}, which is not "
            f"among {', '.join([*_PLAIN, *TYPES])}"
        )

    def ordered(entry: Entry) -> Entry:
        return entry if order is None else entries.mapped(entry, lambda array: array[order])

    if kind.name in _PLAIN or 0 in shape:
        tensor = Tensor(
            file, info.name, info.offset, np.dtype(_PLAIN.get(kind.name, FLOAT32)), shape
        )
        return ordered(entries.plain(tensor, is_outputs_first=True))

    (form, decode), (weights, size) = TYPES[kind.name], GGML_QUANT_SIZES[kind]
    extent = (math.prod(shape[:-1]), shape[-1] // weights * size)
    data = Tensor(file, info.name, info.offset, np.dtype(np.uint8), extent)
    if len(shape) == 1:  # No product takes a vector as its weights.
        abstract = jax.ShapeDtypeStruct(shape, FLOAT32)
        return ordered(Entry(abstract, data.nbytes, lambda _: [dequantize(data.read(), kind)[0]]))
    n, k = shape[-2:]
    padded = round_up(n, PANEL)

    def outputs(start: int, stop: int) -> Parts:
        matrix, row = np.divmod(np.arange(start, stop), padded)
        is_real = row < n
        rows = (matrix * n + row)[is_real]
        if order is None:
            blocks = data.rows(rows[0], rows[-1] + 1)
        else:
            first = order[rows].min()
            blocks = data.rows(first, order[rows].max() + 1)[order[rows] - first]
        parts = decode(Blocks(blocks.reshape(len(rows), -1, size)))
        return parts if is_real.all() else jax.tree.map(lambda a: _spread(a, is_real), parts)

    def batches(workers: Workers) -> Iterator[list[Run]]:
        spans = workers.spans(0, extent[0] // n * padded, k)
        yield [Run(start, functools.partial(outputs, start, stop)) for start, stop in spans]

    return entries.converted(form, shape, data.nbytes, batches)


def _experts(file: File, info: TensorInfo, name: str) -> dict[str, TensorInfo]:
    """The matrices of a stack, each under `name` with its number."""
    if len(info.shape) != 3 or info.kind not in _KINDS or not math.prod(info.shape):
        raise file.error(f"{info.name!r}, of shape {info.shape}, is no stack that can be read")
    if info.shape[0] > _MOST_EXPERTS:
        raise file.error(f"{info.name!r} has more experts than the limit of {_MOST_EXPERTS}")
    weights, size = GGML_QUANT_SIZES[_KINDS[info.kind]]
    step = math.prod(info.shape[1:]) // weights * size
    return {
        name.format(index): info._replace(shape=info.shape[1:], offset=info.offset + index * step)
        for index in range(info.shape[0])
    }


def _as_in_folder(file: File, info: TensorInfo, folder: Folder, wanted: Wanted) -> dict[str, Entry]:
    if (name := folder.name(info.name)) is None:
        if info.name not in COMPUTED and wanted(info.name):
            raise file.error(
                f"hugging_face=True knows no tensor {info.name!r} in {folder.family!r}. Skip it "
                "with rename"
            )
        return {}
    if "{}" in name:
        return {n: _entry(file, it) for n, it in _experts(file, info, name).items() if wanted(n)}
    if not wanted(name):
        return {}
    entry = _entry(file, info, folder.rows(info.name, info.shape))
    if not folder.is_one_more(info.name):
        return {name: entry}
    if len(info.shape) != 1:
        raise file.error(f"{info.name!r} is a norm's scale, but has the shape {info.shape}")
    return {name: entries.mapped(entry, lambda scale: scale - scale.dtype.type(1))}


@dataclasses.dataclass(frozen=True)
class _Split:
    file: File
    keys: dict[str, Any]
    tensors: list[TensorInfo]

    @classmethod
    def of(cls, file: File) -> "_Split":
        keys, tensors = read_header(file, keep_arrays=False)
        _check_extents(file, tensors)
        return cls(file, keys, tensors)

    def number(self, key: str, default: int) -> int:
        if type(value := self.keys.get(f"split.{key}", default)) is not int:
            raise self.file.error(f"its split.{key} must be an integer; got {value!r}")
        return value


def _splits(first: _Split, files: contextlib.ExitStack) -> list[_Split]:
    file, count, found = first.file, first.number("count", 1), [first]
    if count <= 1:
        return found
    if index := first.number("no", 0):
        raise file.error(f"it is part {index + 1} of {count}. Pass the first part")
    # The name is taken as given. In a download cache it is a link to a file with another name.
    if not (name := _SPLIT_NAME.fullmatch(file.path.name)):
        raise file.error(
            f"it is the first of {count} parts, and to find the others its name must end in "
            f"-00001-of-{count:05}.gguf"
        )
    for index in range(1, count):
        path = file.path.with_name(f"{name[1]}-{index + 1:05}-of-{count:05}{name[2]}")
        if not path.exists():
            raise file.error(f"its part {str(path)!r} is missing")
        split = _Split.of(open_file(path, files))
        if (split.number("no", 0), split.number("count", 1)) != (index, count):
            raise split.file.error(
                f"its header does not say that it is part {index + 1} of {count}"
            )
        found.append(split)
    held = sum(len(split.tensors) for split in found)
    for split in found:
        if (claimed := split.number("tensors.count", held)) != held:
            raise split.file.error(f"it claims that its set has {claimed} tensors, and not {held}")
    return found


def read(
    file: File, files: contextlib.ExitStack, wanted: Wanted, hugging_face: bool
) -> dict[str, Entry]:
    found: dict[str, Entry] = {}
    first, seen = _Split.of(file), set()
    folder = Folder(file, first.keys) if hugging_face else None
    for split in _splits(first, files):
        for info in split.tensors:
            if info.name in seen:
                raise split.file.error(f"{info.name!r} is in an earlier part too")
            seen.add(info.name)
            if folder:
                found |= _as_in_folder(split.file, info, folder, wanted)
            elif wanted(info.name):
                found[info.name] = _entry(split.file, info)
    return found

"""Tells what kind of file a path is, and reads what the caller wants of it."""

import contextlib
import dataclasses
import os
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import jax

from jax_biasfc._base import extras, globs, progress
from jax_biasfc._files import (
    entries,
    folder,
    gguf_header,
    matching,
    placement,
    safetensors_file,
    saved,
)
from jax_biasfc._files.entries import Entry, Wanted, Workers
from jax_biasfc._files.source import BadFile, File, open_file
from jax_biasfc._formats.activations import Rounding
from jax_biasfc._formats.weights import QuantizedWeights

# Each thread holds about 8 MB while it converts, which must stay small beside the result.
_BYTES_FOR_A_THREAD = 2**27
_MOST_THREADS = 8


def checked_path(op: str, path: Any) -> Path:
    if not isinstance(path, str | bytes | os.PathLike):
        raise TypeError(f"{op}: path must be a str or a Path; got a {type(path).__name__}")
    if not os.fspath(path):
        raise ValueError(f"{op}: path must name a file or a folder; got {path!r}")
    return Path(os.path.expanduser(os.fsdecode(path)))  # It leaves alone a ~name of no user.


@contextlib.contextmanager
def _reading(op: str) -> Iterator[contextlib.ExitStack]:
    """Gives the stack that closes the files, and names `op` in their errors."""
    try:
        with contextlib.ExitStack() as files:
            yield files
    except BadFile as error:
        raise ValueError(f"{op}: {error}") from None


def _is_gguf(file: File) -> bool:
    return file.start(4) == gguf_header.MAGIC


def _contents(file: File) -> safetensors_file.Contents:
    if file.path.suffix.lower() == ".gguf":
        raise file.error(
            f"it is not a GGUF file: it starts with {file.start(8)!r}. If it is safetensors, "
            "give it another suffix"
        )
    return safetensors_file.read(file)


def metadata(path: Path) -> dict[str, Any]:
    with _reading("metadata") as files:
        if path.is_dir():
            return folder.config(path)
        if _is_gguf(file := open_file(path, files)):
            return gguf_header.read_header(file, keep_arrays=True)[0]
        return {key: text for key, text in _contents(file).metadata.items() if key != saved.KEY}


def _entries(
    path: Path, files: contextlib.ExitStack, wanted: Wanted, hugging_face: bool
) -> dict[str, Entry]:
    if path.is_dir():
        return folder.read(path, files, wanted)
    if _is_gguf(file := open_file(path, files)):
        with extras.needing("gguf", "load: reading a GGUF file"):
            from jax_biasfc._files import gguf_file
        return gguf_file.read(file, files, wanted, hugging_face)
    contents = _contents(file)
    if saved.KEY in contents.metadata:
        return saved.read(contents, wanted)
    tensors = [tensor for name, tensor in contents.tensors.items() if wanted(name)]
    return {tensor.name: entries.plain(tensor, contents.is_from_pytorch) for tensor in tensors}


def _read(
    found: dict[str, Entry], like: Mapping[str, Any], quantize_activations: Rounding | None
) -> dict[str, Any]:
    places = {name: placement.shardings(e.abstract, like.get(name)) for name, e in found.items()}
    total = sum({(e.read, places[name]): e.nbytes for name, e in found.items()}.values())
    cpus = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    threads = min(total // _BYTES_FOR_A_THREAD, cpus or 1, _MOST_THREADS)
    arrays: dict[Any, list[Any]] = {}
    built: dict[Any, Any] = {}
    values = {}
    with (
        ThreadPoolExecutor(threads) if threads > 1 else contextlib.nullcontext() as pool,
        progress.bar("Loading", total, "B") as advance,
    ):
        workers = Workers(pool, spare_bytes=max(total // 16, 2**20))
        for name, entry in found.items():
            stored, source = entry.abstract, (entry.read, places[name])
            if isinstance(stored, QuantizedWeights) and quantize_activations is not None:
                layout = dataclasses.replace(
                    stored._whole, quantize_activations=quantize_activations
                )
                stored = stored._with(layout)
            if source not in arrays:
                pairs = zip(entry.read(workers), places[name], strict=True)
                arrays[source] = [placement.put(name, *pair, like.get(name)) for pair in pairs]
                # Where the arrays were copied, the host's must go before the next are read.
                del pairs
                advance(entry.nbytes)
            structure: Any = jax.tree.structure(stored)
            if (source, structure) not in built:
                built[source, structure] = entry.finish(structure.unflatten(arrays[source]))
            values[name] = built[source, structure]
    return values


def load(
    path: Path,
    like: matching.Like | None,
    *,
    rename: Any,
    quantize_activations: Rounding | None,
    hugging_face: bool,
    transpose: Any,
    keep: Any,
) -> tuple[dict[str, Any], set[str]]:
    """The values by the caller's names, and the names that were saved from swapped layers."""
    if like is None and globs.checked("load", "keep", keep):
        raise ValueError(f"load: keep needs like, whose values it keeps; got keep={keep!r}")
    kept = like.kept(keep) if like else set()
    renamed = matching.renamer(rename, kept)
    with _reading("load") as files:
        stored = _entries(path, files, lambda name: bool(renamed(name)), hugging_face)
        found = matching.by_new_names(stored, renamed)
        if transpose is not None:
            flipped = globs.covered("load", "transpose", transpose, like.leaves if like else found)
        else:
            flipped = like.kernels(found) if like else set()
        found = matching.with_transposed(found, flipped)
        if like is None:
            return _read(found, {}, quantize_activations), set()
        like = like.without(kept)
        found = like.matched(path, found)
        values = like.tied(path, _read(found, like.leaves, quantize_activations))
    return values, {name for name, entry in found.items() if entry.had_swapped_layer}

"""Tells what kind of file a path is, matches its names with the user's, and reads it."""

import collections
import contextlib
import dataclasses
import functools
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_biasfc._base import extras, progress
from jax_biasfc._files import entries, folder, gguf_header, placement, safetensors_file, saved
from jax_biasfc._files.entries import Entry, Wanted, Workers
from jax_biasfc._files.source import BadFile, File, open_file
from jax_biasfc._formats.weights import QuantizedWeights

# Each thread holds about 8 MB while it converts, which must stay small beside the result.
_BYTES_FOR_A_THREAD = 2**27
_MOST_THREADS = 8
_MOST_NAMED = 20  # in an error, of each kind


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


def _entries(path: Path, files: contextlib.ExitStack, wanted: Wanted) -> dict[str, Entry]:
    if path.is_dir():
        return folder.read(path, files, wanted)
    if _is_gguf(file := open_file(path, files)):
        with extras.needing("gguf", "load: reading a GGUF file"):
            from jax_biasfc._files import gguf_file
        return gguf_file.read(file, files, wanted)
    contents = _contents(file)
    if saved.KEY in contents.metadata:
        return saved.read(contents, wanted)
    tensors = [tensor for name, tensor in contents.tensors.items() if wanted(name)]
    return {tensor.name: entries.plain(tensor, contents.is_from_pytorch) for tensor in tensors}


def _renamer(rename: Any) -> Callable[[str], str | None]:
    if not (rename is None or callable(rename) or isinstance(rename, Mapping)):
        raise TypeError(f"load: rename must be a function or a dict; got {rename!r}")

    @functools.cache
    def renamed(name: str) -> str | None:
        new = rename(name) if callable(rename) else (rename or {}).get(name, name)
        if not (new is None or isinstance(new, str)):
            raise TypeError(f"load: rename must give a str or None; got {new!r} for {name!r}")
        return new

    return renamed


def _is_number(leaf: Any) -> bool:
    return not hasattr(leaf, "shape")


def _shape(leaf: Any) -> tuple[int, ...]:
    return () if _is_number(leaf) else tuple(leaf.shape)


def _is_same(a: Any, b: Any) -> bool:
    def bits(leaf: Any) -> Any:
        return jax.random.key_data(leaf) if saved.is_key(leaf) else leaf

    if a is b or not placement.is_alike(a, b):
        return a is b
    pairs = zip(jax.tree.leaves(a), jax.tree.leaves(b), strict=True)
    return all(x.dtype == y.dtype and np.array_equal(bits(x), bits(y)) for x, y in pairs)


@dataclasses.dataclass(frozen=True)
class Like:
    """The leaves that a caller wants: arrays, abstract ones, or Python's numbers."""

    leaves: Mapping[str, Any]
    shared: Sequence[Sequence[str]] = ()  # names that can hold only one value between them

    def same_objects(self) -> list[list[str]]:
        """Names with one array. They may be tied, or merely have been filled alike."""
        groups = collections.defaultdict(list)
        for name, leaf in self.leaves.items():
            if not _is_number(leaf):
                groups[id(leaf)].append(name)
        return [names for names in groups.values() if len(names) > 1]

    def matched(self, path: Path, found: dict[str, Entry]) -> dict[str, Entry]:
        """An entry for each leaf, but for Python's numbers that the file does not have."""
        found = dict(found)
        is_ours = any(entry.lists_its_ties for entry in found.values())
        for names in [*self.shared, *([] if is_ours else self.same_objects())]:
            stored = [found[name] for name in names if name in found]
            found |= {name: stored[0] for name in names if stored and name not in found}
        both = [(n, found[n].abstract, leaf) for n, leaf in self.leaves.items() if n in found]
        faults = {
            "missing from the file": [
                repr(n)
                for n, leaf in self.leaves.items()
                if n not in found and not _is_number(leaf)
            ],
            "only in the file": [repr(name) for name in found if name not in self.leaves],
            "of another shape": [
                f"{name!r} ({stored.shape} in the file, {_shape(leaf)} in like)"
                for name, stored, leaf in both
                if stored.shape != _shape(leaf)
            ],
            "quantized in the file, but no floats in like": [
                repr(name)
                for name, stored, leaf in both
                if isinstance(stored, QuantizedWeights)
                and not (_is_number(leaf) or jnp.issubdtype(leaf.dtype, jnp.floating))
            ],
        }
        if lines := [
            f"\n  {fault}: {', '.join(names[:_MOST_NAMED])}"
            + f" and {len(names) - _MOST_NAMED} more" * (len(names) > _MOST_NAMED)
            for fault, names in faults.items()
            if names
        ]:
            raise ValueError(
                f"load: {str(path)!r} does not fit like. Use rename to change the file's names, "
                f"or to skip some.{''.join(lines)}"
            )
        return found

    def tied(self, path: Path, values: dict[str, Any]) -> dict[str, Any]:
        """Some files hold tied weights twice."""
        for first, *others in self.same_objects():
            leaves = jax.tree.leaves(self.leaves[first])
            if not any(isinstance(leaf, jax.ShapeDtypeStruct) for leaf in leaves):
                values |= {n: values[first] for n in others if _is_same(values[first], values[n])}
        for first, *others in self.shared:
            for name in others if first in values else ():
                if not (_is_number(values[first]) or _is_same(values[first], values[name])):
                    raise ValueError(
                        f"load: like ties {first!r} to {name!r}, but they differ in {str(path)!r}"
                    )
                values[name] = values[first]
        return values


def _read(
    found: dict[str, Entry], like: Mapping[str, Any], quantize_activations: bool | None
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
                del (
                    pairs
                )  # Where the arrays were copied, the host's must go before the next are read.
                advance(entry.nbytes)
            structure: Any = jax.tree.structure(stored)
            if (source, structure) not in built:
                built[source, structure] = entry.finish(structure.unflatten(arrays[source]))
            values[name] = built[source, structure]
    return values


def load(
    path: Path, like: Like | None, rename: Any, quantize_activations: bool | None
) -> dict[str, Any]:
    renamed = _renamer(rename)
    with _reading("load") as files:
        stored = _entries(path, files, lambda name: renamed(name) is not None)
        origins: dict[Any, str] = {}
        for name in stored:
            if (first := origins.setdefault(renamed(name), name)) != name:
                raise ValueError(
                    f"load: rename turns both {first!r} and {name!r} into {renamed(name)!r}"
                )
        found = {new: stored[name] for new, name in origins.items()}
        if like is None:
            return _read(found, {}, quantize_activations)
        values = _read(like.matched(path, found), like.leaves, quantize_activations)
    return like.tied(path, values)

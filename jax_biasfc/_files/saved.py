"""Writes and reads our own files. They are a stored format: see docs/files.md."""

import collections
import contextlib
import dataclasses
import errno
import functools
import json
import os
import shutil
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_biasfc._files import entries, safetensors_file
from jax_biasfc._files.entries import Entry, Wanted, Workers
from jax_biasfc._files.safetensors_file import Contents
from jax_biasfc._files.source import (
    BadFile,
    File,
    Host,
    Tensor,
    check_shape,
    is_possible,
    parse_object,
)
from jax_biasfc._formats import storage
from jax_biasfc._formats.parts import Parts
from jax_biasfc._formats.weights import QuantizedWeights

KEY = "jax_biasfc"  # in the header's metadata
VERSION = 1


def is_key(value: Any) -> bool:
    return bool(jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key))


def _on_host(name: str, array: Any) -> Host:
    if isinstance(array, jax.ShapeDtypeStruct | jax.core.Tracer):
        raise TypeError(f"save: {name!r} is abstract or traced, and has no values; got {array!r}")
    if isinstance(array, jax.Array) and not array.is_fully_addressable:
        if not array.is_fully_replicated:
            raise ValueError(
                f"save: {name!r} is spread over several processes. Gather it first, with "
                "jax.experimental.multihost_utils.process_allgather, or use Orbax."
            )
        array = array.addressable_data(0)
    host = np.asarray(
        jax.random.key_data(array) if isinstance(array, jax.Array) and is_key(array) else array
    )
    host = np.asarray(host, host.dtype.newbyteorder("=") if not host.dtype.isnative else None, "C")
    if not (jnp.issubdtype(host.dtype, jnp.number) or host.dtype == bool):
        raise TypeError(f"save: {name!r} must hold numbers; got {host.dtype}")
    if not hasattr(jnp, host.dtype.name):
        raise TypeError(f"save: {name!r} must have a type that JAX has; got {host.dtype}")
    # A type that safetensors lacks is stored with one more axis.
    if not is_possible(host.shape + (1,) * (host.dtype not in safetensors_file.DTYPES.values())):
        raise ValueError(f"save: {name!r} has too many axes, or too long a one; got {host.shape}")
    return host


class _Writer:
    def __init__(self) -> None:
        self.tensors: dict[str, Host] = {}
        self.names: dict[int, tuple[str, Any]] = {}  # Holding each array keeps its id its own.

    def store(self, name: str, array: Any, dtype: Any = None) -> str:
        """Returns the tensor's name, which is an earlier one if the array is tied."""
        if id(array) in self.names and isinstance(array, jax.Array | np.ndarray):
            return self.names[id(array)][0]
        if name in self.tensors or name == "__metadata__":
            raise ValueError(f"save: the name {name!r} is taken. Rename that leaf.")
        host = _on_host(name, array)
        self.tensors[name] = host if dtype is None else host.astype(dtype, copy=False)
        self.names[id(array)] = name, array
        return name

    def describe(self, name: str, leaf: Any, is_swapped: bool | None) -> dict[str, Any]:
        if isinstance(leaf, QuantizedWeights):
            layout = leaf._layout
            parts = {
                # A model's float leaves may have been cast, but the format fixes their types.
                part: self.store(f"{name}/{part}", array, needed.dtype)
                for part, array, needed in zip(
                    Parts._fields, leaf._packed, layout.types, strict=True
                )
                if array is not None
            }
            fields = {"layout": json.loads(storage.layout_to_bytes(layout)), "parts": parts}
            return fields if is_swapped is None else fields | {"swapped": is_swapped}
        described = {"tensor": self.store(name, leaf)}
        if isinstance(leaf, jax.Array) and is_key(leaf):
            return described | {"key": str(jax.random.key_impl(leaf))}
        dtype = self.tensors[described["tensor"]].dtype
        return described | (
            {} if dtype in safetensors_file.DTYPES.values() else {"dtype": dtype.name}
        )

    def arrays(self) -> dict[str, Host]:
        """A type that safetensors lacks goes as its bytes, along one more axis."""
        known = safetensors_file.DTYPES.values()
        return {
            name: array if array.dtype in known else array[..., None].view(np.uint8)
            for name, array in self.tensors.items()
        }


def _replace(path: Path, write: Callable[[Path], None]) -> None:
    """Has a file written beside `path`, and moves it there only once it is on the disk."""
    path = Path(os.path.realpath(path))  # A link stays a link.
    if path.exists() and not path.is_file():
        raise ValueError(f"save: path must name a regular file; got {str(path)!r}")
    # Replacing a file takes only the right to write to its folder, so the system would not object.
    if path.exists() and not (os.access(path, os.W_OK) and path.stat().st_mode & 0o222):
        raise PermissionError(errno.EACCES, "save: the file is read-only", str(path))
    if not path.parent.is_dir():
        raise FileNotFoundError(f"save: there is no folder {str(path.parent)!r}")
    with tempfile.TemporaryDirectory(prefix=".saving-", dir=path.parent) as folder:
        draft, ordinary = Path(folder, "draft"), Path(folder, "ordinary")
        write(draft)
        with draft.open("rb") as stream:
            os.fsync(stream.fileno())
        # safetensors makes its files private. An empty one shows what the umask would allow.
        ordinary.touch()
        with contextlib.suppress(PermissionError):  # Some file systems have no modes.
            shutil.copymode(path if path.exists() else ordinary, draft)
        os.replace(draft, path)


def write(path: Path, leaves: Mapping[str, Any], swapped: Mapping[str, bool]) -> None:
    """`swapped` tells, for the leaves of a model, whether it has our layers or is traced."""
    import safetensors.numpy  # here, so that importing the kernels takes only JAX

    if path.suffix.lower() == ".gguf":
        raise ValueError(
            f"save: writes safetensors, so path cannot end in .gguf; got {path.name!r}"
        )
    writer = _Writer()
    described = {
        name: writer.describe(name, leaf, swapped.get(name)) for name, leaf in leaves.items()
    }
    metadata = {KEY: json.dumps({"version": VERSION, "leaves": described}, separators=(",", ":"))}
    try:
        _replace(path, lambda draft: safetensors.numpy.save_file(writer.arrays(), draft, metadata))
    except safetensors.SafetensorError as error:
        raise OSError(f"save: cannot write {str(path)!r}: {error}") from None


class _Reader:
    def __init__(self, file: File, tensors: dict[str, Tensor]) -> None:
        self.file, self.tensors = file, tensors
        self.readers: dict[tuple[Tensor, ...], Callable[[Workers], list[Host]]] = {}
        # Leaves may share only some of their tensors. Those are kept, so that they are read once.
        self.users: collections.Counter[Tensor] = collections.Counter()
        self.held: dict[Tensor, Host] = {}

    def array(self, tensor: Tensor, workers: Workers) -> Host:
        array = self.held[tensor] if tensor in self.held else entries.read_whole(tensor, workers)
        if self.users[tensor] > 1:
            self.held[tensor] = array
        return array

    def tensor(self, name: str) -> Tensor:
        if name not in self.tensors:
            raise ValueError(f"there is no tensor {name!r}")
        return self.tensors[name].checked()

    def entry(self, abstract: Any, tensors: list[Tensor], order: Tensor | None = None) -> Entry:
        def read(workers: Workers) -> list[Host]:
            if order is not None:
                places = np.sort(order.read().view(np.int32)[..., 0])
                if (places != np.arange(places.shape[-1])).any():
                    raise order.error("is no permutation")
            return [self.array(tensor, workers) for tensor in tensors]

        if tuple(tensors) not in self.readers:
            self.users.update(tensors)
        nbytes = sum(tensor.nbytes for tensor in tensors)
        shared = self.readers.setdefault(tuple(tensors), read)
        return Entry(abstract, nbytes, shared, lists_its_ties=True)

    def quantized(self, name: str, fields: Any, names: Any) -> Entry:
        check_shape(self.file, name, tuple(fields["shape"]))
        layout = storage.layout_from_bytes(json.dumps(fields).encode(), "its layout")
        parts = Parts(**{part: self.tensor(tensor) for part, tensor in names.items()})
        if extra := set(names) - set(storage.leaf_names(layout.format)):
            raise ValueError(f"its format has no part {min(extra)!r}")
        types = jax.tree.map(lambda t: jax.ShapeDtypeStruct(t.shape, t.dtype), parts)
        storage.check_arrays("its parts", types, layout, exact=True)
        tensors = jax.tree.leaves(QuantizedWeights(parts, layout))
        return self.entry(QuantizedWeights(types, layout), tensors, parts.order)

    def leaf(self, name: str, described: Any) -> Entry:
        if "layout" in described:
            entry = self.quantized(name, described["layout"], described["parts"])
            # Releases before 0.2.0 did not write this field. They swapped layers for version 1.
            is_swapped = described.get("swapped", described["layout"]["format_version"] == 1)
            return dataclasses.replace(entry, had_swapped_layer=is_swapped is True)
        tensor = self.tensor(described["tensor"])
        if "dtype" in described:
            dtype = np.dtype(getattr(jnp, described["dtype"]).dtype)
            if (tensor.dtype, tensor.shape[-1:]) != (np.uint8, (dtype.itemsize,)):
                raise ValueError(f"it holds no bytes of {dtype.name}")
            tensor = dataclasses.replace(tensor, dtype=dtype, shape=tensor.shape[:-1])
        entry = self.entry(jax.ShapeDtypeStruct(tensor.shape, tensor.dtype), [tensor])
        if "key" not in described:
            return entry
        wrap = functools.partial(jax.random.wrap_key_data, impl=str(described["key"]))
        return dataclasses.replace(
            entry, abstract=jax.eval_shape(wrap, entry.abstract), finish=wrap
        )


def read(contents: Contents, wanted: Wanted) -> dict[str, Entry]:
    file = contents.file
    description = parse_object(file.path, contents.metadata[KEY], "its description")
    if (version := description.get("version")) != VERSION:
        raise file.error(
            f"it has file version {version!r}, and this release reads version {VERSION}. "
            "Upgrade jax_biasfc"
        )
    if not isinstance(leaves := description.get("leaves"), dict):
        raise file.error("its description lists no leaves")
    reader, found = _Reader(file, contents.tensors), {}
    for name in filter(wanted, leaves):
        try:
            found[name] = reader.leaf(name, leaves[name])
        except BadFile:
            raise
        except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
            # Any JSON value may stand where any other belongs.
            raise file.error(f"its description of {name!r} is wrong: {error!r}") from None
    return found

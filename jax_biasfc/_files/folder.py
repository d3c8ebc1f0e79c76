"""Reads a Hugging Face folder of safetensors files."""

import contextlib
import os
import re
from pathlib import Path
from typing import Any

from jax_biasfc._files import entries, quantization_config, safetensors_file, saved
from jax_biasfc._files.entries import Entry, Wanted
from jax_biasfc._files.integer_layers import Layer
from jax_biasfc._files.safetensors_file import Contents
from jax_biasfc._files.source import BadFile, Tensor, open_file, read_json

_SHARD_NAME = re.compile(r"(.*)-\d{5}-of-(\d{5})\.safetensors", re.DOTALL)
_LARGEST_INDEX = 100_000_000  # bytes. A mixture of experts may list 300,000 tensors.
# What other tools call their codes, and what stands beside codes that are called `weight`.
_CODES = re.compile(r"(.*\.)?(qweight|weight_packed|W_q)", re.DOTALL)
_SCALES = (
    *("scale", "scales", "weight_scale", "weight_scale_inv"),
    *("SCB", "weight.absmax", "weight.quant_map"),
)


def config(folder: Path) -> dict[str, Any]:
    if not (folder / "config.json").exists():
        raise BadFile(folder, "it has no config.json")
    return read_json(folder / "config.json")


def _member(folder: Path, source: Path, name: Any) -> Path:
    """The file that `source` names. It may be a link to anywhere, as in a download cache."""
    if not isinstance(name, str) or not name.isprintable():
        raise BadFile(source, f"it must give names of files; got {name!r}")
    path = folder / name
    is_inside = Path(os.path.realpath(path.parent)).is_relative_to(os.path.realpath(folder))
    if os.path.isabs(name) or ".." in Path(name).parts or not is_inside:
        raise BadFile(source, f"it points outside its folder, to {name!r}")
    if not os.path.exists(path):
        raise BadFile(source, f"its shard {name!r} is missing")
    return path


def _indexed(folder: Path, index: Path) -> dict[str, Path]:
    """The file that holds each tensor."""
    places = read_json(index, _LARGEST_INDEX).get("weight_map")
    if not places or not isinstance(places, dict):
        raise BadFile(index, "it has no weight_map")
    names = {repr(name): name for name in places.values()}
    paths = {name: _member(folder, index, name) for name in names.values()}
    return {tensor: paths[name] for tensor, name in places.items()}


def _listed(folder: Path) -> list[Path]:
    """The shards of a folder that has no index."""
    paths = sorted(path for path in folder.glob("*.safetensors") if not path.name.startswith("."))
    if (whole := folder / "model.safetensors") in paths:
        if rivals := sorted(path.name for path in folder.glob("model-*-of-*.safetensors")):
            raise BadFile(
                folder,
                f"it holds both {whole.name!r} and {rivals[0]!r}, and no index says which counts",
            )
        return [whole]
    if not paths:
        others = sorted(p.name for kind in ("gguf", "bin", "pt") for p in folder.glob(f"*.{kind}"))
        hint = f", only {others[:3]}. Pass a GGUF file itself; pickles are never opened"
        raise BadFile(folder, f"it holds no safetensors file{hint * bool(others)}")
    needed = [path.name for path in paths]
    for stem, count in {m.groups() for path in paths if (m := _SHARD_NAME.fullmatch(path.name))}:
        first = int(f"{stem}-00000-of-{count}.safetensors" not in needed)
        needed += [f"{stem}-{i:05}-of-{count}.safetensors" for i in range(first, int(count) + 1)]
    for name in needed:
        if not (folder / name).exists():
            raise BadFile(folder, f"its shard {name!r} is missing")
    return paths


def _shards(folder: Path) -> tuple[list[Path], dict[str, Path]]:
    """The files to read, and where the index, if there is one, says that each tensor is."""
    path, usual = folder / "config.json", folder / "model.safetensors.index.json"
    if chosen := path.exists() and read_json(path).get("transformers_weights"):
        usual = _member(folder, path, chosen)
        if usual.suffix != ".json":
            return [usual], {}
    indexes = [usual] if usual.exists() else sorted(folder.glob("[!.]*.safetensors.index.json"))
    if len(indexes) > 1:
        raise BadFile(folder, f"it has several indexes: {[path.name for path in indexes]}")
    if not indexes:
        return _listed(folder), {}
    places = _indexed(folder, indexes[0])
    return sorted(set(places.values())), places


def _tensors(shards: list[Contents], places: dict[str, Path]) -> dict[str, Tensor]:
    tensors: dict[str, Tensor] = {}
    for shard in shards:
        if saved.KEY in shard.metadata:
            raise shard.file.error("bfc.save wrote it, so it is no shard. Pass the file itself")
        for name, tensor in shard.tensors.items():
            if name in tensors and name not in places:
                raise shard.file.error(f"{name!r} is in {tensors[name].file.path.name!r} too")
            if places.get(name, shard.file.path) == shard.file.path:
                tensors[name] = tensor
    for name, path in places.items():
        if name not in tensors:
            raise BadFile(path, f"it lacks {name!r}, which the index says that it holds")
    return tensors


def _looks_like_codes(tensor: Tensor, tensors: dict[str, Tensor]) -> bool:
    prefix = tensor.name.removesuffix("weight")
    is_scaled = prefix != tensor.name and any(prefix + part in tensors for part in _SCALES)
    is_coarse = tensor.dtype.kind in "iu" or tensor.dtype.itemsize == 1
    return (is_scaled and is_coarse) or bool(_CODES.fullmatch(tensor.name))


def read(folder: Path, files: contextlib.ExitStack, wanted: Wanted) -> dict[str, Entry]:
    paths, places = _shards(folder)
    shards = [safetensors_file.read(open_file(path, files)) for path in paths]
    if len(shards) == 1 and saved.KEY in shards[0].metadata:
        return saved.read(shards[0], wanted)
    method, options = quantization_config.read(folder)
    tensors = _tensors(shards, places)
    codes = [tensor for tensor in tensors.values() if method and method.holds_codes(tensor)]
    layers = {layer.prefix: layer for layer in (Layer(tensors, tensor) for tensor in codes)}
    matrices = {
        prefix: method.matrix(layer, options).entry()
        for prefix, layer in layers.items()
        if wanted(prefix + "weight")
    }
    from_pytorch = {shard.file for shard in shards if shard.is_from_pytorch}

    found: dict[str, Entry] = {}
    for name, tensor in tensors.items():
        prefix = name[: name.rfind(".") + 1]
        layer, part = layers.get(prefix), name.removeprefix(prefix)
        if layer and tensor is layer.codes:
            found |= {prefix + "weight": matrices[prefix]} if prefix in matrices else {}
        elif layer and part == "weight":
            raise layer.codes.error(f"stands beside {name!r}")
        elif not (layer and part in method.PARTS) and wanted(name):
            # `output_scale` is for a quantized cache, as in early compressed-tensors.
            if layer and prefix and part not in ("bias", "output_scale", "output_zero_point"):
                raise tensor.error("is a part of a quantized layer that load does not handle")
            if _looks_like_codes(tensor, tensors):
                raise tensor.error("is quantized in a way that no quantization_config describes")
            found[name] = entries.plain(tensor, bool(method) or tensor.file in from_pytorch)
    return found

"""Reads a Hugging Face folder of safetensors files."""

import contextlib
import os
import re
from pathlib import Path
from typing import Any

from jax_biasfc._files import awq, compressed_tensors, entries, gptq, safetensors_file
from jax_biasfc._files.entries import Entry, Wanted
from jax_biasfc._files.integer_layers import Layer
from jax_biasfc._files.source import BadFile, Tensor, open_file, read_json

# Each has `PARTS`, `check`, `holds_codes` and `matrix`. The keys are values of `quant_method`.
_METHODS: dict[str, Any] = {"gptq": gptq, "awq": awq, "compressed-tensors": compressed_tensors}
# auto-round's own format is one of the others under a different name.
_AUTO_ROUND = {"auto_round:auto_gptq": "gptq", "auto_round:auto_awq": "awq"}
# Before config.json described quantization, each tool wrote a file of its own.
_OWN_FILES = {"quantize_config.json": "gptq", "quant_config.json": "awq"}
_SHARD_NAME = re.compile(r"(.*)-\d{5}-of-(\d{5})\.safetensors", re.DOTALL)


def config(folder: Path) -> dict[str, Any]:
    if not (folder / "config.json").exists():
        raise BadFile(folder, "it has no config.json")
    return read_json(folder / "config.json")


def _quantization(folder: Path) -> tuple[Any, dict[str, Any]]:
    """The module that reads this folder's quantized layers, if any, and its options."""
    path, options, name = folder / "config.json", None, None
    whole = read_json(path) if path.exists() else {}
    for section in (whole, whole.get("text_config")):
        if isinstance(section, dict) and not options:
            options = section.get("quantization_config") or section.get("compression_config")
    for file, method in _OWN_FILES.items():
        if not options and (folder / file).exists():
            path, options, name = folder / file, read_json(folder / file), method
    if not options:
        return None, {}
    if not isinstance(options, dict):
        raise BadFile(path, f"its quantization_config must be an object; got {options!r}")
    name = str(options.get("quant_method", name)).lower()
    if name == "auto-round" and options.get("data_type", "int") == "int":
        name = _AUTO_ROUND.get(str(options.get("packing_format")), name)
    if name not in _METHODS:
        is_nf4 = options.get("bnb_4bit_quant_type") == "nf4"
        raise BadFile(
            path,
            f"its quant_method is {name!r}{', with NF4 weights' * is_nf4}, which is not among "
            f"{', '.join(_METHODS)}",
        )
    _METHODS[name].check(path, options)
    return _METHODS[name], options


def _indexed(folder: Path, index: Path) -> dict[str, Path]:
    """The file that holds each tensor."""
    places = read_json(index).get("weight_map")
    if not places or not isinstance(places, dict):
        raise BadFile(index, "it has no weight_map")
    paths = {}
    for name in places.values():
        if not isinstance(name, str) or not name.isprintable():
            raise BadFile(index, f"its weight_map must hold names of files; got {name!r}")
        if name in paths:
            continue
        # The file itself may be a link to anywhere, as each one in a download cache is.
        paths[name] = path = folder / name
        is_inside = Path(os.path.realpath(path.parent)).is_relative_to(os.path.realpath(folder))
        if os.path.isabs(name) or ".." in Path(name).parts or not is_inside:
            raise BadFile(index, f"it points outside its folder, to {name!r}")
        if not os.path.exists(path):
            raise BadFile(index, f"its shard {name!r} is missing")
    return {tensor: paths[name] for tensor, name in places.items()}


def _listed(folder: Path) -> list[Path]:
    """The shards of a folder that has no index."""
    paths = sorted(path for path in folder.glob("*.safetensors") if not path.name.startswith("."))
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


def shards(folder: Path) -> tuple[list[Path], dict[str, Path]]:
    """The files to read, and where the index, if there is one, says that each tensor is."""
    if (folder / "model.safetensors").exists():
        return [folder / "model.safetensors"], {}
    usual = folder / "model.safetensors.index.json"
    indexes = [usual] if usual.exists() else sorted(folder.glob("[!.]*.safetensors.index.json"))
    if len(indexes) > 1:
        raise BadFile(folder, f"it has several indexes: {[path.name for path in indexes]}")
    if not indexes:
        return _listed(folder), {}
    places = _indexed(folder, indexes[0])
    return sorted(set(places.values())), places


def _tensors(folder: Path, files: contextlib.ExitStack) -> dict[str, Tensor]:
    paths, places = shards(folder)
    tensors: dict[str, Tensor] = {}
    for path in paths:
        for name, tensor in safetensors_file.read(open_file(path, files)).tensors.items():
            if name in tensors and name not in places:
                raise BadFile(path, f"{name!r} is in {tensors[name].file.path.name!r} too")
            if places.get(name, path) == path:
                tensors[name] = tensor
    for name, path in places.items():
        if name not in tensors:
            raise BadFile(path, f"it lacks {name!r}, which the index says that it holds")
    return tensors


def read(folder: Path, files: contextlib.ExitStack, wanted: Wanted) -> dict[str, Entry]:
    method, options = _quantization(folder)
    tensors = _tensors(folder, files)
    layers, parts = {}, set()
    for name, tensor in tensors.items():
        if method and method.holds_codes(tensor):
            layers[name] = layer = Layer(tensors, tensor)
            parts |= {layer.prefix + part for part in method.PARTS}
            if name != layer.prefix + "weight" in tensors:
                raise tensor.error(f"stands beside {layer.prefix + 'weight'!r}")
        elif name.rpartition(".")[2] in ("qweight", "weight_packed"):
            raise tensor.error("is quantized in a way that no quantization_config describes")

    found = {}
    for name, tensor in tensors.items():
        if name in layers:
            if wanted(weight := layers[name].prefix + "weight"):
                found[weight] = method.matrix(layers[name], options).entry()
        elif name not in parts and wanted(name):
            found[name] = entries.plain(tensor)
    return found

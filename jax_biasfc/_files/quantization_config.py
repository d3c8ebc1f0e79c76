"""Finds everything in a folder that describes its quantization, and chooses the reader."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from jax_biasfc._files import awq, compressed_tensors, gptq
from jax_biasfc._files.options import WRITER, Options, overrides
from jax_biasfc._files.source import BadFile, read_json

# Each has `PARTS`, `check`, `holds_codes` and `matrix`. The keys are values of `quant_method`.
_METHODS: dict[str, Any] = {"gptq": gptq, "awq": awq, "compressed-tensors": compressed_tensors}
# auto-round's own format is one of the others under a different name.
_AUTO_ROUND = {"auto_round:auto_gptq": "gptq", "auto_round:auto_awq": "awq"}
# Tools also write a file of their own, whose name implies a method where nothing states one.
_OWN_FILES = {
    "quantize_config.json": "gptq",
    "quant_config.json": "awq",
    "quantization_config.json": None,
}
_UNREAD_FILES = {
    "hf_quant_config.json": "ModelOpt",
    "quanto_qmap.json": "Quanto",
    "quantization_map.json": "Quanto",
    "quant_model_description.json": "ModelSlim",
}
_SYNONYMS = {
    **{"method": "quant_method", "checkpoint_format": "format", "version": "format"},
    **{"w_bit": "bits", "wbits": "bits", "q_group_size": "group_size"},
}
_DECISIVE = ("quant_method", "format", "bits", "config_groups")  # Tensors cannot settle these.


def _in_config(path: Path) -> Iterator[Options]:
    """A model of several parts has a section for each, such as `text_config`."""
    sections = [read_json(path)] if path.exists() else []
    for section in sections:
        if section.get("quantization") and isinstance(section["quantization"], dict):
            raise BadFile(path, "it has a 'quantization', as MLX writes, whose layout is not read")
        for key in ("quantization_config", "compression_config"):
            if not isinstance(values := section.get(key) or {}, dict):
                raise BadFile(path, f"its {key} must be an object; got {values!r}")
            yield Options(path, values)
        sections += [part for key, part in section.items() if _is_section(key, part)]


def _is_section(key: str, value: Any) -> bool:
    return isinstance(value, dict) and key.endswith("_config")


def _merge(merged: dict[str, Any], options: Options) -> None:
    """Adds `options` under one spelling of each key. The first value that is not empty counts."""
    method = str(options.values.get("quant_method")).lower()
    for stated, value in options.values.items():
        if (method, stated) == ("compressed-tensors", "version"):  # the writer's, and no layout
            continue
        key = _SYNONYMS.get(stated, stated)
        if key in ("quant_method", "format") and isinstance(value, str):
            value = value.lower()
        if (key, value) == ("quant_method", "auto-round"):
            merged["provider"] = value
            value = _AUTO_ROUND.get(str(options.values.get("packing_format")), value)
        if key in _DECISIVE and value and merged.get(key) and value != merged[key]:
            raise options.error(
                f"its {stated} is {repr(value)[:100]}, but elsewhere the folder says "
                f"{repr(merged[key])[:100]}. Correct the one that is wrong"
            )
        if merged.get(key) is None or (value and not merged[key]):
            merged[key] = value


def read(folder: Path) -> tuple[Any, dict[str, Any]]:
    """The module that reads this folder's quantized layers, if any, and the options for it.

    Beside the folder's own keys they hold `writers`, a text that names the tools that wrote it,
    and `layers`, each set of options that some layer may have.
    """
    for name, tool in _UNREAD_FILES.items():
        if (folder / name).exists():
            raise BadFile(folder / name, f"it is from {tool}, whose layouts are not read")
    own = [Options(path, read_json(path)) for n in _OWN_FILES if (path := folder / n).exists()]
    sources = [found for found in (*_in_config(folder / "config.json"), *own) if found.values]
    if not sources:
        return None, {}
    merged: dict[str, Any] = {}
    for source in sources:
        _merge(merged, source)
    implied = next(filter(None, (_OWN_FILES.get(source.path.name) for source in sources)), None)
    if (name := str(merged.get("quant_method") or implied)) not in _METHODS:
        details = ", with NF4 weights" * (merged.get("bnb_4bit_quant_type") == "nf4")
        if packing := merged.get("packing_format"):
            details = f", packed as {packing!r}"
        raise sources[0].error(
            f"its quant_method is {name!r}{details}, which is not among {', '.join(_METHODS)}"
        )
    # Each is checked by itself, so that none hides another's value, and an error names its file.
    layers = []
    for source in sources:
        values = {key: merged[key] for key in _DECISIVE if key in merged}
        _merge(values, source)
        _METHODS[name].check(Options(source.path, values))
        layers += [values, *overrides(values)]
    writers = [{key: it[key] for key in WRITER if it.get(key)} for it in layers]
    return _METHODS[name], merged | {"writers": repr(writers).lower(), "layers": layers}

"""Keeps the old names of private modules alive, because released pickles hold them."""

import importlib
import sys
from types import ModuleType
from typing import Any

# For each module that a pickle may name, where its contents are now. "" is the package itself.
_MOVED = {
    "_accelerate.function": "",
    "_accelerate.layers": "_frameworks.classes",
    "_accelerate.report": "_rewrite.report",
    "_rewrite.function": "",
    "_core.ffi": "_runtime.ffi",
    "_core.product": "_primitive.product",
    "_frameworks.equinox_layers": "_frameworks.equinox.layers",
    "_frameworks.equinox_served": "_frameworks.equinox.methods",
    "_frameworks.nnx_layers": "_frameworks.nnx.layers",
    "_frameworks.nnx_served": "_frameworks.nnx.methods",
    "_frameworks.served": "_frameworks.traced_methods",
    "_quantization.layout": "_formats.layout",
    "_quantization.packing": "_formats.parts",
    "_quantization.quantize": "_formats.quantize",
    "_quantization.weights": "_formats.weights",
}


def _forward(old: str, new: str) -> ModuleType:
    def find(name: str) -> Any:
        if name.startswith("__"):  # Tools that inspect every module must not cause imports.
            raise AttributeError(name)
        return getattr(importlib.import_module(f".{new}", __package__), name)

    module = ModuleType(old)
    vars(module)["__getattr__"] = find
    return module


for _old, _new in _MOVED.items():
    sys.modules[f"{__package__}.{_old}"] = _forward(f"{__package__}.{_old}", _new)

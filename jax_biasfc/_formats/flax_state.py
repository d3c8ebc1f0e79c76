"""Teaches `flax.serialization` about `QuantizedWeights`, without being the one to import Flax."""

import importlib.abc
import importlib.util
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from jax_biasfc._formats import storage
from jax_biasfc._formats.weights import QuantizedWeights

_MODULE = "flax.serialization"


def _to_state(q: QuantizedWeights) -> dict[str, Any]:
    try:
        return storage.to_dict(q._packed, q._layout)
    except (AttributeError, ValueError):  # The leaves are no weights: shardings, for example.
        return dict(zip(storage.leaf_keys(q._whole.format), q._leaves, strict=True))


def _from_state(target: QuantizedWeights, state: Any) -> QuantizedWeights:
    """The state names its own format. One from the first release holds only the leaves."""
    if isinstance(state, QuantizedWeights):
        return state
    if "format_version" in state:
        return QuantizedWeights(*storage.from_dict(state, exact=False))
    keys = storage.leaf_keys(target._whole.format)
    if unknown := sorted(set(state) - set(keys)):
        raise ValueError(f"from_state_dict: {target} has the arrays {keys}; got {unknown}")
    return QuantizedWeights.tree_unflatten(target._whole, [state.get(key) for key in keys])


def _register(serialization: ModuleType) -> None:
    serialization.register_serialization_state(
        QuantizedWeights, _to_state, _from_state, override=True
    )


class _Watcher(importlib.abc.MetaPathFinder):
    """Waits for someone to import the module, and then leaves `sys.meta_path`."""

    is_searching = False

    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        if name != _MODULE or self.is_searching:
            return None
        self.is_searching = True
        try:
            spec: Any = importlib.util.find_spec(name)
        finally:
            self.is_searching = False
        if spec is None:
            return None
        execute = spec.loader.exec_module

        def execute_and_register(module: ModuleType) -> None:
            execute(module)
            if module.__name__ == _MODULE and self in sys.meta_path:
                sys.meta_path.remove(self)
                _register(module)

        spec.loader.exec_module = execute_and_register
        return spec


if _MODULE in sys.modules:
    _register(sys.modules[_MODULE])
else:
    sys.meta_path.insert(0, _Watcher())

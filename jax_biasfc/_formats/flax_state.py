"""Teaches `flax.serialization` about `QuantizedWeights`."""

import contextlib
import functools
from typing import Any

from jax_biasfc._formats import storage


def _to_state(q: Any) -> dict[str, Any]:
    try:
        return storage.to_dict(q._packed, q._layout)
    except (AttributeError, ValueError):  # The leaves are no weights: shardings, for example.
        return dict(zip(storage.leaf_keys(q._whole), q._leaves, strict=True))


def _from_state(target: Any, state: Any) -> Any:
    """A state names its own format, unless it holds only leaves."""
    if isinstance(state, type(target)):
        return state
    if "format_version" in state:
        return target._restored(*storage.from_dict(state, exact=False))
    keys = storage.leaf_keys(target._whole)
    needed = {key for key, leaf in zip(keys, target._leaves, strict=True) if leaf is not None}
    if not needed <= set(state) <= set(keys):
        raise ValueError(
            f"from_state_dict: {target} has the arrays {keys}; got {sorted(state)}. Make the "
            "target with the options and the format_version that were saved."
        )
    return target.tree_unflatten(target._whole, [state.get(key) for key in keys])


@functools.cache
def register(weights_class: type) -> None:
    """Flax asks no object how to store it, so its table needs our entry before any weights exist.

    It is slow to import, and so this waits for the first weights to be made.
    """
    # A Flax that is too old for this JAX lacks one of its names. That must not stop those who do
    # not use Flax, and the others meet the error in their own import.
    with contextlib.suppress(ImportError, AttributeError):
        from flax import serialization

        serialization.register_serialization_state(
            weights_class, _to_state, _from_state, override=True
        )

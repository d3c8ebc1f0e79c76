"""`save`, `load` and `metadata`. They lie above `_files` because they take whole models."""

import os
from collections.abc import Callable, Mapping
from typing import Any

from jax_biasfc._base import checks
from jax_biasfc._files import loading, saved
from jax_biasfc._frameworks import named


def save(path: str | os.PathLike[str], tree: Any) -> None:
    """Writes one safetensors file, whole or not at all. It describes each leaf's format.

    Args:
        tree: a pytree of arrays and `QuantizedWeights`, or an NNX, Equinox or Keras model. Tied
            weights are stored once.
    """
    saved.write(loading.checked_path("save", path), named.of_tree("save", tree).leaves)


def load(
    path: str | os.PathLike[str],
    like: Any = None,
    *,
    rename: Callable[[str], str | None] | Mapping[str, str | None] | None = None,
    quantize_activations: bool | None = None,
) -> Any:
    """Reads weights, losing nothing, as a flat dict by dotted name or in the structure of `like`.

    Other tools' matrices keep their names and their rows' order, and are `[N, K]`.

    Args:
        path: a file that `save` wrote; a GGUF file, or the first of a split set; or a Hugging Face
            folder of safetensors, plain or quantized by GPTQ, AWQ or compressed-tensors.
        like: a pytree or a model with float weights, which may be abstract. It gives the names,
            shapes and shardings. The file gives the types, and which leaves are quantized.
        rename: turns each of the file's names into yours, or into `None` to skip that tensor
            unread. A dict leaves the names that it lacks as they are.
        quantize_activations: as in `quantize`. `None` keeps what our own file says, and is off
            for others.
    """
    location = loading.checked_path("load", path)
    if quantize_activations is not None:
        quantize_activations = checks.flag("load", "quantize_activations", quantize_activations)
    if like is None:
        return loading.load(location, None, rename, quantize_activations)
    target = named.of_tree("load", like)
    wanted = loading.Like(target.leaves, target.shared)
    return target.rebuild(
        target.leaves | loading.load(location, wanted, rename, quantize_activations)
    )


def metadata(path: str | os.PathLike[str]) -> dict[str, Any]:
    """A GGUF file's keys, a folder's `config.json`, or the texts in a safetensors file's header."""
    return loading.metadata(loading.checked_path("metadata", path))

"""`save`, `load` and `metadata`. They lie above `_files` because they take whole models."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from jax_biasfc._base import checks
from jax_biasfc._files import loading, matching, saved
from jax_biasfc._formats.activations import Rounding, checked_rounding
from jax_biasfc._frameworks import named
from jax_biasfc._frameworks.versions import convert

_NewNames = str | Sequence[str] | None


def save(path: str | os.PathLike[str], tree: Any) -> None:
    """Writes one safetensors file, whole or not at all. It describes each leaf's format.

    Args:
        tree: a pytree of arrays and `QuantizedWeights`, or an NNX, Equinox or Keras model. Tied
            weights are stored once.
    """
    location, source = loading.checked_path("save", path), named.of_tree("save", tree)
    saved.write(location, source.leaves, source.swapped)


def load(
    path: str | os.PathLike[str],
    like: Any = None,
    *,
    rename: Callable[[str], _NewNames] | Mapping[str, _NewNames] | None = None,
    quantize_activations: Rounding | None = None,
    hugging_face: bool = False,
    transpose: str | Iterable[str] | None = None,
    keep: str | Iterable[str] = (),
) -> Any:
    """Reads weights, losing nothing, as a flat dict by dotted name or in the structure of `like`.

    Args:
        path: a file that `save` wrote; a GGUF file, or the first of a split set; or a Hugging Face
            folder of safetensors, plain or quantized by GPTQ, AWQ or compressed-tensors.
        like: a pytree or a model with float weights, which may be abstract. It gives the names,
            shapes and shardings. The file gives the types, and which leaves are quantized.
        rename: turns each of the file's names into yours, into a tuple of them for a tied weight,
            or into `None` to skip that tensor unread. A dict leaves other names as they are.
        quantize_activations: as in `quantize`. `None` keeps what our own file says, and is off
            for others.
        hugging_face: gives a GGUF file's tensors the names and values that its Hugging Face folder
            had, before `rename` sees them. Other files have those already.
        transpose: globs of your names, for the matrices that you have as `[K, N]`, where other
            tools store `[N, K]`. By default those that `like` calls `kernel` and that fit so, if
            the file is GGUF, a quantized folder, or safetensors from PyTorch.
        keep: globs of the names that keep `like`'s values, such as buffers that the file lacks.
    """
    location = loading.checked_path("load", path)
    if quantize_activations is not None:
        quantize_activations = checked_rounding("load", quantize_activations)
    target = None if like is None else named.of_tree("load", like)
    values, swapped = loading.load(
        location,
        matching.Like(target.leaves, target.shared) if target else None,
        rename=rename,
        quantize_activations=quantize_activations,
        hugging_face=checks.flag("load", "hugging_face", hugging_face),
        transpose=transpose,
        keep=keep,
    )
    values |= convert(values)
    if target is None:
        return values
    swapped |= {name for name, flag in target.swapped.items() if flag and name not in values}
    return target.rebuild(target.leaves | values, swapped)


def metadata(path: str | os.PathLike[str]) -> dict[str, Any]:
    """A GGUF file's keys, a folder's `config.json`, or the texts in a safetensors file's header."""
    return loading.metadata(loading.checked_path("metadata", path))

"""Fits a file's entries to what the caller asks for: names, orders of axes, and ties."""

import collections
import dataclasses
import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_biasfc._base import globs
from jax_biasfc._files import entries, placement, saved
from jax_biasfc._files.entries import Entry
from jax_biasfc._formats.weights import QuantizedWeights

_MOST_NAMED = 20  # in an error, of each kind
Renamer = Callable[[str], Sequence[str]]  # from a file's name to the caller's, if there are any


def renamer(rename: Any, kept: Collection[str]) -> Renamer:
    if not (rename is None or callable(rename) or isinstance(rename, Mapping)):
        raise TypeError(f"load: rename must be a function or a dict; got {rename!r}")

    @functools.cache
    def renamed(name: str) -> list[str]:
        new = rename(name) if callable(rename) else (rename or {}).get(name, name)
        names = () if new is None else new if isinstance(new, tuple | list) else (new,)
        if not all(isinstance(each, str) for each in names):
            raise TypeError(
                f"load: rename must give a str, a tuple of them or None; got {new!r} for {name!r}"
            )
        return [each for each in names if each not in kept]

    return renamed


def by_new_names(stored: dict[str, Entry], renamed: Renamer) -> dict[str, Entry]:
    origins: dict[str, str] = {}
    for name in stored:
        for new in renamed(name):
            if (first := origins.setdefault(new, name)) != name:
                raise ValueError(f"load: rename turns both {first!r} and {name!r} into {new!r}")
    return {new: stored[name] for new, name in origins.items()}


def _is_number(leaf: Any) -> bool:
    return not hasattr(leaf, "shape")


def _is_abstract(leaf: Any) -> bool:
    return any(isinstance(array, jax.ShapeDtypeStruct) for array in jax.tree.leaves(leaf))


def _shape(leaf: Any) -> tuple[int, ...]:
    return () if _is_number(leaf) else tuple(leaf.shape)


def _fits_transposed(entry: Entry, leaf: Any) -> bool:
    """A stack has one more axis. With two more, as a convolution's kernel has, the orders vary."""
    shape = entry.abstract.shape
    return len(shape) in (2, 3) and (*shape[:-2], shape[-1], shape[-2]) == _shape(leaf)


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

    def kept(self, keep: Any) -> set[str]:
        """The names that `keep` covers, and those that are tied to them."""
        names = globs.covered("load", "keep", keep, self.leaves)
        names = names.union(*(group for group in self.shared if names.intersection(group)))
        if abstract := [name for name in names if _is_abstract(self.leaves[name])]:
            raise ValueError(
                f"load: keep covers {min(abstract)!r}, but like is abstract there, and has no "
                "values to keep. Give it an array."
            )
        return names

    def without(self, names: Collection[str]) -> "Like":
        leaves = {name: leaf for name, leaf in self.leaves.items() if name not in names}
        return Like(leaves, [group for group in self.shared if group[0] not in names])

    def kernels(self, found: dict[str, Entry]) -> set[str]:
        """The names that are transposed by default. Flax's and Keras' kernels are `[K, N]`."""
        kernels = {
            name: entry
            for name, entry in found.items()
            if name.rpartition(".")[2] == "kernel" and entry.is_outputs_first
        }
        fits = {
            n for n, entry in kernels.items() if entry.abstract.shape == _shape(self.leaves.get(n))
        }
        flipped = {n for n, entry in kernels.items() if _fits_transposed(entry, self.leaves.get(n))}
        # Not all of PyTorch's layers are `[N, K]`, and only the oblong matrices can show it.
        upright = [name for name in fits - flipped if kernels[name].abstract.ndim == 2]
        if (square := fits & flipped) and len(upright) > len(flipped - fits):
            raise ValueError(
                f"load: {min(upright)!r} and most such kernels fit like untransposed, as those of "
                f"GPT-2's Conv1D do, so the order of the square {min(square)!r} is not known. Pass "
                "transpose with the names to transpose, or transpose=() for none."
            )
        return flipped

    def _same_objects(self) -> list[list[str]]:
        """Names with one array. They may be tied, or merely have been filled alike."""
        groups = collections.defaultdict(list)
        for name, leaf in self.leaves.items():
            if not _is_number(leaf):
                groups[id(leaf)].append(name)
        return [names for names in groups.values() if len(names) > 1]

    def matched(self, path: Path, found: dict[str, Entry]) -> dict[str, Entry]:
        """An entry for each leaf, but for Python's numbers that the file does not have."""
        found = dict(found)
        lists_ties = any(entry.lists_its_ties for entry in found.values())
        for names in [*self.shared, *([] if lists_ties else self._same_objects())]:
            stored = [found[name] for name in names if name in found]
            found |= {name: stored[0] for name in names if stored and name not in found}

        missing = [n for n, leaf in self.leaves.items() if n not in found and not _is_number(leaf)]
        unasked = [name for name in found if name not in self.leaves]
        both = [(n, found[n].abstract, leaf) for n, leaf in self.leaves.items() if n in found]
        misshapen = {
            name: f"{name!r} ({stored.shape} in the file, {_shape(leaf)} in like)"
            for name, stored, leaf in both
            if stored.shape != _shape(leaf)
        }
        faults = {
            "missing from the file": list(map(repr, missing)),
            "only in the file": list(map(repr, unasked)),
            "of another shape": list(misshapen.values()),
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
            advice = " ".join(self._advice(found, missing, unasked, misshapen))
            raise ValueError(f"load: {str(path)!r} does not fit like. {advice}{''.join(lines)}")
        return found

    def _advice(
        self, found: dict[str, Entry], missing: list[str], unasked: list[str], misshapen: Any
    ) -> list[str]:
        """The options that would mend these faults."""
        advice = []
        if any(name.startswith(("blk.", "token_embd.")) for name in unasked):
            advice.append("hugging_face=True gives a GGUF file its Hugging Face names and values.")
        if unasked:
            advice.append("Use rename to change the file's names, or to skip some.")
        if missing:
            advice.append(
                "For what the file lacks, keep holds on to like's values, and rename may give a "
                "tied weight a tuple of names."
            )
        if flipped := [n for n in misshapen if _fits_transposed(found[n], self.leaves[n])]:
            advice.append(
                f"{flipped[0]!r} fits with its axes swapped: transpose must cover exactly the "
                "matrices that like has the other way round, square ones too."
            )
        return advice

    def tied(self, path: Path, values: dict[str, Any]) -> dict[str, Any]:
        """Some files hold tied weights twice."""
        for first, *others in self._same_objects():
            if not _is_abstract(self.leaves[first]):
                values |= {n: values[first] for n in others if _is_same(values[first], values[n])}
        for first, *others in self.shared:
            for name in others if first in values else ():
                if not (_is_number(values[first]) or _is_same(values[first], values[name])):
                    raise ValueError(
                        f"load: like ties {first!r} to {name!r}, but they differ in {str(path)!r}"
                    )
                values[name] = values[first]
        return values


def with_transposed(found: dict[str, Entry], names: Collection[str]) -> dict[str, Entry]:
    """Swaps the last two axes of `names`, other than vectors. Tied entries stay tied."""
    readers: dict[Any, Any] = {}

    def transposed(entry: Entry) -> Entry:
        stored = entry.abstract
        if isinstance(stored, QuantizedWeights):  # No data moves.
            *others, n, k = range(len(stored._whole.shape))
            layout = stored._whole.transposed((*others, k, n))
            return dataclasses.replace(entry, abstract=stored._with(layout))
        *stack, n, k = stored.shape
        read = entries.mapped(entry, lambda a: a.swapaxes(len(stack), len(stack) + 1)).read
        abstract = jax.ShapeDtypeStruct((*stack, k, n), stored.dtype)
        return dataclasses.replace(
            entry, abstract=abstract, read=readers.setdefault(entry.read, read)
        )

    return {
        name: transposed(entry) if name in names and entry.abstract.ndim > 1 else entry
        for name, entry in found.items()
    }

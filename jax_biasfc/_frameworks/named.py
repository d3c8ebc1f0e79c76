"""Sees a pytree or a model as a flat dict by dotted name, which is all that files know.

Each library that needs more than a pytree's flattening has a `named.py` with two functions:
`owns(node)`, and `named(op, node)`, which returns a `Named`.
"""

import collections
import dataclasses
import importlib
import sys
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from jax_biasfc._formats.weights import QuantizedWeights
from jax_biasfc._frameworks.weight_paths import WeightPath, dotted

# A library that was never imported has made no models, so ours for it need not be imported either.
_LIBRARIES = {"flax.nnx": "nnx.named", "equinox": "equinox.named", "keras": "keras.named"}
_LEAVES = (
    *(jax.Array, jax.ShapeDtypeStruct, np.ndarray, np.generic, QuantizedWeights),
    *(bool, int, float, complex),
)


@dataclasses.dataclass(frozen=True)
class Named:
    leaves: dict[str, Any]
    build: Callable[[Mapping[str, Any], Collection[str]], Any]  # what `rebuild` calls
    shared: Sequence[Sequence[str]] = ()  # names that can hold only one value between them
    # For the leaves of an NNX or Equinox model: true unless its methods are traced.
    swapped: Mapping[str, bool] = dataclasses.field(default_factory=dict)

    def rebuild(self, values: Mapping[str, Any], swapped: Collection[str] = ()) -> Any:
        """The same structure, from a value for each name. Any value may be quantized.

        A model gets our layers if `swapped` names its quantized values, and else traced methods.
        """
        return self.build(values, swapped)


def _join(*names: str) -> str:
    return dotted(filter(None, names))


def joined(
    op: str, parts: Sequence[tuple[str, Named]], combine: Callable[[list[Any]], Any]
) -> Named:
    """Puts each part under its prefix. `combine` gets the rebuilt parts."""
    pairs = [(_join(prefix, n), leaf) for prefix, part in parts for n, leaf in part.leaves.items()]
    for name, count in collections.Counter(name for name, _ in pairs).most_common(1):
        if count > 1:
            raise ValueError(f"{op}: {count} leaves have the dotted name {name!r}. Rename them.")

    def rebuilt(at: str, part: Named, values: Mapping[str, Any], swapped: Collection[str]) -> Any:
        own = {name: values[_join(at, name)] for name in part.leaves}
        return part.rebuild(own, {name for name in own if _join(at, name) in swapped})

    return Named(
        dict(pairs),
        lambda values, swapped: combine([rebuilt(*pair, values, swapped) for pair in parts]),
        [[_join(at, n) for n in names] for at, part in parts for names in part.shared],
        {_join(at, n): flag for at, part in parts for n, flag in part.swapped.items()},
    )


def of_tree(op: str, tree: Any, *, is_module: bool = False) -> Named:
    """A module's leaves that are no numbers, such as its activation, are left to `like`."""
    ours = (name for library, name in _LIBRARIES.items() if sys.modules.get(library))
    libraries = [importlib.import_module(f"{__package__}.{name}") for name in ours]

    def owner(node: Any) -> Any:
        return None if is_module else next((lib for lib in libraries if lib.owns(node)), None)

    def part(name: str, node: Any) -> Named:
        if library := owner(node):
            return library.named(op, node)
        if isinstance(node, _LEAVES):
            return Named({"": node}, lambda values, _: values[""])
        if is_module or (name and callable(node)):
            return Named({}, lambda *_: node)
        raise TypeError(
            f"{op}: needs a pytree of arrays and QuantizedWeights, or an NNX, Equinox or Keras "
            f"model; got a {type(node).__name__}{f' at {name!r}' * bool(name)}"
        )

    found, structure = jax.tree.flatten_with_path(
        tree, is_leaf=lambda node: isinstance(node, QuantizedWeights) or bool(owner(node))
    )
    names = [jax.tree_util.keystr(keys, simple=True, separator=".") for keys, _ in found]
    parts = [(name, part(name, node)) for name, (_, node) in zip(names, found, strict=True)]
    return joined(op, parts, lambda leaves: jax.tree.unflatten(structure, leaves))


def suit_our_layers(
    op: str, uses: Iterable[WeightPath], like: Mapping[str, Any], swapped: Collection[str]
) -> bool:
    """Whether swapping layers is enough for the quantized weights that a model is to hold.

    It is if they come from such layers, which `swapped` names, and go into such layers. Where
    `like` is quantized already, the model's code knows what to do.
    """
    suit = True
    for use in uses:
        if not isinstance(q := use.weights, QuantizedWeights):
            continue
        if isinstance(like.get(use.full_path), QuantizedWeights) and not use.matrix:
            continue
        layout = q._whole
        fits = use.matrix == (len(layout.shape), layout.w_num_col_dims, layout.transpose_w)
        # Only in a square matrix would another tool's order of axes get past the check of shapes.
        if use.matrix and not fits and q.shape == q.shape[:1] * 2:
            raise ValueError(
                f"{op}: {use.full_path!r} is {q} in the file, but its layer sums over other axes. "
                "Other tools' matrices are [outputs, inputs], and Flax's are [inputs, outputs]. "
                "Name it in `transpose`."
            )
        is_alias = use.full_path not in like  # An `eqx.nn.Shared` stores it under another path.
        suit = suit and fits and (is_alias or use.full_path in swapped)
    return suit

"""`WeightPath`: one way in which a model holds an array, and how its layer reads that."""

import dataclasses
from collections.abc import Iterable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jax_biasfc._formats.weights import QuantizedWeights
from jax_biasfc._frameworks import patches


class Matrix(NamedTuple):
    """How a layer reads its weights. Any axes ahead of `rank` are a stack."""

    rank: int
    w_num_col_dims: int
    transpose_w: bool


@dataclasses.dataclass(frozen=True)
class WeightPath:
    """One path by which a model holds an array. It has either a `matrix` or a `reason`."""

    path: str  # of the layer
    name: str  # of the array in the layer
    key: int  # the same for all uses of tied weights
    weights: Any
    matrix: Matrix | None = None
    is_embedding: bool = False
    # Why the layer cannot take quantized weights. `None` for what nobody would expect to be
    # quantized, such as a bias or a cache.
    reason: str | None = None

    @property
    def full_path(self) -> str:
        return dotted(filter(None, (self.path, self.name)))

    def pinned(self, reason: str) -> "WeightPath":
        """This path, with its array kept in floats."""
        return dataclasses.replace(self, matrix=None, reason=reason) if self.matrix else self


def dotted(path: Iterable[Any]) -> str:
    return ".".join(map(str, path))


def children(node: Any) -> list[tuple[str, Any]]:
    """The nodes just below the root of a pytree, with their names."""
    found = jax.tree.leaves_with_path(node, is_leaf=lambda child: child is not node)
    return [(jax.tree_util.keystr(keys, simple=True), child) for keys, child in found if keys]


def _is_float(weights: Any) -> bool:
    return patches.is_plain(weights) and jnp.issubdtype(weights.dtype, jnp.floating)


def unfit(weights: Any, matrix: Matrix) -> str | None:
    """Why `weights` cannot be quantized as `matrix`, if someone has replaced them."""
    if not patches.is_plain(weights):
        return f"it is a {type(weights).__name__}"
    if not _is_float(weights) or weights.ndim < matrix.rank:
        return f"it is {weights.dtype}{list(weights.shape)}"
    return None


def outside_our_layers(holder: Any, name: str, weights: Any) -> str | None:
    """The reason to report for an array that no layer of ours reads, if it looks like a matrix."""
    kind = type(holder).__name__
    # A bias or a norm's scale has several axes too, once its layer has heads or is stacked.
    if name in ("bias", "scale") or kind.endswith("Norm") or isinstance(weights, QuantizedWeights):
        return None
    is_matrix = _is_float(weights) and sum(size > 1 for size in weights.shape) > 1
    return f"held by {kind}" if is_matrix else None

"""`convert`. It lies above `_formats` because it takes whole models."""

import dataclasses
import sys
from typing import Any, TypeVar

import jax

from jax_biasfc._formats.format import checked_version
from jax_biasfc._formats.weights import QuantizedWeights
from jax_biasfc._frameworks import named

_Tree = TypeVar("_Tree")


def convert(tree: _Tree, *, format_version: int | None = None) -> _Tree:
    """`tree`, with the same values, and its `QuantizedWeights` in one version of their format.

    Args:
        tree: whatever `save` takes. Its arrays may be abstract. A Keras model is changed in place.
        format_version: 1 or 2 for the arrays of an earlier release, or `None` for the newest.
    """
    op = "convert"
    version = checked_version(op, format_version)
    # Weights that hold the same arrays are tied, and stay so. Holding them keeps the ids theirs.
    done: dict[Any, tuple[QuantizedWeights, QuantizedWeights]] = {}

    def converted(q: QuantizedWeights) -> QuantizedWeights:
        key = q._whole.format, q._whole.k, *map(id, q._leaves)
        if q._whole.format.version != version and not q._holds_weights():
            raise ValueError(
                f"{op}: {q} holds no weights, but other leaves or only some of them, as an "
                "optimizer's state does. Convert the whole model, and derive this tree from it."
            )
        if key not in done:
            done[key] = q, q._converted(op, version)
        first, new = done[key]
        if first._whole == q._whole:
            return new
        return new._with(dataclasses.replace(q._whole, format=new._whole.format))

    def is_model(node: Any) -> bool:
        """Such a model is no pytree, or would lose its ties by being flattened."""
        nnx, keras = sys.modules.get("flax.nnx"), sys.modules.get("keras")
        kinds = ((nnx.Pytree, nnx.Variable) if nnx else ()) + ((keras.Layer,) if keras else ())
        return isinstance(node, kinds)

    def visit(node: Any) -> Any:
        if isinstance(node, QuantizedWeights):
            return converted(node)
        if not is_model(node):
            return node
        if "flax.nnx" in sys.modules:
            from jax_biasfc._frameworks.nnx import named as nnx_named

            if nnx_named.owns(node):
                return nnx_named.mapped(node, walk)
        model = named.of_tree(op, node)
        return model.rebuild(walk(model.leaves))

    def walk(node: Any) -> Any:
        return jax.tree.map(
            visit, node, is_leaf=lambda n: isinstance(n, QuantizedWeights) or is_model(n)
        )

    found = [q for q in named.of_tree(op, tree).leaves.values() if isinstance(q, QuantizedWeights)]
    return tree if all(q._whole.format.version == version for q in found) else walk(tree)

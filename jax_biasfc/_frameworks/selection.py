"""Decides which of a model's arrays its swapped layers can hold quantized."""

import collections
from collections.abc import Collection, Sequence

from jax_biasfc._formats.weights import QuantizedWeights
from jax_biasfc._frameworks.weight_paths import WeightPath
from jax_biasfc._quantizer.leaves import Leaf
from jax_biasfc._quantizer.uses import LeafUsage


def select(
    op: str, uses: Sequence[WeightPath], excluded: Collection[str]
) -> tuple[dict[int, Leaf], dict[str, str]]:
    """By key, the arrays whose paths all agree on a layout. By path, why other matrices cannot."""
    tied = collections.defaultdict(list)
    for use in uses:
        tied[use.key].append(use)
    chosen: dict[int, Leaf] = {}
    reasons: dict[str, str] = {}
    for key, group in tied.items():
        if any(use.full_path in excluded for use in group):
            continue
        first = next((use for use in group if use.matrix), None)
        if first is None:
            reasons.update([(use.full_path, use.reason) for use in group if use.reason][:1])
        elif other := next((use for use in group if use.matrix != first.matrix), None):
            reasons[first.full_path] = other.reason or f"it is tied to {other.full_path!r}"
        elif isinstance(first.weights, QuantizedWeights):
            raise ValueError(f"{op}: {first.path!r} is already quantized; exclude it")
        else:
            chosen[key] = _as_its_layer_reads(first, any(use.is_embedding for use in group))
    return chosen, reasons


def _as_its_layer_reads(use: WeightPath, is_embedding: bool) -> Leaf:
    """What tracing would have learned."""
    assert use.matrix is not None
    (rank, split, transposed), shape = use.matrix, tuple(use.weights.shape)
    stack = len(shape) - rank
    summed = range(stack + split, len(shape)) if transposed else range(stack, stack + split)
    usage = LeafUsage(
        paths=(use.full_path,),
        shape=shape,
        summed=tuple(summed),
        stack=tuple(range(stack)),
        is_multiplied=True,  # An embedding may well be the output layer too.
        is_looked_up=is_embedding,
    )
    return Leaf(use.weights, usage)

"""Chooses each leaf's format, so that a budget of bits buys the least error."""

import heapq
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from jax_biasfc._formats import parts
from jax_biasfc._formats.format import Format
from jax_biasfc._formats.layout import Layout
from jax_biasfc._quantizer.calibration import Matrix
from jax_biasfc._quantizer.leaves import Leaf
from jax_biasfc._quantizer.moments import Metric

Choices = Mapping[Leaf, Sequence[Layout]]

_SAMPLED_OUTPUTS = 96
# On bell-shaped weights, a table leaves this part of the squared error of evenly spaced codes.
_TABLE_GAIN = 0.76


def allowed_bytes(op: str, budget: float, choices: Choices) -> int:
    weights = sum(leaf.size for leaf in choices)
    least = sum(min(map(leaf.nbytes, layouts)) for leaf, layouts in choices.items())
    if 8 * least / weights > budget:
        raise ValueError(
            f"{op}: bits_per_weight must be at least {math.ceil(800 * least / weights) / 100:.2f} "
            f"for these weights, with their scales and padding; got {budget}. The least possible "
            "is 4 bits for a product and 6 for a lookup table."
        )
    return max(math.floor(min(budget, 1e6) * weights / 8), least)


def _noise(rows: Any, importance: Any, form: Format) -> float:
    """The squared error in the outputs, if each weight's is spread evenly over one step."""
    k = rows.shape[1]
    size = min(form.group_size or k, k)
    padded = parts.round_up(k, size)
    largest = np.abs(parts.pad_to(rows, 1, padded)).reshape(len(rows), -1, size).max(2)
    weights = parts.pad_to(importance, 0, padded).reshape(-1, size).sum(1)
    gain = 1 if form.table is None else _TABLE_GAIN
    # Among few weights, the search finds a scale that fits them better than the usual one.
    search_gain = 1 - min(1 / math.sqrt(size), 0.5)
    return (
        gain * search_gain * float(np.square(largest).sum(0) @ weights) / 4 ** (form.bits - 1) / 12
    )


def expected_errors(choices: Choices, metrics: Iterable[tuple[Matrix, Metric]]) -> dict[Leaf, Any]:
    """For each of a leaf's choices, the squared error of its outputs over their squared size."""
    errors = {leaf: np.zeros(len(layouts)) for leaf, layouts in choices.items()}
    for (leaf, number), metric in metrics:
        rows = leaf.rows(number, leaf.sample(_SAMPLED_OUTPUTS))
        rows = np.where(np.isfinite(rows), rows, 0)
        if largest := np.abs(rows).max():
            rows /= largest
            noises = [_noise(rows, metric.importance, layout.format) for layout in choices[leaf]]
            errors[leaf] += np.array(noises) / metric.energy(rows) / leaf.count
    return errors


def spend(allowed: int, choices: Choices, costs: Mapping[Leaf, Any]) -> dict[Leaf, Layout]:
    """Starts from the smallest formats, and keeps buying what saves most cost for each byte."""
    leaves = list(choices)
    sizes = [[leaf.nbytes(layout) for layout in choices[leaf]] for leaf in leaves]
    chosen = [
        min(range(len(own)), key=lambda i: (own[i], costs[leaf][i]))
        for leaf, own in zip(leaves, sizes, strict=True)
    ]
    left = allowed - sum(own[i] for own, i in zip(sizes, chosen, strict=True))
    offers: list[tuple[float, int, int, int]] = []

    def offer(at: int) -> None:
        now, cost = chosen[at], costs[leaves[at]]
        for new, size in enumerate(sizes[at]):
            if size > sizes[at][now] and cost[new] < cost[now]:
                gain = (cost[now] - cost[new]) / (size - sizes[at][now])
                heapq.heappush(offers, (-gain, at, now, new))

    for at in range(len(leaves)):
        offer(at)
    while offers:
        _, at, old, new = heapq.heappop(offers)
        price = sizes[at][new] - sizes[at][old]
        if chosen[at] == old and price <= left:
            chosen[at], left = new, left - price
            offer(at)
    return {leaf: choices[leaf][i] for leaf, i in zip(leaves, chosen, strict=True)}

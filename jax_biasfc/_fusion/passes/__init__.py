"""The passes over a graph, in order. Each runs on the innermost functions first.

A pass is a function of one `Graph`. It reads `nodes` and `users()`, and calls `replace`.
"""

from collections.abc import Callable, Sequence

from jax_biasfc._fusion.graph import Graph
from jax_biasfc._fusion.passes import (
    attention,
    convolutions,
    fuse_slices,
    hoist,
    lower_ops,
    spare_views,
)

PASSES = (
    attention.run,
    convolutions.run,
    lower_ops.run,
    hoist.run,
    fuse_slices.run,
    spare_views.run,
)


def run(whole: Graph, passes: Sequence[Callable[[Graph], None]] = PASSES) -> None:
    for one in passes:
        for graph in whole.innermost_first():
            one(graph)
            graph.settle()

"""The passes that give convolutions and pooling to the kernels, in order."""

from jax_biasfc._fusion.graph import Graph
from jax_biasfc._fusion.passes.convolutions import channels_last, epilogues, lower, prologues


def run(graph: Graph) -> None:
    if lower.run(graph):
        for one in (channels_last.run, prologues.run, epilogues.run):
            graph.settle()
            one(graph)

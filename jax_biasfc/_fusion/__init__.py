"""Joins a program's products, and the work between them, into few custom calls.

It runs at lowering, after every transformation. `mark` gets it the function, `graph` flattens
that, `passes` improve the graph, and `partition` picks the chains by `cost`. Then `emit` runs the
graph: for each chain, `steps` orders the work and `encoding` makes the call.
"""

from jax_biasfc._fusion import reverse_mode as reverse_mode  # It registers its rules.

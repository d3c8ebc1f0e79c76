"""Orders a graph's work, so that elementwise operations make few trips through memory.

JAX writes a backward pass's factors in the forward pass, and an optimizer's update one operation at
a time for all parameters. Here a light node, which is elementwise in at most one large value that
the graph computes, waits for its first reader. A cheap one is computed again for later readers.
"""

import dataclasses
import itertools
from typing import NamedTuple

from jax_biasfc._fusion import cost, operations
from jax_biasfc._fusion.graph import Graph, Node, Users, Value
from jax_biasfc._fusion.roles import Role


class Placement(NamedTuple):
    work: list[Node]  # all but the views
    light: set[Node]


def readers_in(graph: Graph) -> Users:
    """The nodes that read each value, through any views."""
    found: Users = {value: [] for node in graph.nodes for value in node.results}
    for node in graph.nodes:
        for value in node.sources if node.role is not Role.VIEW else ():
            found.setdefault(value, []).append(node)
    for value in itertools.chain.from_iterable(result.sources for result in graph.results):
        found.setdefault(value, []).append(None)
    return found


def _is_elementwise(node: Node) -> bool:
    """So is a product with nothing to sum."""
    return node.role is Role.MAP or (node.role is Role.DOT and cost.Sizes.of(node.eqn).depth == 1)


def _light(work: list[Node], readers: Users) -> set[Node]:
    overwritten = {node.sources[0] for node in work if node.overwrites}
    leaves: dict[Node, set[Value]] = {}
    for node in work:
        if not _is_elementwise(node) or not overwritten.isdisjoint(node.sources):
            continue
        size, found = node.results[0].aval.size, set()
        for value in node.sources:
            if value.maker and 2 * value.aval.size > size:
                found |= leaves.get(value.maker, {value})
        # One that a larger operation broadcasts would cut that one's row program in two.
        later = [r for r in readers[node.results[0]] if r and r.role is Role.MAP]
        if len(found) <= 1 and all(r.results[0].aval.size <= size for r in later):
            leaves[node] = found
    return set(leaves)


def _is_cheap(node: Node) -> bool:
    return node.kind not in (*operations.FUNCTIONS, "div", "pow")


class _Placer:
    def __init__(self, graph: Graph) -> None:
        self.graph, self.readers = graph, readers_in(graph)
        self.work = [node for node in graph.nodes if node.role is not Role.VIEW]
        self.light = _light(self.work, self.readers)
        # Nodes are sorted by the place of the node that they wait for, and then by their own.
        self.keys = {node: (float(i), i) for i, node in enumerate(self.work)}
        self._products_before = list(itertools.accumulate(n.is_product for n in self.work))

    def _era(self, node: Node) -> int:
        return self._products_before[int(self.keys[node][0])]

    def _wait_for(self, node: Node, readers: list[Node]) -> None:
        self.keys[node] = min(self.keys[reader][0] for reader in readers), self.keys[node][1]

    def _compute_again(self, node: Node, readers: list[Node]) -> None:
        (old,), copy = node.results, dataclasses.replace(node)
        copy.results = [new := Value(old.aval, copy)]
        for reader in readers:
            reader.link(new if value is old else value for value in reader.operands)
            self.readers[old].remove(reader)
        for value in node.sources:
            self.readers[value].append(copy)
        self.readers[new], self.keys[copy] = list(readers), self.keys[node]
        self._wait_for(copy, readers)
        self.light.add(copy)
        self.graph.nodes.append(copy)

    def sink(self, node: Node) -> None:
        (value,) = node.results
        readers = sorted(filter(None, self.readers[value]), key=self.keys.__getitem__)
        if not readers:
            return
        self._wait_for(node, readers)
        # A value that anything but a row program reads is stored in any case.
        is_unstored = None not in self.readers[value] and all(
            reader.role is Role.MAP
            and all(v is value or value not in v.sources for v in reader.operands)
            for reader in readers
        )
        if is_unstored and _is_cheap(node) and not cost.is_small(value.aval.size):
            eras = [list(group) for _, group in itertools.groupby(readers, self._era)]
            for later in eras[1:]:
                self._compute_again(node, later)

    def raise_independent(self) -> None:
        """Small work that no product leads to comes first, where it cuts no row program in two."""
        early: set[Node | None] = {None}
        for node in self.work:
            is_plain = node.role in (Role.MAP, Role.REDUCE, Role.JOIN) or node.kind == "iota"
            if (
                is_plain
                and all(value.maker in early for value in node.sources)
                and cost.is_small(node.results[0].aval.size)
                and (node not in self.light or node.results[0].aval.size == 1)
            ):
                early.add(node)
                self.keys[node] = -1.0, self.keys[node][1]

    def raise_finished(self) -> None:
        """An update follows its gradient, which is then still in cache and need not be kept.

        It also follows the last use of the old values, whose memory it may take.
        """
        groups: dict[float, list[Node]] = {}
        for node, (place, _) in self.keys.items():
            groups.setdefault(place, []).append(node)
        for place, group in sorted(groups.items()):
            if place < 0 or not self.light.issuperset(group):
                continue
            others = []
            for value in {value for node in group for value in node.sources}:
                is_old = value.maker is None and value.aval.size == group[0].results[0].aval.size
                others += self.readers[value] if is_old and not value.is_literal else [value.maker]
            places = [self.keys[node][0] for node in set(others).difference(group) if node]
            ready = max(places, default=place)
            if ready < place:
                ready += (place - ready) / (2 * len(self.keys))
                self.keys |= {node: (ready, self.keys[node][1]) for node in group}


def placed(graph: Graph) -> Placement:
    placer = _Placer(graph)
    for node in reversed(placer.work):
        if node in placer.light:
            placer.sink(node)
    placer.raise_independent()
    placer.raise_finished()
    return Placement(sorted(placer.keys, key=placer.keys.__getitem__), placer.light)

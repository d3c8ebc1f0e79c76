"""Moves out of a loop the work that is the same at every step.

XLA would do that for its own equations, but not for a custom call, nor inside a chain.
"""

from collections.abc import Sequence

from jax_biasfc._fusion import cost
from jax_biasfc._fusion.graph import Graph, Node, Value, views_to
from jax_biasfc._fusion.roles import Role


class Outside:
    """The values of a loop's body that never change, as values of the graph around the loop."""

    def __init__(self, graph: Graph, loop: Node, body: Graph) -> None:
        assert loop.loop is not None
        self._graph, self._loop, self._body = graph, loop, body
        carried = zip(loop.loop.carried, loop.bodies[-1].results, strict=False)
        changing = {i for i, result in carried if result is not loop.bodies[-1].inputs[i]}
        pairs = enumerate(zip(body.inputs, loop.operands, strict=True))
        self._values = dict(pair for i, pair in pairs if i not in (*changing, *loop.loop.sliced))

    def has(self, value: Value) -> bool:
        return all(s in self._values or s.constant is not None for s in value.sources)

    def of(self, value: Value) -> Value:
        for view in views_to(value, self._values.__contains__):
            self.move(view)
        return self._values.get(value, value)

    def move(self, node: Node) -> None:
        operands = list(map(self.of, node.operands))
        results = self._graph.add(node.eqn, operands, self._loop, node.origins)
        self._values.update(zip(node.results, results, strict=True))

    def pass_in(self, value: Value, aval: object = None) -> Value:
        """Makes an outer value one more operand of the loop, and returns it as the body has it."""
        self._loop.operands.append(value)
        for body in self._loop.bodies:
            body.inputs.append(Value(aval or value.aval))
        return self._body.inputs[-1]


def _bytes(values: Sequence[Value]) -> int:
    return sum(value.nbytes for value in values)


def _hoist(graph: Graph, loop: Node, body: Graph) -> None:
    outside, moved = Outside(graph, loop, body), set[Node]()
    for node in body.nodes:
        if node.role is Role.VIEW or node.bodies or not all(map(outside.has, node.operands)):
            continue
        if node.is_product or cost.is_worth_storing(_bytes(node.results), _bytes(node.sources)):
            outside.move(node)
            moved.add(node)
            body.is_improved |= node.role is Role.CALL
    staying = [node for node in body.nodes if node not in moved and node.role is not Role.VIEW]
    read = [*(v for node in staying for v in node.sources), *body.results]
    needed = dict.fromkeys(s for value in read for s in value.sources if s.maker in moved)
    body.redirect((value, outside.pass_in(outside.of(value))) for value in needed)
    body.settle()


def run(graph: Graph) -> None:
    loops = [node for node in graph.nodes if node.loop]
    for node in loops:
        for body in node.bodies:
            _hoist(graph, node, body)
    graph.settle(always=bool(loops))

"""Shows the body of a loop or a call how its masks were made, outside it.

A model builds its mask once for all the layers that it scans. JAX also moves out of a scan that it
differentiates whatever does not change, even a constant that is broadcast to the scores' shape.
"""

from collections.abc import Callable

from jax_biasfc._fusion.graph import Graph, Node, Value

_DEEPEST = 40


class Enclosing:
    def __init__(self, body: Graph, is_cheap: Callable[[Node], bool]) -> None:
        """`is_cheap` tells the nodes that may be computed again inside."""
        self._body, self._is_cheap = body, is_cheap
        self._outside: dict[Value, Value] = {}  # for each input that never changes
        self._inside: dict[Value, Value] = {}
        self._needs: dict[Value, int] = {}
        if body.holder:
            graph, node = body.holder
            self._next = Enclosing(graph, is_cheap)
            changing = [*node.loop.carried, *node.loop.sliced] if node.loop else []
            pairs = enumerate(zip(body.inputs, node.operands[node.kind == "cond" :], strict=True))
            self._outside = dict(pair for i, pair in pairs if i not in changing)

    def remade(self, value: Value) -> Value | None:
        """For an input that was made from less: the same, made inside. Unused, that stays dead."""
        outer = self._outside.get(value)
        return self._copy(outer) if outer and self._is_spread(outer) else None

    def _source(self, outer: Value) -> Value:
        assert self._body.holder is not None
        outer = self._body.holder[0].current(outer)
        return self._next.remade(outer) or outer

    def _need(self, outer: Value, depth: int = 0) -> int:
        """How many entries must be passed in to have it."""
        if (outer := self._source(outer)) not in self._needs:
            need = 0 if outer.is_literal else outer.aval.size
            if outer.maker and self._is_cheap(outer.maker) and depth < _DEEPEST:
                need = min(need, sum(self._need(v, depth + 1) for v in outer.maker.operands))
            self._needs[outer] = need
        return self._needs[outer]

    def _is_spread(self, outer: Value) -> bool:
        return bool(self._need(outer) < outer.aval.size)

    def _copy(self, outer: Value) -> Value:
        assert self._body.holder is not None
        if (outer := self._source(outer)) in self._inside:
            return self._inside[outer]
        if outer.is_literal:
            return self._body.constant(outer.constant, outer.aval)
        if outer.maker and self._is_spread(outer):
            operands = list(map(self._copy, outer.maker.operands))
            results = self._body.add(outer.maker.eqn, operands)
            self._inside.update(zip(outer.maker.results, results, strict=True))
        else:
            _, node = self._body.holder
            node.link([*node.operands, outer])
            for body in node.bodies:
                body.inputs.append(Value(outer.aval))
            self._inside[outer] = self._body.inputs[-1]
        return self._inside[outer]

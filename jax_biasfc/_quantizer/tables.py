"""Tells embeddings from the other tables that a function looks rows up in.

An embedding's rows reach a product through sums, scales and norms, so a small relative error in
them stays small. A mask or a table of angles meets `exp`, `sin` or a comparison first, where it
does not. A table of sines and cosines only scales other values.
"""

import dataclasses
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

from jax.extend.core import JaxprEqn, Literal

from jax_biasfc._base import call_eqns, equations, jax_compat
from jax_biasfc._primitive.product import dots_saveable

_CALLS = frozenset(
    {"jit", "scan", "while", "cond", "checkpoint", "custom_jvp", "custom_vjp", "shard_map"}
    | {"closed_call", "custom_vmap_call"}
)
# These move, add or scale their operands.
_LINEAR = frozenset(
    {"add", "add_any", "sub", "neg", "mul", "div", "reduce_sum", "cumsum", "select_n"}
    | {"reduce_window_sum"}
    | {"gather", "slice", "dynamic_slice", "dynamic_update_slice", "scatter", "scatter-add"}
    | {"reshape", "transpose", "squeeze", "broadcast_in_dim", "rev", "pad", "tile", "split"}
    | {"concatenate", "stack", "unstack", "convert_element_type", "reduce_precision", "copy"}
    | {"name", "stop_gradient", "optimization_barrier", "new_ref", "get", "swap", "freeze"}
    | {"device_put", "sharding_constraint", "reshard", "pvary", "psum", "psum_invariant"}
    | {"all_gather", "all_to_all", "reduce_scatter", "ppermute"}
)
# The operands that hold values. The others only choose among those, however they were computed.
_VALUES = {"gather": slice(1), "dynamic_slice": slice(1), "select_n": slice(1, None)}
# Activations and pooling, which a model may apply to its embeddings. They magnify no error. After a
# sum with activations they may stand in for a softmax, except for the `tanh` of a recurrence.
_GENTLE = frozenset({"max", "min", "clamp", "reduce_max", "reduce_window_max", "tanh", "logistic"})
_SENSITIVE = frozenset(
    {"exp", "exp2", "expm1", "log", "sin", "cos", "tan", "complex", "floor", "round", "rem"}
    | {"eq", "ne", "lt", "le", "gt", "ge"}
)


class _Flow(NamedTuple):
    """What a value was computed from."""

    tables: frozenset[int] = frozenset()  # those whose entries it holds, as terms of sums
    has_activations: bool = False  # whether it depends on a product, or on a float input


def _joined(flows: Sequence[_Flow]) -> _Flow:
    tables = frozenset[int]().union(*(flow.tables for flow in flows))
    return _Flow(tables, any(flow.has_activations for flow in flows))


@dataclasses.dataclass
class _Follower:
    gathered: Collection[int]
    multiplied: set[int] = dataclasses.field(default_factory=set)
    # Those that met a sensitive operation by themselves, and those that did so in any sum.
    sensitive: set[int] = dataclasses.field(default_factory=set)
    sensitive_in_sums: set[int] = dataclasses.field(default_factory=set)

    def through(self, function: Any, operands: Sequence[_Flow]) -> list[_Flow]:
        """The flows of its results. Its arguments are the last of `operands`."""
        jaxpr = jax_compat.opened(function)[0]
        known = dict(zip(reversed(jaxpr.invars), reversed(operands), strict=False))

        def read(atoms: Sequence[Any]) -> list[_Flow]:
            return [_Flow() if isinstance(a, Literal) else known.get(a, _Flow()) for a in atoms]

        for eqn in jaxpr.eqns:
            known.update(zip(eqn.outvars, self._results(eqn, read(eqn.invars)), strict=True))
        return read(jaxpr.outvars)

    def _results(self, eqn: JaxprEqn, operands: list[_Flow]) -> list[_Flow]:
        kind, count = jax_compat.kind(eqn), len(eqn.outvars)
        if kind in _CALLS:
            return self._inside(eqn, operands)
        if kind == "mul":
            operands = [self._unless_scale(eqn, operands, side) for side in (0, 1)]
        elif kind == "div":  # A divisor's small entries would make its error large.
            operands[1] = _Flow(has_activations=operands[1].has_activations)
        operands = operands[_VALUES.get(kind, slice(None))]
        flow = _joined(operands)
        avals = [atom.aval for atom in eqn.invars]
        if kind == "ragged_dot" or dots_saveable(eqn.primitive, *avals, **eqn.params):
            self.multiplied |= flow.tables
            return [_Flow(has_activations=True)] * count
        # Our primitives that are no products add a bias, look rows up, or mark results.
        if kind in _LINEAR or kind.startswith("jax_biasfc"):
            return operands if len(operands) == count else [flow] * count
        if kind in _GENTLE and (kind == "tanh" or not flow.has_activations):
            return [flow] * count
        if kind in _SENSITIVE:
            self.sensitive_in_sums |= flow.tables
            self.sensitive.update(*(each.tables for each in operands if not each.has_activations))
        return [_Flow(has_activations=flow.has_activations)] * count

    def _unless_scale(self, mul: JaxprEqn, operands: list[_Flow], side: int) -> _Flow:
        """One factor, without the tables that it holds if those only scale the other factor."""
        own, other = operands[side], operands[1 - side]
        mine, theirs = (equations.avals_of(mul)[i] for i in (side, 1 - side))
        if mul.invars[0] is mul.invars[1]:  # A square only measures the rows, as in a norm.
            return _Flow(has_activations=own.has_activations)
        is_vector = theirs.shape[-1:] not in ((), (1,))
        if own.has_activations or own.tables == other.tables or not is_vector:
            return own
        is_lesser = mine.size < theirs.size or own.tables.isdisjoint(self.gathered)
        scales_rows = is_lesser and not other.tables.isdisjoint(self.gathered)
        return _Flow() if other.has_activations or scales_rows else own

    def _inside(self, eqn: JaxprEqn, operands: list[_Flow]) -> list[_Flow]:
        kind, functions = jax_compat.kind(eqn), jax_compat.functions(eqn)
        if kind == "cond":
            branches = [self.through(branch, operands) for branch in functions]
            return [_joined(flows) for flows in zip(*branches, strict=True)]
        carried: Sequence[int] = ()
        if kind == "while":
            functions = [call_eqns.while_loop(eqn).body]
            carried = range(len(operands) - len(eqn.outvars), len(operands))
        elif kind == "scan":
            carried = jax_compat.scan(eqn).carried
        while True:  # What one step of a loop puts into its carry, the next one may use.
            results, before = self.through(functions[0], operands), list(operands)
            for result, i in zip(results, carried, strict=False):
                operands[i] = _joined([operands[i], result])
            if operands == before:
                return [*(operands[i] for i in carried), *results[len(carried) :]]


def embeddings(
    function: Any, tables: Mapping[int, bool], float_inputs: Collection[int]
) -> set[int]:
    """Which of `tables` are embeddings. All are given by their positions among the arguments.

    `tables` says of each whether single rows are picked from it, and not only runs of them. Such
    rows may also be the function's result, as those of a model that is only an embedding are.
    """
    follower = _Follower({i for i, is_gathered in tables.items() if is_gathered})
    positions = range(len(jax_compat.opened(function)[0].invars))
    flows = [_Flow(frozenset([i] * (i in tables)), i in float_inputs) for i in positions]
    returned = _joined(follower.through(function, flows)).tables - follower.sensitive_in_sums
    return (follower.multiplied | returned.intersection(follower.gathered)) - follower.sensitive

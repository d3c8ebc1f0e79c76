"""Joins padding and a gate to the call that reads their result."""

import dataclasses
import math

from jax_biasfc._base import dtypes, window_eqns
from jax_biasfc._fusion.graph import Graph, Node, Value
from jax_biasfc._fusion.passes.convolutions import calls, lower
from jax_biasfc._fusion.passes.convolutions.calls import Call


def _spatial_padding(pad: Node | None) -> tuple[list[tuple[int, int, int]], float] | None:
    """What it adds along each spatial axis of an image, and with which number."""
    if pad is None or pad.kind != "pad" or pad.results[0].aval.dtype != dtypes.FLOAT32:
        return None
    amounts, fill = window_eqns.paddings(pad.eqn), calls.number(pad.operands[1])
    if fill is None or math.isnan(fill) or len(amounts) < 3 or any((*amounts[0], *amounts[-1])):
        return None
    is_plain = pad.operands[0].aval.size and min(map(min, amounts)) >= 0
    return (amounts[1:-1], fill) if is_plain else None


def _with_padding(call: Call, operands: dict[str, Value]) -> Call:
    x = operands["x"]
    if x.maker is None or (found := _spatial_padding(x.maker)) is None:
        return call
    amounts, fill = found
    is_max = call.target == "max_pool"
    if is_max:  # It has one number for all its padding.
        sizes = zip(call.windows, x.aval.shape[1:-1], call.shape[1:-1], strict=True)
        pads = any(own.padding > 0 or own.overhang(old, new) > 0 for own, old, new in sizes)
        has_fill = not pads or fill == dict(call.attributes)["padding"]
    else:
        has_fill = fill == 0
    windows = tuple(
        own._replace(padding=own.padding + low, input_dilation=gap + 1)
        for own, (low, _, gap) in zip(call.windows, amounts, strict=True)
    )
    if (
        not has_fill
        or any(own.input_dilation > 1 for own in call.windows)
        or (call.target != "convolution" and any(gap for *_, gap in amounts))
        or not lower.fit(windows)
    ):
        return call
    operands["x"] = x.maker.operands[0]
    call = dataclasses.replace(call, windows=windows)
    return call.changed(operands, padding=fill) if is_max else call


def _with_gate(call: Call, operands: dict[str, Value], is_only_user: bool) -> Call:
    """As in squeeze-and-excitation, each channel of each image has one factor."""
    x, shape = operands["x"], operands["x"].aval.shape
    if x.maker is None or x.maker.kind != "mul" or not is_only_user:
        return call
    for image, gate in (x.maker.operands, x.maker.operands[::-1]):
        factors = (shape[0], *(1 for _ in call.windows), shape[-1])
        if image.aval.shape == shape != factors == gate.aval.shape:
            operands |= {"x": image, "gate": gate}
            return call.changed(operands)
    return call


def run(graph: Graph) -> None:
    users = graph.users()
    for node in list(graph.nodes):
        target = calls.target_of(node)
        if target not in (*calls.CONVOLUTIONS, "weight_gradient", "max_pool"):
            continue
        before, operands = Call.of(node)
        is_only_user = len(users[operands["x"]]) == 1
        call = _with_padding(before, operands)
        if target in calls.CONVOLUTIONS and not dict(call.attributes).get("quantize_x"):
            call = _with_gate(call, operands, is_only_user and len(users[operands["x"]]) == 1)
        if call is not before:
            call.replace(graph, node, node.results[0], operands)

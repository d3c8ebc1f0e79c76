"""`nn.LSTM` and `nn.GRU`, with the weights of the other libraries' cells."""

from typing import Any

import torch
from torch import nn
from torch.nn.functional import mse_loss

from .common import Call, epoch, inference, linear, training


def _layer(make: Any, inputs: Any, hidden: Any, input_bias: Any, hidden_bias: Any) -> Any:
    layer = make(inputs.shape[1], hidden.shape[1], batch_first=True, dtype=inputs.dtype)
    arrays = inputs, hidden, input_bias, hidden_bias
    layer.load_state_dict(dict(zip(layer.state_dict(), arrays, strict=True)))
    return layer


def _lstm(inputs: Any, hidden: Any, bias: Any) -> Any:
    """PyTorch's has a second bias, which stays zero, or else the sum would learn twice as fast."""
    layer = _layer(nn.LSTM, inputs, hidden, bias, torch.zeros_like(bias))
    layer.bias_hh_l0.requires_grad_(False)
    return layer


def _gru(inputs: Any, hidden: Any, bias: Any, candidate_bias: Any) -> Any:
    """Of its second bias, the other libraries have only the last third."""
    zeros, ones = torch.zeros(2 * len(candidate_bias)), torch.ones_like(candidate_bias)
    layer = _layer(nn.GRU, inputs, hidden, bias, torch.cat([zeros, candidate_bias]))
    learns = torch.cat([zeros, ones])
    layer.bias_hh_l0.register_hook(lambda gradient: gradient * learns)
    return layer


def _from_linen(cell: str, params: Any) -> tuple[Any, Any]:
    gates = {"lstm": "ifgo", "gru": "rzn"}[cell]

    def joined(side: str, name: str) -> Any:
        return torch.cat([params["cell"][side + gate][name].t() for gate in gates])

    weights = joined("i", "kernel"), joined("h", "kernel")
    if cell == "lstm":
        layer = _lstm(*weights, joined("h", "bias"))
    else:
        layer = _gru(*weights, joined("i", "bias"), params["cell"]["hn"]["bias"])
    return layer, linear(params["head"]["kernel"], params["head"]["bias"])


def run(cell: str, params: Any, x: Any) -> Call:
    layer, head = _from_linen(cell, params)
    return inference(lambda: head(layer(x)[0]))


def train(cell: str, params: Any, x: Any, y: Any) -> Call:
    layer, head = _from_linen(cell, params)
    parameters = [*layer.parameters(), *head.parameters()]
    return training(parameters, lambda: mse_loss(head(layer(x)[0]), y))


def last_state(arrays: Any, x: Any) -> Call:
    layer = _gru(*arrays)
    return inference(lambda: layer(x)[1][0])


def fit(arrays: Any, x: Any, y: Any, rows: int) -> Call:
    inputs, hidden, bias, *last = arrays
    layer, head = _lstm(inputs.T, hidden.T, bias), linear(*last)
    parameters = [*layer.parameters(), *head.parameters()]
    step = training(parameters, lambda x, y: mse_loss(head(layer(x)[0][:, -1]), y))
    return epoch(step, x, y, rows)

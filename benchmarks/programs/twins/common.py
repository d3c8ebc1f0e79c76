"""What the twins share."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import nn

from ..work import LEARNING_RATE

Call = Callable[[], Any]


def linear(weights: Any, bias: Any) -> Any:
    """The layer `x @ weights + bias`."""
    layer = nn.Linear(*weights.shape, device="meta")
    layer.weight, layer.bias = nn.Parameter(weights.T.contiguous()), nn.Parameter(bias)
    return layer


def mlp(layers: Any, activation: Any = nn.ReLU) -> Any:
    return nn.Sequential(*[m for layer in layers for m in (linear(*layer), activation())][:-1])


def stacked_mlp(layers: Any, x: Any, activation: Any = torch.relu) -> Any:
    """Many MLPs at once, on `x` of shape `[members, rows, inputs]`."""
    *hidden, (w, b) = layers
    for hidden_w, hidden_b in hidden:
        x = activation(torch.baddbmm(hidden_b[:, None], x, hidden_w))
    return torch.baddbmm(b[:, None], x, w)


def inference(call: Call) -> Call:
    return torch.inference_mode()(call)


def training(
    parameters: Iterable[Any], loss: Callable[..., Any], dtype: str = "float32"
) -> Callable[..., Any]:
    """A step of Adam, in its fused form, which is the fastest on a CPU."""
    optimizer = torch.optim.Adam(parameters, LEARNING_RATE, fused=True)
    if dtype == "bfloat16":
        loss = torch.autocast("cpu", torch.bfloat16)(loss)

    def step(*batch: Any) -> Any:
        optimizer.zero_grad()
        value = loss(*batch)
        value.backward()
        optimizer.step()
        return value.detach()

    return step


def epoch(step: Callable[..., Any], x: Any, y: Any, rows: int) -> Call:
    batches = list(zip(x.split(rows), y.split(rows), strict=True))
    return lambda: sum(step(*batch) for batch in batches) / len(batches)

"""The convolutional networks, in whichever of PyTorch's two layouts is faster."""

from typing import Any

import torch
from torch import nn

from ...timing import clock
from .common import Call, epoch, linear, training

TRIAL_CALLS = 3


def _convolution(layer: Any, stride: int = 1, groups: int = 1) -> list[Any]:
    taps, _, inputs, outputs = layer["kernel"].shape
    made = nn.Conv2d(inputs * groups, outputs, taps, stride, taps // 2, groups=groups)
    made.load_state_dict({"weight": layer["kernel"].permute(3, 2, 0, 1), "bias": layer["bias"]})
    return [made, nn.ReLU(inplace=True)]


def _model(params: Any) -> Any:
    if "own0" in params:
        layers = _convolution(params["conv0"])
        for i in range(3):
            inputs, outputs = params[f"mix{i}"]["kernel"].shape[2:]
            layers += _convolution(params[f"own{i}"], 2 - (inputs == outputs), inputs)
            layers += _convolution(params[f"mix{i}"])
    else:
        layers = [m for i in range(3) for m in (*_convolution(params[f"conv{i}"]), nn.MaxPool2d(2))]
    head = linear(params["head"]["kernel"].clone(), params["head"]["bias"].clone())
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), head)


def train(params: Any, x: Any, y: Any) -> Call:
    def in_layout(layout: Any) -> Call:
        model = _model(params).to(memory_format=layout)
        step = training(model.parameters(), lambda x, y: nn.functional.cross_entropy(model(x), y))
        images = x.flatten(0, 1).permute(0, 3, 1, 2).contiguous(memory_format=layout)
        return epoch(step, images, y.flatten(), x.shape[1])

    def seconds(layout: Any) -> float:
        return min(map(clock, [in_layout(layout)] * TRIAL_CALLS))

    return in_layout(min((torch.contiguous_format, torch.channels_last), key=seconds))

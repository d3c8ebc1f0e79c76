"""Loops that PyTorch has no layer for, and so runs from Python."""

from typing import Any

import torch
from torch import nn

from .common import Call, inference, mlp, stacked_mlp


def _episode(policy: Any, effect: Any, state: Any, steps: int) -> Any:
    states = []
    for _ in range(steps):
        state = torch.addmm(state, policy(state).tanh(), effect, beta=0.9, alpha=0.1)
        states.append(state)
    return -torch.stack(states).square().sum((0, 2))


def rollout(args: Any, steps: int) -> Call:
    layers, effect, start = args
    policy = mlp(layers, nn.Tanh)
    return inference(lambda: _episode(policy, effect, start, steps))


def many_policies(args: Any, steps: int) -> Call:
    layers, effect, start = args

    def policy(state: Any) -> Any:
        return stacked_mlp(layers, state[:, None], torch.tanh)[:, 0]

    return inference(lambda: _episode(policy, effect, start, steps))


def two_layers(args: Any, steps: int) -> Call:
    layers, start = args
    model = mlp(layers, nn.Tanh)

    def run() -> Any:
        h = start
        for _ in range(steps):
            h = model(h).tanh()
        return h

    return inference(run)


def leapfrog(args: Any, steps: int, size: float) -> Call:
    x, labels, start = args

    def gradient(w: Any) -> Any:
        w = w.detach().requires_grad_()
        error = nn.functional.binary_cross_entropy_with_logits(x @ w, labels, reduction="sum")
        return torch.autograd.grad(error + 0.5 * (w @ w), w)[0]

    def run() -> Any:
        w, momentum = start, torch.ones_like(start)
        for _ in range(steps):
            w = w.add(momentum, alpha=size / 2)
            momentum = momentum.sub(gradient(w), alpha=size)
            w = w.add(momentum, alpha=size / 2)
        return w

    return run

"""MLPs, alone and in ensembles."""

import itertools
from typing import Any

import torch
from torch import nn
from torch.nn.functional import mse_loss

from .common import Call, epoch, inference, mlp, stacked_mlp, training


def run(layers: Any, x: Any) -> Call:
    model = mlp(layers)
    return inference(lambda: model(x))


def ensemble(args: Any) -> Call:
    layers, x = args
    return inference(lambda: stacked_mlp(layers, x.expand(len(layers[0][0]), -1, -1)).mean(0))


def reduced_products(args: Any) -> Call:
    weights, x = args
    return inference(lambda: sum((x @ w).amax(-1) for w in weights))


def train(layers: Any, x: Any, y: Any, dtype: str = "float32") -> Call:
    model = mlp(layers)
    return training(model.parameters(), lambda: mse_loss(model(x), y), dtype)


def fit(layers: Any, x: Any, y: Any, rows: int) -> Call:
    model = mlp(layers)
    return epoch(training(model.parameters(), lambda x, y: mse_loss(model(x), y)), x, y, rows)


def descend(args: Any, rates: list[float]) -> Call:
    layers, x, y = args
    model, schedule = mlp(layers), itertools.cycle(rates)
    optimizer = torch.optim.SGD(model.parameters(), fused=True)

    def step() -> Any:
        optimizer.param_groups[0]["lr"] = next(schedule)
        optimizer.zero_grad()
        loss = mse_loss(model(x), y)
        loss.backward()
        optimizer.step()
        return loss.detach()

    return step


def train_ensemble(layers: Any, x: Any, y: Any) -> Call:
    x, y = (a.expand(len(layers[0][0]), -1, -1) for a in (x, y))
    parameters = [array.requires_grad_() for layer in layers for array in layer]
    return training(parameters, lambda: mse_loss(stacked_mlp(layers, x), y))


def train_pinn(layers: Any, points: Any, viscosity: float) -> Call:
    model = mlp(layers, nn.Tanh)

    def loss() -> Any:
        at = points.detach().requires_grad_()
        u = model(at)[:, 0]
        u_x, u_t = torch.autograd.grad(u.sum(), at, create_graph=True)[0].T
        u_xx = torch.autograd.grad(u_x.sum(), at, create_graph=True)[0][:, 0]
        return (u_t + u * u_x - viscosity * u_xx).square().mean()

    return training(model.parameters(), loss)

"""A small U-Net from the layers of Equinox, which have their channels first, and of PyTorch."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import torch

WIDTHS, CLASSES = (32, 64, 128, 256), 2


def _layers(nn: Any, **options: Any) -> list[Any]:
    """Both libraries name these layers and their arguments alike."""

    def pair(inputs: int, outputs: int) -> list[Any]:
        return [nn.Conv2d(n, outputs, 3, padding=1, **options) for n in (inputs, outputs)]

    layers = [layer for sizes in zip((3, *WIDTHS), WIDTHS, strict=False) for layer in pair(*sizes)]
    for width in WIDTHS[-2::-1]:
        layers += [nn.ConvTranspose2d(2 * width, width, 2, 2, **options), *pair(2 * width, width)]
    return [*layers, nn.Conv2d(WIDTHS[0], CLASSES, 1, **options)]


def _forward(layers: Any, x: Any, relu: Any, pool: Any, join: Any) -> Any:
    remaining, skipped = iter(layers), []

    def pair(x: Any) -> Any:
        x = relu(next(remaining)(x))
        return relu(next(remaining)(x))

    for _ in WIDTHS[:-1]:
        skipped.append(pair(x))
        x = pool(skipped[-1])
    x = pair(x)
    while skipped:
        x = pair(join([skipped.pop(), next(remaining)(x)], -3))
    return next(remaining)(x)


class Peer(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.layers = torch.nn.ModuleList(_layers(torch.nn))

    def forward(self, x: Any) -> Any:
        return _forward(self.layers, x, torch.relu, torch.nn.MaxPool2d(2), torch.cat)


def in_both_libraries() -> tuple[Any, Any, Any]:
    """The function, its parameters, and PyTorch's model."""
    peer = Peer()

    def filled(layer: Any, other: Any) -> Any:
        w, b = other.weight.detach().numpy(), other.bias.detach().numpy()
        w = np.flip(w, (2, 3)).swapaxes(0, 1) if other.transposed else w
        return eqx.tree_at(lambda own: (own.weight, own.bias), layer, (w, b[:, None, None]))

    def fun(layers: Any, x: Any) -> Any:
        steps = jax.nn.relu, eqx.nn.MaxPool2d(2, 2), jnp.concatenate
        return jax.vmap(lambda image: _forward(layers, image, *steps))(x)

    abstract = eqx.filter_eval_shape(_layers, eqx.nn, key=jax.random.key(0))
    return fun, list(map(filled, abstract, peer.layers)), peer

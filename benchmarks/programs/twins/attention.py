"""Attention and transformers, through `scaled_dot_product_attention`."""

import itertools
from typing import Any

import torch
from torch import nn
from torch.nn import functional

from .common import Call, inference, linear, training


def _split(x: Any, heads: int) -> Any:
    """From `[batch, tokens, width]`, where the batch may be left out, to heads before tokens."""
    return x.view(-1, x.shape[-2], heads, x.shape[-1] // heads).transpose(1, 2)


def _attend(q: Any, k: Any, v: Any, heads: int, causal: bool = False) -> Any:
    parts = (_split(a, heads) for a in (q, k, v))
    mixed = functional.scaled_dot_product_attention(*parts, is_causal=causal)
    return mixed.transpose(1, 2).reshape(q.shape)


def cross_attention(args: Any, steps: int, heads: int) -> Call:
    (wq, wk, wv, wo), encoded, start = args

    def decode() -> Any:
        keys, values, states = encoded @ wk, encoded @ wv, [start]
        for _ in range(steps):
            h = states[-1]
            states.append(torch.addmm(h, _attend(h @ wq, keys, values, heads), wo).tanh())
        return torch.cat(states[1:])

    return inference(decode)


def cached_step(args: Any, positions: list[int], heads: int) -> Call:
    (keys, values), (wq, wk, wv, wo), h = args
    endless = itertools.cycle(positions)

    def step() -> Any:
        at = next(endless)
        keys[at], values[at] = h[0] @ wk, h[0] @ wv
        return torch.addmm(h, _attend(h @ wq, keys[: at + 1], values[: at + 1], heads), wo)

    return inference(step)


def causal(args: Any, heads: int) -> Call:
    def run() -> Any:
        layers, h = args
        for wq, wk, wv, wo in layers:
            h = torch.addmm(h, _attend(h @ wq, h @ wk, h @ wv, heads, causal=True), wo)
        return h

    return inference(run)


def _norm(params: Any) -> Any:
    norm = nn.LayerNorm(len(params["scale"]), eps=1e-6)
    norm.load_state_dict({"weight": params["scale"], "bias": params["bias"]})
    return norm


def _dense(params: Any) -> Any:
    return linear(params["kernel"], params["bias"])


class Block(nn.Module):
    def __init__(self, params: Any) -> None:
        super().__init__()
        *parts, out = (params["attention"][name] for name in ("query", "key", "value", "out"))
        self.heads = len(out["kernel"])
        self.qkv = linear(
            torch.cat([part["kernel"].flatten(1) for part in parts], 1),
            torch.cat([part["bias"].flatten() for part in parts]),
        )
        self.out = linear(out["kernel"].flatten(0, 1), out["bias"])
        self.norm1, self.norm2 = _norm(params["norm1"]), _norm(params["norm2"])
        self.up, self.down = _dense(params["up"]), _dense(params["down"])

    def forward(self, h: Any) -> Any:
        q, k, v = self.qkv(self.norm1(h)).chunk(3, -1)
        h = h + self.out(_attend(q, k, v, self.heads, causal=True))
        return h + self.down(functional.gelu(self.up(self.norm2(h)), approximate="tanh"))


class Transformer(nn.Module):
    def __init__(self, params: Any) -> None:
        super().__init__()
        self.tokens = nn.Embedding.from_pretrained(params["tokens"]["embedding"], freeze=False)
        self.positions = nn.Parameter(params["positions"])
        blocks = [Block(block) for name, block in params.items() if name.startswith("block")]
        self.layers = nn.Sequential(*blocks, _norm(params["norm"]), _dense(params["head"]))

    def forward(self, tokens: Any) -> Any:
        return self.layers(self.tokens(tokens) + self.positions)


def transformer(params: Any, x: Any) -> Call:
    model = Transformer(params)
    return inference(lambda: model(x))


def train_transformer(params: Any, x: Any, y: Any, dtype: str) -> Call:
    model = Transformer(params)

    def loss() -> Any:
        return functional.cross_entropy(model(x).flatten(0, 1), y.flatten())

    return training(model.parameters(), loss, dtype)

"""Classify pictures with a ResNet, with its weights in float32, int8 or int4.

    pip install '.[resnet]'
    python examples/resnet.py --weights int8 picture.jpg

The model is plain JAX, with its channels first as PyTorch stored it. `prepare` holds the lines
that speed it up and shrink it.
"""

import argparse
import json
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax import Array, lax
from PIL import Image, ImageOps

import jax_biasfc as bfc

Params = dict[str, Any]

FILES = ("config.json", "model.safetensors")
SIDE, SHORT_SIDE = 224, 256
MEAN, DEVIATION = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)  # of ImageNet's colours
FORMATS: dict[str, dict[str, Any] | None] = {
    "float32": None,
    "int8": {"bits": 8, "quantize_activations": True},
    "int4": {"bits": 4, "quantize_activations": True},
}


def load(model: str = "microsoft/resnet-50") -> tuple[Params, dict[str, str]]:
    """The weights and the classes' names, from a folder or else from the Hugging Face hub."""
    folder = Path(model)
    if not folder.is_dir():
        from huggingface_hub import snapshot_download

        folder = Path(snapshot_download(model, allow_patterns=list(FILES)))
    if missing := [name for name in FILES if not (folder / name).is_file()]:
        raise ValueError(f"{model} lacks {', '.join(missing)}")
    config = json.loads((folder / "config.json").read_text("utf-8"))
    variants = ("downsample_in_first_stage", "downsample_in_bottleneck")
    is_plain = config.get("hidden_act") == "relu" and not any(map(config.get, variants))
    if config.get("model_type") != "resnet" or not is_plain:
        raise ValueError(f"{model} holds no ResNet of the kind that microsoft/resnet-50 is")
    params: Params = {}
    for name, array in bfc.load(folder / "model.safetensors").items():
        *path, last = name.split(".")
        node = params
        for key in path:
            node = node.setdefault(key, {})
        node[last] = array
    return params, config["id2label"]


def numbered(children: Params) -> list[Params]:
    return [children[key] for key in sorted(children, key=int)]


def layer(params: Params, x: Array, stride: int = 1) -> Array:
    """A convolution and its batch norm."""
    w, norm = params["convolution"]["weight"], params["normalization"]
    padding = [(size // 2, size // 2) for size in w.shape[2:]]
    y = lax.conv_general_dilated(x, w, (stride, stride), padding)
    names = ("running_mean", "running_var", "weight", "bias")
    mean, variance, scale, bias = (norm[name].reshape(1, -1, 1, 1) for name in names)
    return (y - mean) * (scale * lax.rsqrt(variance + 1e-5)) + bias


def block(params: Params, x: Array, stride: int) -> Array:
    layers, y = numbered(params["layer"]), x
    strided = len(layers) - 2  # the first with a 3 x 3 window
    for i, one in enumerate(layers):
        y = layer(one, jax.nn.relu(y) if i else y, stride if i == strided else 1)
    return jax.nn.relu(y + (layer(params["shortcut"], x, stride) if "shortcut" in params else x))


def logits(params: Params, x: Array) -> Array:
    x = jax.nn.relu(layer(params["resnet"]["embedder"]["embedder"], x, 2))
    padding = [(0, 0), (0, 0), (1, 1), (1, 1)]
    x = lax.reduce_window(x, -np.inf, lax.max, (1, 1, 3, 3), (1, 1, 2, 2), padding)
    for i, stage in enumerate(numbered(params["resnet"]["encoder"]["stages"])):
        for j, one in enumerate(numbered(stage["layers"])):
            x = block(one, x, 2 if i and not j else 1)
    head = params["classifier"]["1"]
    return x.mean((2, 3)) @ head["weight"].T + head["bias"][None]


def pixels(path: str | Path) -> Any:
    """The middle of the picture, as `[3, SIDE, SIDE]`."""
    with Image.open(path) as picture:
        upright = ImageOps.exif_transpose(picture).convert("RGB")
    square = np.asarray(ImageOps.fit(upright, (SHORT_SIDE, SHORT_SIDE)))
    margin = (SHORT_SIDE - SIDE) // 2
    middle = square[margin:-margin, margin:-margin] / 255
    return ((middle - np.array(MEAN)) / DEVIATION).astype(np.float32).transpose(2, 0, 1)


def prepare(params: Params, weights: str, x: Any) -> tuple[Callable[..., Array], Params]:
    """The fast function, and its parameters in one of `FORMATS`."""
    if (options := FORMATS[weights]) is not None:
        params = bfc.quantize_params(logits, params, x, **options)
    return bfc.accelerate(logits, as_arrays=True), params


def main(words: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description="Classify pictures with a ResNet.")
    parser.add_argument("pictures", nargs="+", type=Path)
    parser.add_argument("--model", default="microsoft/resnet-50", help="a name or a folder")
    parser.add_argument("--weights", choices=FORMATS, default="float32")
    arguments = parser.parse_args(words)
    try:
        x = np.stack([pixels(path) for path in arguments.pictures])
        params, names = load(arguments.model)
    except (OSError, ValueError) as error:
        parser.error(str(error))
    classify, params = prepare(params, arguments.weights, x)
    chances = np.asarray(jax.nn.softmax(classify(params, x)))
    start = time.perf_counter()
    classify(params, x).block_until_ready()
    seconds = time.perf_counter() - start
    for path, row in zip(arguments.pictures, chances, strict=True):
        print(f"{path}:", "; ".join(f"{names[str(i)]} {row[i]:.0%}" for i in row.argsort()[:-4:-1]))
    megabytes = sum(leaf.nbytes for leaf in jax.tree.leaves(params)) / 1e6
    print(f"{megabytes:.1f} MB of weights, {1e3 * seconds / len(x):.1f} ms a picture")


if __name__ == "__main__":
    main()

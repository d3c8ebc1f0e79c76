"""Each model in JAX, with the same weights in PyTorch.

They need the packages in benchmarks/programs/requirements.txt.
"""

import os
from collections.abc import Callable
from functools import partial
from types import SimpleNamespace
from typing import Any, NamedTuple

import jax
import numpy as np

os.environ["KERAS_BACKEND"] = "jax"


class Model(NamedTuple):
    """`fun(params, x)` gives what `peer(x)` does, for an `x` with its channels first."""

    fun: Callable[..., Any]
    params: Any
    peer: Any
    shape: tuple[int, ...]  # of one example
    has_channels_last: bool = False  # whether `fun` wants them so


def _published(name: str, architecture: str) -> tuple[Any, Any, Any]:
    """The Flax model of `transformers` 4, its parameters, and its model in PyTorch."""
    import transformers
    from transformers.modeling_flax_pytorch_utils import convert_pytorch_state_dict_to_flax

    peer = getattr(transformers, architecture).from_pretrained(name)
    model = getattr(transformers, f"Flax{architecture}")(peer.config, _do_init=False)
    # The conversion reads only the names and shapes of the parameters that it replaces.
    shapes = SimpleNamespace(
        params=model.params_shape_tree, base_model_prefix=model.base_model_prefix
    )
    weights = peer.state_dict()
    if getattr(peer.config, "layer_type", None) == "basic":  # Flax's port names these otherwise.
        weights = {key.replace(".layer.", ".layer.layer_"): w for key, w in weights.items()}
    return model, convert_pytorch_state_dict_to_flax(weights, shapes), peer


def classifier(name: str, architecture: str) -> Model:
    model, params, peer = _published(name, f"{architecture}ForImageClassification")
    return Model(lambda params, x: model(x, params=params).logits, params, peer, (3, 224, 224))


def wav2vec2() -> Model:
    """The seven convolutions that turn a second of sound into features.

    Flax's port has a norm after each, as the large models do, so the weights are random.
    """
    import transformers
    from transformers.models.wav2vec2 import modeling_flax_wav2vec2, modeling_wav2vec2

    config = transformers.Wav2Vec2Config(feat_extract_norm="layer", conv_bias=True)
    peer = modeling_wav2vec2.Wav2Vec2FeatureEncoder(config)
    model = modeling_flax_wav2vec2.FlaxWav2Vec2FeatureEncoder(config)
    layers = {
        str(i): {
            "conv": {"kernel": _array(layer.conv.weight).T, "bias": _array(layer.conv.bias)},
            "layer_norm": {
                "scale": _array(layer.layer_norm.weight),
                "bias": _array(layer.layer_norm.bias),
            },
        }
        for i, layer in enumerate(peer.conv_layers)
    }
    params = {"params": {"conv_layers": layers}}
    return Model(lambda params, x: model.apply(params, x).mT, params, peer, (16000,))


def _array(tensor: Any) -> Any:
    return tensor.detach().numpy()


def _layers(layer: Any) -> list[Any]:
    return [inner for own in getattr(layer, "layers", ()) for inner in _layers(own)] or [layer]


def _keras(name: str, options: dict[str, Any], peer: Any, factor: float = 1) -> Model:
    """One of `keras.applications`, with random weights from its port in `transformers`.

    Both list their layers of each kind in the same order.
    """
    import keras
    import torch

    model = getattr(keras.applications, name)(weights=None, classifier_activation=None, **options)
    nn, values = torch.nn, {}
    kinds = {
        (keras.layers.Conv2D, keras.layers.DepthwiseConv2D): nn.Conv2d,
        keras.layers.Dense: nn.Linear,
        keras.layers.BatchNormalization: nn.BatchNorm2d,
        keras.layers.LayerNormalization: nn.LayerNorm,
    }
    for own_kind, kind in kinds.items():
        own = [layer for layer in _layers(model) if isinstance(layer, own_kind)]
        others = [module for module in peer.modules() if isinstance(module, kind)]
        for layer, other in zip(own, others, strict=True):
            # The port's own initializers would let the activations vanish.
            other.reset_parameters()
            if other.weight.ndim > 1:
                nn.init.kaiming_normal_(other.weight, nonlinearity="linear")
            other.eps = getattr(layer, "epsilon", None)
            for variable, tensor in zip(layer.weights, other.state_dict().values(), strict=False):
                array = _array(tensor).T
                array = array.swapaxes(0, 1) if array.ndim == 4 else array
                values[id(variable)] = array.reshape(variable.shape)
    params = [
        [values.get(id(variable), variable.value) for variable in variables]
        for variables in (model.trainable_variables, model.non_trainable_variables)
    ]

    def fun(params: Any, x: Any) -> Any:
        return model.stateless_call(*params, x if factor == 1 else x * factor, training=False)[0]

    return Model(fun, params, peer, (3, 224, 224), has_channels_last=True)


def _port(architecture: str, **options: Any) -> Any:
    import transformers

    config = getattr(transformers, f"{architecture}Config")(num_labels=1000, **options)
    return getattr(transformers, f"{architecture}ForImageClassification")(config)


def efficientnet() -> Model:
    sizes = {"width_coefficient": 1.0, "depth_coefficient": 1.0, "hidden_dim": 1280}
    # Keras' model starts by dividing by 255.
    return _keras("EfficientNetB0", {}, _port("EfficientNet", **sizes), factor=255)


def mobilenet() -> Model:
    return _keras("MobileNetV2", {}, _port("MobileNetV2"))


def convnext() -> Model:
    return _keras("ConvNeXtTiny", {"include_preprocessing": False}, _port("ConvNext"))


def unet() -> Model:
    from . import unet

    return Model(*unet.in_both_libraries(), (3, 128, 128))


MODELS: dict[str, tuple[str, Callable[[], Model]]] = {
    "resnet-18": ("Flax", partial(classifier, "microsoft/resnet-18", "ResNet")),
    "resnet-50": ("Flax", partial(classifier, "microsoft/resnet-50", "ResNet")),
    "efficientnet-b0": ("Keras", efficientnet),
    "mobilenet-v2": ("Keras", mobilenet),
    "convnext-tiny": ("Keras", convnext),
    "vit-base": ("Flax", partial(classifier, "google/vit-base-patch16-224", "ViT")),
    "u-net": ("Equinox", unet),
    "wav2vec2": ("Flax", wav2vec2),
}


def load(name: str) -> Model:
    import torch

    torch.manual_seed(0)
    model = MODELS[name][1]()
    params = jax.device_put(jax.tree.map(np.array, model.params))
    return model._replace(params=params, peer=model.peer.eval())

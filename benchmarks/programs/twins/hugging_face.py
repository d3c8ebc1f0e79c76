"""The PyTorch models of `transformers`, with their own `generate`."""

from typing import Any

import transformers
from transformers.modeling_flax_pytorch_utils import load_flax_weights_in_pytorch_model

from .common import Call, inference


def _arrays(tree: Any) -> Any:
    return {k: _arrays(v) for k, v in tree.items()} if isinstance(tree, dict) else tree.numpy()


def generate(architecture: str, config: Any, params: Any, source: Any, tokens: int) -> Call:
    transformers.logging.set_verbosity_error()
    model = getattr(transformers, architecture)(config).eval()
    load_flax_weights_in_pytorch_model(model, _arrays(params))
    options = {"max_new_tokens": tokens, "min_new_tokens": tokens, "do_sample": False}
    return inference(lambda: model.generate(source, **options)[:, -tokens:])

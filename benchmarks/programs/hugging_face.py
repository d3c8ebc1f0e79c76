"""The Flax models of `transformers` 4, with their own `generate` and random weights."""

from types import SimpleNamespace
from typing import Any

import jax.numpy as jnp
import transformers
from transformers.models.t5 import modeling_flax_t5

from .work import Random, Twin, Work

# T5 still gives `clip` a keyword that JAX has dropped. Only its own module sees this `clip`.
modeling_flax_t5.jnp = SimpleNamespace(
    **vars(jnp) | {"clip": lambda x, a_max: jnp.clip(x, max=a_max)}
)


def _generating(architecture: str, config: Any, source: Any, tokens: int) -> Work:
    model = getattr(transformers, f"Flax{architecture}")(config, _do_init=False)
    params = Random().like(model.params_shape_tree)
    # No token may end the text early, so that every side does the same work.
    options = {"max_length": 1 + tokens, "min_length": 1 + tokens, "do_sample": False}

    def generate(params: Any, source: Any) -> Any:
        return model.generate(source, params=params, **options).sequences[:, 1:]

    twin = Twin(
        "hugging_face.generate",
        architecture=architecture,
        config=config,
        params=params,
        source=source,
        tokens=tokens,
    )
    return Work(generate, (params, source), twin)


def whisper() -> Work:
    """The sizes of `openai/whisper-tiny`, on 4 seconds of sound in place of 30."""
    config = transformers.WhisperConfig(
        d_model=384,
        encoder_layers=4,
        decoder_layers=4,
        encoder_attention_heads=6,
        decoder_attention_heads=6,
        max_source_positions=200,
        begin_suppress_tokens=None,
    )
    return _generating("WhisperForConditionalGeneration", config, Random().normal(1, 80, 400), 8)


def t5() -> Work:
    """The sizes of `google/t5-efficient-tiny`."""
    config = transformers.T5Config(
        d_model=256, d_ff=1024, num_layers=4, num_heads=4, decoder_start_token_id=0
    )
    source = Random().integers(config.vocab_size, 1, 128)
    return _generating("T5ForConditionalGeneration", config, source, 16)

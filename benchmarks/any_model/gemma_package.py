"""Gemma 3 as the `gemma` package has it."""

from typing import Any

import jax
import jax.numpy as jnp
from gemma import gm

from .case import CONTEXT, TOKEN, Case, Shape, filled, of_function


def case() -> Case:
    shape, settings = Shape(kv_heads=4, is_gated=True, products=(2, 1)), gm.nn.config
    kinds = gm.nn.AttentionType
    config = settings.TransformerConfig(
        num_embed=shape.vocabulary,
        embed_dim=shape.width,
        hidden_dim=shape.hidden,
        num_heads=shape.heads,
        num_kv_heads=shape.kv_heads,
        head_dim=shape.head,
        attention_types=(kinds.LOCAL_SLIDING,) * (shape.layers - 1) + (kinds.GLOBAL,),
        sliding_window_size=512,
        final_logit_softcap=None,
        use_post_attn_norm=True,
        use_post_ffw_norm=True,
        use_qk_norm=True,
        transpose_gating_einsum=True,
    )
    model = gm.nn.Transformer(config=config, dtype=jnp.float32)

    def step(params: Any, token: Any, cache: Any) -> tuple[Any, Any]:
        position = cache["layer_0"]["end_index"].reshape(1, 1)
        mask = (jnp.arange(CONTEXT) <= position)[None]
        output = model.apply(params, token, positions=position, cache=cache, attention_mask=mask)
        return output.logits, output.cache

    def cache() -> Any:
        return config.init_cache(batch_size=1, dtype=jnp.float32, cache_length=CONTEXT)

    params = filled(jax.eval_shape(model.init, jax.random.key(0), TOKEN))
    return of_function(shape, params, cache, step)

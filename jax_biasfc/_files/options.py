"""A quantized folder's options, as one file states them.

A key that we do not know may change what the tensors mean, so each key must be listed: by the
reader that handles it, or here.
"""

import dataclasses
from collections.abc import Collection
from pathlib import Path
from typing import Any

from jax_biasfc._files.source import BadFile

# These say how the codes were chosen, which layers got them, or which kernel the writer prefers.
# None of them changes how a weight is computed from its tensors.
_INERT = {
    # AutoGPTQ, GPTQModel and Optimum
    *("damp_percent", "damp_auto_increment", "static_groups", "true_sequential", "mse", "lm_head"),
    *("act_group_aware", "gptaq", "foem", "v2", "v2_alpha", "hessian", "fallback", "failsafe"),
    *("model_name_or_path", "model_file_base_name", "device", "parallel_packing"),
    *("pack_impl", "hyb_act"),
    # transformers
    *("dataset", "tokenizer", "batch_size", "pad_token_id", "model_seqlen", "max_input_length"),
    *("block_name_to_quantize", "module_name_preceding_first_block", "cache_block_outputs"),
    *("modules_in_block_to_quantize", "modules_to_not_convert", "use_cuda_fp16", "use_exllama"),
    *("disable_exllama", "exllama_config", "do_fuse", "fuse_max_seq_len", "modules_to_fuse"),
    # auto-round. What describes activations has no effect unless `act_bits` is under 16.
    *("amp", "iters", "lr", "minmax_lr", "nsamples", "n_samples", "seqlen", "train_bs"),
    *("enable_minmax_tuning", "enable_norm_bias_tuning", "enable_quanted_input", "use_quant_input"),
    *("enable_alg_ext", "disable_opt_rtn", "gradient_accumulate_steps", "low_gpu_mem_usage"),
    *("quant_block_list", "to_quant_block_names", "supported_types", "in_blocks", "fixed_by_user"),
    *("act_data_type", "act_group_size", "act_sym", "act_dynamic", "scale_dtype"),
    *("static_kv_dtype", "static_kv_granularity", "static_attention_granularity"),
    # compressed-tensors
    *("ignore", "targets", "quantization_status", "global_compression_ratio", "kv_cache_scheme"),
    *("observer", "observer_kwargs", "zp_dtype"),
}
# Objects that hold, for a name or a pattern of layers, the options in which those differ.
_OVERRIDES = ("dynamic", "extra_config", "regex_config")
_OF_A_LAYER = (
    *("bits", "group_size", "sym", "zero_point", "desc_act"),
    *("pack_dtype", "data_type", "act_bits"),
)
_OF_A_MODEL = ("quant_method", "format", "packing_format", "backend", *_OVERRIDES)
WRITER = ("meta", "provider", "autoround_version")


@dataclasses.dataclass(frozen=True)
class Options:
    path: Path
    values: dict[str, Any]

    def error(self, cause: str) -> BadFile:
        return BadFile(self.path, cause)

    def check_keys(self, section: dict[str, Any], handled: Collection[str]) -> None:
        """`section` is `values`, or an object within them. A key that is off or empty may stay."""
        for key, value in section.items():
            if value and key not in handled and key not in _INERT:
                raise self.error(
                    f"its option {key[:100]!r} is {repr(value)[:100]}, which load does not handle, "
                    "and which may change what the weights mean. If it does not, remove it"
                )

    def check_gptq_family(self) -> None:
        """GPTQ, AWQ and auto-round have their keys in common."""
        self.check_keys(self.values, (*_OF_A_LAYER, *_OF_A_MODEL, *WRITER))
        if isinstance(meta := self.values.get("meta"), dict):  # It is free-form, but for these.
            self.check_keys({key: meta.get(key) for key in ("rotation", "adapter")}, ())
        for key in _OVERRIDES:
            layers = self.values.get(key) or {}
            if not isinstance(layers, dict) or any(
                layer and not isinstance(layer, dict) for layer in layers.values()
            ):
                raise self.error(f"its {key} must hold an object for each layer")
        for layer in overrides(self.values):
            self.check_keys(layer, _OF_A_LAYER)
        for layer in (self.values, *overrides(self.values)):
            allowed: dict[str, tuple[Any, ...]] = {
                "act_bits": (16, 32),
                "pack_dtype": ("int32", "torch.int32"),
            }
            if layer.get("bits") not in (16, 32):  # Such a layer has stayed in floats.
                allowed["data_type"] = ("int", "int_sym", "int_asym")
            for key, choices in allowed.items():
                if layer.get(key) not in (None, *choices):
                    raise self.error(f"its {key} is {layer[key]!r}, and not {choices[0]!r}")


def overrides(values: dict[str, Any]) -> list[dict[str, Any]]:
    """The options of the layers that differ, each set once.

    Which layers they name is never asked, since a pattern from a file could take for ever to
    match. A layer's shapes tell which of the options it has.
    """
    layers = (layer for key in _OVERRIDES for layer in (values.get(key) or {}).values() if layer)
    return list({repr(layer): layer for layer in layers}.values())

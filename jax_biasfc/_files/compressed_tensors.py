"""Layers in the compressed-tensors format, with integer weights and float activations.

Codes are int8 in `weight`, or packed along K in `weight_packed`, with zero points packed along N.
"""

from typing import Any

import numpy as np

from jax_biasfc._base.dtypes import INT8
from jax_biasfc._files.integer_layers import FLOATS, INDICES, WORDS, Columns, Layer, Matrix, unpack
from jax_biasfc._files.options import Options
from jax_biasfc._files.source import BadFile, Host, Tensor

PARTS = ("weight", *(f"weight_{p}" for p in ("packed", "scale", "shape", "zero_point", "g_idx")))
_FORMATS = ("pack-quantized", "int-quantized", "naive-quantized", "mixed-precision", "dense", None)
_OF_A_MODEL = ("quant_method", "format", "config_groups", "sparsity_config", "group_size")
_OF_WEIGHTS = ("type", "num_bits", "symmetric", "strategy", "group_size", "actorder")


def _schemes(config: dict[str, Any]) -> list[dict[str, Any]]:
    return [group["weights"] for group in config["config_groups"].values()]


def check(options: Options) -> None:
    def refuse(what: str) -> BadFile:
        return options.error(f"{what}. Of compressed-tensors, only weight-only integers are read")

    config = options.values
    groups, sparsity = config.get("config_groups"), config.get("sparsity_config") or {}
    if not isinstance(sparsity, dict) or sparsity.get("format", "dense") != "dense":
        raise refuse("its weights are stored sparse")
    if config.get("transform_config"):
        raise refuse("its layers rotate their inputs (transform_config)")
    if not groups or not isinstance(groups, dict):
        raise refuse("it has no config_groups")
    for name, group in groups.items():
        if not isinstance(group, dict) or not isinstance(weights := group.get("weights"), dict):
            raise refuse(f"{name!r} does not describe weights")
        for kind in (config.get("format"), group.get("format")):
            if kind not in _FORMATS:
                raise refuse(f"its format is {kind!r}")
        kind, bits = weights.get("type", "int"), weights.get("num_bits")
        if kind != "int" or bits not in range(1, 9):
            raise refuse(f"{name!r} has weights of type {kind!r} with {bits!r} bits")
        if weights.get("strategy") not in ("tensor", "channel", "group", None):
            raise refuse(f"{name!r} has the strategy {weights['strategy']!r}")
        if group.get("input_activations") or group.get("output_activations"):
            raise refuse(f"{name!r} quantizes activations")
        options.check_keys(group, ("weights", "format"))
        options.check_keys(weights, _OF_WEIGHTS)
    options.check_keys(config, _OF_A_MODEL)


def holds_codes(tensor: Tensor) -> bool:
    part = tensor.name.rpartition(".")[2]
    return part == "weight_packed" or (part == "weight" and tensor.dtype == INT8)


def _unsigned(tensor: Tensor, signed: Host, bits: int) -> Host:
    shifted = signed.view(np.uint8) + 2 ** (bits - 1)
    if shifted.max() > 2**bits - 1:
        raise tensor.error(f"holds values that do not fit {bits} bits")
    return shifted


def _sizes(layer: Layer, widths: set[int]) -> tuple[int, int, int]:
    """N, K and the bits. A model may mix widths, so a layer's is the one that fits its shapes."""
    if layer.codes.dtype == INT8:
        n, k = layer.get(layer.codes.name.removeprefix(layer.prefix), [INT8], (None, None)).shape
        return n, k, max(widths)
    codes = layer.get("weight_packed", WORDS, (None, None))
    n, k = layer.get("weight_shape", INDICES, (2,)).read().tolist()
    fitting = [bits for bits in widths if (n, -(-k * bits // 32)) == codes.shape]
    if len(fitting) != 1:
        raise codes.error(f"is not {n} x {k} weights of exactly one of {sorted(widths)} bits")
    return n, k, fitting[0]


def matrix(layer: Layer, config: dict[str, Any]) -> Matrix:
    codes, schemes = layer.codes, _schemes(config)
    n, k, bits = _sizes(layer, {int(scheme["num_bits"]) for scheme in schemes})
    scale = layer.get("weight_scale", FLOATS, (n, None), (1, 1), (1,), ())
    groups = scale.shape[1] if len(scale.shape) == 2 else 1

    def by_group(values: Host) -> Host:
        return np.broadcast_to(values.reshape(-1, groups).T, (groups, n))

    def zero_points() -> Host:
        if layer.get("weight_zero_point", [INT8, *WORDS], (None, groups), (1,), ()).dtype == INT8:
            zeros = layer.get("weight_zero_point", [INT8], scale.shape)
            return by_group(_unsigned(zeros, zeros.read().reshape(-1), bits))
        zeros = layer.get("weight_zero_point", WORDS, (-(-n * bits // 32), groups))
        return by_group(unpack(zeros.read(), bits, n))

    def band(start: int, _: int) -> Columns:
        def columns(first: int, last: int) -> Host:
            held = np.ascontiguousarray(codes.rows(start + first, start + last).T)
            return _unsigned(codes, held, bits) if held.dtype == INT8 else unpack(held, bits, k)

        return columns

    possible = [scheme for scheme in schemes if scheme["num_bits"] == bits]
    has_zero_points = layer.has("weight_zero_point") or not any(
        scheme.get("symmetric", True) for scheme in possible
    )
    is_ordered = layer.has("weight_g_idx") or all(
        scheme.get("actorder") in (True, "group", "dynamic") for scheme in possible
    )
    return Matrix(
        n=n,
        k=k,
        bits=bits,
        groups=groups,
        stated_group_sizes=[scheme.get("group_size") for scheme in schemes],
        codes=codes,
        band=band,
        scale=scale,
        scales=lambda: by_group(scale.read()),
        zero_points=zero_points if has_zero_points else None,
        group_of_input=layer.get("weight_g_idx", INDICES, (k,)) if is_ordered else None,
    )

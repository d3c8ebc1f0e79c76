"""NNX layers that call `fc`.

Each asks at every call whether it is still a plain product, since a layer may be changed after it
was converted. If it is not, Flax's own method runs.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array, lax

from jax_biasfc._base import checks, private_names
from jax_biasfc._base.formulas import ACTIVATIONS
from jax_biasfc._formats.weights import QuantizedWeights
from jax_biasfc._frameworks import patches
from jax_biasfc._frameworks.flax_dense import dense
from jax_biasfc._frameworks.nnx.variables import hook, read
from jax_biasfc._ops.bias_add import bias_add

_PROMOTE_DTYPE = private_names.nnx_promote_dtype()


def setting(layer: Any) -> str | None:
    """Which of Flax's own settings makes the layer more than a plain product."""
    if layer.promote_dtype is not _PROMOTE_DTYPE:
        return "it has its own promote_dtype"
    is_lax = getattr(layer, "dot_general", None) in (None, lax.dot_general)
    if not is_lax or getattr(layer, "dot_general_cls", None) is not None:
        return "it has its own dot_general"
    return "it has a batch_axis" if getattr(layer, "batch_axis", None) else None


def _bypass(layer: Any, theirs: type, method: str, weights: str) -> str | None:
    """Why this call needs Flax's own `method`, if it does."""
    if reason := patches.around(theirs, method) or setting(layer):
        return reason
    for name in (weights, "bias") if weights == "kernel" else (weights,):
        variable = getattr(layer, name)
        if hooked := hook(variable):
            return f"its {name} has its own {hooked}"
        if variable is not None and not patches.is_plain(value := read(variable)):
            return f"its {name} is a {type(value).__name__}"
    return None


def _misfit(kernel: Any, bias: Any, rank: int, summed: Sequence[int]) -> str | None:
    """Flax broadcasts arrays of shapes that its constructor would not make, and `fc` does not."""
    if kernel.ndim != rank:
        return f"its kernel has {kernel.ndim} axes"
    if bias is not None and (
        bias.ndim != rank - len(summed) or bias.size * math.prod(summed) != math.prod(kernel.shape)
    ):
        return f"its bias has shape {bias.shape}"
    return None


def _by_flax(layer: Any, name: str, reason: str, method: Callable[..., Array], *args: Any) -> Array:
    """Calls Flax's `method`, which needs the attribute `name` to hold floats."""
    weights = read(getattr(layer, name))
    if not isinstance(weights, QuantizedWeights):
        return method(layer, *args)
    twin = object.__new__(type(layer))
    vars(twin).update(vars(layer))
    vars(twin)[name] = nnx.Param(patches.dequantized(layer, weights, reason))
    result = method(twin, *args)
    for added in sorted(vars(twin).keys() - vars(layer).keys()):  # as qwix adds its adapters
        setattr(layer, added, vars(twin)[added])
    return result


def _dense(layer: Any, x: Array, kernel: Any, bias: Any, **options: Any) -> Array:
    preferred = layer.preferred_element_type
    return dense(x, kernel, bias, layer.dtype, preferred, precision=layer.precision, **options)


class Linear(nnx.Linear):
    """`activation(x @ kernel + bias)`, with the arguments and state of `flax.nnx.Linear`.

    Args:
        activation: `None`, `"relu"`, `"relu6"`, `"gelu"` or `"silu"`.
    """

    __module__ = "jax_biasfc.nnx"

    # Not `activation`: a user's subclass may have an attribute of that name for its own ends.
    _activation: str | None = None

    def __init__(
        self, in_features: int, out_features: int, *, activation: str | None = None, **options: Any
    ) -> None:
        checks.activation("Linear", activation)
        super().__init__(in_features, out_features, **options)
        if activation is not None:
            self._activation = activation

    def __call__(self, inputs: Array, out_sharding: Any = None) -> Array:
        kernel, bias = read(self.kernel), read(self.bias)
        if reason := _bypass(self, nnx.Linear, "__call__", "kernel") or _misfit(
            kernel, bias, 2, jnp.shape(inputs)[-1:]
        ):
            y = _by_flax(self, "kernel", reason, nnx.Linear.__call__, inputs, out_sharding)
            return ACTIVATIONS[self._activation](y)
        options = {"activation": self._activation, "out_sharding": out_sharding}
        return _dense(self, inputs, kernel, bias, **options)


class LinearGeneral(nnx.LinearGeneral):
    """What `accelerate` makes of `flax.nnx.LinearGeneral`."""

    def __call__(self, inputs: Array, out_sharding: Any = None) -> Array:
        kernel, bias = read(self.kernel), read(self.bias)
        summed = sorted(axis + inputs.ndim * (axis < 0) for axis in self.axis)
        rows, rank = inputs.ndim - len(summed), len(summed) + len(self.out_features)
        if reason := _bypass(self, nnx.LinearGeneral, "__call__", "kernel") or _misfit(
            kernel, bias, rank, kernel.shape[: len(summed)]
        ):
            return _by_flax(
                self, "kernel", reason, nnx.LinearGeneral.__call__, inputs, out_sharding
            )
        x = jnp.moveaxis(inputs, summed, range(rows, inputs.ndim))
        if x.shape[rows:] != kernel.shape[: len(summed)]:  # fc would only compare their products.
            raise ValueError(
                f"LinearGeneral: axes {self.axis} of the input must have sizes "
                f"{kernel.shape[: len(summed)]}; got shape {inputs.shape}"
            )
        split = {"x_num_col_dims": rows, "w_num_col_dims": len(summed)}
        return _dense(self, x, kernel, bias, out_sharding=out_sharding, **split)


class Embed(nnx.Embed):
    """What `accelerate` makes of `flax.nnx.Embed`."""

    def __call__(self, inputs: Array, out_sharding: Any = None) -> Array:
        table = read(self.embedding)
        if not isinstance(table, QuantizedWeights):
            return super().__call__(inputs, out_sharding)
        if reason := _bypass(self, nnx.Embed, "__call__", "embedding"):
            return _by_flax(self, "embedding", reason, nnx.Embed.__call__, inputs, out_sharding)

        def take(table: QuantizedWeights, ids: Array) -> Array:
            rows, count = table.take(ids, self.dtype or table.dtype), table.shape[0]
            # Flax answers an id beyond the table with NaN, unless it made a table of a single row.
            if count == self.num_embeddings == 1:
                return rows
            wide = jnp.expand_dims(ids.astype(int), range(ids.ndim, rows.ndim))
            return jnp.where((-count <= wide) & (wide < count), rows, jnp.nan)

        if out_sharding is not None:
            return jax.sharding.auto_axes(take, out_sharding=out_sharding)(table, inputs)
        return take(table, inputs)

    def attend(self, query: Array, out_sharding: Any = None) -> Array:
        table = read(self.embedding)
        if reason := _bypass(self, nnx.Embed, "attend", "embedding") or _misfit(table, None, 2, ()):
            return _by_flax(self, "embedding", reason, nnx.Embed.attend, query, out_sharding)
        return dense(query, table, None, self.dtype, transpose_w=True, out_sharding=out_sharding)


class Bias(nnx.Module):
    """Caffe's learned bias: `x + bias`, with `bias` laid along `num_axes` axes from `axis` on.

    Args:
        input_shape: the shape of `x`. Only the sizes of the bias's own axes matter.
        axis: the first of those axes, perhaps negative.
        num_axes: how many there are. 0 gives a scalar, and -1 goes to the last axis.
    """

    __module__ = "jax_biasfc.nnx"

    def __init__(
        self,
        input_shape: Sequence[int],
        *,
        axis: int = 1,
        num_axes: int = 1,
        bias_init: nnx.Initializer = nnx.initializers.zeros,
        rngs: nnx.Rngs,
    ) -> None:
        shape: tuple[int, ...] = ()
        if checks.integer("Bias", "num_axes", num_axes) != 0:
            rank, context = len(input_shape), f"input_shape {tuple(input_shape)}"
            start = checks.bounded("Bias", "axis", axis, -rank, rank - 1, context) % rank
            checks.bounded("Bias", "num_axes", num_axes, -1, rank - start, f"{context} and {axis=}")
            shape = tuple(input_shape[start : rank if num_axes == -1 else start + num_axes])
        self.axis = axis
        self.bias = nnx.Param(bias_init(rngs.params(), shape, jnp.float32))

    def __call__(self, inputs: Array) -> Array:
        return bias_add(inputs, self.bias[...], axis=self.axis)

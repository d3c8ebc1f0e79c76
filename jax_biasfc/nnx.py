"""Faster and quantized layers for Flax NNX models."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import NamedSharding, PartitionSpec

from jax_biasfc._base import checks, mesh_types
from jax_biasfc._base.formulas import ACTIVATIONS
from jax_biasfc._formats.weights import QuantizedWeights
from jax_biasfc._frameworks import layers
from jax_biasfc._ops.bias_add import bias_add

with layers.needing("flax", __name__):
    from flax import nnx
    from flax.nnx.nn.dtypes import promote_dtype

__all__ = ["Bias", "Linear", "Quantized", "accelerate", "quantize"]

_Model = TypeVar("_Model")


class Quantized(nnx.Variable):
    """Holds a layer's `QuantizedWeights`. It is no `Param`, so optimizers leave it alone."""

    # Flax's sharding helpers take a variable for one array, and store one spec or one abstract
    # array in it through these two methods. That would lose the packed structure.

    def set_value(self, value: Any, **options: Any) -> None:
        super().set_value(_for_each_array(self.get_raw_value(), value), **options)

    def replace(self, *value: Any, **updates: Any) -> Any:
        return super().replace(
            *(_for_each_array(self.get_raw_value(), v) for v in value), **updates
        )


def _for_each_array(held: Any, value: Any) -> Any:
    """Applies a spec, or an abstract array's sharding, to each array of quantized weights."""

    def abstract(array: Any) -> jax.ShapeDtypeStruct:
        sharding = getattr(array, "sharding", None) or value.sharding
        return jax.ShapeDtypeStruct(array.shape, array.dtype, sharding=sharding)

    if isinstance(held, QuantizedWeights) and isinstance(value, PartitionSpec):
        return jax.tree.map(lambda _: value, held)
    if isinstance(held, QuantizedWeights) and isinstance(value, jax.ShapeDtypeStruct):
        return jax.tree.map(abstract, held)
    return value


def _read(variable: Any) -> Any:
    if isinstance(variable, nnx.Variable):
        value = variable.get_value()
        return value if isinstance(value, QuantizedWeights) else variable[...]
    return variable


def _is_stock(layer: Any) -> bool:
    """Whether the layer computes a plain product: it has no hooks of a user's, and no batch."""
    return (
        layer.promote_dtype is promote_dtype
        and getattr(layer, "dot_general", None) in (None, lax.dot_general)
        and getattr(layer, "dot_general_cls", None) is None
        and not getattr(layer, "batch_axis", None)
    )


def _dense(layer: Any, inputs: Array, **options: Any) -> Array:
    kernel, bias, preferred = _read(layer.kernel), _read(layer.bias), layer.preferred_element_type
    return layers.dense(
        inputs, kernel, bias, layer.dtype, preferred, precision=layer.precision, **options
    )


class Linear(nnx.Linear):
    """`activation(x @ kernel + bias)`, with the arguments and state of `flax.nnx.Linear`.

    Args:
        activation: `None`, `"relu"`, `"relu6"`, `"gelu"` or `"silu"`.
    """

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
        if not _is_stock(self):
            return ACTIVATIONS[self._activation](super().__call__(inputs, out_sharding))
        return _dense(self, inputs, activation=self._activation, out_sharding=out_sharding)


class _LinearGeneral(nnx.LinearGeneral):
    """What `accelerate` makes of `flax.nnx.LinearGeneral`."""

    def __call__(self, inputs: Array, out_sharding: Any = None) -> Array:
        if not _is_stock(self):
            return super().__call__(inputs, out_sharding)
        summed = sorted(axis + inputs.ndim * (axis < 0) for axis in self.axis)
        rows = inputs.ndim - len(summed)
        x = jnp.moveaxis(inputs, summed, range(rows, inputs.ndim))
        if x.shape[rows:] != tuple(self.in_features):  # fc would only compare their products.
            raise ValueError(
                f"LinearGeneral: axes {self.axis} of the input must have sizes {self.in_features}; "
                f"got shape {inputs.shape}"
            )
        split = {"x_num_col_dims": rows, "w_num_col_dims": len(summed)}
        return _dense(self, x, out_sharding=out_sharding, **split)


class _Embed(nnx.Embed):
    """What `accelerate` makes of `flax.nnx.Embed`."""

    def __call__(self, inputs: Array, out_sharding: Any = None) -> Array:
        table = _read(self.embedding)
        if not isinstance(table, QuantizedWeights):
            return super().__call__(inputs, out_sharding)

        def take(table: QuantizedWeights, ids: Array) -> Array:
            rows = table.take(ids, self.dtype or table.dtype)
            # Flax answers an id beyond the table with NaN, unless the table has a single row.
            count, wide = self.num_embeddings, ids.astype(int)[..., None]
            return jnp.where(((-count <= wide) & (wide < count)) | (count == 1), rows, jnp.nan)

        if out_sharding is not None:
            return jax.sharding.auto_axes(take, out_sharding=out_sharding)(table, inputs)
        return take(table, inputs)

    def attend(self, query: Array, out_sharding: Any = None) -> Array:
        if not _is_stock(self):
            return super().attend(query, out_sharding)
        table = _read(self.embedding)
        return layers.dense(
            query, table, None, self.dtype, transpose_w=True, out_sharding=out_sharding
        )


class Bias(nnx.Module):
    """Caffe's learned bias: `x + bias`, with `bias` laid along `num_axes` axes from `axis` on.

    Args:
        input_shape: the shape of `x`. Only the sizes of the bias's own axes matter.
        axis: the first of those axes, perhaps negative.
        num_axes: how many there are. 0 gives a scalar, and -1 goes to the last axis.
    """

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


def _faster_class(layer: Any) -> type | None:
    kind = (
        layers.faster_class(layer, nnx.Linear, Linear)
        or layers.faster_class(layer, nnx.LinearGeneral, _LinearGeneral)
        or layers.faster_class(layer, nnx.Embed, _Embed, ("__call__", "attend"))
    )
    return kind if kind and _is_stock(layer) else None


def _copy(op: str, model: _Model) -> _Model:
    if not isinstance(model, nnx.Module):
        raise TypeError(
            f"{op}: model must be a flax.nnx.Module; got a {type(model).__name__}. "
            "A function goes to bfc.accelerate."
        )
    model = nnx.clone(model, graph=True)
    for _, layer in nnx.iter_graph(model, graph=True):
        if kind := _faster_class(layer):
            object.__setattr__(layer, "__class__", kind)
    return model


def accelerate(model: _Model) -> _Model:
    """A copy of `model` whose `Linear`, `LinearGeneral` and `Embed.attend` go through `fc`.

    Its state has the same structure and holds the same arrays, so checkpoints and optimizers fit
    both. A layer with its own `__call__`, `dot_general` or `promote_dtype` is left alone.
    """
    return _copy("nnx.accelerate", model)


def _layout(layer: Any, name: Any) -> tuple[int, int, bool] | None:
    if not _faster_class(layer) or name != ("embedding" if isinstance(layer, _Embed) else "kernel"):
        return None
    if isinstance(layer, _LinearGeneral):
        return len(layer.in_features) + len(layer.out_features), len(layer.in_features), False
    return 2, 1, isinstance(layer, _Embed)


def _variables(model: Any) -> Iterator[tuple[str, Any, Any, nnx.Variable]]:
    """Each holder's path, the holder, and the name and variable. A shared one comes repeatedly."""
    for path, node in nnx.iter_graph(model, graph=True):
        if isinstance(node, nnx.Pytree | dict | list | tuple):
            items = vars(node) if isinstance(node, nnx.Pytree) else node
            for name, value in items.items() if isinstance(items, dict) else enumerate(items):
                if isinstance(value, nnx.Variable):
                    yield layers.dotted(path), node, name, value


def _holder(q: QuantizedWeights, original: nnx.Variable) -> Quantized:
    """A variable for `q`, with the original's sharding annotation moved to the packed axes."""
    holder, metadata = Quantized(q), original.get_metadata()
    names = metadata.get("out_sharding")
    mesh = metadata.get("mesh") or jax.sharding.get_abstract_mesh()
    if not isinstance(names, tuple | PartitionSpec) or not 0 < len(names) <= q.ndim:
        return holder
    spec = tuple(nnx.get_partition_spec(original).get_value())  # The names may be logical ones.
    if mesh.empty or not set(jax.tree.leaves(spec)) <= set(mesh.axis_names):
        return holder  # Only the mesh's sizes tell whether a name would cut a panel or a group.
    stack, rest = len(q._stack_shape), (None,) * (q.ndim - len(names))
    names, sharding = (*names, *rest), NamedSharding(mesh, PartitionSpec(*(spec + rest)[stack:]))
    name_of = dict(zip(mesh_types.axes_in(sharding), names[stack:], strict=True)) | {(): None}
    n, k, _ = q._layout.packed_axes(sharding, zero_point=False).scale
    kept = {key: metadata[key] for key in ("mesh", "sharding_rules") if key in metadata}
    holder.set_metadata(out_sharding=(*names[:stack], name_of[n], name_of[k]), **kept)
    return holder


def quantize(
    model: _Model, *, exclude: Iterable[str] = (), embedding_bits: int = 8, **quantize_options: Any
) -> _Model:
    """A copy of `model`, accelerated, whose kernels and embeddings are `QuantizedWeights`. Lossy.

    To restore a saved one, take its structure from `nnx.eval_shape(lambda: quantize(Model(...)))`.

    Args:
        exclude: globs of dotted paths, such as `"blocks.*.attention"`. What lies at or under
            them keeps its weights, as do weights that are tied to those.
        embedding_bits: the bits of embeddings, which `bits` does not set: as an output layer,
            an embedding suffers most from 4 bits.
        quantize_options: `bits`, `group_size`, `zero_point` and `quantize_activations`, as in
            `bfc.quantize`.
    """
    model = _copy("nnx.quantize", model)
    found = list(_variables(model))
    uses = [
        layers.Use(path, id(v), _read(v), _layout(layer, name), isinstance(layer, _Embed))
        for path, layer, name, v in found
    ]
    # These wrappers rescale their layer's `Param`s at every call, and would skip anything else.
    for _, node in nnx.iter_graph(model, graph=True):
        if isinstance(node, nnx.SpectralNorm | nnx.WeightNorm):
            uses += [layers.Use("", id(v), None, None) for *_, v in _variables(node)]
    weights = layers.quantize_all("nnx.quantize", uses, exclude, embedding_bits, quantize_options)
    variables = {id(v): _holder(weights[id(v)], v) for *_, v in found if id(v) in weights}
    for _, layer, name, variable in found:
        if id(variable) in variables:
            setattr(layer, name, variables[id(variable)])
    return model

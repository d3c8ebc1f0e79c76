"""The NNX variable for quantized weights, and how the variables of a layer are read."""

from typing import Any

import jax
from flax import nnx
from jax.sharding import NamedSharding, PartitionSpec

from jax_biasfc._base import mesh_types
from jax_biasfc._formats.weights import QuantizedWeights
from jax_biasfc._frameworks import patches


class Quantized(nnx.Variable):
    """Holds a layer's `QuantizedWeights`. It is no `Param`, so optimizers leave it alone."""

    __module__ = "jax_biasfc.nnx"

    def __getitem__(self, index: Any) -> Any:
        if isinstance(self.get_raw_value(), QuantizedWeights):
            raise TypeError(
                "This variable holds QuantizedWeights, and something reads it as an array. Call "
                "its layer or bfc.fc, or pass the layer to `exclude` when you quantize."
            )
        return super().__getitem__(index)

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


def hook(variable: Any, verbs: tuple[str, ...] = ("get",)) -> str | None:
    """The name of a user's code that runs when `variable` is read, or "set"."""
    if not isinstance(variable, nnx.Variable):
        return None
    for verb in verbs:
        if variable.get_metadata().get(f"on_{verb}_value"):
            return f"on_{verb}_value"
        for name in (f"{verb}_value", f"__{verb}item__"):
            if not patches.is_stock(getattr(type(variable), name, None)):
                return name
    return None


def read(variable: Any) -> Any:
    """What a layer's attribute holds. A variable's hooks are not run, as they may have effects."""
    if not isinstance(variable, nnx.Variable):
        return variable
    return variable.get_raw_value() if hook(variable) else variable.get_value()


def holding(q: QuantizedWeights, original: nnx.Variable) -> Quantized:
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
    # One annotation serves all the packed arrays, so each must allow the cuts that it names.
    parts = [axes for axes in q._layout.packed_axes(sharding, zero_point=True) if axes is not None]
    n, k, _ = (axes[0] if len(set(axes)) == 1 else () for axes in zip(*parts, strict=True))
    kept = {key: metadata[key] for key in ("mesh", "sharding_rules") if key in metadata}
    holder.set_metadata(out_sharding=(*names[:stack], name_of[n], name_of[k]), **kept)
    return holder

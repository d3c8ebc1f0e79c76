"""Takes a view into a `shard_map`, where each device sees a part of it."""

import math
from typing import Any, NamedTuple

import jax
from jax import lax
from jax.sharding import NamedSharding, PartitionSpec

from jax_biasfc._base import mesh_types
from jax_biasfc._rewrite.values import Value
from jax_biasfc._rewrite.views import MemoryAxis, View


class Part(NamedTuple):
    view: View  # as it is passed in
    specs: Any  # for the leaves of `view`
    # For each cut that is split, the mesh axes and whether the source itself is split along it.
    # If it is not, every device gets all of the cut, and takes its own entry.
    splits: dict[int, tuple[mesh_types.MeshAxes, bool]]

    def local(self, view: View) -> View:
        """One device's part, from `view` as that device was given it."""
        cuts = list(view.cuts)
        for i, (names, is_split) in self.splits.items():
            cuts[i] = (
                MemoryAxis(1, 0, 1)
                if is_split
                else MemoryAxis(cuts[i].extent, lax.axis_index(names), 1)
            )
        kept = [i for i, cut in enumerate(cuts) if cut.extent > 1]
        axes = tuple(
            tuple(kept.index(i) for i in axis if i not in self.splits) for axis in view.axes
        )
        return view.replace(cuts=tuple(cuts[i] for i in kept), axes=axes)


def part_of(value: Value, spec: PartitionSpec, mesh: Any) -> Part | None:
    """How the view behind `value` is shared out, or `None` if it has none that can be."""
    view = value.storage_view or value.differentiable_view
    if view is None or spec.unreduced or spec.reduced or (mesh.explicit_axes and not value.is_lazy):
        return None
    names = mesh_types.axes_in(NamedSharding(mesh, spec))
    counts = {a: mesh_types.devices_along(mesh, n) for a, n in enumerate(names)}
    counts = {axis: count for axis, count in counts.items() if count > 1}
    for axis, count in counts.items():  # Give the devices a cut of their own, ahead in the axis.
        i = view.axes[axis][0]
        if not view.cuts[i].is_whole or view.cuts[i].size % count:
            return None
        view = view.split(i, view.cuts[i].size // count)
        assert view is not None

    source, splits = view.source, {}
    along: list[Any] = [()] * len(source.shape)
    spans = [math.prod(source.shape[axis:]) for axis in range(len(source.shape))]
    for axis, count in counts.items():
        i = view.axes[axis][0]
        same = [a for a, span in enumerate(spans) if span == view.span(i)]
        same = [a for a in same if source.shape[a] % count == 0]
        is_split = bool(same) and source.can_shard(same[0], count)
        if is_split:
            along[same[0]] = names[axis]
        splits[i] = names[axis], is_split
    specs = jax.tree.map(lambda _: PartitionSpec(), view).replace(source=source.specs(along, mesh))
    if mesh.explicit_axes:
        view = jax.tree.map(jax.sharding.reshard, view, specs)
    return Part(view, specs, splits)


def origin(value: Value, part: Part | None) -> Any:
    """Weights whose view stays outside arrive as a copy."""
    return (
        "copy"
        if value.origin and part is None and (value.storage_view or value.differentiable_view)
        else value.origin
    )

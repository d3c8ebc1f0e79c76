"""Makes an array of lazy weights, for a use that no pattern serves."""

import dataclasses
from typing import Any

import jax
from jax import Array, lax

from jax_biasfc._base import mesh_types
from jax_biasfc._primitive import shortcut
from jax_biasfc._rewrite import products, report
from jax_biasfc._rewrite.report import Outcome
from jax_biasfc._rewrite.views import View


@dataclasses.dataclass(frozen=True)
class _Read:
    out_sharding: Any

    def __call__(self, _: None, __: None, view: View) -> Array:
        def read(view: View) -> Array:
            return view.arranged(view.source.window(view))

        if self.out_sharding is None:
            return read(view)
        return mesh_types.untyped(
            read, view, result_axes=lambda: mesh_types.axes_in(self.out_sharding)
        )


def read(view: View, aval: Any, user: str | None) -> tuple[Array, Outcome | None]:
    """An array of the type `aval`, and what `explain` says of it.

    `user` names the primitive that needs it, and is `None` if XLA is expected to drop it.
    """
    outcome = None
    if user:
        view.source.note_copy(view)
    if user and view.source.is_packed and not view.source.is_rows(view):
        reason = f"{user} needs the weights as an array"
        fields = products.stored_as(view)
        outcome = Outcome(user, "-", report.describe(aval), False, reason, copied=True, **fields)
    array = shortcut.bind(
        _Read(products.explicit_sharding(aval)), None, None, view, outcome=outcome
    )
    if varying := aval.manual_axis_type.varying - jax.typeof(array).manual_axis_type.varying:
        array = lax.pcast(array, tuple(sorted(varying)), to="varying")
    return array, outcome

"""Reads and runs equations of any kind.

Only this file and the `_eqns` files beside it read the parameters of JAX's primitives.
"""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, export, lax
from jax.extend import core
from jax.extend.core import JaxprEqn

from jax_biasfc._base.jax_compat import functions, is_high, kind, opened

_Mode = lax.GatherScatterMode
_MODES = (_Mode.CLIP, _Mode.FILL_OR_DROP, _Mode.PROMISE_IN_BOUNDS)


def _known(
    names: str = "", *, unset: str = "", **tests: Callable[[Any], bool]
) -> dict[str, Callable[[Any], bool]]:
    """Parameters of which we know every value, only `None`, or the values that pass a test."""
    every = dict.fromkeys(names.split(), lambda _: True)
    return every | dict.fromkeys(unset.split(), lambda value: value is None) | tests


def _is_fixed(padding: Any) -> bool:
    """In an export, "SAME" padding may depend on a symbolic size."""
    return not any(map(export.is_symbolic_dim, itertools.chain.from_iterable(padding)))


_WINDOWS = "window_dimensions window_strides"
_INDEXING = "dimension_numbers indices_are_sorted unique_indices out_sharding"
# The parameters of each primitive that a pattern or a chain reads, in any supported version of JAX.
# A result's type, shape and sharding are read from its abstract value.
_GROUPS = {
    "add add_any sub div max min neg abs square pow clamp is_finite erf floor select_n": _known(),
    "one_minus_square": _known(),
    "lt le gt ge eq ne and or xor not": _known(),
    "shift_left shift_right_arithmetic shift_right_logical": _known(),
    "copy stop_gradient dynamic_update_slice": _known(),
    "sqrt rsqrt exp logistic tanh erfc log log1p expm1 sin cos": _known(unset="accuracy"),
    "mul": _known(unset="out_dtype"),
    "integer_pow": _known("y"),
    "reduce_precision": _known("exponent_bits mantissa_bits"),
    "convert_element_type": _known("new_dtype weak_type sharding"),
    "reduce_sum reduce_max": _known("axes out_sharding"),
    "iota": _known("dtype shape dimension sharding"),
    "transpose": _known("permutation"),
    "reshape": _known("new_sizes sharding", unset="dimensions"),
    "squeeze": _known("dimensions"),
    "broadcast_in_dim": _known("shape broadcast_dimensions sharding"),
    "slice": _known("start_indices limit_indices strides"),
    "dynamic_slice": _known("slice_sizes"),
    "split": _known("sizes axis"),
    "stack unstack": _known("axis"),
    "concatenate": _known("dimension"),
    "gather": _known(
        f"{_INDEXING} slice_sizes",
        mode=_MODES.__contains__,
        fill_value=lambda value: value is None or not jnp.iscomplexobj(value),
    ),
    "scatter": _known(f"{_INDEXING} update_consts", unset="update_jaxpr", mode=_MODES.__contains__),
    "dot_general": _known("dimension_numbers precision preferred_element_type out_sharding"),
    "conv_general_dilated": _known(
        "window_strides lhs_dilation rhs_dilation dimension_numbers feature_group_count "
        "batch_group_count precision preferred_element_type out_sharding",
        padding=_is_fixed,
    ),
    "reduce_window_sum reduce_window_max": _known(
        f"{_WINDOWS} base_dilation window_dilation", padding=_is_fixed
    ),
    "select_and_scatter_add": _known(
        _WINDOWS, padding=_is_fixed, select_prim=lambda test: test is lax.ge_p
    ),
    "pad": _known("padding_config"),
    "rev": _known("dimensions"),
    "ragged_dot": _known(
        "ragged_dot_dimension_numbers precision preferred_element_type out_sharding",
        unset="group_offset",
    ),
    "name": _known("name"),
    "pvary": _known("axes"),
    "device_put": _known("devices srcs copy_semantics"),
    "sharding_constraint": _known("sharding layout context_mesh unconstrained_dims"),
    "reshard": _known("dst_sharding concrete_mesh", unset="reduction_order"),
    "ffi_call": _known(
        "target_name attributes result_avals input_layouts output_layouts input_output_aliases "
        "vmap_method has_side_effect custom_call_api_version",
        unset="legacy_backend_config",
    ),
    "jit": _known(
        "jaxpr name in_shardings out_shardings in_layouts out_layouts donated_invars ctx_mesh "
        "keep_unused inline compiler_options_kvs"
    ),
    "scan": _known("jaxpr length reverse unroll num_consts num_carry ft_in ft_out"),
    "while": _known("cond_jaxpr cond_nconsts body_jaxpr body_nconsts"),
    "cond": _known("branches branches_platforms"),
    "checkpoint": _known("jaxpr policy prevent_cse differentiated"),
    "closed_call": _known("call_jaxpr"),
    "custom_jvp": _known("call_jaxpr jvp_jaxpr_fun num_consts symbolic_zeros"),
    "custom_vjp": _known("call_jaxpr fwd_jaxpr_thunk bwd out_trees num_consts symbolic_zeros"),
    "shard_map": _known("jaxpr mesh in_specs out_specs newly_manual_axes check_vma"),
}
PARAMETERS = {name: known for names, known in _GROUPS.items() for name in names.split()}


def unknown_parameters(eqn: JaxprEqn) -> list[str]:
    """Those that `PARAMETERS` lacks, or whose values it does not allow.

    A high primitive has one parameter, an object, which `jax_compat` reads.
    """
    known, given = PARAMETERS.get(kind(eqn), {}), {} if is_high(eqn) else eqn.params
    return [name for name, value in given.items() if name not in known or not known[name](value)]


def is_understood(eqn: JaxprEqn) -> bool:
    """Whether we know all that the equation says. If not, only XLA may compute it."""
    is_ours = eqn.primitive.name.startswith("jax_biasfc")
    return is_ours or (kind(eqn) in PARAMETERS and not unknown_parameters(eqn))


def understood_kind(eqn: JaxprEqn) -> str | None:
    """Its `kind`, for code that will replace it or look through it. `None` if it may not."""
    return kind(eqn) if is_understood(eqn) else None


def is_collective(eqn: JaxprEqn) -> bool:
    """Whether it names an axis of a `vmap` or a mesh. Not all that do so declare an effect."""
    axes = eqn.params.get("axes")
    is_named = isinstance(axes, tuple) and not all(hasattr(axis, "__index__") for axis in axes)
    return is_named or "axis_name" in eqn.params


def avals_of(eqn: JaxprEqn) -> list[Any]:
    """The abstract values of its operands, then of its results."""
    return [atom.aval for atom in (*eqn.invars, *eqn.outvars)]


def result_avals(primitive: Any, avals: Sequence[Any], params: dict[str, Any]) -> list[Any]:
    """For an equation that is given in parts, as it is to a checkpoint's policy."""
    if "call_jaxpr" in params:  # The custom rules have no abstract evaluation.
        return [atom.aval for atom in opened(params["call_jaxpr"])[0].outvars]
    results, _ = primitive.abstract_eval(*avals, **params)
    return list(results) if primitive.multiple_results else [results]


def bind(eqn: JaxprEqn, operands: Sequence[Any], **changes: Any) -> list[Array]:
    """Runs the equation on `operands`."""
    result = eqn.primitive.bind(*operands, **eqn.primitive.get_bind_params(eqn.params | changes))
    return list(result) if eqn.primitive.multiple_results else [result]


def equations_inside(eqn: JaxprEqn) -> Iterator[JaxprEqn]:
    """The equations of the functions that `eqn` holds, at any depth."""
    for function in functions(eqn):
        for inner in opened(function)[0].eqns:
            yield inner
            yield from equations_inside(inner)


def frames(eqn: JaxprEqn) -> Iterator[tuple[str, int]]:
    """The files and lines that led to the equation, innermost first."""
    traceback: Any = eqn.source_info.traceback
    if traceback is not None:
        yield from ((frame.file_name, frame.line_num) for frame in traceback.frames)


def do_the_same(a: JaxprEqn, b: JaxprEqn) -> bool:
    """Whether two equations give equal results for equal operands."""
    return (
        a.primitive is b.primitive and is_understood(a) and not a.effects and a.params == b.params
    )


def identity(eqn: JaxprEqn) -> Any:
    """A key that is equal for equations that `do_the_same`."""
    return eqn.primitive, *eqn.params.items()


class CustomCall(NamedTuple):
    target: str
    attributes: dict[str, Any]
    is_in_place: bool


def custom_call(eqn: JaxprEqn) -> CustomCall:
    """JAX wraps each array among the attributes, to hash it."""
    attributes = {name: getattr(value, "val", value) for name, value in eqn.params["attributes"]}
    return CustomCall(
        eqn.params["target_name"], attributes, any(eqn.params["input_output_aliases"])
    )


def exponent(power: JaxprEqn) -> float | None:
    """That of a `pow` or an `integer_pow`, if it is one number that is known already."""
    if kind(power) == "integer_pow":
        return float(power.params["y"])
    atom = power.invars[1]
    return float(atom.val) if isinstance(atom, core.Literal) and not jnp.ndim(atom.val) else None


def keeps_precision(reduce_precision: JaxprEqn) -> bool:
    """Whether it asks for all the bits that its type has."""
    own, params = jnp.finfo(avals_of(reduce_precision)[0].dtype), reduce_precision.params
    return bool(params["exponent_bits"] >= own.nexp and params["mantissa_bits"] >= own.nmant)


def reduced_axes(eqn: JaxprEqn) -> tuple[int, ...]:
    return tuple(map(int, eqn.params["axes"]))

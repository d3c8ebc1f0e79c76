"""All that depends on the version of JAX, or on the parameters of its primitives.

The rewrite asks here what an equation does, and never reads a parameter of JAX's itself.

JAX is moving `scan`, `checkpoint` and the custom rules to "high" primitives, behind the flags
`jax_scan3`, `jax_remat3`, `jax_custom_vjp3` and `jax_custom_jvp3`. All of those are one primitive,
whose only parameter is an object that says which it is. `kind` gives both forms the same name.
"""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero
from jax.extend import core
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn
from jax.interpreters import ad, partial_eval

_KINDS = {
    "remat2": "checkpoint",
    "RematTraced": "checkpoint",
    "custom_jvp_call": "custom_jvp",
    "CustomJVPTraced": "custom_jvp",
    "custom_vjp_call": "custom_vjp",
    "CustomVJPTraced": "custom_vjp",
    "Scan3": "scan",
    "CheckpointName": "name",
    "ragged_dot_general": "ragged_dot",
}


def _high(eqn: JaxprEqn) -> Any:
    return eqn.params["_prim"] if eqn.primitive.name == "call_hi_primitive" else None


def is_high(eqn: JaxprEqn) -> bool:
    return _high(eqn) is not None


def kind(eqn: JaxprEqn) -> str:
    """The name of the equation's primitive, as users know it."""
    name = eqn.primitive.name if (high := _high(eqn)) is None else type(high).__name__
    return _KINDS.get(name, name)


def avals_of(eqn: JaxprEqn) -> list[Any]:
    """The abstract values of its operands, then of its results."""
    return [atom.aval for atom in (*eqn.invars, *eqn.outvars)]


def has_effects(eqn: JaxprEqn) -> bool:
    # A high scan writes its carry to references, and does not declare that.
    return bool(eqn.effects) or (is_high(eqn) and kind(eqn) == "scan")


def bind(eqn: JaxprEqn, operands: Sequence[Any], **changes: Any) -> list[Array]:
    """Runs the equation on `operands`."""
    result = eqn.primitive.bind(*operands, **eqn.primitive.get_bind_params(eqn.params | changes))
    return list(result) if eqn.primitive.multiple_results else [result]


def opened(function: Any) -> tuple[Jaxpr, Sequence[Any]]:
    """A function's jaxpr and the values of its constants. Newer versions keep both in one."""
    return (
        (function.jaxpr, function.consts) if isinstance(function, ClosedJaxpr) else (function, ())
    )


def constants_first(function: ClosedJaxpr) -> tuple[Jaxpr, Sequence[Any]]:
    """The same, but the jaxpr takes those constants as its first arguments."""
    jaxpr, consts = opened(function)
    return jaxpr.replace(constvars=[], invars=[*jaxpr.constvars, *jaxpr.invars]), consts


def define_pruning(primitive: core.Primitive, rule: Callable[[list[bool], JaxprEqn], Any]) -> None:
    """`rule` gets which results are used, and the equation. Newer versions pass more between."""
    partial_eval.dce_rules[primitive] = lambda used, *rest: rule(used, rest[-1])


def changed_functions(eqn: JaxprEqn, change: Callable[[Any], Any]) -> dict[str, Any]:
    """The parameters that hold jaxprs, with `change` applied to each. `bind` takes these."""
    return {
        name: tuple(map(change, value)) if name == "branches" else change(value)
        for name, value in eqn.params.items()
        if name in ("jaxpr", "body_jaxpr", "branches")
    }


def functions(eqn: JaxprEqn) -> list[Any]:
    """The jaxprs that the equation holds."""
    high = _high(eqn)
    held = (eqn.params if high is None else high.params).values()
    found = [item for value in held for item in (value if isinstance(value, tuple) else (value,))]
    found = [item.jaxpr if isinstance(item, jax.stages.Traced) else item for item in found]
    return [item for item in found if isinstance(item, Jaxpr | ClosedJaxpr)]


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


# Products and lookups


class Dot(NamedTuple):
    summed: tuple[Sequence[int], Sequence[int]]  # the axes of each operand
    batch: tuple[Sequence[int], Sequence[int]]
    precision: Any

    @property
    def names_algorithm(self) -> bool:
        return self.precision is not None and not isinstance(self.precision, tuple)


def asks_for_bf16(precision: Any) -> bool:
    """Whether it names the algorithm that rounds both sides to bfloat16, and sums in float32."""
    preset = lax.DotAlgorithmPreset.BF16_BF16_F32
    return precision is preset or (isinstance(precision, str) and precision == preset.name)


def dot(eqn: JaxprEqn) -> Dot:
    (summed, batch), precision = eqn.params["dimension_numbers"], eqn.params["precision"]
    # `jax.nn.dot_product_attention` names this one. Kernels multiply bf16 operands just so.
    is_narrow = all(getattr(atom.aval, "dtype", None) == jnp.bfloat16 for atom in eqn.invars)
    is_usual = is_narrow and asks_for_bf16(precision)
    return Dot(summed, batch, None if is_usual else precision)


@dataclasses.dataclass(frozen=True)
class RaggedDot:
    """A `ragged_dot` whose groups are runs of rows, each with a matrix of its own."""

    dot: Dot
    ragged: int  # the left operand's axis that is cut into groups
    group: int  # the right operand's axis of matrices
    dtype: Any

    def __call__(self, x: Array, w: Array, sizes: Array) -> Array:
        numbers = lax.RaggedDotDimensionNumbers(self.dot[:2], [self.ragged], [self.group])
        return lax.ragged_dot_general(x, w, sizes, numbers, self.dot.precision, self.dtype)


def ragged_dot(eqn: JaxprEqn) -> RaggedDot | None:
    """`None` for the other kinds, in which the ragged axis is summed or there are batch axes."""
    numbers = eqn.params["ragged_dot_dimension_numbers"]
    (summed, batch), groups = numbers.dot_dimension_numbers, numbers.rhs_group_dimensions
    if batch[0] or len(groups) != 1 or eqn.params["group_offset"] is not None:
        return None
    product = Dot(tuple(map(tuple, summed)), ((), ()), eqn.params["precision"])  # type: ignore[arg-type]
    return RaggedDot(product, numbers.lhs_ragged_dimensions[0], groups[0], avals_of(eqn)[-1].dtype)


def is_saved(policy: Callable[..., Any], dot: Dot, avals: Sequence[Any], dtype: Any) -> Any:
    """What a checkpoint's policy says of such a `dot_general`."""
    return policy(
        lax.dot_general_p,
        *avals,
        dimension_numbers=(dot.summed, dot.batch),
        precision=dot.precision,
        preferred_element_type=dtype,
        out_sharding=None,
    )


@dataclasses.dataclass(frozen=True)
class Gather:
    """A `gather`, which can be run on other arrays than its own."""

    numbers: lax.GatherDimensionNumbers
    sizes: tuple[int, ...]  # of each slice
    fills: bool  # whether an index out of range gives `fill`. If not, it is clamped.
    fill: str  # as text, because NaN equals nothing, and would defeat every cache

    @property
    def indexed(self) -> tuple[int, ...]:
        """The operand's axes that the indices choose along."""
        return (*self.numbers.start_index_map, *self.numbers.operand_batching_dims)

    @property
    def kept(self) -> dict[int, int]:
        """For each axis of the operand that the result has too, its place there."""
        gone = (*self.numbers.collapsed_slice_dims, *self.numbers.operand_batching_dims)
        axes = [axis for axis in range(len(self.sizes)) if axis not in gone]
        return dict(zip(axes, self.numbers.offset_dims, strict=True))

    def takes_matrices(self, shape: Sequence[int]) -> bool:
        """Whether it picks whole matrices, or larger arrays, out of a stack of this shape."""
        picked = [axis for axis, size in enumerate(self.sizes) if size < shape[axis]]
        return (
            bool(picked)
            and all(self.sizes[axis] == 1 and axis in self.indexed for axis in picked)
            and sum(size > 1 for size in self.sizes) > 1
        )

    def __call__(self, array: Array, indices: Array, fill: Any) -> Array:
        """An axis that `array` has only one entry of is not sliced further."""
        sizes = tuple(map(min, self.sizes, array.shape))
        mode = "fill" if self.fills else "clip"
        return lax.gather(array, indices, self.numbers, sizes, mode=mode, fill_value=fill)


def gather(eqn: JaxprEqn) -> Gather:
    params = eqn.params
    fills = params["mode"] == lax.GatherScatterMode.FILL_OR_DROP
    fill = str(float(params["fill_value"])) if fills else "0"
    return Gather(params["dimension_numbers"], tuple(params["slice_sizes"]), fills, fill)


@dataclasses.dataclass(frozen=True)
class Update:
    """A `dynamic_update_slice` or a `scatter`, described by the gather of the entries it writes."""

    gather: Gather
    is_slice: bool

    def __call__(self, array: Array, values: Array, at: Array) -> Array:
        if self.is_slice:
            return lax.dynamic_update_slice(array, values, list(at), allow_negative_indices=False)
        numbers = lax.ScatterDimensionNumbers(*self.gather.numbers)
        return lax.scatter(array, at, values, numbers, mode="drop" if self.gather.fills else "clip")

    def reading(self, array: Array, at: Array, fill: Any) -> Array:
        return self.gather(array, at, fill)

    def whole_axes(self, shape: Sequence[int], values_rank: int) -> int:
        """How many of the array's last axes it writes whole, from the last axes of the values."""
        for count, axis in enumerate(reversed(range(len(shape)))):
            is_last = self.gather.kept.get(axis) == values_rank - 1 - count
            if not is_last or self.gather.sizes[axis] < shape[axis]:
                return count
        return len(shape)


def update(eqn: JaxprEqn, arrays: Sequence[Array]) -> tuple[Update, dict[str, Array]]:
    """The equation, and its operands as an `Update` takes them."""
    array, every = arrays[0], tuple(range(arrays[0].ndim))
    if kind(eqn) == "dynamic_update_slice":
        values, starts = arrays[1], zip(arrays[2:], array.shape, arrays[1].shape, strict=True)
        at = jnp.stack([jnp.int32(_clamped(start, n - size)) for start, n, size in starts])
        reading = Gather(lax.GatherDimensionNumbers(every, (), every), values.shape, False, "0")
    else:
        (at, values), numbers = arrays[1:], eqn.params["dimension_numbers"]
        gone = (*numbers.inserted_window_dims, *numbers.operand_batching_dims)
        window = iter(numbers.update_window_dims)
        sizes = tuple(1 if axis in gone else values.shape[next(window)] for axis in every)
        drops = eqn.params["mode"] != lax.GatherScatterMode.CLIP
        reading = Gather(lax.GatherDimensionNumbers(*numbers), sizes, drops, "0")
    return Update(reading, kind(eqn) != "scatter"), {"array": array, "values": values, "at": at}


def do_the_same(a: JaxprEqn, b: JaxprEqn) -> bool:
    """Whether two equations give equal results for equal operands."""
    return a.primitive is b.primitive and not a.effects and a.params == b.params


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


# Elementwise equations and reductions


def exponent(power: JaxprEqn) -> float | None:
    """That of a `pow` or an `integer_pow`, if it is one number that is known already."""
    if kind(power) == "integer_pow":
        return float(power.params["y"])
    atom = power.invars[1]
    return float(atom.val) if isinstance(atom, core.Literal) and not jnp.ndim(atom.val) else None


def names_accuracy(eqn: JaxprEqn) -> bool:
    return eqn.params.get("accuracy") is not None


def reduced_axes(eqn: JaxprEqn) -> tuple[int, ...]:
    return tuple(map(int, eqn.params["axes"]))


# Equations that only move values about

SLICES = ("slice", "dynamic_slice", "split", "unstack")
RESHAPES = ("reshape", "squeeze", "broadcast_in_dim")
# These change where a value lies, or what is known about it, and none of its entries.
MARKS = ("copy", "copy_p", "name", "pvary", "sharding_constraint", "reshard", "device_put")
UPDATES = ("dynamic_update_slice", "scatter", "scatter-add", "scatter_add")


def permutation(eqn: JaxprEqn) -> tuple[int, ...]:
    return tuple(eqn.params["permutation"])


def keeps_order(eqn: JaxprEqn) -> bool:
    """Whether one of `RESHAPES` gives the same entries in the same order."""
    if eqn.primitive.name == "reshape" and eqn.params["dimensions"] is not None:
        return False
    axes = list(eqn.params.get("broadcast_dimensions", ()))
    return axes == sorted(axes) and avals_of(eqn)[0].size == avals_of(eqn)[-1].size


def broadcast_places(broadcast: JaxprEqn) -> list[int]:
    """For each axis of the operand, its place in the result."""
    return list(broadcast.params["broadcast_dimensions"])


def repeated_axes(broadcast: JaxprEqn) -> list[int] | None:
    """The axes along which its result repeats the operand. `None` if it also transposes."""
    places, (old, *_, new) = broadcast_places(broadcast), avals_of(broadcast)
    sizes = dict(zip(places, old.shape, strict=True))
    repeated = [axis for axis, size in enumerate(new.shape) if size != sizes.get(axis, 1)]
    return repeated if places == sorted(places) else None


def joined_axis(eqn: JaxprEqn) -> int:
    """The axis of a `stack` or a `concatenate`."""
    return int(eqn.params["axis" if kind(eqn) == "stack" else "dimension"])


def reshards(convert: JaxprEqn) -> bool:
    return convert.params["sharding"] is not None


def slice_steps(eqn: JaxprEqn) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """Where a `slice` starts along each axis, and its strides."""
    starts = tuple(map(int, eqn.params["start_indices"]))
    return starts, tuple(map(int, eqn.params["strides"] or [1] * len(starts)))


def windows(eqn: JaxprEqn, starts: Sequence[Any]) -> list[list[tuple[Any, int]]] | None:
    """For each result of one of `SLICES`, its start and size along each axis of the operand.

    `starts` are the operands after the first. A slice with strides gives `None`.
    """
    name, params, shape = eqn.primitive.name, eqn.params, avals_of(eqn)[0].shape
    sizes = avals_of(eqn)[-1].shape
    if name == "slice":
        has_strides = any(stride != 1 for stride in params["strides"] or ())
        return None if has_strides else [list(zip(params["start_indices"], sizes, strict=True))]
    if name == "dynamic_slice":
        clamped = [_clamped(s, n - size) for s, n, size in zip(starts, shape, sizes, strict=True)]
        return [list(zip(clamped, sizes, strict=True))]
    axis = params["axis"]
    parts = [int(size) for size in params.get("sizes", [1] * shape[axis])]
    return [
        [(sum(parts[:i]), size) if a == axis else (0, n) for a, n in enumerate(shape)]
        for i, size in enumerate(parts)
    ]


def _clamped(start: Any, last: int) -> Any:
    if not last or not isinstance(start, jax.core.Tracer):
        return min(max(int(start), 0), last) if last else 0
    return jnp.clip(start, 0, min(last, jnp.iinfo(start.dtype).max)).astype(jnp.int32)


# Equations that hold functions. Each `rebind_` runs one with new functions, which take `extras`
# ahead of their own arguments.


def is_plain_jit(eqn: JaxprEqn) -> bool:
    """Whether inlining it loses nothing: it holds no constants and places no arrays."""
    params = eqn.params
    shardings = (*params["in_shardings"], *params["out_shardings"])
    return not (
        params["jaxpr"].consts
        or any(isinstance(sharding, jax.sharding.Sharding) for sharding in shardings)
        or any(layout is not None for layout in (*params["in_layouts"], *params["out_layouts"]))
    )


@functools.cache
def _unspecified_sharding() -> Any:
    """JAX has no public name for it, so it is taken from a `jit` that names no sharding."""
    traced = jax.make_jaxpr(jax.jit(lambda x: -x))(jax.ShapeDtypeStruct((), jnp.float32))
    return traced.eqns[0].params["in_shardings"][0]


def rebind_jit(
    eqn: JaxprEqn, function: ClosedJaxpr, extras: Sequence[Array], operands: Sequence[Array]
) -> list[Array]:
    """An argument or a result whose shape has changed loses its sharding and its layout."""

    def kept(name: str, blank: Any, old: Sequence[Any], new: Sequence[Any]) -> tuple[Any, ...]:
        added = len(new) - len(old)
        rows = zip(eqn.params[name], old, new[added:], strict=True)
        same = [
            entry if getattr(a, "shape", 0) == getattr(b, "shape", 0) else blank
            for entry, a, b in rows
        ]
        return (blank,) * added + tuple(same)

    old, unspecified = eqn.params["jaxpr"], _unspecified_sharding()
    inputs, outputs = (old.in_avals, function.in_avals), (old.out_avals, function.out_avals)
    return bind(
        eqn,
        [*extras, *operands],
        jaxpr=function,
        in_shardings=kept("in_shardings", unspecified, *inputs),
        in_layouts=kept("in_layouts", None, *inputs),
        donated_invars=kept("donated_invars", False, *inputs),
        out_shardings=kept("out_shardings", unspecified, *outputs),
        out_layouts=kept("out_layouts", None, *outputs),
    )


def rebind_cond(
    eqn: JaxprEqn,
    branches: Sequence[ClosedJaxpr],
    extras: Sequence[Array],
    operands: Sequence[Array],
) -> list[Array]:
    """The first of `operands` chooses the branch, and is no argument of it."""
    return bind(eqn, [operands[0], *extras, *operands[1:]], branches=tuple(branches))


class While(NamedTuple):
    """Its operands are the constants of `test`, those of `body`, and the carry."""

    test: Any
    body: Any
    test_constants: int
    body_constants: int


def while_loop(eqn: JaxprEqn) -> While:
    names = ("cond_jaxpr", "body_jaxpr", "cond_nconsts", "body_nconsts")
    return While(*(eqn.params[name] for name in names))


def rebind_while(eqn: JaxprEqn, loop: While, operands: Sequence[Array]) -> list[Array]:
    names = ("cond_jaxpr", "body_jaxpr", "cond_nconsts", "body_nconsts")
    return bind(eqn, operands, **dict(zip(names, loop, strict=True)))


class Scan(NamedTuple):
    """The body takes one argument for each operand, and returns the carry first."""

    body: Any
    carried: Sequence[int]  # positions among the operands
    sliced: Sequence[int]
    length: Any
    reverse: bool
    unroll: int


def scan(eqn: JaxprEqn) -> Scan:
    high, count = _high(eqn), len(eqn.invars)
    params = eqn.params if high is None else high.params
    options = params["length"], params["reverse"], params["unroll"]
    if high is not None:  # It keeps its carry in references, which are among the constants.
        sliced = [i for i, is_sliced in enumerate(params["extensives"]) if is_sliced]
        return Scan(params["jaxpr"], (), sliced, *options)
    if "ft_in" in params:
        fixed, carried, _ = map(len, params["ft_in"].unpack())
    else:  # jax 0.10
        fixed, carried = params["num_consts"], params["num_carry"]
    end = fixed + carried
    return Scan(params["jaxpr"], range(fixed, end), range(end, count), *options)


def is_behind_barrier(checkpoint: JaxprEqn) -> bool:
    """Whether it is part of a backward pass, whose operands all cross an optimization barrier."""
    params = checkpoint.params
    return not is_high(checkpoint) and bool(params["differentiated"] and params["prevent_cse"])


def rebind_checkpoint(
    eqn: JaxprEqn,
    function: ClosedJaxpr,
    extras: Sequence[Array],
    operands: Sequence[Array],
    change_policy: Callable[[Any], Any],
    unguarded: Sequence[int],
) -> list[Array]:
    """The operands at the positions in `unguarded` cross no barrier, if the others do."""
    high = _high(eqn)
    params = eqn.params if high is None else high.params
    policy, barriers = change_policy(params["policy"]), params.get("prevent_cse", True)
    if high is None:
        extras = [*function.consts, *extras]
    if unguarded and is_behind_barrier(eqn):
        each = barriers if isinstance(barriers, tuple) else (barriers,) * len(operands)
        barriers = tuple(barrier and i not in unguarded for i, barrier in enumerate(each))
    if isinstance(barriers, tuple):
        barriers = (any(barriers),) * len(extras) + barriers
    if high is not None:
        saving = jax.checkpoint(core.jaxpr_as_fun(function), policy=policy, prevent_cse=barriers)
        return saving(*extras, *operands)
    jaxpr, _ = constants_first(function)
    return bind(eqn, [*extras, *operands], jaxpr=jaxpr, policy=policy, prevent_cse=barriers)


def custom_rule_arguments(eqn: JaxprEqn) -> Sequence[int]:
    """The positions of the operands that the function of a custom rule takes."""
    (function,), count = functions(eqn), len(eqn.invars)
    # A high custom_vjp may have operands for its forward rule alone, after the constants.
    unused = count - len(opened(function)[0].invars)
    start = len(jax.tree.leaves(_high(eqn).in_avals[0])) if unused else 0
    return [*range(start), *range(start + unused, count)]


def rebind_custom_rule(
    eqn: JaxprEqn, function: ClosedJaxpr, extras: Sequence[Array], operands: Sequence[Array]
) -> list[Array]:
    """The rules are kept, and see `operands` alone."""
    if not is_high(eqn) and not extras:
        return bind(eqn, operands, call_jaxpr=function)
    # The rules were written for exactly these operands. So the equation, as it was, becomes the
    # rule of a new function that takes more.
    taken, first = custom_rule_arguments(eqn), len(extras)
    count = first + len(operands)

    def value(*arrays: Array) -> list[Array]:
        return core.jaxpr_as_fun(function)(*arrays[:first], *(arrays[first + i] for i in taken))

    def original(arrays: Sequence[Array], moved: dict[int, Array]) -> list[Array]:
        return bind(eqn, [moved.get(i, arrays[i]) for i in range(first, count)])

    def jvp(arrays: Sequence[Array], tangents: Sequence[Any]) -> Any:
        moving = [i for i in range(first, count) if not isinstance(tangents[i], SymbolicZero)]
        at, along = ({i: values[i] for i in moving} for values in (arrays, tangents))
        return jax.jvp(functools.partial(original, arrays), [at], [along])

    def forward(*arrays: Any) -> Any:
        moving: Sequence[int] = range(first, count)
        if not is_high(eqn):  # The old form refuses a derivative for what its function closes over.
            moving, arrays = (
                [i for i in moving if arrays[i].perturbed],
                tuple(a.value for a in arrays),
            )
        return jax.vjp(functools.partial(original, arrays), {i: arrays[i] for i in moving})

    def backward(pull_back: Any, cotangents: Sequence[Any]) -> Any:
        dense = [
            ad.zeros_like_aval(g.aval) if isinstance(g, SymbolicZero) else g for g in cotangents
        ]
        return tuple(map(pull_back(dense)[0].get, range(count)))

    ruled: Any
    if kind(eqn) == "custom_jvp":
        ruled = jax.custom_jvp(value)
        ruled.defjvp(jvp, symbolic_zeros=True)
    else:
        ruled = jax.custom_vjp(value)
        ruled.defvjp(forward, backward, symbolic_zeros=not is_high(eqn))
    return ruled(*extras, *operands)


def shard_map_specs(eqn: JaxprEqn) -> Sequence[jax.sharding.PartitionSpec]:
    return eqn.params["in_specs"]


def shard_map_mesh(eqn: JaxprEqn) -> Any:
    return eqn.params["mesh"]


def shard_map_like(eqn: JaxprEqn, fun: Callable[..., Any], in_specs: Any) -> Callable[..., Any]:
    """`fun`, which returns a list, mapped over the same mesh axes as the equation's function."""
    params = eqn.params
    return jax.shard_map(
        fun,
        mesh=params["mesh"],
        in_specs=in_specs,
        out_specs=list(params["out_specs"]),
        axis_names=params["newly_manual_axes"],
        check_vma=params["check_vma"],
    )

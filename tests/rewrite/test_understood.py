"""The table of the parameters that we know, against the installed version of JAX."""

import jax
import jax.numpy as jnp
import pytest
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

from jax_biasfc._base import equations, jax_compat

pytestmark = pytest.mark.usefixtures("standard_promotion")
ARGUMENTS = jnp.ones((2, 2)), jnp.zeros(2, jnp.int32)


def every_primitive(x, i):
    automatic, explicit = (
        jax.make_mesh((1,), ["a"], (t,)) for t in (AxisType.Auto, AxisType.Explicit)
    )
    ruled, truth, at = jax.custom_vjp(lambda x: -x), x > 0, (i[0], i[1])
    ruled.defvjp(lambda x: (-x, None), lambda _, g: (g,))
    unary = "sqrt rsqrt exp logistic tanh erf erfc neg abs square is_finite"
    for name in f"{unary} log log1p expm1 sin cos floor".split():
        getattr(lax, name)(x)
    for name in ["add", "sub", "mul", "div", "max", "min", "pow", "lt", "le", "ge", "eq", "ne"]:
        getattr(lax, name)(x, x)
    return (
        (truth & truth, truth | truth, truth ^ truth, ~truth, lax.select(truth, x, x)),
        (i << i, i >> i, lax.shift_right_logical(i, i), lax.iota("int32", 3), lax.clamp(x, x, x)),
        (x**2, x.astype("bfloat16"), x.sum(0), x.max(0), x.T, x.reshape(-1), x[None], x[1:]),
        (lax.dynamic_slice(x, at, (1, 1)), lax.dynamic_update_slice(x, x, at), x.at[i].set(1)),
        (jnp.split(x, 2), jnp.unstack(x), jnp.stack([x, x]), jnp.concatenate([x, x]), x[i]),
        (jnp.take(x, i, axis=0), x @ x, lax.ragged_dot(x, jnp.stack([x, x]), i)),
        (lax.conv(x[None], x[None], [1], "SAME"), jnp.pad(x, 1), lax.rev(x, [0])),
        lax.reduce_window(x, 0.0, lax.add, (1, 2)),
        jax.grad(lambda x: lax.reduce_window(x, -jnp.inf, lax.max, (1, 2)).sum())(x),
        lax.reduce_precision(x, 8, 7),
        (jnp.copy(x), lax.stop_gradient(x), checkpoint_name(x, "x"), jax.device_put(x)),
        (jax.grad(lambda x: (x * jnp.tanh(x)).sum())(x), jax.ffi.ffi_call("none", x)(x)),
        (jax.nn.relu(x), ruled(x), jax.checkpoint(jnp.exp)(x), lax.map(jnp.exp, x)),
        (lax.cond(i[0] > 0, jnp.exp, jnp.tanh, x), lax.while_loop(lambda c: c < 1, jnp.abs, i[0])),
        lax.with_sharding_constraint(x, NamedSharding(automatic, P("a"))),
        jax.sharding.reshard(x, NamedSharding(explicit, P("a"))),
        jax.shard_map(
            lambda x: lax.pcast(x, "a", to="varying"),
            mesh=automatic,
            in_specs=P(),
            out_specs=P("a"),
        )(x),
    )


def equations_of(fun, **options):
    outer = jax.make_jaxpr(fun, **options)(*ARGUMENTS).eqns
    return [inner for eqn in outer for inner in (eqn, *equations.equations_inside(eqn))]


def test_every_parameter_of_this_version_is_known():
    found = [(jax_compat.kind(eqn), eqn) for eqn in equations_of(every_primitive)]
    # Only JAX's own transformations make a closed_call, and only newer ones have the other.
    assert set(equations.PARAMETERS) - {kind for kind, _ in found} <= {
        "closed_call",
        "one_minus_square",
    }
    assert not {
        f"{kind}: {name}"
        for kind, eqn in found
        if kind in equations.PARAMETERS
        for name in equations.unknown_parameters(eqn)
    }


@pytest.mark.parametrize(
    ("fun", "unknown"),
    [
        (lambda x, i: x.at[i].apply(jnp.negative), ["update_jaxpr"]),
        (lambda x, i: lax.reshape(x, (4,), (1, 0)), ["dimensions"]),
        (lambda x, i: lax.exp(x, accuracy=lax.AccuracyMode.HIGHEST), ["accuracy"]),
        (lambda x, i: lax.mul(i, i, out_dtype=jnp.int8), ["out_dtype"]),
        (lambda x, i: lax.cumsum(x), ["axis", "reverse"]),
    ],
)
def test_an_unknown_value_is_not_understood(fun, unknown):
    eqn = jax.make_jaxpr(fun)(*ARGUMENTS).eqns[-1]
    assert sorted(equations.unknown_parameters(eqn)) == unknown
    assert not equations.is_understood(eqn)


def test_a_new_parameter_is_not_understood():
    (eqn,) = equations_of(lambda x, i: x @ x)
    assert equations.is_understood(eqn)
    assert not equations.is_understood(eqn.replace(params=eqn.params | {"rounding": None}))


def test_collectives_are_told_from_reductions():
    def fun(x, i):
        return (
            x.sum(0),
            lax.psum(x, "a"),
            lax.ppermute(x, "a", [(0, 1), (1, 0)]),
            lax.axis_index("a"),
        )

    found = equations_of(fun, axis_env=[("a", 2)])
    assert list(map(equations.is_collective, found)) == [False, True, True, True]

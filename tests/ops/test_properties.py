"""Random shapes and options: values against NumPy, and gradients against the reference."""

import math

import hypothesis.extra.numpy as arrays
import jax
import numpy as np
from helpers import call, check, check_like_reference, integers, ops_for
from hypothesis import given, settings
from hypothesis import strategies as st

# Each example compiles four programs. `--hypothesis-profile=thorough` draws many more.
FEW = settings(max_examples=settings().max_examples // 3)
ACTIVATIONS = st.sampled_from([None, "relu", "relu6"])


def shapes(low, high):
    # Sizes of 1 are where an axis is most easily mistaken for another kind.
    return st.lists(st.sampled_from([2, 1, 3, 9]), min_size=low, max_size=high).map(tuple)


def check_both_ways(op, operand_shapes, **options):
    rng = np.random.default_rng(0)
    args = [integers(rng, *shape) for shape in operand_shapes]
    check(ops_for("native"), [call(op, *args, **options)])

    def program(ops, args):
        y, pull_back = jax.vjp(lambda args: getattr(ops, op)(*args, **options), args)
        return abs(y) + 1, pull_back(y + 1)

    check_like_reference(program, args)


@FEW
@given(shapes(0, 2), shapes(1, 2), shapes(1, 2), st.booleans(), ACTIVATIONS)
def test_fc(rows, k, n, transpose_w, activation):
    check_both_ways(
        "fc",
        [(*rows, *k[::-1]), n + k if transpose_w else k + n, (math.prod(n),)],
        x_num_col_dims=len(rows),
        w_num_col_dims=len(n if transpose_w else k),
        transpose_w=transpose_w,
        activation=activation,
    )


@FEW
@given(arrays.mutually_broadcastable_shapes(signature="(h,w),(w)->(h)", max_dims=3, max_side=4))
def test_gemv(broadcast):
    check_both_ways("gemv", [*broadcast.input_shapes, broadcast.result_shape[-1:]])


@FEW
@given(shapes(0, 2), shapes(0, 2), shapes(0, 2), ACTIVATIONS)
def test_bias_add(outer, channels, inner, activation):
    x = outer + channels + inner
    check_both_ways("bias_add", [x, channels], axis=len(outer), activation=activation)


@FEW
@given(shapes(2, 5), st.lists(st.booleans(), min_size=5, max_size=5), ACTIVATIONS)
def test_axpy(x, varies, activation):
    scale = [size if kept else 1 for size, kept in zip(x, varies, strict=False)]
    check_both_ways("axpy", [scale, x, x], activation=activation)

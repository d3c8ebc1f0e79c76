"""Bad arguments fail while tracing, and the message names the op, the argument and the value."""

import re

import jax
import numpy as np
import pytest
from helpers import call, ops_for

import jax_biasfc as bfc


def f(*shape, dtype=np.float32):
    return np.zeros(shape, dtype)


def i8(*shape):
    return f(*shape, dtype=np.int8)


X, W, STACK = f(2, 3), f(3, 4), f(5, 3, 4)
X8, W8, IMAGE = i8(2, 3), i8(3, 4), f(2, 3, 4)

# Each call, and the parts that its message must hold in this order.
BAD_VALUES = [
    (call("fc", X, f(5, 4)), "x|(2, 3)|K = 3|w|(5, 4)|K = 5"),
    (call("fc", X, W, transpose_w=True), "[N, K]|K = 4"),
    (call("fc", f(), W), "x|rank 1|scalar"),
    (call("fc", X, f(3)), "w|rank 2|(3,)"),
    (call("fc", X, W, f(3)), "b|(4,) or (1, 4)|(3,)"),
    (call("fc", X, W, f(2, 4)), "b|(2, 4)"),
    (call("fc", X, W, 1.0), "b|()"),
    (call("fc", X, W, activation="tanh"), "activation|'relu'|'tanh'"),
    (call("fc", X, W, activation=jax.nn.relu), "activation|'relu'"),
    (call("fc", X, W, activation=["relu"]), "activation|['relu']"),
    (call("fc", X, W, x_num_col_dims=2), "x_num_col_dims|[0, 1]|2"),
    (call("fc", X, W, w_num_col_dims=0), "w_num_col_dims|[1, 1]|0"),
    (call("fc", X, W, w_index=0), "w_index|stack|(3, 4)"),
    (call("fc", X, f(0, 3, 4), w_index=0), "w_index|at least one|(0, 3, 4)"),
    (call("fc", X, STACK, w_index=np.arange(2)), "w_index|scalar|(2,)"),
    (call("fc", X, W, precision="best"), "precision|'best'"),
    (call("xw_plus_b", f(2, 2, 3), W, f(4)), "x|rank 1 or 2|(2, 2, 3)"),
    (call("xw_plus_b", X, f(3, 2, 2), f(4)), "w|rank 2|(3, 2, 2)"),
    (call("xw_plus_b", X, W, f(4, 1)), "b|(4, 1)"),
    (call("gemv", f(3), f(3)), "a|rank 2|(3,)"),
    (call("gemv", W, f(3)), "x|[..., 4]|(3,)"),
    (call("gemv", W, f()), "x|[..., 4]|()"),
    (call("gemv", STACK, f(2, 4)), "broadcast|(5, 3, 4)|(2, 4)"),
    (call("gemv", W, f(4), f(1, 3)), "b|(3,)|(1, 3)"),
    (call("bias_add", X, f(1)), "b|(3,)|(1,)|does not broadcast"),
    (call("bias_add", X, f(3), axis=0), "b|(2,)|(3,)"),
    (call("bias_add", X, f(3), axis=2), "axis|[-2, 1]|2"),
    (call("bias_add", X, f(3, 1), axis=1), "b|(3, 1)"),
    (call("bias_add", X, IMAGE), "b|(2, 3, 4)|more axes"),
    (call("axpy", f(3), f(3), f(3)), "x|rank 2|(3,)"),
    (call("axpy", X, IMAGE, X), "y|(2, 3, 4)|(2, 3)"),
    (call("axpy", X, IMAGE, IMAGE), "scale|(2, 4)|channel_axis=-1|(2, 3)"),
    (call("axpy", 2.0, IMAGE, IMAGE), "scale|()"),
    (call("axpy", f(2, 2, 1), IMAGE, IMAGE), "scale|(2, 2, 1)|broadcast"),
    (call("axpy", X, IMAGE, IMAGE, channel_axis=3), "channel_axis|[-3, 2]|3"),
    (call("axpy", f(2, 2), IMAGE, IMAGE, channel_axis=0), "channel_axis|batch"),
    (call("fc_int8", i8(1, 131072), i8(131072, 1)), "K|131071|131072"),
    (call("fc_int8", i8(1, 65794), i8(65794, 1), w_zero_point=0), "K|65793|65794"),
    (call("fc_int8", f(33026, dtype="u1"), f(33026, 1, dtype="u1")), "K|33025|33026"),
    (call("fc_int8", X8, W8, x_zero_point=128), "x_zero_point|[-128, 127]|int8|128"),
    (call("fc_int8", X8, W8, x_zero_point=2**70), "x_zero_point|[-128, 127]"),
    (call("fc_int8", X8, W8.view("u1"), w_zero_point=-np.arange(4)), "w_zero_point|[0, 255]|-1"),
    (call("fc_int8", X8, W8, None, 1.0, out_zero_point=200), "out_zero_point|out_dtype is int8"),
    (call("fc_int8", X8, W8, out_zero_point=1), "out_zero_point|scale|int32"),
    (call("fc_int8", X8, W8, x_zero_point=i8(2)), "x_zero_point|()|(2,)"),
    (call("fc_int8", X8, W8, w_zero_point=i8(3)), "w_zero_point|(4,)|(3,)"),
    (call("fc_int8", X8, W8, f(4)), "float b|scale"),
    (call("fc_int8", X8, W8, None, f(3)), "scale|(4,)|(3,)"),
    (call("fc_int8", X8, W8, out_dtype=np.int8), "out_dtype|int8 without scale"),
    (call("fc_int8", X8, W8, None, 1.0, out_dtype=np.int32), "out_dtype|int32 with scale"),
    (call("fc_int8", X8, W8, None, 1.0, activation="relu6"), "activation|int8|'relu6'"),
    (call("fc_int8", X8, W8, activation="gelu"), "activation|int32|'gelu'"),
    (call("fc_int8", X8, W8, rounding="up"), "rounding|'half_even'|'up'"),
]
BAD_TYPES = [
    (call("fc", X.tolist(), W), "x|array|list"),
    (call("fc", X, None), "w|array|None"),
    (call("fc", X, W, "relu"), "b|array|str"),
    (call("fc", X, np.array([["a"]])), "w|numbers|U1"),
    (call("fc", X, W, transpose_w="yes"), "transpose_w|True or False|'yes'"),
    (call("fc", X, W, x_num_col_dims=1.0), "x_num_col_dims|integer|1.0"),
    (call("fc", X, STACK, w_index=1.0), "w_index|integer|float"),
    (call("fc", X, STACK, w_index=True), "w_index|integer|bool"),
    (call("fc", X, W, preferred_element_type=np.int32), "preferred_element_type|float|int32"),
    (call("fc", X, W, preferred_element_type="wide"), "preferred_element_type|dtype|'wide'"),
    (call("fc", X * 1j, W, preferred_element_type=np.float32), "preferred_element_type|complex"),
    (call("xw_plus_b", X, W, None), "b|array|None"),
    (call("bias_add", X, f(3), axis=(1,)), "axis|integer|(1,)"),
    (call("bias_add", X, f(3), axis=[1]), "axis|integer|[1]"),
    (call("bias_add", X, f(3), in_place="no"), "in_place|'no'"),
    (call("fc_int8", X, W8), "x|int8|float32"),
    (call("fc_int8", X8, f(3, 4, dtype=np.int16)), "w|int8 or uint8|int16"),
    (call("fc_int8", X8, W8, x_zero_point=1.0), "x_zero_point|integer|float32"),
    (call("fc_int8", X8, W8, w_zero_point="1"), "w_zero_point|array|str"),
    (call("fc_int8", X8, W8, f(4, dtype=np.uint32)), "b|int32|uint32"),
    (call("fc_int8", X8, W8, None, i8(4)), "scale|float32|int8"),
    (call("fc_int8", X8, W8, out_dtype=np.int16), "out_dtype|int16"),
]
CASES = [(ValueError, *case) for case in BAD_VALUES] + [(TypeError, *case) for case in BAD_TYPES]


@pytest.mark.parametrize(
    ("error", "bad", "parts"), CASES, ids=[f"{c.op}:{parts}" for _, c, parts in CASES]
)
def test_bad_argument(error, bad, parts):
    pattern = f"^{bad.op}: .*" + ".*".join(map(re.escape, parts.split("|")))
    for name in ("native", "reference"):
        with pytest.raises(error, match=pattern):
            getattr(ops_for(name), bad.op)(*bad.args, **bad.options)


def test_unknown_implementation():
    with pytest.raises(ValueError, match=r"gemv: implementation .*'native'.*got 'cuda'"):
        bfc.gemv(W, f(4), implementation="cuda")


def test_traced_option():
    with pytest.raises(TypeError, match="bias_add: axis must be an integer"):
        jax.jit(lambda axis: bfc.bias_add(X, f(3), axis=axis))(1)


def test_random_keys_are_not_numbers():
    with pytest.raises(TypeError, match="bias_add: b must hold numbers; got key"):
        bfc.bias_add(X, jax.random.key(0))


def test_native_says_why_it_cannot():
    with pytest.raises(TypeError, match="fc: implementation='native' needs real types"):
        bfc.fc(X * 1j, W, implementation="native")
    traced = jax.jit(ops_for("native").fc).trace(X, W)
    with pytest.raises(ValueError, match=r"fc: implementation='native' .*tpu"):
        traced.lower(lowering_platforms=("tpu",))

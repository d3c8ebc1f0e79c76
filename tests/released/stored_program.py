"""The program in native_v*.jaxexport, which calls the first release's targets.

Those files, one for each version of the targets, stand for the programs that users have saved. If
one stops working, the change that broke it needs a new target name: do not write the file again.
Each is `program` on the native ops, exported for the CPU by jax 0.10.2, with
`jax_traceback_in_locations_limit=0` to keep paths out.
"""

import jax
import numpy as np
from paths import RELEASED

import jax_biasfc as bfc

PATHS = [RELEASED / f"native_v{i}.jaxexport" for i in (1, 2)]


def arguments():
    def waves(*shape):
        return np.sin(np.arange(np.prod(shape)) ** 2).reshape(shape).astype(np.float32)

    x, w = waves(3, 64), waves(64, 20)
    q4 = bfc.quantize(w, bits=4, zero_point=True, format_version=1)
    q8 = bfc.quantize(w, group_size=None, quantize_activations=True, format_version=1)
    return x, w, waves(20), waves(2, 20, 64), q4, q8, waves(3, 5, 64)


def program(ops, x, w, b, stack, q4, q8, image):
    def with_gradients(fun, *values):
        y, pull_back = jax.vjp(fun, *values)
        return [y, *pull_back(y)]

    x8, w8 = (x * 100).astype(np.int8), (w * 100).astype(np.int8)
    return [
        *(ops.fc(x, w, b, activation=name) for name in (None, "relu", "relu6", "gelu", "silu")),
        ops.fc(x, stack, w_index=1, transpose_w=True),
        # A power of two as the scale, so that some sums land on a half.
        *(
            ops.fc_int8(x8 // 32, w8 // 32, None, 0.5, rounding=name)
            for name in ("half_even", "toward_zero", "half_away")
        ),
        ops.fc_int8(x8, w8.T, b, 0.001, transpose_w=True, activation="relu", out_dtype=np.float32),
        ops.fc(x, q8, b, activation="relu"),
        *with_gradients(lambda x: ops.fc(x, q4), x),
        *with_gradients(ops.bias_add, image, x[0]),
        *with_gradients(ops.axpy, x, image, image),
    ]

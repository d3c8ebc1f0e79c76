"""The program in zero_points_v1.jaxexport, which calls the `int8_zero_points` target.

As in stored_program.py, the file stands for programs that users have saved: do not write it again.
It is `program` on the native ops, exported for the CPU by jax 0.10.2, with
`jax_traceback_in_locations_limit=0` to keep paths out.
"""

import jax
import numpy as np
from paths import RELEASED

PATH = RELEASED / "zero_points_v1.jaxexport"


def arguments():
    def codes(*shape):
        return (np.arange(np.prod(shape)) ** 2 % 251).reshape(shape).astype(np.uint8)

    return codes(3, 40), codes(40, 20), codes(20)


def program(ops, x, w, points):
    signed = w.astype(np.int8)
    rescaled = {"x_zero_point": 119, "w_zero_point": points, "out_zero_point": points[9]}
    return [
        ops.fc_int8(x, signed.T, transpose_w=True),
        ops.fc_int8(x, w, None, 2**-10, rounding="half_away", **rescaled),
        jax.vmap(lambda x, zero: ops.fc_int8(x, signed, x_zero_point=zero))(x, points[5:8]),
    ]

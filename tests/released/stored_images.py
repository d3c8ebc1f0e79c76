"""The program in images_v1.jaxexport, which calls the targets of convolutions and pooling.

If that file stops working, the change that broke it needs a new target name: do not write the file
again. It is `accelerate(program, as_arrays=True, export_kernels=True)` with a symbolic batch,
exported for the CPU by jax 0.10.2, with `jax_traceback_in_locations_limit=0` to keep paths out.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from paths import RELEASED

import jax_biasfc as bfc

PATH = RELEASED / "images_v1.jaxexport"
# Each has a code of its own in the calls.
ACTIVATIONS = (
    *(jax.nn.relu6, jax.nn.gelu, jax.nn.silu, jax.nn.hard_swish),
    functools.partial(jax.nn.gelu, approximate=False),
)
KERNELS = ["convolution"] * (2 + len(ACTIVATIONS)) + ["max_pool", "quantized_convolution"]


def convolve(x, w, stride=1, groups=1):
    padding = [(size // 2, size // 2) for size in w.shape[2:]]
    return lax.conv_general_dilated(x, w, (stride, stride), padding, feature_group_count=groups)


def program(p, x):
    scale, bias = (p[name].reshape(1, -1, 1, 1) for name in ("scale", "bias"))
    x = jax.nn.relu(convolve(x, p["packed"]) * scale + bias)
    x = convolve(x, p["depthwise"], groups=32) + x
    x = lax.reduce_window(x, -np.inf, lax.max, (1, 1, 3, 3), (1, 1, 1, 1), "SAME")
    for activation in ACTIVATIONS:
        x = activation(convolve(x, p["pointwise"]) + bias)
    return convolve(x * jnp.tanh(x.mean((2, 3), keepdims=True)), p["pointwise"], stride=2)


@functools.cache
def arguments():
    def waves(*shape):
        return np.sin(np.arange(np.prod(shape)) ** 2).reshape(shape).astype(np.float32)

    p = {"packed": waves(32, 32, 3, 3) / 16, "depthwise": waves(32, 1, 3, 3)}
    p |= {"pointwise": waves(32, 32, 1, 1) / 4, "scale": waves(32), "bias": waves(32) / 2}
    x = waves(2, 32, 6, 6)
    return bfc.quantize_params(program, p, x, exclude=["pointwise"], format_version=3), x

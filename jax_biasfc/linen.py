"""A faster `Dense` for Flax Linen. For a whole model, use `bfc.accelerate(model.apply)`."""

import jax.numpy as jnp
from jax import Array

from jax_biasfc._base import checks, extras
from jax_biasfc._base.formulas import ACTIVATIONS
from jax_biasfc._frameworks import flax_dense, patches

with extras.needing("flax", __name__):
    from flax import linen as nn
    from flax.linen.dtypes import promote_dtype

__all__ = ["Dense"]


class Dense(nn.Dense):
    """`activation(x @ kernel + bias)`, with the arguments and parameters of `flax.linen.Dense`.

    Attributes:
        activation: `None`, `"relu"`, `"relu6"`, `"gelu"` or `"silu"`.
    """

    activation: str | None = None

    @nn.compact
    def __call__(self, inputs: Array) -> Array:
        checks.activation("Dense", self.activation)
        has_hook = (
            self.dot_general or self.dot_general_cls or self.promote_dtype is not promote_dtype
        )
        if has_hook or patches.around(nn.Dense, "__call__"):
            return ACTIVATIONS[self.activation](super().__call__(inputs))
        shape = (jnp.shape(inputs)[-1], self.features)
        kernel = self.param("kernel", self.kernel_init, shape, self.param_dtype)
        bias = None
        if self.use_bias:
            bias = self.param("bias", self.bias_init, (self.features,), self.param_dtype)
        return flax_dense.dense(
            inputs, kernel, bias, self.dtype, activation=self.activation, precision=self.precision
        )

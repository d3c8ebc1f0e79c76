"""What a program is made of, and the random arrays that it runs on."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import jax
import numpy as np

import jax_biasfc as bfc

Function = Callable[..., Any]
LEARNING_RATE = 1e-3


class Twin:
    """The same program in PyTorch: "module.function" in `twins/`, and its arguments."""

    def __init__(self, function: str, **arguments: Any) -> None:
        self.function, self.arguments = function, arguments


@dataclass
class Work:
    """A function and its arguments.

    Attributes:
        carried: how many of its first results are the first arguments of the next call, as a
            training step's state is. Its last result is then the one that is compared.
        tolerance: of that comparison, where it is not the usual one for the program's type.
        jit: makes of `fun` what the library's users call.
        accelerate: the same, with our line in it.
    """

    fun: Function
    args: tuple[Any, ...]
    twin: Twin | None = None
    carried: int = 0
    tolerance: float | None = None
    jit: Callable[[Function], Function] = jax.jit
    accelerate: Callable[[Function], Function] = bfc.accelerate

    def calls(self) -> tuple[Callable[[], Any], Callable[[], Any]]:
        """The plain call and ours."""
        return self._calling(self.jit(self.fun)), self._calling(self.accelerate(self.fun))

    def _calling(self, compiled: Function) -> Callable[[], Any]:
        # A copy for each side, since a program may donate or update its arguments.
        args = list(map_arrays(lambda a: jax.device_put(a, may_alias=False), self.args))

        def call() -> Any:
            result = compiled(*args)
            if self.carried:
                args[: self.carried], result = result[: self.carried], result[-1]
            return jax.block_until_ready(result)

        return call


def map_arrays(change: Function, tree: Any) -> Any:
    return jax.tree.map(lambda leaf: change(leaf) if isinstance(leaf, jax.Array) else leaf, tree)


def grad_outside(step_of: Callable[[Function], Function], loss: Function, **rest: Any) -> Work:
    """`grad(accelerate(loss))`, where `step_of(loss)` is the step that differentiates it."""
    return Work(step_of(loss), accelerate=lambda _: jax.jit(step_of(bfc.accelerate(loss))), **rest)


class Random:
    """Seeded arrays. They come from NumPy, because JAX would compile for each shape."""

    def __init__(self, dtype: str = "float32") -> None:
        self.dtype, self._generator = dtype, np.random.default_rng(0)

    def normal(self, *shape: int, scale: float = 1, mean: float = 0, dtype: Any = None) -> Any:
        values = self._generator.standard_normal(shape, np.float32) * np.float32(scale) + mean
        return jax.device_put(np.asarray(values, dtype or self.dtype))

    def integers(self, limit: int, *shape: int) -> Any:
        return jax.device_put(self._generator.integers(limit, size=shape, dtype=np.int32))

    def matrix(self, *shape: int) -> Any:
        """Weights `[..., inputs, outputs]` that keep the size of what they multiply."""
        return self.normal(*shape, scale=shape[-2] ** -0.5)

    def layers(self, *sizes: int, stack: tuple[int, ...] = ()) -> list[tuple[Any, Any]]:
        """The weights and the bias of each layer of an MLP."""
        return [
            (self.matrix(*stack, k, n), self.normal(*stack, n, scale=0.1))
            for k, n in pairwise(sizes)
        ]

    def like(self, tree: Any) -> Any:
        """Parameters for an abstract model, in place of its library's slow initializers."""

        def fill(path: Any, leaf: Any) -> Any:
            if not isinstance(leaf, jax.ShapeDtypeStruct):
                return leaf
            name, shape = jax.tree_util.keystr(path).lower(), leaf.shape
            if "bias" in name:
                return self.normal(*shape, scale=0.1, dtype=leaf.dtype)
            if len(shape) == 1:  # The scale of a norm.
                return self.normal(*shape, scale=0.1, mean=1, dtype=leaf.dtype)
            # Flax calls a matrix `kernel` and has its inputs first. Others have them last.
            inputs = leaf.size // shape[-1] if "kernel" in name else shape[-1]
            return self.normal(*shape, scale=inputs**-0.5, dtype=leaf.dtype)

        return jax.tree.map_with_path(fill, tree)

"""Programs that only look like a pattern give what JAX gives, and the walker says what it saw."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from rewriting import assert_same, normal

import jax_biasfc as bfc

pytestmark = [pytest.mark.cpu, pytest.mark.usefixtures("standard_promotion")]
F32, BF16, F16 = jnp.float32, jnp.bfloat16, jnp.float16
ROWS = np.array([1, 70])


def test_scatters_with_functions():
    def fun(x, table):
        at = table.at[ROWS]
        return [x @ w for w in (at.apply(jnp.negative), at.mul(2), at.max(0), at.add(1), at.set(1))]

    assert_same(fun, normal(2, 128), normal(128, 128, dtype=BF16))


def rounded(array, dtype=BF16):
    return array.astype(dtype).astype(F32)


ROUNDED = {
    "scale": lambda codes, scale: codes * rounded(scale),
    "scale, in float16": lambda codes, scale: codes / rounded(scale * 3, F16),
    "spread scale": lambda codes, scale: codes * rounded(jnp.broadcast_to(scale, codes.shape)),
    "zero point": lambda codes, scale: (codes - rounded(scale * 100)) * scale,
    "difference": lambda codes, scale: rounded(codes - scale * 100) * scale,
    "weights": lambda codes, scale: rounded(codes * scale),
    "transposed weights": lambda codes, scale: (codes * scale).T.astype(BF16),
}


def coded():
    codes = np.random.default_rng(0).integers(-128, 128, (128, 128), np.int8)
    return normal(2, 128), codes, np.full(128, 1.003, np.float32)


def test_a_cast_that_rounds_is_kept():
    assert_same(lambda x, *parts: {name: x @ f(*parts) for name, f in ROUNDED.items()}, *coded())


def test_codes_are_read_unless_the_result_would_show_their_rounding():
    def fun(x, codes, scale):
        narrow = codes.astype(BF16) * scale.astype(BF16)
        kept = x @ ROUNDED["weights"](codes, scale)
        return x @ ROUNDED["scale"](codes, scale), x.astype(BF16) @ narrow, x @ narrow, kept

    kept, *others = bfc.explain(fun, *coded())
    assert [row.copied for row in others] == [False, False, True]
    assert kept.copied and "the weights are rounded to bfloat16" in kept.reason


@pytest.mark.parametrize("is_mapped", [True, False])
def test_a_collective_between_products(is_mapped):
    def fun(x, w):
        return lax.ppermute(x @ w, "pair", [(0, 1), (1, 0)]) @ w

    def mapped(f):
        return jax.vmap(f, (0 if is_mapped else None, None), axis_name="pair", axis_size=2)

    assert_same(fun, normal(2, 3, 128), normal(128, 128, dtype=BF16), under=mapped)


def test_rows_name_their_weights_and_count_multiplications():
    def fun(x, stack, experts, codes, scale):
        x = lax.scan(lambda h, w: (h @ w.astype(F32).T, None), x, stack)[0]
        picked = jnp.einsum("td,tdf->tf", x, experts[ROWS % 3])
        return picked, x @ (codes * scale), bfc.fc(x, stack[0]), x @ x.T

    x, codes, scale = coded()
    args = x, normal(2, 128, 128, dtype=BF16), normal(3, 128, 256, dtype=BF16), codes, scale
    rows = bfc.explain(fun, *args)
    assert [row.path for row in rows] == ["stack", "experts", "codes", "stack", ""]
    assert [row.multiplications // x.size for row in rows] == [128, 256, 128, 128, 2]

"""Attention with random sizes, orders of axes, masks and gradients gives what JAX gives."""

import hypothesis
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from attending import arrays, assert_agree, compiled
from helpers import kernels_in, run
from hypothesis import strategies as st
from jax import lax

pytestmark = [pytest.mark.cpu, pytest.mark.usefixtures("standard_promotion")]

# Each takes the rows' positions, the keys', and an integer for each request.
TESTS = {
    "causal": lambda i, j, n: j <= i + n,
    "before": lambda i, j, n: i - n > j,
    "length": lambda i, j, n: j < n,
    "rows": lambda i, j, n: i >= n,
    "window": lambda i, j, n: jnp.abs(j - i) < n + 1,
    "own": lambda i, j, n: i - j != n,
    "documents": lambda i, j, n: (i + n) // 7 == j // 7,
    "wraps around": lambda i, j, n: j + (2**31 - 9) - i >= n,
    "no range": lambda i, j, n: (i * j + n) % 3 > 0,
}
JOINS = {"and": jnp.logical_and, "or": jnp.logical_or, "but": lambda a, b: a & ~b}
# Each takes the scores, a mask, and the distance of each key from each row.
CHANGES = {
    "-inf": lambda s, mask, _: jnp.where(mask, s, -jnp.inf),
    "lowest": lambda s, mask, _: jnp.where(mask, s, jnp.finfo(s.dtype).min),
    "within reach": lambda s, mask, _: jnp.where(mask, s, -3.0),
    "added": lambda s, mask, _: s - 1e30 * (1 - mask.astype(s.dtype)),
    "raised": lambda s, mask, _: s + 2.0 * mask,
    "times": lambda s, mask, _: s * jnp.where(mask, 1.0, 0.5),
    "alibi": lambda s, _, distance: s - jnp.abs(distance) / 16,
    "curved": lambda s, _, distance: s + jnp.cos(distance),
    "halved": lambda s, *_: s / 2,
}


def by_hand(s, axis):
    e = jnp.exp(s - lax.stop_gradient(s.max(axis, keepdims=True)))
    return e / e.sum(axis, keepdims=True)


def order(letters):
    return st.permutations(letters).map("".join)


# Each example compiles two programs, and so this takes half as many as the profile has.
@hypothesis.settings(max_examples=hypothesis.settings().max_examples // 2)
@hypothesis.given(
    sizes=st.fixed_dictionaries(
        {letter: st.integers(1, 3) for letter in "bhg"}
        | {"t": st.sampled_from([1, 2, 17, 70]), "s": st.sampled_from([9, 16, 65, 150])}
        | {letter: st.sampled_from([1, 5, 16, 40]) for letter in "de"}
    ),
    orders=st.tuples(order("bhgtd"), order("bhs"), order("bhs"), order("bhgts"), order("bhgte")),
    tests=st.lists(st.sampled_from(list(TESTS)), min_size=1, max_size=3),
    join=st.sampled_from(list(JOINS)),
    changes=st.lists(st.sampled_from(list(CHANGES)), max_size=2, unique=True),
    softmax=st.sampled_from([jax.nn.softmax, by_hand]),
    is_capped=st.booleans(),
    moving=st.sets(st.integers(0, 2)),
)
def test_random_attention(sizes, orders, tests, join, changes, softmax, is_capped, moving):
    of_q, of_k, of_v, of_scores, of_out = orders
    of_k, of_v = of_k + "d", of_v + "e"

    def along(letter, vector):
        return vector.reshape([-1 if other == letter else 1 for other in of_scores])

    def attend(q, k, v, numbers):
        i, j = (along(letter, jnp.arange(sizes[letter])) for letter in "ts")
        mask, *others = (TESTS[name](i, j, along("b", numbers)) for name in tests)
        for other in others:
            mask = JOINS[join](mask, other)
        s = jnp.einsum(f"{of_q},{of_k}->{of_scores}", q, k) * sizes["d"] ** -0.5
        s = 3 * jnp.tanh(s / 3) if is_capped else s
        for name in changes:
            s = CHANGES[name](s, mask, i - j)
        return jnp.einsum(f"{of_scores},{of_v}->{of_out}", softmax(s, of_scores.index("s")), v)

    def fun(factors, d_out, numbers):
        def of_moving(some):
            return attend(*(some.get(i, array) for i, array in enumerate(factors)), numbers)

        out, back = jax.vjp(of_moving, {i: factors[i] for i in moving})
        return out, back(d_out)

    *factors, d_out = arrays(*([sizes[a] for a in axes] for axes in (of_q, of_k, of_v, of_out)))
    args = factors, d_out, np.array([5, 0, 40][: sizes["b"]], np.int32)
    program, expected = compiled(fun, *args), run(fun, *args)
    kernels = kernels_in(program)
    assert (kernels.count("attention"), kernels.count("attention_gradient")) == (1, bool(moving))
    # JAX spreads a row's NaN to the keys that it does not see, or not, as its masks happen to lie.
    hypothesis.assume(not np.isnan(expected[0]).any() or not moving)
    assert_agree(program(*args), expected, 1e-4)

"""Which leaves `quantize_params` takes, and what it says of the others."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jax_biasfc as bfc

pytestmark = pytest.mark.usefixtures("standard_promotion")
T, D = 4, 64
IDS = np.arange(T)


def shaped(*shape, dtype=jnp.float32):
    return jax.ShapeDtypeStruct(shape, dtype)


def packed_names(tree):
    return {name for name, leaf in tree.items() if isinstance(leaf, bfc.QuantizedWeights)}


def norm(x):
    return jax.nn.standardize(x) * np.full(D, 2, np.float32)


def attend(x, bias):
    return jax.nn.softmax(x @ x.T + bias[:, :T]) @ x


def second_step(rows, x, w):
    """The rows reach the product only through the carry of an earlier step."""
    return lax.scan(lambda c, _: ((c[0], c[0] + 1), c[1] @ w), (rows, x), length=2)[1]


def gated(h, w):
    return h * jax.nn.sigmoid(h @ w)


def pool(rows, start, reduction):
    return lax.reduce_window(rows, start, reduction, (2, 1), (1, 1), "VALID")


# Each is a function of a table, an input and a matrix.
EMBEDDINGS = {
    "tokens": lambda t, x, w: norm(8 * jnp.take(t, IDS, axis=0) + x) @ w,
    "positions": lambda t, x, w: attend(norm(x + t[:T]), x),
    "pooled": lambda t, x, w: (t[IDS] * x[:, :1]).mean(0) @ w,
    "returned": lambda t, x, w: t[IDS],
    "one row returned": lambda t, x, w: t[x.argmax()],
    "windows": lambda t, x, w: pool(pool(t[IDS], 0.0, lax.add), -np.inf, lax.max) @ w,
    "recurrence": lambda t, x, w: jnp.tanh(t[IDS] + x @ w) @ w,
    "carried": lambda t, x, w: second_step(t[IDS], x, w),
    "gated": lambda t, x, w: gated(t[IDS], w),
    "own call": lambda t, x, w: jnp.exp(bfc.fc(t[IDS], w)),
    "chosen by floats": lambda t, x, w: t[x.argmax(1)].max(0) @ w,
    "masked by floats": lambda t, x, w: jnp.where(x > 0, t[IDS], 0).max(0) @ w,
    "in a branch": lambda t, x, w: lax.cond(x[0, 0] > 0, lambda: t[IDS], lambda: x) @ w,
}
OTHER_TABLES = {
    "mask": lambda t, x, w: attend(x, t[:T]),
    "gathered mask": lambda t, x, w: attend(x, t[IDS]),
    "a run returned": lambda t, x, w: t[:T],
    "mask of sigmoids": lambda t, x, w: jax.nn.sigmoid(x @ w + t[IDS]) @ w,
    "capped mask": lambda t, x, w: jax.nn.softmax(jnp.tanh(x @ w + t[IDS])) @ w,
    "compared": lambda t, x, w: jnp.where(t[:T] > 0, x, 0) @ w,
    "multiplied mask": lambda t, x, w: (jnp.exp(x @ w) * t[:T]) @ w,
    "angles": lambda t, x, w: (x * jnp.cos(t[IDS])) @ w,
    "complex angles": lambda t, x, w: (x * jnp.exp(1j * t[IDS])).real @ w,
    "angles beside sines": lambda t, x, w: t[IDS] @ w + jnp.sin(t[IDS]),
    "cosines": lambda t, x, w: (x @ w * t[IDS]) @ w,
    "cosines chosen by floats": lambda t, x, w: (x @ w * t[(x @ w).argmax(1)]) @ w,
    "divisors": lambda t, x, w: (x / t[IDS]) @ w,
    "angles in a loop": lambda t, x, w: lax.map(lambda i: jnp.sin(t[i]) @ w, IDS),
    "numbers of rows": lambda t, x, w: x[t[IDS].astype(int)[:, 0]] @ w,
}


def test_embeddings_are_quantized_and_other_tables_are_named():
    uses = EMBEDDINGS | OTHER_TABLES

    def model(params, x, w):
        return [use(params[name], x, w) for name, use in uses.items()]

    params = {name: shaped(256, D) for name in uses}
    with pytest.warns(UserWarning, match="quantize_params left") as caught:
        small = bfc.quantize_params(model, params, shaped(T, D), shaped(D, D))
    assert packed_names(small) == set(EMBEDDINGS)
    (warning,) = caught
    assert warning.filename == __file__
    assert f"and {len(OTHER_TABLES) - 3} more: it is looked up as a mask" in str(warning.message)


def test_a_table_that_is_not_finite_stays():
    table = np.triu(np.full((256, D), -np.inf, np.float32), 1)
    with pytest.warns(UserWarning, match="'mask': it is looked up, and holds infinity"):
        small = bfc.quantize_params(lambda p: p["mask"][IDS], {"mask": table})
    assert small["mask"] is table


@pytest.mark.parametrize("bits", [8, 4])
def test_what_would_not_shrink_stays(bits):
    def model(p, x):
        x = lax.scan(lambda h, b: (h + b, None), x, p["biases"])[0]
        return x @ p["head"], x @ p["wide"], x[:, :2] @ p["shallow"], x @ p["excluded"]

    params = {"head": shaped(768, 2), "wide": shaped(768, 16), "shallow": shaped(2, 8192)}
    params |= {"biases": shaped(32, 768), "excluded": shaped(768, 768), "idle": shaped(128, 128)}
    with pytest.warns(UserWarning) as caught:
        small = bfc.quantize_params(model, params, shaped(1, 768), bits=bits, exclude="excluded")
    assert packed_names(small) == {"wide"}
    assert str(caught[0].message).splitlines()[1:] == [
        "  'idle': the traced call does not use it",
        "  'shallow': it would not shrink",
    ]


def test_weights_are_not_rounded_twice():
    def model(p):
        return p["table"][IDS] @ p["w"]

    floats = {"table": shaped(256, D), "w": shaped(D, D)}
    eight, four = (bfc.quantize_params(model, floats, bits=bits) for bits in (8, 4))
    for options in (
        {"bits": 4},
        {"bits_per_weight": 7},
        {"group_size": 64},
        {"quantize_activations": True},
    ):
        with pytest.raises(ValueError, match=r"'w' is already quantized.*float weights"):
            bfc.quantize_params(model, eight, exclude="table", **options)
    assert bfc.quantize_params(model, four, bits=4) == four


def test_keyword_arguments():
    def model(p, *, x, layer):
        return x @ p[layer]

    params, kwargs = {"a": shaped(D, D), "b": shaped(D, D)}, {"x": shaped(T, D), "layer": "b"}
    assert packed_names(bfc.quantize_params(model, params, kwargs=kwargs)) == {"b"}
    with pytest.raises(TypeError, match="quantize_params: kwargs must be a dict"):
        bfc.quantize_params(model, params, kwargs=["x"])
    with pytest.raises(TypeError, match="kwargs must hold values"):
        bfc.quantize_params(model, params, kwargs=kwargs, calibration=[()])

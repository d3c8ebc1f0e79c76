"""A squeeze-and-excitation network whose layers, forward and backward, are all five float ops."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from tqdm import trange

import jax_biasfc as bfc

CHANNELS, SQUEEZED, CLASSES = 32, 8, 10
STEPS, BATCH = 600, 64
# These layers are so small that the default would leave them to XLA.
NATIVE = "native"

Params = dict[str, Array]


def initial_params(rng: np.random.Generator) -> Params:
    def weights(*shape: int, inputs: int) -> Array:
        return jnp.asarray(rng.normal(0, inputs**-0.5, shape), jnp.float32)

    return {
        "stem": weights(9, CHANNELS, inputs=9),
        "stem_bias": jnp.zeros((8, 8, CHANNELS)),  # one for each pixel and channel
        "mix": weights(CHANNELS, CHANNELS, inputs=CHANNELS),
        "mix_bias": jnp.zeros(CHANNELS),
        "squeeze": weights(SQUEEZED, CHANNELS, inputs=CHANNELS),
        "squeeze_bias": jnp.zeros(SQUEEZED),
        "excite": weights(SQUEEZED, CHANNELS, inputs=SQUEEZED),
        "head": weights(64 * CHANNELS, CLASSES, inputs=64 * CHANNELS),
        "head_bias": jnp.zeros(CLASSES),
    }


def predict(p: Params, images: Array) -> Array:
    """Logits `[B, 10]` for images `[B, 8, 8]`."""
    # A 3 x 3 convolution is a dense layer on each pixel's neighbourhood.
    padded = jnp.pad(images, ((0, 0), (1, 1), (1, 1)))
    patches = jnp.stack([padded[:, i : i + 8, j : j + 8] for i, j in np.ndindex(3, 3)], axis=-1)
    x = bfc.fc(patches, p["stem"], implementation=NATIVE)
    x = bfc.bias_add(x, p["stem_bias"], activation="relu", implementation=NATIVE)

    # Each channel of the residual branch is gated by a summary of the whole image.
    branch = bfc.fc(x, p["mix"], p["mix_bias"], activation="gelu", implementation=NATIVE)
    summary = bfc.gemv(p["squeeze"], branch.mean((1, 2)), p["squeeze_bias"], implementation=NATIVE)
    gate = jax.nn.sigmoid(bfc.fc(jax.nn.relu(summary), p["excite"], implementation=NATIVE))
    x = bfc.axpy(gate, branch, x, activation="relu", implementation=NATIVE)

    return bfc.xw_plus_b(x.reshape(len(x), -1), p["head"], p["head_bias"], implementation=NATIVE)


def train() -> float:
    """Trains on three quarters of the digits, and returns the accuracy on the rest."""
    digits = load_digits()
    images, test_images, labels, test_labels = train_test_split(
        digits.images.astype(np.float32) / 16, digits.target, test_size=0.25, random_state=0
    )
    optimizer = optax.adam(optax.cosine_decay_schedule(5e-3, STEPS))

    def loss(params: Params, images: Array, labels: Array) -> Array:
        logits = predict(params, images)
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()

    @jax.jit
    def step(
        params: Params, state: optax.OptState, images: Array, labels: Array
    ) -> tuple[Params, optax.OptState, Array]:
        value, grads = jax.value_and_grad(loss)(params, images, labels)
        updates, state = optimizer.update(grads, state)
        return optax.apply_updates(params, updates), state, value

    rng = np.random.default_rng(0)
    params = initial_params(rng)
    state = optimizer.init(params)
    for _ in (progress := trange(STEPS, unit="step")):
        batch = rng.choice(len(images), BATCH, replace=False)
        params, state, value = step(params, state, images[batch], labels[batch])
        progress.set_postfix(loss=f"{value:.3f}", refresh=False)
    return float(np.mean(jax.jit(predict)(params, test_images).argmax(-1) == test_labels))

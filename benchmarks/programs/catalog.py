"""Every program, by name. A name has the width and then the rows, such as `lstm-256x1`."""

import importlib
import os
from typing import Any

import jax

from .work import Work

os.environ["KERAS_BACKEND"] = "jax"

# The speed over jax.jit's that each kind aims for, beyond what is asked of every program.
KINDS = {
    "recurrence": 1.5,  # Recurrences and rollouts, from 128 to 512 wide and at 1 to 32 rows.
    "training": 1.3,  # Training steps of MLPs, recurrent networks and transformers.
    "science": None,  # Samplers, solvers and loops over very small models.
    "inference": None,
    "decoding": None,
    "memory": None,  # Programs that are easily made to store far more than they need.
}
# What each module of programs imports beside JAX.
LIBRARIES = {
    "plain": (),
    "optax": ("optax",),
    "linen": ("flax.linen", "optax"),
    "convolutions": ("flax.linen", "optax"),
    "nnx": ("flax.nnx", "optax"),
    "equinox": ("equinox", "optax"),
    "keras": ("keras",),
    "diffrax": ("diffrax", "optax"),
    "blackjax": ("blackjax",),
    "hugging_face": (
        "transformers.models.t5.modeling_flax_t5",
        "transformers.models.whisper.modeling_flax_whisper",
    ),
}
BF16, F64 = "bfloat16", "float64"


class Program:
    """`builder` is the "module.function" that makes its `Work` from the arguments that follow."""

    def __init__(self, kind: str, builder: str, *sizes: Any, **options: Any) -> None:
        self.kind, self.dtype = kind, options.get("dtype", "float32")
        self.module, _, self.function = builder.partition(".")
        self._sizes, self._options = sizes, options

    def missing(self) -> str | None:
        """Why its library cannot be imported, if it cannot."""
        for library in LIBRARIES[self.module]:
            try:
                importlib.import_module(library)
            except Exception as error:  # One that does not fit this JAX may raise anything.
                return f"`{library}` does not import ({type(error).__name__})"
        return None

    def load(self) -> Work:
        """Also turns JAX's 64-bit types on or off, as this program needs."""
        jax.config.update("jax_enable_x64", self.dtype == F64)
        module = importlib.import_module(f".{self.module}", __package__)
        return getattr(module, self.function)(*self._sizes, **self._options)


PROGRAMS = {
    "lstm-128x8": Program("recurrence", "linen.recurrence", "lstm", 128, 8),
    "lstm-256x1": Program("recurrence", "linen.recurrence", "lstm", 256, 1),
    "lstm-256x8-bf16": Program("recurrence", "linen.recurrence", "lstm", 256, 8, dtype=BF16),
    "lstm-512x32": Program("recurrence", "linen.recurrence", "lstm", 512, 32),
    "gru-128x1": Program("recurrence", "equinox.gru", 128, 1),
    "gru-256x16": Program("recurrence", "linen.recurrence", "gru", 256, 16),
    "gru-512x4": Program("recurrence", "equinox.gru", 512, 4),
    "rollout-128x1": Program("recurrence", "plain.rollout", 128, 1),
    "rollout-256x16": Program("recurrence", "plain.rollout", 256, 16),
    "rollout-512x32": Program("recurrence", "plain.rollout", 512, 32),
    "two-layers-256x1": Program("recurrence", "plain.two_layers", 256, 1),
    "two-layers-256x4": Program("recurrence", "plain.two_layers", 256, 4),
    "two-layers-256x16": Program("recurrence", "plain.two_layers", 256, 16),
    # `-outside` is grad(accelerate(loss)). The rest accelerate the whole step.
    "train-mlp-32x8": Program("training", "equinox.train_mlp", 32, 8),
    "train-mlp-128x64-f64": Program("training", "optax.train_mlp", 128, 64, dtype=F64),
    "train-mlp-256x32": Program("training", "optax.train_mlp", 256, 32),
    "train-mlp-256x32-outside": Program("training", "optax.train_mlp", 256, 32, outside=True),
    "train-mlp-256x32-state": Program("training", "linen.train_mlp", 256, 32),
    "train-mlp-256x1-python-rate": Program("training", "plain.descend_on_schedule", 256, 1),
    "train-mlp-512x128-nnx": Program("training", "nnx.train_mlp", 512, 128),
    "train-mlp-512x64-bf16": Program("training", "linen.train_mlp", 512, 64, dtype=BF16),
    "train-mlp-1024x256": Program("training", "optax.train_mlp", 1024, 256),
    "train-ensemble-64x32": Program("training", "optax.train_mlp", 64, 32, members=10),
    "train-lstm-256x32": Program("training", "linen.train_recurrence", "lstm", 256, 32),
    "train-lstm-128x16-outside": Program(
        "training", "linen.train_recurrence", "lstm", 128, 16, outside=True
    ),
    "train-gru-128x16": Program("training", "linen.train_recurrence", "gru", 128, 16),
    "train-transformer-128x8": Program("training", "linen.train_transformer", 128, 8),
    "train-transformer-64x4-outside": Program(
        "training", "linen.train_transformer", 64, 4, outside=True
    ),
    "train-transformer-256x4-bf16": Program(
        "training", "linen.train_transformer", 256, 4, dtype=BF16
    ),
    "train-cnn-64": Program("training", "convolutions.train", "plain", 64),
    "train-cnn-16-scan": Program("training", "convolutions.train", "plain", 16, scanned=True),
    "train-depthwise-64": Program("training", "convolutions.train", "depthwise", 64),
    "train-depthwise-16-scan": Program(
        "training", "convolutions.train", "depthwise", 16, scanned=True
    ),
    "fit-mlp-256x64": Program("training", "keras.fit_mlp", 256, 64),
    "fit-lstm-128x32": Program("training", "keras.fit_lstm", 128, 32),
    "policies-64x1": Program("science", "plain.many_policies", 64),
    "leapfrog": Program("science", "plain.leapfrog"),
    "hmc": Program("science", "blackjax.hmc"),
    "nuts-f64": Program("science", "blackjax.nuts", dtype=F64),
    "train-pinn-64x256": Program("science", "optax.train_pinn", 64, 256),
    "train-ode-64x32": Program("science", "diffrax.train", 64, 32),
    "solve-ode-128x1-f64": Program("science", "diffrax.solve", 128, dtype=F64),
    "ensemble-256x1": Program("inference", "plain.ensemble", 256, 1),
    "mlp-1024x1": Program("inference", "nnx.mlp", 1024, 1),
    "mlp-1024x256-bf16": Program("inference", "nnx.mlp", 1024, 256, dtype=BF16),
    "transformer-256x2": Program("inference", "linen.transformer", 256, 2),
    "cross-attention-384x1": Program("decoding", "plain.cross_attention", 384),
    "step-512x1-python-position": Program("decoding", "plain.cached_step", 512, donate=False),
    "step-512x1-donated": Program("decoding", "plain.cached_step", 512, donate=True),
    "whisper": Program("decoding", "hugging_face.whisper"),
    "t5": Program("decoding", "hugging_face.t5"),
    "causal-attention-8192": Program("memory", "plain.causal_attention", 8192),
    "reduced-products": Program("memory", "plain.reduced_products"),
    "row-of-scaled-cache": Program("memory", "plain.row_of_scaled_cache"),
}

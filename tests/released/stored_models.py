"""What pickles_v1 holds: objects whose pickles name our private modules.

The release that introduced version 1 of the weights pickled each of these, with flax 0.12.8 and
equinox 0.13.8. If one stops loading, give the name that moved a line in `jax_biasfc/_moved.py`: do
not write the files again.
"""

import jax
import numpy as np
from paths import RELEASED

import jax_biasfc as bfc

FOLDER = RELEASED / "pickles_v1"


def waves(*shape):
    return np.sin(np.arange(np.prod(shape), dtype=np.float32)).reshape(shape)


def weights():
    folded = {"transpose_w": True, "w_num_col_dims": 2, "quantize_activations": True}
    return {
        "plain": bfc.quantize(waves(40, 18)),
        "folded": bfc.quantize(waves(2, 9, 40), bits=4, group_size=None, zero_point=True, **folded),
        "stack": jax.vmap(bfc.quantize)(waves(2, 40, 18)),
    }


def functions():
    return [getattr(bfc, name) for name in RELEASED] + [
        getattr(bfc.reference, name) for name in bfc.reference.__all__
    ]


RELEASED = (
    *("QuantizedWeights", "accelerate", "axpy", "bias_add", "dots_saveable", "explain"),
    *("export_checks", "fc", "fc_int8", "gemv", "quantize", "xw_plus_b"),
)


def explanation():
    return bfc.explain(lambda x, w: x @ w, waves(1, 512), waves(512, 512))

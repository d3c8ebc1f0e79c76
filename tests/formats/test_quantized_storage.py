"""Saved weights come back with the same bits, in this release and in later ones."""

import pickle

import jax
import numpy as np
import oracle
import orbax.checkpoint as ocp
import pytest
import safetensors.numpy
from helpers import assert_same_bits, call, check, normal, ops_for, run
from paths import RELEASED

from jax_biasfc import QuantizedWeights, convert

# Written once, by the release that introduced the version. They are never regenerated.
VERSION_1 = RELEASED / "quantized_v1"


def assert_same(restored, original):
    assert jax.tree.structure(restored) == jax.tree.structure(original)
    assert_same_bits(restored, original)


@pytest.fixture
def weights(rng):
    folded = {"shape": (4, 5, 70), "transpose_w": True, "w_num_col_dims": 2, "dtype": "bfloat16"}
    plain = oracle.random_quantized(rng, 70, 20)
    return {
        "plain": plain,
        "stack": jax.tree.map(lambda a: jax.device_put(np.stack([a, -np.asarray(a)])), plain),
        "every_option": oracle.random_quantized(
            rng,
            70,
            20,
            bits=4,
            group_size=None,
            zero_point=True,
            quantize_activations=True,
            **folded,
        ),
    }


@pytest.mark.parametrize(
    ("bits", "words"),
    [(8, [0xFC03FE01, 0xF807FA05]), (4, [0x8C73AE51, 0])],
)
def test_the_documented_bits(bits, words):
    qvalue, scale = np.zeros((40, 18), np.int8), np.arange(36, dtype=np.float32).reshape(2, 18)
    qvalue[32:, 17] = [1, -2, 3, -4, 5, -6, 7, -8]
    q = QuantizedWeights.from_arrays(
        qvalue, scale, -(scale % 8).astype(int), bits=bits, group_size=32, format_version=1
    )
    stored = q.to_dict()
    codes = np.zeros((2, 2 * bits, 16), np.uint32)
    codes[1, bits : bits + 2, 1] = words
    np.testing.assert_array_equal(stored["codes_v1"], codes.view(np.int32), strict=True)
    assert stored["scale_v1"][1, :, :3].tolist() == [[16, 17, 0], [34, 35, 0]]
    assert stored["zero_point_v1"][1, :, :3].tolist() == [[0, -1, 0], [-2, -3, 0]]
    documented = oracle.pack(qvalue, scale, -(scale % 8), bits=bits, group_size=32)
    assert_same_bits(stored, documented)


def test_safetensors_savez_and_pickle(weights, tmp_path):
    for q in weights.values():
        saved = safetensors.numpy.save(q.to_dict())
        assert_same(QuantizedWeights.from_dict(safetensors.numpy.load(saved)), q)
        np.savez(tmp_path / "q.npz", **q.to_dict())
        with np.load(tmp_path / "q.npz") as arrays:
            assert_same(QuantizedWeights.from_dict(arrays), q)
        assert_same(pickle.loads(pickle.dumps(q)), q)


def test_orbax(weights, tmp_path):
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "tree", weights)
        checkpointer.save(tmp_path / "dict", weights["every_option"].to_dict())
        checkpointer.wait_until_finished()
        assert_same(checkpointer.restore(tmp_path / "tree", blank(weights)), weights)
        restored = QuantizedWeights.from_dict(checkpointer.restore(tmp_path / "dict"))
        assert_same(restored, weights["every_option"])


def blank(tree):
    return jax.tree.map(lambda a: jax.device_put(np.zeros(a.shape, a.dtype)), tree)


def test_leaves_name_their_version(weights):
    def keys(q):
        return [path[0].key for path, _ in jax.tree.leaves_with_path(q)]

    q, options = weights["every_option"], "int4_gall_float32_zero_point"
    assert keys(convert(q, format_version=1)) == ["codes_v1", "scale_v1", "zero_point_v1"]
    names = "tag", "zero_point", "scale", "codes"
    assert keys(convert(q, format_version=2)) == [f"{name}_v2_{options}" for name in names]
    assert keys(q) == [f"{name}_v3_{options}_n4_n5_k70" for name in names]


def test_version_1_still_loads(rng):
    k, n = np.ogrid[:40, :18]
    values = {
        "int8": ((7 * k + 11 * n) % 256 - 128) * (1 + n) / 64,
        "int4": (((3 * k + n) % 16 - 8 - ((k // 32 + n) % 16 - 8)) * (1 + k // 32 + n) / 8).T,
    }
    loaded = {
        name: QuantizedWeights.from_dict(
            safetensors.numpy.load_file(VERSION_1 / f"{name}.safetensors")
        )
        for name in values
    }
    restored = run(lambda qs: {name: q.dequantize() for name, q in qs.items()}, loaded)
    for name, w in restored.items():
        np.testing.assert_array_equal(w, values[name])
    check(ops_for("native"), [call("fc", normal(rng, 2, 40), q) for q in loaded.values()])
    with ocp.StandardCheckpointer() as checkpointer:
        target = blank(convert(loaded, format_version=1))
        assert_same(convert(checkpointer.restore(VERSION_1 / "orbax", target)), loaded)
        with pytest.raises(ValueError, match=r"(?i)match"):
            checkpointer.restore(VERSION_1 / "orbax", blank(loaded))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"format_version": np.array([99])}, "format version 99.*Upgrade"),
        ({"format_version": None}, "'format_version' is missing"),
        ({"has_zero_point": np.array([1])}, "'zero_point_v1' is missing"),
        ({"zero_point_v1": np.ones((2, 3, 16), np.int8)}, "holds 'zero_point_v1', but"),
        ({"bits": np.array([5])}, "version 1 cannot hold"),
        ({"bits": np.array([4])}, r"need codes_v1 as int32\[2, 12, 16\]; got int32\[2, 24, 16\]"),
        ({"bits": np.array([8.0])}, "'bits' must hold one integer"),
        ({"group_size": np.array([64])}, "need scale_v1"),
        ({"shape": np.array([70, 40])}, "need codes_v1"),
        ({"shape": np.array([-70, -1, 20]), "w_num_col_dims": np.array([2])}, "'shape' must"),
        ({"shape": np.array([70.0, 20.0])}, "'shape' must"),
        ({"dtype": np.array([255], np.uint8)}, "'dtype' must"),
        ({"scale_v1": np.zeros((2, 3, 16), np.float16)}, "got float16"),
        ({"scale_v1": np.zeros((5, 2, 3, 16), np.float32)}, "need scale_v1"),
    ],
)
def test_damaged_dict(weights, changes, message):
    stored = convert(weights["plain"], format_version=1).to_dict()
    arrays = {k: v for k, v in (stored | changes).items() if v is not None}
    with pytest.raises(ValueError, match=f"^QuantizedWeights.from_dict: .*{message}"):
        QuantizedWeights.from_dict(arrays)

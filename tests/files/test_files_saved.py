"""`bfc.save`, and `bfc.load` with `like`, on pytrees."""

import collections
import io
import json
import os
import stat
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy
from files import FIXTURES, is_quantized, values
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from paths import RELEASED

import jax_biasfc as bfc

STORED = RELEASED / "saved_v1.safetensors"
Pair = collections.namedtuple("Pair", "left right")


def stored_floats():
    """What `STORED` was made from. Every format in it holds these numbers exactly."""
    w = np.float32(np.arange(64 * 20).reshape(64, 20) * 7 % 15 - 7) / 4
    return {"old": w, "new": w.T, "tied": w, "stack": np.stack([w, -w]), "bias": w[0]}


def stored_tree():
    floats = stored_floats()
    codes, scale = np.int8(floats["old"] * 4), np.full((2, 20), 0.25, np.float32)
    old = bfc.QuantizedWeights.from_arrays(codes, scale, bits=4, quantize_activations=True)
    new = bfc.QuantizedWeights.from_arrays(codes, scale, bits=5, scale_dtype=jnp.bfloat16)
    stack = jax.vmap(
        lambda codes: bfc.QuantizedWeights.from_arrays(
            codes, scale, bits=8, scale_dtype=jnp.float16
        )
    )(np.stack([codes, -codes]))
    return {"old": old, "new": new.T, "tied": new, "stack": stack, "bias": floats["bias"]}


def assert_same(actual, expected):
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    for got, want in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        np.testing.assert_array_equal(np.asarray(got), np.asarray(want), strict=True)


def abstract(tree):
    return jax.tree.map(lambda a: jax.ShapeDtypeStruct(a.shape, a.dtype), tree)


def test_the_stored_file_opens_and_is_still_what_we_write(tmp_path):
    loaded = bfc.load(STORED, abstract(stored_floats()))
    assert_same(values(loaded), stored_floats())
    assert_same(loaded, stored_tree())
    assert loaded["new"]._packed.codes is loaded["tied"]._packed.codes
    loaded = bfc.convert(loaded, format_version=2)
    bfc.save(tmp_path / "again", loaded | {"old": bfc.convert(loaded["old"], format_version=1)})

    def contents(path):
        with safetensors.safe_open(path, "numpy") as file:
            return file.metadata(), dict(safetensors.deserialize(path.read_bytes()))

    assert contents(tmp_path / "again") == contents(STORED)


def test_imported_formats_are_saved_as_they_are(tmp_path):
    for source in ("mixed-00001-of-00002.gguf", "gptq_v2"):
        loaded = bfc.load(FIXTURES / source)
        bfc.save(tmp_path / "model.safetensors", loaded)
        assert_same(bfc.load(tmp_path), loaded)


def test_leaves_of_every_kind(tmp_path):
    matrix = np.arange(6, dtype=np.float32).reshape(2, 3)
    arrays = [
        *(matrix.astype(t) for t in (jnp.bfloat16, jnp.int4, jnp.float8_e3m4, bool, np.complex128)),
        *(matrix.T, matrix[:, ::2], matrix[:0], np.float32(2), np.array([2**40]), jnp.ones(())),
    ]
    tree = {"arrays": arrays, "pair": Pair(3, {0: 0.1, 1: True}), "none": None, "f": jnp.tanh}
    keys = {"key": jax.random.split(jax.random.key(3, impl="rbg")), "big": matrix.astype(">f4")}
    bfc.save(os.fsencode(tmp_path / "a"), tree | keys)
    flat = bfc.load(tmp_path / "a")
    assert {"arrays.10", "pair.left", "pair.right.1"} < set(flat) and len(flat) == 16
    loaded = bfc.load(tmp_path / "a", tree | keys | {"pair": Pair(0, {0: 0.0, 1: False})})
    assert (loaded.pop("key") == keys["key"]).all() and (loaded.pop("big") == matrix).all()
    assert_same(loaded, tree)
    assert [type(leaf) for leaf in jax.tree.leaves(loaded["pair"])] == [int, float, bool]
    with pytest.raises(ValueError, match="holds int64 values that int32 cannot hold"):
        like = jax.ShapeDtypeStruct((1,), np.int32)
        bfc.load(tmp_path / "a", like, rename=lambda name: "" if name == "arrays.9" else None)


def test_all_that_does_not_fit_is_listed():
    like = stored_floats() | {"bias": np.ones(3), "more": np.ones(1), "old": np.ones((64, 20), int)}
    del like["stack"]
    with pytest.raises(ValueError) as caught:
        bfc.load(STORED, like)
    assert str(caught.value).splitlines()[1:] == [
        "  missing from the file: 'more'",
        "  only in the file: 'stack'",
        "  of another shape: 'bias' ((20,) in the file, (3,) in like)",
        "  quantized in the file, but no floats in like: 'old'",
    ]


def test_rename_and_quantize_activations():
    def rounds(**options):
        loaded = bfc.load(STORED, **options)
        return {n for n, q in loaded.items() if is_quantized(q) and q._whole.quantize_activations}

    assert rounds(rename=str.upper) == {"OLD"}
    assert rounds(quantize_activations=False) == set()
    assert rounds(quantize_activations=True, rename={"stack": None, "new": "a"}) == {
        "old",
        "a",
        "tied",
    }
    with pytest.raises(ValueError, match="turns both 'bias' and 'new' into 'w'"):
        bfc.load(STORED, rename=lambda _: "w")


def test_ties(tmp_path):
    ours, theirs, w = tmp_path / "ours", tmp_path / "theirs", jnp.ones(100_000)
    bfc.save(ours, {"a": w, "b": w})
    loaded = bfc.load(ours)
    assert loaded["a"] is loaded["b"] and ours.stat().st_size < 1.01 * w.nbytes
    with pytest.raises(ValueError, match="missing from the file: 'c'"):
        bfc.load(ours, {"a": w, "b": w, "c": w})
    # Other tools store tied weights once or twice. That `like` repeats an array proves no tie.
    safetensors.numpy.save_file({"a": np.zeros(2), "b": np.zeros(2), "c": np.ones(2)}, theirs)
    loaded = bfc.load(theirs, dict.fromkeys("abcd", jnp.ones(2)))
    assert loaded["a"] is loaded["b"] is loaded["d"] and loaded["c"].tolist() == [1, 1]


@pytest.mark.cpu
def test_a_tensor_that_two_leaves_share_is_held_once(tmp_path):
    q = bfc.load(STORED)["old"]
    bfc.save(tmp_path / "a", [q, q._packed.codes])
    q, codes = bfc.load(tmp_path / "a").values()
    assert q._packed.codes.unsafe_buffer_pointer() == codes.unsafe_buffer_pointer()
    # Donating one must not write over the other.
    before = np.array(codes)
    jax.jit(jnp.invert, donate_argnums=0)(codes).block_until_ready()
    np.testing.assert_array_equal(q._packed.codes, before)


@pytest.mark.cpu
@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
def test_shardings_are_kept(axis_type):
    mesh = jax.make_mesh((2, 2), ("x", "y"), axis_types=(axis_type,) * 2)
    specs = {"old": P("x"), "new": P("y", "x"), "tied": P(), "stack": P("y", "x"), "bias": P("y")}
    like = {
        name: jax.ShapeDtypeStruct(w.shape, w.dtype, sharding=NamedSharding(mesh, specs[name]))
        for name, w in stored_floats().items()
    }
    loaded = bfc.load(STORED, like)
    assert_same(loaded, bfc.load(STORED))
    assert loaded["bias"].sharding == like["bias"].sharding
    # 20 outputs are no whole panels, so "new" is split only along K.
    expected = {"old": P(None, "x"), "new": P(None, "x"), "tied": P(), "stack": P("y", None, "x")}
    again = bfc.load(STORED, loaded, quantize_activations=True)
    for name, spec in expected.items():
        for codes in (loaded[name]._packed.codes, again[name]._packed.codes):
            assert codes.sharding.is_equivalent_to(NamedSharding(mesh, spec), codes.ndim)
    if axis_type == AxisType.Explicit:
        with jax.set_mesh(mesh):
            traced = jax.eval_shape(lambda tree: jax.tree.map(jnp.negative, tree), like)
            assert bfc.load(STORED, traced)["bias"].sharding == like["bias"].sharding
    device = jax.devices()[3]
    moved = bfc.load(STORED, jax.device_put(stored_floats(), device))
    assert all(leaf.devices() == {device} for leaf in jax.tree.leaves(moved))
    assert not bfc.load(STORED, jax.device_put(stored_floats()))["bias"].committed


def test_a_save_is_whole_or_not_at_all(tmp_path, monkeypatch):
    path, link, plain = tmp_path / "a", tmp_path / "link", tmp_path / "plain"
    link.symlink_to(path)
    plain.touch()
    bfc.save(link, {"w": np.ones(2)})
    assert link.is_symlink() and path.stat().st_mode == plain.stat().st_mode
    path.chmod(0o640)
    bfc.save(path, {"w": np.zeros(2)})
    assert stat.S_IMODE(path.stat().st_mode) == 0o640

    def interrupted(_, draft, metadata):
        draft.write_bytes(b"half")
        raise KeyboardInterrupt

    monkeypatch.setattr(safetensors.numpy, "save_file", interrupted)
    with pytest.raises(KeyboardInterrupt):
        bfc.save(path, {"w": np.ones(2)})
    assert bfc.load(path)["w"].tolist() == [0, 0] and set(tmp_path.iterdir()) == {path, link, plain}


def test_a_read_only_file_stays_and_a_tilde_may_be_a_name(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    bfc.save("~draft", {"w": np.ones(2)})
    (tmp_path / "~draft").chmod(0o444)
    with pytest.raises(PermissionError, match="read-only"):
        bfc.save("~draft", {"w": np.zeros(2)})
    assert bfc.load("~draft")["w"].tolist() == [1, 1]


@pytest.mark.skipif(np.longdouble().itemsize == 8, reason="longdouble is float64 here")
def test_a_longdouble_is_refused(tmp_path):
    with pytest.raises(TypeError, match="must have a type that JAX has"):
        bfc.save(tmp_path / "a", np.ones(2, np.longdouble))


def test_bad_arguments(tmp_path):
    path, w = tmp_path / "a", np.ones(2)
    for error, cause, call in [
        (TypeError, "save: path must be", lambda: bfc.save({"w": w}, path)),
        (TypeError, "got a str at 'a.0'", lambda: bfc.save(path, {"a": ["text"]})),
        (TypeError, "'w' must hold numbers", lambda: bfc.save(path, {"w": np.array(["a"])})),
        (TypeError, "'w' is abstract", lambda: bfc.save(path, abstract({"w": w}))),
        (ValueError, "dotted name 'a.b'", lambda: bfc.save(path, {"a.b": w, "a": {"b": w}})),
        (ValueError, "is taken", lambda: bfc.save(path, {"__metadata__": w})),
        (ValueError, "regular file", lambda: bfc.save(tmp_path, w)),
        (ValueError, r"cannot end in \.gguf", lambda: bfc.save(tmp_path / "m.GGUF", w)),
        (TypeError, "type that JAX has", lambda: bfc.save(path, w.astype("timedelta64[s]"))),
        (ValueError, "too many axes", lambda: bfc.save(path, np.ones((1,) * 33))),
        (FileNotFoundError, "no folder", lambda: bfc.save(path / "b", w)),
        (FileNotFoundError, "No such file", lambda: bfc.load(path)),
        (ValueError, "load: path must name", lambda: bfc.load("")),
        (TypeError, "rename must be", lambda: bfc.load(STORED, rename="a")),
        (TypeError, "rename must give", lambda: bfc.load(STORED, rename=len)),
        (TypeError, "got a function", lambda: bfc.load(STORED, lambda: w)),
        (ValueError, "metadata: .*no config.json", lambda: bfc.metadata(tmp_path)),
    ]:
        with pytest.raises(error, match=cause):
            call()
    assert not list(tmp_path.iterdir())


def test_a_later_version_is_refused(tmp_path):
    safetensors.numpy.save_file({}, tmp_path / "a", {"jax_biasfc": json.dumps({"version": 2})})
    with pytest.raises(ValueError, match=r"file version 2.*Upgrade"):
        bfc.load(tmp_path / "a")


@pytest.mark.parametrize("is_terminal", [False, True])
def test_progress_shows_only_on_a_terminal(monkeypatch, is_terminal):
    class Screen(io.StringIO):
        def isatty(self):
            return is_terminal

    monkeypatch.setattr(sys, "stderr", Screen())
    bfc.load(STORED)
    assert ("Loading" in sys.stderr.getvalue()) == is_terminal

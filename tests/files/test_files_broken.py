"""Broken and hostile files: each is read rightly, or is a `ValueError` that names it."""

import contextlib
import copy
import json
import os
import shutil
import struct

import jax
import numpy as np
import pytest
import safetensors.numpy
from files import FIXTURES, gguf_blocks, is_quantized, write_gguf
from paths import RELEASED

import jax_biasfc as bfc

SAVED, GGUF = RELEASED / "saved_v1.safetensors", FIXTURES / "plain.gguf"
POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 12\n"
ODD_VALUES = (
    None,
    True,
    -1,
    0,
    3,
    2**31,
    2**70,
    1.5,
    "",
    "\x1b[2J",
    "int8",
    [],
    [[]],
    [0, 0],
    {},
    {"a": 1},
)


def text(data):
    return struct.pack("<Q", len(data)) + data


def header(tensors=0, keys=0, version=3):
    return b"GGUF" + struct.pack("<IQQ", version, tensors, keys)


def tensor(name, dims, kind=0, offset=0):
    return text(name) + struct.pack(f"<I{len(dims)}QIQ", len(dims), *dims, kind, offset)


def safetensors_with(fields, data=b""):
    return text(json.dumps(fields).encode()) + data


def loads_or_is_refused(path):
    """Returns whether it loaded. What loads must be consistent enough to have a shape."""
    try:
        loaded = bfc.load(path)
    except ValueError as error:
        assert str(error).startswith(f"load: cannot read '{path}") and str(error).isprintable()
        return False
    assert all(isinstance(leaf.shape, tuple) for leaf in loaded.values())
    return True


ARRAY_KEY = header(keys=1) + text(b"k") + struct.pack("<I", 9)
CASES = {
    "empty": ("a.gguf", b"", "is empty"),
    "pointer": ("a.gguf", POINTER, "Git LFS pointer"),
    "page": ("a", b"\n<!DOCTYPE html><html>", "web page"),
    "misnamed": ("a.gguf", SAVED.read_bytes(), "not a GGUF file"),
    "torch": ("a.bin", b"PK\x03\x04" + bytes(60), "zip archive"),
    "pickle": ("a.pkl", b"\x80\x04\x95" + b"cos\nsystem\n" * 3, "a pickle"),
    "text": ("a.txt", b"Some words, and no weights.", "neither safetensors nor GGUF"),
    "short gguf": ("a", GGUF.read_bytes()[:-40], "truncated.*ends at byte"),
    "short header": ("a", GGUF.read_bytes()[:900], "truncated.*header claims"),
    "short safetensors": ("a", SAVED.read_bytes()[:-1], "truncated"),
    "long safetensors header": ("a", struct.pack("<Q", 2**60) + b"{}", "header claims"),
    "long safetensors tensor": (
        "a",
        safetensors_with({"w": {"dtype": "U8", "shape": [2**40], "data_offsets": [0, 2**40]}}),
        "truncated",
    ),
    "vast and empty": (
        "a",
        safetensors_with({"w": {"dtype": "U8", "shape": [0, 2**62], "data_offsets": [0, 0]}}),
        "impossible shape",
    ),
    "gap": (
        "a",
        safetensors_with({"w": {"dtype": "U8", "shape": [1], "data_offsets": [1, 2]}}, bytes(2)),
        "does not start at",
    ),
    "wrong size": (
        "a",
        safetensors_with({"w": {"dtype": "I16", "shape": [2], "data_offsets": [0, 2]}}, bytes(2)),
        "do not agree",
    ),
    "version": ("a", header(version=1), "of version 1"),
    "big-endian": ("a", header(version=3 << 24), "big-endian"),
    "many tensors": ("a", header(tensors=2**60), "header claims"),
    "many keys": ("a", header(keys=2**60), "header claims"),
    "many numbers": ("a", ARRAY_KEY + struct.pack("<IQ", 0, 2**60), "header claims"),
    "many strings": ("a", ARRAY_KEY + struct.pack("<IQ", 8, 2**40), "header claims"),
    "deep": ("a", ARRAY_KEY + struct.pack("<IQ", 9, 1) * 5000, "within 8 arrays"),
    "vast": ("a", header(1) + tensor(b"w", [2**32, 2**32]), "impossible shape"),
    "far": ("a", header(1) + tensor(b"w", [1], offset=2**64 - 1), "ends at byte"),
    "ragged": ("a", header(1) + tensor(b"w", [16, 2], kind=2) + bytes(99), "multiple of 32"),
    "twice": ("a", header(2) + tensor(b"w", [1]) * 2 + bytes(99), "'w' twice"),
    "overlap": ("a", header(2) + tensor(b"v", [8]) + tensor(b"w", [8]) + bytes(99), "over another"),
    "unknown": (
        "a",
        header(1) + tensor(b"\x1b[2J", [1], kind=999),
        r"'\\x1b\[2J' has the type 999",
    ),
    "alignment": (
        "a",
        header(keys=1) + text(b"general.alignment") + struct.pack("<II", 4, 0),
        "power of two",
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_the_file_and_the_cause_are_named(tmp_path, case):
    name, data, cause = CASES[case]
    (tmp_path / name).write_bytes(data)
    with pytest.raises(ValueError, match=f"load: cannot read '.*/{name}': .*{cause}"):
        bfc.load(tmp_path / name)


@pytest.mark.parametrize(
    "start",
    [
        struct.pack("<Q", 90_000_000) + b'{"a":[',
        ARRAY_KEY + struct.pack("<IQ", 8, 11_000_000),
        ARRAY_KEY + struct.pack("<IQ", 9, 7_000_000),
        header(keys=7_000_000),
        header(tensors=3_000_000),
    ],
    ids=["safetensors", "strings", "arrays", "keys", "tensors"],
)
def test_a_header_that_fits_its_file_has_a_limit_too(tmp_path, start):
    (tmp_path / "a").write_bytes(start)
    os.truncate(tmp_path / "a", 96_000_000)
    for read in (bfc.load, bfc.metadata):
        with pytest.raises(ValueError, match=r"the limit (is|of) \d+"):
            read(tmp_path / "a")


def test_a_type_that_jax_lacks_is_named_unless_it_is_skipped(tmp_path):
    fields = {
        "narrow": {"dtype": "F4", "shape": [2, 4], "data_offsets": [0, 4]},
        "w": {"dtype": "U8", "shape": [1], "data_offsets": [4, 5]},
    }
    (tmp_path / "model.safetensors").write_bytes(safetensors_with(fields, bytes(range(5))))
    for path in (tmp_path, tmp_path / "model.safetensors"):
        with pytest.raises(ValueError, match="'narrow' has the type 'F4'"):
            bfc.load(path)
        assert bfc.load(path, rename={"narrow": None}) == {"w": 4}


def test_folders_and_pipes(tmp_path):
    os.mkfifo(tmp_path / "a.gguf")
    with pytest.raises(ValueError, match="not a regular file"):
        bfc.load(tmp_path / "a.gguf")
    with pytest.raises(ValueError, match=r"no safetensors file, only \['a.gguf'\]"):
        bfc.load(tmp_path)
    (tmp_path / "model.safetensors").write_bytes(POINTER)
    with pytest.raises(ValueError, match=r"model\.safetensors': it is a Git LFS pointer"):
        bfc.load(tmp_path)
    for data, cause in {b"[" * 10**5: "not valid JSON", b"[]": "not an object"}.items():
        (tmp_path / "config.json").write_bytes(data)
        with pytest.raises(ValueError, match=rf"metadata: .*config\.json.*{cause}"):
            bfc.metadata(tmp_path)


def test_an_order_that_is_no_permutation(tmp_path):
    q = bfc.load(FIXTURES / "gptq_v2")["model.layers.0.mlp.up_proj.weight"]
    order = np.full(q._packed.order.shape, 255, np.uint8)
    bfc.save(tmp_path / "a", type(q)(q._packed._replace(order=order), q._whole))
    with pytest.raises(ValueError, match="is no permutation"):
        bfc.load(tmp_path / "a")


def test_fuzzed_gguf_headers(tmp_path, rng):
    tensors = {kind: (kind, gguf_blocks(rng, kind, (2, 256))) for kind in ("Q4_K", "Q5_0")}
    small = write_gguf(tmp_path / "a", tensors | {"v": (None, np.ones(3, np.float32))})
    outcomes = set()
    for original, length in ((small.read_bytes(), 200), (GGUF.read_bytes(), 3500)):
        for _ in range(120):
            data = bytearray(original)
            for at in rng.integers(4, length, rng.integers(1, 4)):
                data[at] = rng.choice([0, 1, 2, 9, 255, rng.integers(256)])
            small.write_bytes(data[: rng.integers(len(data))] if rng.random() < 0.1 else data)
            outcomes.add(loads_or_is_refused(small))
            with contextlib.suppress(ValueError):
                json.dumps(bfc.metadata(small))
    assert outcomes == {False, True}


def mutated(rng, value):
    """A copy of a JSON value, with one of its nodes replaced or removed."""
    value = node = copy.deepcopy(value)
    while True:
        keys = list(node) if isinstance(node, dict) else range(len(node))
        key = keys[rng.integers(len(keys))]
        if not (isinstance(node[key], dict | list) and node[key]) or rng.random() < 0.15:
            break
        node = node[key]
    if rng.random() < 0.15:
        del node[key]
    else:
        node[key] = ODD_VALUES[rng.integers(len(ODD_VALUES))]
    return value


def test_fuzzed_descriptions_of_our_own_files(tmp_path, rng):
    path, outcomes = tmp_path / "a", set()
    bfc.save(path, bfc.load(SAVED) | {"key": jax.random.key(0), "odd": np.ones(2, np.complex128)})
    with safetensors.safe_open(path, "numpy") as file:
        description = json.loads(file.metadata()["jax_biasfc"])
    tensors = {name: np.array(a) for name, a in safetensors.numpy.load_file(path).items()}
    for _ in range(200):
        changed = description | {"leaves": mutated(rng, description["leaves"])}
        safetensors.numpy.save_file(tensors, path, {"jax_biasfc": json.dumps(changed)})
        outcomes.add(loads_or_is_refused(path))
    assert outcomes == {False, True}


@pytest.mark.parametrize("name", ["gptq_desc_act", "awq", "compressed_zero_points"])
def test_fuzzed_folders(tmp_path, rng, name):
    folder, outcomes = shutil.copytree(FIXTURES / name, tmp_path / name), set()
    config = {"quantization_config": bfc.metadata(folder)["quantization_config"]}
    tensors = safetensors.numpy.load_file(FIXTURES / name / "model.safetensors")
    tensors = {key: array for key, array in tensors.items() if "down_proj" in key}
    changes = (
        *(np.transpose, np.ravel, np.negative, np.zeros_like, np.int8, np.float64),
        *(lambda a: a[:0], lambda a: a[1:], lambda a: a[..., :1], lambda a: a[None], np.max),
    )
    for key in tensors:
        for change in changes:
            changed = tensors | {key: np.array(change(tensors[key]), order="C")}
            safetensors.numpy.save_file(changed, folder / "model.safetensors")
            outcomes.add(loads_or_is_refused(folder))
    safetensors.numpy.save_file(tensors, folder / "model.safetensors")
    assert all(map(is_quantized, bfc.load(folder).values()))
    for _ in range(100):
        (folder / "config.json").write_text(json.dumps(mutated(rng, config)))
        outcomes.add(loads_or_is_refused(folder))
    assert outcomes == {False, True}

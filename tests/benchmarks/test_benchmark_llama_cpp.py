"""That the comparison with llama.cpp is fair to it, with scripts in place of its programs."""

import importlib
import os
import sys

import pytest
from files import FIXTURES
from paths import ROOT

# Last, so that the clone's sources do not hide an installed package.
sys.path.append(str(ROOT))
llama_cpp = importlib.import_module("benchmarks.models.llama_cpp")

pytestmark = pytest.mark.cpu
MODEL = FIXTURES / "plain.gguf"
CASES = {"Decode": llama_cpp.Case(length=8, start=2, steps=2, tokens=1)}


@pytest.fixture
def install(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)

    def install(features, faster_option):
        scripts = {
            "llama-completion": f"echo 'system_info: {features}' >&2",
            "llama-bench": f"""
                case "$*" in *"{faster_option}"*) rate=300;; *) rate=100;; esac
                echo "[{{\\"avg_ts\\": $rate}}]"
            """,
        }
        for name, script in scripts.items():
            (tmp_path / name).write_text(f"#!/bin/sh\n{script}\n")
            (tmp_path / name).chmod(0o755)

    return install


@pytest.mark.slow
@pytest.mark.parametrize("faster_option", ["-fa 0", "-fa 1"])
def test_llama_cpp_keeps_its_faster_attention(install, faster_option):
    install("SSE3 = 1 | AVX2 = 1 | AVX512 = 0", faster_option)
    results = llama_cpp.compare([MODEL], CASES, rounds=1)
    assert results[0].rates["Decode"].theirs == 300
    table = llama_cpp.text(results)
    assert table.count(" / 300)") == 2
    assert table.endswith("built for AVX2.")


def test_a_generic_build_is_refused(install):
    install("SSE3 = 1", "-fa 0")
    with pytest.raises(SystemExit, match="no fair peer"):
        llama_cpp.compare([MODEL], CASES, rounds=1)


def test_what_is_missing_is_named(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(SystemExit, match=r"no file .*absent\.gguf"):
        llama_cpp.compare([MODEL, tmp_path / "absent.gguf"], CASES, rounds=1)
    with pytest.raises(SystemExit, match="llama-bench and llama-completion"):
        llama_cpp.compare([MODEL], CASES, rounds=1)

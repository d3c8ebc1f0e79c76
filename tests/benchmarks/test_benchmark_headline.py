"""That the README's table says what the other benchmarks stored."""

import importlib
import re
import sys

import pytest
from paths import ROOT

# Last, so that the clone's sources do not hide an installed package.
sys.path.append(str(ROOT))
headline, pages, catalog = (
    importlib.import_module(f"benchmarks.{name}")
    for name in ("headline", "pages", "programs.catalog")
)
JIT, OURS = pages.JIT, pages.OURS


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setattr(pages, "ROOT", tmp_path)
    (tmp_path / pages.FOLDER).mkdir(parents=True)
    (tmp_path / pages.FOLDER / "other.json").write_text('{"a model": []}')
    (tmp_path / "README.md").write_text("<!-- figures: headline -->\n<!-- end of figures -->\n")
    return tmp_path


def store(name, cpu, kind, *programs):
    facts = {"CPU": cpu, "Instruction set": "avx2", "JAX": "1", "Date": "today"}
    named = {str(i): {"kind": kind, "seconds": seconds} for i, seconds in enumerate(programs)}
    pages.store(name, named, f"benchmarks {name}", facts)


def test_each_kind_has_its_losses_its_best_peers_and_its_cpu(folder):
    store("a", "First", "training", {OURS: 1, JIT: 1000}, {OURS: pages.CAP, JIT: 1})
    store("b", "Second", "images", {OURS: 2, "X": 1, "Y": 8}, {OURS: 1, "X": 9, "Y": 2, "Z": 3})
    pages.fill(headline.PLACE, headline.text(headline.read()))

    readme = re.sub(" +", " ", (folder / "README.md").read_text())
    assert [line for line in readme.splitlines() if line.startswith("|")][2:] == [
        f"| Training steps | 1.00 ({1 / pages.CAP:.2f}, of 2) | | | A |",
        "| Image and sound models | | 1.00 (0.50, of 2) | X, Y | B |",
    ]
    assert re.search("A: First.*benchmarks a`<br>B: Second.*benchmarks b`", readme)


def test_no_figures_are_an_error(folder, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["headline", "--write"])
    with pytest.raises(SystemExit, match="holds no times"):
        headline.main()


def test_every_kind_of_program_has_a_title():
    assert catalog.KINDS.keys() <= headline.TITLES.keys()

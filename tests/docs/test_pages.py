"""That the docs' links lead somewhere, and that the API page agrees with the package."""

import ast
import inspect
import json
import pathlib
import re

from documents import FENCED, PAGES, name_of
from paths import ROOT

import jax_biasfc as bfc

API = (ROOT / "docs" / "api.md").read_text("utf-8")
NOTEBOOKS = ROOT / "notebooks"


def prose(page):
    text = page.read_text("utf-8")
    if page.suffix == ".ipynb":
        cells = [cell for cell in json.loads(text)["cells"] if cell["cell_type"] == "markdown"]
        text = "\n".join("".join(cell["source"]) for cell in cells)
    return FENCED.sub("", text)


def anchors(page):
    """As GitHub spells them."""
    titles = re.findall(r"^#+ (.*)", prose(page), re.M)
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


def links(page):
    """Each file of the repository that it links to, with the anchor."""
    for link in re.findall(r"\]\((?!https?://)([^)]+)\)", re.sub(r"`[^`]*`", "", prose(page))):
        path, _, anchor = link.partition("#")
        yield (page.parent / path if path else page).resolve(), anchor


def test_links_and_anchors_resolve():
    broken = [
        f"{name_of(page)}: {target.name}#{anchor}"
        for page in (*PAGES, *NOTEBOOKS.glob("*.ipynb"))
        for target, anchor in links(page)
        if NOTEBOOKS.exists() or not target.is_relative_to(NOTEBOOKS.resolve())  # as in the sdist
        if not target.exists() or (anchor and anchor not in anchors(target))
    ]
    assert not broken, "\n".join(broken)


def test_another_page_leads_to_each():
    linked = {target for page in PAGES for target, _ in links(page) if target != page.resolve()}
    assert [name_of(page) for page in PAGES if page.resolve() not in linked] == []


def test_every_table_of_figures_names_its_cpu_and_its_command():
    for page in PAGES:
        text = page.read_text("utf-8")
        for name, figures in re.findall(r"<!-- figures: (.*?) -->(.*?)<!-- end of", text, re.S):
            source = re.search(r"<sub>.*\d cores.*`python -m benchmarks .*</sub>", figures)
            assert source or not figures.strip(), (name_of(page), name)


def test_the_api_page_lists_all_that_is_public_and_nothing_else():
    """From the modules' sources, since not all of their libraries import under every JAX."""
    public = set(bfc.__all__)
    for module in pathlib.Path(bfc.__file__).parent.glob("[!_]*.py"):
        names = re.search(r"^__all__ = (\[.*?\])", module.read_text("utf-8"), re.M | re.S)[1]
        public |= {f"{module.stem}.{name}" for name in ast.literal_eval(names)}
    assert set(re.findall(r"`bfc\.([\w.]+)`", API)) == public


def test_the_api_page_has_each_function_s_parameters():
    texts = "".join(block[3] for block in FENCED.finditer(API) if block[2] == "text")
    written = dict(re.findall(r"^([\w.]+)(\(.*(?:\n +.*)*\))", texts, re.M))
    functions = {name: getattr(bfc, name) for name in bfc.__all__}
    functions["QuantizedWeights.from_arrays"] = functions.pop("QuantizedWeights").from_arrays
    del functions["reference"], functions["dots_saveable"]  # Users call neither.
    for name, function in functions.items():
        (definition,) = ast.parse(f"def f{written[name]}: ...").body
        names = {node.arg for node in ast.walk(definition) if isinstance(node, ast.arg)}
        assert names == set(inspect.signature(function).parameters), name

"""The README, the changelog and the docs, and how their samples are run."""

import os
import re
import subprocess
import sys

from paths import ROOT

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/**/*.md"))]
FENCED = re.compile(r"^( *)```(\w*)\n(.*?)^\1```$", re.M | re.S)


def name_of(page):
    return page.relative_to(ROOT).as_posix()


def script(page):
    """The page's Python blocks, each on the lines that it has in the page."""
    text, lines = page.read_text("utf-8"), []
    for block in FENCED.finditer(text):
        if block[2] == "python":
            lines += [""] * (text.count("\n", 0, block.start(3)) - len(lines))
            lines += [line.removeprefix(block[1]) for line in block[3].splitlines()]
    return "\n".join(lines)


def with_samples(*, need_nnx):
    scripts = {page: script(page) for page in PAGES}
    return [page for page, code in scripts.items() if code and ("nnx" in code) == need_nnx]


def run_samples(page, folder):
    """In a new process, since samples change JAX's settings and must work under its defaults."""
    (file := folder / f"{page.name}.py").write_text(script(page), "utf-8")
    environment = os.environ | {"HF_HUB_OFFLINE": "1", "JAX_PLATFORMS": "cpu"}
    command = [sys.executable, file.name]
    done = subprocess.run(
        command, cwd=folder, env=environment, capture_output=True, text=True, timeout=600
    )
    assert done.returncode == 0, done.stderr

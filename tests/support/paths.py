"""Where the tests find the repository and the data that releases stored."""

import pathlib

ROOT = pathlib.Path(__file__).parents[2]
RELEASED = ROOT / "tests" / "released"

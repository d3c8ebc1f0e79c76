"""The matcher behind `exclude`."""

import fnmatch
import re

import pytest

from jax_biasfc._base import globs

NAMES = ["a", "a.b", "a.b.c", "ab.c", "x.a.b", "x.10.w", "x.1.w", "x.[1].w", "x.1]"]


@pytest.mark.parametrize(
    "glob", ["a", "a.b", "a*", "*.b", "*", "x.1", "x.?.w", "x.[01]*", "x.[[]1]", "x.[!a]", "a[.]b"]
)
def test_a_glob_covers_what_lies_at_or_under_it(glob):
    expected = {n for n in NAMES if any(fnmatch.fnmatchcase(n, g) for g in (glob, glob + ".*"))}
    assert globs.covered("op", "exclude", glob, NAMES) == expected


def test_aliases_and_bad_globs():
    assert globs.covered("op", "keep", iter(["A.B.*"]), NAMES, lambda n: [n.upper()]) == {"a.b.c"}
    for glob in ("b", "", "x.2*"):
        with pytest.raises(ValueError, match=f"op: keep holds {re.escape(repr(glob))}, which"):
            globs.covered("op", "keep", ["a", glob], NAMES)
    with pytest.raises(TypeError, match="op: keep must hold globs of dotted paths; got 3"):
        globs.covered("op", "keep", [3], NAMES)


def test_many_globs_among_many_names():
    names = [f"h.{i}.w" for i in range(10_000)]
    found = globs.covered("op", "exclude", [*names[:1000], "h.5000.*", "*.7000"], names)
    assert found == {*names[:1000], "h.5000.w", "h.7000.w"}

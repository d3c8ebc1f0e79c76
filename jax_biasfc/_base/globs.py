"""Matches globs of dotted names, for arguments such as `exclude`."""

import collections
import fnmatch
import itertools
import re
from collections.abc import Callable, Iterable
from typing import Any


def checked(op: str, argument: str, globs: Any) -> tuple[str, ...]:
    """One glob or any number of them, as a tuple."""
    is_many = isinstance(globs, Iterable) and not isinstance(globs, str | bytes)
    found = tuple(globs) if is_many else (globs,)
    for glob in found:
        if not isinstance(glob, str):
            raise TypeError(f"{op}: {argument} must hold globs of dotted paths; got {glob!r}")
    return found


def covered(
    op: str,
    argument: str,
    globs: Any,
    names: Iterable[str],
    aliases: Callable[[str], Iterable[str]] = lambda _: (),
) -> set[str]:
    """Those of `names` that lie at or under one of `globs`. A glob that covers none is an error.

    A name also answers to its `aliases`.
    """
    globs, names = checked(op, argument, globs), list(names)
    # For "" and for each run of leading steps, the spellings that start so, with their names.
    under: dict[str, list[tuple[str, str]]] = collections.defaultdict(list)
    for name in names if globs else ():
        for spelling in {name, *aliases(name)}:
            for start in {"", *itertools.accumulate(spelling.split("."), "{}.{}".format)}:
                under[start].append((spelling, name))
    found: set[str] = set()
    for glob in dict.fromkeys(globs):
        matches = _matches(glob, under)
        if not matches:
            raise ValueError(
                f"{op}: {argument} holds {glob!r}, which matches no leaf. Paths look like "
                f"{', '.join(map(repr, names[:4]))}."
            )
        found.update(matches)
    return found


def _matches(glob: str, under: dict[str, list[tuple[str, str]]]) -> list[str]:
    """The glob's plain text narrows the search, so that few names meet its regular expression."""
    texts = re.split(r"[*?]|\[.*", glob, flags=re.DOTALL)
    if len(texts) == 1:
        return [name for spelling, name in under[glob] if glob or not spelling]
    start, longest = texts[0].rpartition(".")[0], max(texts, key=len)
    fits = re.compile(f"{fnmatch.translate(glob)}|{fnmatch.translate(glob + '.*')}").match
    return [name for spelling, name in under[start] if longest in spelling and fits(spelling)]

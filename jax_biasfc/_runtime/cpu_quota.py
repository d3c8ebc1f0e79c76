"""Reads how much CPU time Linux's control groups allow this process, as in a container."""

import math
import re
from collections.abc import Iterator
from pathlib import Path


def _words(file: Path) -> list[str]:
    return file.read_text("ascii").split()


def _cores_allowed(group: Path) -> float:
    """One group's own limit. Where there is none, the files are absent, or say "max" or -1."""
    try:
        if (group / "cpu.max").exists():
            quota, period = _words(group / "cpu.max")
        else:
            quota, period = _words(group / "cpu.cfs_quota_us") + _words(group / "cpu.cfs_period_us")
        return int(quota) / int(period) if int(quota) > 0 else math.inf
    except (OSError, ValueError):
        return math.inf


def _unescape(path: str) -> str:
    return re.sub(r"\\([0-7]{3})", lambda match: chr(int(match[1], 8)), path)


def _groups(process: Path) -> Iterator[Path]:
    """The folders of the process's groups, of both versions, and of the groups that hold those."""
    memberships = {}
    for line in (process / "cgroup").read_text("utf-8", "surrogateescape").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or "cpu" in controllers.split(","):
            memberships["cgroup" if controllers else "cgroup2"] = Path(path)
    for line in (process / "mountinfo").read_text("utf-8", "surrogateescape").splitlines():
        mount, _, source = line.partition(" - ")
        if (member := memberships.get(source.partition(" ")[0])) is None:
            continue
        # A container often mounts only its own part of the tree, from `root` down.
        root, folder = (Path(_unescape(field)) for field in mount.split(" ")[3:5])
        inside = member.relative_to(root) if member.is_relative_to(root) else Path()
        yield from (folder / path for path in (inside, *inside.parents))


def cpu_quota(process: Path = Path("/proc/self")) -> int | None:
    """The tightest quota, in cores and rounded up. None if there is none that can be read."""
    try:
        cores = min(map(_cores_allowed, _groups(process)), default=math.inf)
    except (OSError, ValueError):
        return None
    return None if cores == math.inf else math.ceil(cores)

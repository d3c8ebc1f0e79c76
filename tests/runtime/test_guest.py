"""The kernels run inside other people's servers, and must keep to those servers' limits."""

import ctypes.util
import json
import os
import pathlib
import shutil
import signal
import subprocess
import sys

import processes
import pytest

from jax_biasfc._runtime.cpu_quota import cpu_quota

pytestmark = [pytest.mark.cpu, pytest.mark.skipif(sys.platform != "linux", reason="about Linux")]


def system_calls(group):
    """The calls in one of systemd's groups, by its own list."""
    command = ["systemd-analyze", "syscall-filter", group]
    lines = subprocess.run(command, capture_output=True, text=True, check=True).stdout.splitlines()
    names = {line.strip() for line in lines[1:]}
    calls = {name for name in names if name[:1] not in "#@"}
    return calls.union(*(system_calls(name) for name in names if name.startswith("@")))


@pytest.mark.skipif(
    not (shutil.which("systemd-analyze") and ctypes.util.find_library("seccomp")),
    reason="needs systemd's list of system calls, and libseccomp",
)
def test_a_hardened_service_is_not_killed():
    # Services commonly take these two groups out again. The second has sched_setaffinity.
    allowed = system_calls("@system-service")
    allowed -= system_calls("@privileged") | system_calls("@resources")
    assert not {"mincore", "sched_setaffinity"} & allowed
    script = pathlib.Path(__file__).with_name("under_filter.py")
    command = [sys.executable, script, *allowed]
    done = subprocess.run(command, capture_output=True, text=True, timeout=600)
    assert done.stdout == "survived\n", done.stderr
    assert done.returncode == -signal.SIGSYS  # from its last line, which shows the filter at work


# Counts the threads that work during our calls, by the nanoseconds that Linux says each has run.
CROWDED = """
import json, os, pathlib
os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:1])
import jax, numpy as np, jax_biasfc as bfc
from jax_biasfc._runtime import backends

jax.config.update("jax_cpu_enable_async_dispatch", False)
x, w = jax.device_put((np.ones((64, 2048), "f4"), np.ones((2048, 2048), "f4")))
layer = jax.jit(lambda x, w: bfc.fc(x, w, implementation="native"))

def run_times():
    tasks = pathlib.Path("/proc/self/task").iterdir()
    return {task: int((task / "schedstat").read_text().split()[0]) for task in tasks}

def workers(settings):
    backends.configure(settings)
    layer(x, w).block_until_ready()
    most = []
    for _ in range(5):
        before = run_times()
        assert np.asarray(layer(x, w))[-1, -1] == 2048
        spent = [time - before.get(task, time) for task, time in run_times().items()]
        most.append(sum(time > 5_000 for time in spent))
    return sorted(most)[2]

print(json.dumps([workers({}), workers({"JAX_BIASFC_NUM_THREADS": "64"})]))
"""


@pytest.mark.skipif(not os.path.exists("/proc/self/schedstat"), reason="cannot count run time")
def test_a_large_pool_is_used_only_up_to_the_cores():
    by_default, when_asked = json.loads(processes.python("-c", CROWDED, PJRT_NPROC="64"))
    assert by_default <= 4  # the caller, Python's thread, and XLA's for its own bookkeeping
    assert when_asked > 4


V1, V2 = "4:cpu,cpuacct:/pod/app\n2:cpuset:/other", "0::/pod/app"


def v1(folder, quota):
    return {f"{folder}/cpu.cfs_quota_us": quota, f"{folder}/cpu.cfs_period_us": "100000"}


@pytest.mark.parametrize(
    ("membership", "root", "files", "cores"),
    [
        (V2, "/", {"pod/app/cpu.max": "200000 100000"}, 2),
        (V2, "/", {"pod/app/cpu.max": "max 100000"}, None),
        (V2, "/", {"pod/app/cpu.max": "800000 100000", "pod/cpu.max": "125000 50000"}, 3),
        (V2, "/pod", {"app/cpu.max": "10000 100000", "other/cpu.max": "max 100000"}, 1),
        ("0::/", "/", {"cpu.max": "400000 100000"}, 4),
        (V1, "/", v1("pod/app", "150000") | v1("other", "100000"), 2),
        (V1, "/pod/app", v1(".", "300000"), 3),
        (V1, "/", v1("pod/app", "-1"), None),
        (V2, "/", {}, None),
        ("not a list of groups", "/", {}, None),
    ],
)
def test_the_cpu_quota(tmp_path, membership, root, files, cores):
    tree = tmp_path / "control groups"
    for name, text in files.items():
        (tree / name).parent.mkdir(parents=True, exist_ok=True)
        (tree / name).write_text(text + "\n")
    kind, mounted = "cgroup" if membership == V1 else "cgroup2", str(tree).replace(" ", r"\040")
    (tmp_path / "cgroup").write_text(membership + "\n")
    (tmp_path / "mountinfo").write_text(
        "22 1 8:1 / / rw - ext4 /dev/root rw\n"
        f"36 22 0:32 {root} {mounted} rw shared:9 - {kind} {kind} rw\n"
    )
    assert cpu_quota(tmp_path) == cores
    assert cpu_quota(tmp_path / "absent") is None

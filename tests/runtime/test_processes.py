"""What takes more than one process: `jax.distributed`, and the persistent compilation cache."""

import json
import re
import runpy

import processes
import pytest
from paths import ROOT

pytestmark = pytest.mark.cpu


def test_two_processes_match_one(capfd):
    example = ROOT / "examples" / "two_processes.py"
    runpy.run_path(str(example))["main"]()
    printed = capfd.readouterr().out
    for rank in range(2):
        assert re.search(f"process {rank}: holds 262,912 of 525,568 weights, makes [1-9]", printed)
    assert "match plain JAX on one process" in printed


CACHED = """
import json, sys
import jax, numpy as np
from jax.sharding import AxisType, PartitionSpec as P
import jax_biasfc as bfc

jax.config.update("jax_platforms", "cpu")
jax.config.update("jax_num_cpu_devices", 2)
jax.config.update("jax_compilation_cache_dir", sys.argv[1])
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
jax.config.update("jax_remove_custom_partitioning_ptr_from_cache_key", True)
events, report = [], {}
jax.monitoring.register_event_listener(lambda event, **_: events.append(event))

def run(name, activation, place):
    x, w = place(np.ones((4, 8), np.float32)), np.ones((8, 2), np.float32)
    events.clear()
    y = bfc.fc(x, w, activation=activation, implementation="native")
    report[name] = ["/jax/compilation_cache/cache_hits" in events, np.unique(y).tolist()]

def rows(kind):
    mesh = jax.make_mesh((2,), ("a",), (kind,))
    return lambda x: jax.device_put(x, jax.NamedSharding(mesh, P("a")))

run("one device", "relu", lambda x: x)
run("explicit", "relu", rows(AxisType.Explicit))
run("auto", "relu", rows(AxisType.Auto))
run("auto, another activation", "relu6", rows(AxisType.Auto))
print(json.dumps(report))
"""


def test_persistent_cache_hits_in_a_second_process(tmp_path):
    values = {"one device": 8, "explicit": 8, "auto": 8, "auto, another activation": 6}
    for hit in False, True:
        report = json.loads(processes.python("-c", CACHED, tmp_path))
        assert report == {name: [hit, [value]] for name, value in values.items()}

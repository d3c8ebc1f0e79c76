"""The peak resident memory of `bfc.load`, where one matrix is the whole file."""

import sys

import pytest
from paths import ROOT
from processes import python

pytestmark = [pytest.mark.cpu, pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")]
SCRIPT = """
import sys
sys.path.append(sys.argv[1])
from benchmarks.models import loading
stored, _, peak, result = loading.measure(sys.argv[2], 0)
print(peak / max(stored, result))
"""


@pytest.mark.parametrize(
    "kind",
    [
        "Q4_K",
        *(
            pytest.param(kind, marks=pytest.mark.slow)
            for kind in ("BF16", "gptq-desc_act", "awq", "compressed-tensors")
        ),
    ],
)
def test_little_is_held_beside_the_result(kind):
    assert 0.9 < float(python("-c", SCRIPT, ROOT, kind)) < 1.3

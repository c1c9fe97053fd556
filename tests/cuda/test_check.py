import json

import pytest

from tests.fake_cuda import control
from tests.servers import cli


@pytest.mark.skipif(not control.is_active(), reason="this needs the stand-in driver")
def test_check_pauses_on_each_gpu_and_fails_on_one_that_cannot_run_kernels():
    only = "--only=pause-gpu*", "--only=pause-readonly", "--only=resume-graph"
    done = cli("check", "memory", "--json", *only, env={"FAKE_CUDA_CAPACITY_MIB": "256"})
    *sound, broken = json.loads(done.stdout)["checks"]
    assert [row["name"] for row in sound[1:3]] == ["pause-gpu0", "pause-gpu1"]
    assert [row["status"] for row in sound] == ["pass"] * 6
    assert (done.returncode, broken["status"]) == (1, "fail")
    assert "cannot run kernels" in broken["note"]

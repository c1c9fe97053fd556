"""The agent against a real driver: NVML, a swap on a full GPU, and the checkpoint API.

They take the GPU to be theirs alone. `make test-cuda` runs them on the stand-in.
"""

import pytest

from tensoryard.client.agent import Selector
from tests.gpu.hardware import COMPUTE, REAL, gpu_job
from tests.jobs import MiB, open_node, refused
from tests.servers import wait_until

SIZE = (1024 if REAL else 64) * MiB


@pytest.fixture
def node():
    with open_node("--allow-checkpoint", env={"FAKE_CUDA_CAPACITY_MIB": "256"}) as node:
        yield node


def gpu_of(node, job):
    """NVML may number the devices otherwise than CUDA does."""
    name = "GPU-" + job("str(torch.cuda.get_device_properties(0).uuid)")
    return lambda: next(each for each in node.agent.devices().devices if each.device == name)


def test_nvml_agrees_with_cuda_and_sees_a_pause(node):
    job = gpu_job(node, SIZE, "job")
    gpu = gpu_of(node, job)
    free, total = job("torch.cuda.mem_get_info()")
    before = gpu()
    assert before.name == job("torch.cuda.get_device_name()")
    assert before.total_bytes == pytest.approx(total, rel=0.05)  # The driver reserves some.
    assert before.free_bytes == pytest.approx(free, abs=0.02 * total)
    assert 0 <= before.utilization <= 1
    assert 5 < before.temperature_celsius < 110
    assert 5 < before.power_watts < 2000
    (process,) = [each for each in before.processes if each.pid == job.pid]
    assert process.used_bytes >= SIZE
    assert process.workload_id == node.agent.workloads()[0].workload_id

    (result,) = node.agent.pause(Selector(device=before.device))
    assert [each.device for each in result.report.devices] == [before.device]
    assert gpu().free_bytes - before.free_bytes == pytest.approx(SIZE, rel=0.1)
    assert node.server.metric("tensoryard_agent_device_free_bytes", device=before.device) > free
    node.agent.resume("job")
    assert job("unchanged()") is True


def test_two_jobs_that_do_not_fit_together_swap(node):
    first = gpu_job(node, SIZE, "first")
    node.agent.pause("first")
    second, ballast = gpu_job(node, SIZE, "second"), gpu_job(node, 0)
    fill = "torch.empty(torch.cuda.mem_get_info()[0] - {}, dtype=torch.uint8, device='cuda')"
    ballast(f"held = {fill.format(SIZE // 2)}")
    with refused("OUT_OF_MEMORY"):
        node.agent.resume("first")
    for _ in range(2):
        node.agent.swap("second", "first")
        assert node.states() == ["ACTIVE", "PAUSED"]
        assert first("unchanged()") is True
        node.agent.swap("first", "second")
        assert second("unchanged()") is True

    first(f"memory.configure(margin={SIZE})")  # Now it cannot fit, even in the second's place.
    with refused("OUT_OF_MEMORY", "The pause was undone"):
        node.agent.swap("second", "first")
    assert node.states() == ["PAUSED", "ACTIVE"]
    assert second("unchanged()") is True


def test_reclaim_frees_what_it_was_asked_for(node):
    job = gpu_job(node, SIZE, "job")
    gpu = gpu_of(node, job)
    before = gpu()
    assert node.agent.reclaim(before.device, SIZE // 2).freed_bytes >= SIZE // 2
    assert gpu().free_bytes - before.free_bytes >= SIZE // 2
    node.agent.resume("job")
    assert job("unchanged()") is True


def test_the_checkpoint_api_pauses_a_process_that_has_no_tags(node):
    job = gpu_job(node, SIZE)
    gpu, which = gpu_of(node, job), Selector(pid=job.pid)
    job(f"x = torch.randn(256, 256, device='{COMPUTE}'); product = x @ x")
    for restart in (False, True):
        free = gpu().free_bytes
        (result,) = node.agent.pause(which, allow_checkpoint=True)
        assert result.workload.checkpointed
        assert result.report.tags[0].freed_bytes >= SIZE
        wait_until(lambda free=free: gpu().free_bytes - free >= SIZE, timeout=10)
        if restart:
            node.server.kill()
            node.server.start()
        node.agent.resume(which)
        assert job("unchanged() and torch.equal(x @ x, product)") is True

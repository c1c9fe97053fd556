"""Pauses among real kernels, streams and graphs."""

import sys
import threading

import pytest
import torch

from tensoryard import memory
from tests.gpu.hardware import COMPUTE, REAL
from tests.jobs import MiB, open_node

kernels = pytest.mark.skipif(not REAL, reason="the stand-in runs no such kernel")


def network():
    torch.manual_seed(0)
    layers = [torch.nn.Linear(1024, 1024), torch.nn.GELU(), torch.nn.Linear(1024, 1024)]
    return torch.nn.Sequential(*layers).to(COMPUTE)


@kernels
@pytest.mark.parametrize("backup", ["host", "pageable", "disk"])
def test_kernels_in_flight_finish_before_the_backup(tag, backup):
    with memory.region(tag, backup=backup):
        counter = torch.zeros(64 * MiB, dtype=torch.int32, device="cuda")
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        for _ in range(500):
            counter += 1
    free_before = torch.cuda.mem_get_info()[0]
    memory.pause(tag)
    assert torch.cuda.mem_get_info()[0] - free_before >= 0.9 * counter.nbytes
    memory.resume(tag)
    assert (counter == 500).all()


@kernels
def test_a_captured_network_replays_after_each_resume(new_tag):
    weights, pool = new_tag(), new_tag()
    model, x, graph = network(), torch.randn(64, 1024, device="cuda"), torch.cuda.CUDAGraph()
    memory.adopt([model, x], weights)
    with torch.no_grad():
        # cuBLAS keeps a workspace for each stream, which must be made before the capture.
        stream = torch.cuda.Stream()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            model(x)
        torch.cuda.synchronize()
        with memory.cuda_graph(graph, pool, backup="none", stream=stream):
            y = model(x)
        for _ in range(3):
            memory.pause(weights, pool)
            memory.resume(weights, pool)
            x.normal_()
            graph.replay()
            torch.testing.assert_close(y, model(x))


def test_pauses_from_another_thread_change_no_loss(tag):
    def train(stop):
        model, losses = network(), []
        optimizer = torch.optim.AdamW(model.parameters())
        memory.adopt([model, optimizer], tag)
        started.set()
        while not stop(len(losses)):
            with memory.lease():
                loss = model(torch.randn(64, 1024, device=COMPUTE)).square().mean()
                loss.backward()
                optimizer.step()
                optimizer.zero_grad()
                losses.append(loss.detach())
        return torch.stack(losses)

    def disturb():
        started.wait()
        for _ in range(50):
            freed.append(memory.pause(tag).tags[0].freed_bytes)
            memory.resume(tag)
            with memory.lease():
                threading.Event().wait(0.005)

    started, freed = threading.Event(), []
    (thread := threading.Thread(target=disturb, daemon=True)).start()
    disturbed = train(lambda _: not thread.is_alive())
    assert len(freed) == 50
    assert min(freed) > 0
    assert torch.equal(disturbed, train(lambda done: done == len(disturbed)))


def test_an_unmodified_script_is_paused_through_the_preloaded_hook():
    script = f"""
import torch
a = torch.randn(8, 8192, device="{COMPUTE}")
model = torch.nn.Linear(8192, 8192, device="{COMPUTE}")
expected = model(a)
while torch.equal(model(a), expected):
    print(1, flush=True), __import__("time").sleep(0.05)
"""
    with open_node() as node:
        run = (sys.executable, "-m", "tensoryard", "run", "--name=job")
        job = node.start(*run, sys.executable, "-c", script)
        job.read()
        (result,) = node.agent.pause("job")
        assert max(device.measured_bytes for device in result.report.devices) >= 250 * MiB
        while job.has_spoken():
            job.read()
        node.agent.resume("job")
        assert job.read() == 1

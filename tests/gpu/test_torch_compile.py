"""`torch.compile` holds on to addresses, and its kernels pass by every hook of ours."""

import sys

import pytest
import torch

from tensoryard import memory
from tests.gpu.hardware import COMPUTE
from tests.jobs import MiB, open_node


def network():
    torch.manual_seed(0)
    layers = [torch.nn.Linear(512, 512), torch.nn.GELU(), torch.nn.Linear(512, 512)]
    return torch.nn.Sequential(*layers).to(COMPUTE)


def test_compiled_training_is_the_same_with_a_pause_after_each_step(tag):
    def train(pausing):
        model, losses = network(), []
        optimizer = torch.optim.AdamW(model.parameters(), fused=True)
        if pausing:
            memory.adopt([model, optimizer], tag)
        compiled = torch.compile(model, fullgraph=True)
        for _ in range(5):
            optimizer.zero_grad()
            loss = compiled(torch.randn(64, 512, device=COMPUTE)).square().mean()
            loss.backward()
            optimizer.step()
            if pausing:
                assert memory.pause(tag).tags[0].freed_bytes >= 6 * MiB
                memory.resume(tag)
            losses.append(loss.item())
        return losses

    assert train(pausing=True) == train(pausing=False)


@torch.no_grad()
def test_the_graphs_of_reduce_overhead_replay_after_a_resume_with_no_new_compile(tag):
    model = network()
    memory.adopt(model, tag)
    compiled = torch.compile(model, mode="reduce-overhead", fullgraph=True)
    for _ in range(3):  # It warms up, records, and replays.
        compiled(torch.randn(32, 512, device=COMPUTE))
    with torch.compiler.set_stance("fail_on_recompile"):
        for _ in range(3):
            memory.pause(tag)
            memory.resume(tag)
            x = torch.randn(32, 512, device=COMPUTE)
            torch.testing.assert_close(compiled(x), model(x), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
def test_an_unmodified_compiled_program_is_paused(mode):
    script = f"""
import time, torch
torch.set_grad_enabled(False)
model = torch.nn.Sequential(torch.nn.Linear(4096, 4096, device="{COMPUTE}"), torch.nn.GELU())
x = torch.randn(8, 4096, device="{COMPUTE}")
expected, compiled = model(x), torch.compile(model, mode="{mode}", fullgraph=True)
while torch.allclose(compiled(x), expected, atol=1e-4):
    print(1, flush=True), time.sleep(0.05)
"""
    with open_node() as node:
        run = (sys.executable, "-m", "tensoryard", "run", "--name=job")
        job = node.start(*run, sys.executable, "-c", script)
        for _ in range(4):
            job.read()
        (result,) = node.agent.pause("job")
        assert sum(tag.freed_bytes for tag in result.report.tags) >= 64 * MiB
        while job.has_spoken():
            job.read()
        node.agent.resume("job")
        assert [job.read(), job.read()] == [1, 1]

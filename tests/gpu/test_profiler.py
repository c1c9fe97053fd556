"""Traces that a GPU has just made, through the converter. They are kept among the run's results."""

import gzip
import json
import os
from collections import OrderedDict
from pathlib import Path

import pytest
import torch
from torch import nn, profiler

from tensoryard import ProfilesClient, memory
from tests.gpu.hardware import COMPUTE, REAL
from tests.servers import running


@pytest.fixture
def converter(tmp_path):
    with running("profiles", tmp_path) as server, ProfilesClient(server.address) as client:
        yield client


@pytest.fixture
def results(tmp_path):
    return Path(os.environ.get("GPU_RESULTS", tmp_path))


def model():
    return nn.Sequential(OrderedDict(encoder=nn.Linear(1024, 2048), head=nn.Linear(2048, 256)))


def test_torchs_trace_of_a_job_that_pauses_is_counted_as_the_file_has_it(tag, converter, results):
    net, x = model().to(COMPUTE), torch.randn(256, 1024, device=COMPUTE)
    memory.adopt(net, tag)
    path, kinds = results / "torch.pt.trace.json.gz", profiler.ProfilerActivity
    with profiler.profile(
        activities=[kinds.CPU, kinds.CUDA] if REAL else [kinds.CPU],
        schedule=profiler.schedule(wait=0, warmup=1, active=3, repeat=1),
        on_trace_ready=lambda done: done.export_chrome_trace(str(path)),
        record_shapes=True,
    ) as capture:
        for _ in range(4):
            net(x).square().mean().backward()
            memory.pause(tag)
            memory.resume(tag)
            capture.step()

    events = json.loads(gzip.decompress(path.read_bytes()))["traceEvents"]
    kernels = [event["dur"] for event in events if event.get("cat") == "kernel"]
    summary = converter.summary(trace := converter.upload(path), top=100)
    assert (bool(kernels), summary.host_only) == (REAL, not REAL)
    assert summary.kernel_count == len(kernels)
    assert summary.kernel_time_us == pytest.approx(sum(kernels), rel=1e-3)
    assert len(summary.step_times_us) == 3
    assert "aten::addmm" in [op.name for op in summary.top_ops]
    assert (summary.breakdown.copy_us > 0) == REAL  # the pauses' own copies
    assert converter.convert(trace, "framework_op_stats").json()


def test_the_executors_trace_names_the_modules(tpu, converter, results):
    x = torch.randn(256, 1024)
    remote = tpu.load(model(), x)
    with tpu.profile(converter) as capture:
        for _ in range(3):
            remote(x)
    capture.save(results / "executor.xplane.pb")
    summary = capture.summary()
    assert capture.steps == len(summary.step_times_us) == 3
    if REAL:
        assert not summary.host_only
        assert summary.kernel_count >= 6
    assert {"encoder", "head"} <= capture.modules().keys()

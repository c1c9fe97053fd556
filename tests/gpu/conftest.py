"""Tests for a GPU, which scripts/gpu_run.py runs. Most can be rehearsed on the stand-in driver."""

import pytest
import torch

import tensoryard
from tests.gpu.hardware import ABSENT, EXECUTOR_ENV, PLATFORM
from tests.memory.tensors import new_tag, tag  # noqa: F401
from tests.servers import running


def pytest_configure():
    if not torch.cuda.is_available():
        raise pytest.UsageError(ABSENT)


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def _executor(tmp_path_factory):
    folder = tmp_path_factory.mktemp("executor")
    with running("executor", folder, f"--platform={PLATFORM}", env=EXECUTOR_ENV) as server:
        yield server


@pytest.fixture
def server(_executor):
    """A failed test shows what the executor logged, and the next one finds it running."""
    if _executor.process.poll() is not None:
        _executor.start()
    before = _executor.log_path.stat().st_size
    yield _executor
    print(_executor.log_path.read_bytes()[before:].decode(errors="replace")[-8000:])


@pytest.fixture
def tpu(server):
    tpu = tensoryard.connect(server.address)
    yield tpu
    tpu.close(discard=True)

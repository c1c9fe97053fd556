import sys

import pytest

import tensoryard
from tensoryard.api.executor.v1 import executor_pb2 as pb
from tensoryard.rpc.channel import Channel
from tests.servers import running


@pytest.fixture(scope="session")
def server(tmp_path_factory):
    with running("executor", tmp_path_factory.mktemp("executor")) as server:
        yield server


@pytest.fixture(scope="session")
def tpu(server):
    assert "torchax" not in sys.modules, "a test imported it, which breaks torch.cond here"
    with tensoryard.connect(server.address) as tpu:
        yield tpu


@pytest.fixture
def channel(server):
    channel = Channel("executor", pb.DESCRIPTOR.services_by_name["Executor"], server.address, {})
    yield channel
    channel.close()

"""An executor with little room: sessions, eviction, the disk cache and resumed uploads."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.testing import assert_close

import tensoryard
from tensoryard import errors
from tensoryard.api.executor.v1 import executor_pb2 as rpc
from tensoryard.errors import Reason
from tensoryard.program.tensors import digest, to_bytes
from tensoryard.rpc.channel import Channel
from tensoryard.sizes import MiB
from tests.executor.programs import floats, spec
from tests.servers import running, wait_until

FLAGS = ["--device-memory=12MiB", "--session-memory=2MiB", "--disk-cache=20MiB"]
IDS = torch.tensor([0, 5])


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with running("executor", tmp_path_factory.mktemp("small"), *FLAGS) as server:
        yield server


@pytest.fixture
def tpu(server):
    with tensoryard.connect(server.address) as tpu:
        yield tpu


def table(mebibytes):
    return torch.nn.Embedding(1024 * mebibytes, 256)


def metric(server, name):
    return server.metric(f"tensoryard_executor_{name}")


def test_a_handle_works_only_in_its_session(channel):
    write = rpc.WriteTensorRequest(spec=spec(1), data=floats(1), session_id="mine")
    handle = channel.upload(lambda: iter([write]), rpc.WriteTensorResponse).handle

    def read(session_id):
        request = rpc.ReadTensorRequest(handle=handle, session_id=session_id)
        return [reply.data for reply in channel.download(request, rpc.ReadTensorResponse)]

    for other in ("", "theirs"):
        release = rpc.ReleaseTensorsRequest(handles=[handle], session_id=other)
        channel.call(release, rpc.ReleaseTensorsResponse)
        with pytest.raises(errors.StateLost):
            read(other)
    assert read("mine") == [floats(1)]
    channel.call(rpc.CloseSessionRequest(session_id="mine"), rpc.CloseSessionResponse)
    with pytest.raises(errors.StateLost):
        read("mine")


def test_a_full_session_leaves_room_for_others(server, tpu):
    full = torch.zeros(2 * MiB, dtype=torch.uint8)
    kept = tpu.put(full)
    with pytest.raises(errors.ResourceExhausted, match=r"session holds 2\.0 MiB of 2\.0 MiB"):
        tpu.put(torch.ones(1))
    with tensoryard.connect(server.address) as other:
        assert torch.equal(other.put(full).cpu(), full)
    assert torch.equal(kept.cpu(), full)


@pytest.mark.slow
def test_an_idle_session_expires_and_its_connection_goes_on(tmp_path):
    with (
        running("executor", tmp_path, "--session-idle-seconds=3") as server,
        tensoryard.connect(server.address) as tpu,
    ):
        kept = tpu.put(torch.zeros(4))
        wait_until(lambda: metric(server, "sessions") == 0)
        assert metric(server, "handle_bytes") == 0
        with pytest.raises(tensoryard.StateLost, match="idle for 3 s"):
            kept.cpu()
        assert tpu.put(torch.ones(1)).cpu() == 1


def test_programs_that_do_not_fit_together_take_turns(server, tpu):
    models = [table(7), table(7)]
    remotes = [tpu.load(model, IDS) for model in models]
    uploaded, evictions = metric(server, "uploaded_bytes_total"), metric(server, "evictions_total")

    def call(n):
        assert_close(remotes[n % 2](IDS), models[n % 2](IDS))
        return tpu.devices()[0].used_bytes

    with ThreadPoolExecutor(4) as pool:
        assert max(pool.map(call, range(16))) < 8 * MiB
    assert metric(server, "evictions_total") >= evictions + 2
    assert metric(server, "uploaded_bytes_total") == uploaded


def test_a_model_too_large_for_the_device_is_refused_with_the_sizes(tpu):
    with pytest.raises(errors.ResourceExhausted, match=r"13\.0 MiB for weights.* has 12\.0 MiB"):
        tpu.load(table(13), IDS)


def test_the_disk_cache_keeps_to_its_cap_and_clients_send_again_what_left(server, tpu):
    models = [table(8) for _ in range(3)]
    remotes = [tpu.load(model, IDS) for model in models]
    stored = sum(file.stat().st_size for file in server.data_dir.glob("principals/*/*/*"))
    assert 16 * MiB < stored <= metric(server, "disk_cache_bytes") <= 20 * MiB

    uploaded = metric(server, "uploaded_bytes_total")
    assert_close(remotes[0](IDS), models[0](IDS))
    assert metric(server, "uploaded_bytes_total") == uploaded + 8 * MiB
    with pytest.raises(errors.ResourceExhausted, match=r"disk cache of 20\.0 MiB") as caught:
        tpu.load(table(21), IDS)
    assert caught.value.reason == Reason.STORAGE_FULL


def upload_part(server, weight, data, end):
    """Sends `data` as the start of `weight`, and then calls `end` with the channel."""
    channel = Channel("executor", rpc.DESCRIPTOR.services_by_name["Executor"], server.address, {})
    before, ended = metric(server, "uploaded_bytes_total"), threading.Event()

    def messages():
        yield rpc.UploadWeightsRequest(digest=digest(weight), size_bytes=weight.nbytes, data=data)
        ended.wait()

    with ThreadPoolExecutor() as pool:
        upload = pool.submit(channel.upload, messages, rpc.UploadWeightsResponse)
        try:
            wait_until(lambda: metric(server, "uploaded_bytes_total") == before + len(data))
            end()
        finally:
            channel.close()
            ended.set()
        assert isinstance(upload.exception(), errors.Error)


@pytest.mark.slow
def test_an_upload_resumes_even_after_a_kill(server, tpu):
    model = table(5)
    upload_part(server, model.weight, bytes(to_bytes(model.weight)[: 3 * MiB]), server.kill)
    server.start()
    assert_close(tpu.load(model)(IDS), model(IDS))
    assert metric(server, "uploaded_bytes_total") == 2 * MiB


def test_an_upload_whose_start_was_wrong_begins_again(server, tpu):
    model = table(2)
    upload_part(server, model.weight, bytes(MiB), lambda: None)
    before = metric(server, "uploaded_bytes_total")
    assert_close(tpu.load(model)(IDS), model(IDS))
    assert metric(server, "uploaded_bytes_total") == before + 3 * MiB

"""Starting, connecting, restarting, and keeping principals apart."""

import subprocess
import sys

import psutil
import pytest
import torch
from blake3 import blake3

import tensoryard
from tensoryard import errors
from tensoryard.api.executor.v1 import executor_pb2 as rpc
from tensoryard.api.executor.v1 import program_pb2 as pb
from tensoryard.errors import Reason
from tensoryard.program.tensors import digest
from tensoryard.rpc.channel import Channel
from tests.executor.programs import execute, floats, load, pair, scaling, spec, upload
from tests.servers import cli, running


@pytest.mark.slow
def test_tpu_is_refused_in_one_line_where_there_is_none(tmp_path):
    flags = ["--listen=127.0.0.1:0", "--metrics=off", f"--data-dir={tmp_path}"]
    result = cli("serve", "executor", "--platform=tpu", *flags)
    assert result.returncode != 0
    (line,) = result.stderr.splitlines()
    assert "no tpu device" in line


@pytest.mark.slow
def test_the_address_can_come_from_the_environment(server, monkeypatch):
    monkeypatch.setenv("TENSORYARD_EXECUTOR", server.address)
    with tensoryard.connect() as tpu:
        assert repr(tpu) == f"<executor at {server.address} on cpu>"
        remote = tpu.load(torch.nn.ReLU())
    with pytest.raises(errors.FailedPrecondition, match="closed"):
        remote(torch.ones(1))


@pytest.mark.slow
def test_a_private_executor_lasts_as_long_as_its_models_and_ends_quietly():
    script = """
import gc, torch, tensoryard
remote = tensoryard.connect().load(torch.nn.ReLU())
gc.collect()
print(remote(torch.tensor([-1.0, 2.0])).tolist())
"""
    run = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (run.stdout, run.stderr) == ("[0.0, 2.0]\n", "")


@pytest.mark.slow
def test_a_private_executor_ends_with_its_connection_and_the_client_has_no_jax():
    script = """
import sys, psutil, torch, tensoryard
with tensoryard.connect() as tpu:
    print(tpu, tpu.load(torch.nn.ReLU())(torch.tensor([-1.0, 2.0])).tolist())
    print(psutil.Process().children()[0].pid)
print(psutil.Process().children(), {"jax", "torchax"} & set(sys.modules))
"""
    run = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert run.stderr == ""
    result, pid, left = run.stdout.splitlines()
    assert result == "<private executor on cpu> [0.0, 2.0]"
    assert left == "[] set()"
    assert not psutil.pid_exists(int(pid))


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    folder = tmp_path_factory.mktemp("shared")
    (folder / "tokens").write_text(f"{token('ada')} ada\n{token('bob')} bob\n")
    with running("executor", folder, f"--token-file={folder}/tokens", "--quota=1MiB") as server:
        yield server


def token(name):
    return name * 16


@pytest.mark.slow
def test_calls_go_on_after_a_kill_and_damaged_weights_are_sent_again(shared):
    intact, damaged, x = torch.nn.Linear(3, 3), torch.nn.Linear(3, 3), torch.randn(3)
    with tensoryard.connect(shared.address, token=token("ada")) as tpu:
        remotes = [tpu.load(intact), tpu.load(damaged)]
        before = [remote(x) for remote in remotes]
        shared.kill()
        (blob,) = shared.data_dir.glob(f"principals/*/weights/{digest(damaged.bias)}")
        blob.write_bytes(bytes(damaged.bias.nbytes))
        shared.start()

        assert torch.equal(remotes[0](x), before[0])
        assert shared.metric("tensoryard_rpc_requests_total", grpc_method="LoadProgram") == 0
        assert torch.equal(remotes[1](x), before[1])
        assert shared.metric("tensoryard_executor_compile_seconds_count") == 0
        assert shared.metric("tensoryard_executor_uploaded_bytes_total") == damaged.bias.nbytes


@pytest.mark.slow
def test_an_executable_is_loaded_only_if_the_server_wrote_it_for_that_program(shared):
    x = torch.tensor([1.0, -2.0])
    with tensoryard.connect(shared.address, token=token("ada")) as tpu:
        files, remotes = [], []
        for function in (torch.neg, torch.abs, torch.relu):
            before = set(shared.data_dir.glob("principals/*/executables/*"))
            remotes.append(tpu.load(function, x))
            files += set(shared.data_dir.glob("principals/*/executables/*")) - before
        kept = tpu.put(x)
        shared.kill()
        files[0].write_bytes(files[1].read_bytes())
        files[2].write_bytes(files[2].read_bytes()[:-1])
        shared.start()

        assert [remote(x).tolist() for remote in remotes] == [[-1, 2], [1, 2], [1, 0]]
        assert shared.metric("tensoryard_executor_executable_cache_hits_total") == 1
        dropped = [log for log in shared.logs() if log["event"] == "cached executable dropped"]
        assert [log["error"] for log in dropped] == ["its signature is wrong"] * 2
        with pytest.raises(tensoryard.StateLost, match="restarted"):
            remotes[0](kept)


@pytest.mark.slow
def test_the_quota_bounds_stored_weights(shared):
    with tensoryard.connect(shared.address, token=token("bob")) as tpu:
        remote = tpu.load(torch.nn.Linear(1024, 1024))
        with pytest.raises(errors.ResourceExhausted, match=r"quota of 1\.0 MiB"):
            remote(torch.ones(1024))


@pytest.mark.slow
def test_one_principal_cannot_use_what_another_owns(shared):
    service = rpc.DESCRIPTOR.services_by_name["Executor"]
    ada, bob = (
        Channel("executor", service, shared.address, {"token": token(n)}) for n in ("ada", "bob")
    )
    weight = floats(4, 5)
    upload(ada, weight)
    program_id = load(ada, scaling(weight))
    write = rpc.WriteTensorRequest(spec=spec(2), data=floats(1, 2))
    handle = ada.upload(lambda: iter([write]), rpc.WriteTensorResponse).handle

    question = rpc.FindMissingWeightsRequest(digests=[blake3(weight).hexdigest()])
    assert bob.call(question, rpc.FindMissingWeightsResponse).digests == question.digests
    read = rpc.ReadTensorRequest(handle=handle)
    for attempt, reason in [
        (lambda: load(bob, scaling(weight)), Reason.WEIGHTS_MISSING),
        (lambda: execute(bob, program_id, pair(1, 1)), Reason.PROGRAM_NOT_FOUND),
        (lambda: list(bob.download(read, rpc.ReadTensorResponse)), Reason.STATE_LOST),
    ]:
        with pytest.raises(errors.Error) as caught:
            attempt()
        assert caught.value.reason == reason
    bob.call(rpc.ReleaseTensorsRequest(handles=[handle]), rpc.ReleaseTensorsResponse)
    assert execute(ada, program_id, pb.Tensor(handle=handle)).outputs[0] == pair(4, 10)
    ada.close()
    bob.close()

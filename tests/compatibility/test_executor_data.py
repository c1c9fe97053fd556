"""Today's executor on a data folder that a release's executor and client filled."""

from types import SimpleNamespace

import grpc
import pytest
import torch
from torch.testing import assert_close

import tensoryard
from tensoryard.api.executor.v1 import executor_pb2 as pb
from tensoryard.api.executor.v1.executor_pb2_grpc import ExecutorStub
from tensoryard.api.executor.v1.program_pb2 import Tensor
from tensoryard.program import tensors
from tests.compatibility import notebook
from tests.compatibility.releases import run
from tests.servers import Server

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def upgraded(release, tmp_path_factory):
    folder = tmp_path_factory.mktemp("executor")
    server = Server("executor", folder)
    try:
        release.start(server)
        run(release.python, notebook.__file__, server.address, server.data_dir, cwd=folder)
        server.stop()
        expected = torch.load(folder / "expected.pt")
        assert expected["package"].startswith(str(release.root))
        stored = {
            kind: {path: path.read_bytes() for path in server.data_dir.glob(pattern)}
            for kind, pattern in [
                ("weights", "principals/*/weights/*"),
                ("programs", "principals/*/programs/*"),
                ("snapshots", "snapshots/*/*"),
            ]
        }
        server.start()
        # The Python client would hide a loss, by sending again whatever is missing.
        channel = grpc.insecure_channel(server.address)
        with channel, tensoryard.connect(server.address) as tpu:
            yield SimpleNamespace(stub=ExecutorStub(channel), tpu=tpu, stored=stored, **expected)
    finally:
        server.stop()


def test_every_file_is_kept(upgraded):
    for files in upgraded.stored.values():
        assert files
        assert {path: path.read_bytes() for path in files} == files
    request = pb.FindMissingWeightsRequest(digests=[x.name for x in upgraded.stored["weights"]])
    assert not upgraded.stub.FindMissingWeights(request).digests


def test_stored_programs_run_on_stored_weights(upgraded):
    assert upgraded.calls
    for program_id, (x, eager) in upgraded.calls.items():
        argument = Tensor(spec=tensors.spec_of(x), data=x.numpy().tobytes())
        request = pb.ExecuteRequest(program_id=program_id, inputs=[argument])
        (output,) = upgraded.stub.Execute(request).outputs
        assert_close(tensors.from_chunks(output.spec, [output.data]), eager)


@pytest.mark.parametrize(("prefix", "step"), [("by-hand", 3), ("autosave-", 4)])
def test_training_goes_on_from_a_snapshot(upgraded, prefix, step):
    (saved,) = [each for each in upgraded.tpu.snapshots() if each.name.startswith(prefix)]
    assert (saved.step, saved.damage) == (step, "")

    model, optimizer = notebook.student(1)
    if prefix == "autosave-":  # It lacks what only the client knows.
        optimizer.param_groups[0]["lr"] = 0.01
        model[1].bias.requires_grad_(False)
    trainer = upgraded.tpu.trainer(model, notebook.LOSS, optimizer, accumulate=notebook.ACCUMULATE)
    assert trainer.restore(saved.name).extra == ({"epoch": 7} if prefix == "by-hand" else None)
    assert_close(trainer.state_dict(), upgraded.states[step], rtol=0, atol=0)
    for number in range(step, 6):
        trainer.step(*notebook.batch(number))

    eager, optimizer = notebook.student(0)
    eager[1].bias.requires_grad_(False)
    for number in range(6):
        x, target = notebook.batch(number)
        (notebook.LOSS(eager(x), target) / notebook.ACCUMULATE).backward()
        if (number + 1) % notebook.ACCUMULATE == 0:
            optimizer.step()
            optimizer.zero_grad()
    assert_close(trainer.state_dict(), eager.state_dict())
    trainer.close(discard=True)

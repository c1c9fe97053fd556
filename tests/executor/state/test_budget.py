"""One budget for the device, which weights, a trainer or handles can each fill."""

import os
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

import tensoryard
from tensoryard import errors
from tensoryard.sizes import MiB
from tests.servers import cli, running

BUDGET = 20 * MiB
IDS = torch.tensor([0, 5])


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with running("executor", tmp_path_factory.mktemp("budget"), "--device-memory=20MiB") as server:
        yield server


@pytest.fixture
def own(server):
    with tensoryard.connect(server.address) as tpu:
        yield tpu


def table(percent):
    return nn.Embedding(BUDGET * percent // 100 // 1024, 256)


def floats(percent):
    return torch.rand(BUDGET * percent // 100 // 4)


def used_percent(tpu):
    return 100 * tpu.devices()[0].used_bytes // BUDGET


def test_weights_handles_and_a_trainer_each_fill_95_percent_in_turn(own):
    assert own.devices()[0].budget_bytes == BUDGET
    model, data = table(95), floats(95)
    remote = own.load(model)
    assert torch.equal(remote(IDS), model(IDS))
    assert used_percent(own) == 95

    kept = own.put(data)  # It evicts the weights.
    assert used_percent(own) == 95
    assert own.load(lambda x: x[7])(kept) == data[7]  # An input on the device is counted once.
    with pytest.raises(errors.ResourceExhausted, match=r"20\.0 MiB, of which sessions hold 19\.0"):
        remote(IDS)
    kept.release()

    net = nn.Sequential(table(95).requires_grad_(False), nn.Linear(256, 1))
    trainer = own.trainer(net, nn.functional.mse_loss, torch.optim.SGD(net[1].parameters()))
    assert trainer.step(IDS, torch.ones(2, 1)) > 0
    assert used_percent(own) == 95
    with pytest.raises(errors.ResourceExhausted, match=r"does not fit.* trainers hold 19\.0"):
        own.put(floats(6))
    trainer.close(discard=True)
    assert torch.equal(remote(IDS), model(IDS))


def test_large_arguments_and_results_pass_and_leave_nothing_behind(own, server):
    data = floats(45)
    assert torch.equal(own.load(torch.neg)(data), -data)
    with pytest.raises(errors.ResourceExhausted, match="to run"):
        own.load(torch.neg)(floats(55))
    own.devices()
    assert server.metric("tensoryard_executor_handle_bytes") == 0


def test_calls_and_handles_together_stay_within_the_budget(own):
    models, data = [table(40), table(40)], floats(25)
    remotes = [own.load(model, IDS) for model in models]
    two_at_once = threading.Semaphore(2)

    def work(n):
        with two_at_once:
            kept = own.put(data)
            assert torch.equal(remotes[n % 2](IDS), models[n % 2](IDS))
            used = used_percent(own)
            kept.release()
        return used

    with ThreadPoolExecutor(4) as pool:
        assert 65 <= max(pool.map(work, range(24))) <= 100


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flags", "given", "fraction", "at_once"),
    [
        ([], {}, 0.96, True),
        (["--device-memory=1GiB"], {}, 0.96, False),
        (["--private"], {}, 0.96, False),
        ([], {"XLA_PYTHON_CLIENT_MEM_FRACTION": "0.5"}, 0.5, True),
        ([], {"XLA_CLIENT_MEM_FRACTION": "0.5", "XLA_PYTHON_CLIENT_PREALLOCATE": "0"}, 0.5, False),
    ],
)
def test_jax_is_told_how_much_of_a_gpu_to_take(tmp_path, flags, given, fraction, at_once):
    """The options are those that JAX would give its CUDA plug-in when it looks for devices."""
    (tmp_path / "sitecustomize.py").write_text(
        "import jax, sys\n"
        "from jaxlib.xla_client import generate_pjrt_gpu_plugin_options as options\n"
        "jax.devices = lambda _: sys.exit('{memory_fraction} {preallocate}'.format(**options()))"
    )
    flags = [*flags, "--listen=127.0.0.1:0", "--metrics=off", f"--data-dir={tmp_path}/data"]
    result = cli("serve", "executor", *flags, env=given | {"PYTHONPATH": os.fspath(tmp_path)})
    assert result.stderr.splitlines()[-1] == f"{fraction} {at_once}"

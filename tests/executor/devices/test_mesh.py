"""Meshes on four devices of one host. Those of several are in hosts/."""

import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy

import tensoryard
from tensoryard import Mesh, errors
from tests.executor.learners import adam, assert_near, assert_same, batches, gpt2, mlp
from tests.servers import running

SPLIT = {"0.weight": 0, "0.bias": 0, "4.weight": -1}
DATA = batches(4)


def devices(count):
    return {"JAX_NUM_CPU_DEVICES": str(count)}


def model():
    return mlp(nn.LayerNorm(16), nn.Dropout(0.25))


def trained(tpu, **options):
    net = model()
    trainer = tpu.trainer(net, cross_entropy, adam(net), seed=1, clip_norm=0.5, **options)
    return trainer, [trainer.step(*batch) for batch in DATA]


@pytest.fixture(scope="module")
def alone(tpu):
    """The losses and weights on one device."""
    trainer, losses = trained(tpu)
    return losses, trainer.state_dict()


@pytest.fixture(scope="module")
def four(tmp_path_factory):
    with (
        running("executor", tmp_path_factory.mktemp("four"), env=devices(4)) as server,
        tensoryard.connect(server.address) as tpu,
    ):
        yield server, tpu


@pytest.mark.slow
@pytest.mark.parametrize(
    ("mesh", "share"),
    [
        (Mesh(data=4), 1),
        (Mesh(fsdp=4), 1 / 4),
        (Mesh(tensor=4, split=SPLIT), (208 / 4 + 36) / 244),
        (Mesh(data=2, tensor=2, split=SPLIT), (208 / 2 + 36) / 244),
    ],
)
def test_a_mesh_gives_one_device_s_results_with_its_share_of_the_state(four, alone, mesh, share):
    server, tpu = four
    trainer, losses = trained(tpu, mesh=mesh)
    with trainer:
        assert_near((losses, trainer.state_dict()), alone)
        assert server.metric("tensoryard_executor_trainer_bytes") == round(3 * 4 * 244 * share)


@pytest.mark.slow
def test_calls_on_a_mesh_take_handles_and_batches_that_do_not_divide(four):
    _, tpu = four
    net = nn.Sequential(nn.Linear(8, 16), nn.BatchNorm1d(16), nn.Linear(16, 8)).eval()
    remote = tpu.load(net, mesh=Mesh(fsdp=2, tensor=2, split={"0.*": 0}))
    for x in (DATA[0][0], DATA[0][0][:3]):
        kept = remote.options(keep=True)(x)
        assert_near(remote(kept), net(net(x)).detach())
    assert_near(tpu.load(torch.neg)(kept), -net(x).detach())


@pytest.mark.slow
def test_a_snapshot_moves_between_meshes(four):
    _, tpu = four
    with trained(tpu, mesh=Mesh(fsdp=4))[0] as first:
        first.snapshot("moving")
        net = model()
        options = {"clip_norm": 0.5, "mesh": Mesh(tensor=4, split=SPLIT), "snapshot": "moving"}
        with tpu.trainer(net, cross_entropy, adam(net), **options) as second:
            assert_same(second.state_dict(), first.state_dict())
            for batch in DATA:
                assert_near(second.step(*batch), first.step(*batch))


@pytest.mark.slow
def test_gpt2_trains_with_its_layers_split(four):
    _, tpu = four
    split = {"*.c_fc.*": -1, "*.c_attn.*": -1, "*.c_proj.weight": 0, "lm_head.weight": 0}
    ids, results = torch.randint(64, (3, 4, 12)), []
    for mesh in (None, Mesh(fsdp=2, tensor=2, split=split)):
        net = gpt2()
        with tpu.trainer(net, None, torch.optim.SGD(net.parameters(), 0.1), mesh=mesh) as trainer:
            results.append(([trainer.step(x, labels=x) for x in ids], trainer.state_dict()))
    assert_near(*results)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("mesh", "text"),
    [
        (lambda: Mesh(data=0), "Give each a number"),
        (lambda: Mesh(tensor=2), "go together"),
        (lambda: Mesh(tensor=2, split={"fc.*": 0}), "matches no parameter"),
        (lambda: Mesh(tensor=3, split={"0.*": 0}), r"0\.weight has the shape \[16, 8\]"),
        (lambda: Mesh(tensor=2, split={"0.*": 1}), r"0\.bias has the shape \[16\]"),
        (lambda: Mesh(data=8), "8 devices. On this executor, use up to 4"),
    ],
)
def test_a_mesh_that_cannot_be_says_why(four, mesh, text):
    with pytest.raises(errors.InvalidArgument, match=text):
        four[1].load(model(), DATA[0][0], mesh=mesh())

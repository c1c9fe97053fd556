"""A paused job saves the right values, and takes no memory back to do it."""

import copy
import os
import pickle
import threading

import pytest
import torch
import torch.distributed.checkpoint as dcp

from tensoryard import memory
from tests.jobs import MiB, refused, run_python
from tests.memory.tensors import DEVICE, noise, same, tagged
from tests.memory.test_pause import backup_files
from tests.servers import wait_until

pytestmark = pytest.mark.filterwarnings("ignore:(torch.distributed is|Detected an existing)")


def with_torch(state, path, **options):
    torch.save(state, path, **options)
    return torch.load(path, map_location="cpu")


def with_older_format(state, path):
    return with_torch(state, path, _use_new_zipfile_serialization=False)


def with_safetensors(state, path):
    safetensors = pytest.importorskip("safetensors.torch")
    safetensors.save_file(state, path)
    return safetensors.load_file(path)


def with_dcp(state, path, save=dcp.save):
    save(state, checkpoint_id=path)
    loaded = {name: torch.empty_like(value, device="cpu") for name, value in state.items()}
    dcp.load(loaded, checkpoint_id=path)
    return loaded


def with_async_dcp(state, path):
    return with_dcp(state, path, lambda *args, **kwargs: dcp.async_save(*args, **kwargs).result())


def with_cpu_copies(state, path):
    return with_torch({name: value.cpu().clone() for name, value in state.items()}, path)


SAVERS = [with_torch, with_older_format, with_safetensors, with_dcp, with_async_dcp]


@pytest.fixture
def network(tag):
    """A module that is not adopted yet, and a copy of its state."""
    model = torch.nn.Sequential(torch.nn.Linear(600, 600), torch.nn.BatchNorm1d(600))
    model.register_buffer("slice", torch.rand(64))
    expected = copy.deepcopy(model.state_dict())
    model.to(DEVICE)
    model.slice = torch.cat([torch.rand(8), expected["slice"]]).to(DEVICE)[8:]
    return model, expected


@pytest.mark.parametrize("backup", ["auto", "pageable", "disk"])
@pytest.mark.parametrize("save", [*SAVERS, with_cpu_copies])
def test_a_paused_model_is_saved_from_its_backup(tag, network, save, backup, tmp_path):
    model, expected = network
    memory.adopt(model, tag, backup=backup)
    made_before = model.state_dict()
    memory.pause(tag)
    reserved = torch.cuda.memory_reserved()
    for index, state in enumerate([made_before, model.state_dict()]):
        loaded = save(state, tmp_path / str(index))
        torch.testing.assert_close(dict(loaded), dict(expected), rtol=0, atol=0)
    assert (memory.stats()[tag].resident_bytes, torch.cuda.memory_reserved()) == (0, reserved)


class Scaled(torch.Tensor):
    pass


def test_a_checkpoint_is_the_same_file_as_without_the_pause(tag, network, tmp_path):
    model, _ = network
    marked, subclassed = noise().to(DEVICE), noise().to(DEVICE).as_subclass(Scaled)
    marked.note = "an attribute"
    state = [model, marked, marked[7:], subclassed]
    memory.adopt(state, tag)
    torch.save(state, tmp_path / "saved")
    expected = (tmp_path / "saved").read_bytes()
    memory.pause(tag)
    torch.save(state, tmp_path / "saved")
    assert (tmp_path / "saved").read_bytes() == expected


def test_values_can_be_fetched_and_views_made(tag):
    tensor, expected = tagged(tag)
    weight = torch.nn.Parameter(torch.rand(4).to(DEVICE))
    memory.adopt(weight, tag)
    memory.pause(tag)
    assert tensor[5].item() == int(tensor.view(2, -1)[0, 5]) == expected[5]
    assert tensor[3:90:7].tolist() == expected[3:90:7].tolist()
    assert torch.equal(torch.empty_like(expected).copy_(tensor), expected)
    assert tensor.to("cpu", torch.float64).tolist() == expected.tolist()
    assert f"{tensor[5]:x}" == f"{expected[5]:x}"
    assert weight.cpu().requires_grad
    assert (tensor.shape, len(tensor), tensor.is_contiguous()) == (expected.shape, MiB // 4, True)
    assert repr(tensor) == f"tensor(paused in {tag!r}, size=({MiB // 4},))"


def test_a_paused_model_can_move_to_the_cpu_to_be_saved(tag, network, tmp_path):
    model, expected = network
    memory.adopt(model, tag)
    memory.pause(tag)
    loaded = with_torch(model.cpu().state_dict(), tmp_path / "saved")
    torch.testing.assert_close(loaded, expected, rtol=0, atol=0)


def test_a_paused_cpu_model_can_be_copied(tag):
    model = torch.nn.BatchNorm1d(8)
    expected = copy.deepcopy(model.state_dict())
    memory.adopt(model, tag)
    memory.pause(tag)
    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert (type(twin.weight), type(twin.running_var)) == (torch.nn.Parameter, torch.Tensor)
        torch.testing.assert_close(twin.state_dict(), expected)


@pytest.mark.parametrize("save", [with_torch, with_safetensors, with_dcp])
def test_a_saver_thread_never_fails_however_pauses_fall(tag, network, save, tmp_path):
    model, expected = network
    memory.adopt(model, tag)
    saved, stop = [], threading.Event()

    def saver():
        while not stop.is_set():
            try:
                loaded = save(model.state_dict(), tmp_path / str(len(saved) % 2))
                saved.append(all(same(loaded[name], expected[name]) for name in expected))
            except BaseException as error:
                saved.append(error)

    if save is with_safetensors:
        pytest.importorskip("safetensors")
    (thread := threading.Thread(target=saver, daemon=True)).start()
    for _ in range(5):
        for change in (memory.pause, memory.resume):
            change(tag)
            wait_until(lambda before=len(saved): len(saved) > before)  # noqa: B008
    stop.set()
    thread.join()
    assert set(saved) == {True}


@pytest.mark.parametrize("fault", ["discarded", "damaged"])
def test_a_save_that_cannot_be_right_leaves_the_old_checkpoint(tag, tmp_path, fault):
    memory.configure(backup_dir=tmp_path / "backups")
    tensor, expected = tagged(tag, backup="none" if fault == "discarded" else "disk")
    torch.save({"weight": tensor}, tmp_path / "saved")
    memory.pause(tag)
    if fault == "damaged":
        descriptor = int(backup_files(tmp_path / "backups")[0].name)
        byte = os.pread(descriptor, 1, 9)
        os.pwrite(descriptor, bytes([byte[0] ^ 1]), 9)
    with refused("TAG_PAUSED" if fault == "discarded" else "CORRUPT_DATA"):
        torch.save({"weight": tensor}, tmp_path / "saved")
    assert same(torch.load(tmp_path / "saved")["weight"], expected)
    if fault == "damaged":
        os.pwrite(descriptor, byte, 9)


@pytest.mark.slow
def test_the_shards_of_a_dtensor_are_saved(tmp_path):
    code = f"""
        import torch, torch.distributed as dist, torch.distributed.checkpoint as dcp
        from torch.distributed.tensor import DTensor, DeviceMesh, Shard
        from tensoryard import Error, memory
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        expected = torch.rand(64, 64)
        mesh = DeviceMesh.from_group(dist.group.WORLD, {DEVICE!r})
        shard = expected.to({DEVICE!r}, copy=True)
        weight = torch.nn.Parameter(DTensor.from_local(shard, mesh, [Shard(0)]))
        memory.adopt(shard)
        memory.pause()
        for save in (dcp.save, lambda *args, **kwargs: dcp.async_save(*args, **kwargs).result()):
            save({{"weight": weight.detach()}}, checkpoint_id={str(tmp_path)!r})
            dcp.load(loaded := {{"weight": torch.empty(64, 64)}}, checkpoint_id={str(tmp_path)!r})
            print(torch.equal(loaded["weight"], expected))
        try:
            weight * 2
        except Error as error:
            print(error.reason)
        memory.resume()
        print(type(weight) is DTensor)
    """
    printed = run_python(code, {"GLOO_SOCKET_IFNAME": "lo"})
    assert printed.split() == ["True", "True", "TAG_PAUSED", "True"]

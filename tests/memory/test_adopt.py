import copy
import dataclasses
import gc
import inspect

import numpy as np
import pytest
import torch

from tensoryard import memory
from tensoryard.memory import native, torch_internals
from tests.fake_cuda import control
from tests.jobs import refused
from tests.memory.tensors import DEVICE, noise, same, tagged


def tag_of(tensor):
    return native.tag_of(tensor.data_ptr())


def test_a_module_keeps_its_tied_weights_buffers_and_gradients(tag):
    model = torch.nn.Sequential(
        torch.nn.Linear(8, 8), torch.nn.BatchNorm1d(8), torch.nn.Linear(8, 8)
    )
    model[2].weight = model[0].weight
    model(torch.randn(4, 8)).sum().backward()
    expected = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    model.to(DEVICE)
    model.table = torch.ones(3).to(DEVICE)
    memory.adopt(model, tag)
    memory.pause(tag)
    memory.resume(tag)
    assert all(same(tensor, expected[name]) for name, tensor in model.state_dict().items())
    everything = [*model.state_dict().values(), model.table, model[0].weight.grad]
    assert set(map(tag_of, everything)) == {tag}
    assert model[2].weight is model[0].weight
    assert model[0].weight.requires_grad


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_a_scripted_module_is_adopted_too(tag):
    model = torch.jit.script(torch.nn.Sequential(torch.nn.BatchNorm1d(8)).to(DEVICE))
    memory.adopt(model, tag)
    assert set(map(tag_of, model.state_dict().values())) == {tag}


def test_views_in_a_tree_still_share_their_storage(tag):
    @dataclasses.dataclass
    class Cache:
        keys: torch.Tensor

    base = noise(4096).to(DEVICE)
    tail, as_bytes = base[512:], base.view(torch.uint8)
    memory.adopt({"a": [base, (Cache(tail), 3)], "b": as_bytes, "empty": torch.empty(0)}, tag)
    assert tail.data_ptr() == base.data_ptr() + 2048 == as_bytes.data_ptr() + 2048
    assert tag_of(base) == tag


def test_a_view_that_was_not_passed_follows(tag):
    base = noise().to(DEVICE)
    view = base[100:]
    memory.adopt(base, tag)
    assert view.data_ptr() == base.data_ptr() + 400


def test_an_adopted_tensor_can_still_grow_and_its_storage_be_freed_and_made_again(tag):
    tensor, expected = tagged(tag, 4096)
    assert same(tensor.resize_(1 << 20)[:1024], expected)
    memory.adopt(tensor, tag)
    tensor.untyped_storage().resize_(0)
    assert memory.pause(tag).tags[0].freed_bytes == 0
    tensor.untyped_storage().resize_(4 << 20)
    assert same(tensor.copy_(expected := noise(4 << 20)), expected)


@pytest.mark.skipif(control.is_active(), reason="the stand-in runs no kernels")
def test_an_optimizers_state_is_adopted_as_it_appears(tag):
    model = torch.nn.Linear(8, 8).to(DEVICE)
    optimizer = torch.optim.Adam(model.parameters())
    memory.adopt(optimizer, tag)
    model(torch.ones(8, device=DEVICE)).sum().backward()
    optimizer.step()
    assert tag_of(optimizer.state[model.weight]["exp_avg"]) == tag
    assert tag_of(model.weight) is None
    optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    assert tag_of(optimizer.state[model.weight]["exp_avg"]) == tag


def test_adopting_again_is_free_or_moves_to_the_new_tag(new_tag):
    first, second = new_tag(), new_tag()
    tensor, expected = tagged(first)
    address = tensor.data_ptr()
    memory.adopt(tensor, first)
    assert tensor.data_ptr() == address
    memory.pause(first)
    with refused("TAG_PAUSED", first):
        memory.adopt(tensor, second)
    memory.resume(first)
    memory.adopt(tensor, second)
    gc.collect()  # The refusal's traceback refers to the old storage.
    assert memory.pause(first).tags[0].freed_bytes == 0
    assert same(tensor, expected)


@pytest.mark.parametrize("wrap", [torch.from_numpy, torch.from_dlpack, None])
def test_a_tensor_that_shares_memory_with_an_array_is_left_alone_and_counted(tag, wrap):
    tensor = wrap(array := np.zeros(1024, "float32")) if wrap else torch.zeros(1024)
    array = array if wrap else tensor.numpy()
    with pytest.warns(UserWarning, match="4.* of tensors were not adopted.*NumPy"):
        memory.adopt([tensor, fine := torch.ones(2)], tag)
    memory.pause(tag)
    array += 1
    assert tensor.sum() == 1024
    assert (tag_of(fine), memory.stats()[tag].skipped_bytes) == (tag, 4096)
    del tensor, array
    assert memory.stats()[tag].skipped_bytes == 0


def test_a_tensor_whose_array_is_gone_and_a_mapped_checkpoint_are_adopted(tag, tmp_path):
    torch.save(expected := noise(), tmp_path / "saved")
    tensors = [torch.load(tmp_path / "saved", mmap=True), expected.clone()]
    tensors[1].numpy()
    memory.adopt(tensors, tag)
    assert [(tag_of(x), same(x, expected)) for x in tensors] == [(tag, True)] * 2


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: torch.ones(2, device="meta"), "meta device"),
        (lambda: torch.eye(2).to_sparse(), "sparse"),
        (lambda: torch.ones(2).share_memory_(), "shared memory"),
        (lambda: torch.nn.LazyLinear(2), "not initialized"),
    ],
)
def test_what_cannot_move_is_refused_before_anything_does(tag, make, message):
    fine = torch.ones(2)
    with refused("CANNOT_ADOPT", message):
        memory.adopt([fine, make()], tag)
    assert tag_of(fine) is None


def test_the_parameters_of_a_model_can_be_adopted_as_they_are_iterated(tag):
    model = torch.nn.Linear(2, 2)
    memory.adopt(model.parameters(), tag)
    assert tag_of(model.bias) == tag


def test_something_with_no_tensors_is_refused(tag):
    with refused("CANNOT_ADOPT", "no tensors in this str"):
        memory.adopt("weights", tag)


def test_the_private_torch_names_are_there():
    class Probe(torch.nn.Module):
        def forward(self):
            frames = inspect.stack()
            return sum(torch_internals.is_module_call(each.frame.f_code) for each in frames)

    assert Probe()() == 1
    base = torch.ones(4, requires_grad=True)
    seen = []
    base.register_hook(lambda _: seen.append(torch_internals.in_backward()))
    base.sum().backward()
    assert (seen, torch_internals.in_backward()) == ([True], False)
    view = base[1:]
    assert torch_internals.view_base(view) is base
    assert torch_internals.storage_users(base.untyped_storage()) == 2
    assert torch_internals.address(base.untyped_storage()) == base.data_ptr()
    assert hasattr(torch.UntypedStorage, torch_internals.WRITE_STORAGE)
    found = torch_internals.own_tensors(torch.nn.BatchNorm1d(1, affine=True))
    assert {name for name, _, is_parameter in found if not is_parameter} >= {"running_mean"}

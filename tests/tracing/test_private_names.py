import torch

from tensoryard.tracing import internals


def test_the_private_names_of_torch_still_do_their_jobs():
    leaves, structure = internals.flatten({"a": (1, torch.Size([2]))})
    assert leaves == [1, torch.Size([2])]
    assert internals.unflatten([3, 4], structure) == {"a": (3, 4)}

    assert internals.version(torch.ones(1).add_(1)) == 1
    assert internals.op_name(torch.ops.aten.add.Tensor) == "aten.add.Tensor"
    assert internals.op_name(torch.ops.higher_order.cond) == "torch.cond"

    module = torch.nn.ReLU()
    module.register_forward_pre_hook(min)
    module.register_forward_hook(max)
    assert list(internals.forward_hooks(module)) == [min, max]

"""Real kernels that meet paused tensors, after which the GPU must still work."""

import pytest
import torch

from tensoryard import memory
from tests.gpu.hardware import COMPUTE, REAL
from tests.jobs import refused, run_python
from tests.memory.test_guard import in_thread

kernels = pytest.mark.skipif(not REAL, reason="the stand-in runs no such kernel")


@pytest.fixture
def model(tag):
    model = torch.nn.Sequential(torch.nn.Linear(512, 512), torch.nn.GELU()).to(COMPUTE)
    memory.adopt(model, tag)
    return model


@pytest.mark.parametrize("compiled", [False, pytest.param(True, marks=kernels)])
def test_a_forward_pass_raises_or_waits(tag, model, compiled):
    run, x = torch.compile(model) if compiled else model, torch.randn(8, 512, device=COMPUTE)
    expected = run(x)
    memory.pause(tag)
    with refused("TAG_PAUSED"):
        run(x)
    waiting = in_thread(lambda: model(x))
    assert not waiting.done()
    memory.resume(tag)
    torch.testing.assert_close(waiting.result(), expected)
    assert torch.equal(run(x), expected)


@kernels
def test_a_backward_pass_through_paused_weights_raises(tag, model):
    x = torch.randn(8, 512, device="cuda", requires_grad=True)
    loss = model(x).sum()
    (expected,) = torch.autograd.grad(loss, x, retain_graph=True)
    memory.pause(tag)
    with pytest.raises(RuntimeError, match="paused by Tensoryard"):
        torch.autograd.grad(loss, x, retain_graph=True)
    memory.resume(tag)
    assert torch.equal(torch.autograd.grad(loss, x)[0], expected)


def test_the_checksum_sees_a_fused_optimizers_step_and_nothing_else(tag, model):
    def copied():
        expected = model[0].weight.detach().clone()
        size = memory.pause(tag).tags[0].copied_bytes
        memory.resume(tag)
        assert torch.equal(model[0].weight, expected)
        return size > 0

    memory.adopt(model, tag, readonly=True)
    model(torch.randn(8, 512, device=COMPUTE)).sum().backward()
    assert [copied(), copied()] == [True, False]
    torch.optim.AdamW(model.parameters(), fused=True).step()
    assert [copied(), copied()] == [True, False]


@kernels
def test_a_matmul_works_while_the_region_of_the_first_one_is_paused():
    code = """
        import torch
        from tensoryard import memory
        x = torch.ones(64, 1 << 16, device="cuda")
        with memory.region():
            x @ x.T
        memory.pause()
        print((x @ x.T).mean().item())
    """
    assert run_python(code) == "65536.0"

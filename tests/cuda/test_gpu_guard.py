"""What the guard does for CUDA tensors alone. tests/memory has what it does for all."""

import pytest
import torch

from tensoryard import memory
from tensoryard.memory.launching import launch
from tests.jobs import MiB, open_node, refused, run_python
from tests.memory.tensors import noise, same, tagged
from tests.memory.test_guard import in_thread


def test_the_tensors_of_a_region_are_found_saved_and_guarded(tag, tmp_path):
    expected = noise()
    with memory.region(tag):
        tensor = expected.cuda()
    address = tensor.data_ptr()
    memory.pause(tag)
    torch.save(tensor, tmp_path / "saved")
    loaded = torch.load(tmp_path / "saved")
    assert (loaded.is_cuda, same(loaded, expected), tensor.data_ptr()) == (True, True, address)
    for use in (tensor.clone, tensor.double, lambda: loaded.copy_(tensor)):
        with refused("TAG_PAUSED"):
            use()


def test_a_tensor_that_only_autograd_holds_raises(tag):
    class Scale(torch.autograd.Function):
        @staticmethod
        def forward(context, x, weight):
            context.save_for_backward(weight)
            return x.clone()

        @staticmethod
        def backward(context, gradient):
            with torch._C.DisableTorchFunction():  # as in a backward pass that is written in C++
                return context.saved_tensors[0].cpu(), None

    weight, expected = torch.rand(4).cuda(), torch.ones(4, requires_grad=True)
    memory.adopt(weight, tag)
    loss = Scale.apply(expected, weight).sum()
    memory.pause(tag)
    with pytest.raises(RuntimeError, match="paused by Tensoryard"):
        loss.backward(retain_graph=True)
    memory.resume(tag)
    loss.backward()
    assert same(weight, expected.grad)


def test_a_kernel_launcher_is_not_given_the_address(tag):
    tensor, _ = tagged(tag)
    memory.pause(tag)
    with refused("TAG_PAUSED"):
        exec("tensor.data_ptr()", {"__name__": "triton.runtime.jit", "tensor": tensor})


def test_a_graph_waits_for_its_own_tag_and_not_for_another_that_the_job_paused(new_tag):
    own, other = new_tag(), new_tag()
    (source, expected), _other = tagged(own), tagged(other)
    with memory.cuda_graph(graph := torch.cuda.CUDAGraph(), own):
        result = source.clone()
    memory.pause(other)
    graph.replay()
    memory.pause(own)
    with refused("TAG_PAUSED"):
        graph.replay()
    replayed = in_thread(lambda: (graph.replay(), same(result, expected)))
    assert not replayed.done()
    memory.resume(own)
    assert replayed.result()[1]


def test_a_graph_of_no_tag_waits_while_the_agent_holds_memory(tag):
    source, expected = tagged(tag)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        result = source.clone()
    with open_node() as node:
        memory.attach("job", socket=node.socket)
        try:
            node.agent.pause("job", tag)
            replayed = in_thread(lambda: (graph.replay(), same(result, expected)))
            assert not replayed.done()
            node.agent.resume("job", tag)
        finally:
            memory.detach()
    assert replayed.result()[1]


def test_a_discarded_region_keeps_its_modules_buffers_and_not_a_large_cache(tag):
    model = torch.nn.Linear(8, 8)
    model.register_buffer("rotary", expected := torch.rand(8), persistent=False)
    model.register_buffer("cache", noise(66 * MiB))
    with memory.region(tag, backup="none"):
        model.cuda()
    memory.pause(tag)
    remove = memory.on_resume(lambda: 1 / 0, tag)
    with refused("CALLBACK_FAILED"):
        memory.resume(tag)
    remove()
    memory.resume(tag)
    assert same(model.rotary, expected)
    assert not model.weight.cpu().any()
    assert not model.cache.cpu().any()


def test_under_the_hook_a_new_tensor_never_lands_in_paused_memory():
    code = """
        import torch
        from tensoryard import memory
        from tensoryard.memory import native
        sizes = [1, 500, 250_000, 300_000]
        old = [torch.arange(size).cuda() for size in sizes * 2]
        del old[0]
        memory.pause()
        del old[:3]
        new = [torch.arange(size).cuda() for size in sizes * 3]
        print({native.tag_of(x.data_ptr()) for x in new})
        memory.resume()
        print(all(torch.equal(x.cpu(), torch.arange(len(x))) for x in old + new))
        del old, new
        print(torch.cuda.memory_allocated())
    """
    env = launch.preload_environment() | {"TENSORYARD_PRELOAD_TAG": "all"}
    assert run_python(code, env).split() == ["{None}", "True", "0"]


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="there is one GPU")
def test_a_callback_runs_on_the_gpu_that_was_current_when_it_was_given(tag):
    _pair, seen = tagged(tag), []
    with torch.cuda.device(1):
        memory.on_pause(lambda: seen.append(torch.cuda.current_device()), tag)
    in_thread(lambda: memory.pause(tag)).result()
    assert seen == [1]

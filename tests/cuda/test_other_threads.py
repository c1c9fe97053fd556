"""A pause while another thread has torch's allocator in a special state."""

import pytest

from tests.fake_cuda import control
from tests.jobs import run_python

PROGRAM = """
    import threading, torch, tensoryard
    from tensoryard import memory

    expected = torch.arange(2 << 20)
    outside, ours, theirs = expected.cuda(), torch.cuda.CUDAGraph(), torch.cuda.CUDAGraph()
    with memory.region("tag"):
        kept, freed = expected.cuda(), expected.cuda()
    with memory.cuda_graph(ours, "tag"):
        scratch = outside.clone()
    del freed, scratch, ours  # so that the pause has both kinds of pool to end
    pool, inside, proceed = torch.cuda.MemPool(), threading.Event(), threading.Event()

    def other():
        with {block}:
            outside.clone()
            inside.set()
            proceed.wait()

    (thread := threading.Thread(target=other, daemon=True)).start()
    assert inside.wait(60)
    try:
        print(memory.pause("tag").tags[0].copied_bytes >> 20)
    except tensoryard.Error as error:
        print(error.reason)
    proceed.set()
    thread.join()
    memory.resume("tag")
    assert torch.equal(kept.cpu(), expected)
"""


@pytest.mark.parametrize("block", ["torch.cuda.use_mem_pool(pool)", "torch.cuda.graph(theirs)"])
def test_the_process_lives_and_only_live_tensors_are_copied(block):
    # A real driver may refuse to wait for a device on which a capture is under way.
    may_refuse = "graph" in block and not control.is_active()
    assert run_python(PROGRAM.format(block=block)) in ["16", *["DEVICE_FAILED"] * may_refuse]

"""What the GPU tests and benchmarks run on: a GPU, or in a rehearsal the stand-in and the CPU."""

import torch

from tests.fake_cuda import control
from tests.jobs import MiB

REAL = torch.cuda.is_available() and not control.is_active()
COMPUTE = "cuda" if REAL else "cpu"  # where torch's kernels run
PLATFORM = "gpu" if REAL else "cpu"  # where the executor's do
# Unless told otherwise, JAX would take most of the GPU from the torch beside it.
EXECUTOR_ENV = {
    "JAX_PLATFORMS": "cuda,cpu" if REAL else "cpu",
    "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
}
ABSENT = "This needs a GPU, or the stand-in driver for a rehearsal."

_HOLD = """
    import torch
    pattern = torch.empty(2 << 20, dtype=torch.int64).random_(2**62)
    tensors = [(pattern + index).cuda() for index in range({count})]

    def unchanged():
        return all(torch.equal(x.cpu(), pattern + index) for index, x in enumerate(tensors))
"""


def card():
    return torch.cuda.get_device_name() + " (NOT A GPU: ignore the times)" * control.is_active()


def gpu_job(node, size, name=None):
    """A process with `size` bytes on GPU 0, which it checks on `unchanged()`.

    With a name, they are in a tag and it is attached. With none, it makes no use of Tensoryard.
    """
    job = node.puppet(tags=())
    job(_HOLD.format(count=size // (16 * MiB)))
    if name:
        assert job(f"memory.adopt(tensors, 'weights'); memory.attach({name!r})") is True
    return job

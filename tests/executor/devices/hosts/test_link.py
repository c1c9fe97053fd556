"""What travels between hosts: payloads with no room, and kernels of devices that are not here."""

import socket
import subprocess
import sys

import pytest

from tensoryard.api.executor.v1.slice_pb2 import SliceFrame
from tensoryard.executor.devices import arrays
from tensoryard.executor.devices.hosts.link import Link

# In a process of its own, as the lowerings import torchax.
KERNEL = """
import sys, jax, jax.numpy as jnp
from jax.sharding import PartitionSpec
from tensoryard.executor.devices.hosts import link
from tensoryard.executor.devices.layout import AXES, Layout
from tensoryard.executor.compiler.lowerings.layers.attention import kernels, problem

jax.config.update("jax_enable_x64", True)
jax.config.update("jax_num_cpu_devices", 2)
layout, platform, rows = Layout(jax.devices(), (1, 2, 1)), sys.argv[1], PartitionSpec(AXES[:2])

def attend(query, key):
    if platform == "gpu":  # JAX asks a card before it lowers cuDNN's, so this is only its name.
        return jax.ffi.ffi_call("__cudnn$fmhaSoftmax", jax.typeof(query))(query, key)
    kernel, options = kernels.BY_PLATFORM[platform], problem.Options(0.1, True)
    total = lambda x: kernels.attend(kernel, problem.Operands(x, key, key), options).sum()
    return jax.grad(total)(query)

split = jax.shard_map(attend, mesh=layout.mesh, in_specs=rows, out_specs=rows, check_vma=False)
arguments = [
    jax.ShapeDtypeStruct(shape, jnp.bfloat16, sharding=layout.split(AXES[:2]))
    for shape in ((2, 2, 1, 128, 128), (2, 2, 128, 128))
]
received = jax.export.deserialize(bytearray(link.export(split, arguments, platform)))
lowered = jax.jit(received.call).trace(*arguments).lower(lowering_platforms=received.platforms)
print(lowered.as_text())
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("platform", "kernel"), [("tpu", "tpu_custom_call"), ("gpu", "__cudnn$fmhaSoftmax")]
)
def test_a_kernel_under_a_mesh_reaches_another_host(platform, kernel):
    run = subprocess.run([sys.executable, "-c", KERNEL, platform], capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    assert kernel in run.stdout
    assert "sdy.manual_computation" in run.stdout


def test_a_payload_with_no_room_is_skipped_and_the_link_goes_on(monkeypatch):
    def refuse(size):
        raise MemoryError

    with socket.create_server(("127.0.0.1", 0)) as server:
        sender = Link(socket.create_connection(server.getsockname()), 60)
        receiver = Link(server.accept()[0], 60)
    sender.send(SliceFrame(fetch=1), [bytes(70_000)])
    sender.send(SliceFrame(fetch=2), [b"next"])
    with monkeypatch.context() as patch:
        patch.setattr(arrays, "host_buffer", refuse)
        assert receiver.receive() == (SliceFrame(fetch=1, payload_bytes=70_000), None)
    assert receiver.receive() == (SliceFrame(fetch=2, payload_bytes=4), b"next")

"""The devices that programs run on, and the layouts that they allow."""

import math
import os
import sys
from collections.abc import Sequence
from typing import Any

import jax

from tensoryard import host
from tensoryard.api.executor.v1.program_pb2 import Mesh
from tensoryard.errors import FailedPrecondition, InvalidArgument, Reason, first_line
from tensoryard.executor.devices.hosts.leader import Followers
from tensoryard.executor.devices.hosts.slice_layout import SliceLayout
from tensoryard.executor.devices.layout import Layout
from tensoryard.sizes import GiB

# On a CPU the device's memory is the process's too, and the kernel kills one that takes it all.
_PROCESS_BYTES = 2 * GiB
# JAX would stop at 3/4 of a GPU. The rest is for CUDA's context and libraries.
_GPU_FRACTION = "0.96"


class Hardware:
    """The devices of this host, or with `followers`, of the slice that it leads.

    Attributes:
        devices: Those of all hosts, by `--host-index`, and so with this host's first.
        memory_bytes: What each has for tensors.
    """

    def __init__(self, devices: Sequence[Any], followers: Followers | None = None) -> None:
        self._followers, self._in_jax_order = followers, devices
        self.devices = sorted(devices, key=self.host_of)
        self.memory_bytes = _memory_bytes(self.devices[0])
        self._layouts: dict[tuple[int, ...], Layout] = {}

    def host_of(self, device: Any) -> int:
        """The `--host-index` of a device's host."""
        return self._followers.host_of(device) if self._followers else 0

    def layout(self, mesh: Mesh) -> Layout:
        sizes = mesh.data or 1, mesh.fsdp or 1, mesh.tensor or 1
        if sizes not in self._layouts:
            self._layouts.setdefault(sizes, self._arrange(sizes))
        return self._layouts[sizes]

    def _arrange(self, sizes: tuple[int, ...]) -> Layout:
        count, local = math.prod(sizes), sum(not self.host_of(d) for d in self.devices)
        if count <= local:
            return Layout(self.devices[:count], sizes)
        if self._followers and count == len(self.devices):
            # All hosts must arrange them alike, and this is the order that they have in common.
            return SliceLayout(self._in_jax_order, sizes, self._followers)
        choices = f"up to {local}" + (f", or all {len(self.devices)}" if self._followers else "")
        raise InvalidArgument(
            Reason.BAD_REQUEST, f"The mesh has {count} devices. On this executor, use {choices}."
        )


def open_gpu_memory(at_once: bool) -> None:
    """Lets JAX use nearly all of a GPU, unless its own variables say how much. Call it first.

    Memory that is taken `at_once` is one block, which a single tensor can fill. Otherwise it is
    taken as needed, which leaves the rest to other processes.
    """
    if "XLA_PYTHON_CLIENT_MEM_FRACTION" not in os.environ:  # JAX refuses both names together.
        os.environ.setdefault("XLA_CLIENT_MEM_FRACTION", _GPU_FRACTION)
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", str(at_once).lower())


def find_devices(platform: str) -> list[Any]:
    """All hosts' devices of `platform`, or of the best one that JAX has for "auto"."""
    # Without this, JAX narrows int64 and float64 to 32 bits in silence.
    jax.config.update("jax_enable_x64", True)
    try:
        return list(jax.devices(None if platform == "auto" else platform))
    except RuntimeError as error:
        cause = first_line(error)
        extra = "cuda13" if platform == "gpu" else "tpu"
        raise FailedPrecondition(
            Reason.BAD_CONFIGURATION,
            f"JAX found no {platform} device ({cause}). Install 'jax[{extra}]' on a host that has "
            "one, check JAX_PLATFORMS, or choose another --platform.",
        ) from None


def _memory_bytes(device: Any) -> int:
    if own := (device.memory_stats() or {}).get("bytes_limit"):
        return int(own)
    machine = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    limit = host.room().limit if sys.platform == "linux" else machine
    return limit - min(_PROCESS_BYTES, limit // 4)

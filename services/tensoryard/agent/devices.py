"""The node's hardware, through NVML where there is one."""

import contextlib
from collections.abc import Collection

import pynvml

from tensoryard import host
from tensoryard.api.memory.v1.memory_agent_pb2 import Device
from tensoryard.errors import NotFound, Reason
from tensoryard.link import protocol


class Devices:
    """Lists the node's GPUs and host memory, for ListDevices, Reclaim and the metrics."""

    def __init__(self) -> None:
        self._started = False

    def list(self) -> tuple[list[Device], str]:
        """The GPUs and then the host, and why there are no GPUs if NVML failed."""
        try:
            if not self._started:  # The driver may load after the agent, so keep trying.
                pynvml.nvmlInit()
                self._started = True
            gpus = [_gpu(index) for index in range(pynvml.nvmlDeviceGetCount())]
        except pynvml.NVMLError as error:
            return [_host()], str(error)
        return [*filter(None, gpus), _host()], ""

    def resolve(self, name: str, in_use: Collection[str]) -> str:
        """The UUID for a UUID or an index. `in_use` has those that workloads have named."""
        if name in in_use:
            return name
        devices, _ = self.list()
        for device in devices:
            if name == device.device or (device.HasField("index") and name == str(device.index)):
                return device.device
        known = ", ".join(sorted({*in_use, *(device.device for device in devices)}))
        raise NotFound(Reason.DEVICE_NOT_FOUND, f"There is no device {name!r}. There is: {known}.")


def _gpu(index: int) -> Device | None:
    """None for a GPU that has fallen off the bus, or that this container may not open."""
    try:
        handle = pynvml.nvmlDeviceGetHandleByIndex(index)
        gpu = Device(device=pynvml.nvmlDeviceGetUUID(handle), index=index)
    except pynvml.NVMLError:
        return None
    optional = contextlib.suppress(pynvml.NVMLError)
    with optional:
        gpu.name = pynvml.nvmlDeviceGetName(handle)
    with optional:
        memory = pynvml.nvmlDeviceGetMemoryInfo(handle)
        gpu.total_bytes, gpu.free_bytes = memory.total, memory.free
    with optional:
        gpu.utilization = pynvml.nvmlDeviceGetUtilizationRates(handle).gpu / 100
    with optional:
        gpu.temperature_celsius = pynvml.nvmlDeviceGetTemperature(
            handle, pynvml.NVML_TEMPERATURE_GPU
        )
    with optional:
        gpu.power_watts = pynvml.nvmlDeviceGetPowerUsage(handle) / 1000
    with optional:
        for process in pynvml.nvmlDeviceGetComputeRunningProcesses(handle):
            gpu.processes.add(pid=process.pid, used_bytes=process.usedGpuMemory)
    return gpu


def _host() -> Device:
    room = host.machine_room()
    return Device(
        device=protocol.HOST, name="Host memory", total_bytes=room.limit, free_bytes=room.available
    )

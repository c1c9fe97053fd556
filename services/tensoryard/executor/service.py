"""Puts the executor together."""

from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from tensoryard.api.executor.v1 import executor_pb2
from tensoryard.api.executor.v1.program_pb2 import Mesh
from tensoryard.executor import metrics
from tensoryard.executor.compiler.cache import CompileCache
from tensoryard.executor.devices.hardware import Hardware, find_devices, open_gpu_memory
from tensoryard.executor.devices.hosts import joining
from tensoryard.executor.devices.hosts.leader import Followers
from tensoryard.executor.generation.bursts import BurstDecoder
from tensoryard.executor.generation.servicer import GenerationServicer
from tensoryard.executor.profiling.servicer import InspectionServicer
from tensoryard.executor.programs import Programs
from tensoryard.executor.runner import Runner
from tensoryard.executor.servicer import ExecutorServicer
from tensoryard.executor.state.budget import Budget
from tensoryard.executor.state.sessions import Sessions
from tensoryard.executor.state.snapshots import Snapshots
from tensoryard.executor.state.weights import Weights
from tensoryard.executor.training.servicer import TrainingServicer
from tensoryard.executor.training.trainers import Trainers
from tensoryard.executor.tuning import tune_process
from tensoryard.rpc.server import Service
from tensoryard.store.cache import DiskCache
from tensoryard.store.directory import DataDirectory, open_directory
from tensoryard.store.sweeper import Sweeper

_FORMAT_VERSION = 1
_SWEEP_SECONDS = 0.25
_DESCRIPTOR = executor_pb2.DESCRIPTOR.services_by_name["Executor"]


@dataclass(frozen=True)
class Limits:
    """The flags that bound memory, disk and idleness. None is no bound of its own."""

    quota_bytes: int
    disk_cache_bytes: int
    snapshot_quota_bytes: int
    device_memory_bytes: int | None
    session_memory_bytes: int | None
    session_idle_seconds: float


@contextmanager
def open_service(
    data_dir: Path,
    platform: str,
    place: dict[str, Any] | None,
    private_dir: Path | None,
    **bounds: Any,
) -> Iterator[Service]:
    """Opens the executor.

    Args:
        place: For a host of a slice, the fields of `joining.Place`.
        private_dir: For a private executor, where its snapshots outlast its `data_dir`.
        bounds: The fields of `Limits`.
    """
    limits = Limits(**bounds)
    tune_process()
    open_gpu_memory(at_once=not (private_dir or limits.device_memory_bytes))
    with ExitStack() as stack:
        directory = stack.enter_context(open_directory(data_dir, "executor", _FORMAT_VERSION))
        find, followers = partial(find_devices, platform), None
        if place and place["index"]:
            follower = joining.follow(joining.Place(**place), find)
            yield Service(_DESCRIPTOR, stack.enter_context(closing(follower)))
            return
        if place:
            followers = stack.enter_context(closing(joining.lead(joining.Place(**place), find)))
        healthy = followers.healthy if followers else lambda: True
        hosts = place["hosts"] if place else 1
        metrics.HOSTS.set_function(lambda: hosts if healthy() else 0)
        lasting = DataDirectory(private_dir) if private_dir else directory
        snapshots = Snapshots(lasting, limits.snapshot_quota_bytes)
        servicers = _servicers(directory, snapshots, find(), followers, limits, stack)
        yield Service(_DESCRIPTOR, _Together(servicers), healthy, routine=("Execute",))


def _servicers(
    directory: DataDirectory,
    snapshots: Snapshots,
    devices: list[Any],
    followers: Followers | None,
    limits: Limits,
    stack: ExitStack,
) -> list[object]:
    hardware = Hardware(devices, followers)
    device, idle_seconds = hardware.devices[0], limits.session_idle_seconds
    memory = min(hardware.memory_bytes, limits.device_memory_bytes or 2**63)
    cache = DiskCache(directory, limits.disk_cache_bytes, limits.quota_bytes)
    weights = Weights(cache)
    budget = Budget(memory, weights.load)
    runner = Runner(CompileCache(directory, cache, device), budget)
    sessions = Sessions(hardware.layout(Mesh()), runner, limits.session_memory_bytes, idle_seconds)
    programs = Programs(cache, weights, runner, hardware)
    trainers = Trainers(hardware, runner, weights, snapshots)
    stack.callback(runner.close)
    stack.callback(trainers.retire_all)
    if followers:
        followers.before_a_host_leaves = trainers.retire_all
    stack.enter_context(Sweeper("sessions", sessions.expire, _SWEEP_SECONDS, wait=True))
    retire_idle = partial(trainers.retire_idle, idle_seconds)
    stack.enter_context(Sweeper("trainers", retire_idle, _SWEEP_SECONDS, wait=True))

    metrics.SESSIONS.set_function(sessions.count)
    metrics.DISK_BYTES.set_function(cache.used_bytes)
    metrics.TRAINERS.set_function(trainers.count)
    metrics.SNAPSHOT_BYTES.set_function(snapshots.used_bytes)
    return [
        ExecutorServicer(hardware, weights, programs, budget, sessions, trainers),
        TrainingServicer(trainers, snapshots, sessions),
        GenerationServicer(BurstDecoder(programs, runner)),
        InspectionServicer(programs, budget),
    ]


@dataclass(frozen=True)
class _Together:
    """One servicer out of several, which each have some of the RPCs."""

    parts: list[object]

    def __getattr__(self, rpc: str) -> Any:
        return next(getattr(part, rpc) for part in self.parts if hasattr(part, rpc))

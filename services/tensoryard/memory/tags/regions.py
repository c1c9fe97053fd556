"""Sends torch's new CUDA tensors to a tag, through a `MemPool` over our allocator.

A pool caches what its tensors free and would hand such a block out again, paused or not. So a
region holds a lease on its tag, and a pause drops the tag's pools, which makes torch return every
free segment. The next region starts a new pool.
"""

import functools
import os
import threading
import warnings
import weakref
from collections.abc import Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from tensoryard.errors import FailedPrecondition, InvalidArgument, Reason
from tensoryard.memory import native, torch_cache
from tensoryard.memory.pausing.gate import AllocationLease
from tensoryard.memory.workload import WORKLOAD, Part

Device = torch.device | str | int

_OPTED_OUT = ""

_lock = threading.Lock()
_pools: dict[tuple[str, int], torch.cuda.MemPool] = {}  # by part and device
_graph_pools: list[tuple[Part, int, torch.cuda.MemPool]] = []  # with their devices
_graph_tags: weakref.WeakKeyDictionary[torch.cuda.CUDAGraph, str] = weakref.WeakKeyDictionary()
_dropped: set[str] = set()  # tags with segments in pools that are gone
_open_regions = 0


class _Route:
    """One region's hold on its thread's allocations, which an inner region suspends.

    Torch's versions disagree on whether the inner or the outer of two active pools wins.
    """

    def __init__(self, part: str, devices: Sequence[int]) -> None:
        self.part, self.devices = part, devices
        self._pools = ExitStack()

    def start(self) -> None:
        for device in self.devices:
            self._pools.enter_context(torch.cuda.use_mem_pool(_pool(self.part, device), device))
        native.set_thread_tag(self.part, self.devices)

    def stop(self) -> None:
        native.set_thread_tag(None)
        self._pools.close()


class _Thread(threading.local):
    """Holds each thread's innermost open region."""

    route: _Route | None = None


_thread = _Thread()


@contextmanager
def region(part: Part, device: Device | Sequence[Device] | None) -> Iterator[None]:
    devices = _indices(device)
    with _allocating(part), _routed(_Route(part.name, devices)):
        yield


@contextmanager
def unmanaged() -> Iterator[None]:
    # Under the preloaded hook, torch's ordinary cache is full of pausable blocks.
    needs_pool = native.is_preloaded() and torch.cuda.is_available()
    with _routed(_Route(_OPTED_OUT, _indices(None) if needs_pool else ())):
        yield


@contextmanager
def cuda_graph(graph: torch.cuda.CUDAGraph, part: Part, **options: Any) -> Iterator[None]:
    _indices(None)
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        _warn_of_nccl()
    with _allocating(part), _routed(_Route(part.name, ())):
        pool = _graph_pool(part, options.pop("pool", None))
        _graph_tags[graph] = part.tag
        native.set_capture_tag(part.name)
        try:
            with torch.cuda.graph(graph, pool=pool, **options):
                yield
        finally:
            native.set_capture_tag(None)


def tag_of_graph(graph: torch.cuda.CUDAGraph) -> str | None:
    return _graph_tags.get(graph)


def _allocating(part: Part) -> AllocationLease:
    return AllocationLease(WORKLOAD.gate, frozenset([part.tag]), None, None)


@contextmanager
def _routed(route: _Route) -> Iterator[None]:
    global _open_regions
    outer = _thread.route
    with _lock:
        _open_regions += 1
    if outer:
        outer.stop()
    try:
        _thread.route = route
        route.start()
        yield
    finally:
        route.stop()
        _thread.route = outer
        if outer:
            outer.start()
        with _lock:
            _open_regions -= 1


def _indices(device: Device | Sequence[Device] | None) -> list[int]:
    if not torch.cuda.is_available():
        raise FailedPrecondition(
            Reason.BAD_CONFIGURATION,
            "A region holds new CUDA tensors, and torch finds no GPU. For CPU tensors, make them "
            "first and call memory.adopt().",
        )
    torch_cache.check_allocator()
    torch.cuda.init()
    given = [device] if device is None or isinstance(device, Device) else device
    devices = [torch.device("cuda" if each is None else each) for each in given]
    if any(each.type != "cuda" for each in devices):
        raise InvalidArgument(
            Reason.BAD_REQUEST, f"A region is for CUDA devices, not {device}. Use memory.adopt()."
        )
    return sorted({torch.cuda.current_device() if d.index is None else d.index for d in devices})


@functools.cache
def _allocator() -> Any:
    path = str(native.library_path())
    hook = torch.cuda.memory.CUDAPluggableAllocator(path, "ty_torch_allocate", "ty_torch_free")
    allocator = hook.allocator()
    torch_cache.keep_forever(allocator)  # Torch calls it while the interpreter shuts down.
    return allocator


def _pool(part: str, device: int) -> torch.cuda.MemPool:
    with _lock:
        if (part, device) not in _pools:
            with torch.cuda.device(device):
                _pools[part, device] = torch.cuda.MemPool(_allocator() if part else None)
        return _pools[part, device]


def _graph_pool(part: Part, shared: Any) -> Any:
    """Graphs in one pool overwrite each other's scratch memory, so they share only when asked."""
    with _lock:
        if shared is None:
            pool = torch.cuda.MemPool(_allocator())
            _graph_pools.append((part, torch.cuda.current_device(), pool))
            return pool.id
        owner = next((each for each, _, pool in _graph_pools if pool.id == tuple(shared)), None)
        if owner is None or owner.tag != part.tag:
            raise InvalidArgument(
                Reason.BAD_REQUEST,
                f"That pool's memory is not in tag {part.tag!r}. Pass the pool() of a graph that "
                "memory.cuda_graph() captured in the same tag.",
            )
        if owner.backup == "none" != part.backup:  # The new graph may use the first one's segments.
            WORKLOAD.tags[part.tag].may_discard = False
        return shared


def _release_unused(tags: Collection[str]) -> None:
    with _lock:
        if _open_regions:  # One may be about to enter the pool that it has looked up.
            return
        for (name, device), pool in list(_pools.items()):
            if (tag := native.tag_of_part(name)) in tags and pool.use_count() == 1:
                torch_cache.retire(_pools.pop((name, device)), device)
                _dropped.add(tag)
        for part, device, pool in list(_graph_pools):
            if part.tag in tags and pool.use_count() == 1:
                _graph_pools.remove((part, device, pool))
                torch_cache.retire(pool, device)
                _dropped.add(part.tag)
        if not _dropped.isdisjoint(tags):
            torch_cache.empty()


def _warn_of_nccl() -> None:
    uses_nccl = "nccl" in torch.distributed.get_backend_config()
    if uses_nccl and os.environ.get("NCCL_GRAPH_REGISTER") != "0":
        warnings.warn(
            "NCCL registers the buffers of captured collectives, and such a graph can hang after "
            "a resume. Set NCCL_GRAPH_REGISTER=0 before the process group starts.",
            stacklevel=6,
        )


WORKLOAD.release_unused = _release_unused

"""Torch's own cache of GPU memory. Nothing here imports torch or starts CUDA."""

import ctypes
import os
import sys
from collections import Counter
from typing import Any

from tensoryard.errors import FailedPrecondition, Reason
from tensoryard.memory import torch_internals


def _cuda() -> Any:
    cuda = getattr(sys.modules.get("torch"), "cuda", None)
    # Another thread may be half way through importing torch.
    return cuda if getattr(cuda, "is_initialized", bool)() else None


def devices() -> list[int]:
    """The GPUs on which torch holds memory."""
    cuda = _cuda()
    return [d for d in range(cuda.device_count()) if cuda.memory_reserved(d)] if cuda else []


def empty(collect_ipc: bool = False) -> None:
    if in_use := devices():
        # A new thread starts on GPU 0, and must not open a context there.
        with _cuda().device(in_use[0]):
            if collect_ipc:
                _cuda().ipc_collect()
            _cuda().empty_cache()


def keep_forever(thing: object) -> None:
    """Keeps `thing` from being destroyed, even while the interpreter tears modules down."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(thing))


def retire(pool: Any, device: int) -> None:
    """Ends a `MemPool` that nothing else uses, so that `empty` frees its unused segments.

    On torch 2.11, a pool's destructor aborts the process if any thread is inside `use_mem_pool` or
    a graph capture, and no call says whether one is. So it never runs, which costs a small object.
    """
    keep_forever(pool)
    torch_internals.release_pool(pool, device)


def unused_bytes() -> Counter[int]:
    """What `empty` would free, by device."""
    unused: Counter[int] = Counter()
    for segment in _cuda().memory_snapshot() if _cuda() else ():
        if segment["active_size"] == 0 and tuple(segment["segment_pool_id"]) == (0, 0):
            unused[segment["device"]] += segment["total_size"]
    return unused


def counters() -> dict[int, dict[str, int]]:
    return {device: dict(_cuda().memory_stats(device)) for device in devices()}


def check_allocator() -> None:
    """Refuses the settings under which torch gets its memory past both of our hooks."""
    for variable in ("PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF"):
        for option in os.environ.get(variable, "").replace(" ", "").split(","):
            if option.lower() in ("expandable_segments:true", "backend:cudamallocasync"):
                raise FailedPrecondition(
                    Reason.BAD_CONFIGURATION,
                    f"{variable} has {option}, under which torch's GPU memory cannot be paused. "
                    "Remove that option.",
                )

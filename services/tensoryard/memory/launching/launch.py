"""The environment that makes a new process pausable."""

import os
from pathlib import Path

from tensoryard.link import protocol
from tensoryard.memory import native, torch_cache

RUN_TAG = "default"


def preload_environment() -> dict[str, str]:
    """Hooks cudaMalloc. It catches regions' threads, or all if TENSORYARD_PRELOAD_TAG is set."""
    return {"LD_PRELOAD": _prepend(native.library_path("tensoryard_preload"), "LD_PRELOAD")}


def run_environment(name: str) -> dict[str, str]:
    """What `tensoryard run` adds: every cudaMalloc in one tag, and `startup` in every Python."""
    protocol.check_name("A workload's name", name)
    torch_cache.check_allocator()
    return preload_environment() | {
        "PYTHONPATH": _prepend(Path(__file__).with_name("startup"), "PYTHONPATH"),
        "TENSORYARD_PRELOAD_TAG": RUN_TAG,
        "TENSORYARD_RUN_NAME": name,
        "NCCL_GRAPH_REGISTER": os.environ.get("NCCL_GRAPH_REGISTER", "0"),
    }


def _prepend(path: Path, variable: str) -> str:
    return os.pathsep.join(filter(None, [str(path), os.environ.get(variable)]))

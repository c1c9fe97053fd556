"""Tensoryard: pause GPU memory, run PyTorch on remote TPUs and read profiles.

Importing this package loads nothing heavy. Each name below is imported on first use.
"""

import importlib
from typing import TYPE_CHECKING, Any

from tensoryard.errors import Error, StateLost

if TYPE_CHECKING:
    from tensoryard.client.agent import AgentClient
    from tensoryard.client.executor.connection import connect
    from tensoryard.client.executor.mesh import Mesh
    from tensoryard.client.profiles.client import ProfilesClient
    from tensoryard.tracing.recording import Record

__all__ = ["AgentClient", "Error", "Mesh", "ProfilesClient", "Record", "StateLost", "connect"]

_HOMES = {
    "AgentClient": "tensoryard.client.agent",
    "ProfilesClient": "tensoryard.client.profiles.client",
    "Mesh": "tensoryard.client.executor.mesh",
    "Record": "tensoryard.tracing.recording",
    "connect": "tensoryard.client.executor.connection",
}


def __getattr__(name: str) -> Any:
    if name == "__version__":
        return importlib.import_module("importlib.metadata").version(__name__)
    if name not in _HOMES:
        raise AttributeError(f"module 'tensoryard' has no attribute {name!r}")
    return getattr(importlib.import_module(_HOMES[name]), name)

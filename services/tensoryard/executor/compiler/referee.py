"""Tells our bugs from bad input: when a lowering fails, torch itself judges the node.

Some of torch's kernels crash or hang on absurd arguments. So they run in a child process, which
starts at the first question and ends with the executor.
"""

import functools
import pickle
import resource
import signal
import subprocess
import sys
import threading
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import torch

from tensoryard.sizes import GiB

_MAX_SECONDS = 5  # of CPU time, so that a busy machine gives the same verdict
_MAX_BYTES = 4 * GiB
_MAX_ELEMENTS = 2**26  # in one trial on the CPU

_lock = threading.Lock()


def accepts(op: str, arguments: dict[str, Any], results: Sequence[torch.Tensor]) -> bool:
    """Whether an allowed op takes these arguments and gives such results. All tensors are meta."""
    with _lock:
        child = _child()
        with suppress(BrokenPipeError):
            child.stdin.write(pickle.dumps((op, arguments, results)))
            child.stdin.flush()
        if not (answer := child.stdout.read(1)):
            child.communicate()
            _child.cache_clear()
        return bool(answer == b"y")


@functools.cache
def _child() -> Any:
    pipe, command = subprocess.PIPE, [sys.executable, "-P", "-m", __name__]
    return subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL)


def _judge(op: str, arguments: dict[str, Any], results: Sequence[torch.Tensor]) -> bool:
    function: Any = functools.reduce(getattr, op.split("."), torch.ops)
    made = _tensors([function(**arguments)])
    if [(x.shape, x.dtype) for x in made] != [(x.shape, x.dtype) for x in results]:
        return False
    # Meta kernels let much through that eager refuses, such as bitwise ops on floats.
    if sum(x.numel() for x in _tensors([*arguments.values(), made])) <= _MAX_ELEMENTS:
        function(**{key: "cpu" if key == "device" else _zeros(x) for key, x in arguments.items()})
    return True


def _tensors(values: Sequence[Any]) -> list[torch.Tensor]:
    flat = (x for value in values for x in (value if isinstance(value, tuple | list) else [value]))
    return [x for x in flat if isinstance(x, torch.Tensor)]


def _zeros(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_zeros, value))
    return torch.zeros_like(value, device="cpu") if isinstance(value, torch.Tensor) else value


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    resource.setrlimit(resource.RLIMIT_DATA, (_MAX_BYTES, _MAX_BYTES))
    torch.ones(1, device="meta").add(1)  # The first meta kernel imports much, outside the limit.
    while sys.stdin.buffer.peek():  # type: ignore[union-attr]
        question = pickle.load(sys.stdin.buffer)  # Only the executor writes these.
        signal.setitimer(signal.ITIMER_PROF, _MAX_SECONDS)
        valid = False
        with suppress(Exception):
            valid = _judge(*question)
        signal.setitimer(signal.ITIMER_PROF, 0)
        print("y" if valid else "n", end="", flush=True)

"""The driver's calls that move a whole process's GPU state to host memory and back."""

import ctypes
import enum

from tensoryard.errors import DeadlineExceeded, Error, FailedPrecondition, Internal, Reason

_NOT_READY = 600
_NOT_SUPPORTED = 801
_CALLS = ("GetState", "Lock", "Checkpoint", "Restore", "Unlock")


class ProcessState(enum.IntEnum):
    """Where a process stands in a checkpoint, as the CUDA driver numbers it."""

    RUNNING = 0
    LOCKED = 1
    CHECKPOINTED = 2
    FAILED = 3


class CheckpointDriver:
    """The CUDA driver's checkpoint API, with which `Checkpoints` moves a process between states."""

    def __init__(self) -> None:
        try:
            self._library = ctypes.CDLL("libcuda.so.1")
        except OSError as error:
            raise _unavailable(f"the NVIDIA driver cannot be loaded ({error})") from None
        if not all(hasattr(self._library, f"cuCheckpointProcess{call}") for call in _CALLS):
            raise _unavailable("this NVIDIA driver lacks the checkpoint API, which came with 570")
        if status := self._library.cuInit(0):
            raise _unavailable(f"cuInit failed with error {status}")

    def state(self, pid: int) -> ProcessState:
        state = ctypes.c_int()
        self._call("GetState", pid, ctypes.byref(state))
        return ProcessState(state.value)

    def lock(self, pid: int, timeout_seconds: float) -> None:
        self._call("Lock", pid, _arguments(max(1, int(timeout_seconds * 1000))))  # 0 is forever.

    def checkpoint(self, pid: int) -> None:
        self._call("Checkpoint", pid, _arguments())

    def restore(self, pid: int) -> None:
        self._call("Restore", pid, _arguments())

    def unlock(self, pid: int) -> None:
        self._call("Unlock", pid, _arguments())

    def _call(self, name: str, pid: int, argument: object) -> None:
        status = getattr(self._library, f"cuCheckpointProcess{name}")(pid, argument)
        if status == _NOT_READY:
            raise DeadlineExceeded(
                Reason.DRAIN_TIMEOUT, f"Process {pid} did not finish its GPU work in time."
            )
        if status == _NOT_SUPPORTED:
            raise _unavailable(f"the driver does not support it for process {pid}")
        if status:
            raise Internal(
                Reason.DEVICE_FAILED,
                f"cuCheckpointProcess{name} failed with error {status} for process {pid}.",
            )


def _arguments(timeout_ms: int = 0) -> object:
    """Every call's struct is 64 bytes that must be 0, but for the lock's leading timeout."""
    return (ctypes.c_uint * 16)(timeout_ms)


def _unavailable(cause: str) -> Error:
    return FailedPrecondition(
        Reason.CHECKPOINT_UNAVAILABLE,
        f"Cannot pause a whole process: {cause}. Start the job with `tensoryard run` instead.",
    )

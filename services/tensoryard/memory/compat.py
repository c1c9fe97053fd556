"""The API of torch-memory-saver 0.0.10, on Tensoryard. Change one import:

    from tensoryard.memory.compat import configure_subprocess, torch_memory_saver

Its defaults are kept, so a region without a backup discards its contents.
"""

import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import TYPE_CHECKING, Any

from tensoryard import memory
from tensoryard.errors import FailedPrecondition, InvalidArgument, Reason
from tensoryard.memory import native
from tensoryard.memory.launching import launch
from tensoryard.memory.workload import WORKLOAD

if TYPE_CHECKING:
    import torch

__all__ = ["TorchMemorySaver", "configure_subprocess", "torch_memory_saver"]

_BACKENDS: dict[str, memory.Backup] = {"pinned": "host", "mmap": "pageable"}


class TorchMemorySaver:
    """The class of `torch_memory_saver`, which programs written for that library call."""

    def __init__(self) -> None:
        # Regions work with or without the preloaded hook, so the mode changes nothing.
        self.hook_mode = "preload"
        if os.environ.get("TMS_INIT_ENABLE", "0").lower() in ("1", "true"):
            raise FailedPrecondition(
                Reason.BAD_CONFIGURATION,
                "TMS_INIT_ENABLE has no effect here. To put every cudaMalloc in a tag from the "
                "start, set TENSORYARD_PRELOAD_TAG=default instead.",
            )
        if folder := os.environ.get("TMS_DISK_BACKUP_DIR"):
            self.set_disk_backup_dir(folder)

    @property
    def enabled(self) -> bool:
        """Always true."""
        return True

    def region(
        self,
        tag: str = "default",
        enable_cpu_backup: bool = False,
        enable_disk_backup: bool = False,
        cpu_backup_backend: str | None = None,
    ) -> AbstractContextManager[None]:
        """As `memory.region`. With neither kind of backup, a pause discards the contents.

        Args:
            cpu_backup_backend: With `enable_cpu_backup`, "pinned" (the default) or "mmap".
        """
        backup = _backup(enable_cpu_backup, enable_disk_backup, cpu_backup_backend)
        return memory.region(tag, backup=backup)

    def cuda_graph(
        self,
        cuda_graph: "torch.cuda.CUDAGraph",
        pool: Any = None,
        stream: Any = None,
        capture_error_mode: str = "global",
        tag: str = "default",
        enable_cpu_backup: bool = False,
        cpu_backup_backend: str | None = None,
    ) -> AbstractContextManager[None]:
        """As `memory.cuda_graph`, with the backup chosen as for `region`."""
        return memory.cuda_graph(
            cuda_graph,
            tag,
            backup=_backup(enable_cpu_backup, False, cpu_backup_backend),
            pool=pool,
            stream=stream,
            capture_error_mode=capture_error_mode,
        )

    def disable(self) -> AbstractContextManager[None]:
        """Keeps the tensors made inside the block out of every tag, as `memory.unmanaged` does."""
        return memory.unmanaged()

    def pause(self, tag: str | None = None) -> None:
        """Frees the memory of `tag`, or of every tag."""
        memory.pause(*([] if tag is None else [tag]))

    def resume(self, tag: str | None = None) -> None:
        """Brings `tag`, or every tag, back at the same addresses."""
        memory.resume(*([] if tag is None else [tag]))

    def get_cpu_backup(self, x: "torch.Tensor", zero_copy: bool = False) -> "torch.Tensor | None":
        """Always a copy, which stays valid after a resume. None unless `x` is paused and kept."""
        tag = WORKLOAD.tags.get(native.tag_of(x.data_ptr()) or "")
        kept = tag and tag.holders and native.part_of(x.data_ptr()) not in tag.discarded
        return memory.read_backup(x) if kept else None

    def set_disk_backup_dir(self, path: str) -> None:
        """Chooses the folder for disk backups."""
        memory.configure(backup_dir=path)

    @property
    def memory_margin_bytes(self) -> int:
        """The `margin` of `memory.configure`, which can be set here too."""
        return WORKLOAD.settings.margin

    @memory_margin_bytes.setter
    def memory_margin_bytes(self, value: int) -> None:
        memory.configure(margin=value)

    @property
    def retain_cpu_backup(self) -> bool:
        """The `keep_pinned` of `memory.configure`, which can be set here too."""
        return WORKLOAD.settings.keep_pinned

    @retain_cpu_backup.setter
    def retain_cpu_backup(self, value: bool) -> None:
        memory.configure(keep_pinned=value)


def _backup(to_host: bool, to_disk: bool, backend: str | None) -> memory.Backup:
    if to_host and to_disk:
        raise InvalidArgument(
            Reason.BAD_REQUEST, "Choose one of enable_cpu_backup and enable_disk_backup."
        )
    if backend is not None and (backend not in _BACKENDS or not to_host):
        raise InvalidArgument(
            Reason.BAD_REQUEST,
            f"cpu_backup_backend is 'pinned' or 'mmap', with enable_cpu_backup; got {backend!r}.",
        )
    return "disk" if to_disk else _BACKENDS[backend or "pinned"] if to_host else "none"


@contextmanager
def configure_subprocess() -> Iterator[None]:
    """Preloads the cudaMalloc hook in the processes started within the block."""
    changes = launch.preload_environment()
    before = {name: os.environ.get(name) for name in changes}
    os.environ.update(changes)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value


torch_memory_saver = TorchMemorySaver()

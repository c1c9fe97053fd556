"""Files on their way in. One whose hash was announced outlives an interrupted call or server."""

import contextlib
import threading
import time
import uuid
from collections.abc import Sequence
from pathlib import Path

from tensoryard.errors import Aborted, Reason
from tensoryard.rpc import chunks
from tensoryard.store import atomic
from tensoryard.store.directory import DataDirectory

_KEEP_SECONDS = 86400


class Drafts:
    """The partial files that `Intake` writes. Those no call holds take `idle_bytes` at most."""

    def __init__(self, directory: DataDirectory, idle_bytes: int) -> None:
        self._folder, self._idle_bytes = directory.root / "uploads", idle_bytes
        self._lock = threading.RLock()
        self._held: set[Path] = set()
        atomic.make_folder(self._folder)

    def received(self, owner: str, digest: str) -> int:
        with self._lock:
            return max(self._sizes(owner, digest).values(), default=0)

    def take(self, owner: str, digest: str, offset: int) -> Path:
        """A file that holds the first `offset` bytes, to append to. `digest` may be empty."""
        path = self._folder / f"{owner}-{digest}-{uuid.uuid4().hex}"
        with contextlib.ExitStack() as stack:
            with self._lock:
                sizes = self._sizes(owner, digest) if offset and digest else {}
                earlier = sorted(
                    (each for each in sizes if sizes[each] >= offset), key=self._held.__contains__
                )
                if offset and not earlier:
                    raise Aborted(
                        Reason.OUT_OF_SEQUENCE,
                        f"This replica does not have the first {offset} bytes of the file. "
                        "Call PrepareUpload again, or send it from the start.",
                    )
                self._held.add(path)
                prefix = None
                if earlier and earlier[0] in self._held:  # by a call that has yet to time out
                    prefix = stack.enter_context(earlier[0].open("rb"))
                elif earlier:
                    earlier[0].rename(path)
            with path.open("ab") as file:
                file.writelines(chunks.read(prefix) if prefix else ())
                file.truncate(offset)
        return path

    def release(self, paths: Sequence[Path], keep: bool) -> None:
        """Unless they are kept, earlier attempts at the same files go with them."""
        settled = {_upload_of(path) for path in paths if not keep}
        with self._lock:
            self._held.difference_update(paths)
            for path in set(self._folder.iterdir()) - self._held:
                if _upload_of(path) in settled:
                    path.unlink()
            self.sweep()

    def sweep(self) -> None:
        with self._lock:
            idle = [(path.stat(), path) for path in set(self._folder.iterdir()) - self._held]
            kept = 0
            for status, path in sorted(idle, key=lambda pair: -pair[0].st_mtime):
                kept += status.st_size
                is_stale = time.time() - status.st_mtime > _KEEP_SECONDS
                is_useless = not status.st_size or _upload_of(path).endswith("-")  # no digest
                if is_stale or is_useless or kept > self._idle_bytes:
                    path.unlink()

    def _sizes(self, owner: str, digest: str) -> dict[Path, int]:
        sizes = {}
        for path in self._folder.glob(f"{owner}-{digest}-*"):
            with contextlib.suppress(FileNotFoundError):  # A held one may be moved into storage.
                sizes[path] = path.stat().st_size
        return sizes


def _upload_of(draft: Path) -> str:
    return draft.name.rpartition("-")[0]

"""A service's data directory: its format version, its lock and its principals' folders."""

import fcntl
import json
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

from blake3 import blake3

from tensoryard.errors import FailedPrecondition, Reason
from tensoryard.store import atomic


@dataclass(frozen=True)
class DataDirectory:
    """The paths in a service's `--data-dir`, which `open_directory` has locked for it."""

    root: Path

    @property
    def scratch(self) -> Path:
        """For unfinished files. It is emptied when the service starts."""
        return self.root / "scratch"

    def home(self, principal: str) -> Path:
        """The folder for all that `principal` owns. It may not exist yet."""
        return self.root / "principals" / blake3(principal.encode()).hexdigest()[:32]

    def write(self, target: Path, data: bytes) -> None:
        atomic.write(target, data, self.scratch)


@contextmanager
def open_directory(root: Path, service: str, version: int) -> Iterator[DataDirectory]:
    """Takes `root` for this process alone, creating it if need be."""
    directory = DataDirectory(root.absolute())
    marker = directory.root / "format.json"
    with ExitStack() as stack:
        try:
            atomic.make_folder(directory.root)
            if not marker.exists():
                _check_unused(directory)
            (directory.root / "lock").touch(0o600)  # Whoever can open it can hold it.
            lock = stack.enter_context((directory.root / "lock").open("a"))
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if marker.exists():
                _check_format(marker, service, version)
            else:
                stamp = {"service": service, "format_version": version}
                atomic.write(marker, json.dumps(stamp).encode(), scratch=directory.root)
            shutil.rmtree(directory.scratch, ignore_errors=True)
            atomic.make_folder(directory.scratch)
        except BlockingIOError:
            raise _unusable(root, "another server is using it") from None
        except OSError as error:
            raise _unusable(root, error.strerror or str(error)) from None
        yield directory


def _check_unused(directory: DataDirectory) -> None:
    """Someone else's `scratch` folder must never be emptied. Ours is made after the marker."""
    if directory.scratch.exists():
        raise _unusable(directory.root, "it holds files that are not Tensoryard's")


def _check_format(marker: Path, service: str, version: int) -> None:
    try:
        stamp = json.loads(marker.read_bytes())
        found_service, found_version = stamp["service"], stamp["format_version"]
    except (ValueError, KeyError, TypeError):
        raise _unusable(marker.parent, f"its {marker.name} is not Tensoryard's") from None
    if found_service != service:
        raise _unusable(marker.parent, f"it belongs to the {found_service} service")
    if found_version != version:
        raise FailedPrecondition(
            Reason.UNSUPPORTED_VERSION,
            f"{marker.parent} has format version {found_version}, and this Tensoryard reads "
            f"version {version}. Upgrade Tensoryard, or choose another --data-dir.",
        )


def _unusable(root: Path, cause: str) -> FailedPrecondition:
    return FailedPrecondition(
        Reason.BAD_CONFIGURATION, f"Cannot use {root}: {cause}. Choose another --data-dir."
    )

"""Blobs by key, through fsspec: in a local folder, or in an S3 bucket that replicas share.

A blob is whole or absent after a crash. Keys are made by the server, from hashes.
"""

import contextlib
import errno
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from tensoryard.errors import Error, FailedPrecondition, InvalidArgument, Reason, Unavailable
from tensoryard.store import atomic
from tensoryard.store.directory import DataDirectory

_DIGEST = re.compile(r"[0-9a-f]{64}")
_BUCKET = re.compile(r"s3://([\w.-]+(?:/[\w.=-]+)*)/?")


def check_digest(digest: str) -> str:
    """A digest from the network passes through here before it names a file."""
    if not _DIGEST.fullmatch(digest):
        raise InvalidArgument(
            Reason.BAD_REQUEST,
            f"{digest[:80]!r} is not a digest. Send the BLAKE3 hash as 64 lower-case hex digits.",
        )
    return digest


class Blob(NamedTuple):
    """One entry in the listing that `Blobs.under` gives."""

    key: str
    size: int
    modified: float  # in seconds since 1970


class Blobs:
    """Bytes by key in an fsspec file system, where the converter keeps its traces.

    A missing key raises FileNotFoundError, and a bucket that does not answer `Unavailable`.
    """

    shared = True  # whether other processes may be writing

    def __init__(self, files: Any, root: str) -> None:
        self._files, self._root = files, root

    def read(self, key: str) -> bytes:
        with self._reporting():
            data: bytes = self._files.cat_file(self._path(key))
            return data

    def read_many(self, keys: Sequence[str]) -> list[bytes]:
        """Those that exist."""
        with self._reporting():
            found = self._files.cat([*map(self._path, keys)], on_error="return") if keys else {}
            for failure in found.values():
                if not isinstance(failure, bytes | FileNotFoundError):
                    raise failure
        return [data for data in found.values() if isinstance(data, bytes)]

    def write(self, key: str, data: bytes) -> None:
        with self._reporting():
            self._files.pipe_file(self._path(key), data)

    def put(self, key: str, source: Path) -> None:
        """Stores a local file, which may be gone afterwards."""
        with self._reporting():
            self._files.put_file(str(source), self._path(key))

    def get(self, key: str, target: Path) -> None:
        with self._reporting():
            self._files.get_file(self._path(key), str(target))

    def under(self, prefix: str) -> list[Blob]:
        with self._reporting():
            found = self._files.find(self._path(prefix), detail=True)
        return [
            Blob(
                path.removeprefix(f"{self._root}/"),
                info["size"],
                info["mtime"] if "mtime" in info else info["LastModified"].timestamp(),
            )
            for path, info in found.items()
            if info["type"] == "file"  # Some servers list a folder that has been emptied.
        ]

    def delete(self, key: str) -> None:
        with self._reporting(), contextlib.suppress(FileNotFoundError):
            self._files.rm_file(self._path(key))

    def _path(self, key: str) -> str:
        return f"{self._root}/{key}"

    @contextlib.contextmanager
    def _reporting(self) -> Iterator[None]:
        try:
            yield
        except (FileNotFoundError, Error):
            raise
        except Exception as failure:  # botocore's errors share no base with s3fs's.
            if not self.shared or getattr(failure, "errno", None) == errno.ENOSPC:
                raise
            raise Unavailable(
                Reason.UNREACHABLE,
                f"The server cannot use its bucket s3://{self._root}: {str(failure).rstrip('.')}. "
                "Check that it is up, and the server's --storage-endpoint and AWS_* credentials.",
            ) from None


class _LocalBlobs(Blobs):
    """Blobs in the data directory. fsspec's own local writes are neither atomic nor synced."""

    shared = False

    def __init__(self, directory: DataDirectory) -> None:
        from fsspec.implementations.local import LocalFileSystem

        super().__init__(LocalFileSystem(), str(directory.root.resolve() / "storage"))
        self._directory = directory

    def read_many(self, keys: Sequence[str]) -> list[bytes]:
        found = []
        for key in keys:  # `cat` would take brackets in the folder's name for a pattern.
            with contextlib.suppress(FileNotFoundError):
                found.append(self.read(key))
        return found

    def write(self, key: str, data: bytes) -> None:
        self._directory.write(Path(self._path(key)), data)

    def put(self, key: str, source: Path) -> None:
        atomic.publish(source, Path(self._path(key)))

    def get(self, key: str, target: Path) -> None:
        Path(self._path(key)).stat()
        target.symlink_to(self._path(key))

    def delete(self, key: str) -> None:
        path = Path(self._path(key))
        with contextlib.suppress(FileNotFoundError):
            atomic.remove(path)
        with contextlib.suppress(OSError):
            path.parent.rmdir()


def open_blobs(directory: DataDirectory, url: str | None, endpoint: str | None) -> Blobs:
    """The bucket at `url`, or else a folder in `directory`."""
    if not url:
        if endpoint:
            raise _refusal("--storage-endpoint needs --storage. Give s3://BUCKET/PREFIX too.")
        return _LocalBlobs(directory)
    if not (bucket := _BUCKET.fullmatch(url)):
        raise _refusal(
            f"--storage {url!r} is not like s3://BUCKET/PREFIX. For a folder, use --data-dir."
        )
    # With no credentials, the client would ask the cloud's metadata address for some.
    os.environ.setdefault("AWS_EC2_METADATA_DISABLED", "true")
    import s3fs

    files = s3fs.S3FileSystem(
        endpoint_url=endpoint or None,
        use_listings_cache=False,  # Other replicas change what is there.
        config_kwargs={
            "retries": {"max_attempts": 2, "mode": "standard"},
            # Many S3-compatible servers refuse the newer checksums.
            "request_checksum_calculation": "when_required",
            "response_checksum_validation": "when_required",
        },
    )
    files.retries = 2
    return Blobs(files, bucket[1])


def _refusal(message: str) -> FailedPrecondition:
    return FailedPrecondition(Reason.BAD_CONFIGURATION, message)

"""The traces that each principal has stored, how much room they take, and when they expire.

A trace exists once its manifest does. Its files are written before the manifest and removed after
it, and no two traces share a file. So replicas need no lock between them, and a crash can leave
only files that nothing names, which `sweep` collects.
"""

import contextlib
import logging
import re
import threading
import time
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import msgspec
from blake3 import blake3
from prometheus_client import Gauge

from tensoryard.errors import (
    FailedPrecondition,
    InvalidArgument,
    NotFound,
    Reason,
    ResourceExhausted,
)
from tensoryard.profiles.jobs.job import Checked
from tensoryard.rpc.call import Call, CancelCheck
from tensoryard.sizes import format_size
from tensoryard.store.blobs import Blob, Blobs
from tensoryard.store.locks import Locks
from tensoryard.tracefiles import Format

_log = logging.getLogger(__name__)

_FORMAT = {"service": "profiles", "format_version": 1}
_TRACE_ID = re.compile(r"[0-9a-f]{32}")
_KEY = re.compile(r"traces/([0-9a-f]{32})/([0-9a-f]{32})/([0-9a-f]{64}|manifest\.json)")
_DELETION_KEY = re.compile(r"deletions/[0-9a-f]{32}/[0-9a-f]{32}")
_MANIFEST = "manifest.json"
# Far longer than any upload or retry takes.
_DAY_SECONDS = 86400

_USED = Gauge("tensoryard_profiles_storage_used_bytes", "The size of all stored traces.")
_LIMIT = Gauge("tensoryard_profiles_storage_limit_bytes", "The most that they may take.")


class StoredFile(msgspec.Struct, frozen=True):
    """One file of a trace, as its `Manifest` lists it."""

    name: str
    size_bytes: int
    digest: str


class Manifest(msgspec.Struct, frozen=True):
    """The stored record of one trace, which `Catalog` writes after the trace's files."""

    owner: str
    trace_id: str
    format: Format
    files: tuple[StoredFile, ...]
    create_time_ns: int
    upload_time_ns: int  # the latest, from which retention counts

    @property
    def position(self) -> tuple[int, str]:
        """Its place in a listing, which runs from the highest down."""
        return self.create_time_ns, self.trace_id


class _Deletion(msgspec.Struct):
    """What a DeleteTrace's `request_id` deleted, stored so that a retry is safe."""

    trace_id: str
    upload_time_ns: int


@dataclass(frozen=True)
class Policy:
    """The server's flags that tell `Catalog` how much to keep, and for how long."""

    quota_bytes: int  # for each principal
    limit_bytes: int  # for all
    retention_seconds: float | None


def trace_id_of(digests: Iterable[str]) -> str:
    return blake3("".join(sorted(digests)).encode()).hexdigest()[:32]


class Catalog:
    """Keeps `Converter`'s traces in a folder or a bucket, within their owners' quotas.

    An `owner` is the hash of a principal's name. One learns nothing of another's traces.
    """

    def __init__(self, blobs: Blobs, policy: Policy) -> None:
        self._blobs, self._policy = blobs, policy
        self._lock, self._traces_in_use = threading.RLock(), Locks()
        self._stored = Counter[str]()  # bytes by owner, as last seen
        self._arriving = Counter[str]()
        _check_format(blobs)
        _USED.set_function(lambda: sum(self._stored.copy().values()))
        _LIMIT.set(policy.limit_bytes)

    @property
    def is_remote(self) -> bool:
        return self._blobs.shared

    def find(self, owner: str, trace_id: str) -> Manifest | None:
        manifest = self._read(owner, trace_id)
        return None if manifest is None or self._has_expired(manifest) else manifest

    def get(self, owner: str, trace_id: str) -> Manifest:
        if manifest := self.find(owner, trace_id):
            return manifest
        raise _not_found(trace_id)

    def newest_first(self, owner: str) -> list[Manifest]:
        blobs = self._blobs.under(f"traces/{owner}")
        texts = self._blobs.read_many([blob.key for blob in blobs if blob.key.endswith(_MANIFEST)])
        manifests = (msgspec.json.decode(text, type=Manifest) for text in texts)
        alive = (manifest for manifest in manifests if not self._has_expired(manifest))
        return sorted(alive, key=lambda manifest: manifest.position, reverse=True)

    def expire_time_ns(self, manifest: Manifest) -> int | None:
        seconds = self._policy.retention_seconds
        return None if seconds is None else manifest.upload_time_ns + int(seconds * 1e9)

    def fetch(self, manifest: Manifest, digest: str, target: Path) -> None:
        try:
            self._blobs.get(f"{_folder(manifest.owner, manifest.trace_id)}/{digest}", target)
        except FileNotFoundError:
            raise _not_found(manifest.trace_id) from None

    def holding(
        self, owner: str, trace_id: str, check: CancelCheck = lambda: None
    ) -> contextlib.AbstractContextManager[None]:
        """Keeps this replica's other threads from adding or deleting the trace."""
        return self._traces_in_use.holding([_folder(owner, trace_id)], check)

    def renew(self, owner: str, trace_id: str) -> Manifest | None:
        """Starts a held trace's retention again. None unless all of it is there."""
        if not (manifest := self.find(owner, trace_id)):
            return None
        # A deletion on another replica can cross with an upload, and take its files.
        present = {blob.key[-64:] for blob in self._blobs.under(_folder(owner, trace_id))}
        if not present >= {file.digest for file in manifest.files}:
            return None
        return self._write(msgspec.structs.replace(manifest, upload_time_ns=time.time_ns()))

    def add(self, owner: str, trace_id: str, upload: Checked) -> Manifest:
        """Stores a held trace, for which room is reserved."""
        files = tuple(
            StoredFile(each.name, Path(each.path).stat().st_size, each.digest)
            for each in upload.sources
        )
        for source in upload.sources:
            self._blobs.put(f"{_folder(owner, trace_id)}/{source.digest}", Path(source.path))
        now = time.time_ns()
        manifest = self._write(Manifest(owner, trace_id, upload.format, files, now, now))
        with self._lock:
            self._stored[owner] += sum(file.size_bytes for file in files)
        return manifest

    def delete(self, owner: str, trace_id: str, request_id: str, call: Call) -> None:
        key = f"deletions/{owner}/{blake3(request_id.encode()).hexdigest()[:32]}"
        with self.holding(owner, trace_id, call.check):
            manifest = self.find(owner, trace_id)
            if request_id and (earlier := self._blobs.read_many([key])):
                record = msgspec.json.decode(earlier[0], type=_Deletion)
                if record.trace_id != trace_id:
                    raise InvalidArgument(
                        Reason.REQUEST_ID_REUSED,
                        "This request_id already deleted another trace. Use a new one.",
                    )
                # A retry finishes what it began, and spares a later upload of the same files.
                if manifest and manifest.upload_time_ns != record.upload_time_ns:
                    return
            elif manifest is None:
                raise _not_found(trace_id)
            elif request_id:
                record = _Deletion(trace_id, manifest.upload_time_ns)
                self._blobs.write(key, msgspec.json.encode(record))
            self._remove(owner, trace_id, "requested")

    def recount(self) -> None:
        """Takes in what other replicas have added and deleted."""
        if self._blobs.shared:
            self._count(self._traces())

    def reserve(self, owner: str, size: int) -> None:
        """Counts bytes on their way in, until `release`."""
        with self._lock:
            if refusal := self._refusal(owner, size):
                raise refusal
            self._arriving[owner] += size

    def release(self, owner: str, size: int) -> None:
        with self._lock:
            self._arriving[owner] -= size

    def sweep(self) -> set[tuple[str, str]]:
        """Removes what has expired or was abandoned. Returns each remaining owner and trace id."""
        traces, now = self._traces(), time.time()
        patience = _DAY_SECONDS if self._blobs.shared else 0
        retention = self._policy.retention_seconds
        for (owner, trace_id), blobs in list(traces.items()):
            age = now - max(blob.modified for blob in blobs)
            is_whole = any(blob.key.endswith(_MANIFEST) for blob in blobs)
            if (retention is not None and age > retention) if is_whole else age > patience:
                with self.holding(owner, trace_id):
                    if not self.find(owner, trace_id):
                        self._remove(owner, trace_id, "expired" if is_whole else "unfinished")
                        del traces[owner, trace_id]
        for record in self._blobs.under("deletions"):
            if _DELETION_KEY.fullmatch(record.key) and now - record.modified > _DAY_SECONDS:
                self._blobs.delete(record.key)
        self._count(traces)
        return set(traces)

    def _traces(self) -> dict[tuple[str, str], list[Blob]]:
        """Whatever else is in the bucket is not ours to count or delete."""
        traces = defaultdict(list)
        for blob in self._blobs.under("traces"):
            if key := _KEY.fullmatch(blob.key):
                traces[key[1], key[2]].append(blob)
        return traces

    def _count(self, traces: dict[tuple[str, str], list[Blob]]) -> None:
        stored = Counter[str]()
        for (owner, _), blobs in traces.items():
            stored[owner] += _size(blobs)
        with self._lock:
            self._stored = stored

    def _refusal(self, owner: str, size: int) -> ResourceExhausted | None:
        used, policy = self._stored + self._arriving, self._policy
        for taken, limit, what, flag in (
            (used[owner], policy.quota_bytes, "your quota", "--quota"),
            (used.total(), policy.limit_bytes, "the server's limit", "--storage-limit"),
        ):
            if taken + size > limit:
                return ResourceExhausted(
                    Reason.STORAGE_FULL,
                    f"This would pass {what} of {format_size(limit)} for traces. Delete what you "
                    f"no longer need, or ask for a larger {flag}.",
                    {"limit_bytes": limit},
                )
        return None

    def _has_expired(self, manifest: Manifest) -> bool:
        expiry = self.expire_time_ns(manifest)
        return expiry is not None and expiry < time.time_ns()

    def _read(self, owner: str, trace_id: str) -> Manifest | None:
        try:
            text = self._blobs.read(f"{_folder(owner, trace_id)}/{_MANIFEST}")
        except FileNotFoundError:
            return None
        return msgspec.json.decode(text, type=Manifest)

    def _write(self, manifest: Manifest) -> Manifest:
        key = f"{_folder(manifest.owner, manifest.trace_id)}/{_MANIFEST}"
        self._blobs.write(key, msgspec.json.encode(manifest))
        return manifest

    def _remove(self, owner: str, trace_id: str, cause: str) -> None:
        if not (blobs := self._blobs.under(_folder(owner, trace_id))):
            return
        # First, so that a crash leaves no deletion unrecorded.
        _log.log(
            logging.INFO if cause == "requested" else logging.WARNING,
            "trace deleted",
            extra={"trace_id": trace_id, "owner": owner, "bytes": _size(blobs), "cause": cause},
        )
        for blob in sorted(blobs, key=lambda blob: not blob.key.endswith(_MANIFEST)):
            self._blobs.delete(blob.key)
        with self._lock:
            self._stored[owner] = max(self._stored[owner] - _size(blobs), 0)


def _size(blobs: list[Blob]) -> int:
    return sum(blob.size for blob in blobs if not blob.key.endswith(_MANIFEST))


def _folder(owner: str, trace_id: str) -> str:
    if not _TRACE_ID.fullmatch(trace_id):
        raise InvalidArgument(
            Reason.BAD_REQUEST,
            f"{trace_id[:80]!r} is not a trace id. Give the 32 hex digits from its upload.",
        )
    return f"traces/{owner}/{trace_id}"


def _not_found(trace_id: str) -> NotFound:
    return NotFound(
        Reason.TRACE_NOT_FOUND,
        f"You have no trace {trace_id} on this server, or it has expired. Upload it, or find its "
        "id with `tensoryard profile list`.",
    )


def _check_format(blobs: Blobs) -> None:
    marker = msgspec.json.encode(_FORMAT)
    try:
        if not (found := blobs.read_many(["format.json"])):
            blobs.write("format.json", marker)
    except FileNotFoundError:
        raise FailedPrecondition(
            Reason.BAD_CONFIGURATION, "The bucket of --storage does not exist. Create it first."
        ) from None
    if found not in ([], [marker]):
        raise FailedPrecondition(
            Reason.UNSUPPORTED_VERSION,
            f"The storage is marked {found[0][:100]!r}, and this Tensoryard reads {marker!r}. "
            "Upgrade Tensoryard, or choose another --storage.",
        )

"""What the service does: store a trace, and answer from the cache or else from a worker."""

import os
import tempfile
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

import msgspec
from blake3 import blake3
from prometheus_client import Counter

from tensoryard.api.profiles.v1 import profile_converter_pb2 as pb
from tensoryard.errors import DataLoss, Error, Reason
from tensoryard.profiles.jobs.job import Checked, Job, JobKind, Source, Tools, events_file
from tensoryard.profiles.jobs.pool import Pool
from tensoryard.profiles.storage import sniff
from tensoryard.profiles.storage.catalog import Catalog, Manifest, StoredFile, trace_id_of
from tensoryard.profiles.storage.drafts import Drafts
from tensoryard.profiles.storage.intake import Intake
from tensoryard.profiles.storage.results import Result, Results
from tensoryard.profiles.tools import ToolOptions, check_request
from tensoryard.rpc.call import Call, CancelCheck
from tensoryard.rpc.single_flight import SingleFlight
from tensoryard.store.blobs import check_digest
from tensoryard.store.directory import DataDirectory
from tensoryard.tracefiles import Format

_UPLOADED = Counter("tensoryard_profiles_uploaded_bytes", "Accepted uploads' bytes.", ("format",))
_LOOKUPS = Counter("tensoryard_profiles_cache_lookups", "Results asked for.", ("outcome",))
_SHARED = Counter("tensoryard_profiles_shared_requests", "Calls that joined another's conversion.")


class Converter:
    """Stores traces and answers questions about them. The servicer calls it for each RPC."""

    def __init__(
        self, directory: DataDirectory, catalog: Catalog, pool: Pool, cache_bytes: int
    ) -> None:
        self._directory, self.catalog, self._pool = directory, catalog, pool
        self._results = Results(directory, cache_bytes)
        self._drafts = Drafts(directory, cache_bytes)
        self._jobs = SingleFlight[Result]("job", on_join=_SHARED.inc)

    def owner(self, call: Call) -> str:
        return self._directory.home(call.principal).name

    def prepare(self, digests: Sequence[str], call: Call) -> Manifest | list[int]:
        """The trace if it is stored, or else how much of each file has arrived."""
        sniff.check_count(len(digests))
        owner, trace_id = self.owner(call), trace_id_of(map(check_digest, digests))
        with self.catalog.holding(owner, trace_id, call.check):
            manifest = self.catalog.renew(owner, trace_id)
        return manifest or [self._drafts.received(owner, digest) for digest in digests]

    def intake(self, call: Call) -> Intake:
        self.catalog.recount()
        return Intake(self.owner(call), self.catalog, self._drafts)

    def store(self, intake: Intake, call: Call) -> Manifest:
        """Reads every file through, and only then keeps them."""
        sources = intake.finish()
        owner, trace_id = intake.owner, trace_id_of(source.digest for source in sources)
        with self.catalog.holding(owner, trace_id, call.check), self._job_folder() as folder:
            if manifest := self.catalog.renew(owner, trace_id):
                return manifest
            if not self.catalog.is_remote:
                threading.Thread(target=_flush, args=[sources], name="flush", daemon=True).start()
            result = Result(self._pool.run(Job(JobKind.CHECK, None, sources), folder, call.check))
            checked = msgspec.json.decode(result.read(), type=Checked)
            size = sum(Path(source.path).stat().st_size for source in checked.sources)
            intake.reserve(size)
            call.check()
            manifest = self.catalog.add(owner, trace_id, checked)
            job = Job(JobKind.CHECK, checked.format, checked.sources)
            self._keep(manifest, job.by_products(), folder)
        _UPLOADED.labels(manifest.format).inc(size)
        return manifest

    def delete(self, trace_id: str, request_id: str, call: Call) -> None:
        self.catalog.delete(self.owner(call), trace_id, request_id, call)
        self._forget_if_gone(self.owner(call), trace_id)

    def sweep(self) -> None:
        """Removes what has expired or was abandoned, and what another replica has deleted."""
        self._drafts.sweep()
        for owner, trace_id in self._results.traces() - self.catalog.sweep():
            self._forget_if_gone(owner, trace_id)

    def tools(self, trace_id: str, call: Call) -> Tools:
        manifest = self.catalog.get(self.owner(call), trace_id)
        result = self._answer(manifest, _job(JobKind.TOOLS, manifest), call)
        return msgspec.json.decode(result.read(), type=Tools)

    def convert(self, trace_id: str, tool: str, options: ToolOptions, call: Call) -> Result:
        manifest = self.catalog.get(self.owner(call), trace_id)
        options = check_request(tool, options, manifest.format, len(manifest.files))
        job = msgspec.structs.replace(_job(JobKind.CONVERT, manifest), tool=tool, options=options)
        return self._answer(manifest, job, call)

    def summary(self, trace_id: str, call: Call) -> pb.Summary:
        manifest = self.catalog.get(self.owner(call), trace_id)
        result = self._answer(manifest, _job(JobKind.SUMMARIZE, manifest), call)
        return pb.Summary.FromString(result.read())

    def _answer(self, manifest: Manifest, job: Job, call: Call) -> Result:
        result = self._results.open(manifest, job.result_file)
        _LOOKUPS.labels("hit" if result else "miss").inc()
        key = manifest.owner, manifest.position, job.result_file
        return result or self._jobs.run(partial(self._compute, manifest, job), call, key)

    def _compute(self, manifest: Manifest, job: Job, check: CancelCheck) -> Result:
        if result := self._results.open(manifest, job.result_file):  # The same job has just ended.
            return result
        # A folder for each job, so that neither another trace nor a killed worker's half-written
        # files can reach xprof's cache. What is worth keeping is linked in and out whole.
        with self._job_folder() as folder:
            missing = [
                group
                for group in job.by_products()
                if not self._results.lend(manifest, {k: folder / n for k, n in group.items()})
            ]
            sources = list(job.sources)
            for index in _files_to_read(job, folder):
                check()
                path = self._fetch(manifest, manifest.files[index], folder)
                sources[index] = msgspec.structs.replace(sources[index], path=str(path))
            job = msgspec.structs.replace(job, sources=tuple(sources))
            try:
                result = Result(self._pool.run(job, folder, check))
            except Error:
                # A deletion meanwhile is the real cause.
                self.catalog.get(manifest.owner, manifest.trace_id)
                raise
            self._keep(manifest, [*missing, {job.result_file: job.result_file}], folder)
        self._forget_if_gone(manifest.owner, manifest.trace_id)
        return result

    def _fetch(self, manifest: Manifest, file: StoredFile, folder: Path) -> Path:
        path = folder / file.digest
        if not self.catalog.is_remote:
            self.catalog.fetch(manifest, file.digest, path)
        elif not self._results.lend(manifest, {file.digest: path}):
            self.catalog.fetch(manifest, file.digest, path)
            if blake3().update_mmap(path).hexdigest() != file.digest:
                raise DataLoss(
                    Reason.CORRUPT_DATA,
                    f"The bucket's copy of {file.name!r} is damaged. Delete the trace, and upload "
                    "it again.",
                )
            self._results.keep(manifest, file.digest, path)
        return path

    def _keep(self, manifest: Manifest, groups: list[dict[str, str]], folder: Path) -> None:
        for key, name in {key: name for group in groups for key, name in group.items()}.items():
            if (folder / name).exists():
                self._results.keep(manifest, key, folder / name)

    def _forget_if_gone(self, owner: str, trace_id: str) -> None:
        if not self.catalog.find(owner, trace_id):
            self._results.forget(owner, trace_id)

    @contextmanager
    def _job_folder(self) -> Iterator[Path]:
        with tempfile.TemporaryDirectory(dir=self._directory.scratch) as folder:
            yield Path(folder)


def _flush(sources: Sequence[Source]) -> None:
    """Storing a file waits for the disk. This lets the disk work while the file is checked."""
    for source in sources:
        with suppress(OSError), Path(source.path).open("rb") as file:
            os.fsync(file.fileno())


def _job(task: JobKind, manifest: Manifest) -> Job:
    return Job(task, manifest.format, tuple(Source(f.name, f.digest) for f in manifest.files))


def _files_to_read(job: Job, folder: Path) -> Sequence[int]:
    if job.format == Format.XPLANE:
        return job.chosen
    # Even one rank's times depend on the others' clocks.
    return [n for n in range(len(job.sources)) if not (folder / events_file(n)).exists()]

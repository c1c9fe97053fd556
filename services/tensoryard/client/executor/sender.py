"""Programs, weights and tensors on their way to an executor and back."""

import time
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import TypeVar

import torch
from google.protobuf.message import Message

from tensoryard.api.executor.v1 import executor_pb2 as pb
from tensoryard.api.executor.v1 import program_pb2
from tensoryard.api.executor.v1.program_pb2 import Program, Tensor, TensorSpec
from tensoryard.api.executor.v1.training_pb2 import RunStepRequest, RunStepResponse
from tensoryard.client.executor import progress, remote_tensor
from tensoryard.client.executor.remote_tensor import RemoteTensor
from tensoryard.client.executor.session import Session
from tensoryard.client.executor.timings import Timings
from tensoryard.errors import Error, Reason, ResourceExhausted
from tensoryard.program import tensors
from tensoryard.rpc import chunks
from tensoryard.rpc.cancellation import Cancellation
from tensoryard.sizes import format_size

M = TypeVar("M", bound=Message)
R = TypeVar("R", pb.ExecuteResponse, RunStepResponse)
T = TypeVar("T")
Value = torch.Tensor | RemoteTensor

_LOAD_ATTEMPTS = 3
_DATA_FIELD = pb.UploadWeightsRequest.DATA_FIELD_NUMBER


@dataclass
class Transfer:
    """The RPCs of one remote call, in terms of torch tensors.

    Attributes:
        timeout: For each RPC, in seconds.
        timings: Collects the phases that the executor reports.
    """

    session: Session
    timeout: float | None = None
    show_progress: bool = False
    cancellation: Cancellation | None = None
    timings: Timings = field(default_factory=Timings)

    def load(
        self,
        program: Program,
        weights: Mapping[str, torch.Tensor],
        specs: Sequence[TensorSpec],
        name: str,
        store_only: bool = False,
    ) -> str:
        """Uploads the weights that the executor lacks, and returns the program's id."""
        request = pb.LoadProgramRequest(program=program, input_specs=specs, store_only=store_only)

        def compile() -> pb.LoadProgramResponse:
            with progress.showing(f"Compiling {name}", self.show_progress and not store_only):
                return self.call(request, pb.LoadProgramResponse)

        reply = self.with_weights(weights, name, compile)
        self._count(reply.timings)
        return reply.program_id

    def with_weights(
        self, weights: Mapping[str, torch.Tensor], name: str, use: Callable[[], T]
    ) -> T:
        """Calls `use`, which needs `weights` on the executor."""
        for attempts_left in reversed(range(_LOAD_ATTEMPTS)):
            try:
                self.upload(weights, name)
                return use()
            except Error as error:
                # A weight was damaged or evicted, or the start of a resumed one was wrong.
                again = attempts_left and error.reason == Reason.CORRUPT_DATA
                if not (again or error.reason == Reason.WEIGHTS_MISSING):
                    raise
        size = sum(weight.nbytes for weight in weights.values())
        raise ResourceExhausted(
            Reason.STORAGE_FULL,
            f"The executor's disk cache does not keep all {format_size(size)} of the weights at "
            "once. Use a smaller model, or ask for a larger --quota and --disk-cache.",
        )

    def upload(self, weights: Mapping[str, torch.Tensor], name: str) -> None:
        """Sends what the executor lacks of `weights`, which are keyed by digest."""
        question = pb.FindMissingWeightsRequest(digests=weights)
        answers = [self.call(question, pb.FindMissingWeightsResponse)]
        total = sum(weights[digest].nbytes for digest in answers[0].digests)

        def messages() -> Iterator[Message | bytes]:
            # After a broken connection, ask again what arrived.
            lack = answers.pop() if answers else self.call(question, pb.FindMissingWeightsResponse)
            offsets = {d: min(lack.received_bytes[d], weights[d].nbytes) for d in lack.digests}
            bar.done_bytes = total - sum(weights[d].nbytes - n for d, n in offsets.items())
            yield pb.UploadWeightsRequest()
            for digest, offset in offsets.items():
                memory = tensors.to_bytes(weights[digest])
                yield pb.UploadWeightsRequest(
                    digest=digest, size_bytes=len(memory), offset_bytes=offset
                )
                before = bar.done_bytes
                for count, message in enumerate(chunks.encode(memory[offset:], _DATA_FIELD)):
                    bar.done_bytes = before + count * chunks.CHUNK_BYTES
                    yield message
                bar.done_bytes = before + len(memory) - offset

        if answers[0].digests:
            with progress.showing(f"Uploading {name}", self.show_progress, total) as bar:
                self.session.channel.upload(
                    messages, pb.UploadWeightsResponse, self.timeout, self.cancellation
                )

    def execute(
        self, program_id: str, inputs: Sequence[Value], seed: int, keep: Collection[int]
    ) -> list[Value]:
        """The outputs. Those at the positions in `keep` stay on the device."""
        request = pb.ExecuteRequest(program_id=program_id, seed=seed, keep_outputs=keep)
        return self.exchange(request, pb.ExecuteResponse, inputs, keep)[1]

    def exchange(
        self,
        request: pb.ExecuteRequest | RunStepRequest,
        kind: type[R],
        inputs: Sequence[Value],
        keep: Collection[int] = (),
    ) -> tuple[R, list[Value]]:
        """Makes a call that takes and gives tensors."""
        session = self.session
        request.session_id = session.id
        borrowed: list[str] = []  # handles that serve only to move a large tensor
        room = tensors.INLINE_BYTES
        try:
            for tensor in inputs:
                if isinstance(tensor, RemoteTensor):
                    request.inputs.add(handle=tensor.handle_in(session))
                elif tensor.nbytes <= room:
                    room -= tensor.nbytes
                    data = bytes(tensors.to_bytes(tensor))
                    request.inputs.add(spec=tensors.spec_of(tensor), data=data)
                else:
                    borrowed.append(self.write(tensor))
                    request.inputs.add(handle=borrowed[-1])
            reply = self._call_releasing(request, kind)
            self._count(reply.timings)
            kept = {
                position: RemoteTensor(session, output.spec, output.handle)
                for position, output in enumerate(reply.outputs)
                if position in keep
            }
            borrowed += [
                t.handle for n, t in enumerate(reply.outputs) if t.handle and n not in kept
            ]
            outputs = enumerate(reply.outputs)
            return reply, [kept[n] if n in kept else self._read(t) for n, t in outputs]
        finally:
            if borrowed:
                session.unwanted.extend(borrowed)
                session.free_unwanted()

    def stablehlo(self, program_id: str, specs: Sequence[TensorSpec]) -> str:
        request = pb.GetStableHloRequest(program_id=program_id, input_specs=specs)
        return self.call(request, pb.GetStableHloResponse).text

    def write(self, tensor: torch.Tensor) -> str:
        """Puts a tensor on the device, and returns its handle."""

        def messages() -> Iterator[Message | bytes]:
            yield pb.WriteTensorRequest(spec=tensors.spec_of(tensor), session_id=self.session.id)
            field_number = pb.WriteTensorRequest.DATA_FIELD_NUMBER
            yield from chunks.encode(tensors.to_bytes(tensor), field_number)

        self.session.free_unwanted()
        self.session.has_held_tensors = True
        return self.session.channel.upload(
            messages, pb.WriteTensorResponse, self.timeout, self.cancellation
        ).handle

    @contextmanager
    def timed(self) -> Iterator[None]:
        """Counts as transfer the time in it that the executor does not account for."""
        started, counted = time.perf_counter(), self.timings.total
        try:
            yield
        finally:
            reported = self.timings.total - counted
            self.timings.transfer += max(time.perf_counter() - started - reported, 0.0)

    def call(self, request: Message, reply: type[M]) -> M:
        return self.session.channel.call(request, reply, self.timeout, self.cancellation)

    def _call_releasing(self, request: pb.ExecuteRequest | RunStepRequest, kind: type[R]) -> R:
        if self.session.trainers.unwanted:
            self.session.free_unwanted()
        if self.session.unwanted:
            request.release_handles.extend(self.session.take_unwanted())
        try:
            return self.call(request, kind)
        except BaseException:
            self.session.unwanted.extend(request.release_handles)
            raise

    def _read(self, tensor: Tensor) -> torch.Tensor:
        if not tensor.handle:
            return tensors.from_chunks(tensor.spec, [tensor.data])
        return remote_tensor.read(
            self.session, tensor.spec, tensor.handle, self.timeout, self.cancellation
        )

    def _count(self, reported: program_pb2.Timings) -> None:
        self.timings.queue += reported.queue_seconds
        self.timings.compile += reported.compile_seconds
        self.timings.run += reported.run_seconds

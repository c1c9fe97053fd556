"""The RPCs of `tensoryard.executor.v1.Executor` for devices, weights, programs and tensors."""

import importlib.metadata
import itertools
from collections.abc import Iterator

import tensoryard
from tensoryard.api.executor.v1 import executor_pb2 as pb
from tensoryard.api.executor.v1.program_pb2 import Timings
from tensoryard.errors import InvalidArgument, Reason
from tensoryard.executor.compiler import interpreter
from tensoryard.executor.devices import arrays
from tensoryard.executor.devices.hardware import Hardware
from tensoryard.executor.programs import Programs
from tensoryard.executor.state.budget import Budget
from tensoryard.executor.state.sessions import Sessions
from tensoryard.executor.state.weights import Weights
from tensoryard.executor.training.trainers import Trainers
from tensoryard.program import validate
from tensoryard.rpc import chunks
from tensoryard.rpc.call import Call


class ExecutorServicer:
    """Translates these RPCs into calls on the executor's parts."""

    def __init__(
        self,
        hardware: Hardware,
        weights: Weights,
        programs: Programs,
        budget: Budget,
        sessions: Sessions,
        trainers: Trainers,
    ) -> None:
        self._hardware, self._weights, self._programs = hardware, weights, programs
        self._budget, self._sessions, self._trainers = budget, sessions, trainers

    def ListDevices(self, request: pb.ListDevicesRequest, call: Call) -> pb.ListDevicesResponse:
        devices = [
            pb.Device(
                id=found.id,
                platform=found.platform,
                kind=found.device_kind,
                memory_bytes=self._hardware.memory_bytes,
                host=self._hardware.host_of(found),
            )
            for found in self._hardware.devices
        ]
        devices[0].budget_bytes = self._budget.budget_bytes
        devices[0].used_bytes = self._budget.used_bytes()
        return pb.ListDevicesResponse(devices=devices)

    def GetCapabilities(
        self, request: pb.GetCapabilitiesRequest, call: Call
    ) -> pb.GetCapabilitiesResponse:
        versions = {name: importlib.metadata.version(name) for name in ("torch", "torchax", "jax")}
        versions["tensoryard"] = tensoryard.__version__
        return pb.GetCapabilitiesResponse(ops=sorted(interpreter.OPS), versions=versions)

    def FindMissingWeights(
        self, request: pb.FindMissingWeightsRequest, call: Call
    ) -> pb.FindMissingWeightsResponse:
        validate.check_count(request.digests, validate.MAX_TENSORS, "digests")
        missing = self._weights.missing(call.principal, request.digests)
        partial = {digest: size for digest, size in missing.items() if size}
        return pb.FindMissingWeightsResponse(digests=missing, received_bytes=partial)

    def UploadWeights(
        self, requests: Iterator[pb.UploadWeightsRequest], call: Call
    ) -> pb.UploadWeightsResponse:
        stored = 0
        for first in requests:
            if first.digest:
                rest = itertools.takewhile(lambda request: not request.digest, requests)
                data = (request.data for request in itertools.chain([first], rest))
                self._weights.store(first.digest, first.size_bytes, first.offset_bytes, data, call)
                stored += first.size_bytes
            elif first.data:
                raise InvalidArgument(
                    Reason.BAD_REQUEST,
                    "Data came outside any weight. Start each with its digest and size_bytes.",
                )
        return pb.UploadWeightsResponse(stored_bytes=stored)

    def LoadProgram(self, request: pb.LoadProgramRequest, call: Call) -> pb.LoadProgramResponse:
        validate.check_count(request.input_specs, validate.MAX_TENSORS, "inputs")
        timings, specs = Timings(), None if request.store_only else request.input_specs
        program_id = self._programs.load(request.program, specs, call, timings)
        return pb.LoadProgramResponse(program_id=program_id, timings=timings)

    def Execute(self, request: pb.ExecuteRequest, call: Call) -> pb.ExecuteResponse:
        validate.check_count(request.keep_outputs, validate.MAX_TENSORS, "outputs to keep")
        reply = pb.ExecuteResponse()
        with self._sessions.use(call.principal, request.session_id) as session:
            session.store.release(request.release_handles[:])
            loaded = self._programs.get(call.principal, request.program_id)
            keep = set(request.keep_outputs[:])
            if keep and max(keep) >= len(loaded.program.outputs):
                raise InvalidArgument(
                    Reason.BAD_REQUEST,
                    f"keep_outputs has {max(keep)}, and the program has "
                    f"{len(loaded.program.outputs)} outputs. Count them from 0.",
                )
            specs, inputs = session.receive(request.inputs)
            outputs = self._programs.run(loaded, specs, inputs, request.seed, call, reply.timings)
            session.send(reply.outputs, outputs, keep, call)
        return reply

    def GetStableHlo(self, request: pb.GetStableHloRequest, call: Call) -> pb.GetStableHloResponse:
        loaded = self._programs.get(call.principal, request.program_id)
        text = self._programs.stablehlo(loaded, request.input_specs, call)
        return pb.GetStableHloResponse(text=text)

    def WriteTensor(
        self, requests: Iterator[pb.WriteTensorRequest], call: Call
    ) -> pb.WriteTensorResponse:
        first = next(requests, pb.WriteTensorRequest())
        data = (request.data for request in itertools.chain([first], requests))
        with self._sessions.use(call.principal, first.session_id) as session:
            handle = session.write(first.request_id, first.spec, data, call)
        return pb.WriteTensorResponse(handle=handle)

    def ReadTensor(
        self, request: pb.ReadTensorRequest, call: Call
    ) -> Iterator[pb.ReadTensorResponse]:
        with self._sessions.use(call.principal, request.session_id) as session:
            held = session.get(request.handle)
            for data in chunks.split(arrays.to_bytes(held.array)):
                yield pb.ReadTensorResponse(data=data)

    def ReleaseTensors(
        self, request: pb.ReleaseTensorsRequest, call: Call
    ) -> pb.ReleaseTensorsResponse:
        with self._sessions.use(call.principal, request.session_id) as session:
            session.store.release(request.handles)
        return pb.ReleaseTensorsResponse()

    def CloseSession(self, request: pb.CloseSessionRequest, call: Call) -> pb.CloseSessionResponse:
        self._sessions.close(call.principal, request.session_id)
        self._trainers.delete_all(request.session_id, call)
        return pb.CloseSessionResponse()

"""The RPCs of `tensoryard.executor.v1.Executor` for trainers and snapshots."""

from collections.abc import Iterator

from tensoryard.api.executor.v1 import training_pb2 as pb
from tensoryard.executor import exchange
from tensoryard.executor.compiler.cache import Executables
from tensoryard.executor.state import snapshot_file
from tensoryard.executor.state.sessions import Sessions
from tensoryard.executor.state.snapshots import Snapshots
from tensoryard.executor.training import names
from tensoryard.executor.training.steps import Step
from tensoryard.executor.training.trainer import Trainer
from tensoryard.executor.training.trainers import Trainers
from tensoryard.program import validate
from tensoryard.rpc import chunks
from tensoryard.rpc.call import Call


class TrainingServicer:
    def __init__(
        self, trainers: Trainers, snapshots: Snapshots, executables: Executables, sessions: Sessions
    ) -> None:
        self._trainers, self._snapshots = trainers, snapshots
        self._executables, self._sessions = executables, sessions

    def CreateTrainer(
        self, request: pb.CreateTrainerRequest, call: Call
    ) -> pb.CreateTrainerResponse:
        return self._trainers.create(request, call)

    def LoadStep(self, request: pb.LoadStepRequest, call: Call) -> pb.LoadStepResponse:
        with self._trainers.use(request.session_id, request.trainer_id, call) as trainer:
            step = Step(request.step, trainer.tensors, call.principal, trainer.layout)
            return pb.LoadStepResponse(step_id=trainer.steps.add(step.id, step).id)

    def RunStep(self, request: pb.RunStepRequest, call: Call) -> pb.RunStepResponse:
        validate.check_count(request.groups, validate.MAX_TENSORS, "parameter groups")
        reply, sessions = pb.RunStepResponse(), self._sessions
        with (
            sessions.use(call.principal, request.session_id) as session,
            self._trainers.use(request.session_id, request.trainer_id, call) as trainer,
        ):
            sessions.release(session, request.release_handles)
            if (outcome := trainer.repeated(request)) is None:
                specs, inputs = exchange.receive(request.inputs, sessions, session)
                outcome = trainer.run(
                    request, specs, inputs, self._executables, call, reply.timings
                )
            reply.progress.CopyFrom(trainer.progress)
            reply.optimized = outcome.optimized
            if outcome.gradient_norm is not None:
                reply.gradient_norm = outcome.gradient_norm
            exchange.send(reply.outputs, outcome.outputs, (), sessions, session, call)
        return reply

    def ReadState(self, request: pb.ReadStateRequest, call: Call) -> Iterator[pb.ReadStateResponse]:
        source: Trainer | snapshot_file.Reader
        with (
            self._snapshots.open(call.principal, request.snapshot)
            if request.HasField("snapshot")
            else self._trainers.use(request.session_id, request.trainer_id, call)
        ) as source:
            yield pb.ReadStateResponse(snapshot=source.record)
            for tensor in source.listing():
                if names.is_model(tensor.weight.name) or not request.model_only:
                    yield pb.ReadStateResponse(tensor=tensor)
                    for data in chunks.split(source.read(tensor.weight.name)):
                        yield pb.ReadStateResponse(data=data)

    def DeleteTrainer(
        self, request: pb.DeleteTrainerRequest, call: Call
    ) -> pb.DeleteTrainerResponse:
        saved = self._trainers.delete(request.session_id, request.trainer_id, request.discard, call)
        return pb.DeleteTrainerResponse(autosave=saved)

    def CreateSnapshot(
        self, request: pb.CreateSnapshotRequest, call: Call
    ) -> pb.CreateSnapshotResponse:
        with self._trainers.use(request.session_id, request.trainer_id, call) as trainer:
            snapshot = self._snapshots.save(call.principal, trainer, request)
        return pb.CreateSnapshotResponse(snapshot=snapshot)

    def ListSnapshots(
        self, request: pb.ListSnapshotsRequest, call: Call
    ) -> pb.ListSnapshotsResponse:
        return pb.ListSnapshotsResponse(snapshots=self._snapshots.list(call.principal))

    def DeleteSnapshot(
        self, request: pb.DeleteSnapshotRequest, call: Call
    ) -> pb.DeleteSnapshotResponse:
        self._snapshots.delete(call.principal, request.name, request.request_id)
        return pb.DeleteSnapshotResponse()

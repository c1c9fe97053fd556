"""The RPCs of `tensoryard.executor.v1.Executor` for trainers and snapshots."""

from collections.abc import Iterator

from tensoryard.api.executor.v1 import training_pb2 as pb
from tensoryard.executor.state.sessions import Sessions
from tensoryard.executor.state.snapshots import Snapshots
from tensoryard.executor.training import names
from tensoryard.executor.training.trainer import TrainerState
from tensoryard.executor.training.trainers import Trainers
from tensoryard.program import validate
from tensoryard.rpc import chunks
from tensoryard.rpc.call import Call


class TrainingServicer:
    """Translates these RPCs into calls on the trainers and the snapshots."""

    def __init__(self, trainers: Trainers, snapshots: Snapshots, sessions: Sessions) -> None:
        self._trainers, self._snapshots, self._sessions = trainers, snapshots, sessions

    def CreateTrainer(
        self, request: pb.CreateTrainerRequest, call: Call
    ) -> pb.CreateTrainerResponse:
        return self._trainers.create(request, call)

    def LoadStep(self, request: pb.LoadStepRequest, call: Call) -> pb.LoadStepResponse:
        with self._trainers.use(request.session_id, request.trainer_id, call) as trainer:
            return pb.LoadStepResponse(step_id=trainer.load(request.step, call.principal))

    def RunStep(self, request: pb.RunStepRequest, call: Call) -> pb.RunStepResponse:
        validate.check_count(request.groups, validate.MAX_TENSORS, "parameter groups")
        with (
            self._sessions.use(call.principal, request.session_id) as session,
            self._trainers.use(request.session_id, request.trainer_id, call) as trainer,
        ):
            session.store.release(request.release_handles)
            return trainer.step(request, session, call)

    def ReadState(self, request: pb.ReadStateRequest, call: Call) -> Iterator[pb.ReadStateResponse]:
        with (
            self._snapshots.open(call.principal, request.snapshot)
            if request.HasField("snapshot")
            else self._trainers.use(request.session_id, request.trainer_id, call)
        ) as opened:
            source = opened.store if isinstance(opened, TrainerState) else opened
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
            snapshot = self._snapshots.save(call.principal, trainer.store, request)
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

"""Sends a trainer's steps, so that each is applied once."""

import uuid
from collections.abc import Sequence

from tensoryard.api.executor.v1 import training_pb2 as pb
from tensoryard.client.executor import progress
from tensoryard.client.executor.remote_tensor import RemoteTensor
from tensoryard.client.executor.sender import Transfer, Value
from tensoryard.client.executor.training.steps import Step
from tensoryard.errors import Error, Reason
from tensoryard.program import tensors

Reply = tuple[pb.RunStepResponse, list[Value]]


class Stepping:
    """The calls to one trainer on the executor. `progress` is where it was last known to stand."""

    def __init__(self, trainer_id: str, name: str, start: pb.Progress) -> None:
        self.trainer_id, self._name, self.progress = trainer_id, name, start
        self._unanswered: dict[str, str] = {}  # the last call's id by its contents, if it is open

    def run(
        self,
        step: Step,
        groups: Sequence[pb.ParameterGroup],
        inputs: Sequence[Value],
        transfer: Transfer,
    ) -> Reply:
        """A repeat of a call that got no answer goes under that call's id."""
        request_id = self._unanswered.get(_contents(step, inputs)) if self._unanswered else None
        request_id = request_id or uuid.uuid4().hex

        def attempt() -> Reply:
            request = pb.RunStepRequest(
                request_id=request_id,
                trainer_id=self.trainer_id,
                step_id=step.id,
                sequence=self.progress.sequence,
                groups=groups,
            )
            return transfer.exchange(request, pb.RunStepResponse, inputs)

        def load_and_attempt() -> Reply:
            request = pb.LoadStepRequest(
                session_id=transfer.session.id, trainer_id=self.trainer_id, step=step.message
            )
            step.id = transfer.call(request, pb.LoadStepResponse).step_id
            with progress.showing(f"Compiling {self._name}", transfer.show_progress):
                return attempt()

        def load() -> Reply:
            return transfer.with_weights(step.exported.weights, self._name, load_and_attempt)

        try:
            try:
                reply, outputs = attempt() if step.id else load()
            except Error as error:
                if error.reason == Reason.OUT_OF_SEQUENCE:  # A call with no answer was applied.
                    sequence, count = (int(error.metadata[key]) for key in ("sequence", "step"))
                    self.progress = pb.Progress(sequence=sequence, step=count)
                elif error.reason not in (Reason.PROGRAM_NOT_FOUND, Reason.WEIGHTS_MISSING):
                    raise
                reply, outputs = load()
        except BaseException:
            self._unanswered = {_contents(step, inputs): request_id}
            raise
        self.progress, self._unanswered = reply.progress, {}
        return reply, outputs


def _contents(step: Step, inputs: Sequence[Value]) -> str:
    """The same for a call and its repeat."""
    parts = [x.handle if isinstance(x, RemoteTensor) else tensors.digest(x) for x in inputs]
    return repr((id(step), parts))

"""A model and its optimizer that train on an executor."""

import math
import secrets
import threading
import time
import weakref
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, Self

import torch

from tensoryard.api.executor.v1 import training_pb2 as pb
from tensoryard.client.executor import arguments, display, progress
from tensoryard.client.executor.mesh import Mesh
from tensoryard.client.executor.sender import Transfer
from tensoryard.client.executor.session import Session
from tensoryard.client.executor.timings import Timings
from tensoryard.client.executor.training import snapshots, steps
from tensoryard.client.executor.training.optimizers import LocalOptimizer
from tensoryard.client.executor.training.snapshots import Snapshot
from tensoryard.client.executor.training.stepping import Stepping
from tensoryard.client.executor.training.steps import Step
from tensoryard.errors import Error, FailedPrecondition, InvalidArgument, Reason
from tensoryard.program import tensors
from tensoryard.tracing import gradients, patterns
from tensoryard.tracing.export import Exported
from tensoryard.tracing.guards import fingerprint
from tensoryard.tracing.recording import Choice, Record
from tensoryard.tracing.signature import Signature
from tensoryard.tracing.tasks import Backward, Loss, Task, check_loss

_MAX_STEPS = 64


@dataclass(frozen=True)
class Settings:
    """The options of `ExecutorClient.trainer` that shape a step."""

    loss_fn: Loss | None
    accumulate: int
    clip_norm: float | None
    clip_value: float | None
    rematerialized: tuple[str, ...]

    def __post_init__(self) -> None:
        check_loss(self.loss_fn)
        if not (isinstance(self.accumulate, int) and 0 < self.accumulate < 2**32):
            raise _bad(f"accumulate is {self.accumulate!r}. Give a number of batches.")
        for name, limit in (("clip_norm", self.clip_norm), ("clip_value", self.clip_value)):
            if limit is not None and not (isinstance(limit, int | float) and 0 < limit < math.inf):
                raise _bad(f"{name} is {limit!r}. Give a number above 0, or None.")


@dataclass(frozen=True)
class Stepper:
    """A trainer with the options of `Trainer.options`."""

    trainer: "Trainer"
    record: Record | None
    timeout: float | None

    def step(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.trainer._call(self, True, args, kwargs)

    def forward(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.trainer._call(self, False, args, kwargs)


class Trainer:
    """Holds a model's weights and its optimizer's state on the executor, and trains them there.

    The local model and optimizer keep their old values until `download()`. Their modes, their
    `requires_grad` and their parameter groups are read on every step.

    Attributes:
        optimized: Whether the last step ran the optimizer, which with `accumulate` not all do.
        gradient_norm: With `clip_norm`, the norm before the last clipping.
        timings: Those of the last call that returned.
    """

    def __init__(
        self,
        model: torch.nn.Module,
        optimizer: torch.optim.Optimizer,
        settings: Settings,
        export: Callable[..., Exported],
        transfer: Transfer,
        mesh: Mesh | None,
        seed: int | None,
        start: str | None,
    ) -> None:
        self.optimized = False
        self.gradient_norm: float | None = None
        self.timings: Timings | None = None
        self._model, self._settings, self._export, self._mesh = model, settings, export, mesh
        self._optimizer = LocalOptimizer(optimizer, model)
        self._session: Session = transfer.session
        self._plain, self._shown = Stepper(self, None, transfer.timeout), transfer.show_progress
        self._name, self._lock = type(model).__name__, threading.RLock()
        self._steps: dict[Hashable, Step] = {}  # the oldest first
        self._stepping = Stepping("", self._name, pb.Progress())
        self._unwant: weakref.finalize[..., Trainer] = weakref.finalize(self, lambda *_: None)
        self._seed = int(torch.randint(2**63 - 1, (), device="cpu")) if seed is None else seed
        fingerprint.take(model)
        gradients.refuse_hooks(model)
        if start is None:
            self.upload()
        else:
            self.restore(start)

    @property
    def steps(self) -> int:
        """How many batches it has trained on."""
        return self._stepping.progress.step

    def step(self, /, *args: Any, **kwargs: Any) -> Any:
        """Trains on one batch, and returns its loss.

        Takes the model's arguments, and then, if there is a `loss_fn`, the target. After an
        interrupt or a lost reply, the same call again is applied only if the first was not.
        """
        return self._call(self._plain, True, args, kwargs)

    def forward(self, /, *args: Any, **kwargs: Any) -> Any:
        """Calls the model with the trained weights, in the mode that the local model is in."""
        return self._call(self._plain, False, args, kwargs)

    def options(
        self,
        *,
        record: Record | Choice | Sequence[Choice] | None = None,
        timeout: float | None = None,
    ) -> Stepper:
        """This trainer with options for its calls, as `RemoteModule.options` has them."""
        return Stepper(self, Record.of(record), self._plain.timeout if timeout is None else timeout)

    def freeze(self, *names: str) -> list[str]:
        """Turns `requires_grad` off for the parameters, or submodules, that match the patterns."""
        return self._require_grad(names, False)

    def unfreeze(self, *names: str) -> list[str]:
        """Turns it on again. The optimizer goes on from what it knew of them."""
        return self._require_grad(names, True)

    def state_dict(self) -> dict[str, Any]:
        """What the model's `state_dict()` would be with the trained values."""
        state = self._read(model_only=True)[1]
        trained = {id(x): state[name] for name, x in self._tensors.items()}
        local = self._model.state_dict(keep_vars=True)
        return {k: trained.get(id(x), state.get(f"model.{k}", x)) for k, x in local.items()}

    def download(self) -> None:
        """Copies the trained values into the local model and optimizer."""
        with self._lock:
            record, state = self._read(model_only=False)
            snapshots.copy_into(self._model, state)
            self._optimizer.take(state, record.updates)
            self._session.trainers.expendable.add(self._id)
            self._watch()

    def upload(self) -> None:
        """Replaces the trained values with those of the local model and optimizer."""
        with self._lock:
            state = steps.state_of(self._model)
            state += [(steps.described(name, x), x) for name, x in self._optimizer.slots()]
            for entry, tensor in state:
                entry.weight.digest = tensors.digest(tensor)
            request = self._creation(state)
            request.step, request.seed = self.steps, self._seed
            request.updates.update(self._optimizer.updates())
            transfer, weights = self._transfer(), {entry.weight.digest: x for entry, x in state}
            transfer.with_weights(weights, self._name, lambda: self._create(request, transfer))
            self._session.trainers.expendable.add(self._id)

    def snapshot(self, name: str, *, overwrite: bool = False, extra: object = None) -> Snapshot:
        """Saves the whole state on the executor. `extra` is any JSON, such as a scheduler's."""
        frozen = [name for name, x in self._model.named_parameters() if not x.requires_grad]
        notes = snapshots.to_notes(groups=self._optimizer.settings(), frozen=frozen, extra=extra)
        request = pb.CreateSnapshotRequest(
            session_id=self._session.id,
            trainer_id=self._id,
            name=name,
            overwrite=overwrite,
            notes=notes,
        )
        with self._lock:
            return Snapshot.of(self._transfer().call(request, pb.CreateSnapshotResponse).snapshot)

    def restore(self, name: str) -> Snapshot:
        """Goes on from a snapshot, also after `StateLost`.

        The optimizer's settings and what is frozen become as they were, too.
        """
        if not name:
            raise _bad("restore() needs the name of a snapshot. tpu.snapshots() lists yours.")
        with self._lock:
            request = self._creation(steps.state_of(self._model))
            request.snapshot = name
            saved = self._create(request, self._transfer()).snapshot
            self._seed, notes = saved.seed, snapshots.notes_of(saved)
            if "groups" in notes:
                self._optimizer.adopt(notes["groups"])
                for path, parameter in self._model.named_parameters():
                    parameter.requires_grad_(path not in notes["frozen"])
            return Snapshot.of(saved)

    def close(self, *, discard: bool = False) -> str | None:
        """Frees the state on the executor, and returns the name of its autosave, if it has one.

        Training that is neither downloaded nor in a snapshot is saved first, unless you `discard`
        it. If that fails, this raises `STORAGE_FULL`, and the trainer stays open.
        """
        if self._session.closed:
            return None
        return self._session.trainers.close(self._id, discard)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<trainer of {self._name} at step {self.steps}>"

    def _repr_html_(self) -> str:
        trained = self._optimizer.trained(self._optimizer.positions())
        count = sum(self._model.get_parameter(name).numel() for name in trained)
        rows: list[tuple[str, object]] = [("step", self.steps), ("trains", f"{count:,} numbers")]
        if self.timings:
            rows.append(("last call", display.duration(self.timings.total)))
        return display.table(f"Trainer of {self._name}", rows)

    @property
    def _id(self) -> str:
        return self._stepping.trainer_id

    def _transfer(self, timeout: float | None = None) -> Transfer:
        self._session.check_open()
        return Transfer(self._session, timeout or self._plain.timeout, self._shown)

    def _creation(
        self, state: Sequence[tuple[pb.StateTensor, torch.Tensor]]
    ) -> pb.CreateTrainerRequest:
        dimensions = self._mesh.dimensions(self._model) if self._mesh else {}
        for entry, _ in state:
            if entry.weight.name in dimensions:
                entry.weight.tensor_dimension = dimensions[entry.weight.name]
        return pb.CreateTrainerRequest(
            session_id=self._session.id,
            trainer_id=secrets.token_hex(8),
            state=[entry for entry, _ in state],
            optimizer=self._optimizer.kind,
            mesh=self._mesh.message if self._mesh else None,
            replaces=self._id,
        )

    def _create(
        self, request: pb.CreateTrainerRequest, transfer: Transfer
    ) -> pb.CreateTrainerResponse:
        session = self._session
        session.free_unwanted()
        session.has_held_tensors = True
        session.trainers.ids.add(request.trainer_id)
        try:
            reply = transfer.call(request, pb.CreateTrainerResponse)
        except BaseException as error:
            if not isinstance(error, Error) or error.reason != Reason.WEIGHTS_MISSING:
                session.trainers.expendable.add(request.trainer_id)
                session.trainers.unwanted.append(request.trainer_id)  # It may yet be made.
            raise
        self._unwant.detach()
        session.trainers.forget(self._id)
        self._stepping = Stepping(request.trainer_id, self._name, reply.progress)
        self._unwant = weakref.finalize(self, session.trainers.unwanted.append, self._id)
        self._layout = tuple(
            (tensors.describe(entry.weight.spec), entry.weight.name, *entry.aliases)
            for entry in request.state
            if entry.weight.name.startswith("model.")
        )
        self._names = {
            name: entry.weight.name
            for entry in request.state
            for name in (entry.weight.name, *entry.aliases)
        }
        self._tensors = patterns.named_tensors(self._model)
        self._watch()
        return reply

    def _read(self, model_only: bool) -> tuple[pb.Snapshot, dict[str, torch.Tensor]]:
        request = pb.ReadStateRequest(
            session_id=self._session.id, trainer_id=self._id, model_only=model_only
        )
        return snapshots.read_state(self._session, request, self._plain.timeout)

    def _require_grad(self, given: Sequence[str], required: bool) -> list[str]:
        named = dict(self._model.named_parameters(remove_duplicate=False))
        found = [name for p in given for name in patterns.matching(p, named, "parameter", True)]
        held = {id(named[name]) for name in self._optimizer.positions()}
        if required and (absent := [name for name in found if id(named[name]) not in held]):
            raise _bad(f"The optimizer does not have {absent[0]}. Call its add_param_group().")
        for name in found:
            named[name].requires_grad_(required)
        return found

    def _stamps(self) -> tuple[dict[str, object], tuple[object, ...]]:
        """Those of the tensors that the trainer holds, and those of all else in the model."""
        rest = fingerprint.take(self._model)
        held = {name: rest.pop(name, None) for name in self._tensors}
        return held | {"the optimizer's state": id(self._optimizer.state)}, tuple(rest.items())

    def _watch(self) -> tuple[object, ...]:
        self._held, rest = self._stamps()
        self._kept = self._optimizer.state  # so that its id is not used again
        return rest

    def _call(
        self, stepper: Stepper, trains: bool, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        transfer, settings = self._transfer(stepper.timeout), self._settings
        with self._lock:
            task, positions = Task(stepper.record), {}
            if trains:
                gradients.refuse_hooks(self._model)
                positions = self._optimizer.positions()
                trained = self._optimizer.trained(positions)
                backward = Backward(settings.loss_fn, trained, settings.rematerialized)
                task, (args, kwargs) = (
                    Task(stepper.record, backward),
                    backward.arguments(args, kwargs),
                )
            signature, found, behind = arguments.split(args, kwargs)
            step = self._step(task, signature, positions, (args, kwargs), transfer.timings)
            local = step.exported.inputs(found)
            if any(id(local[position]) in behind for position in step.exported.updates):
                raise _bad("The model changes a RemoteTensor in place. Pass its .cpu().")
            inputs = step.unbound([behind.get(id(x), x) for x in local])
            groups = self._optimizer.groups() if trains else []
            if trains or step.message.updated:
                self._session.trainers.expendable.discard(self._id)
            with transfer.timed():
                reply, outputs = self._stepping.run(step, groups, inputs, transfer)
            if trains:
                self._optimizer.note_step()
                self.optimized = reply.optimized
            if reply.HasField("gradient_norm"):
                self.gradient_norm = reply.gradient_norm
            self.timings = transfer.timings
            return task.finish(step.finish(local, outputs, (args, kwargs)), with_gradients=False)

    def _step(
        self,
        task: Task,
        signature: Signature,
        positions: dict[str, int],
        given: object,
        timings: Timings,
    ) -> Step:
        held, rest = self._stamps()
        if changed := fingerprint.changes(self._held, held):
            raise FailedPrecondition(
                Reason.MODEL_CHANGED,
                f"{changed[0]} changed here, and the trainer has its own. Call trainer.upload() to "
                "train on from the local values, or trainer.download() to overwrite them.",
            )
        key = task, signature, tuple(positions.items()), self._layout
        if step := self._steps.get((key, rest)):
            return step
        started, settings = time.perf_counter(), self._settings
        try:
            with progress.showing(f"Exporting {self._name}", self._shown):
                exported = self._export(self._model, signature, task=task, resident=self._names)
        finally:
            rest = self._watch()  # Tracing swaps the model's tensors out and in again.
            timings.export = time.perf_counter() - started
        if len(self._steps) >= _MAX_STEPS:
            del self._steps[next(iter(self._steps))]
        step = self._steps[key, rest] = Step.of(
            exported,
            self._names,
            given,
            groups=positions,
            accumulate=settings.accumulate if task.backward else 1,
            clip_norm=settings.clip_norm,
            clip_value=settings.clip_value,
        )
        return step


def _bad(message: str) -> InvalidArgument:
    return InvalidArgument(Reason.BAD_REQUEST, message)

"""A torch module or function that runs on an executor."""

import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import wait
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from tensoryard.api.executor.v1.program_pb2 import TensorSpec
from tensoryard.client.executor import arguments, display, progress
from tensoryard.client.executor.calls.future import RemoteFuture
from tensoryard.client.executor.remote_tensor import RemoteTensor
from tensoryard.client.executor.sender import Transfer, Value
from tensoryard.client.executor.session import Session
from tensoryard.client.executor.timings import Timings
from tensoryard.errors import Error, FailedPrecondition, Reason
from tensoryard.program import tensors
from tensoryard.rpc.cancellation import Cancellation
from tensoryard.sizes import format_size
from tensoryard.tracing import gradients
from tensoryard.tracing.export import Exported
from tensoryard.tracing.functions import as_module, name_of
from tensoryard.tracing.guards import fingerprint
from tensoryard.tracing.recording import Choice, Record
from tensoryard.tracing.signature import Signature, caches
from tensoryard.tracing.tasks import PLAIN, Backward, Loss, Task

_MAX_SIGNATURES = 256
# The executor has lost something that the client can send again.
_RELOADED = (Reason.PROGRAM_NOT_FOUND, Reason.WEIGHTS_MISSING)


@dataclass
class _Variant:
    """The model as exported for one signature. With dynamic shapes, several share `exported`."""

    exported: Exported
    specs: Sequence[TensorSpec]
    program_id: str = ""
    loading: threading.Lock = field(default_factory=threading.Lock)


@dataclass(frozen=True)
class _Plan:
    """A call that is ready to send.

    Attributes:
        local: The program's inputs, with a blank stand-in for each that is on the device.
        inputs: The same, as they are sent.
        given: The caller's own `(args, kwargs)`, among which a key-value cache is updated.
    """

    variant: _Variant
    local: list[torch.Tensor]
    inputs: list[Value]
    given: tuple[tuple[Any, ...], dict[str, Any]]
    task: Task
    seed: int
    keep: bool


@dataclass(frozen=True)
class Caller:
    """A remote model with the options of `RemoteModule.options`."""

    remote: "RemoteModule"
    seed: int | None = None
    keep: bool = False
    timeout: float | None = None
    task: Task = PLAIN

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.remote._call(self, args, kwargs)

    def submit(self, /, *args: Any, **kwargs: Any) -> RemoteFuture:
        return self.remote._submit(self, args, kwargs)

    def grad(self, loss_fn: Loss | None, /, *args: Any, **kwargs: Any) -> Any:
        model = self.remote.model
        gradients.refuse_hooks(model)
        wanted = tuple(name for name, x in model.named_parameters() if x.requires_grad)
        backward = Backward(loss_fn, wanted)
        caller = replace(self, task=replace(self.task, backward=backward))
        return self.remote._call(caller, *backward.arguments(args, kwargs))


class RemoteModule:
    """Takes the arguments of the model that was loaded, and returns what it would.

    The first call with each signature exports and compiles. Results carry no autograd graph.

    Attributes:
        timings: Those of the last call that returned, or None before the first.
    """

    def __init__(
        self,
        model: Callable[..., Any],
        export: Callable[..., Exported],
        session: Session,
        place: str,
        timeout: float | None,
        show_progress: bool,
    ) -> None:
        self.timings: Timings | None = None
        self._model, self._export, self._session = as_module(model), export, session
        self._name = name_of(self._model)
        self._place, self._show_progress = place, show_progress
        self._plain = Caller(self, timeout=timeout)
        self._lock = threading.Lock()  # held to read or change the model, and `_variants`
        self._variants: dict[tuple[Task, Signature], _Variant] = {}  # the longest unused first
        self._last: Signature | None = None
        self._pending: set[RemoteFuture] = set()
        self._fingerprint = fingerprint.take(self._model)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._call(self._plain, args, kwargs)

    def submit(self, /, *args: Any, **kwargs: Any) -> RemoteFuture:
        """Starts a call, and returns a future of its result. The arguments are copied first.

        An export happens before this returns. So does the whole of a call that updates a buffer,
        an argument or a key-value cache, since the next call must see the update.
        """
        return self._submit(self._plain, args, kwargs)

    def grad(self, loss_fn: Loss | None, /, *args: Any, **kwargs: Any) -> Any:
        """The `Gradients` of `loss_fn(model(...), target)`, for parameters that require them.

        The target comes after the model's arguments. With None for `loss_fn` there is no target,
        and the model returns its own loss.
        """
        return self._plain.grad(loss_fn, *args, **kwargs)

    def options(
        self,
        *,
        seed: int | None = None,
        keep: bool = False,
        timeout: float | None = None,
        record: Record | Choice | Sequence[Choice] | None = None,
    ) -> Caller:
        """This model with options for its calls, as in `remote.options(seed=1)(x)`.

        Args:
            seed: Fixes what random ops draw. By default it comes from torch's generator.
            keep: Leave the results on the device, as `RemoteTensor`s.
            timeout: For each request, in seconds, in place of the one given to `load`.
            record: A `Record`, or the submodules whose outputs to record. The call then returns
                its result and the `Records`.
        """
        arguments.check_seed(seed)
        timeout = self._plain.timeout if timeout is None else timeout
        return Caller(self, seed, keep, timeout, Task(Record.of(record)))

    def compile(self, /, *args: Any, **kwargs: Any) -> None:
        """Exports, uploads and compiles for arguments like these, and runs nothing."""
        transfer = self._transfer(self._plain)
        signature = arguments.split(args, kwargs)[0]
        with self._lock:
            variant = self._variant(signature, transfer.timings)
        self._with_program(variant, transfer, lambda _: None)
        self.timings = transfer.timings

    def stablehlo(self, /, *args: Any, **kwargs: Any) -> str:
        """The program as StableHLO text, for these arguments or else for those used last."""
        transfer = self._transfer(self._plain)
        signature = None if args or kwargs else self._last
        signature = signature or arguments.split(args, kwargs)[0]
        with self._lock:
            variant = self._variant(signature, transfer.timings)
        text: str = self._with_program(
            variant, transfer, lambda program_id: transfer.stablehlo(program_id, variant.specs)
        )
        return text

    def exported(self, /, *args: Any, **kwargs: Any) -> tuple[Exported, Sequence[TensorSpec]]:
        """The program for such arguments, and the specs of its inputs. Nothing is sent."""
        with self._lock:
            variant = self._variant(arguments.split(args, kwargs)[0], Timings())
        return variant.exported, variant.specs

    @property
    def model(self) -> torch.nn.Module:
        return self._model

    @property
    def signatures(self) -> list[Signature]:
        """Those that it has been called with since the last `sync`, each of which compiles."""
        return [signature for task, signature in list(self._variants) if task == PLAIN]

    @property
    def program_id(self) -> str | None:
        """What `Execute` calls the program that was used last, if that is loaded."""
        variant = self._variants.get((PLAIN, self._last)) if self._last else None
        return (variant.program_id or None) if variant else None

    def sync(self) -> None:
        """Takes the model's weights and mode as they are now. Only changed weights will travel."""
        with self._lock:
            # Exports again even if no change shows, as the fingerprint cannot see every change.
            self._fingerprint = fingerprint.take(self._model)
            self._variants.clear()

    def __repr__(self) -> str:
        return f"<{self._name} on the {self._place}>"

    def _repr_html_(self) -> str:
        held = {id(t): t for t in (*self._model.parameters(), *self._model.buffers())}.values()
        rows: list[tuple[str, object]] = [
            ("runs on", self._place),
            ("weights", format_size(sum(t.numel() * t.element_size() for t in held))),
        ]
        for variant in list(self._variants.values())[-5:]:
            rows.append(("takes", ", ".join(map(tensors.describe, variant.specs[:8])) or "nothing"))
        if self.timings:
            rows.append(("last call", display.duration(self.timings.total)))
        return display.table(self._name, rows)

    def _call(self, caller: Caller, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        transfer = self._transfer(caller)
        with self._lock:
            plan = self._plan(caller, args, kwargs, transfer.timings)
            if plan.variant.exported.updates:
                return self._run_updating(plan, transfer)
        return self._run(plan, transfer)

    def _submit(
        self, caller: Caller, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> RemoteFuture:
        transfer = self._transfer(caller)
        transfer.cancellation = Cancellation()
        future = RemoteFuture(transfer.timings, transfer.cancellation)
        with self._lock:
            plan = self._plan(caller, args, kwargs, transfer.timings)
            if plan.variant.exported.updates or caches(plan.given):
                future.fulfil(lambda: self._run_updating(plan, transfer))
                return future
            copies = [x.detach().clone() if isinstance(x, torch.Tensor) else x for x in plan.inputs]
            plan, submitted = replace(plan, inputs=copies), time.perf_counter()
            self._pending.add(future)
            future.add_done_callback(lambda _: self._pending.discard(future))

        def work() -> Any:
            transfer.timings.queue += time.perf_counter() - submitted
            return self._run(plan, transfer)

        self._session.background.submit(future.fulfil, work)
        return future

    def _transfer(self, caller: Caller) -> Transfer:
        self._session.check_open()
        return Transfer(self._session, caller.timeout, self._show_progress)

    def _plan(
        self, caller: Caller, args: tuple[Any, ...], kwargs: dict[str, Any], timings: Timings
    ) -> _Plan:
        signature, found, behind = arguments.split(args, kwargs)
        variant = self._variant(signature, timings, caller.task)
        local = variant.exported.inputs(found)
        seed = caller.seed
        if seed is None and variant.exported.random:
            seed = int(torch.randint(2**63 - 1, (), device="cpu"))
        inputs: list[Value] = [behind.get(id(x), x) for x in local]
        return _Plan(variant, local, inputs, (args, kwargs), caller.task, seed or 0, caller.keep)

    def _variant(self, signature: Signature, timings: Timings, task: Task = PLAIN) -> _Variant:
        self._check_unchanged()
        variant = self._variants.pop((task, signature), None)
        if variant is None:
            known = (v.exported for key, v in reversed(self._variants.items()) if key[0] == task)
            exported = next((one for one in known if one.accepts(signature)), None)
            exported = exported or self._trace(signature, timings, task)
            specs = [tensors.spec_of(t) for t in (*signature.examples(), *exported.state)]
            variant = _Variant(exported, specs)
            if len(self._variants) >= _MAX_SIGNATURES:
                del self._variants[next(iter(self._variants))]
        self._variants[task, signature], self._last = variant, signature
        return variant

    def _check_unchanged(self) -> None:
        if changed := fingerprint.changes(self._fingerprint, fingerprint.take(self._model)):
            more = f" and {len(changed) - 1} more" if len(changed) > 1 else ""
            raise FailedPrecondition(
                Reason.MODEL_CHANGED,
                f"{changed[0]}{more} changed after the model was loaded. "
                "Call remote.sync() to use the model as it is now.",
            )

    def _trace(self, signature: Signature, timings: Timings, task: Task) -> Exported:
        started = time.perf_counter()
        try:
            with progress.showing(f"Exporting {self._name}", self._show_progress):
                return self._export(self._model, signature, task=task)
        finally:
            # Tracing swaps the model's tensors out and in again.
            self._fingerprint = fingerprint.take(self._model)
            timings.export = time.perf_counter() - started

    def _run(self, plan: _Plan, transfer: Transfer) -> Any:
        exported, local = plan.variant.exported, list(plan.local)
        rebound = {
            output: remote
            for output, position in enumerate(exported.updates)
            if isinstance(remote := plan.inputs[position], RemoteTensor)
        }
        keep = set(rebound)
        if plan.keep:
            keep.update(range(len(exported.updates), len(exported.program.outputs)))
        outputs: list[Any] = self._with_program(
            plan.variant,
            transfer,
            lambda program_id: transfer.execute(program_id, plan.inputs, plan.seed, keep),
        )
        for output, remote in rebound.items():
            remote.replace_with(outputs[output])
            outputs[output] = local[exported.updates[output]] = torch.empty(0)  # nothing to copy
        self.timings = transfer.timings
        return plan.task.finish(exported.finish(local, outputs, plan.given))

    def _run_updating(self, plan: _Plan, transfer: Transfer) -> Any:
        """With the lock held, so that each call starts from the state that the last one left."""
        wait(self._pending.copy())  # They may have yet to read what this call will change.
        result = self._run(plan, transfer)
        if state := plan.variant.exported.state:
            # The call's own updates are no local change, but they outdate weights made from them.
            self._fingerprint = fingerprint.take(self._model)
            self._variants = {
                key: variant
                for key, variant in self._variants.items()
                if variant.exported.frozen.isdisjoint(map(tensors.storage, state))
            }
        return result

    def _with_program(
        self, variant: _Variant, transfer: Transfer, use: Callable[[str], Any]
    ) -> Any:
        """Calls `use` with the program's id, and loads the program if the executor lacks it."""
        exported = variant.exported
        with transfer.timed():
            if variant.program_id:
                try:
                    return use(variant.program_id)
                except Error as error:
                    if error.reason == Reason.STATE_LOST:  # perhaps only a large tensor in transit
                        return use(variant.program_id)
                    if error.reason not in _RELOADED:
                        raise
                    variant.program_id = ""
            with variant.loading:
                program_id = variant.program_id = variant.program_id or transfer.load(
                    exported.program, exported.weights, variant.specs, self._name
                )
            return use(program_id)

"""`tpu.generate()` and `tpu.stream()`."""

import threading
import weakref
from collections.abc import Generator, Iterator, Mapping
from contextlib import closing
from dataclasses import dataclass, field, fields
from typing import Any

import torch

from tensoryard.api.executor.v1.generation_pb2 import GenerateRequest, GenerateResponse
from tensoryard.api.executor.v1.program_pb2 import Program
from tensoryard.client.executor import arguments
from tensoryard.client.executor.generation import settings as generation_settings
from tensoryard.client.executor.generation.settings import Plan
from tensoryard.client.executor.mesh import Mesh, check_mesh
from tensoryard.client.executor.progress import is_watched, showing
from tensoryard.client.executor.sender import Transfer
from tensoryard.client.executor.session import Session
from tensoryard.errors import Error, Reason
from tensoryard.tracing.export import check_options, export
from tensoryard.tracing.guards import fingerprint
from tensoryard.tracing.hf import causal_lm

Steps = Generator[torch.Tensor, None, None]

_FEWEST_SLOTS = 128
_SHORT_CHUNK, _LONG_CHUNK = 32, 256
_MAX_PROGRAMS = 64


def buckets(prompt: int, new: int) -> tuple[int, int]:
    """How many tokens to read at a time, and the slots of the cache. Each new pair compiles."""
    slots = max(1 << (prompt + new - 1).bit_length(), _FEWEST_SLOTS)
    return _SHORT_CHUNK if prompt <= _FEWEST_SLOTS else _LONG_CHUNK, slots


@dataclass(frozen=True)
class _Options:
    """The arguments that are ours, and not transformers'."""

    seed: int | None = None
    mesh: Mesh | None = None
    autocast: torch.dtype | None = None
    matmul_precision: str = "highest"
    timeout: float | None = None
    progress: bool | None = None
    sync: bool = False


@dataclass
class _Step:
    """One export of `causal_lm.Step`. It must not refer to the model, or that would never go."""

    program: Program
    weights: dict[str, torch.Tensor]
    random: bool
    program_id: str = ""


@dataclass
class _Exports:
    """Those of one model, in the state that `stamp` describes. The longest unused comes first."""

    stamp: object
    steps: dict[tuple[object, ...], _Step] = field(default_factory=dict)


class Generators:
    """Generates on one connection, and remembers the exports of each model while that lives."""

    def __init__(self, session: Session, ops: frozenset[str]) -> None:
        self._session, self._ops = session, ops
        self._lock = threading.Lock()  # held to read a model, or its exports
        self._exports = weakref.WeakKeyDictionary[torch.nn.Module, _Exports]()

    def generate(self, model: Any, inputs: object, given: Mapping[str, Any]) -> torch.Tensor:
        given = dict(given)
        streamer = given.pop("streamer", None)
        try:
            prompts, steps = self.stream(model, inputs, given)
            columns = [prompts]
            if streamer is not None:
                streamer.put(prompts.cpu())
            with closing(steps):
                for tokens in steps:
                    columns.append(tokens[:, None])
                    if streamer is not None:
                        streamer.put(tokens.cpu())
            return torch.cat(columns, 1)
        finally:  # Even after an error, or a reader on another thread would wait for ever.
            if streamer is not None:
                streamer.end()

    def stream(
        self, model: Any, inputs: object, given: Mapping[str, Any]
    ) -> tuple[torch.Tensor, Steps]:
        """The prompts, and the tokens of each step. The executor starts when one is asked for."""
        settings = dict(given)
        ours = (one.name for one in fields(_Options))
        options = _Options(**{name: settings.pop(name) for name in ours if name in settings})
        self._session.check_open()
        causal_lm.check_model(model)
        arguments.check_seed(options.seed)
        check_options(options.autocast, options.matmul_precision)
        check_mesh(options.mesh, model)
        plan = generation_settings.plan(model, inputs, settings)

        shown = is_watched() if options.progress is None else options.progress
        with self._lock:
            steps = self._steps(model, plan, options, shown)
        if options.seed is not None:
            plan.request.seed = options.seed
        elif plan.request.HasField("sampling") or any(step.random for step in steps):
            plan.request.seed = int(torch.randint(2**63 - 1, (), device="cpu"))
        transfer = Transfer(self._session, options.timeout, shown)
        replies = _replies(plan.request, steps, transfer, type(model).__name__)
        return plan.prompts, _tokens(plan, replies)

    def _steps(self, model: Any, plan: Plan, options: _Options, shown: bool) -> list[_Step]:
        """The prefill and the decode program, for the model as it is now."""
        exports = self._exports.get(model)
        if (stamp := _stamp(model)) != (exports and exports.stamp) or options.sync:
            exports = None
        exports = self._exports[model] = exports or _Exports(stamp)
        batch, prompt = plan.prompts.shape
        chunk, slots = buckets(prompt, plan.request.max_new_tokens)
        how = repr(options.mesh), options.autocast, options.matmul_precision
        found = []
        for shape in ((batch, chunk, slots), (batch, 1, slots)):
            if (step := exports.steps.pop((shape, how), None)) is None:
                try:
                    with showing(f"Exporting {type(model).__name__}", shown):
                        step = self._export(model, shape, options)
                finally:  # Tracing swaps the model's tensors out and in again.
                    exports.stamp = _stamp(model)
            exports.steps[shape, how] = step
            found.append(step)
            if len(exports.steps) > _MAX_PROGRAMS:
                del exports.steps[next(iter(exports.steps))]
        return found

    def _export(self, model: Any, shape: tuple[int, int, int], options: _Options) -> _Step:
        cache = causal_lm.cache_tensors(model, options.autocast)
        exported = export(
            model,
            causal_lm.signature(cache, *shape, model.device),
            self._ops,
            autocast=options.autocast,
            matmul_precision=options.matmul_precision,
            mesh=options.mesh,
            task=causal_lm.Step(),
        )
        if exported.updates:
            name = exported.program.inputs[exported.updates[0]].name
            cause = f"which changes {exported.paths.get(name, name)} as it runs"
            raise causal_lm.unsupported(f"{type(model).__name__}, {cause}", causal_lm.INSTEAD)
        return _Step(exported.program, exported.weights, exported.random)


def _stamp(model: Any) -> object:
    return fingerprint.take(model), repr(vars(model.config))


def _replies(
    request: GenerateRequest, steps: list[_Step], transfer: Transfer, name: str
) -> Generator[GenerateResponse, None, None]:
    """Sends what the executor lacks, which it says before its first token."""

    def begin() -> tuple[GenerateResponse, Iterator[GenerateResponse]]:
        new = [step for step in steps if not step.program_id]
        for step in new:
            step.program_id = transfer.load(step.program, step.weights, (), name, store_only=True)
        request.prefill_program_id, request.decode_program_id = (one.program_id for one in steps)
        replies = transfer.session.channel.download(request, GenerateResponse, transfer.timeout)
        with showing(f"Compiling {name}", transfer.show_progress and bool(new)):
            return next(replies), replies

    try:
        first, rest = begin()
    except Error as error:
        if error.reason not in (Reason.PROGRAM_NOT_FOUND, Reason.WEIGHTS_MISSING):
            raise
        for step in steps:
            step.program_id = ""
        first, rest = begin()
    yield first
    yield from rest


def _tokens(plan: Plan, replies: Generator[GenerateResponse, None, None]) -> Steps:
    """Rows are independent, so one that a criterion stops can run on, and be ignored here."""
    request, text, device = plan.request, plan.prompts, plan.prompts.device
    stopped = torch.zeros(len(text), dtype=torch.bool, device=device)
    ends = torch.tensor(request.eos_token_ids, dtype=torch.int64, device=device)
    with closing(replies):
        for reply in replies:
            for tokens in torch.tensor(list(reply.token_ids), device=device).view(-1, len(text)):
                if plan.criteria is None:
                    yield tokens
                    continue
                if len(ends):  # As in transformers, a model that cannot end pads no row.
                    tokens = tokens.masked_fill(stopped, request.pad_token_id)
                yield tokens
                text = torch.cat([text, tokens[:, None]], 1)
                stopped |= plan.criteria(text, None) | torch.isin(tokens, ends)
                if stopped.all():
                    return

"""`tpu.generate()` and `tpu.stream()`."""

import threading
import weakref
from collections.abc import Generator, Iterator, Mapping
from contextlib import closing
from dataclasses import dataclass, fields
from typing import Any

import torch

from tensoryard.api.executor.v1.generation_pb2 import GenerateRequest, GenerateResponse
from tensoryard.client.executor.generation import settings
from tensoryard.client.executor.generation.settings import GenerationPlan
from tensoryard.client.executor.mesh import Mesh, check_mesh
from tensoryard.client.executor.sender import Sender, check_seed, draw_seed
from tensoryard.client.executor.session import ClientSession
from tensoryard.tracing.export import CachedProgram, Exported, Exporter, ExportOptions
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
class _GenerateOptions:
    """The arguments of `generate` that are ours, and not transformers'."""

    seed: int | None = None
    mesh: Mesh | None = None
    autocast: torch.dtype | None = None
    matmul_precision: str = "highest"
    timeout: float | None = None
    progress: bool | None = None
    sync: bool = False


class Generators:
    """Runs a connection's `generate` and `stream`. It keeps an `Exporter` for each live model."""

    def __init__(self, session: ClientSession, ops: frozenset[str]) -> None:
        self._session, self._ops = session, ops
        self._lock = threading.Lock()  # held to read a model, or its exports
        self._exporters = weakref.WeakKeyDictionary[torch.nn.Module, Exporter[CachedProgram]]()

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
        given, names = dict(given), (one.name for one in fields(_GenerateOptions))
        ours = _GenerateOptions(**{name: given.pop(name) for name in names if name in given})
        sender = Sender(self._session, type(model).__name__, ours.timeout, ours.progress).for_call()
        causal_lm.check_model(model)
        check_seed(ours.seed)
        options = ExportOptions(self._ops, ours.autocast, ours.matmul_precision, ours.mesh)
        check_mesh(ours.mesh, model)
        plan = settings.plan(model, inputs, given)

        batch, prompt = plan.prompts.shape
        chunk, slots = buckets(prompt, plan.request.max_new_tokens)
        with self._lock:
            exporter = self._exporters.get(model)
            if exporter is None or ours.sync or exporter.changes():
                exporter = self._exporters[model] = Exporter(model, _MAX_PROGRAMS, _fingerprint)
            shapes = (batch, chunk, slots), (batch, 1, slots)  # of the prefill and the decode
            programs = [_program(model, exporter, shape, options, sender) for shape in shapes]
        if ours.seed is not None:
            plan.request.seed = ours.seed
        elif plan.request.HasField("sampling") or any(one.exported.random for one in programs):
            plan.request.seed = draw_seed()
        return plan.prompts, _tokens(plan, _replies(plan.request, programs, sender))


def _fingerprint(model: Any) -> fingerprint.Fingerprint:
    return fingerprint.take(model) | {"config": repr(vars(model.config))}


def _program(
    model: Any,
    exporter: Exporter[CachedProgram],
    shape: tuple[int, int, int],
    options: ExportOptions,
    sender: Sender,
) -> CachedProgram:
    def checked(exported: Exported) -> CachedProgram:
        if exported.updates:
            name = exported.program.inputs[exported.updates[0]].name
            cause = f"which changes {exported.paths.get(name, name)} as it runs"
            raise causal_lm.unsupported(f"{sender.name}, {cause}", causal_lm.INSTEAD)
        return CachedProgram(exported)

    key = shape, repr(options.mesh), options.autocast, options.matmul_precision
    if program := exporter.find(key):
        return program
    with sender.exporting():
        cache = causal_lm.cache_tensors(model, options.autocast)
        call = causal_lm.signature(cache, *shape, model.device)
        return exporter.add(key, call, causal_lm.DecodeTask(), options, checked)


def _replies(
    request: GenerateRequest, programs: list[CachedProgram], sender: Sender
) -> Generator[GenerateResponse, None, None]:
    def begin(prefill: str, decode: str) -> tuple[GenerateResponse, Iterator[GenerateResponse]]:
        request.prefill_program_id, request.decode_program_id = prefill, decode
        replies = sender.session.channel.download(request, GenerateResponse, sender.timeout)
        return next(replies), replies  # The executor says what it lacks before its first token.

    first, rest = sender.deliver(begin, programs, sender.load)
    yield first
    yield from rest


def _tokens(plan: GenerationPlan, replies: Generator[GenerateResponse, None, None]) -> Steps:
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

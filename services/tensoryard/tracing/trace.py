"""Runs torch.export on a model, and refuses what tracing would lose in silence."""

import operator
import threading
import warnings
from collections.abc import Callable, Container, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch.export import Dim, ExportedProgram
from torch.overrides import TorchFunctionMode

from tensoryard.errors import Error, first_line
from tensoryard.tracing import functions, internals, signature
from tensoryard.tracing.guards import side_effects
from tensoryard.tracing.patterns import named_tensors
from tensoryard.tracing.refusals import export_failed
from tensoryard.tracing.signature import Signature, Template
from tensoryard.tracing.tasks import Task

# torch.export changes process-wide state while it runs.
_TRACING = threading.Lock()
_DATA: Any = torch.Tensor.data


def trace(
    model: torch.nn.Module,
    call: Signature,
    free: set[tuple[int, int]],
    ops: Container[str],
    autocast: torch.dtype | None,
    task: Task,
) -> tuple[ExportedProgram, Template]:
    """A graph that changes nothing, and the result that its flat outputs fill.

    `free` are the dynamic dimensions, each as a tensor's position in `call` and an axis.
    """
    results: list[Template] = []
    flat = _Flat(model, call.template, autocast, task, results.append)
    return _functional(flat, call, ops, free), results[-1]


class _Flat(torch.nn.Module):
    """What torch.export is given: the model as a function from tensors to tensors."""

    def __init__(
        self,
        model: torch.nn.Module,
        arguments: Template,
        autocast: torch.dtype | None,
        task: Task,
        remember: Callable[[Template], None],
    ) -> None:
        super().__init__()
        self.model, self.arguments, self.autocast, self.task = model, arguments, autocast, task
        self.names = {id(tensor): name for name, tensor in named_tensors(model).items()}
        self.roots = {"model": model}  # in a dict, so that the loss's tensors are not the model's
        if task.backward and task.backward.loss_fn is not None:
            self.roots["loss_fn"] = functions.as_module(task.backward.loss_fn)
        self.remember = remember  # a callback, because torch.export undoes changes to attributes

    def forward(self, *inputs: torch.Tensor) -> tuple[torch.Tensor, ...]:
        args, kwargs = self.arguments.fill(inputs)
        caches = signature.caches((args, kwargs))
        traced = named_tensors(self.model)
        with (
            side_effects.refusing(self.roots, args, kwargs),
            _Bypasses({real: traced[name] for real, name in self.names.items()}),
            _watching_buffers(self.model) as assigned,
            ExitStack() as casting,
        ):
            if self.autocast:
                devices = {x.device.type for x in (*inputs, *self.model.parameters())} | {"cpu"}
                for device in sorted(devices):
                    casting.enter_context(torch.autocast(device, self.autocast))
            returned = self.task(self.model, args, kwargs), [vars(cache) for cache in caches]
        result, outputs = signature.split(returned, "results", caches)
        if assigned:
            # torch.export loses `self.buffer = value` in a submodule, but follows a copy.
            outputs = [output.clone() for output in outputs]
            for old, new in [(old, new.clone()) for old, new in assigned]:
                old.copy_(new)
        self.remember(result)
        return tuple(outputs)


class _Bypasses(TorchFunctionMode):
    """Catches the ways to reach a tensor's values that tracing does not follow.

    Export swaps the model's tensors for `stand_ins`, here by the real one's id. It would take one
    that a list or a closure also holds for a constant, which is neither trained nor updated.
    """

    def __init__(self, stand_ins: dict[int, torch.Tensor]) -> None:
        super().__init__()
        self._stand_ins = stand_ins

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: object,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        if not torch.compiler.is_dynamo_compiling():
            args = self._swapped(args)
            kwargs = {name: self._swapped(value) for name, value in (kwargs or {}).items()}
            if func == _DATA.__get__:
                return args[0].detach()
            if func == _DATA.__set__:
                raise export_failed(
                    "forward() assigns to a tensor's .data, which tracing cannot follow. "
                    "Use copy_(), or a new tensor."
                )
        return func(*args, **kwargs or {})

    def _swapped(self, value: Any) -> Any:
        if type(value) in (list, tuple):
            return type(value)(map(self._swapped, value))
        return self._stand_ins.get(id(value), value)


@contextmanager
def _watching_buffers(model: torch.nn.Module) -> Iterator[list[tuple[torch.Tensor, torch.Tensor]]]:
    """On exit, undoes assignments to buffers, and lists them as pairs of old and new tensors."""

    def buffers() -> dict[str, torch.Tensor]:
        return dict(model.named_buffers(remove_duplicate=False))

    assigned: list[tuple[torch.Tensor, torch.Tensor]] = []
    before = buffers()
    try:
        yield assigned
    finally:
        after = buffers()
        names = [name for name in before | after if before.get(name) is not after.get(name)]
        for name in names:
            path, _, attribute = name.rpartition(".")
            setattr(model.get_submodule(path), attribute, before.get(name))
    for name in names:
        old, new = before.get(name), after.get(name)
        shared = sum(buffer is old for buffer in before.values()) > 1
        if old is None or new is None or shared or (old.shape, old.dtype) != (new.shape, new.dtype):
            raise export_failed(
                f"forward() replaces the buffer model.{name}, which is shared or had another "
                "shape or type. Allocate it in its final form, and update it in place."
            )
        assigned.append((old, new))


def _functional(
    flat: _Flat, call: Signature, ops: Container[str], free: set[tuple[int, int]]
) -> ExportedProgram:
    # With AUTO, torch records what it has to assume of a size. A named Dim would fail instead.
    shapes = tuple(
        {dim: Dim.AUTO for i, dim in free if i == position} for position in range(len(call.layouts))
    )
    try:
        with _TRACING, torch.inference_mode(False), torch.no_grad(), warnings.catch_warnings():
            # torch warns about its own use of names that it has deprecated.
            warnings.filterwarnings("ignore", category=FutureWarning, module="copyreg|torch")
            # Its recurrent layers keep a list of their parameters, which is no state.
            warnings.filterwarnings("ignore", r"The tensor attributes?( \S+_flat_weights\S+)+ w")
            traced = torch.export.export(
                flat, call.examples(), dynamic_shapes=(shapes,) if free else None, strict=False
            )
            _keep_assertions(traced)
            if all(_is_ready(node, ops) for node in traced.graph.nodes):
                return traced
            # An op that the executor runs whole keeps the checks that its decomposition drops.
            table = torch.export.default_decompositions()
            for op in list(table.keys()):
                if internals.op_name(op) in ops:
                    table.pop(op)
            functional: ExportedProgram = traced.run_decompositions(table)
            return functional
    except Error:
        raise
    except Exception as error:
        name, cause = functions.name_of(flat.model), first_line(error)
        raise export_failed(
            f"torch.export could not trace {name}: {type(error).__name__}: "
            f"{cause}\nCheck that the model takes these arguments locally, and that no Python "
            "branch depends on a tensor's values. The traceback above shows the line."
        ) from error


def _is_ready(node: torch.fx.Node, ops: Container[str]) -> bool:
    """Whether the node needs no second trace. None of the executor's ops writes in place."""
    if node.op != "call_function":
        return node.op != "get_attr"
    return node.target is operator.getitem or internals.op_name(node.target) in ops


def _keep_assertions(traced: ExportedProgram) -> None:
    """Decomposition drops an assertion that has no message, as dead code."""
    for node in traced.graph.nodes:
        if node.target is internals.ASSERT.default:
            node.target, node.args = internals.ASSERT.msg, (*node.args, "an assertion failed")
    traced.graph_module.recompile()

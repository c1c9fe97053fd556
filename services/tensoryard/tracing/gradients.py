"""Gradients in a program.

The executor differentiates the forward graph, at one node of the op `GRAD`. So all that autograd
would treat specially must be explicit in that graph, or be refused here.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from tensoryard.api.executor.v1 import program_pb2 as pb
from tensoryard.errors import InvalidArgument, Reason
from tensoryard.program.graph import GRAD
from tensoryard.tracing import internals

_library = torch.library.Library("tensoryard", "FRAGMENT")
_library.define("grad(Tensor loss, Tensor[] tensors, str[] rematerialized) -> Tensor[]")
torch.library.register_fake(
    "tensoryard::grad", lambda _, tensors, __: [x.new_empty(x.shape) for x in tensors], lib=_library
)

_DETACHING = (torch.Tensor.detach, torch.detach, torch.Tensor.data.__get__)  # type: ignore[attr-defined]
_NUMBERS = (torch.Tensor.item, torch.Tensor.tolist, torch.Tensor.__float__)
_REFUSED: dict[object, str] = {
    torch.Tensor.register_hook: "registers a hook on a tensor. Use record= instead",
    torch.Tensor.detach_: "calls detach_(). Use detach()",
    torch.Tensor.backward: "calls backward() itself. Return the loss instead",
    # Export decomposes these into ops with another slope at a corner.
    **dict.fromkeys(
        (torch.xlogy, torch.Tensor.xlogy, torch.special.xlogy, torch.special.xlog1py),
        "needs the gradient of xlogy or xlog1py. Write it with log()",
    ),
    torch.nn.functional.multi_margin_loss: "uses multi_margin_loss. Write it with relu()",
    torch.autograd.grad: "calls torch.autograd.grad() itself. Return the loss instead",
}


@contextmanager
def tracking() -> Iterator[None]:
    """Turns autograd on during a trace, and marks with `detach` each place where it stops."""
    with _Stops(), torch.enable_grad():
        yield


def reached(loss: torch.Tensor, parameters: Mapping[str, torch.Tensor]) -> list[str]:
    """Those that autograd would give a gradient. An optimizer leaves the others alone."""
    leaves = {id(loss)}
    for node in _history(loss):
        if type(node).__name__.endswith("AutogradOpBackward"):
            raise unsupported("needs a gradient through torch.cond or a loop. Use torch.where")
        if internals.is_custom_backward(node):
            raise unsupported(
                f"uses the custom autograd function {type(node).__name__.removesuffix('Backward')}"
                ", whose backward() cannot travel. Write it with torch's ops and detach(), and "
                "use remat= in place of torch.utils.checkpoint"
            )
        leaves.add(id(getattr(node, "variable", None)))
    return [name for name, parameter in parameters.items() if id(parameter) in leaves]


def sources(tensor: torch.Tensor) -> list[torch.Tensor]:
    """The leaves to which autograd would pass a gradient of `tensor`."""
    if tensor.grad_fn is None:
        return [tensor] if tensor.requires_grad else []
    return [node.variable for node in _history(tensor) if hasattr(node, "variable")]


def _history(tensor: torch.Tensor) -> Iterator[Any]:
    seen, ahead = set[Any](), [tensor.grad_fn]
    while ahead:
        if (node := ahead.pop()) is not None and node not in seen:
            seen.add(node)
            yield node
            ahead += [following for following, _ in node.next_functions]


def grad(
    loss: torch.Tensor, tensors: Sequence[torch.Tensor], rematerialized: Sequence[str]
) -> list[torch.Tensor]:
    """Each of `tensors` is a parameter, or a `clone()` that stands for the value it copied."""
    return list(torch.ops.tensoryard.grad(loss, list(tensors), list(rematerialized)))


def aim(program: pb.Program) -> None:
    """Points the program's `GRAD` at the values behind the copies that `grad` was given."""
    copied = {n.name: n.args[0].tensor for n in program.nodes if n.op == "aten.clone.default"}
    for node in program.nodes:
        for item in node.args[1].list.items if node.op == GRAD else ():
            item.tensor.CopyFrom(copied.get(item.tensor.name, item.tensor))


def refuse_hooks(model: torch.nn.Module) -> None:
    for owners in (model.named_modules(prefix="model"), model.named_parameters(prefix="model")):
        for path, owner in owners:
            for hook in internals.backward_hooks(owner):
                raise InvalidArgument(
                    Reason.UNSUPPORTED_MODEL,
                    f"{path} has the backward hook {getattr(hook, '__name__', hook)}, which "
                    "cannot run on the executor. Remove it. To see gradients, use record=.",
                )


def unsupported(cause: str) -> InvalidArgument:
    return InvalidArgument(Reason.UNSUPPORTED_MODEL, f"The model or its loss {cause}.")


class _Stops(TorchFunctionMode):
    """The mode with which `tracking` writes a `detach` wherever autograd stops a gradient.

    It refuses a write to a detached tensor. Export takes `detach` for a view, and applies it again
    after a write, so the gradient would go to the tensor that this one was detached from.
    """

    def __init__(self) -> None:
        super().__init__()
        self._detached: dict[int, torch.Tensor] = {}  # by memory

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: object,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        if torch.compiler.is_dynamo_compiling():  # in `torch.cond`, which `reached` refuses
            return func(*args, **kwargs or {})
        if internals.is_grad_switch(func):
            # Export would wrap the region in a graph, which it then fails to decompose.
            with internals.untraced():
                return func(*args)
        leaves, structure = internals.flatten((args, kwargs or {}))
        given = [x for x in leaves if isinstance(x, torch.Tensor)]
        if func in _DETACHING:
            return self._detach(given[0])
        tracked = any(x.requires_grad for x in given)
        if tracked and (cause := _REFUSED.get(func)):
            raise unsupported(cause)
        stopped = tracked and (not torch.is_grad_enabled() or func in _NUMBERS)
        if stopped and getattr(func, "__name__", "") != "__get__":
            return self._call_detached(func, leaves, structure)
        result = self._call(func, args, kwargs or {}, given)
        lost = isinstance(result, torch.Tensor) and (stopped or not result.requires_grad)
        if not (tracked and lost and result.is_floating_point()):
            return result
        is_view = _memory(result) in map(_memory, given)
        return result if is_view else result.detach().clone()  # It may yet be written to.

    def _call_detached(self, func: Callable[..., Any], leaves: list[Any], structure: Any) -> Any:
        cut = [self._detach(x) if getattr(x, "requires_grad", False) else x for x in leaves]
        given = [x for x in cut if isinstance(x, torch.Tensor)]
        args, kwargs = internals.unflatten(cut, structure)
        result = self._call(func, args, kwargs, given)
        # An op that has nothing to do returns its argument, with its history.
        return next((old for old, new in zip(leaves, cut, strict=True) if new is result), result)

    def _call(
        self, func: Callable[..., Any], args: Any, kwargs: Any, given: list[torch.Tensor]
    ) -> Any:
        watched = [x for x in given if not x.requires_grad and _memory(x) in self._detached]
        versions = [internals.version(x) for x in watched]
        result = func(*args, **kwargs)
        for x, version in zip(watched, versions, strict=True):
            if version == internals.version(x):
                continue
            name = getattr(func, "__name__", func)
            if self._detached[_memory(x)].requires_grad:
                raise unsupported(
                    f"changes a tensor that has a gradient behind autograd's back, with {name} "
                    "after .data, detach() or no_grad(). Compute a new tensor instead, as in "
                    "x + (f(x) - x).detach()"
                )
            if x.requires_grad:
                raise unsupported(
                    f"writes a value that has a gradient into a tensor from .data or detach(), "
                    f"with {name}. Either detach() the value, or write into a clone()"
                )
        return result

    def _detach(self, tensor: torch.Tensor) -> torch.Tensor:
        if tensor.requires_grad or _memory(tensor) not in self._detached:
            self._detached[_memory(tensor)] = tensor
        return tensor.detach()


def _memory(tensor: torch.Tensor) -> int:
    if internals.is_wrapped(tensor):
        raise unsupported("uses torch.vmap or torch.func. Write it with a batch dimension")
    return internals.memory(tensor)

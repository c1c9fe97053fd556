"""A cheap record of a module's state, to notice that a loaded program has gone stale."""

import ctypes
import itertools
import sys
from collections import deque
from collections.abc import Iterator
from types import BuiltinFunctionType, FunctionType, MethodType
from typing import Any

import torch

from tensoryard.program import tensors
from tensoryard.tracing import internals
from tensoryard.tracing.functions import Function, settings
from tensoryard.tracing.refusals import export_failed
from tensoryard.tracing.signature import is_plain

Fingerprint = dict[str, object]

_SAMPLED_BYTES = 64
_SAMPLED_ELEMENTS = 4096  # of a container or a numpy array, which have no version
CONTAINERS = (list, tuple, dict, set, deque)
_FUNCTIONS = (FunctionType, MethodType, BuiltinFunctionType)
_WATCHED = (torch.Tensor, *CONTAINERS, *_FUNCTIONS)


def take(model: torch.nn.Module) -> Fingerprint:
    """Records each submodule's class, tensors and plain attributes, `training` among them.

    Raises if the model has hooks, which would run once, while tracing, and never again.
    """
    fingerprint: Fingerprint = {}
    for path, module in model.named_modules(prefix="model", remove_duplicate=False):
        fingerprint[path] = type(module)
        for name, value in _state(module):
            fingerprint[f"{path}.{name}"] = stamp(value)
        _refuse_hooks(path, module)
    if isinstance(model, Function):
        fingerprint |= {name: stamp(value) for name, value in settings(model.function)}
    return fingerprint


def changes(before: Fingerprint, after: Fingerprint) -> list[str]:
    """The names of what differs."""
    if before == after:
        return []
    return [name for name in before | after if before.get(name) != after.get(name)]


def _state(module: torch.nn.Module) -> Iterator[tuple[str, object]]:
    yield from internals.own_tensors(module)
    for name, value in internals.own_attributes(module):
        if name.startswith("_"):
            # Libraries keep their own books in private flags and containers.
            if isinstance(value, torch.Tensor) or type(value) in (int, float):
                yield name, value
        elif is_plain(value) or isinstance(value, _WATCHED) or is_numpy(value):
            yield name, value


def is_numpy(value: object) -> bool:
    numpy = sys.modules.get("numpy")
    return numpy is not None and isinstance(value, (numpy.ndarray, numpy.generic))


def stamp(value: Any) -> object:
    if isinstance(value, torch.Tensor):
        return _tensor_stamp(value)
    if is_plain(value):
        return repr(value)
    if isinstance(value, CONTAINERS):
        items = value.items() if isinstance(value, dict) else value
        return len(value), *map(stamp, itertools.islice(items, _SAMPLED_ELEMENTS))
    if isinstance(value, _FUNCTIONS):
        return getattr(value, "__code__", value.__name__)
    if is_numpy(value):
        sample = value.flat[:: value.size // _SAMPLED_ELEMENTS | 1]
        return value.shape, value.dtype, sample.tobytes()
    return type(value)


def _tensor_stamp(value: torch.Tensor) -> object:
    if torch.nn.parameter.is_lazy(value):
        raise export_failed(
            "The model has lazy parameters with no values yet. Call it once locally first."
        )
    if tensors.obstacle(value):
        return id(value)
    tensors.check_readable(value)
    address, size, sample = value.data_ptr(), value.nbytes, b""
    # Writes through `.data`, and some fused kernels, leave the version as it was.
    if size and value.is_cpu and value.is_contiguous():
        memory = memoryview((ctypes.c_ubyte * size).from_address(address)).cast("B")
        sample = memory[:: size // _SAMPLED_BYTES | 1].tobytes()
    return address, value.shape, value.stride(), value.dtype, internals.version(value), sample


def _refuse_hooks(path: str, module: torch.nn.Module) -> None:
    for hook in internals.forward_hooks(module):
        # transformers collects hidden states by hooks, and returns them, so tracing sees it all.
        if not (getattr(hook, "__module__", None) or "").startswith("transformers."):
            name = getattr(hook, "__name__", type(hook).__name__)
            raise export_failed(
                f"{path} has the forward hook {name}, which cannot run on the executor. "
                "Remove it, or move its work into forward(). To see values, use record=."
            )

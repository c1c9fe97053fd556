"""What a paused tensor does in place of touching its memory.

For the length of a pause its class is a subclass of its own, whose `__torch_function__` sorts each
call: describing and viewing go on, copying to the host reads the backup, and the rest waits.
"""

import copy
import functools
import re
import sys
import threading
import traceback
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch

from tensoryard.memory import torch_internals
from tensoryard.memory.pausing.guard import paused

# These touch no contents.
_DESCRIBING = re.compile(
    r"__(get|set|delete|len|hash|dir)__|_?is_(?!nonzero|all|any)\w+|new_(empty|zeros|ones|full)\w*|\w+_like|sym_\w+"
    r"|register_\w+|size|stride|dim|dim_order|ndimension|numel|nelement|element_size"
    r"|storage_offset|get_device|has_names|requires_grad_|retain_grad|detach_|data_ptr|result_type"
    r"|view|view_as|view_as_real|view_as_complex|as_strided|expand|expand_as|narrow|select|t"
    r"|transpose|permute|squeeze|unsqueeze|unflatten|split|chunk|unbind|diagonal"
    r"|_has_compatible_shallow_copy_type"
)
# These give a view or a copy, and change nothing. Saving starts with one of them.
_READING = re.compile(
    r"detach|untyped_storage|storage|_typed_storage|__reduce_ex__|__getitem__|reshape|flatten"
    r"|contiguous|to|type|float|half|bfloat16|resolve_conj|resolve_neg"
)
# These always copy, which on a GPU would take its memory back.
_COPYING = re.compile(r"clone|__deepcopy__")
# These give the contents to the host. So do `to` and `copy_`, if that is where they lead.
_FETCHING = re.compile(r"cpu|item|tolist|__(float|int|bool|index)__")
_EXPORTING = re.compile(r"numpy|__array__")
# These ask for a tensor's address in order to launch a kernel on it.
_LAUNCHERS = ("triton", "torch._inductor")

_WAIT = object()

LOCK = threading.RLock()  # held while tensors and storages become paused or cease to be
_originals: dict[type, type[torch.Tensor]] = {}  # by guarded class
_tensors: weakref.WeakValueDictionary[int, torch.Tensor] = weakref.WeakValueDictionary()


def guard(tree: object) -> None:
    """Guards those of the tensors in `tree` that are paused."""
    with LOCK, torch_internals.plain_tensors():
        for tensor in tensors_in(tree):
            if type(tensor) not in _originals and _paused_storages(tensor):
                _tensors[id(tensor)] = tensor
                tensor.__class__ = _guarded_class(type(tensor))


def unguard_resumed() -> None:
    with LOCK, torch_internals.plain_tensors():
        for tensor in list(_tensors.values()):
            _unguard_if_resumed(tensor)


def tensors_in(tree: object) -> Iterator[torch.Tensor]:
    """With those that a wrapper holds, as a DTensor does its shard."""
    if isinstance(tree, torch.Tensor):
        yield tree
        yield from tensors_in(torch_internals.inner_tensors(tree))
    elif isinstance(tree, list | tuple | dict):
        for item in tree.values() if isinstance(tree, dict) else tree:
            yield from tensors_in(item)


def _paused_storages(tree: object) -> list[torch.UntypedStorage]:
    storages = map(torch_internals.storage_of, tensors_in(tree))
    return [storage for storage in storages if storage is not None and storage in paused.STORAGES]


def _unguard_if_resumed(tensor: torch.Tensor) -> None:
    if type(tensor) in _originals and not _paused_storages(tensor):
        tensor.__class__ = _originals[type(tensor)]
        _tensors.pop(id(tensor), None)


@functools.cache
def _guarded_class(original: type[torch.Tensor]) -> Any:
    def handle(_: type, func: Any, __: object, args: Any = (), kwargs: Any = None) -> Any:
        return _handle(original, func, args, kwargs or {})

    members = {
        "__slots__": (),
        "__module__": original.__module__,
        "__new__": lambda _, *args, **kwargs: original(*args, **kwargs),
        "__torch_function__": classmethod(torch_internals.never_compiled(handle)),
    }
    metaclass: Any = type(original)
    guarded = metaclass(original.__name__, (original,), members)
    del guarded.__slots__  # Code that copies a tensor slot by slot must find the original's.
    _originals[guarded] = original
    return guarded


def _handle(original: Any, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    def call(*args: Any) -> Any:
        return original.__torch_function__(func, (original,), args, kwargs)

    name = getattr(func, "__name__", "").partition(".")[0]
    with torch_internals.plain_tensors():
        storages = _paused_storages([args, kwargs])
        entries = [entry for storage in storages if (entry := paused.STORAGES.get(storage))]
    if entries and all(entry.is_ours_to_reload for entry in entries):
        return call(*args)
    if entries and name == "__format__" and args[0].dim() == 0:
        return format(args[0].item(), args[1])
    if entries and name in ("__repr__", "__format__"):
        return f"tensor(paused in {entries[0].tag.name!r}, size={tuple(args[0].shape)})"
    if entries and (result := _without_memory(name, call, args, kwargs, storages)) is not _WAIT:
        guard(result)
        return result
    for storage in storages:
        paused.wait_for(storage)
    with LOCK, torch_internals.plain_tensors():
        for tensor in tensors_in([args, kwargs]):
            _unguard_if_resumed(tensor)
    return func(*args, **kwargs) if entries else call(*args)


def _without_memory(
    name: str,
    call: Callable[..., Any],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    storages: list[torch.UntypedStorage],
) -> Any:
    """The call's result, or `_WAIT`. Paused host memory can be read where it is."""
    on_host = all(storage.device.type == "cpu" for storage in storages)
    if name == "data_ptr" and not on_host:
        with torch_internals.plain_tensors():
            offset = args[0].storage_offset() * args[0].element_size()
            start = torch_internals.address(args[0].untyped_storage())
        return _WAIT if _is_launching() else start and start + offset
    if _DESCRIBING.fullmatch(name) and "out" not in kwargs:
        return call(*args)
    source = _fetched_argument(name, args, kwargs)
    allowed = [_READING, _COPYING, _EXPORTING] if on_host else [_READING]
    if source is None and not any(names.fullmatch(name) for names in allowed):
        return _WAIT
    for storage in storages:
        paused.make_readable(storage)
    with torch_internals.plain_tensors():
        if name == "__deepcopy__":
            return _deep_copy(*args)
        if source is not None and not on_host:
            args = (*args[:source], _fetch(args[source]), *args[source + 1 :])
    try:
        result = call(*args)
    except RuntimeError as error:
        if torch_internals.LOCKED not in str(error):
            raise
        return _WAIT  # It was a copy on the GPU.
    if name == "__reduce_ex__":
        return torch_internals.simplest_reduction(_with_original_types(result))
    return result


def _fetched_argument(name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> int | None:
    """The position of the tensor whose contents the call copies to the host, if it does."""
    with torch_internals.plain_tensors():
        if name == "copy_" and len(args) > 1:
            return 1 if args[0].is_cpu and not _paused_storages(args[0]) else None
        if name == "to":
            empty = torch.empty(0, device=args[0].device)
            return 0 if empty.to(*args[1:], **kwargs).is_cpu else None
    return 0 if _FETCHING.fullmatch(name) else None


def _fetch(tensor: torch.Tensor) -> Any:
    if torch_internals.inner_tensors(tensor):
        return torch_internals.rewrap(_originals.get(type(tensor), type(tensor)), tensor, _fetch)
    return paused.ToHost.apply(tensor) if _paused_storages(tensor) else tensor.cpu()  # type: ignore[no-untyped-call]


def _deep_copy(tensor: torch.Tensor, memo: dict[int, Any]) -> Any:
    """Torch's own insists that the copy has the class of the tensor."""
    if torch_internals.inner_tensors(tensor) or not tensor.is_leaf:
        return _WAIT
    alias = tensor.detach().as_subclass(_originals.get(type(tensor), type(tensor)))
    alias.requires_grad_(tensor.requires_grad).__dict__.update(tensor.__dict__)
    if tensor.grad is not None:
        alias.grad = tensor.grad.detach()
    return copy.deepcopy(alias, memo)


def _with_original_types(value: Any) -> Any:
    """A pickle must not name a guarded class."""
    if type(value) is tuple:
        return tuple(map(_with_original_types, value))
    return _originals.get(value, value) if isinstance(value, type) else value


def _is_launching() -> bool:
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
    return any(frame.f_globals.get("__name__", "").startswith(_LAUNCHERS) for frame in frames)

"""Moves existing tensors into a tag. Each keeps its storage, which gets other memory."""

import ctypes
import dataclasses
import functools
import warnings
import weakref
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, ValuesView
from dataclasses import dataclass, field

import torch

from tensoryard import host
from tensoryard.errors import InvalidArgument, Reason
from tensoryard.memory import native, torch_cache, torch_internals
from tensoryard.memory.pausing.gate import AllocationLease
from tensoryard.memory.tags import regions, reloading
from tensoryard.memory.workload import WORKLOAD, Part
from tensoryard.sizes import format_size

_SCALARS = (str, bytes, int, float, complex, type(None), torch.dtype, torch.device)

# Storages whose addresses DLPack has given to another library. `tensoryard run` fills it.
EXPORTED: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()
# The part that gets each optimizer's future state.
_optimizer_parts: weakref.WeakKeyDictionary[torch.optim.Optimizer, Part] = (
    weakref.WeakKeyDictionary()
)


@dataclass(eq=False)
class _FoundStorage:
    """A storage that `adopt` is to move, and the tensors on it that it found."""

    storage: torch.UntypedStorage
    tensors: dict[int, torch.Tensor] = field(default_factory=dict)

    @property
    def part(self) -> str | None:
        return native.part_of(torch_internals.address(self.storage))


def adopt(tree: object, part: Part) -> None:
    if isinstance(tree, Iterator | ValuesView):  # such as model.parameters()
        tree = list(tree)
    found = list(walk(tree))
    if not found and not isinstance(tree, torch.nn.Module | Mapping | list | tuple):
        raise _refusal(
            f"Found no tensors in this {type(tree).__name__}. Give a tensor, a module, an "
            "optimizer, or lists, dicts and dataclasses of them."
        )
    tensors = [item for item in found if isinstance(item, torch.Tensor)]
    if problem := next(filter(None, map(_problem, tensors)), None):
        raise _refusal(f"Cannot adopt a tensor that {problem}. Leave it out.")
    kept = _beyond_reloading(tree) if part.backup == "none" else set()
    if skipped := _move_all(_blocks(tensors), part, kept):
        warnings.warn(
            f"{format_size(skipped)} of tensors were not adopted, and will not be paused: they are "
            "pinned, or share their memory with something such as a NumPy array. To pause them, "
            "adopt clones in their place.",
            stacklevel=3,
        )
    for optimizer in (item for item in found if isinstance(item, torch.optim.Optimizer)):
        _follow(optimizer, part)


def adopt_cpu_quietly(tree: object, part: Part) -> None:
    """Takes the untagged CPU tensors that can move without any side effect, and counts the rest."""
    tensors = [x for x in walk(tree) if isinstance(x, torch.Tensor) and x.is_cpu]
    _move_all([block for block in _blocks(tensors) if not block.part], part)


def walk(node: object, into_modules: bool = True, seen: set[int] | None = None) -> Iterator[object]:
    """The tensors and optimizers in a tree, and the modules if it does not go into them."""
    seen = set() if seen is None else seen
    if isinstance(node, _SCALARS) or id(node) in seen:
        return
    seen.add(id(node))
    children: list[object] = []
    if isinstance(node, torch.Tensor):
        yield node
        children = [node.grad] if node.is_leaf else []
    elif isinstance(node, torch.nn.Module) and not into_modules:
        yield node
    elif isinstance(node, torch.nn.Module):
        # vars() has plain tensor attributes too. A scripted module keeps its tensors elsewhere.
        children = [*node.parameters(False), *node.buffers(False), *node.children()]
        children += vars(node).values()
    elif isinstance(node, torch.optim.Optimizer):
        yield node
        children = list(node.state.values())
    elif isinstance(node, Mapping):
        children = list(node.values())
    elif isinstance(node, list | tuple | set | frozenset):
        children = list(node)
    elif dataclasses.is_dataclass(node) and not isinstance(node, type):
        children = [getattr(node, each.name, None) for each in dataclasses.fields(node)]
    for child in children:
        yield from walk(child, into_modules, seen)


def _beyond_reloading(tree: object) -> set[torch.UntypedStorage]:
    """The storages of the tree's modules that hold anything which their state dicts do not."""
    kept = set()
    for module in walk(tree, into_modules=False):
        if isinstance(module, torch.nn.Module):
            weights = {id(weight): weight for weight in reloading.restorable(module)}
            tensors = [x for x in walk(module) if isinstance(x, torch.Tensor)]
            kept |= {x.untyped_storage() for x in tensors if id(x) not in weights}
    return kept


def _blocks(tensors: list[torch.Tensor]) -> list[_FoundStorage]:
    """Groups by storage the tensors that have memory."""
    blocks: dict[torch.UntypedStorage, _FoundStorage] = {}
    with torch_internals.plain_tensors():
        for tensor in tensors:
            storage = torch_internals.storage_of(tensor)
            if storage is not None and torch_internals.address(storage) and storage.nbytes():
                block = blocks.setdefault(storage, _FoundStorage(storage))
                for user in (tensor, torch_internals.view_base(tensor)):
                    if user is not None and torch_internals.storage_of(user) is storage:
                        block.tensors[id(user)] = user
    return list(blocks.values())


def _problem(tensor: torch.Tensor) -> str | None:
    if torch.nn.parameter.is_lazy(tensor):
        return "is not initialized yet (run the module once first)"
    if tensor.device.type not in ("cpu", "cuda"):
        return f"is on the {tensor.device.type} device"
    if tensor.layout != torch.strided or tensor.is_nested:
        return "is sparse or nested"
    if type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        return f"is a {type(tensor).__name__} (adopt the plain tensors inside it)"
    with torch_internals.plain_tensors():
        if torch_internals.storage_of(tensor) is None:
            return "has no memory of its own, as inside torch.vmap"
    if tensor.is_cpu and tensor.is_shared():
        return "is in shared memory, where other processes use it"
    return None


def _can_move(block: _FoundStorage, mapped_files: Callable[[], list[range]]) -> bool:
    """Whether torch alone knows the storage's address, and nothing is special about its memory."""
    storage = block.storage
    if storage in EXPORTED or any(map(_problem, block.tensors.values())):
        return False
    address = torch_internals.address(storage)
    if block.part or torch_internals.owns_memory(storage):
        # Tensor.numpy() fixes a storage's size, and its array holds a tensor and the raw address.
        is_own = storage.is_cuda or not storage.is_shared()
        has_others = torch_internals.storage_users(storage) > len(block.tensors)
        return is_own and (storage.resizable() or not has_others)
    # What is left to take is a checkpoint that was loaded by mapping its file.
    return not torch_internals.wraps_buffer(storage) and any(address in f for f in mapped_files())


def _move_all(
    blocks: list[_FoundStorage], part: Part, kept: Collection[torch.UntypedStorage] = ()
) -> int:
    """Those in `kept` get the default backup. Returns the bytes that had to stay where they are."""
    tag, files = WORKLOAD.tags[part.tag], functools.cache(host.privately_mapped_files)
    sources = [native.tag_of_part(source) for block in blocks if (source := block.part)]
    moves, skipped = defaultdict(list), 0
    with AllocationLease(WORKLOAD.gate, frozenset([part.tag, *sources]), None, None):
        for block in blocks:
            storage = block.storage
            target = WORKLOAD.define(part.tag, None, None) if storage in kept else part
            if block.part == target.name:
                continue
            if _can_move(block, files):
                moves[target, storage.device].append(storage)
                tag.skipped.pop(storage, None)
            else:
                tag.skipped[storage] = storage.nbytes()
                skipped += storage.nbytes()
        for (target, device), storages in moves.items():
            if target.backup == "none":
                reloading.DISCARDABLE.update(storages)
            if device.type == "cpu":
                for storage in storages:
                    _move(storage, _host_buffer(target, storage.nbytes()))
            else:
                _move_on_gpu(storages, target, device)
    if moves or skipped:
        WORKLOAD.on_change()
    return skipped


def _move_on_gpu(storages: list[torch.UntypedStorage], part: Part, device: torch.device) -> None:
    torch.cuda.synchronize(device)  # Other streams may still be writing.
    for storage in storages:
        size = storage.nbytes()
        try:
            with regions.region(part, device):
                buffer = torch.empty(size, dtype=torch.uint8, device=device)
        except torch.OutOfMemoryError:
            # What has moved so far sits in torch's cache, which it cannot empty inside a region.
            torch_cache.empty()
            with regions.region(part, device):
                buffer = torch.empty(size, dtype=torch.uint8, device=device)
        _move(storage, buffer)
        del buffer
    torch.cuda.synchronize(device)
    torch_cache.empty()


def _host_buffer(part: Part, size: int) -> torch.Tensor:
    address = native.allocate(part.name, native.HOST, size)
    memory = (ctypes.c_char * size).from_address(address)
    weakref.finalize(memory, native.free, address).atexit = False
    return torch.frombuffer(memory, dtype=torch.uint8)


def _move(storage: torch.UntypedStorage, buffer: torch.Tensor) -> None:
    fresh = buffer.untyped_storage()
    fresh.copy_(storage)
    torch_internals.swap_memory(storage, fresh)


def _follow(optimizer: torch.optim.Optimizer, part: Part) -> None:
    """An optimizer makes its state at the first step, and replaces it on load_state_dict."""
    if optimizer not in _optimizer_parts:
        adopted = len(optimizer.state)

        def adopt_state(optimizer: torch.optim.Optimizer) -> None:
            nonlocal adopted
            adopted = len(optimizer.state)
            tensors = [x for x in walk(optimizer) if isinstance(x, torch.Tensor)]
            _move_all(_blocks(tensors), _optimizer_parts[optimizer])

        def after_step(optimizer: torch.optim.Optimizer, *_: object) -> None:
            if len(optimizer.state) != adopted:
                adopt_state(optimizer)

        optimizer.register_step_post_hook(after_step)
        optimizer.register_load_state_dict_post_hook(adopt_state)
    _optimizer_parts[optimizer] = part


def _refusal(message: str) -> InvalidArgument:
    return InvalidArgument(Reason.CANNOT_ADOPT, message)

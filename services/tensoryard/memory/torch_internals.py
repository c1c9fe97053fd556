"""Every private torch name that this package uses. Torch is imported by the caller."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import torch


def can_swap_storage() -> bool:
    """False on torch 2.11."""
    import torch

    return hasattr(torch.UntypedStorage, "_swap_data_ptr_")


def swap_storage(first: "torch.UntypedStorage", second: "torch.UntypedStorage") -> None:
    """Exchanges the memory under two storages, so that every view of one follows."""
    first._swap_data_ptr_(second)  # type: ignore[attr-defined]


def storage_id(storage: "torch.UntypedStorage") -> int:
    return int(storage._cdata)


def storage_users(storage: "torch.UntypedStorage") -> int:
    """The number of tensors on `storage`."""
    import torch

    return int(torch._C._storage_Use_Count(storage._cdata)) - 1  # less its Python object


def view_base(tensor: "torch.Tensor") -> "torch.Tensor | None":
    return tensor._base


def version(tensor: "torch.Tensor") -> int:
    """Goes up with every in-place change that autograd can see."""
    return 0 if tensor.is_inference() else int(tensor._version)


def in_backward() -> bool:
    import torch

    return bool(torch._C._current_graph_task_id() != -1)


def is_module_call(code: object) -> bool:
    """Whether `code` is that of the frame which runs a module's hooks and its forward."""
    import torch

    return code is torch.nn.Module._call_impl.__code__


def has_storage(tensor: "torch.Tensor") -> bool:
    """Those inside `torch.vmap` and `torch.func.grad` have none."""
    import torch

    return torch._C._has_storage(tensor)


def release_pool(pool: "torch.cuda.MemPool", device: int) -> None:
    """Drops the pool's own hold on its segments, as its destructor would."""
    import torch

    torch._C._cuda_releasePool(device, pool.id)

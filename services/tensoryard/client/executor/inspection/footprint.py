"""How many elements and bytes some tensors hold, with shared memory counted once."""

from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

import torch

from tensoryard.program import tensors


class Footprint(NamedTuple):
    """The size of some tensors, as an `Analysis` reports it."""

    elements: int
    size_bytes: int


def footprint(held: Iterable[torch.Tensor]) -> Footprint:
    views = defaultdict(list)
    for tensor in {id(tensor): tensor for tensor in held if tensor.numel()}.values():
        dense = tensors.obstacle(tensor) is None
        key = (dense and tensors.storage(tensor)) or id(tensor)
        views[key, tensor.element_size()].append(tensor)
    counts = [(_distinct(group), size) for (_, size), group in views.items()]
    return Footprint(sum(n for n, _ in counts), sum(n * size for n, size in counts))


def _distinct(views: list[torch.Tensor]) -> int:
    """The elements of one storage that its views reach."""
    if len(views) == 1:
        return views[0].numel()
    covered = reach = 0
    for view in sorted(views, key=lambda view: int(view.storage_offset())):
        start = int(view.storage_offset())
        steps = zip(view.shape, view.stride(), strict=True)
        end = start + 1 + sum((size - 1) * stride for size, stride in steps)
        covered += max(end - max(start, reach), 0)
        reach = max(reach, end)
    return min(covered, sum(view.numel() for view in views))  # A view may skip elements.

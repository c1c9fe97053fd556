"""A call's arguments, some of which may already be on the executor."""

from typing import Any

import torch

from tensoryard.client.executor.remote_tensor import RemoteTensor
from tensoryard.errors import InvalidArgument, Reason
from tensoryard.tracing import internals
from tensoryard.tracing.signature import Signature


def split(
    args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[Signature, list[torch.Tensor], dict[int, RemoteTensor]]:
    """A call's signature and tensors, and the `RemoteTensor` behind each stand-in's id."""
    blanks: dict[RemoteTensor, torch.Tensor] = {}
    if not all(type(value) is torch.Tensor for value in (*args, *kwargs.values())):
        substituted = _with_stand_ins((args, kwargs), blanks)
        args, kwargs = substituted if blanks else (args, kwargs)
    signature, found = Signature.of(args, kwargs)
    behind = {id(blank): remote for remote, blank in blanks.items()}
    if behind and not behind.keys() <= set(map(id, found)):
        raise InvalidArgument(
            Reason.BAD_REQUEST,
            "A RemoteTensor is inside a container that copies its tensors. Pass its .cpu().",
        )
    return signature, found, behind


def check_seed(seed: object) -> None:
    if seed is not None and not (isinstance(seed, int) and 0 <= seed < 2**64):
        raise InvalidArgument(
            Reason.BAD_REQUEST, f"The seed is {seed!r}. Give an int from 0 to 2**64 - 1."
        )


def _with_stand_ins(value: object, blanks: dict[RemoteTensor, torch.Tensor]) -> Any:
    """A copy of a nested value, with a blank tensor for each `RemoteTensor`."""
    leaves, structure = internals.flatten(value)
    for position, leaf in enumerate(leaves):
        if isinstance(leaf, RemoteTensor):
            # Its memory is never touched, so it is never really allocated.
            blank = torch.empty(leaf.shape, dtype=leaf.dtype, device="cpu")
            leaves[position] = blanks.setdefault(leaf, blank)
        elif internals.is_cache(leaf):
            leaves[position] = object.__new__(type(leaf))
            vars(leaves[position]).update(_with_stand_ins(vars(leaf), blanks))
    return internals.unflatten(leaves, structure)

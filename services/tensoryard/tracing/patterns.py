"""Choosing parameters and submodules by name."""

import difflib
from collections.abc import Collection
from fnmatch import fnmatchcase
from typing import TYPE_CHECKING

from tensoryard.tracing.refusals import bad_request

if TYPE_CHECKING:
    import torch


def named_tensors(model: "torch.nn.Module", prefix: str = "model") -> dict[str, "torch.Tensor"]:
    """Every parameter and buffer, under each of its names. Programs and trainers use the prefix."""
    named: dict[str, torch.Tensor] = dict(model.named_parameters(prefix, remove_duplicate=False))
    return named | dict(model.named_buffers(prefix, remove_duplicate=False))


def matching(pattern: str, names: Collection[str], what: str, inside: bool = False) -> list[str]:
    """The names that a shell-style pattern matches, and if asked, those `inside` such a module.

    A pattern that matches nothing is a mistake, and raises.
    """
    if not isinstance(pattern, str):
        raise bad_request(f"{pattern!r} is no pattern. Give a str.")
    patterns = (pattern, f"{pattern}.*") if inside else (pattern,)
    if found := [name for name in names if any(fnmatchcase(name, p) for p in patterns)]:
        return found
    near = difflib.get_close_matches(pattern, names, cutoff=0)
    raise bad_request(f"The pattern {pattern!r} matches no {what}. The nearest names are {near}.")

"""Holds the executor's results to eager PyTorch's."""

import math
from collections.abc import Mapping

import torch

from tensoryard.check.results import Fault

# On a CPU, the checks' right results are off by up to about a fifth of these.
TOLERANCES = {torch.float32: 1e-3, torch.float16: 1e-2, torch.bfloat16: 5e-2}


def compare(
    actual: Mapping[str, torch.Tensor], expected: Mapping[str, torch.Tensor], dtype: torch.dtype
) -> str:
    """Says how near `actual` is, or raises if that is too far for arithmetic in `dtype`."""
    errors = {name: _error(name, actual[name], value) for name, value in expected.items()}
    worst = max(errors, key=errors.__getitem__)
    if errors[worst] > TOLERANCES[dtype]:
        raise Fault(
            f"Wrong {worst}: off eager's by {errors[worst]:.1e}, where {TOLERANCES[dtype]:.0e} is "
            "allowed."
        )
    return f"within {errors[worst]:.0e} of eager"


def _error(name: str, actual: torch.Tensor, expected: torch.Tensor) -> float:
    """The largest element shows one wrong value, and the norm many small ones."""
    if actual.shape != expected.shape:
        raise Fault(f"Wrong {name}: of shape {list(actual.shape)}, not {list(expected.shape)}.")
    actual, expected = actual.detach().double(), expected.detach().double()
    norm = torch.linalg.vector_norm
    error = torch.stack([norm(actual - expected, p) / norm(expected, p) for p in (2, math.inf)])
    return math.inf if error.isnan().any() else float(error.max())

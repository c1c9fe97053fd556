"""The allow-list: every op that a program may use, and how it becomes JAX.

Each module holds one family. It `borrow`s torchax's lowering where that agrees with eager
PyTorch, and has its own where torchax's is missing or differs. An op enters only with a case in
tests/executor/op_cases.py, which a test enforces.
"""

from tensoryard.executor.lowerings import (  # noqa: F401 (each registers its ops)
    attention,
    control,
    factorizations,
    indexing,
    linear,
    losses,
    normalization,
    pointwise,
    pooling,
    random,
    reductions,
    resampling,
    shapes,
    special,
    spectral,
    statistics,
)
from tensoryard.executor.lowerings.registry import LOWERINGS

__all__ = ["LOWERINGS"]

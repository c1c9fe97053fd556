"""Every private torch and torchax name that the executor uses, and torchax's import."""

import importlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch

# torchax 0.0.13 names these at import. Newer torch has dropped them, and nothing here runs them.
_DROPPED_OVERLOADS = {
    "all": ("dimname", "dimname_out"),
    "index_add": ("dimname",),
    "index_copy": ("dimname",),
    "index_copy_": ("dimname",),
    "index_fill": ("Dimname_Scalar", "Dimname_Tensor"),
    "index_fill_": ("Dimname_Scalar", "Dimname_Tensor"),
    "norm": ("names_ScalarOpt_dim", "names_ScalarOpt_dim_dtype", "names_dtype_out", "names_out"),
    "prod": ("dim_Dimname",),
    "std": ("correction_names", "correction_names_out", "names_dim", "names_out"),
    "std_mean": ("correction_names", "names_dim"),
    "unbind": ("Dimname",),
}
_DROPPED_OPS = ("cholesky", "qr")


@dataclass(frozen=True)
class Parameter:
    """One parameter in an op's schema. `kind` is its type, such as "Optional[List[int]]"."""

    name: str
    kind: str
    keyword_only: bool
    required: bool
    default: object


def parameters(op: str) -> tuple[Parameter, ...]:
    """The schema of an op. The name must be from our own tables, never from the network."""
    return tuple(
        Parameter(p.name, str(p.type), p.kwarg_only, not p.has_default_value(), p.default_value)
        for p in _overload(op)._schema.arguments
    )


def torchax_function(op: str) -> Callable[..., Any]:
    """torchax's lowering of an op, as a function of JAX arrays."""
    overload = _overload(op)
    entry = _REGISTRY.get(overload) or _REGISTRY[overload.overloadpacket]
    assert entry.is_jax_function, op
    assert not entry.needs_env, op
    function: Callable[..., Any] = entry.func
    return function


def _overload(op: str) -> Any:
    _, name, overload = op.split(".")
    return getattr(getattr(torch.ops.aten, name), overload)


@contextmanager
def placeholders() -> Iterator[None]:
    """Lets torchax's modules be imported."""
    aten = torch.ops.aten
    wanted = [(aten, name) for name in _DROPPED_OPS] + [
        (getattr(aten, name), overload)
        for name, overloads in _DROPPED_OVERLOADS.items()
        for overload in overloads
    ]
    with ExitStack() as stack:
        for owner, name in wanted:
            if not hasattr(owner, name):
                setattr(owner, name, object())
                stack.callback(delattr, owner, name)
        yield


with placeholders():
    importlib.import_module("torchax.ops.jaten")
_REGISTRY = importlib.import_module("torchax.ops.ops_registry").all_aten_ops

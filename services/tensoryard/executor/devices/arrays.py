"""JAX arrays to and from the wire's bytes."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from tensoryard.api.executor.v1.program_pb2 import TensorSpec
from tensoryard.errors import InvalidArgument, Reason
from tensoryard.program import tensors

_ALIGNMENT = 64

DTYPES: dict[int, np.dtype[Any]] = {
    number: jnp.dtype(str(dtype).removeprefix("torch.")) for number, dtype in tensors.DTYPES.items()
}


def abstract(spec: TensorSpec, sharding: Any = None) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(tuple(spec.shape), DTYPES[spec.dtype], sharding=sharding)


def host_buffer(size: int) -> memoryview:
    """Memory that XLA's CPU backend uses in place, where it would copy an unaligned buffer."""
    spare = np.empty(size + _ALIGNMENT, np.uint8)
    start = -spare.ctypes.data % _ALIGNMENT
    return spare[start : start + size].data


def check_size(spec: TensorSpec, size: int, owner: str) -> None:
    if size != tensors.size_bytes(spec):
        raise InvalidArgument(
            Reason.BAD_REQUEST,
            f"{owner} has {size} bytes, and {tensors.describe(spec)} takes "
            f"{tensors.size_bytes(spec)}. Send every element, with no padding.",
        )


def from_bytes(spec: TensorSpec, data: Any) -> np.ndarray[Any, Any]:
    """`data` is a buffer of the right size, which nothing may change afterwards."""
    host = np.frombuffer(data, DTYPES[spec.dtype])
    if host.dtype == np.bool_:
        host = host.view(np.uint8) != 0  # XLA assumes that each byte is 0 or 1.
    return host.reshape(spec.shape[:])


def to_bytes(array: Any) -> memoryview:
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8).data

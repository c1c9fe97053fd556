"""A call's tensors on their way in and out: as data in its messages, or behind handles."""

from collections.abc import Collection, Iterator, Sequence
from typing import Any

import jax
import numpy as np

from tensoryard.api.executor.v1.program_pb2 import Tensor, TensorSpec
from tensoryard.executor.devices import arrays
from tensoryard.executor.state.sessions import Session, Sessions
from tensoryard.program import tensors, validate
from tensoryard.rpc.call import Call


def receive(
    sent: Sequence[Tensor], sessions: Sessions, session: Session
) -> tuple[list[TensorSpec], Iterator[Any]]:
    """The inputs' specs, and their arrays, to be taken once a program has accepted the specs."""
    validate.check_count(sent, validate.MAX_TENSORS, "inputs")
    given = [(x, sessions.get(session, x.handle) if x.handle else None) for x in sent]
    specs = [(held or tensor).spec for tensor, held in given]
    return specs, (held.array if held else _host_array(tensor) for tensor, held in given)


def send(
    into: Any,
    outputs: Sequence[tuple[TensorSpec, jax.Array]],
    keep: Collection[int],
    sessions: Sessions,
    session: Session,
    call: Call,
) -> None:
    """Adds the outputs to a reply's field. Those that are kept or large go as handles."""
    handles = []
    room = tensors.INLINE_BYTES
    try:
        for position, (spec, array) in enumerate(outputs):
            if position not in keep and (size := tensors.size_bytes(spec)) <= room:
                room -= size
                into.add(spec=spec, data=np.asarray(array).tobytes())
            else:
                handles.append(sessions.keep(session, spec, array, call))
                into.add(spec=spec, handle=handles[-1])
        if handles:
            call.check()
    except Exception:  # Nobody will learn of these handles.
        sessions.release(session, handles)
        raise


def _host_array(tensor: Tensor) -> Any:
    """An executable moves this to the device faster than `jax.device_put` would."""
    spec, data = tensor.spec, tensor.data
    arrays.check_size(spec, len(data), "An input")
    return arrays.from_bytes(spec, data)

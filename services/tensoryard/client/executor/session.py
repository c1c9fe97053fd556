"""What a connection holds on the executor."""

import secrets
import weakref
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

from tensoryard.api.executor.v1 import executor_pb2 as pb
from tensoryard.client.executor.training.open_trainers import OpenTrainers
from tensoryard.errors import Error, FailedPrecondition, Reason
from tensoryard.rpc.channel import Channel

_CLEANUP_SECONDS = 2.0
_SUBMITTED_AT_ONCE = 4


class ClientSession:
    """A connection's channel, and the secret id under which the executor keeps its tensors.

    Attributes:
        unwanted: Handles to free with the next request. A finalizer may not make a call itself.
        trainers: Those that it has on the executor.
        background: The threads that make submitted calls.
    """

    def __init__(self, channel: Channel) -> None:
        self.id = secrets.token_hex(16)
        self.unwanted, self.trainers = deque[str](), OpenTrainers(channel, self.id)
        self.background = ThreadPoolExecutor(_SUBMITTED_AT_ONCE, thread_name_prefix="submit")
        self.has_held_tensors = False
        self.closed = False
        self._channel = channel
        # At exit this runs before the channel's own finalizers, as it is made after them.
        self._abandon = weakref.finalize(self, self.trainers.abandon)

    @property
    def channel(self) -> Channel:
        self.check_open()
        return self._channel

    def check_open(self) -> None:
        if self.closed:
            raise FailedPrecondition(
                Reason.BAD_CONFIGURATION,
                "This connection is closed. Call tensoryard.connect() and load the model again.",
            )

    def take_unwanted(self) -> list[str]:
        handles = []
        with suppress(IndexError):  # Another thread took the last.
            while self.unwanted:
                handles.append(self.unwanted.popleft())
        return handles

    def free_unwanted(self) -> None:
        if handles := self.take_unwanted():
            request = pb.ReleaseTensorsRequest(handles=handles, session_id=self.id)
            try:
                self.channel.call(request, pb.ReleaseTensorsResponse, _CLEANUP_SECONDS)
            except Error:
                self.unwanted.extend(handles)
        self.trainers.close_unwanted()

    def close(self, discard: bool = False) -> None:
        """Raises, and stays open, if a trainer can be neither saved nor discarded."""
        if self.closed:
            return
        self.trainers.close_all(discard)
        self._abandon.detach()
        self.closed = True
        try:
            if self.has_held_tensors:
                with suppress(Error):  # The session expires by itself.
                    request = pb.CloseSessionRequest(session_id=self.id)
                    self._channel.call(request, pb.CloseSessionResponse, _CLEANUP_SECONDS)
        finally:
            self._channel.close()
            self.background.shutdown(wait=False)

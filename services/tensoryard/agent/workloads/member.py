"""What the agent can ask of a workload, whether it is attached or checkpointed from outside."""

from collections.abc import Callable, Collection
from concurrent import futures
from concurrent.futures import Future
from typing import Protocol

from tensoryard.agent.workloads.identity import Process
from tensoryard.api.memory.v1.link_pb2 import Command, Reply
from tensoryard.api.memory.v1.workload_pb2 import Workload
from tensoryard.errors import Error, Reason
from tensoryard.link import frames as link

Check = Callable[[], None]  # raises when the caller has stopped waiting


class Member(Protocol):
    process: Process

    @property
    def view(self) -> Workload:
        """Replaced as news arrives and never changed, so any thread may read it."""

    def send(self, command: Command) -> Future[Reply]:
        """Never blocks. The future fails if the workload refuses, goes away or is stuck."""

    def describe(self, in_detail: bool) -> Future[Reply]:
        """Brings `view` up to date."""

    def tick(self) -> None:
        """Called several times in each --stuck-seconds."""


def title(workload: Workload) -> str:
    place = workload.claimed.membership
    rank = f" (rank {place.rank})" if workload.claimed.HasField("membership") else ""
    return f"{workload.claimed.name}{rank}"


def devices_of(workload: Workload) -> set[str]:
    return {usage.device for tag in workload.status.tags for usage in tag.usage}


def gather(answers: Collection[Future[Reply]], check: Check | None = None) -> list[Reply]:
    """Waits for all the replies, or for the first failure."""
    while True:
        done, waiting = futures.wait(answers, 0.05, futures.FIRST_EXCEPTION)
        for answer in done:
            answer.result()
        if not waiting:
            return [answer.result() for answer in answers]
        if check:
            check()


def refresh(members: Collection[Member], in_detail: bool = False) -> list[Workload]:
    """Each member as it is now, or as it last was if it does not answer within a second."""
    answers = [member.describe(in_detail) for member in members]
    futures.wait(answers, timeout=1.0)
    views = []
    for member, answer in zip(members, answers, strict=True):
        failure = answer.exception() if answer.done() else None
        if isinstance(failure, Error) and failure.reason == Reason.WORKLOAD_LOST:
            continue
        views.append(Workload())
        views[-1].CopyFrom(member.view)
        views[-1].responsive = answer.done() and failure is None
    return views


def lock_keys(members: Collection[Member]) -> set[str]:
    """The devices that a change to `members` takes its turn on.

    A GPU job's few CPU tensors do not count, or one stuck job would hold up every GPU.
    """
    keys: set[str] = set()
    for member in members:
        devices = devices_of(member.view)
        keys |= (devices - {link.HOST}) or devices
    return keys

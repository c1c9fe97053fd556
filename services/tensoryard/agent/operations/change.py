"""One pause or resume of several workloads, which take each step together."""

import logging
import uuid
from collections.abc import Sequence
from concurrent import futures
from concurrent.futures import Future
from typing import Any

from tensoryard.agent import metrics
from tensoryard.agent.workloads.roster import Member, gather, title
from tensoryard.api.memory.v1.link_pb2 import Begin, Command, Park, Reply
from tensoryard.api.memory.v1.memory_agent_pb2 import Result
from tensoryard.rpc.call import CancelCheck

_log = logging.getLogger(__name__)


class GroupChange:
    """Sends each step of one pause or resume to all its workloads, for `Coordinator`."""

    def __init__(self, members: Sequence[Member], begin: Begin, change_id: str = "") -> None:
        self.id = change_id or uuid.uuid4().hex
        self.members, self.request = members, begin
        self.results: list[Result] | None = None
        self.aborted = False
        self._steps: dict[Member, int] = {}

    def begin(self, check: CancelCheck) -> None:
        """Sets `results` at once if the workloads remember doing this request before."""
        self._note_beginning(gather(self._send(begin=self.request), check))

    def begin_and_park(self, timeout: float, check: CancelCheck) -> None:
        """In one round trip, for workloads that have no step to agree on."""
        begun = self._send(begin=self.request)
        parked = self._send(park=Park(timeout_seconds=timeout))
        self._note_beginning(gather(begun, check))
        if self.results is None:
            gather(parked, check)

    def highest_step(self, members: Sequence[Member]) -> int:
        return max(self._steps[member] for member in members)

    def park(
        self, jobs: Sequence[tuple[Sequence[Member], int]], timeout: float, check: CancelCheck
    ) -> None:
        """Runs each job on to its step, and stops it there."""
        answers = [
            member.send(Command(change_id=self.id, park=Park(step=step, timeout_seconds=timeout)))
            for members, step in jobs
            for member in members
        ]
        gather(answers, check)

    def stage(self) -> None:
        gather(self._send(stage=True))

    def commit(self) -> list[Result]:
        answers = self._send(commit=True)
        futures.wait(answers)
        self.results = results_of(self.members, gather(answers))
        metrics.observe("resume" if self.request.resume else "pause", self.results)
        return self.results

    def abort(self) -> list[str]:
        """Also undoes a committed pause. Returns what could not be undone, and why."""
        self.aborted = True
        answers = self._send(abort=True)
        futures.wait(answers)
        problems = []
        for member, answer in zip(self.members, answers, strict=True):
            if error := answer.exception():
                fields = {"workload": title(member.view), "error": str(error)}
                _log.warning("abort not confirmed", extra=fields)
                problems.append(str(error))
        return problems

    def _note_beginning(self, replies: Sequence[Reply]) -> None:
        self._steps = {member: member.view.status.step for member in self.members}
        if recalled := results_of(self.members, replies):
            self.results = recalled
            futures.wait(self._send(abort=True))

    def _send(self, **action: Any) -> list[Future[Reply]]:
        command = Command(change_id=self.id, **action)
        return [member.send(command) for member in self.members]


def results_of(members: Sequence[Member], replies: Sequence[Reply]) -> list[Result]:
    return [
        Result(workload=member.view, report=reply.report)
        for member, reply in zip(members, replies, strict=True)
        if reply.HasField("report")
    ]


def recall(members: Sequence[Member], request_key: str) -> list[Result]:
    """What those of `members` that answer within a second remember committing under a key."""
    answers = [member.send(Command(recall=request_key)) for member in members]
    futures.wait(answers, timeout=1.0)
    replies = [a.result() if a.done() and not a.exception() else Reply() for a in answers]
    return results_of(members, replies)

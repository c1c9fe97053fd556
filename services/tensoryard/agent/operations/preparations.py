"""A pause whose steps the scheduler drives, because its job spans nodes."""

import logging
import threading
import time
from contextlib import ExitStack
from dataclasses import dataclass, field

from tensoryard.agent.operations.change import GroupChange
from tensoryard.agent.operations.coordinator import Coordinator, Order, seconds, undoing
from tensoryard.agent.workloads import selection
from tensoryard.api.memory.v1.memory_agent_pb2 import PreparePauseResponse, Result, Target
from tensoryard.errors import Aborted, FailedPrecondition, Reason

_log = logging.getLogger(__name__)

_REMEMBERED = 1024


@dataclass
class _Preparation:
    """One pause between its PreparePause and its CommitPause or AbortPause."""

    change: GroupChange
    ttl_seconds: float
    turn: ExitStack  # the workloads' turn, held from the first call to the last
    expires: float = float("inf")
    staged_at: int | None = None
    is_open: bool = True
    lock: threading.Lock = field(default_factory=threading.Lock)

    def close(self) -> None:
        self.is_open = False
        self.turn.close()


class Preparations:
    """Carries out PreparePause, CommitPause and AbortPause, and expires what is abandoned."""

    def __init__(self, coordinator: Coordinator) -> None:
        self._coordinator = coordinator
        self._lock = threading.Lock()
        self._known: dict[str, _Preparation] = {}  # oldest first

    def hold(self, target: Target, ttl_seconds: float, order: Order) -> PreparePauseResponse:
        members = self._coordinator.select_groups(target.selector)
        selection.check_complete_on_node(members)
        change = GroupChange(members, order.begin(target))
        ttl_seconds = seconds("The time to live", ttl_seconds, 60)
        with ExitStack() as turn:
            turn.enter_context(self._coordinator.turn(members, order.check))
            with undoing(change):
                change.begin(order.check)
            preparation = _Preparation(change, ttl_seconds, turn.pop_all())
        if change.results is not None:
            preparation.close()
        reply = _renew(preparation)
        with self._lock:
            self._known[change.id] = preparation
            closed = [key for key, known in self._known.items() if not known.is_open]
            for key in closed[:-_REMEMBERED]:
                del self._known[key]
        return reply

    def stage(self, preparation_id: str, step: int, order: Order) -> PreparePauseResponse:
        preparation = self._find(preparation_id)
        with preparation.lock:
            self._advance(preparation, step, order, commit=False)
            return _renew(preparation)

    def commit(self, preparation_id: str, step: int | None, order: Order) -> list[Result]:
        preparation = self._find(preparation_id)
        with preparation.lock:
            self._advance(preparation, step, order, commit=True)
            return preparation.change.results or []

    def abort(self, preparation_id: str, order: Order) -> None:
        preparation = self._known.get(preparation_id)
        if preparation is None:
            # It may be from before a restart. The workloads know their own changes by this id.
            members = self._coordinator.roster.members()
            GroupChange(members, order.begin(Target()), preparation_id).abort()
            return
        change = preparation.change
        with preparation.lock, ExitStack() as stack:
            if change.aborted and change.results is None:
                return
            if not preparation.is_open:
                stack.enter_context(self._coordinator.turn(change.members, order.check))
                stack.enter_context(self._coordinator.devices(change.members, order.check))
            problems = change.abort()
            preparation.close()
            if problems and change.results is not None:
                raise FailedPrecondition(
                    Reason.STALE_GENERATION,
                    f"The committed pause was not undone: {problems[0]} Use Resume.",
                )
            change.results = None

    def expire(self, now: float) -> None:
        with self._lock:
            due = [known for known in self._known.values() if known.is_open and known.expires < now]
        for preparation in due:
            if preparation.lock.acquire(blocking=False):  # or else a call is renewing it
                threading.Thread(target=_expire, args=(preparation, now), daemon=True).start()

    def _find(self, preparation_id: str) -> _Preparation:
        if preparation := self._known.get(preparation_id):
            return preparation
        raise _over()

    def _advance(
        self, preparation: _Preparation, step: int | None, order: Order, commit: bool
    ) -> None:
        change = preparation.change
        if change.results is not None:
            return
        if not preparation.is_open:
            raise _over()
        step = _checked_step(preparation, step)
        timeout = order.drain_seconds
        try:
            with undoing(change):
                if preparation.staged_at is None:
                    change.park([(change.members, step)], timeout, order.check)
                with self._coordinator.devices(change.members, order.check):
                    change.stage()
                    preparation.staged_at = step
                    if commit:
                        self._coordinator.commit(change)
        finally:
            if commit or change.aborted:
                preparation.close()


def _checked_step(preparation: _Preparation, step: int | None) -> int:
    change, staged_at = preparation.change, preparation.staged_at
    if staged_at is not None and step in (None, staged_at):
        return staged_at
    highest = change.highest_step(change.members)
    if staged_at is not None:
        problem = f"The ranks are parked after step {staged_at}, not {step}."
    elif step is None or step < highest:
        problem = f"Give the highest step of all nodes. A rank here is at step {highest}."
    else:
        return step
    raise FailedPrecondition(Reason.BAD_REQUEST, problem)


def _renew(preparation: _Preparation) -> PreparePauseResponse:
    change = preparation.change
    preparation.expires = time.monotonic() + preparation.ttl_seconds
    reply = PreparePauseResponse(
        preparation_id=change.id,
        workloads=[member.view for member in change.members],
        step=preparation.staged_at or change.highest_step(change.members),
    )
    reply.expire_time.FromNanoseconds(time.time_ns() + int(preparation.ttl_seconds * 1e9))
    return reply


def _expire(preparation: _Preparation, now: float) -> None:
    try:
        if preparation.is_open and preparation.expires < now:
            _log.warning("preparation expired", extra={"preparation": preparation.change.id})
            preparation.change.abort()
            preparation.close()
    finally:
        preparation.lock.release()


def _over() -> Aborted:
    return Aborted(
        Reason.EXPIRED,
        "This preparation has expired, failed or been aborted, and its ranks carried on. Abort it "
        "on the other nodes, and start again.",
    )

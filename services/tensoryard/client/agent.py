"""The scheduler's client. Its replies are the protos of tensoryard/memory/v1."""

import contextlib
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Self, TypeVar, Unpack

from tensoryard.api.memory.v1 import memory_agent_pb2 as pb
from tensoryard.api.memory.v1.memory_agent_pb2 import Result, Selector, Target
from tensoryard.api.memory.v1.workload_pb2 import Workload
from tensoryard.errors import Error, FailedPrecondition, Reason
from tensoryard.rpc.address import DEFAULT_PORTS
from tensoryard.rpc.channel import Channel, Credentials
from tensoryard.sizes import parse_size

__all__ = ["AgentClient", "Selector", "Target", "pause_across"]

T = TypeVar("T")

Which = str | Selector


class AgentClient:
    """A scheduler's connection to one node's MemoryAgent.

    Its methods share these arguments:

    - `which` is a workload's name, or a `Selector(pid=...)`, `Selector(pod=...)` and so on.
    - `tags` are the tags to act on, by default all.
    - `holder` names who is asking. A tag stays paused until each of its holders resumes it.
    - `timeout` is the whole call's deadline in seconds, and `drain_timeout` the part of it for
      which leases may run on (0 means 30).
    - `if_generation`, unless 0, raises `Aborted` if the workload is at another generation.
    - `request_id` is what retries share. Give your own to keep a call safe to repeat across your
      own restarts, or to ask `operation` about it.

    Args:
        address: HOST:PORT or unix:PATH. The default is `TENSORYARD_AGENT`, or this node's agent.
        **credentials: `token`, `ca`, `client_cert` and the other fields of `Credentials`.
    """

    def __init__(self, address: str | None = None, **credentials: Unpack[Credentials]) -> None:
        default = os.environ.get("TENSORYARD_AGENT") or f"127.0.0.1:{DEFAULT_PORTS['agent'][0]}"
        service = pb.DESCRIPTOR.services_by_name["MemoryAgent"]
        self._channel = Channel("agent", service, address or default, credentials)

    def __repr__(self) -> str:
        return f"AgentClient({self._channel.address!r})"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Closes the connection, as leaving a `with` block does. What is paused stays paused."""
        self._channel.close()

    def pause(
        self,
        which: Which,
        *tags: str,
        holder: str = "",
        drain_timeout: float = 0,
        if_generation: int = 0,
        allow_checkpoint: bool = False,
        request_id: str = "",
        timeout: float | None = None,
    ) -> list[Result]:
        """Frees `tags` of the selected workloads, all or none, and returns a result for each.

        Args:
            allow_checkpoint: With `Selector(pid=...)`, pauses a process that lacks the library.
        """
        request = pb.PauseRequest(
            request_id=request_id,
            target=_target(which, tags, if_generation),
            holder=holder,
            drain_timeout_seconds=drain_timeout,
            allow_checkpoint=allow_checkpoint,
        )
        return list(self._channel.call(request, pb.PauseResponse, timeout).results)

    def resume(
        self,
        which: Which,
        *tags: str,
        holder: str = "",
        force: bool = False,
        if_generation: int = 0,
        request_id: str = "",
        timeout: float | None = None,
    ) -> list[Result]:
        """Removes `holder` from `tags`, and restores those with no holder left.

        Args:
            force: Removes every other holder too.
        """
        target = _target(which, tags, if_generation)
        request = pb.ResumeRequest(request_id=request_id, target=target, holder=holder, force=force)
        return list(self._channel.call(request, pb.ResumeResponse, timeout).results)

    def swap(
        self,
        pause: Which | Target,
        resume: Which | Target,
        *,
        holder: str = "",
        drain_timeout: float = 0,
        request_id: str = "",
        timeout: float | None = None,
    ) -> pb.SwapResponse:
        """Pauses some workloads and resumes others. If the resume fails, the pause is undone."""
        request = pb.SwapRequest(
            request_id=request_id,
            pause=pause if isinstance(pause, Target) else _target(pause),
            resume=resume if isinstance(resume, Target) else _target(resume),
            holder=holder,
            drain_timeout_seconds=drain_timeout,
        )
        return self._channel.call(request, pb.SwapResponse, timeout)

    def reclaim(
        self,
        device: str | int,
        size: int | str,
        *,
        priorities: Mapping[str, int] | Sequence[tuple[Which, int]] = (),
        max_priority: int | None = None,
        dry_run: bool = False,
        holder: str = "",
        drain_timeout: float = 0,
        request_id: str = "",
        timeout: float | None = None,
    ) -> pb.ReclaimResponse:
        """Frees memory on a device: caches first, then by priority, then the longest idle.

        Args:
            device: A GPU's index or UUID, or "host".
            size: A number of bytes, or like "40GiB".
            priorities: By workload, with 0 for the rest. A higher one is paused later.
            max_priority: Spares the workloads above this priority.
            dry_run: Returns the plan, and changes nothing.
        """
        pairs = priorities.items() if isinstance(priorities, Mapping) else priorities
        request = pb.ReclaimRequest(
            request_id=request_id,
            device=str(device),
            size_bytes=parse_size(size),
            holder=holder,
            priorities=[pb.Priority(selector=_selector(w), priority=p) for w, p in pairs],
            max_priority=max_priority,
            dry_run=dry_run,
            drain_timeout_seconds=drain_timeout,
        )
        return self._channel.call(request, pb.ReclaimResponse, timeout)

    def trim(
        self, which: Which, *, request_id: str = "", timeout: float | None = None
    ) -> list[Result]:
        """Empties torch's caches in the selected workloads, which keep running."""
        request = pb.TrimRequest(request_id=request_id, selector=_selector(which))
        return list(self._channel.call(request, pb.TrimResponse, timeout).results)

    def workloads(
        self, which: Which | None = None, *, timeout: float | None = None
    ) -> list[Workload]:
        """Returns the selected workloads, or all, with the state and size of each tag."""
        request = pb.ListWorkloadsRequest(selector=None if which is None else _selector(which))
        return list(self._channel.call(request, pb.ListWorkloadsResponse, timeout).workloads)

    def workload(self, which: Which, *, timeout: float | None = None) -> pb.GetWorkloadResponse:
        """Returns one workload, with torch's allocator statistics."""
        request = pb.GetWorkloadRequest(selector=_selector(which))
        return self._channel.call(request, pb.GetWorkloadResponse, timeout)

    def devices(self, *, timeout: float | None = None) -> pb.ListDevicesResponse:
        """Returns the node's GPUs and its host memory, with what is free on each."""
        return self._channel.call(pb.ListDevicesRequest(), pb.ListDevicesResponse, timeout)

    def watch(
        self, which: Which | None = None, *, timeout: float | None = None
    ) -> Iterator[pb.WatchResponse]:
        """Yields a snapshot and then every change. It raises `Unavailable` if the agent goes."""
        request = pb.WatchRequest(selector=None if which is None else _selector(which))
        return self._channel.download(request, pb.WatchResponse, timeout)

    def operation(self, request_id: str, *, timeout: float | None = None) -> pb.Operation:
        """Returns how the call with this `request_id` ended, or that it is still running."""
        request = pb.GetOperationRequest(request_id=request_id)
        return self._channel.call(request, pb.GetOperationResponse, timeout).operation

    def prepare_pause(
        self,
        which: Which,
        *tags: str,
        holder: str = "",
        ttl: float = 0,
        if_generation: int = 0,
        request_id: str = "",
        timeout: float | None = None,
    ) -> pb.PreparePauseResponse:
        """Holds each rank at its step. `pause_across` does the whole exchange for you.

        Args:
            ttl: The seconds for which the ranks wait for the next call (0 means 60).
        """
        target = _target(which, tags, if_generation)
        request = pb.PreparePauseRequest(
            request_id=request_id, target=target, holder=holder, ttl_seconds=ttl
        )
        return self._channel.call(request, pb.PreparePauseResponse, timeout)

    def stage_pause(
        self,
        preparation_id: str,
        step: int,
        *,
        drain_timeout: float = 0,
        request_id: str = "",
        timeout: float | None = None,
    ) -> pb.PreparePauseResponse:
        """The second `PreparePause`: runs the ranks on to `step`, and backs their memory up."""
        request = pb.PreparePauseRequest(
            request_id=request_id,
            preparation_id=preparation_id,
            step=step,
            drain_timeout_seconds=drain_timeout,
        )
        return self._channel.call(request, pb.PreparePauseResponse, timeout)

    def commit_pause(
        self,
        preparation_id: str,
        step: int | None = None,
        *,
        request_id: str = "",
        timeout: float | None = None,
    ) -> list[Result]:
        """Frees the memory. `step` is needed only where `stage_pause` was left out."""
        request = pb.CommitPauseRequest(
            request_id=request_id, preparation_id=preparation_id, step=step
        )
        return list(self._channel.call(request, pb.CommitPauseResponse, timeout).results)

    def abort_pause(
        self, preparation_id: str, *, request_id: str = "", timeout: float | None = None
    ) -> None:
        """Lets the ranks of a preparation carry on, and undoes its pause if that was committed."""
        request = pb.AbortPauseRequest(request_id=request_id, preparation_id=preparation_id)
        self._channel.call(request, pb.AbortPauseResponse, timeout)


def pause_across(
    agents: Sequence[AgentClient],
    which: Which,
    *tags: str,
    holder: str = "",
    drain_timeout: float = 0,
    ttl: float = 0,
) -> list[Result]:
    """Pauses a job that spans the nodes of `agents`, at one step, all or none.

    The arguments are those of `AgentClient.pause` and `prepare_pause`. `ttl` must cover the time
    by which the slowest node's backup trails the fastest's.
    """
    prepared: dict[AgentClient, pb.PreparePauseResponse] = {}

    def on_all(call: Callable[[AgentClient], T]) -> list[T]:
        with ThreadPoolExecutor(len(agents)) as pool:
            calls = [pool.submit(call, agent) for agent in agents]
        return [each.result() for each in calls]

    def prepare(agent: AgentClient) -> None:
        prepared[agent] = agent.prepare_pause(which, *tags, holder=holder, ttl=ttl)

    def abort(agent: AgentClient) -> None:
        with contextlib.suppress(Error):  # What cannot be reached expires.
            if agent in prepared:
                agent.abort_pause(prepared[agent].preparation_id)

    try:
        on_all(prepare)
        _check_whole([rank for reply in prepared.values() for rank in reply.workloads])
        step = max(reply.step for reply in prepared.values())
        ids = {agent: reply.preparation_id for agent, reply in prepared.items()}
        on_all(lambda agent: agent.stage_pause(ids[agent], step, drain_timeout=drain_timeout))
        committed = on_all(lambda agent: agent.commit_pause(ids[agent]))
    except BaseException:
        on_all(abort)
        raise
    return [result for results in committed for result in results]


def _check_whole(workloads: Sequence[Workload]) -> None:
    places = [w.claimed.membership for w in workloads if w.claimed.HasField("membership")]
    groups = {place.group: place.world_size for place in places}
    ranks = sorted(place.rank for place in places)
    if len(groups) > 1 or any(ranks != list(range(size)) for size in groups.values()):
        raise FailedPrecondition(
            Reason.GROUP_INCOMPLETE,
            f"These agents hold ranks {ranks} of the groups {groups}. Select one job, and give "
            "the agent of every node that it runs on.",
        )


def _selector(which: Which) -> Selector:
    return Selector(name=which) if isinstance(which, str) else which


def _target(which: Which, tags: Sequence[str] = (), if_generation: int = 0) -> Target:
    return Target(selector=_selector(which), tags=tags, if_generation=if_generation)

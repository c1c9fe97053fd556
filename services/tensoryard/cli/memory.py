"""`tensoryard memory`: the MemoryAgent's RPCs."""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Any

import typer

from tensoryard.cli import memory_tables as tables
from tensoryard.cli.flags import AsJson, CredentialFlags, flag, with_flag_groups
from tensoryard.cli.output import print_json, printable
from tensoryard.errors import InvalidArgument, Reason

if TYPE_CHECKING:
    from tensoryard.api.memory.v1.memory_agent_pb2 import Result
    from tensoryard.client.agent import AgentClient, Selector

app = typer.Typer(help="Pause and resume the jobs on a node.", no_args_is_help=True)

_SELECT = {"rich_help_panel": "Selecting"}


@dataclass(frozen=True)
class AgentFlags(CredentialFlags):
    """The flags with which every `memory` command reaches the agent and prints its reply."""

    agent: Annotated[str | None, flag("--agent", "HOST:PORT. Default: 127.0.0.1:7401.")] = None
    timeout: Annotated[float | None, flag("--timeout", "The deadline, in seconds.", min=0)] = None
    as_json: AsJson = False

    def connect(self) -> "AgentClient":
        from tensoryard.client.agent import AgentClient

        return AgentClient(self.agent, **self.as_keywords())

    def show(self, results: Sequence["Result"]) -> None:
        from tensoryard.api.memory.v1.memory_agent_pb2 import PauseResponse

        if self.as_json:
            print_json(PauseResponse(results=results))
        else:
            tables.print_results(results)


@dataclass(frozen=True)
class Selection:
    """The flags with which a `memory` command chooses workloads."""

    name: Annotated[str, typer.Argument(help="A workload's name.", show_default=False)] = ""
    workload_id: Annotated[str, flag("--workload-id", "A workload's id.", **_SELECT)] = ""
    pid: Annotated[int, flag("--pid", "A process.", min=0, max=2**31, **_SELECT)] = 0
    device: Annotated[str, flag("--device", "A GPU's UUID, or 'host'.", **_SELECT)] = ""
    label: Annotated[list[str] | None, flag("--label", "KEY=VALUE, claimed.", **_SELECT)] = None
    container: Annotated[str, flag("--container", "A container's name or id.", **_SELECT)] = ""
    container_label: Annotated[
        list[str] | None, flag("--container-label", "KEY=VALUE, of the container.", **_SELECT)
    ] = None
    pod: Annotated[str, flag("--pod", "NAMESPACE/NAME, or a pod's UID.", **_SELECT)] = ""
    owner: Annotated[str, flag("--owner", "Such as uid:1000.", **_SELECT)] = ""
    group: Annotated[str, flag("--group", "A distributed job.", **_SELECT)] = ""

    @property
    def selector(self) -> "Selector":
        from tensoryard.client.agent import Selector

        fields: dict[str, Any] = dict(vars(self))
        labels, container_labels = (
            _pairs(fields.pop("label")),
            _pairs(fields.pop("container_label")),
        )
        return Selector(labels=labels, container_labels=container_labels, **fields)

    @property
    def filter(self) -> "Selector | None":
        return self.selector if any(vars(self).values()) else None


Tags = Annotated[list[str] | None, flag("--tag", "Only this tag. May be repeated.")]
Holder = Annotated[str, flag("--holder", "Who is asking. Each holder must resume its own pause.")]
Drain = Annotated[float, flag("--drain-timeout", "How long to wait for leases, in seconds.")]
Generation = Annotated[int, flag("--if-generation", "Refuse at any other generation.", min=0)]
RequestId = Annotated[str, flag("--request-id", "Makes the command safe to repeat.")]
Preparation = Annotated[str, typer.Argument(help="The id that `prepare` printed.")]


@app.command("list")
@with_flag_groups
def list_(which: Selection, flags: AgentFlags) -> None:
    """List workloads and their tags."""
    from tensoryard.api.memory.v1.memory_agent_pb2 import ListWorkloadsResponse

    workloads = flags.connect().workloads(which.filter, timeout=flags.timeout)
    if flags.as_json:
        print_json(ListWorkloadsResponse(workloads=workloads))
    else:
        tables.print_workloads(workloads)


@app.command()
@with_flag_groups
def get(which: Selection, flags: AgentFlags) -> None:
    """Show one workload, with torch's allocator statistics."""
    reply = flags.connect().workload(which.selector, timeout=flags.timeout)
    if flags.as_json:
        print_json(reply)
    else:
        tables.print_workloads([reply.workload])
        tables.print_allocators(reply)


@app.command()
@with_flag_groups
def devices(flags: AgentFlags) -> None:
    """List the node's GPUs and its host memory."""
    reply = flags.connect().devices(timeout=flags.timeout)
    (print_json if flags.as_json else tables.print_devices)(reply)


@app.command()
@with_flag_groups
def pause(
    which: Selection,
    flags: AgentFlags,
    tag: Tags = None,
    holder: Holder = "",
    drain_timeout: Drain = 30,
    if_generation: Generation = 0,
    checkpoint: Annotated[
        bool, flag("--checkpoint", "With --pid: pause a process that lacks the library, whole.")
    ] = False,
    request_id: RequestId = "",
) -> None:
    """Free a workload's memory, and keep it alive."""
    results = flags.connect().pause(
        which.selector,
        *(tag or ()),
        holder=holder,
        drain_timeout=drain_timeout,
        if_generation=if_generation,
        allow_checkpoint=checkpoint,
        request_id=request_id,
        timeout=flags.timeout,
    )
    flags.show(results)


@app.command()
@with_flag_groups
def resume(
    which: Selection,
    flags: AgentFlags,
    tag: Tags = None,
    holder: Holder = "",
    force: Annotated[bool, flag("--force", "Override every other holder.")] = False,
    if_generation: Generation = 0,
    request_id: RequestId = "",
) -> None:
    """Give a workload its memory back."""
    results = flags.connect().resume(
        which.selector,
        *(tag or ()),
        holder=holder,
        force=force,
        if_generation=if_generation,
        request_id=request_id,
        timeout=flags.timeout,
    )
    flags.show(results)


@app.command()
@with_flag_groups
def swap(
    pause: Annotated[str, typer.Argument(help="A name, or FIELD=VALUE such as pod=ml/train-0.")],
    resume: Annotated[str, typer.Argument(help="Likewise, what to resume in its place.")],
    flags: AgentFlags,
    tag: Tags = None,
    holder: Holder = "",
    drain_timeout: Drain = 30,
    request_id: RequestId = "",
) -> None:
    """Pause one workload and resume another, or do neither."""
    from tensoryard.client.agent import Target

    reply = flags.connect().swap(
        Target(selector=_parse_selector(pause), tags=tag),
        Target(selector=_parse_selector(resume), tags=tag),
        holder=holder,
        drain_timeout=drain_timeout,
        request_id=request_id,
        timeout=flags.timeout,
    )
    if flags.as_json:
        print_json(reply)
    else:
        tables.print_results([*reply.paused, *reply.resumed])


@app.command()
@with_flag_groups
def reclaim(
    device: Annotated[str, typer.Argument(help="A GPU's index or UUID, or 'host'.")],
    size: Annotated[str, typer.Argument(help="Such as 40GiB.")],
    flags: AgentFlags,
    priority: Annotated[
        list[str] | None, flag("--priority", "NAME=N or FIELD=VALUE=N. Higher is paused later.")
    ] = None,
    max_priority: Annotated[int | None, flag("--max-priority", "Spare those above this.")] = None,
    dry_run: Annotated[bool, flag("--dry-run", "Show the plan, and change nothing.")] = False,
    holder: Holder = "",
    drain_timeout: Drain = 30,
    request_id: RequestId = "",
) -> None:
    """Free memory on a device, cheapest first."""
    rules = [rule.rpartition("=") for rule in priority or ()]
    reply = flags.connect().reclaim(
        device,
        size,
        priorities=[(_parse_selector(which), _number(level)) for which, _, level in rules],
        max_priority=max_priority,
        dry_run=dry_run,
        holder=holder,
        drain_timeout=drain_timeout,
        request_id=request_id,
        timeout=flags.timeout,
    )
    if flags.as_json:
        print_json(reply)
    else:
        tables.print_reclaim(reply, dry_run)


@app.command()
@with_flag_groups
def trim(which: Selection, flags: AgentFlags, request_id: RequestId = "") -> None:
    """Empty torch's caches in a workload, which keeps running."""
    flags.show(flags.connect().trim(which.selector, request_id=request_id, timeout=flags.timeout))


@app.command()
@with_flag_groups
def watch(which: Selection, flags: AgentFlags) -> None:
    """Print the workloads, and then a line for every change."""
    for event in flags.connect().watch(which.filter, timeout=flags.timeout):
        kind = event.WhichOneof("event")
        if flags.as_json:
            print_json(event, indent=None)
        elif kind == "snapshot":
            tables.print_workloads(event.snapshot.workloads)
        elif kind:
            workload = getattr(event, kind)
            news = "gone" if kind == "removed" else tables.state(workload.status)
            print(time.strftime("%H:%M:%S"), printable(tables.title(workload)), news, flush=True)


@app.command()
@with_flag_groups
def operation(
    request_id: Annotated[str, typer.Argument(help="The --request-id of an earlier command.")],
    flags: AgentFlags,
) -> None:
    """Show how an earlier call ended."""
    found = flags.connect().operation(request_id, timeout=flags.timeout)
    if flags.as_json:
        print_json(found)
        return
    print(tables.state(found), printable(found.error_message))
    if found.results:
        tables.print_results(found.results)


_ACROSS = "Jobs that span nodes"


@app.command(rich_help_panel=_ACROSS)
@with_flag_groups
def prepare(
    which: Selection,
    flags: AgentFlags,
    tag: Tags = None,
    holder: Holder = "",
    ttl: Annotated[float, flag("--ttl", "How long the ranks wait for the next command.")] = 60,
    request_id: RequestId = "",
) -> None:
    """Hold each rank at its step."""
    reply = flags.connect().prepare_pause(
        which.selector,
        *(tag or ()),
        holder=holder,
        ttl=ttl,
        request_id=request_id,
        timeout=flags.timeout,
    )
    if flags.as_json:
        print_json(reply)
    else:
        print(f"Preparation {reply.preparation_id} is at step {reply.step}.")


@app.command(rich_help_panel=_ACROSS)
@with_flag_groups
def stage(
    preparation: Preparation,
    step: Annotated[int, typer.Argument(help="The highest step of all nodes.", min=0)],
    flags: AgentFlags,
    drain_timeout: Drain = 30,
) -> None:
    """Run the ranks on to a step, and back their memory up."""
    reply = flags.connect().stage_pause(
        preparation, step, drain_timeout=drain_timeout, timeout=flags.timeout
    )
    if flags.as_json:
        print_json(reply)
    else:
        print(f"Preparation {reply.preparation_id} is backed up after step {reply.step}.")


@app.command(rich_help_panel=_ACROSS)
@with_flag_groups
def commit(preparation: Preparation, flags: AgentFlags) -> None:
    """Free the memory of a staged pause."""
    flags.show(flags.connect().commit_pause(preparation, timeout=flags.timeout))


@app.command(rich_help_panel=_ACROSS)
@with_flag_groups
def abort(preparation: Preparation, flags: AgentFlags) -> None:
    """Let the ranks carry on."""
    flags.connect().abort_pause(preparation, timeout=flags.timeout)
    print("{}" if flags.as_json else "Aborted.")


def _pairs(items: Sequence[str] | None) -> dict[str, str]:
    if bad := [item for item in items or () if "=" not in item]:
        raise InvalidArgument(Reason.BAD_REQUEST, f"Write the label {bad[0]!r} as KEY=VALUE.")
    return {key: value for key, _, value in (item.partition("=") for item in items or ())}


def _parse_selector(text: str) -> "Selector":
    field, is_pair, value = text.partition("=")
    field = field.replace("-", "_")
    if not is_pair or field not in Selection.__dataclass_fields__:
        return Selection(name=text).selector
    typed: Any = _number(value) if field == "pid" else [value] if "label" in field else value
    return Selection(**{field: typed}).selector


def _number(text: str) -> int:
    if not (text.removeprefix("-").isdecimal() and abs(int(text)) < 2**31):
        raise InvalidArgument(Reason.BAD_REQUEST, f"Expected a whole number, not {text!r}.")
    return int(text)

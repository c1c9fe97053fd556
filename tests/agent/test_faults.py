"""Nothing hangs, no byte changes, and what ListWorkloads says is true."""

import os
import signal
import socket
import struct

import pytest

import tensoryard
from tensoryard.api.memory.v1.link_pb2 import AgentFrame, Hello, WorkloadFrame
from tensoryard.api.memory.v1.memory_agent_pb2 import Operation
from tensoryard.client.agent import Selector
from tensoryard.link import frames
from tests.jobs import refused
from tests.servers import wait_until

BOTH = Selector(device="host")


def is_paused(job):
    return job("memory.stats()['weights'].paused")


def stop_before_commit(job):
    """Holds the workload between the agent's commit and its own."""
    job("""
        from tensoryard.memory import commands
        take = commands._OpenChange.take
        def slowly(self, command, reply):
            if command.commit and not proceed.is_set():
                block()
                if expire:
                    raise commands._expired()
            take(self, command, reply)
        commands._OpenChange.take, expire = slowly, False
    """)


@pytest.mark.slow
def test_a_workload_may_start_before_the_agent(node):
    node.server.stop()
    job = node.puppet()
    assert job("memory.attach('early')") is False
    job("memory.pause(); None")
    node.server.start()
    node.wait_for("PAUSED")
    node.agent.resume("early")
    assert job("intact()")


@pytest.mark.slow
def test_a_committed_pause_outlives_the_agent_and_a_prepared_one_does_not(node):
    kept, dropped = node.puppet("kept"), node.puppet("dropped")
    node.agent.pause("kept", holder="me")
    prepared = node.agent.prepare_pause("dropped")
    node.agent.stage_pause(prepared.preparation_id, prepared.step)
    ids = [workload.workload_id for workload in node.agent.workloads()]
    node.server.kill()
    assert dropped("intact()")
    assert is_paused(kept)
    node.server.start()
    node.wait_for("ACTIVE", "PAUSED")
    assert [workload.workload_id for workload in node.agent.workloads()] == ids
    node.agent.resume("kept", holder="me")
    assert kept("intact()")


@pytest.mark.slow
def test_the_agent_is_killed_while_a_workload_backs_up_and_the_retry_works(node, background):
    job = node.puppet("job")
    job("remove = memory.on_pause(block)")
    call = background(node.agent.pause, "job")
    assert job.read() == "blocked"
    node.server.kill()
    job("remove(); proceed.set()")
    node.server.start()
    assert call.result()[0].report.tags[0].changed
    node.agent.resume("job")
    assert job("intact()")


@pytest.mark.parametrize(
    ("operation", "expire", "outcome"),
    [
        ("pause", False, "PAUSED"),
        ("pause", True, "ACTIVE"),
        ("resume", True, "ACTIVE"),
    ],
    ids=["pause finished", "pause undone", "resume finished"],
)
def test_the_agent_is_killed_between_two_commits(node, background, operation, expire, outcome):
    quick, slow = node.puppet("quick"), node.puppet("slow")
    if operation == "resume":
        node.agent.pause(BOTH)
    stop_before_commit(slow)
    scheduler = tensoryard.AgentClient(node.server.address)
    call = background(getattr(scheduler, operation), BOTH)
    assert slow.read() == "blocked"
    wait_until(lambda: is_paused(quick) == (operation == "pause"))
    node.server.kill()
    scheduler.close()  # so that only the journal can put things right
    assert call.exception()
    slow(f"expire = {expire}; proceed.set()")
    node.server.start()
    node.wait_for(outcome, outcome)
    wait_until(lambda: not list((node.server.data_dir / "journal").iterdir()))
    node.agent.resume(BOTH)
    assert [quick("intact()"), slow("intact()")] == [True, True]


def test_the_agent_is_killed_half_way_through_a_swap(node, background):
    out, back = node.puppet("out"), node.puppet("back")
    node.agent.pause("back")
    back("remove = memory.on_resume(block)")
    scheduler = tensoryard.AgentClient(node.server.address)
    background(scheduler.swap, "out", "back")
    assert back.read() == "blocked"
    assert is_paused(out)
    node.server.kill()
    scheduler.close()
    back("remove(); proceed.set()")
    node.server.start()
    node.wait_for("PAUSED", "ACTIVE")
    assert out("intact()")


def test_a_workload_dies_mid_pause(node, background):
    doomed, survivor = node.puppet("doomed"), node.puppet("survivor")
    survivor("fill('cache', 4096, backup='none')")
    doomed("memory.on_pause(block); None")
    call = background(node.agent.pause, BOTH)
    assert doomed.read() == "blocked"
    doomed.stop()
    with refused("WORKLOAD_LOST", "doomed"):
        call.result()
    assert node.states() == ["ACTIVE"]
    assert survivor("intact()")


@pytest.mark.parametrize("moment", ["staging", "committing"])
def test_a_workload_is_stopped_mid_pause(impatient, background, moment):
    node = impatient
    other, frozen = node.puppet("other"), node.puppet("frozen")
    frozen("memory.on_pause(block); None") if moment == "staging" else stop_before_commit(frozen)
    call = background(node.agent.pause, BOTH)
    assert frozen.read() == "blocked"
    frozen.process.send_signal(signal.SIGSTOP)
    with refused("WORKLOAD_STUCK", f"frozen .pid {frozen.pid}"):
        call.result()
    assert other("intact()")
    assert [workload.responsive for workload in node.agent.workloads()] == [False, True]
    assert node.server.metric("tensoryard_agent_workload_responsive", workload="frozen") == 0

    frozen.process.send_signal(signal.SIGCONT)
    assert frozen("proceed.set(); intact()")
    node.wait_for("ACTIVE", "ACTIVE")
    assert len(node.agent.pause(BOTH)) == 2


def test_a_stopped_agent_does_not_stop_the_job(impatient):
    node = impatient
    job = node.puppet("job")
    node.agent.prepare_pause("job")
    node.server.process.send_signal(signal.SIGSTOP)
    try:
        assert job("intact()")
        assert job("memory.pause(); memory.resume(); intact()")
    finally:
        node.server.process.send_signal(signal.SIGCONT)


def test_news_that_outgrew_the_socket_reaches_a_stopped_agent_in_order(node):
    job = node.puppet("job", tags=())
    job("for index in range(100): WORKLOAD.define(f'{index:128}', 'none', None)")
    node.server.process.send_signal(signal.SIGSTOP)
    try:
        job("for _ in range(20): memory.pause(), memory.resume()")  # about 1 MB of statuses
        generation = job("memory.pause().generation")
    finally:
        node.server.process.send_signal(signal.SIGCONT)
    wait_until(lambda: node.agent.workloads()[0].status.generation == generation)
    assert node.states() == ["PAUSED"]
    assert "detached" not in [line["event"] for line in node.server.logs()]


def test_a_deadline_during_the_drain_changes_nothing(node):
    job = node.puppet("job")
    job("hold()")
    with refused("DRAIN_TIMEOUT", "job: Nothing was paused"):
        node.agent.pause("job", drain_timeout=0.1)
    with refused("DEADLINE_PASSED"):
        node.agent.pause("job", timeout=2, request_id="late")
    wait_until(lambda: node.agent.operation("late").state == Operation.STATE_FAILED)
    assert node.agent.operation("late").error_reason == "DEADLINE_PASSED"
    assert job("proceed.set(); intact()")
    assert node.states() == ["ACTIVE"]


def test_a_deadline_during_the_copy_leaves_the_outcome_to_be_asked_for(node):
    job = node.puppet("job")
    job("memory.on_pause(block); None")
    with refused("DEADLINE_PASSED"):
        node.agent.pause("job", timeout=2, request_id="late")
    assert job.read() == "blocked"
    assert node.agent.operation("late").state == Operation.STATE_RUNNING
    job("proceed.set()")
    wait_until(lambda: node.agent.operation("late").state == Operation.STATE_SUCCEEDED)
    assert node.agent.operation("late").results[0].report.tags[0].changed
    assert node.states() == ["PAUSED"]


def test_a_repeated_request_id_never_undoes_a_newer_call(node):
    node.puppet("job")
    first = node.agent.pause("job", request_id="old")
    node.agent.resume("job")
    assert node.agent.pause("job", request_id="old") == first
    with refused("REQUEST_ID_REUSED"):
        node.agent.resume("job", request_id="old")

    node.server.kill()
    node.server.start()
    assert node.agent.operation("old").results[0].report == first[0].report
    assert node.agent.pause("job", request_id="old")[0].report == first[0].report
    assert node.states() == ["ACTIVE"]
    with refused("OPERATION_NOT_FOUND"):
        node.agent.operation("never")


def test_two_schedulers_race(node, background):
    jobs = [node.puppet(name) for name in "ab"]
    for job in jobs:
        job("loop()")

    def schedule(holder, which):
        for _ in range(25):
            for result in node.agent.pause(which, holder=holder):
                assert holder in result.report.tags[0].holders
            assert set(node.states(which)) == {"PAUSED"}
            node.agent.resume(which, holder=holder)

    for run in [background(schedule, "one", BOTH), background(schedule, "two", "a")]:
        run.result()
    assert node.states() == ["ACTIVE", "ACTIVE"]
    assert [job("intact() and not progress['damaged']") for job in jobs] == [True, True]


def test_a_forked_child_neither_attaches_nor_keeps_its_dead_parent_listed(node):
    job = node.puppet("job")
    child = job("import os\nchild = os.fork()\nif not child: time.sleep(60), os._exit(0)\nchild")
    try:
        assert len(node.agent.pause("job")) == 1
        job.stop()
        wait_until(lambda: not node.agent.workloads(), timeout=30)
    finally:
        os.kill(child, signal.SIGKILL)


@pytest.mark.parametrize(
    ("data", "reason"),
    [
        (struct.pack(">I", 2**31), None),
        (struct.pack(">I", 3) + b"\xff\xff\xff", None),
        (frames.encode(WorkloadFrame(hello=Hello(versions=[99]))), "UNSUPPORTED_VERSION"),
        (frames.encode(WorkloadFrame(hello=Hello(versions=[1]))), "BAD_REQUEST"),
    ],
    ids=["huge", "garbage", "newer", "nameless"],
)
def test_a_bad_hello_is_turned_away(node, data, reason):
    with socket.socket(socket.AF_UNIX) as peer, peer.makefile("rb") as stream:
        peer.connect(str(node.socket))
        peer.sendall(data)
        if reason:
            assert frames.read(stream, AgentFrame).refusal.reason == reason
        assert stream.read() == b""
    assert node.agent.workloads() == []

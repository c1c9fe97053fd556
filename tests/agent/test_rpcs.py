import os

import pytest

from tensoryard import AgentClient
from tensoryard.api.memory.v1.workload_pb2 import Tag
from tensoryard.client.agent import Selector, Target
from tests.jobs import MiB, open_node, refused
from tests.servers import wait_until


def names(results):
    return [result.workload.claimed.name for result in results]


def test_a_reply_gives_states_bytes_and_phases_for_each_tag(node):
    job = node.puppet("job", tags=("weights",), size=8 * MiB)
    job(f"fill('cache', {4 * MiB}, backup='none'); memory.on_resume(dict, 'cache')")
    (result,) = node.agent.pause("job", holder="me")
    cache, weights = result.report.tags
    assert (cache.freed_bytes, cache.copied_bytes, cache.discarded) == (4 * MiB, 0, True)
    assert (weights.freed_bytes, weights.copied_bytes, weights.discarded) == (
        8 * MiB,
        8 * MiB,
        False,
    )
    assert (weights.state, list(weights.holders)) == (Tag.STATE_PAUSED, ["me"])
    (device,) = result.report.devices
    assert (device.device, device.measured_bytes > 11 * MiB, device.free_bytes > 0) == (
        "host",
        True,
        True,
    )
    phases = result.report.phases
    assert min(phases.drain_seconds, phases.copy_seconds, phases.map_seconds) > 0

    (result,) = node.agent.resume("job", "weights", holder="me")
    assert [tag.restored_bytes for tag in result.report.tags] == [8 * MiB]
    assert node.states() == ["PARTLY_PAUSED"]
    assert dict(result.workload.status.bytes_to_resume) == {"host": 4 * MiB}


def test_selectors(node):
    first = node.puppet("a", labels={"team": "x", "tier": "1"})
    node.puppet("b", labels={"team": "x"})
    listed = node.agent.workloads()
    assert listed[0].verified.uid == os.geteuid()
    for selector, expected in [
        (Selector(pid=first.pid), ["a"]),
        (Selector(workload_id=listed[1].workload_id), ["b"]),
        (Selector(labels={"team": "x"}), ["a", "b"]),
        (Selector(labels={"team": "x", "tier": "1"}), ["a"]),
        (Selector(device="host", name="b"), ["b"]),
        (Selector(owner=listed[0].verified.owner), ["a", "b"]),
    ]:
        assert names(node.agent.pause(selector)) == names(node.agent.resume(selector)) == expected
    for selector in ("c", Selector(name="b", pid=first.pid), Selector(labels={"tier": ""})):
        with refused("WORKLOAD_NOT_FOUND", "Attached: a, b"):
            node.agent.pause(selector)
    for call in (node.agent.pause, node.agent.resume, node.agent.trim, node.agent.workloads):
        with refused("BAD_REQUEST", "never means everything"):
            call("")
    with refused("AMBIGUOUS_SELECTOR", "matches a, b"):
        node.agent.workload(Selector(device="host"))
    with refused("UNSUPPORTED_VERSION", "too old"):
        node.agent.pause(
            Selector.FromString(Selector(device="host").SerializeToString() + b"\xf8\x07\x01")
        )


def test_bad_requests_change_nothing(node):
    node.puppet("a", tags=("weights", "cache")), node.puppet("b")
    with refused("UNKNOWN_TAG", "b: There is no tag 'cache'. The tags are 'weights'"):
        node.agent.pause(Selector(device="host"), "cache")
    for options in ({"drain_timeout": -1}, {"drain_timeout": float("nan")}, {"holder": "x" * 129}):
        with refused("BAD_REQUEST"):
            node.agent.pause("a", **options)
    with refused("CHECKPOINT_UNAVAILABLE", "--allow-checkpoint"):
        node.agent.pause(Selector(pid=os.getpid()), allow_checkpoint=True)
    with refused("BAD_REQUEST", "both sides"):
        node.agent.swap("a", "a")
    assert node.states() == ["ACTIVE", "ACTIVE"]


def test_a_local_resume_does_not_take_back_what_a_scheduler_holds(node):
    job = node.puppet("job")
    node.agent.pause("job", holder="scheduler")
    job("memory.pause(); memory.resume(); None")
    (result,) = node.agent.resume("job", holder="another")
    assert (result.report.tags[0].changed, node.states()) == (False, ["PAUSED"])
    node.agent.resume("job", force=True)
    assert job("intact()")


def test_a_stale_generation_is_refused(node):
    job = node.puppet("job")
    seen = node.agent.workloads()[0].status.generation
    job("memory.pause(); memory.resume(); None")
    with refused("STALE_GENERATION", f"generation {seen + 2}, not {seen}"):
        node.agent.pause("job", if_generation=seen)
    assert node.agent.pause("job", if_generation=seen + 2)[0].report.generation == seen + 3


def test_a_name_cannot_be_taken_from_its_holder(node):
    first = node.puppet("job")
    second = node.puppet()
    assert second("memory.attach('job')") == {"reason": "WORKLOAD_NAME_TAKEN"}
    assert [workload.verified.pid for workload in node.agent.workloads()] == [first.pid]
    assert first("memory.detach(); memory.attach('job')")
    first.stop()
    assert second("memory.attach('job')")


def test_a_swap_does_both_or_neither(node):
    out, back = node.puppet("out"), node.puppet("back")
    out("fill('cache', 4096, backup='none'); blocks.pop(); memory.on_resume(dict, 'cache')")
    node.agent.pause("back")
    back("remove = memory.on_resume(lambda: 1 / 0)")
    with refused("CALLBACK_FAILED", "back: .*The pause was undone, and on_resume reloaded cache"):
        node.agent.swap("out", "back", request_id="swap")
    assert node.states() == ["PAUSED", "ACTIVE"]
    assert out("intact()")
    back("remove()")
    reply = node.agent.swap(Target(selector=Selector(name="out")), "back", request_id="swap")
    assert (names(reply.paused), names(reply.resumed)) == (["out"], ["back"])
    assert node.states() == ["ACTIVE", "PAUSED"]
    assert back("intact()")


def test_reclaim_takes_the_lowest_priority_and_then_the_longest_idle(node):
    jobs = {name: node.puppet(name, size=4 * MiB) for name in ("idle", "busy", "vip", "spare")}
    jobs["busy"]("loop()")
    options = {"priorities": {"vip": 9, "spare": -1}}

    def victims(reply):
        return names(step.result for step in reply.steps)

    plan = node.agent.reclaim("host", "16MiB", dry_run=True, **options)
    assert (victims(plan), plan.freed_bytes) == (["spare", "idle", "busy", "vip"], 16 * MiB)
    with refused("TOO_LITTLE_TO_RECLAIM", "Only 12.0 MiB of 13.0 MiB") as caught:
        node.agent.reclaim("host", "13MiB", max_priority=0, **options)
    assert caught.value.metadata["available_bytes"] == str(12 * MiB)
    with refused("DEVICE_NOT_FOUND", "host"):
        node.agent.reclaim(7, 1)
    assert node.states() == ["ACTIVE"] * 4

    reply = node.agent.reclaim("host", "5MiB", request_id="once", **options)
    assert (victims(reply), reply.freed_bytes) == (["spare", "idle"], 8 * MiB)
    node.server.kill()
    node.server.start()
    again = node.agent.reclaim("host", "5MiB", request_id="once", **options)
    assert (sorted(victims(again)), again.freed_bytes) == (["idle", "spare"], 8 * MiB)
    assert node.states() == ["ACTIVE", "PAUSED", "PAUSED", "ACTIVE"]


def test_watch_starts_from_a_snapshot_and_follows_every_change(node):
    node.puppet("other")
    job = node.puppet("job")
    events = node.agent.watch("job", timeout=60)
    assert [workload.claimed.name for workload in next(events).snapshot.workloads] == ["job"]
    node.agent.pause("other"), node.agent.pause("job"), job("memory.resume(force=True)")
    node.wait_for("ACTIVE", which="job")
    job.stop()
    states = []
    while (event := next(events)).HasField("changed"):
        states.append(event.changed.status.State.Name(event.changed.status.state)[6:])
    assert list(dict.fromkeys(states)) == ["PAUSING", "PAUSED", "RESUMING", "ACTIVE"]
    assert event.removed.claimed.name == "job"


def test_a_watcher_that_does_not_read_blocks_nobody_and_catches_up(node):
    job = node.puppet("job", labels={f"{i:0300}": "v" * 250 for i in range(64)})
    events = node.agent.watch(timeout=120)
    next(events)
    job("fill('quick', 4096, backup='none')")
    job("for _ in range(500): memory.pause('quick'), memory.resume('quick')")
    final = node.agent.pause("job")[0].report.generation
    snapshots = 0
    for event in events:
        snapshots += event.HasField("snapshot")
        views = [*event.snapshot.workloads, event.changed]
        if any(view.status.generation == final for view in views):
            break
    assert snapshots >= 1


def test_a_watch_does_not_hold_up_a_shutdown(node):
    events = node.agent.watch()
    next(events)
    node.server.process.terminate()
    with refused("SHUTTING_DOWN"):
        next(events)
    assert node.server.process.wait() == 0
    assert not node.socket.exists()


def test_metrics_follow_a_workload_and_vanish_with_it(node):
    job, metric = node.puppet("job", size=4 * MiB), node.server.metric
    assert metric("tensoryard_agent_resident_bytes", workload="job", tag="weights") == 4 * MiB
    node.agent.pause("job")
    with refused("UNKNOWN_TAG"):
        node.agent.resume("job", "nope")
    for name in ("paused_bytes", "disk_backup_bytes"):
        assert metric(f"tensoryard_agent_{name}", workload="job", device="host") == 4 * MiB
    assert metric("tensoryard_agent_workloads", state="paused") == 1
    assert (
        metric("tensoryard_agent_phase_duration_seconds_count", operation="pause", phase="copy")
        == 1
    )
    assert metric("tensoryard_agent_failures_total", operation="Resume", reason="UNKNOWN_TAG") == 1
    job.stop()
    wait_until(lambda: not node.agent.workloads())
    assert not [sample for sample in node.server.metrics() if "workload" in sample.labels]


def test_without_nvml_the_host_is_still_listed(node):
    reply = node.agent.devices()
    if not reply.nvml_error:
        pytest.skip("this machine has NVML")
    (host,) = reply.devices
    assert (host.device, host.free_bytes > 0) == ("host", True)


def test_a_read_only_token_cannot_pause(tmp_path):
    (tokens := tmp_path / "tokens").write_text(f"{'r' * 16} dashboard read\n")
    with open_node("--token-file", tokens) as node:
        node.puppet("job")
        agent = AgentClient(node.server.address, token="r" * 16)
        assert len(agent.workloads()) == 1
        with refused("READ_ONLY_CREDENTIAL"):
            agent.pause("job")

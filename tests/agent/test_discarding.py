"""A scheduler never leaves a job with zeros that it does not expect, nor undoes the job's pause."""

import pytest

from tests.jobs import MiB, refused


@pytest.fixture
def job(node):
    job = node.puppet("job", tags=())
    job(f"fill('state', {MiB}, backup='none')")
    return job


@pytest.mark.parametrize("callback", ["", "memory.on_resume(dict)"], ids=["", "for any tag"])
def test_a_pause_backs_up_what_the_job_could_not_fill_again(node, job, callback):
    job(callback or "None")
    (report,) = node.agent.pause("job")[0].report.tags
    assert (report.discarded, report.copied_bytes, report.freed_bytes) == (False, MiB, MiB)
    assert not node.agent.resume("job")[0].report.tags[0].discarded
    assert job("intact()")


def test_reclaim_and_a_failed_swap_lose_nothing(node, job):
    assert node.agent.reclaim("host", MiB).freed_bytes == MiB
    node.agent.resume("job")
    assert job("intact()")

    node.puppet("broken")("memory.on_resume(lambda: 1 / 0)")
    node.agent.pause("broken")
    with refused("CALLBACK_FAILED", r"The pause was undone\.$"):
        node.agent.swap(pause="job", resume="broken")
    assert job("intact()")


def test_a_job_that_can_know_has_its_contents_discarded(node, job):
    node.agent.pause("job")
    node.agent.resume("job")
    assert job("memory.pause().tags[0].discarded")
    assert job("memory.resume(); intact()") is False

    job("memory.on_resume(lambda: ctypes.memmove(*blocks[0], len(blocks[0][1])), 'state')")
    (report,) = node.agent.pause("job")[0].report.tags
    assert (report.discarded, report.copied_bytes) == (True, 0)
    node.agent.resume("job")
    assert job("intact()")


def test_by_default_neither_the_job_nor_an_operator_undoes_the_others_pause(node, job):
    node.agent.pause("job")
    job("memory.resume()")
    assert node.states() == ["PAUSED"]
    job("memory.pause()")
    assert list(node.agent.resume("job")[0].report.tags[0].holders) == ["workload"]
    job("memory.resume()")
    assert node.states() == ["ACTIVE"]

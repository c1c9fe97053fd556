import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from tensoryard import memory
from tensoryard.api.memory.v1.workload_pb2 import Tag
from tensoryard.memory.workload import WORKLOAD
from tests.jobs import refused
from tests.memory.tensors import same, tagged
from tests.servers import wait_until


@pytest.fixture
def background():
    with ThreadPoolExecutor(8) as pool:
        yield pool.submit


@pytest.fixture
def weights(tag):
    return tagged(tag)


def wait_for_pausing(tag):
    wait_until(lambda: WORKLOAD.tags[tag].state == Tag.STATE_PAUSING)


def test_a_pause_waits_for_the_lease_and_lets_nested_ones_through(tag, weights, background):
    with memory.lease():
        pause = background(memory.pause, tag)
        wait_for_pausing(tag)
        with memory.lease(tag, timeout=0), memory.lease(timeout=0):
            assert same(*weights)
        with refused("LEASE_TIMEOUT", "under way"):
            background(memory.lease(timeout=0).__enter__).result()
        assert not pause.done()
    assert pause.result().tags[0].changed


def test_a_pause_that_runs_out_of_time_changes_nothing(tag, weights, background):
    with memory.lease(tag), refused("DRAIN_TIMEOUT", "MainThread still held a lease"):
        background(memory.pause, tag, timeout=0.05).result()
    with memory.lease(tag, timeout=0):
        assert same(*weights)


def test_a_lease_waits_for_its_own_tags_only(new_tag, background):
    first, second = new_tag(), new_tag()
    weights, cache = tagged(first), tagged(second)

    def read(pair, *tags):
        with memory.lease(*tags):
            return same(*pair)

    memory.pause(first, second)
    wants_first, wants_all = background(read, weights, first), background(read, cache)
    memory.resume(first)
    assert wants_first.result()
    with pytest.raises(TimeoutError, match=f"{second} stayed paused"), memory.lease(timeout=0.01):
        pass
    assert not wants_all.done()
    memory.resume(second)
    assert wants_all.result()


def test_pausing_inside_a_lease_is_an_error_unless_the_tags_differ(new_tag):
    first, second = new_tag(), new_tag()
    _tensors = tagged(first), tagged(second)
    with memory.lease(first):
        with refused("WOULD_DEADLOCK"):
            memory.pause(first)
        assert memory.pause(second).tags[0].changed


@pytest.mark.slow
def test_a_stream_of_overlapping_leases_cannot_starve_a_pause(tag, weights, background):
    stop = threading.Event()

    def read_until_stopped():
        while not stop.is_set():
            with memory.lease(tag):
                assert same(*weights)
                stop.wait(0.002)

    readers = [background(read_until_stopped) for _ in range(6)]
    try:
        for _ in range(30):
            assert memory.pause(tag).tags[0].changed
            memory.resume(tag)
    finally:
        stop.set()
    for reader in readers:
        reader.result()


def test_a_long_lease_yields_at_its_safe_points(tag, weights, background):
    def cycle():
        report = memory.pause(tag)
        memory.resume(tag)
        return report

    with memory.lease(), memory.lease(tag):
        done = background(cycle)
        while not done.done():
            memory.safe_point()
            assert same(*weights)
        assert done.result().tags[0].changed
        with refused("DRAIN_TIMEOUT"):  # The lease is held again.
            background(memory.pause, tag, timeout=0.01).result()


def test_async_leases_wait_without_blocking_the_loop(tag, weights):
    async def read(timeout=None):
        async with memory.lease(tag, timeout=timeout):
            return same(*weights)

    async def scenario():
        memory.pause(tag)
        waiting, abandoned = asyncio.create_task(read()), asyncio.create_task(read())
        with refused("LEASE_TIMEOUT"):
            await read(timeout=0.01)
        abandoned.cancel()
        await asyncio.to_thread(memory.resume, tag)
        assert await waiting

    asyncio.run(scenario())
    assert memory.pause(tag, timeout=0).tags[0].changed  # No lease was left behind.


def test_a_task_started_inside_a_lease_is_nested_and_a_stranger_is_not(tag, weights, background):
    async def read():
        async with memory.lease(tag, timeout=0.01):
            return same(*weights)

    async def stranger(go):
        await go.wait()
        return await read()

    async def scenario():
        other = asyncio.create_task(stranger(go := asyncio.Event()))
        async with memory.lease(tag):
            pause = background(memory.pause, tag)
            wait_for_pausing(tag)
            assert await asyncio.create_task(read())
            go.set()
            with refused("LEASE_TIMEOUT"):
                await other
        return pause

    assert asyncio.run(scenario()).result().tags[0].changed


@pytest.mark.filterwarnings("ignore:.*(fork|worker processes)")
@pytest.mark.parametrize("backup", ["disk", "pageable"])
@pytest.mark.parametrize("paused_at_fork", [False, True])
def test_forked_data_loader_workers_keep_working(tag, backup, paused_at_fork):
    table, expected = tagged(tag, device="cpu", backup=backup)

    class Rows(torch.utils.data.Dataset):
        def __len__(self):
            return 16

        def __getitem__(self, index):
            with memory.lease(tag, timeout=30):
                return int(table[index])

    if paused_at_fork:
        memory.pause(tag)
    rows = iter(torch.utils.data.DataLoader(Rows(), num_workers=2, multiprocessing_context="fork"))
    memory.pause(tag)
    assert [int(row) for row in rows] == expected[:16].tolist()
    memory.resume(tag)
    assert same(table, expected)


@pytest.mark.parametrize("call", [memory.pause, memory.lease])
@pytest.mark.parametrize("timeout", [float("nan"), "1"])
def test_a_timeout_must_be_a_number(call, timeout):
    with refused("BAD_REQUEST", "number of seconds"):
        call(timeout=timeout)


@pytest.mark.parametrize("timeout", [None, float("inf")])
def test_a_wait_may_be_endless(tag, timeout):
    tensor, expected = tagged(tag)
    memory.pause(tag, timeout=timeout)
    threading.Timer(0.05, memory.resume, [tag]).start()
    with memory.lease(tag, timeout=timeout):
        assert same(tensor, expected)

"""What the agent adds to a pause, what it takes to run, and whether anything leaks."""

import sys
from statistics import median

import psutil

from tensoryard.agent.operations.requests import REMEMBERED
from tensoryard.sizes import MiB
from tests.benchmarks.table import show, timed
from tests.jobs import ONE_THREAD, ROOT, open_node
from tests.servers import wait_until

CYCLES, WORKLOADS = 1000, 200


def overhead(node):
    job = node.puppet("job", tags=())
    job(f"fill('cache', {MiB}, backup='none')")
    local, remote = [], []
    for _ in range(300):
        local.append(job("t = time.perf_counter(); memory.pause(); time.perf_counter() - t"))
        job("memory.resume(); None")
        remote.append(timed(lambda: node.agent.pause("job")))
        node.agent.resume("job")
    job.stop()
    ours, theirs = median(remote) * 1e3, median(local) * 1e3
    figure = f"{ours - theirs:.2f} ms ({ours:.2f} against {theirs:.2f})"
    show("Pause by RPC, over an in-process pause", figure, "<= 5 ms", ours - theirs <= 5)


def crowd(node):
    parent = node.puppet()
    parent(f"""
        import os
        for index in range({WORKLOADS}):
            if not os.fork():
                fill('weights', 4096), memory.attach(f'job-{{index}}')
                os.read(0, 1), os._exit(0)
    """)
    wait_until(lambda: len(node.agent.workloads()) == WORKLOADS)
    for index in range(WORKLOADS):
        node.agent.pause(f"job-{index}")
    node.server.metrics()
    listing = median(timed(node.agent.workloads) for _ in range(9))
    agent = psutil.Process(node.server.process.pid)
    size = agent.memory_info().rss / 1e6
    has_torch = any("libtorch" in mapping.path for mapping in agent.memory_maps())
    what = f"agent's RSS with {WORKLOADS} workloads"
    show(what, f"{size:.0f} MB", "< 150 MB, no torch", size < 150 and not has_torch)
    show("ListWorkloads, asking each of them", f"{listing * 1e3:.0f} ms")
    parent.stop()


def endurance(node):
    def train(steps):
        job = (sys.executable, ROOT / "examples/job.py", "trainer", steps, 64)
        return node.start(*job, env=ONE_THREAD)

    def cycle(count):
        for _ in range(count):
            losses.append(job.read())
            node.agent.pause("trainer")
            while job.has_spoken():
                losses.append(job.read())
            node.agent.resume("trainer")
        return [(each.memory_info().rss, each.num_fds()) for each in processes]

    job, losses = train(10**9), []
    processes = [psutil.Process(pid) for pid in (job.pid, node.server.process.pid)]
    cycle(1)
    for _ in range(REMEMBERED):  # These fill the bounded memories of request ids.
        node.agent.pause("trainer")
    node.agent.resume("trainer")
    before, after = cycle(200), cycle(CYCLES)
    job.stop()
    for who, (rss, files), (rss_after, files_after) in zip(
        ("job", "agent"), before, after, strict=True
    ):
        grown, opened = (rss_after - rss) / MiB, files_after - files
        figure = f"{grown:+.1f} MiB, {opened:+} descriptors"
        show(f"{who} over {CYCLES} cycles", figure, "flat", grown < 2 and opened <= 0)
    plain = train(len(losses))
    same = losses == [plain.read() for _ in losses]
    show(
        f"{len(losses)} losses against an unpaused run", "same" if same else "differ", "same", same
    )


if __name__ == "__main__":
    print("MemoryAgent")
    for benchmark in (overhead, crowd, endurance):
        with open_node() as node:
            benchmark(node)

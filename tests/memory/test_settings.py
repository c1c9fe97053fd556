from pathlib import Path

import pytest

from tensoryard import host
from tensoryard.memory.settings import default_budget
from tensoryard.sizes import GiB, parse_size
from tests.jobs import refused, run_python

V2 = {
    "proc/self/cgroup": "0::/pod/box\n",
    "sys/fs/cgroup/pod/box/memory.max": "max\n",
    "sys/fs/cgroup/pod/memory.max": f"{8 * GiB}\n",
    "sys/fs/cgroup/pod/memory.current": f"{6 * GiB}\n",
    "sys/fs/cgroup/pod/memory.stat": f"anon 5\ninactive_file {GiB}\n",
}
# In a container, the cgroup that /proc names is mounted at the top.
V1 = {
    "proc/self/cgroup": "5:cpu,cpuacct:/docker/box\n4:memory:/docker/box\n",
    "sys/fs/cgroup/memory/memory.limit_in_bytes": f"{8 * GiB}\n",
    "sys/fs/cgroup/memory/memory.usage_in_bytes": f"{6 * GiB}\n",
    "sys/fs/cgroup/memory/memory.stat": f"total_inactive_file {GiB}\n",
}


@pytest.mark.parametrize(
    ("files", "limit", "available"),
    [(V2, 8, 3), (V1, 8, 3), ({"proc/self/cgroup": "0::/\n"}, 64, 40)],
)
def test_the_room_is_the_tightest_limit_around_the_process(tmp_path, files, limit, available):
    meminfo = f"MemTotal: {64 << 20} kB\nMemAvailable: {40 << 20} kB\n"
    for name, text in (files | {"proc/meminfo": meminfo}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert host.room(tmp_path) == host.Room(limit * GiB, available * GiB)


@pytest.mark.parametrize(
    ("available", "held", "ranks", "budget"),
    [(90, 0, "", 50), (10, 0, "", 8), (10, 20, "", 28), (40, 0, "4", 8), (0, 0, "0", 0)],
)
def test_the_default_budget_leaves_the_job_room(available, held, ranks, budget):
    assert default_budget(host.Room(100, available), held, ranks) == budget


@pytest.mark.skipif(not Path("/dev/shm").is_dir(), reason="there is no tmpfs to try")
def test_the_default_backup_folder_is_never_in_ram():
    code = """
        from tensoryard.memory.workload import WORKLOAD
        WORKLOAD.start()
        print(WORKLOAD.settings.backup_dir)
    """
    assert host.is_in_memory(Path("/dev/shm"))
    assert not host.is_in_memory(Path(run_python(code, {"TMPDIR": "/dev/shm"})))


@pytest.mark.parametrize(
    ("text", "size"),
    [(4096, 4096), ("40GiB", 40 * GiB), ("1.5 Gi", 3 * GiB // 2), ("2G", 2 * 10**9), ("7b", 7)],
)
def test_sizes(text, size):
    assert parse_size(text) == size


@pytest.mark.parametrize("text", ["", "-1", "lots", "1,5GiB"])
def test_bad_sizes(text):
    with refused("BAD_REQUEST", "is not a size"):
        parse_size(text)


def test_the_first_use_stops_nccl_from_registering_a_graphs_buffers():
    code = """
        import os
        from tensoryard import memory
        os.environ.pop("NCCL_GRAPH_REGISTER", None)
        memory.stats()
        print(os.environ["NCCL_GRAPH_REGISTER"])
    """
    assert run_python(code) == "0"

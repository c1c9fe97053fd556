import inspect
import os

import pytest
import torch

from tensoryard import memory
from tensoryard.memory import compat
from tensoryard.memory.compat import configure_subprocess, torch_memory_saver
from tests.jobs import MiB, refused, run_python
from tests.memory.tensors import noise, same


def test_every_public_name_and_parameter_of_the_original_is_there():
    original = pytest.importorskip("torch_memory_saver")

    def surface(saver):
        members = inspect.getmembers_static(saver, lambda member: not inspect.isclass(member))
        return {
            name: [(p.name, p.default) for p in inspect.signature(member).parameters.values()]
            if inspect.isfunction(member)
            else None
            for name, member in members
            if not name.startswith("_")
        }

    assert surface(torch_memory_saver) == surface(original.torch_memory_saver)
    assert {"torch_memory_saver", "configure_subprocess"} <= set(compat.__all__)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"enable_cpu_backup": True},
        {"enable_cpu_backup": True, "cpu_backup_backend": "mmap"},
        {"enable_disk_backup": True},
    ],
)
def test_a_region_keeps_its_contents_only_when_asked(tag, options):
    expected = noise(16 * MiB)
    with torch_memory_saver.region(tag=tag, **options):
        tensor = expected.cuda()
        with torch_memory_saver.disable():
            outside = expected.cuda()
    assert torch_memory_saver.get_cpu_backup(tensor) is None
    torch_memory_saver.pause(tag)
    backup = torch_memory_saver.get_cpu_backup(tensor)
    assert same(backup, expected) if options else backup is None
    assert same(outside, expected)
    torch_memory_saver.resume(tag)
    assert same(tensor, expected if options else torch.zeros_like(expected))


def test_each_region_of_a_tag_has_its_own_backup(tag):
    expected, tensors = noise(), []
    for keep in (False, True, False):
        with torch_memory_saver.region(tag, enable_cpu_backup=keep):
            tensors.append(expected.cuda())
    torch_memory_saver.pause(tag)
    torch_memory_saver.resume(tag)
    assert [same(tensor, expected) for tensor in tensors] == [False, True, False]


def test_graphs_and_settings(tag, tmp_path):
    torch_memory_saver.set_disk_backup_dir(str(tmp_path / "new"))
    torch_memory_saver.memory_margin_bytes = MiB
    torch_memory_saver.retain_cpu_backup = False
    assert (torch_memory_saver.memory_margin_bytes, torch_memory_saver.retain_cpu_backup) == (
        MiB,
        False,
    )
    assert (tmp_path / "new").is_dir()
    graph, source = torch.cuda.CUDAGraph(), noise().cuda()
    with torch_memory_saver.cuda_graph(graph, tag=tag):
        result = source.clone()
    torch_memory_saver.pause(tag)
    assert memory.stats()[tag].paused_bytes > 0
    torch_memory_saver.resume(tag)
    graph.replay()
    assert same(result, source.cpu())
    with refused("BAD_REQUEST", "Choose one"):
        torch_memory_saver.region(tag, True, True)


def test_configure_subprocess_preloads_the_hook_for_the_block_only():
    code = "from tensoryard.memory import native; print(native.is_preloaded())"
    before = dict(os.environ)
    with configure_subprocess():
        assert run_python(code) == "True"
    assert dict(os.environ) == before
    assert run_python(code) == "False"

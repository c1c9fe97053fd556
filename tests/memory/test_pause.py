import ctypes
import os
import resource
import sys
import threading
from pathlib import Path

import pytest
import torch

from tensoryard import memory
from tensoryard.memory import native
from tensoryard.memory.compat import torch_memory_saver
from tests.fake_cuda import control
from tests.jobs import MiB, refused, run_python
from tests.memory.tensors import DEVICE, noise, same, tagged


def backup_files(folder):
    links = Path("/proc/self/fd").iterdir()
    return [link for link in links if link.exists() and str(folder) in os.readlink(link)]  # noqa: PTH115


@pytest.mark.parametrize("backup", ["auto", "host", "pageable", "disk"])
def test_contents_and_addresses_come_back(tag, backup):
    tensor, expected = tagged(tag, 21 * MiB + 4, backup=backup)
    address, size = tensor.data_ptr(), memory.stats()[tag].resident_bytes
    for _ in range(2):
        (report,) = memory.pause(tag).tags
        stats = memory.stats()[tag]
        assert report.freed_bytes == report.copied_bytes == stats.paused_bytes == size
        assert (stats.paused, stats.resident_bytes) == (True, 0)
        on_disk = backup == "disk" or (backup, DEVICE) == ("auto", "cpu")
        assert (stats.disk_backup_bytes, stats.host_backup_bytes) == (
            size * on_disk,
            size * (not on_disk),
        )
        assert memory.resume(tag).tags[0].restored_bytes == size
        assert same(tensor, expected)
        assert tensor.data_ptr() == address
        assert memory.stats()[tag].disk_backup_bytes == memory.stats()[tag].host_backup_bytes == 0
        tensor.copy_(expected := noise(21 * MiB + 4))


def test_discarded_contents_come_back_as_zeros(tag):
    tensor, _ = tagged(tag, backup="none")
    (report,) = memory.pause(tag).tags
    assert (report.discarded, report.copied_bytes) == (True, 0)
    memory.resume(tag)
    assert not tensor.cpu().any()


def test_pausing_twice_and_resuming_when_active_are_reported_no_ops(tag):
    tensor, expected = tagged(tag)
    reports = [call(tag) for call in (memory.resume, memory.pause, memory.pause, memory.resume)]
    assert [report.tags[0].changed for report in reports] == [False, True, False, True]
    assert reports[2].tags[0].freed_bytes == 0
    assert reports[1].generation == reports[2].generation == reports[3].generation - 1
    assert same(tensor, expected)


def test_the_freed_bytes_are_measured(tag):
    _tensor, _ = tagged(tag, 64 * MiB)
    assert memory.pause(tag).devices[0].measured_bytes >= 60 * MiB
    assert memory.resume(tag).devices[0].measured_bytes <= -60 * MiB


@pytest.mark.parametrize("call", [memory.pause, memory.resume, memory.lease, memory.mark_changed])
def test_an_unknown_tag_is_refused_with_the_list(tag, call):
    tagged(tag)
    with refused("UNKNOWN_TAG", f"'wieghts'.*{tag}"):
        call("wieghts")
    with refused("BAD_REQUEST", "each tag as a string.*Got a list"):
        call([tag])


def test_only_the_named_tag_is_paused(new_tag):
    first, second = new_tag(), new_tag()
    _tensor, (other, expected) = tagged(first), tagged(second)
    memory.pause(first)
    assert same(other, expected)
    assert not memory.stats()[second].paused


def test_adding_to_a_paused_tag_raises(tag):
    _tensor = tagged(tag)
    memory.pause(tag)
    with refused("TAG_PAUSED", tag):
        tagged(tag)


def test_freed_tensors_cost_nothing(tag):
    kept, expected = tagged(tag, 16 * MiB)
    freed_before, freed_during = tagged(tag, 32 * MiB), tagged(tag, 24 * MiB)
    del freed_before
    assert memory.pause(tag).tags[0].copied_bytes == 40 * MiB
    del freed_during
    assert memory.resume(tag).tags[0].restored_bytes == 16 * MiB
    assert same(kept, expected)


def test_memory_returns_only_when_every_holder_has_resumed(tag):
    _tensor = tagged(tag)
    memory.pause(tag, holder="a")
    memory.pause(tag, holder="b")
    with pytest.warns(UserWarning, match=r"Still paused.*by b"):
        memory.resume(tag, holder="a")
    assert memory.stats()[tag].holders == {"b"}
    assert memory.resume(tag, force=True).tags[0].changed


def test_a_read_only_tag_is_copied_once_and_again_after_a_change(tag):
    tensor, expected = tagged(tag, readonly=True)

    def cycle():
        copied = memory.pause(tag).tags[0].copied_bytes
        memory.resume(tag)
        assert same(tensor, expected)
        return copied > 0

    assert [cycle(), cycle()] == [True, False]
    memory.mark_changed(tag)
    assert [cycle(), cycle()] == [True, False]
    tensor.data.copy_(expected := noise())  # Autograd cannot see this one.
    assert [cycle(), cycle()] == [True, False]
    expected[[5, 70_001]] = expected[[70_001, 5]]  # A plain sum would miss these two.
    tensor.data.copy_(expected)
    assert [cycle(), cycle()] == [True, False]
    tensor.data.copy_(expected := expected ^ -(2**31))
    assert [cycle(), cycle()] == [True, False]


@pytest.mark.parametrize("backup", ["disk", "pageable"])
def test_read_only_memory_keeps_what_numpy_and_a_fused_optimizer_write(tag, backup):
    model = torch.nn.Linear(4, 4)
    memory.adopt(model, tag, backup=backup, readonly=True)
    model(torch.ones(4)).sum().backward()
    fused = torch.optim.AdamW(model.parameters(), lr=1, fused=True).step
    for write in (dict, fused, lambda: model.weight.detach().numpy().fill(3)):
        write()
        expected = model.weight.detach().clone()
        memory.pause(tag)
        memory.resume(tag)
        assert same(model.weight, expected)


def test_backups_past_the_host_budget_go_to_disk(tag):
    tensors = [tagged(tag, 16 * MiB, backup="pageable") for _ in range(3)]
    memory.configure(host_budget=native.host_bytes() + 40 * MiB)
    memory.pause(tag)
    stats = memory.stats()[tag]
    assert (stats.host_backup_bytes, stats.disk_backup_bytes) == (32 * MiB, 16 * MiB)
    memory.resume(tag)
    assert all(same(*pair) for pair in tensors)


@pytest.mark.parametrize("backup", ["host", "pageable", "disk"])
def test_a_paused_tensor_can_be_read_from_its_backup(tag, backup):
    tensor, expected = tagged(tag, 6 * MiB, backup=backup)
    view = tensor.view(1536, -1)[300:1200:3, 5:].t()
    with refused("BAD_REQUEST", "not paused"):
        memory.read_backup(view)
    memory.pause(tag)
    assert torch.equal(memory.read_backup(view), expected.view(1536, -1)[300:1200:3, 5:].t())
    assert memory.stats()[tag].paused


def test_backup_files_are_private_and_have_no_name(tag, tmp_path):
    memory.configure(backup_dir=tmp_path)
    _tensor = tagged(tag, backup="disk")
    memory.pause(tag)
    (link,) = backup_files(tmp_path)
    assert (link.stat().st_mode & 0o777, link.stat().st_nlink) == (0o600, 0)
    assert not list(tmp_path.iterdir())  # so a crash has nothing to leave behind
    memory.resume(tag)
    assert not backup_files(tmp_path)


def test_a_large_file_is_gone_before_the_next_needs_its_room(tag, small_disk):
    small_disk("48m")
    tensor, expected = tagged(tag, 40 * MiB, backup="disk")
    for _ in range(5):
        memory.pause(tag)
        memory.resume(tag)
    assert same(tensor, expected)


@pytest.mark.parametrize("call", ["stage_pause", "resume"])
def test_other_threads_run_while_the_bytes_move(tag, call, monkeypatch, tmp_path):
    def noted(*args):
        inside.append(call)
        outcome = function(*args)
        inside.clear()
        return outcome

    def watch():
        while not done.is_set():
            if inside:
                seen.set()
            done.wait(0.001)

    memory.configure(backup_dir=tmp_path)  # A CPU tensor moves no bytes to a backup in memory.
    _tensor = tagged(tag, 64 * MiB, backup="disk")
    function, inside, seen, done = getattr(native, call), [], threading.Event(), threading.Event()
    monkeypatch.setattr(native, call, noted)
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1000)  # Now only a call that releases the GIL lets the watcher in.
    (watcher := threading.Thread(target=watch)).start()
    try:
        for _ in range(50):
            if not seen.is_set():
                memory.pause(tag)
                memory.resume(tag)
    finally:
        done.set()
        sys.setswitchinterval(interval)
        watcher.join()
    assert seen.is_set()


def test_a_damaged_backup_is_never_restored(tag, tmp_path):
    memory.configure(backup_dir=tmp_path)
    tensor, expected = tagged(tag, 4 * MiB, backup="disk")
    memory.pause(tag)
    descriptor = int(backup_files(tmp_path)[0].name)
    byte = os.pread(descriptor, 1, 3 * MiB)
    os.pwrite(descriptor, bytes([byte[0] ^ 1]), 3 * MiB)
    with refused("CORRUPT_DATA", "checksum"):
        memory.resume(tag)
    assert memory.stats()[tag].resident_bytes == 0
    os.pwrite(descriptor, byte, 3 * MiB)
    memory.resume(tag)
    assert same(tensor, expected)


@pytest.fixture
def small_disk(tmp_path):
    """Puts backups on a file system of their own. Yields a function that sets its size."""
    libc = ctypes.CDLL(None)
    if libc.mount(b"none", bytes(tmp_path), b"tmpfs", 0, b"size=8m"):
        pytest.skip("mounting a small file system needs root")
    with pytest.warns(UserWarning, match="is in RAM"):
        memory.configure(backup_dir=tmp_path)
    remount = 32
    yield lambda size: libc.mount(None, bytes(tmp_path), None, remount, f"size={size}".encode())
    libc.umount2(bytes(tmp_path), 2)  # MNT_DETACH


@pytest.fixture(params=["file size limit", "full disk"])
def little_room(request):
    """Leaves 8 MiB for backups, until the function that it yields is called."""
    if request.param == "file size limit":
        if control.is_active():
            pytest.skip("the stand-in's device memory is a file too")
        before = resource.getrlimit(resource.RLIMIT_FSIZE)
        resource.setrlimit(resource.RLIMIT_FSIZE, (8 * MiB, before[1]))
        yield lambda: resource.setrlimit(resource.RLIMIT_FSIZE, before)
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
    else:
        resize = request.getfixturevalue("small_disk")
        yield lambda: resize("64m")


def test_with_no_room_on_disk_nothing_is_lost_not_even_what_would_be_discarded(
    new_tag, little_room
):
    kept, scratch = new_tag(), new_tag()
    tensors = [tagged(scratch, backup="none"), tagged(kept, 16 * MiB, backup="disk")]
    with refused("STORAGE_FULL", "TENSORYARD_BACKUP_DIR"):
        memory.pause(kept, scratch)
    with memory.lease(kept, scratch, timeout=0):
        assert all(same(*pair) for pair in tensors)
    little_room()
    memory.pause(kept)
    memory.resume(kept)
    assert same(*tensors[1])


@pytest.mark.parametrize("ending", ["", "memory.pause()"], ids=["active", "paused"])
def test_the_interpreter_exits_cleanly(ending):
    code = f"""
        import torch
        from tensoryard import memory
        model = torch.nn.Linear(512, 512).to({DEVICE!r})
        memory.adopt(model)
        {ending}
        print("done")
    """
    assert run_python(code) == "done"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"backup": "cloud"}, "one of auto, host"),
        ({"backup": "none", "readonly": True}, "cannot have backup='none'"),
    ],
)
def test_bad_options_are_refused(tag, options, message):
    with refused("BAD_REQUEST", message):
        tagged(tag, **options)


def test_what_is_added_to_a_tag_has_the_backup_that_it_asked_for_or_the_default(tag):
    scratch, _ = tagged(tag, 16 * MiB, backup="none")
    kept = [tagged(tag, 16 * MiB), tagged(tag, 16 * MiB, backup="pageable")]
    (report,) = memory.pause(tag).tags
    assert (report.freed_bytes, report.copied_bytes, report.discarded) == (48 * MiB, 32 * MiB, True)
    memory.resume(tag)
    assert all(same(*pair) for pair in kept)
    assert not scratch.cpu().any()

    scratch.copy_(expected := noise(16 * MiB))
    memory.adopt(scratch, tag)
    assert not memory.pause(tag).tags[0].discarded
    memory.resume(tag)
    assert same(scratch, expected)


def test_a_compat_region_on_the_tag_does_not_discard_what_is_adopted(tag):
    torch_memory_saver.region(tag)
    pair = tagged(tag)
    memory.pause(tag)
    memory.resume(tag)
    assert same(*pair)


def test_of_a_module_only_the_weights_that_a_reload_restores_are_discarded(tag):
    model = torch.nn.Linear(8, 8)
    model.register_buffer("rotary", torch.rand(8), persistent=False)
    model.register_buffer("running", torch.rand(8))
    model.weight_scale, model.hidden = (torch.nn.Parameter(torch.rand(8)) for _ in range(2))
    model.register_state_dict_post_hook(lambda _, state, *__: state.__delitem__("hidden"))
    model.to(DEVICE).table = torch.rand(8).to(DEVICE)
    model.bias.grad = torch.rand(8).to(DEVICE)
    kept = [model.rotary, model.running, model.weight_scale, model.hidden, model.table]
    pairs = [(x, x.detach().to("cpu", copy=True)) for x in [*kept, model.bias.grad]]
    memory.adopt(model, tag, backup="none")
    memory.pause(tag)
    assert memory.stats()[tag].resident_bytes == 0
    memory.resume(tag)
    assert all(same(*pair) for pair in pairs)
    assert not model.weight.cpu().any()


@pytest.mark.slow
def test_a_discarded_llama_predicts_the_same_after_its_reload(tag):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=64, num_hidden_layers=1, **sizes)
    model, tokens = transformers.LlamaForCausalLM(config), torch.arange(32)[None]
    saved = {name: value.clone() for name, value in model.state_dict().items()}
    expected = model(tokens).logits.detach()
    memory.adopt(model, tag, backup="none")
    memory.on_resume(lambda: model.load_state_dict(saved), tag)
    assert memory.pause(tag).tags[0].discarded
    memory.resume(tag)
    assert torch.equal(model(tokens).logits, expected)

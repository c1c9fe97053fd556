"""Using a paused tensor waits for the resume or raises, and never crashes."""

import gc
import signal
import sys
import threading
import traceback
from concurrent.futures import Future

import pytest
import torch

from tensoryard import memory
from tests.jobs import refused, run_python
from tests.memory.tensors import DEVICE, noise, same, tagged
from tests.servers import wait_until


def in_thread(work):
    """Starts `work`, and returns its future once it is done or the guard has it waiting."""
    future = Future()

    def run():
        try:
            future.set_result(work())
        except Exception as error:
            future.set_exception(error)

    def is_waiting():
        frame = sys._current_frames().get(thread.ident)
        return frame and traceback.extract_stack(frame)[-1].filename.endswith("paused.py")

    (thread := threading.Thread(target=run, daemon=True)).start()
    wait_until(lambda: future.done() or is_waiting())
    return future


USES = {
    "arithmetic": lambda x: x + 1,
    "a reduction of a view": lambda x: x.view(2, -1)[1].sum(),
    "in a list": lambda x: torch.cat([torch.empty_like(x), x]),
    "as a keyword": lambda x: torch.add(torch.empty(1, dtype=x.dtype), 1, out=x),
    "assignment": lambda x: x.__setitem__(0, 1),
    "through data": lambda x: x.data.zero_(),
    "foreach": lambda x: torch._foreach_zero_([x]),
    "an ATen op": lambda x: torch.ops.aten.neg.default(x),
    "resizing": lambda x: x.resize_(1 << 20),
    "its storage": lambda x: x.untyped_storage().copy_(noise().untyped_storage()),
    "DLPack": lambda x: x.__dlpack__(),
}


@pytest.mark.parametrize("use", USES)
def test_the_thread_that_paused_gets_an_error(tag, use):
    tensor, expected = tagged(tag)
    memory.pause(tag)
    with refused("TAG_PAUSED", tag):
        USES[use](tensor)
    memory.resume(tag)
    assert same(tensor, expected)


def test_another_thread_waits_and_its_write_is_kept(tag):
    tensor, _ = tagged(tag)
    view, expected = tensor[10:], noise()[10:]
    memory.pause(tag)
    write = in_thread(lambda: view.copy_(expected))
    assert not write.done()
    memory.resume(tag)
    write.result()
    assert same(view, expected)


@pytest.mark.parametrize("frozen", [False, True], ids=["", "after gc.freeze"])
def test_nothing_of_the_guard_is_left_after_the_resume(tag, frozen):
    def state():
        hooks = (torch.save, torch.cuda.CUDAGraph.replay, torch.UntypedStorage.copy_)
        return [type(each) for each in (model.weight, model.weight.grad)], hooks

    model = torch.nn.Linear(4, 4).to(DEVICE)
    model.weight.grad = torch.ones(4, 4).to(DEVICE)
    memory.adopt(model, tag)
    before = state()
    if frozen:
        gc.freeze()
    memory.pause(tag)
    gc.unfreeze()
    view = model.weight.t()
    assert isinstance(model.weight, torch.nn.Parameter)
    with refused("TAG_PAUSED"):
        model(torch.empty(4, device=DEVICE))
    memory.resume(tag)
    assert (state(), type(view)) == (before, torch.Tensor)


def test_a_failed_pause_lifts_the_guard_and_a_failed_resume_keeps_it(tag, tmp_path):
    tensor, expected = tagged(tag, backup="disk")
    memory.configure(backup_dir=tmp_path / "gone")
    (tmp_path / "gone").rmdir()
    with refused("DEVICE_FAILED"):
        memory.pause(tag)
    assert type(tensor) is torch.Tensor
    memory.configure(backup_dir=tmp_path)
    memory.pause(tag)
    remove = memory.on_resume(lambda: 1 / 0, tag)
    with refused("CALLBACK_FAILED"):
        memory.resume(tag)
    remove()
    with refused("TAG_PAUSED"):
        tensor.zero_()
    memory.resume(tag)
    assert same(tensor, expected)


def test_only_the_callback_sees_discarded_tensors_before_they_are_reloaded(tag):
    tensor, expected = tagged(tag, backup="none")
    reloading, seen = threading.Event(), []

    def bystander():
        reloading.wait()
        with refused("TAG_PAUSED", "being reloaded"):
            tensor.cpu()
        seen.append("nothing")

    def reload():
        reloading.set()
        thread.join()
        in_thread(lambda: tensor.copy_(expected)).result()

    (thread := threading.Thread(target=bystander, daemon=True)).start()
    memory.on_resume(reload, tag)
    memory.pause(tag)
    reader = in_thread(lambda: same(tensor, expected))
    memory.resume(tag)
    assert (reader.result(), seen) == (True, ["nothing"])


def test_a_compiled_model_is_stopped_too(tag):
    model = torch.nn.Linear(4, 4)
    memory.adopt(model, tag)
    compiled, x = torch.compile(model, backend="eager"), torch.ones(4)
    expected = compiled(x)
    memory.pause(tag)
    with refused("TAG_PAUSED"):
        compiled(x)
    memory.resume(tag)
    assert torch.equal(compiled(x), expected)


def test_an_array_of_a_paused_cpu_tensor_can_be_read_and_a_write_to_it_waits():
    code = """
        import threading, torch
        from tensoryard import memory
        memory.adopt(tensor := torch.ones(4096))
        array = tensor.numpy()
        memory.pause()
        (writer := threading.Thread(target=array.__setitem__, args=(0, 7))).start()
        writer.join(0.2)
        print(writer.is_alive(), array.sum())
        memory.resume(), writer.join()
        print(tensor[0].item())
    """
    assert run_python(code).split() == ["True", "4096.0", "7.0"]


def test_no_write_is_lost_that_was_under_way_when_the_pause_came(tag):
    tensor, stop, added = torch.zeros(1 << 20), threading.Event(), []
    memory.adopt(tensor, tag)

    def add():
        while not stop.is_set():
            added.append(tensor.add_(1) is tensor)

    (thread := threading.Thread(target=add, daemon=True)).start()
    for _ in range(10):
        wait_until(lambda before=len(added): len(added) > before)  # noqa: B008
        memory.pause(tag)
        memory.resume(tag)
    stop.set()
    thread.join()
    assert tensor.unique().tolist() == [len(added)]


@pytest.mark.parametrize("handler", ["", "import faulthandler; faulthandler.enable()"])
def test_a_real_segfault_still_ends_the_process(handler):
    code = f"""
        import ctypes
        from tensoryard import memory
        from tensoryard.memory import native
        from tensoryard.memory.workload import WORKLOAD
        native.allocate(WORKLOAD.define("default", None, None).name, native.HOST, 1)
        memory.pause(), memory.resume()
        {handler}
        memory.pause()
        print("paused", flush=True)
        ctypes.memset(ctypes.cast(ctypes.pythonapi.Py_IncRef, ctypes.c_void_p), 0, 1)
    """
    assert run_python(code, expect=-signal.SIGSEGV) == "paused"


def test_a_waiting_thread_does_not_keep_the_program_from_ending():
    code = f"""
        import threading, torch
        from tensoryard import Error, memory
        memory.adopt(tensor := torch.ones(4).to({DEVICE!r}))
        memory.pause()
        def use():
            try:
                tensor.zero_()
            except Error as error:
                print(error)
        threading.Thread(target=use).start()
    """
    assert "The program is ending" in run_python(code)

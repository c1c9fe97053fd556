"""The client's ways to call: options, handles, futures, interrupts, timings and what it shows."""

import contextlib
import copy
import gc
import signal
import threading
from concurrent.futures import CancelledError, ThreadPoolExecutor, wait

import pytest
import torch
import transformers
from torch import nn
from torch.testing import assert_close

import tensoryard
from tensoryard import errors
from tensoryard.client.executor.remote_tensor import RemoteTensor
from tests.executor.programs import execute, pair
from tests.servers import wait_until


def held_bytes(server):
    return server.metric("tensoryard_executor_handle_bytes")


def executing(server):
    return server.metric("tensoryard_rpc_in_flight", grpc_method="Execute")


@pytest.fixture
def own(server):
    """A connection whose tensors go with the test."""
    with tensoryard.connect(server.address) as tpu:
        yield tpu


@pytest.fixture(scope="module")
def linear(tpu):
    model, x = nn.Linear(3, 3), torch.randn(2, 3)
    return model, tpu.load(model, x), x


def test_options_leave_the_models_keywords_alone(tpu):
    def function(*, seed, keep, timeout):
        return seed + keep + timeout

    remote = tpu.load(function)
    given = {"seed": torch.ones(()), "keep": 2, "timeout": 3}
    assert remote(**given) == remote.options(seed=5).submit(**given).result() == 6
    with pytest.raises(errors.InvalidArgument, match="from 0 to"):
        remote.options(seed=-1)


def test_a_seed_is_given_or_else_drawn_only_for_a_random_model(tpu, linear):
    remote, x = tpu.load(nn.Dropout()), torch.ones(256)
    assert torch.equal(remote.options(seed=7)(x), remote.options(seed=7)(x))
    assert not torch.equal(remote.options(seed=7)(x), remote.options(seed=2**63 + 7)(x))
    torch.manual_seed(1)
    first, second = remote(x), remote(x)
    assert not torch.equal(first, second)
    torch.manual_seed(1)
    linear[1](linear[2])
    assert torch.equal(remote(x), first)


def test_examples_make_load_report_what_cannot_run(tpu):
    class Model(nn.Module):
        def forward(self, x):
            return torch.nonzero(x)

    with pytest.raises(errors.InvalidArgument, match=r"cannot run:\n.*test_calling\.py"):
        tpu.load(Model(), example_kwargs={"x": torch.ones(2)})


def test_timings_tell_the_phases_apart(tpu):
    remote, x = tpu.load(nn.Softplus(beta=3)), torch.ones(2)
    assert remote.timings is None
    remote(x)
    cold = remote.timings
    remote(x)
    warm = remote.timings
    assert min(cold.export, cold.compile, cold.queue, warm.transfer, warm.run) > 0
    assert warm.export == warm.compile == 0
    assert "compile 0.00 ms" in repr(warm)


def test_a_dynamic_shape_compiles_without_an_export(tpu):
    model = nn.Linear(3, 5)
    remote = tpu.load(model, torch.ones(2, 3), dynamic_shapes=({0: torch.export.Dim("n")},))
    x = torch.randn(7, 3)
    assert_close(remote(x), model(x))
    assert remote.timings.export == 0 < remote.timings.compile
    assert "tensor<7x5xf32>" in remote.stablehlo()
    assert "tensor<4x5xf32>" in remote.stablehlo(torch.ones(4, 3))


def test_precision_options_reach_the_program(tpu, linear):
    model, remote, x = linear
    assert "HIGHEST" in remote.stablehlo()
    fast = tpu.load(model, autocast=torch.bfloat16, matmul_precision="medium")
    assert fast(x).dtype == torch.bfloat16
    assert "HIGHEST" not in fast.stablehlo()


def test_another_client_can_execute_what_python_loaded(tpu, channel):
    remote = tpu.load(torch.neg, torch.ones(2))
    assert execute(channel, remote.program_id, pair(1, 2)).outputs[0] == pair(-1, -2)


def test_new_weights_need_no_compile(tpu, server):
    model, x = nn.Linear(3, 7), torch.randn(3)
    remote = tpu.load(model, x)
    uploaded = server.metric("tensoryard_executor_uploaded_bytes_total")
    nn.init.normal_(model.bias)
    remote.sync()
    assert_close(remote(x), model(x))
    assert remote.timings.compile == 0
    assert server.metric("tensoryard_executor_uploaded_bytes_total") == uploaded + 28


def test_results_stay_on_the_device_and_feed_the_next_call(own, server):
    remote = own.load(lambda state, k: {"x": state["x"] * k}).options(keep=True)
    state, two = {"x": torch.ones(4)}, own.put(torch.tensor(2.0))
    for _ in range(5):
        state = remote(state, two)
    assert repr(state["x"]) == "<RemoteTensor float32[4], 16 B on the executor>"
    assert state["x"].cpu().tolist() == [32] * 4
    assert held_bytes(server) <= 2 * 16 + 4  # Each call frees what was dropped before it.

    two.release()
    assert held_bytes(server) == 16
    with pytest.raises(tensoryard.StateLost):
        remote(state, two)
    own.close()
    assert held_bytes(server) == 0
    with pytest.raises(tensoryard.StateLost):
        state["x"].cpu()


def test_a_remote_tensor_can_be_changed_in_place(own, server):
    remote, total = own.load(lambda x: x.add_(1).sum()), own.put(torch.zeros(2))
    assert [remote(total).item() for _ in range(3)] == [2, 4, 6]
    assert total.cpu().tolist() == [3, 3]
    del total
    gc.collect()
    assert own.devices()[0].budget_bytes > 0
    assert held_bytes(server) == 0


def test_a_key_value_cache_can_stay_on_the_device(own):
    config = transformers.GPT2Config(vocab_size=50, n_embd=8, n_layer=1, n_head=2)
    model, ids = transformers.GPT2LMHeadModel(config).eval(), torch.randint(50, (1, 4))
    remote = own.load(model).options(keep=True)
    cache = remote(ids[:, :3]).past_key_values
    assert isinstance(cache.layers[0].keys, RemoteTensor)
    logits = remote.submit(ids[:, 3:], past_key_values=cache).result().logits
    assert_close(logits.cpu(), model(ids).logits[:, 3:])
    assert cache.layers[0].keys.shape[2] == 4


def test_a_remote_tensor_is_of_use_to_its_own_connection_only(own, linear):
    kept = own.put(linear[2])
    for misuse in (linear[1], bool, copy.copy):
        with pytest.raises(errors.InvalidArgument, match=r"\.cpu\(\)"):
            misuse(kept)


def test_futures_see_their_arguments_as_they_were(linear):
    model, remote, _ = linear
    x, futures = torch.zeros(2, 3), []
    for n in range(20):
        futures.append(remote.submit(x.fill_(n)))
    for n, future in enumerate(futures):
        assert_close(future.result(), model(x.fill_(n)))
        assert future.timings.run > 0


def test_a_future_carries_its_error(tpu):
    future = tpu.load(nn.Embedding(2, 2)).submit(torch.tensor([2]))
    assert isinstance(future.exception(), errors.OutOfRange)
    assert repr(future) == "<RemoteFuture: raised OutOfRange>"


def test_updates_apply_once_each_from_any_thread(tpu):
    model = nn.BatchNorm1d(2)
    remote = tpu.load(model)
    with ThreadPoolExecutor(4) as pool:
        assert all(future.done() for future in pool.map(remote.submit, torch.randn(12, 3, 2)))
    assert model.num_batches_tracked == 12


@pytest.fixture(scope="module")
def slow(tpu):
    def squarings(x):
        for _ in range(40):
            x = x @ x
        return x[0, 0]

    return tpu.load(squarings, torch.zeros(860, 860)), torch.zeros(860, 860)


def wait_until_cancelled(server, attempt):
    """Nothing can hold a run open, so one may finish first. Then there is another attempt."""

    def cancelled():
        wait_until(lambda: not executing(server))
        labels = {"grpc_method": "Execute", "grpc_code": "CANCELLED"}
        return server.metric("tensoryard_rpc_requests_total", **labels) or 0

    def succeeded():
        attempt()
        return cancelled() > before

    before = cancelled()
    wait_until(succeeded)


def test_an_interrupt_cancels_the_call_and_the_connection_goes_on(server, slow, linear):
    remote, x = slow

    def interrupt():
        wait_until(lambda: executing(server))
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    def call_until_interrupted():
        with contextlib.suppress(KeyboardInterrupt):
            threading.Thread(target=interrupt).start()
            while True:
                remote(x)

    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        wait_until_cancelled(server, call_until_interrupted)
    finally:
        signal.signal(signal.SIGINT, previous)
    assert_close(linear[1](linear[2]), linear[0](linear[2]))


def test_a_cancelled_future_ends_its_call(server, slow):
    (remote, x), futures = slow, []

    def submit_and_cancel():
        futures.append(remote.submit(x))
        wait_until(lambda: executing(server) or futures[-1].done())
        futures[-1].cancel()

    wait_until_cancelled(server, submit_and_cancel)
    cancelled = [future for future in futures if future.cancelled()]
    assert wait(cancelled).done == set(cancelled)
    with pytest.raises(CancelledError):
        cancelled[0].result()
    assert remote(x) == 0


def test_a_timeout_ends_the_call(slow):
    remote, x = slow
    with pytest.raises(errors.DeadlineExceeded):
        remote.options(timeout=1e-6)(x)


def test_progress_goes_to_stderr_when_asked_for(tpu, capsys):
    tpu.load(nn.Linear(16, 16), torch.ones(16), progress=True)
    exporting, uploading, compiling = capsys.readouterr().err.splitlines()
    assert uploading.startswith(f"Uploading Linear [{'#' * 24}] 1.1 KiB of 1.1 KiB")
    assert exporting.startswith("Exporting Linear")
    assert compiling.endswith("done")


def test_a_name_cannot_inject_html(tpu):
    html = tpu.load(type("<img src=x>", (nn.ReLU,), {})())._repr_html_()
    assert "&lt;img src=x&gt;" in html
    assert "<img" not in html

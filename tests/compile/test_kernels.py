"""The attention kernels' results, and the fallback from one that is wrong. All run on the CPU.

The TPU's kernel is interpreted. cuDNN's cannot be, so JAX's plain formula takes its arguments.
"""

import copy
import functools
import logging
from dataclasses import replace

import jax
import numpy as np
import pytest
import torch
from prometheus_client import REGISTRY
from torch.testing import assert_close

from tensoryard import Mesh
from tensoryard.executor.compiler import executable, interpreter
from tensoryard.executor.compiler.lowerings.layers.attention import kernels
from tensoryard.executor.devices import arrays
from tensoryard.executor.devices.layout import Layout
from tensoryard.program import tensors
from tensoryard.tracing import export, tasks
from tensoryard.tracing.signature import Signature
from tests.compile import absent  # noqa: F401 (it gives the CPU eight devices)
from tests.executor import language_models
from tests.executor.compiler.attention_cases import (
    SCALE,
    Case,
    Together,
    assert_as_eager,
    padded,
    window,
)

INTERPRETED = {
    "pallas": functools.partial(kernels.splash, interpret=True),
    "cudnn": functools.partial(kernels.fused, implementation="xla"),
}
CASES = {
    "none": lambda: Case((1, 2, 128, 128), (1, 2, 384, 128), scale=0.05),
    "causal": lambda: Case((2, 4, 384, 64), (2, 2, 384, 64), is_causal=True, enable_gqa=True),
    "padded": lambda: Case((2, 4, 384, 64), (2, 2, 384, 64), mask=padded, enable_gqa=True),
    "window": lambda: Case((2, 2, 384, 64), mask=window),
}


@pytest.fixture
def install(monkeypatch):
    def install(name, function=None):
        kernel = kernels.Kernel(name, ("float32", "bfloat16"), function or INTERPRETED[name])
        monkeypatch.setitem(kernels.BY_PLATFORM, "cpu", kernel)

    return install


def run(model, args, kwargs=None, mesh=None, gradients=False):
    """The result of a call or its gradients, and the implementations of attention that gave it."""
    names = tuple(name for name, _ in model.named_parameters())
    task = tasks.Task(backward=tasks.Backward(None, names) if gradients else None)
    call, given = Signature.of(args, kwargs or {})
    options = export.ExportOptions(interpreter.OPS, matmul_precision="medium", mesh=mesh)
    exported = export.export(model, call, options, task)
    sizes = (mesh.data, mesh.fsdp, mesh.tensor) if mesh else (1, 1, 1)
    compiled = executable.compile_program(
        exported.program, Layout(jax.devices()[: np.prod(sizes)], sizes)
    )

    def host(x):
        data = x.detach().contiguous().reshape(-1).view(torch.uint8).numpy()
        return arrays.from_bytes(tensors.spec_of(x), data)

    weights = [host(exported.weights[weight.digest]) for weight in exported.program.weights]
    outputs, error = compiled.attempt(weights, list(map(host, given)), executable.NO_SEED)
    assert error is None
    found = [torch.tensor(np.asarray(x, np.float32)) for x in outputs]
    return task.finish(exported.finish(given, found)), compiled.attention


@pytest.mark.parametrize("name", INTERPRETED)
@pytest.mark.parametrize("mesh", [None, Mesh(data=2)], ids=["alone", "mesh"])
def test_a_kernel_gives_eagers_results_and_gradients(install, name, mesh):
    install(name)
    model = Together({key: CASES[key] for key in (["padded"] if mesh else CASES)})
    (_, results), used = run(model, (SCALE,), mesh=mesh)
    gradients, used_for_gradients = run(model, (SCALE,), mesh=mesh, gradients=True)
    assert used == used_for_gradients == [name]
    assert_as_eager(model, results, gradients, rtol=1e-4, atol=1e-4)


def test_a_llama_in_bfloat16_is_as_near_float32_through_the_tpus_kernel_as_in_eager(install):
    install("pallas")
    sizes = {"hidden_size": 256, "num_key_value_heads": 2, "initializer_range": 0.05}
    model = language_models.tiny("llama", use_cache=False, **sizes).bfloat16()
    batch = language_models.prompts(256, 100)
    batch["labels"] = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)
    exact, eager = (
        torch.autograd.grad(one(**batch).loss, list(one.parameters()))
        for one in (copy.deepcopy(model).float(), model)
    )
    ours, used = run(model, (), batch, gradients=True)
    assert used == ["pallas"]
    for (name, _), right, theirs in zip(model.named_parameters(), exact, eager, strict=True):
        assert (ours[name] - right).norm() <= 1.25 * (theirs - right).norm(), name


def ignores_the_mask(given, options):
    return INTERPRETED["cudnn"](given._replace(mask=None), options)


def has_no_gradient_for_keys(given, options):
    return INTERPRETED["cudnn"](given._replace(key=jax.lax.stop_gradient(given.key)), options)


def has_the_wrong_scale(given, options):
    return INTERPRETED["cudnn"](given, replace(options, scale=1.1 * options.scale))


def gives_nan(given, options):
    return INTERPRETED["cudnn"](given, options) * np.nan


def fails_at_the_programs_size(given, options):
    # Its trial has fewer heads. Lowered for a CPU, the TPU's kernel raises.
    return kernels.splash(given, options, interpret=given.query.shape[1] < 3)


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (ignores_the_mask, "differs"),
        (has_no_gradient_for_keys, "differs"),
        (has_the_wrong_scale, "differs"),
        (gives_nan, "differs"),
        (kernels.fused, "error"),
        (fails_at_the_programs_size, "does not compile"),
    ],
)
def test_a_kernel_that_is_wrong_or_fails_is_left_out(install, caplog, function, cause):
    name = function.__name__
    install(name, function)
    model = Together({"case": lambda: Case((2, 3, 128, 64), mask=padded)})
    with caplog.at_level(logging.WARNING, "tensoryard"):
        (_, results), used = run(model, (SCALE,))

    assert used == ["blocked"]
    assert_close(results, model(SCALE)[1])
    [record] = (record for record in caplog.records if record.name.startswith("tensoryard"))
    assert record.kernel == name
    assert cause in record.cause.lower()
    series = "tensoryard_executor_attention_fallbacks_total"
    assert REGISTRY.get_sample_value(series, {"kernel": name}) == 1

"""The executor on a GPU, beside eager CUDA PyTorch, where `tensoryard check` does not go."""

import copy

import pytest
import torch
from torch.nn import functional as F

from tests.executor.language_models import prompts, tiny
from tests.gpu.hardware import COMPUTE, REAL
from tests.jobs import refused

KERNEL = "cudnn" if REAL else "blocked"
TOKENS = 1024


def llama():
    sizes = {"hidden_size": 256, "intermediate_size": 512, "num_key_value_heads": 2}
    return tiny("llama", **sizes, max_position_embeddings=2 * TOKENS, initializer_range=0.05)


def on_device(batch):
    return {name: x.to(COMPUTE) for name, x in batch.items()}


def distance(actual, expected):
    actual, expected = actual.detach().cpu().float(), expected.detach().cpu()
    return float((actual - expected).norm() / expected.norm())


def causal(query, key, value):
    return F.scaled_dot_product_attention(query, key, value, is_causal=True, enable_gqa=True)


def test_a_padded_llama_in_bfloat16_is_as_near_to_float32_as_eager_is(tpu, server):
    def eager(model):
        model.to(COMPUTE)(**on_device(batch), use_cache=False).loss.backward()
        return {name: x.grad for name, x in model.named_parameters()}

    model, batch = llama().bfloat16(), prompts(TOKENS, TOKENS - 200)
    # The last pad token's guess at the first real one is no part of the loss.
    batch["labels"] = batch["input_ids"].masked_fill(batch["attention_mask"].cumsum(1) < 2, -100)
    exact, rounded = eager(copy.deepcopy(model).float()), eager(copy.deepcopy(model))
    remote = tpu.load(model)
    ours = remote.grad(None, **batch, use_cache=False)
    errors = {
        name: (distance(ours[name], x), distance(rounded[name], x)) for name, x in exact.items()
    }
    assert {name: pair for name, pair in errors.items() if not pair[0] <= 2 * pair[1]} == {}
    assert tpu.analyze(remote, **batch, use_cache=False).attention == (KERNEL,)
    assert not server.metric("tensoryard_executor_attention_fallbacks_total")


def test_a_llama_trains_and_then_generates_as_in_eager(tpu):
    model, batch = llama(), prompts(TOKENS, TOKENS)
    batch["labels"], eager = batch["input_ids"], copy.deepcopy(model).to(COMPUTE)
    optimizer = torch.optim.SGD(eager.parameters(), 0.1, momentum=0.9)
    trainer = tpu.trainer(model, None, torch.optim.SGD(model.parameters(), 0.1, momentum=0.9))
    for _ in range(3):
        optimizer.zero_grad()
        (loss := eager(**on_device(batch), use_cache=False).loss).backward()
        optimizer.step()
        assert trainer.step(**batch, use_cache=False).item() == pytest.approx(loss.item(), rel=1e-4)
    trainer.download()
    start, settings = prompts(600, 450), {"max_new_tokens": 16, "pad_token_id": 0}
    expected = eager.generate(**on_device(start), **settings)
    assert tpu.generate(model, **start, **settings).tolist() == expected.tolist()


def test_long_attention_never_holds_its_scores(tpu):
    tokens = 32768 if REAL else 4096
    operands = [torch.randn(1, heads, tokens, 64).bfloat16() for heads in (4, 2, 2)]
    report = tpu.analyze(causal, *operands)
    assert report.attention == (KERNEL,)
    assert report.peak_bytes < 4 * tokens**2 * 2
    expected = causal(*(x.to(COMPUTE) for x in operands)).float()
    assert distance(tpu.load(causal)(*operands), expected) < 0.02


def test_a_model_and_its_arguments_may_be_on_the_clients_gpu(tpu):
    model, x = torch.nn.Linear(64, 64, device=COMPUTE), torch.randn(8, 64, device=COMPUTE)
    assert distance(tpu.load(model)(x), model(x)) < 1e-5


def test_a_kernel_comes_back_from_the_disk_cache_after_a_restart(tpu, server):
    operands = [torch.randn(1, 2, TOKENS, 128).bfloat16() for _ in range(3)]
    remote = tpu.load(causal)
    first, cold = remote(*operands), remote.timings.compile
    stored = sorted(server.data_dir.glob("principals/*/executables/*"))
    server.kill()
    server.start()
    assert torch.equal(remote(*operands), first)
    assert stored == sorted(server.data_dir.glob("principals/*/executables/*")) != []
    print(f"Compiled in {cold:.2f} s, and read back in {remote.timings.compile:.2f} s.")


def test_an_index_out_of_range_is_an_error_and_leaves_the_device_usable(tpu):
    table = torch.nn.Embedding(8, 4)
    remote = tpu.load(table)
    with refused("INDEX_OUT_OF_RANGE"):
        remote(torch.tensor([1, 8]))
    assert torch.equal(remote(torch.tensor([1, 7])), table.weight[[1, 7]])

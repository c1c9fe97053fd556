"""The blocked attention gives eager's results and gradients, without the matrix of scores."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import tensoryard
from tensoryard import Mesh
from tests.executor import language_models
from tests.executor.compiler.attention_cases import (
    SCALE,
    Case,
    Together,
    additive,
    assert_as_eager,
    learned,
    padded,
    window,
)
from tests.servers import running

LOWEST = torch.finfo(torch.float32).min
# Most lengths take several blocks, of which the last overlaps the one before.
MASKS = {
    "none": lambda: Case((1, 2, 1024, 8)),
    "causal": lambda: Case((1, 1, 1100, 8), is_causal=True, scale=0.7),
    "causal_more_keys": lambda: Case((1, 1, 520, 8), (1, 1, 1300, 8), is_causal=True),
    "causal_fewer_keys": lambda: Case((1, 1, 900, 8), (1, 1, 40, 8), is_causal=True),
    "padded": lambda: Case((2, 2, 1030, 8), mask=padded),
    "window": lambda: Case((1, 1, 1700, 4), mask=window),
    "of_keys": lambda: Case((2, 1, 600, 4), mask=lambda _, keys: padded(1, keys)),
    "of_queries": lambda: Case((1, 1, 600, 4), mask=lambda *_: torch.arange(600)[:, None] < 100),
    "additive": lambda: Case((2, 1, 700, 8), mask=additive(padded)),
    "lowest": lambda: Case((2, 1, 700, 8), mask=additive(padded, LOWEST)),
    "learned": lambda: Case((2, 2, 600, 4), mask=learned(2, 600, 600)),
    "learned_for_keys": lambda: Case((2, 2, 600, 4), mask=learned(2, 1, 1, 600)),
    "learned_for_queries": lambda: Case((1, 1, 600, 4), mask=learned(600, 1)),
}
SHAPES = {
    "grouped": lambda: Case((2, 6, 600, 4), (2, 2, 600, 4), mask=padded, enable_gqa=True),
    "unevenly_grouped": lambda: Case((1, 6, 9, 4), (1, 2, 7, 4), (1, 3, 7, 5), enable_gqa=True),
    "grouped_masks": lambda: Case(
        (2, 4, 5, 4), (2, 2, 7, 4), mask=learned(4, 5, 7), enable_gqa=True
    ),
    "one_query": lambda: Case((2, 4, 1, 8), (2, 1, 1000, 8), mask=padded, enable_gqa=True),
    "no_heads": lambda: Case((600, 4), (530, 4), (530, 7)),
    "folded_heads": lambda: Case((3, 5, 4), (3, 200, 4), mask=learned(3, 5, 200)),
    "folded_groups": lambda: Case((4, 5, 4), (2, 6, 4), mask=learned(4, 1, 6), enable_gqa=True),
    "broadcast": lambda: Case((2, 3, 2, 5, 4), (3, 1, 6, 4), mask=learned(2, 1, 1, 5, 6)),
    "broadcast_queries": lambda: Case((1, 1, 5, 4), (2, 3, 6, 4)),
}


@pytest.mark.parametrize(
    "cases", [MASKS, pytest.param(SHAPES, marks=pytest.mark.slow)], ids=["masks", "shapes"]
)
def test_results_and_gradients_are_eagers(tpu, cases):
    model = Together(cases)
    remote = tpu.load(model)
    assert_as_eager(model, remote(SCALE)[1], remote.grad(None, SCALE), rtol=1e-4, atol=1e-4)


def test_no_keys_give_zeros(tpu):
    query, key = torch.ones(1, 2, 3, 4), torch.ones(1, 2, 0, 4)
    assert_close(tpu.load(F.scaled_dot_product_attention)(query, key, key), torch.zeros(1, 2, 3, 4))


class Revealing(torch.nn.Module):
    """With an identity for its values, attention gives its shares."""

    def __init__(self, length):
        super().__init__()
        self.query, self.key = (torch.nn.Parameter(torch.randn(1, 2, length, 4)) for _ in range(2))
        self.value = torch.nn.Parameter(torch.eye(length).repeat(1, 2, 1, 1))

    def forward(self, weights, rate=0.25):
        shares = F.scaled_dot_product_attention(self.query, self.key, self.value, dropout_p=rate)
        return (shares * weights).sum(), shares


@pytest.mark.slow
def test_dropout_drops_the_same_shares_in_both_passes(tpu):
    torch.manual_seed(0)
    model, weights = Revealing(700), torch.randn(700, 700)
    remote = tpu.load(model).options(seed=3)
    shares, gradients = remote(weights)[1], remote.grad(None, weights)

    kept = shares != 0
    assert kept.float().mean().item() == pytest.approx(0.75, abs=0.005)
    # No head and no block repeats another's choices.
    for other in (kept[0, 1, :300, :300], kept[0, 0, 384:684, :300], kept[0, 0, :300, 384:684]):
        assert (kept[0, 0, :300, :300] & other).float().mean() == pytest.approx(0.5625, abs=0.01)
    expected = ((model.query @ model.key.mT / 2).softmax(-1) * kept / 0.75) @ model.value
    (expected * weights).sum().backward()
    assert_close(shares, expected)
    assert_close(dict(gradients), {name: x.grad for name, x in model.named_parameters()})


@pytest.mark.slow
def test_a_mesh_gives_one_devices_results_with_dropout(tmp_path):
    grouped = {"enable_gqa": True, "dropout_p": 0.2}
    model = Together(
        {
            "by_heads": lambda: Case((2, 4, 600, 4), (2, 2, 600, 4), mask=padded, **grouped),
            "by_groups": lambda: Case((4, 2, 9, 4), (4, 1, 9, 4), mask=learned(9, 9), **grouped),
        }
    )
    meshes = None, Mesh(fsdp=2, tensor=2, split={"*.0": 1}), Mesh(data=4)
    with (
        running("executor", tmp_path, env={"JAX_NUM_CPU_DEVICES": "4"}) as server,
        tensoryard.connect(server.address) as tpu,
    ):
        alone, *split = (tpu.load(model, mesh=m).options(seed=1).grad(None, SCALE) for m in meshes)
    for gradients in split:
        assert_close(dict(gradients), dict(alone), rtol=1e-4, atol=1e-5)


def test_the_unfilled_part_of_a_cache_is_not_read(tpu):
    query, key, value = torch.randn(1, 2, 1, 8), *torch.randn(2, 1, 2, 2048, 8)
    expected = F.scaled_dot_product_attention(query, key[:, :, :300], value[:, :, :300])
    value[:, :, 512:] = torch.nan  # A share of 0 would not hide it.
    filled = torch.arange(2048)[None] < 300
    assert_close(tpu.load(F.scaled_dot_product_attention)(query, key, value, filled), expected)


def test_memory_grows_with_the_length_and_not_with_its_square(tpu):
    def causal(x):
        return F.scaled_dot_product_attention(x, x, x, is_causal=True)

    found = tpu.analyze(causal, torch.empty(1, 2, 16384, 16))
    assert found.attention == ("blocked",)
    assert found.peak_bytes < 2 * 16384**2 * 4 / 50
    assert found.flops == pytest.approx(2 * 16384**2 * 4 * 16, rel=0.01)


@pytest.fixture(scope="module")
def llama():
    return language_models.tiny("llama", num_key_value_heads=2, max_position_embeddings=1024)


@pytest.mark.slow
def test_a_language_model_generates_from_long_padded_prompts(tpu, llama):
    batch = language_models.prompts(700, 130) | {"max_new_tokens": 8, "pad_token_id": 0}
    assert_close(tpu.generate(llama, **batch), llama.generate(**batch))


@pytest.mark.parametrize("autocast", [None, torch.bfloat16])
def test_a_models_repeated_keys_are_not_repeated(tpu, llama, autocast):
    remote = tpu.load(llama, autocast=autocast)
    text = remote.stablehlo(**language_models.prompts(7, 5), use_cache=False)
    [signature] = (line for line in text.splitlines() if "private @attend(" in line)
    assert signature.count("tensor<2x2x7x8x") == 2  # two heads, not four


@pytest.mark.slow
def test_a_language_model_trains_on_long_padded_batches(tpu, llama):
    batch = language_models.prompts(600, 130)
    batch["labels"] = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)
    local, model = copy.deepcopy(llama).train(), copy.deepcopy(llama).train()
    optimizers = [torch.optim.SGD(one.parameters(), lr=0.1) for one in (local, model)]
    with tpu.trainer(model, None, optimizers[1], remat=True) as trainer:
        for _ in range(2):
            (loss := local(**batch).loss).backward()
            optimizers[0].step()
            optimizers[0].zero_grad()
            assert_close(trainer.step(**batch), loss.detach())
        trainer.download()
    assert_close(model.state_dict(), local.state_dict())


class Narrow(torch.nn.Module):
    """Each kind of product that has a backward pass in 16 bits."""

    def __init__(self):
        super().__init__()
        self.convolution = torch.nn.Conv1d(8, 32, 3)
        self.layer = torch.nn.TransformerEncoderLayer(32, 2, 64, 0, "gelu", batch_first=True)

    def forward(self, x, target):
        return F.mse_loss(self.layer(self.convolution(x).mT).float(), target)


@pytest.mark.slow
def test_16_bit_gradients_are_as_near_float32s_as_eagers_are(tpu):
    torch.manual_seed(0)
    model, batch = Narrow(), (torch.randn(2, 8, 602), torch.randn(2, 600, 32))
    exact = torch.autograd.grad(model(*batch), list(model.parameters()))
    with torch.autocast("cpu", torch.bfloat16):
        loss = model(*batch)
    eager = torch.autograd.grad(loss, list(model.parameters()))
    ours = tpu.load(model, autocast=torch.bfloat16).grad(None, *batch)

    for (name, _), right, theirs in zip(model.named_parameters(), exact, eager, strict=True):
        assert (ours[name] - right).norm() <= 1.25 * (theirs - right).norm(), name

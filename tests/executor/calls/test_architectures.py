"""Tiny random-weight versions of the models that tests/models runs in full."""

import copy

import pytest
import torch
from torch.export import Dim
from torch.testing import assert_close

from tensoryard import errors
from tests.executor import language_models
from tests.models import architectures
from tests.models.architectures import tensors


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.mark.slow
@pytest.mark.parametrize("name", architectures.ALL)
def test_it_matches_eager_with_its_defaults(tpu, name):
    model = architectures.tiny(name)
    inputs = architectures.ALL[name].inputs(model.config)
    assert_close(tensors(tpu.load(model)(**inputs)), tensors(model(**inputs)))


@pytest.mark.slow
def test_a_mixture_of_experts_matches_eager_and_so_do_its_gradients(tpu):
    model = language_models.tiny("mixtral", num_key_value_heads=2)
    batch, remote = language_models.prompts(9, 9), tpu.load(model)
    assert_close(remote(**batch).logits, model(**batch).logits)
    batch["labels"] = batch["input_ids"]
    found = remote.grad(None, **batch)
    model(**batch).loss.backward()
    assert_close(dict(found), {name: x.grad for name, x in model.named_parameters()})


@pytest.mark.slow
def test_the_offsets_of_experts_are_checked(tpu):
    remote = tpu.load(lambda x, y, ends: torch.nn.functional.grouped_mm(x, y, offs=ends))
    x, y = torch.ones(6, 8).bfloat16(), torch.ones(3, 8, 8).bfloat16()
    for ends in ([4, 2, 6], [2, 2, 7]):
        with pytest.raises(errors.InvalidArgument, match="offsets fall, or pass the last row"):
            remote(x, y, torch.tensor(ends, dtype=torch.int32))


@pytest.mark.slow
def test_an_encoder_computes_its_padded_positions_as_it_does_with_autograd_on(tpu):
    layer = torch.nn.TransformerEncoderLayer(8, 2, 8, batch_first=True)
    model, x = torch.nn.TransformerEncoder(layer, 1).eval(), torch.randn(2, 4, 8)
    mask = {"src_key_padding_mask": torch.arange(4) >= torch.tensor([[4], [2]])}
    assert_close(tpu.load(model)(x, **mask), model(x, **mask))


@pytest.mark.slow
def test_a_cache_feeds_the_next_call_and_grows_in_place(tpu):
    model, ids = architectures.tiny("SmolLM2-135M-Instruct"), torch.randint(100, (1, 5))
    remote = tpu.load(model)
    cache = remote(ids[:, :4]).past_key_values
    expected = model(ids[:, 4:], past_key_values=copy.deepcopy(cache))
    actual = remote(ids[:, 4:], past_key_values=cache)
    assert actual.past_key_values is cache
    assert cache.get_seq_length() == 5
    assert_close(tensors(actual), tensors(expected))


@pytest.mark.slow
def test_one_export_serves_other_batches_and_lengths(tpu):
    model, dims = architectures.tiny("distilgpt2"), {0: Dim("batch"), 1: Dim("length", max=64)}
    remote = tpu.load(model, dynamic_shapes={"input_ids": dims, "attention_mask": dims})
    for shape, exports in [((2, 6), True), ((3, 11), False)]:
        ids = torch.randint(100, shape)
        inputs = {
            "input_ids": ids,
            "attention_mask": (ids > 20).long().index_fill(1, torch.tensor(0), 1),
        }
        assert_close(tensors(remote(**inputs)), tensors(model(**inputs)))
        assert (remote.timings.export > 0) == exports

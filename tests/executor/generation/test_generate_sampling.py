"""The executor's choice of a token, against transformers' own logits processors."""

import jax
import numpy as np
import pytest
import torch
import transformers as hf

from tensoryard.api.executor.v1.generation_pb2 import GenerateRequest, Prompt, Sampling
from tensoryard.executor.generation import sampling

ROWS, VOCABULARY, SLOTS = 8, 300, 24
warp, penalize, choose = map(jax.jit, (sampling.warp, sampling.penalize, sampling.choose))


@pytest.fixture(autouse=True)
def _as_on_the_executor():
    with jax.enable_x64(True):
        yield


def rules(**fields):
    return sampling.Rules.of(GenerateRequest(prompts=[Prompt(token_ids=[0])], **fields), VOCABULARY)


def logits(seed):
    return 3 * torch.randn(ROWS, VOCABULARY, generator=torch.Generator().manual_seed(seed))


@pytest.mark.parametrize("temperature", [0.3, 1.0, 2.0])
@pytest.mark.parametrize("top_k", [0, 1, 7, 1000])
def test_the_same_tokens_are_ruled_out(temperature, top_k):
    for seed, (top_p, min_p) in enumerate([(1, 0), (0.9, 0), (0.3, 0), (0, 0), (1, 0.1), (0.8, 1)]):
        processors = [hf.TemperatureLogitsWarper(temperature)]
        processors += [hf.TopKLogitsWarper(top_k)] if top_k else []
        processors += [hf.TopPLogitsWarper(top_p)] if top_p < 1 else []
        processors += [hf.MinPLogitsWarper(min_p)]
        expected = hf.LogitsProcessorList(processors)(None, logits(seed))
        settings = Sampling(temperature=temperature, top_k=top_k, top_p=top_p, min_p=min_p)
        actual = warp(logits(seed).numpy(), rules(sampling=settings))
        np.testing.assert_allclose(actual, expected, rtol=1e-6, err_msg=f"{top_p=} {min_p=}")


def test_tokens_that_tie_stay_together():
    scores = np.full((ROWS, VOCABULARY), -5, np.float32)
    scores[:, :3] = -1, -2, -2
    kept = np.isfinite(warp(scores, rules(sampling=Sampling(top_k=2))))
    assert kept.sum(1).tolist() == [3] * ROWS


@pytest.mark.parametrize("size", [0, 1, 2, 3, 30])
@pytest.mark.parametrize("length", [1, 2, 3, SLOTS - 1])
def test_repeats_are_penalized_and_banned_alike(size, length):
    history = torch.randint(3, (ROWS, SLOTS), generator=torch.Generator().manual_seed(length))
    processors = [hf.RepetitionPenaltyLogitsProcessor(1.7)]
    processors += [hf.NoRepeatNGramLogitsProcessor(size)] if size else []
    expected = hf.LogitsProcessorList(processors)(history[:, :length], logits(size))
    actual = penalize(
        logits(size).numpy(),
        history.numpy(),
        np.ones(history.shape, bool),
        np.int64(length),
        rules(repetition_penalty=1.7, no_repeat_ngram_size=size),
    )
    np.testing.assert_allclose(actual, expected, rtol=1e-6)


def test_draws_follow_the_distribution():
    count, scores = 4000, logits(0)[:1]
    history = np.zeros((count, 2), np.int64)
    tokens, stuck = choose(
        scores.expand(count, -1).numpy(),
        history,
        history == 0,
        np.int64(1),
        rules(sampling=Sampling(temperature=2.0, top_k=5)),
        jax.random.key(0),
    )
    expected = hf.TopKLogitsWarper(5)(None, scores / 2).softmax(-1)[0].numpy()
    shares = np.bincount(tokens, minlength=VOCABULARY) / count
    assert not stuck.any()
    assert np.array_equal(shares > 0, expected > 0)
    np.testing.assert_allclose(shares, expected, atol=0.03)

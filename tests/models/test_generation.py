"""Published causal models generate what transformers does. Downloads about 620 MB, once."""

import copy

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import tensoryard
from tests.servers import running

QUESTIONS = ["What is the capital of France?", "Name three colours.", "Why is the sky blue? " * 9]


@pytest.fixture(scope="module")
def tpu(tmp_path_factory):
    with (
        running("executor", tmp_path_factory.mktemp("executor")) as server,
        tensoryard.connect(server.address) as tpu,
    ):
        yield tpu


def load(name):
    tokenizer = AutoTokenizer.from_pretrained(name, padding_side="left")
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    return AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32), tokenizer


def same(tpu, model, batch, **settings):
    """The new tokens."""
    actual = tpu.generate(model, **batch, **settings)
    assert actual.tolist() == model.generate(**batch, **settings).tolist()
    return actual[:, batch["input_ids"].shape[1] :]


@pytest.mark.timeout(900)
def test_distilgpt2(tpu):
    model, tokenizer = load("distilbert/distilgpt2")
    batch = tokenizer(QUESTIONS, padding=True, return_tensors="pt")
    assert same(tpu, model, batch, max_new_tokens=64).shape == (3, 64)
    same(tpu, model, batch, max_new_tokens=64, repetition_penalty=1.3, no_repeat_ngram_size=2)
    stopped = same(tpu, model, batch, max_new_tokens=64, stop_strings="\n", tokenizer=tokenizer)
    assert stopped.shape[1] < 64
    story = tokenizer("Once upon a time, in a land far away, " * 30, return_tensors="pt")
    assert story["input_ids"].shape[1] > 256
    same(tpu, model, story, max_new_tokens=40)


@pytest.mark.timeout(1800)
def test_smollm2_trains_and_generates_past_one_block_of_attention(tpu):
    model, tokenizer = load("HuggingFaceTB/SmolLM2-135M-Instruct")
    texts = [" ".join(f"Room {n} has {n * 7 % 11} chairs." for n in range(end)) for end in (62, 20)]
    batch = tokenizer(texts, padding=True, return_tensors="pt")
    assert batch["input_ids"].shape[1] > 512
    labels = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)
    local, given = copy.deepcopy(model).train(), {**batch, "labels": labels, "use_cache": False}
    optimizers = [torch.optim.SGD(one.parameters(), lr=0.01) for one in (local, model.train())]
    with tpu.trainer(model, None, optimizers[1], remat=True) as trainer:
        for _ in range(2):
            (loss := local(**given).loss).backward()
            optimizers[0].step()
            optimizers[0].zero_grad()
            torch.testing.assert_close(trainer.step(**given), loss.detach(), rtol=1e-4, atol=0)
        trainer.download()
    torch.testing.assert_close(model.state_dict(), local.state_dict())
    same(tpu, model.eval(), batch, max_new_tokens=16)


@pytest.mark.timeout(900)
def test_smollm2_instruct(tpu):
    model, tokenizer = load("HuggingFaceTB/SmolLM2-135M-Instruct")
    chats = [[{"role": "user", "content": question}] for question in QUESTIONS[:2]]
    batch = tokenizer.apply_chat_template(
        chats, add_generation_prompt=True, padding=True, return_tensors="pt", return_dict=True
    )
    answers = same(tpu, model, batch, max_new_tokens=64)
    assert "Paris" in tokenizer.decode(answers[0])
    assert answers.shape[1] < 64  # Both rows came to their end.

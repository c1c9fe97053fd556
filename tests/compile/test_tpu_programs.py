"""Whole programs as JAX lowers them for a TPU, and with cuDNN's kernel for a GPU."""

import re

import pytest
import torch
import transformers as hf

from tensoryard import Mesh
from tensoryard.executor.compiler.lowerings.layers.attention import kernels
from tests.compile import programs
from tests.compile.absent import Lowering
from tests.compile.programs import BY_HEADS, SMALL_LLAMA, llama, tokens

MESHES = {"alone": None, "mesh": Mesh(data=2, fsdp=2, tensor=2, split=BY_HEADS)}
KERNELS = {"tpu": ("pallas", "@tpu_custom_call"), "gpu": ("cudnn", "__cudnn$fmha")}
BATCH = {"input_ids": tokens(4, 1024), "attention_mask": tokens(4, 1024)}


@pytest.fixture(autouse=True)
def _trusted_kernels(monkeypatch):
    """The check before their first use needs the device."""
    monkeypatch.setattr(kernels, "agrees", lambda *_: True)


def assert_fit(layout):
    assert "f64>" not in layout.text
    found = set()
    for line in re.findall(r"stablehlo\.(?:dot_general|convolution).*", layout.text):
        x, y, result = (text.split("x") for text in re.findall(r"tensor<(\w+)>", line)[-3:])
        # The TPU's kernel sums each row of a result times its gradient. That is no GEMM.
        if not (x == y and result[:-1] == x[:-2]):
            found |= {x[-1], y[-1]}
    assert found == {"bf16"}


@pytest.mark.parametrize("mesh", MESHES.values(), ids=MESHES)
@pytest.mark.parametrize("platform", KERNELS)
@pytest.mark.parametrize("kind", ["call", "train", "prefill"])
def test_a_llama_uses_the_platforms_kernel(kind, platform, mesh):
    layout, model = Lowering(mesh, platform), llama(SMALL_LLAMA, 1)
    if kind == "call":
        compiled = programs.call(layout, model, BATCH, mesh=mesh)
    elif kind == "train":
        compiled = programs.train(layout, model, BATCH | {"labels": tokens(4, 1024)}, mesh, True)
    else:
        compiled = programs.generate(layout, model, 4, 256, 1024, mesh)
    name, call = KERNELS[platform]
    assert compiled.attention == [name]
    assert layout.text.count(call) >= (2 if kind == "train" else 1)
    assert not re.search(r"x(1024|256)x1024xf32>", layout.text)  # no scores
    assert_fit(layout)


@pytest.mark.parametrize("mesh", MESHES.values(), ids=MESHES)
def test_decoding_takes_the_blocked_path(mesh):
    layout = Lowering(mesh)
    assert programs.generate(layout, llama(SMALL_LLAMA, 1), 4, 1, 1024, mesh).attention == [
        "blocked"
    ]
    assert_fit(layout)


@pytest.mark.parametrize("platform", KERNELS)
@pytest.mark.parametrize("width", [64, 128])
def test_causal_attention_with_no_mask_uses_the_kernel_too(platform, width):
    class Causal(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.x = torch.nn.Parameter(torch.empty(2, 4, 640, width, dtype=torch.bfloat16))

        def forward(self, scale):
            x = torch.nn.functional.scaled_dot_product_attention(*[self.x] * 3, is_causal=True)
            return x.float().sum() * scale

    layout = Lowering(platform=platform)
    compiled = programs.train(layout, Causal(), {"scale": torch.ones(())})
    assert compiled.attention == [KERNELS[platform][0]]
    assert "f64>" not in layout.text


def bert():
    config = hf.BertConfig(num_hidden_layers=1, vocab_size=256, max_position_embeddings=1024)
    model = programs.blank(hf.AutoModelForMaskedLM, config, torch.float32)
    return model, BATCH | {"labels": tokens(4, 1024)}


def resnet():
    config = hf.ResNetConfig(
        depths=[1], hidden_sizes=[16], problem_type="single_label_classification"
    )
    model = programs.blank(hf.AutoModelForImageClassification, config, torch.float32)
    return model, {"pixel_values": torch.empty(2, 3, 32, 32), "labels": tokens(2, 1)[:, 0]}


@pytest.mark.parametrize("make", [bert, resnet])
def test_training_under_autocast_multiplies_only_in_bfloat16(make):
    layout = Lowering()
    programs.train(layout, *make(), autocast=torch.bfloat16)
    assert_fit(layout)


@pytest.mark.parametrize(("precision", "name"), [("highest", "blocked"), ("medium", "pallas")])
def test_float32_goes_to_the_kernel_only_if_it_may_be_rounded(precision, name):
    model = llama(SMALL_LLAMA, 1, torch.float32)
    compiled = programs.call(Lowering(), model, BATCH, matmul_precision=precision)
    assert compiled.attention == [name]

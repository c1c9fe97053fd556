"""`tpu.analyze`: its figures against counts made by hand, and its tips."""

import itertools

import pytest
import torch
from torch import nn

import tensoryard
from tensoryard.client.executor.inspection.footprint import footprint

BF16 = torch.bfloat16


def mlp(*sizes, dtype=BF16):
    layers = [nn.Linear(a, b) for a, b in itertools.pairwise(sizes)]
    return nn.Sequential(*layers).to(dtype), torch.zeros(32, sizes[0], dtype=dtype)


def found(tips):
    return {tip.kind: tip.layers for tip in tips}


def test_figures_match_a_count_by_hand_and_no_weight_travels(server, tpu):
    model, x = mlp(256, 256, 256, dtype=torch.float32)
    model[1].weight = model[0].weight
    model[0].bias.requires_grad_(False)
    model.register_buffer("alias", model[0].weight.detach()[0])
    model.register_buffer("own", torch.zeros(10))
    uploaded = server.metric("tensoryard_executor_uploaded_bytes_total")
    report = tpu.analyze(model, x)
    assert server.metric("tensoryard_executor_uploaded_bytes_total") == uploaded
    assert (report.parameters, report.trainable_parameters) == (258 * 256, 257 * 256)
    assert (report.parameter_bytes, report.buffer_bytes) == (4 * 258 * 256, 40)
    assert report.flops == pytest.approx(2 * (2 * 32 * 256 * 256), rel=0.02)
    least = report.parameter_bytes + 2 * x.nbytes
    assert least <= report.peak_bytes < 2 * least
    assert report.fits
    assert report.unsupported_ops == {}


def test_views_of_one_storage_count_what_they_cover():
    flat = torch.zeros(10, 10)
    assert footprint([flat[:3], flat[5:]]) == (80, 320)
    assert footprint([flat[:6], flat[4:], flat.t()]) == (100, 400)
    assert footprint([flat[:, :2], flat[:, 8:]]) == (40, 160)


def test_a_call_that_cannot_fit_is_reported_and_not_refused(tpu):
    def outer(x):  # 32 results of 32 GiB
        return [x[:, None] * x[: 2**16] + n for n in range(32)]

    report = tpu.analyze(outer, torch.zeros(2**17))
    assert report.fits is False
    assert report.peak_bytes >= 2**40 > report.budget_bytes
    assert "no: the executor has" in repr(report)


@torch.library.custom_op("analyzed::mystery", mutates_args=())
def mystery(x: torch.Tensor) -> torch.Tensor:
    return x.clone()


mystery.register_fake(torch.empty_like)


def test_unsupported_ops_are_listed_with_their_lines_beside_the_tips(tpu):
    model, x = mlp(256, 130, 256)
    report = tpu.analyze(lambda x: mystery(model(x)), x)
    assert list(report.unsupported_ops) == ["analyzed.mystery.default"]
    assert __file__ in report.unsupported_ops["analyzed.mystery.default"]
    assert (report.fits, report.flops, report.parameters) == (None, None, 2 * 256 * 130 + 386)
    assert "tpu_tiles" in found(report.tips)
    assert "nonzero" in repr(tpu.analyze(torch.nonzero, x))


def test_well_built_models_get_no_tips(tpu):
    convolutions = nn.Sequential(
        nn.Conv2d(3, 128, 3),
        nn.Conv2d(128, 128, 3),
        nn.AvgPool2d(4),
        nn.Flatten(),
        nn.Linear(128, 10),
    )
    block = nn.TransformerEncoderLayer(256, 2, 1024, batch_first=True).eval()
    for model, x in [
        mlp(784, 512, 10),
        (convolutions.to(BF16), torch.zeros(8, 3, 8, 8, dtype=BF16)),
        (block.to(BF16), torch.zeros(2, 10, 256, dtype=BF16)),
    ]:
        report = tpu.analyze(model, x)
        assert report.tips == []
        assert repr(report).endswith("none")


def test_sizes_are_judged_by_the_hardware(tpu):
    report = tpu.analyze(*mlp(512, 130, 512, 512))
    assert found(report.tips) == {"tpu_tiles": ("0", "1"), "tensor_cores": ("0", "1")}
    (tiles,), (cores,) = report.tips_for("TPU v5 lite"), report.tips_for("gpu")
    assert tiles.fix == "Use 256, which costs the same, or 128, which is faster."
    assert cores.fix == "Pad them to 136."

    report = tpu.analyze(*mlp(512, 384, 512))
    assert report.tips == []
    for newer in ("TPU v6 lite", "TPU7x"):
        assert "pads these 384 features to 512" in report.tips_for(newer)[0].problem
    with pytest.raises(tensoryard.Error, match="no tips for 'abacus'"):
        report.tips_for("abacus")


def test_wide_types_get_a_tip_until_its_fix_is_applied(tpu):
    model, x = mlp(128, 128, dtype=torch.float32)
    assert found(tpu.analyze(model, x).tips) == {"float32": ("0",)}
    assert tpu.analyze(tpu.load(model, autocast=BF16), x).tips == []
    assert found(tpu.analyze(model.double(), x.double()).tips) == {"float64": ("0",)}


def test_depthwise_convolutions_are_named(tpu):
    model = nn.Sequential(nn.Conv2d(256, 256, 3, groups=2), nn.Conv2d(256, 256, 3, groups=256))
    report = tpu.analyze(model.to(BF16), torch.zeros(1, 256, 5, 5, dtype=BF16))
    assert found(report.tips) == {"depthwise": ("1",)}


def test_recompiles_name_the_argument_that_varies(tpu):
    def scale(x, factor):
        return x * factor

    remote = tpu.load(scale)
    for length in (4, 8, 16):
        remote(torch.zeros(2, length), 1)
    assert tpu.analyze(remote, torch.zeros(2, 4), 1).tips == []
    remote(torch.zeros(2, 5), 2)
    remote(torch.zeros(2, 5), 3)
    shape, value = tpu.analyze(scale, torch.zeros(2, 4), 1).tips
    assert "compiled 5 times, as dimension 1 of x varies (4, 8, 16, 5)" in shape.problem
    assert "the value of factor varies (1, 2, 3)" in value.problem


def test_the_table_keeps_names_as_text(tpu):
    model = nn.Sequential()
    model.add_module("<script>", nn.Linear(128, 128))
    page = tpu.analyze(model, torch.zeros(1, 128))._repr_html_()
    assert page.count("<table>") == 2
    assert "&lt;script&gt;" in page
    assert "<script>" not in page
    assert '<a href="https://docs.jax.dev/' in page

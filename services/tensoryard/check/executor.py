"""The executor's checks. Eager PyTorch, in float32 on this machine's CPU, is their reference."""

import copy
import importlib
import importlib.util
import os
import statistics
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from tensoryard.check import models
from tensoryard.check.comparison import compare
from tensoryard.check.results import CheckOptions, Checks, Fault, Finding, Status
from tensoryard.client.executor.calls.remote import RemoteModule
from tensoryard.client.executor.connection import ExecutorClient, connect
from tensoryard.client.executor.mesh import Mesh
from tensoryard.sizes import MiB

_LONG = 1024  # tokens: enough for attention to take several blocks
_KERNELS = {"tpu": "pallas", "gpu": "cudnn"}
_STEPS = 3


@contextmanager
def open_checks(options: CheckOptions) -> Iterator[Checks]:
    os.environ.setdefault("JAX_NUM_CPU_DEVICES", "2")  # gives a private executor on a CPU a mesh
    with connect(options.address, **options.credentials) as tpu:
        half = torch.float16 if tpu.platform == "gpu" else torch.bfloat16
        fastest = _KERNELS.get(tpu.platform, "blocked")
        checks: dict[str, Callable[[ExecutorClient], Finding]] = {
            "transfer": _transfer,
            "matmul": _matmul,
            "call": _call,
            # Each shape is a mask, a head's width, and how many heads of keys serve 4 of queries.
            "attention-additive": partial(
                _attention, "blocked", torch.float32, ("additive", 64, 2)
            ),
            "attention-causal": partial(_attention, fastest, torch.bfloat16, ("causal", 128, 2)),
            "attention-boolean": partial(_attention, fastest, torch.bfloat16, ("boolean", 64, 1)),
            "attention-unmasked": partial(_attention, fastest, half, ("none", 64, 4)),
            "train": _train_decoder,
            "train-bfloat16": partial(_train_decoder, autocast=torch.bfloat16),
            "train-convolutions": _train_conv_net,
            "decode": _decode,
            "generate": _generate,
            "mesh-call": partial(_on_mesh, _call, "data"),
            "mesh-train": partial(_on_mesh, _train_decoder, "fsdp"),
        }
        seeded = {name: partial(_seeded, check, tpu) for name, check in checks.items()}
        yield Checks(_describe(tpu, options.platform), seeded)


def _describe(tpu: ExecutorClient, platform: str | None) -> Finding:
    versions = ", ".join(f"{name} {version}" for name, version in tpu.versions.items())
    note = f"{repr(tpu)[1:-1]}; devices: {len(tpu.devices())}; {versions}"
    if platform not in (None, tpu.platform):
        raise Fault(f"--platform is {platform}, and this is the {note}.")
    if not platform and tpu.private and tpu.platform == "cpu" and torch.cuda.is_available():
        advice = "JAX does not use this machine's GPU: install 'jax[cuda13]'."
        return Finding(f"{note}. {advice}", status=Status.WARN)
    return Finding(note)


def _seeded(check: Callable[[ExecutorClient], Finding], tpu: ExecutorClient) -> Finding:
    torch.manual_seed(0)
    return check(tpu)


def _transfer(tpu: ExecutorClient) -> Finding:
    sent = torch.empty(4 * MiB, dtype=torch.int64).random_()  # 63 bits, which a TPU keeps in halves
    up, held = _timed(lambda: tpu.put(sent))
    down, received = _timed(held.cpu)
    if not torch.equal(received, sent):
        raise Fault("A tensor came back from the device changed.")
    size = sent.nbytes / MiB
    return Finding(f"{size:.0f} MiB, unchanged", {"MiB/s up": size / up, "MiB/s down": size / down})


def _matmul(tpu: ExecutorClient) -> Finding:
    size, count = 512 if tpu.platform == "cpu" else 4096, 8
    layer = torch.nn.Linear(size, size, bias=False, dtype=torch.bfloat16)
    torch.nn.init.normal_(layer.weight, std=size**-0.5)
    model, x = torch.nn.Sequential(*[layer] * count), torch.randn(size, size).bfloat16()
    remote, rows = tpu.load(model, progress=False), slice(None, None, 63)
    expected = copy.deepcopy(model).float()(x[rows].float())
    note = compare({"product": remote(x)[rows]}, {"product": expected}, torch.bfloat16)
    rate = 2 * count * size**3 / _run_seconds(remote, tpu.put(x)) / 1e12
    return Finding(f"bfloat16, {size} wide, {note}", {"TFLOP/s": rate})


def _call(tpu: ExecutorClient, rows: int = 2, **options: Any) -> Finding:
    model, ids = models.Decoder(), _tokens(rows, _LONG)
    remote = tpu.load(model, progress=False, **options)
    with torch.no_grad():
        expected = model(ids)
    dtype = options.get("autocast", torch.float32)
    note = compare({"logits": remote(ids)}, {"logits": expected}, dtype)
    seconds, _ = _timed(lambda: remote(ids))
    used = ", ".join(tpu.analyze(remote, ids).attention)
    return Finding(f"{used} attention, {note}", {"tokens/s": ids.numel() / seconds})


def _attention(
    wanted: str, dtype: torch.dtype, shape: tuple[str, int, int], tpu: ExecutorClient
) -> Finding:
    def loss(output: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
        return (output * weights).sum()

    model = models.Attention(_LONG, *shape).to(dtype)
    reference, weights = copy.deepcopy(model).float(), torch.randn(model.query.shape)
    loss(output := reference(), weights).backward()
    remote = tpu.load(model, progress=False)
    actual, expected = {"output": remote()}, {"output": output}
    gradients = remote.grad(loss, target=weights)
    for name, parameter in reference.named_parameters():
        label = f"gradient of the {name}"
        actual[label], expected[label] = gradients[name], parameter.grad

    used = ", ".join(tpu.analyze(remote).attention)
    try:
        note = f"{used} ran, forward and backward, {compare(actual, expected, dtype)}"
    except Fault as fault:
        raise Fault(f"{used} ran. {fault}") from None
    speeds = {"ms forward": 1e3 * _run_seconds(remote)}
    if used != wanted:
        return Finding(f"{wanted} fell back, and {note}", speeds, Status.WARN)
    return Finding(note, speeds)


def _train_decoder(tpu: ExecutorClient, rows: int = 2, **options: Any) -> Finding:
    batches = [(ids[:, :-1], ids[:, 1:]) for ids in _tokens(_STEPS, rows, _LONG + 1)]
    return _train(tpu, models.Decoder(), batches, "tokens/s", remat=True, **options)


def _train_conv_net(tpu: ExecutorClient) -> Finding:
    batches = [(torch.randn(16, 3, 32, 32), torch.randint(8, (16,))) for _ in range(_STEPS)]
    return _train(tpu, models.conv_net(8), batches, "images/s")


def _train(
    tpu: ExecutorClient,
    model: torch.nn.Module,
    batches: list[tuple[torch.Tensor, torch.Tensor]],
    unit: str,
    **options: Any,
) -> Finding:
    """Compares each loss, and how far each weight has moved."""

    def optimizer_of(model: torch.nn.Module) -> torch.optim.Optimizer:
        # With the usual eps, a gradient of the wrong size would make the same step.
        return torch.optim.AdamW(model.parameters(), lr=0.03, eps=0.01)

    def outcome(model: torch.nn.Module, losses: list[torch.Tensor]) -> dict[str, torch.Tensor]:
        moves = {f"update of {name}": x - first[name] for name, x in model.state_dict().items()}
        return moves | {"loss": torch.stack(losses)}

    reference, first, losses = copy.deepcopy(model), copy.deepcopy(model.state_dict()), []
    optimizer = optimizer_of(reference)
    for x, target in batches:
        optimizer.zero_grad()
        losses.append(models.cross_entropy(reference(x), target))
        losses[-1].backward()
        optimizer.step()
    trainer = tpu.trainer(
        model, models.cross_entropy, optimizer_of(model), progress=False, **options
    )
    try:
        steps = [_timed(partial(trainer.step, *batch)) for batch in batches]
        trainer.download()
    finally:
        trainer.close(discard=True)
    actual = outcome(model, [loss for _, loss in steps])
    note = compare(actual, outcome(reference, losses), options.get("autocast", torch.float32))
    rate = batches[-1][1].numel() / steps[-1][0]
    return Finding(f"{len(steps)} steps of AdamW, {note}", {unit: rate})


def _decode(tpu: ExecutorClient) -> Finding:
    """A loop on the client, around a key-value cache that stays on the device."""
    model, ids = models.Decoder(), _tokens(2, 16)
    blank = torch.zeros(len(ids), 2, _LONG, models.HEAD_WIDTH)
    remote, caches = tpu.load(model, progress=False), [tpu.put(blank) for _ in model.blocks]
    steps = [
        _timed(partial(remote, column.contiguous(), caches, torch.tensor([slot])))
        for slot, column in enumerate(ids.split(1, 1))
    ]
    logits = torch.cat([result for _, result in steps], 1)
    note = compare({"logits": logits}, {"logits": model(ids)}, torch.float32)
    seconds = statistics.median(seconds for seconds, _ in steps)
    return Finding(f"a cache on the device, {note}", {"tokens/s": len(ids) / seconds})


def _generate(tpu: ExecutorClient) -> Finding:
    if importlib.util.find_spec("transformers") is None:
        return Finding("It needs transformers on this machine.", status=Status.SKIP)
    transformers = importlib.import_module("transformers")
    config = transformers.LlamaConfig(
        vocab_size=models.VOCABULARY,
        hidden_size=models.WIDTH,
        intermediate_size=2 * models.WIDTH,
        num_hidden_layers=models.LAYERS,
        num_attention_heads=2,
        num_key_value_heads=1,
        initializer_range=0.2,  # so that each token depends on those before it
        eos_token_id=None,
    )
    model, prompts, new = transformers.LlamaForCausalLM(config).eval(), _tokens(2, 600), 64
    generate = partial(tpu.generate, model, prompts, max_new_tokens=new, progress=False)
    generate()
    seconds, text = _timed(generate)
    if text.shape[1] != prompts.shape[1] + new:
        raise Fault(f"It gave {text.shape[1] - prompts.shape[1]} tokens, not {new}.")
    # Of two tokens that nearly tie, either is right. So judge each by its logit in eager.
    with torch.no_grad():
        logits = model(text[:, :-1]).logits[:, -new:]
    chosen = logits.gather(2, text[:, -new:, None])[..., 0]
    compare({"tokens' logits": chosen}, {"tokens' logits": logits.amax(2)}, torch.float32)
    return Finding("a small Llama chose eager's tokens", {"tokens/s": chosen.numel() / seconds})


def _on_mesh(check: Callable[..., Finding], axis: str, tpu: ExecutorClient) -> Finding:
    """In bfloat16, so that the device's attention kernel is split too."""
    if (count := len(tpu.devices())) == 1:
        return Finding("The executor has one device.", status=Status.SKIP)
    sizes: dict[str, Any] = {axis: count}
    finding = check(tpu, count, mesh=Mesh(**sizes), autocast=torch.bfloat16)
    return replace(finding, note=f"{axis}={count}, {finding.note}")


def _tokens(*shape: int) -> torch.Tensor:
    return torch.randint(models.VOCABULARY, shape)


def _timed(work: Callable[[], Any]) -> tuple[float, Any]:
    started = time.perf_counter()
    result = work()
    return time.perf_counter() - started, result


def _run_seconds(remote: RemoteModule, *args: object) -> float:
    """The shortest of a few runs on the device, whose results stay there."""

    def once() -> float:
        remote.options(keep=True)(*args)
        assert remote.timings is not None
        return remote.timings.run

    return min(once() for _ in range(3))

"""A remote training step beside the same one jitted in-process with stock torchax and optax.

    python -m tests.benchmarks.training [speed] [memory]

The two sides take turns on the same batches, and their losses must agree.
"""

import os
import statistics
import subprocess
import sys
import tempfile
import time
import warnings
from pathlib import Path

import psutil
import torch

import tensoryard
from tensoryard.sizes import MiB
from tests.benchmarks.table import show, timed
from tests.executor.learners import gpt2
from tests.servers import running

SMALL = {"n_embd": 256, "n_layer": 4, "n_head": 4, "vocab_size": 8192, "n_positions": 128}
SMALL["attn_implementation"] = "eager"  # Stock torchax cannot convert the default.
BATCH, ROUNDS, LR = (8, 128), 25, 1e-3


def batches():
    return torch.randint(8192, (ROUNDS + 1, *BATCH), generator=torch.Generator().manual_seed(0))


def in_process():
    """For each line of stdin, prints the seconds and the loss of one step."""

    class Loss(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.model = gpt2(**SMALL)

        def forward(self, ids):
            return self.model(ids, labels=ids, use_cache=False).loss

    warnings.simplefilter("ignore", FutureWarning)
    data = batches()
    with torch.no_grad():  # before torchax's import, which breaks tracing
        exported = torch.export.export(Loss(), (data[0],))

    import jax
    import optax

    from tensoryard.executor.compiler import internals

    with internals.placeholders():
        from torchax.export import exported_program_to_jax

    _, tensors, function = exported_program_to_jax(exported, export_raw=True)
    owners = [tensor.data_ptr() for tensor in tensors]  # Tied weights come twice.
    weights = {owner: jax.numpy.array(x.detach()) for owner, x in zip(owners, tensors, strict=True)}
    optimizer = optax.adamw(LR, weight_decay=0.01)

    def step(weights, state, ids):
        def loss(weights):
            return function([weights[owner] for owner in owners], (ids,))[0]

        value, gradients = jax.value_and_grad(loss)(weights)
        updates, state = optimizer.update(gradients, state, weights)
        return optax.apply_updates(weights, updates), state, value

    jitted, state = jax.jit(step, donate_argnums=(0, 1)), optimizer.init(weights)
    for _, ids in zip(sys.stdin, data.int().numpy(), strict=False):
        started = time.perf_counter()
        weights, state, loss = jax.block_until_ready(jitted(weights, state, ids))
        print(time.perf_counter() - started, float(loss), flush=True)


def speed(server, tpu):
    model, ours, theirs = gpt2(**SMALL), [], []
    trainer = tpu.trainer(model, None, torch.optim.AdamW(model.parameters(), LR))
    command, pipe = [sys.executable, "-m", __spec__.name, "in_process"], subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True, bufsize=1) as other:
        for ids in batches():
            other.stdin.write("\n")
            seconds, expected = map(float, other.stdout.readline().split())
            theirs.append(seconds)
            started = time.perf_counter()
            loss = trainer.step(ids, labels=ids, use_cache=False).item()
            ours.append(time.perf_counter() - started)
            assert abs(loss - expected) < 1e-3, (loss, expected)
    ours, theirs = statistics.median(ours[1:]), statistics.median(theirs[1:])
    count = sum(parameter.numel() for parameter in model.parameters())
    print(f"GPT-2 with {count / 1e6:.1f}M parameters, AdamW, batches of {BATCH}")
    show("a step: remote, in-process", f"{ours * 1e3:.0f} ms, {theirs * 1e3:.0f} ms")
    show("remote / in-process", f"{ours / theirs:.2f}x", "1.10x or less", ours <= 1.1 * theirs)
    show("the last remote step", trainer.timings)


def memory(server, tpu):
    model, ids = gpt2(), torch.randint(64, (4, 12))
    optimizer = torch.optim.AdamW(model.parameters())
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 1200)
    trainer, process = tpu.trainer(model, None, optimizer), psutil.Process(server.process.pid)

    def resident_after(steps):
        for _ in range(steps):
            trainer.step(ids, labels=ids)
            schedule.step()
        return process.memory_info().rss / MiB

    sizes = [resident_after(200)]
    seconds = timed(lambda: sizes.extend(resident_after(250) for _ in range(4)))
    print(f"1,000 steps of a tiny GPT-2 after 200, at {seconds:.1f} ms each")
    show("the server's RSS every 250 steps, in MiB", ", ".join(f"{size:.1f}" for size in sizes))
    growth = sizes[-1] / sizes[0] - 1
    show("growth", f"{growth:.2%}", "flat: under 1%", growth < 0.01)


def main(names):
    os.environ.setdefault("JAX_PLATFORMS", "cpu")
    if names == ["in_process"]:
        return in_process()
    for name in names or ("speed", "memory"):
        with (
            tempfile.TemporaryDirectory() as folder,
            running("executor", Path(folder)) as server,
            tensoryard.connect(server.address) as tpu,
        ):
            {"speed": speed, "memory": memory}[name](server, tpu)
    return None


if __name__ == "__main__":
    main(sys.argv[1:])

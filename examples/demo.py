"""Starts the three services, does one real job with each, prints the figures, and stops them."""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch

import tensoryard
from tensoryard.sizes import format_size

JOB = Path(__file__).with_name("job.py")

# The client never imports jax, so its trace is recorded in a process of its own.
RECORD_JAX = """
import sys, jax, jax.numpy as jnp
step = jax.jit(lambda w, x: jax.nn.softmax(jnp.tanh(x @ w) @ w).sum())
w = x = jnp.ones((512, 512))
step(w, x)
with jax.profiler.trace(sys.argv[1]):
    for _ in range(5):
        step(w, x).block_until_ready()
"""


@contextmanager
def services(folder: Path) -> Iterator[dict[str, dict[str, str]]]:
    flags = [
        "--port=0",
        "--metrics-port=0",
        f"--data-dir={folder}",
        f"--socket={folder}/agent.sock",
    ]
    command = [sys.executable, "-m", "tensoryard", "up", "--json", *flags]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as up:
        try:
            yield json.loads(up.stdout.readline() or sys.exit("The services did not start."))
        finally:
            up.terminate()


def pause_a_trainer(address: str, socket: str) -> None:
    def train() -> subprocess.Popen[str]:
        command = [sys.executable, JOB, "trainer", "25", "2048"]
        # On several threads, torch's first sqrt can differ from run to run (pytorch#188792).
        environment = os.environ | {"TENSORYARD_AGENT_SOCKET": socket, "OMP_NUM_THREADS": "1"}
        return subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=environment)

    agent = tensoryard.AgentClient(address)
    expected = train().communicate()[0].splitlines(keepends=True)
    with train() as job:
        losses = [job.stdout.readline() for _ in range(3)]
        started = time.perf_counter()
        (paused,) = agent.pause("trainer")
        seconds = time.perf_counter() - started
        agent.resume("trainer")
        losses += job.stdout
    freed = sum(tag.freed_bytes for tag in paused.report.tags)
    step = paused.workload.status.step
    print(f"  Paused a trainer after step {step}: {format_size(freed)} freed in {seconds:.2f} s.")
    for device in paused.report.devices:
        what = "Its RSS fell" if device.device == "host" else "The GPU's free memory rose"
        print(f"  {what} by {format_size(device.measured_bytes)}.")
    if losses != expected:
        sys.exit("The losses differ from an unpaused run's.")
    print(f"  After the resume, all {len(losses)} losses are bit-identical to an unpaused run's.")


def run_remotely(address: str, model: torch.nn.Module, tokens: torch.Tensor) -> None:
    with tensoryard.connect(address) as tpu, torch.no_grad():
        print(f"  {tpu}")
        remote, times = tpu.load(model), []
        for _ in range(2):
            started = time.perf_counter()
            result = remote(tokens)
            times.append(time.perf_counter() - started)
        expected, analysis = model(tokens), tpu.analyze(remote, tokens)
    print(f"  First call {times[0]:.1f} s (export and compile), second {times[1] * 1e3:.0f} ms.")
    print(
        f"  Attention over {tokens.shape[1]} tokens is {' and '.join(analysis.attention)}, "
        f"and the call needs {format_size(analysis.peak_bytes)}."
    )
    print(f"  Largest error against eager PyTorch: {(result - expected).abs().max():.1e}.")
    torch.testing.assert_close(result, expected, atol=1e-4, rtol=1e-4)


def read_profiles(address: str, folder: Path, model: torch.nn.Module, tokens: torch.Tensor) -> None:
    schedule = torch.profiler.schedule(wait=0, warmup=1, active=3, repeat=1)
    save = torch.profiler.tensorboard_trace_handler(str(folder / "torch"))
    with torch.profiler.profile(schedule=schedule, on_trace_ready=save) as profiler:
        for _ in range(4):
            model(tokens).sum().backward()
            profiler.step()
    subprocess.run([sys.executable, "-c", RECORD_JAX, folder / "jax"], check=True)

    with tensoryard.ProfilesClient(address) as profiles:
        summary = profiles.summary(profiles.upload(folder / "torch"), top=3)
        steps = ", ".join(f"{us / 1e3:.1f}" for us in summary.step_times_us)
        print(f"  PyTorch trace: steps of {steps} ms. Top ops by self time:")
        for op in summary.top_ops:
            print(f"    {op.time_us / 1e3:7.2f} ms {op.count:4}x {op.name}")
        trace = profiles.upload(folder / "jax")
        print(f"  JAX trace: XProf offers {', '.join(profiles.tools(trace).tools)}.")
        overview = profiles.convert(trace, "overview_page")
        print(f"  overview_page is {format_size(len(overview.data))} of {overview.content_type}.")


def main() -> None:
    os.environ.setdefault("JAX_PLATFORMS", "cpu")
    torch.manual_seed(0)
    layer = torch.nn.TransformerEncoderLayer(128, 4, 512, batch_first=True)
    model = torch.nn.Sequential(
        torch.nn.Embedding(1000, 128), torch.nn.TransformerEncoder(layer, 2)
    )
    tokens = torch.randint(1000, (2, 1024))
    model.eval()

    with tempfile.TemporaryDirectory() as name, services(Path(name)) as found:
        print(f"MemoryAgent at {found['agent']['listen']}")
        pause_a_trainer(found["agent"]["listen"], found["agent"]["socket"])
        print(f"Executor at {found['executor']['listen']}")
        run_remotely(found["executor"]["listen"], model, tokens)
        print(f"ProfileConverter at {found['profiles']['listen']}")
        read_profiles(found["profiles"]["listen"], Path(name), model, tokens)
    print("Stopped all three.")


if __name__ == "__main__":
    main()

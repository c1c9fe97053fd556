"""The checks of pausable memory: on the host, and on each GPU that torch finds."""

import os
import shutil
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial

import torch

from tensoryard import extras, host, memory
from tensoryard.check import job
from tensoryard.check.results import CheckOptions, Checks, Fault, Finding, Status
from tensoryard.client.agent import AgentClient
from tensoryard.client.process import PrivateServer
from tensoryard.rpc import private
from tensoryard.sizes import GiB, MiB, format_size

_TENSOR_BYTES = 32 * MiB
_CYCLES = 3


@contextmanager
def open_checks(options: CheckOptions) -> Iterator[Checks]:
    torch.set_num_threads(1)  # With more, two runs on a CPU can round differently.
    gpus = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    if options.platform == "gpu" and not gpus and not options.address:
        raise Fault(f"--platform is gpu, and torch {torch.__version__} finds none.")
    best = gpus[0] if gpus else "cpu"
    checks: dict[str, Callable[[], Finding]] = {
        "pause-host": partial(_pause, "cpu", "disk", 128 * MiB),
        **{f"pause-gpu{n}": partial(_pause, gpu, "host", GiB) for n, gpu in enumerate(gpus)},
        "pause-gpu-pageable": partial(_on_gpu, _pause, best, "pageable", 256 * MiB),
        "pause-gpu-disk": partial(_on_gpu, _pause, best, "disk", 256 * MiB),
        "pause-readonly": partial(_pause_readonly, best),
        "pause-by-agent": partial(_pause_by_agent, best),
        "resume-training": partial(_resume_training, best),
        "resume-graph": partial(_on_gpu, _resume_graph, best),
    }
    names = ", ".join(torch.cuda.get_device_name(gpu) for gpu in gpus) or "no GPU"
    yield Checks(Finding(f"torch {torch.__version__} finds {names}"), checks)


def _on_gpu(check: Callable[..., Finding], device: str, *args: object) -> Finding:
    if device == "cpu":
        return Finding("Torch finds no GPU.", status=Status.SKIP)
    return check(device, *args)


def _pause(device: str, backup: memory.Backup, most: int) -> Finding:
    """The contents change before each pause, so that an old backup cannot pass for a new one."""
    room = host.room().available
    if device != "cpu":
        room = min(room, torch.cuda.mem_get_info(device)[0])
    count = max(1, min(most, room // 4) // _TENSOR_BYTES)
    size, tag = count * _TENSOR_BYTES, f"{device}-{backup}"
    expected = [torch.empty(_TENSOR_BYTES // 8, dtype=torch.int64).random_() for _ in range(count)]
    tensors = [each.to(device, copy=True) for each in expected]
    memory.adopt(tensors, tag, backup=backup)
    addresses, cycles = [tensor.data_ptr() for tensor in tensors], []
    for _ in range(_CYCLES):
        for tensor, values in zip(tensors, expected, strict=True):
            tensor.copy_(values.bitwise_not_())
        started = time.perf_counter()
        report = memory.pause(tag)
        paused = time.perf_counter()
        memory.resume(tag)
        cycles.append((paused - started, time.perf_counter() - paused, _measured(report)))
        if addresses != [tensor.data_ptr() for tensor in tensors]:
            raise Fault("A tensor came back at another address.")
        if not all(map(torch.equal, (tensor.cpu() for tensor in tensors), expected)):
            raise Fault("A tensor came back changed.")
    out, back, freed = zip(*cycles, strict=True)
    _check_freed(max(freed), size)  # Other processes on a GPU can spoil one reading.
    where = "pinned memory" if backup == "host" else "disk" if backup == "disk" else "host memory"
    speeds = {"GiB/s out": size / GiB / min(out), "GiB/s in": size / GiB / min(back)}
    return Finding(f"{format_size(size)} to {where} and back, unchanged", speeds)


def _pause_readonly(device: str) -> Finding:
    """On a GPU, a kernel of ours tells whether the backup is still good."""

    def cycle() -> int:
        (report,) = memory.pause("readonly").tags
        memory.resume("readonly")
        return report.copied_bytes

    expected = torch.empty(_TENSOR_BYTES // 8, dtype=torch.int64).random_()
    tensor = expected.to(device, copy=True)
    memory.adopt(tensor, "readonly", readonly=True)
    cycle()
    copied = cycle()
    expected[-7] ^= 1
    tensor.data[-7:].copy_(expected[-7:])  # which torch does not count as a write
    cycle()
    if not torch.equal(tensor.cpu(), expected):
        raise Fault("A read-only tag lost a write.")
    if copied:
        return Finding("An unchanged read-only tag was copied again.", status=Status.WARN)
    return Finding(f"on {device}, copied again only after one bit changed")


def _pause_by_agent(device: str) -> Finding:
    """A private agent pauses a program that knows nothing of it, under `tensoryard run`."""
    if extras.missing_modules("agent"):
        return Finding(f"It needs: {extras.install_command('agent')}", status=Status.SKIP)
    with ExitStack() as stack:
        folder = private.make_folder()
        stack.callback(shutil.rmtree, folder)
        os.environ["TENSORYARD_AGENT_SOCKET"] = str(folder / "agent.sock")
        server = PrivateServer("agent")
        stack.callback(server.stop)
        agent = stack.enter_context(AgentClient(server.address))
        python = [sys.executable, "-P", "-m"]
        command = [*python, "tensoryard", "run", "--name=job", "--", *python, job.__name__, device]
        pipe = subprocess.PIPE
        program = stack.enter_context(subprocess.Popen(command, stdin=pipe, stdout=pipe))
        stack.callback(program.kill)
        assert program.stdout is not None
        if not program.stdout.readline():
            raise Fault(f"A program under `tensoryard run` ended with {program.wait()} at once.")
        started = time.perf_counter()
        (result,) = agent.pause("job")
        paused = time.perf_counter()
        agent.resume("job")
        speeds = {"ms out": 1e3 * (paused - started), "ms in": 1e3 * (time.perf_counter() - paused)}
        if program.communicate()[0] != job.INTACT:
            raise Fault(f"After its resume the program ended with {program.returncode}.")
    _check_freed(_measured(result.report), job.SIZE)
    return Finding(f"{format_size(job.SIZE)} of a program under `tensoryard run`", speeds)


def _resume_training(device: str) -> Finding:
    def train(tag: str | None) -> list[float]:
        torch.manual_seed(0)
        layers = torch.nn.Linear(256, 256), torch.nn.GELU(), torch.nn.Linear(256, 256)
        model, losses = torch.nn.Sequential(*layers).to(device), []
        optimizer = torch.optim.AdamW(model.parameters())
        if tag:
            memory.adopt([model, optimizer], tag)
        for _ in range(10):
            optimizer.zero_grad()
            loss = model(torch.randn(64, 256).to(device)).square().mean()
            loss.backward()
            optimizer.step()
            if tag:  # with the step's kernels still in flight
                memory.pause(tag)
                memory.resume(tag)
            losses.append(loss.item())
        return losses

    if (disturbed := train("training")) != train(None):
        raise Fault("A pause after each training step changed the losses.")
    return Finding(f"{len(disturbed)} steps on {device}, each then paused, lose no bit")


def _resume_graph(device: str) -> Finding:
    x, graph = torch.zeros(MiB, device=device), torch.cuda.CUDAGraph()
    memory.adopt(x, "graph")
    x.add(1).mul(2)  # loads the kernels before the capture
    with memory.cuda_graph(graph, "graph"):
        y = x.add(1).mul(2)
    for _ in range(_CYCLES):
        x.copy_(values := torch.randn(MiB))
        memory.pause("graph")
        memory.resume("graph")
        graph.replay()
        if not torch.equal(y.cpu(), values.add(1).mul(2)):
            raise Fault("A CUDA graph gave another result after a resume.")
    return Finding("a CUDA graph replays after each resume")


def _measured(report: memory.Report) -> int:
    """What the driver or the kernel saw being freed, and not what the library says it freed."""
    return max((device.measured_bytes for device in report.devices), default=0)


def _check_freed(freed: int, size: int) -> None:
    if freed < 0.9 * size:
        raise Fault(f"A pause of {format_size(size)} freed only {format_size(freed)}.")

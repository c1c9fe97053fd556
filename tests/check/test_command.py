"""`tensoryard check`, on installs that are sound and on some that are really broken."""

import json
import resource
import signal
import subprocess
import sys

import psutil
import pytest
import torch

import tensoryard
from tensoryard.check import executor
from tensoryard.check.results import Status
from tests.jobs import MiB
from tests.servers import cli, running

TOKEN = "t" * 48

# A compiler whose exp is a little off.
MISCOMPILE = """
from jax import lax
from jax.extend.core.primitives import exp_p
from jax.interpreters import mlir

wrong = mlir.lower_fun(lambda x, **_: lax.expm1(1.02 * x) + 1, multiple_results=False)
mlir.register_lowering(exp_p, wrong)
"""


def check(*words, **options):
    """Whether it passed, and its rows by name."""
    done = cli("check", *words, "--json", **options)
    report = json.loads(done.stdout)
    assert done.returncode == (0 if report["passed"] else 1), done.stderr
    return report["passed"], {row["name"]: row for row in report["checks"]}


def statuses(rows):
    return {name: row["status"] for name, row in rows.items()}


def at_startup(folder, code):
    (folder / "sitecustomize.py").write_text(code)
    return {"PYTHONPATH": str(folder)}


def without(folder, *modules):
    return at_startup(folder, f"import sys; sys.modules.update(dict.fromkeys({modules}))")


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("executor")
    (folder / "tokens").write_text(f"{TOKEN} checker\n")
    with running("executor", folder, f"--token-file={folder}/tokens") as server:
        yield server


@pytest.mark.slow
def test_a_sound_install_passes_everything_that_its_hardware_allows():
    passed, rows = check()
    skipped = {name for name, status in statuses(rows).items() if status != "pass"}
    assert (passed, skipped) == (True, {"pause-gpu-pageable", "pause-gpu-disk", "resume-graph"})
    assert all(row["speeds"] for row in list(rows.values())[1:] if row["part"] == "executor")
    assert rows["attention-causal"]["note"].startswith("blocked ran, forward and backward")
    assert rows["mesh-train"]["note"].startswith("fsdp=2")


@pytest.mark.slow
def test_a_remote_executor_is_checked_from_a_client_with_torch_alone(server, tmp_path):
    only = [f"--only={name}" for name in ("train-convolutions", "generate", "mesh-call")]
    env = without(tmp_path, "jax", "torchax", "transformers")
    passed, rows = check("executor", "--executor", server.address, "--token", TOKEN, *only, env=env)
    assert passed
    assert list(statuses(rows).values()) == ["pass", "pass", "skip", "skip"]
    assert server.address in rows["start"]["note"]
    assert rows["train-convolutions"]["speeds"]["images/s"] > 0
    with tensoryard.connect(server.address, token=TOKEN) as tpu:
        assert tpu.snapshots() == []


@pytest.mark.slow
def test_wrong_numbers_fail_their_own_check_and_the_command(tmp_path):
    with running("executor", tmp_path, env=at_startup(tmp_path, MISCOMPILE)) as broken:
        only = "--only=attention-additive", "--only=transfer"
        passed, rows = check("executor", *only, env={"TENSORYARD_EXECUTOR": broken.address})
    assert not passed
    assert statuses(rows) == {"start": "pass", "transfer": "pass", "attention-additive": "fail"}
    assert rows["attention-additive"]["note"].startswith("blocked ran. Wrong ")


@pytest.mark.slow
def test_a_kernel_that_did_not_run_is_reported(server):
    with tensoryard.connect(server.address, token=TOKEN) as tpu:
        finding = executor._attention("cudnn", torch.float32, ("none", 64, 4), tpu)
    assert finding.status == Status.WARN
    assert finding.note.startswith("cudnn fell back, and blocked ran")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flags", "cause"), [([f"--token={TOKEN}", "--platform=tpu"], "on cpu"), ([], "token")]
)
def test_an_executor_that_is_not_the_one_wanted_fails_at_the_start(server, flags, cause):
    passed, rows = check("executor", f"--executor={server.address}", *flags)
    assert (passed, statuses(rows)) == (False, {"start": "fail"})
    assert cause in rows["start"]["note"]


@pytest.mark.slow
def test_a_disk_that_cannot_take_a_backup_fails_and_the_next_check_still_runs():
    def limit_files():
        resource.setrlimit(resource.RLIMIT_FSIZE, (32 * MiB, 32 * MiB))

    only = "--only=pause-host", "--only=resume-training"
    passed, rows = check("memory", *only, preexec_fn=limit_files)
    assert not passed
    assert statuses(rows) == {"start": "pass", "pause-host": "fail", "resume-training": "pass"}
    assert "File too large" in rows["pause-host"]["note"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("number", "note"),
    [
        (signal.SIGKILL, "The process died: Killed."),
        pytest.param(signal.SIGSTOP, "It did not end in 30 s.", marks=pytest.mark.slow),
    ],
)
def test_a_crash_or_a_hang_fails_one_row_of_the_table(number, note):
    command = [sys.executable, "-m", "tensoryard", "check", "memory", "--timeout=30"]
    command += ["--only=pause-by-agent", "--only=resume-training"]
    with psutil.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        assert [process.stdout.readline().split()[1] for _ in range(2)] == ["Check", "start"]
        (worker,) = [
            each for each in process.children() if "spawn_main" in " ".join(each.cmdline())
        ]
        worker.send_signal(number)
        failed, following, _, verdict = process.stdout.read().splitlines()
    assert failed.split()[:3] == ["memory", "pause-by-agent", "FAIL"]
    assert note in failed
    assert following.split()[1:3] == ["resume-training", "pass"]
    assert (verdict, process.returncode) == ("FAILED: 2 pass, 1 fail.", 1)


@pytest.mark.slow
def test_it_never_passes_with_nothing_checked(tmp_path):
    passed, rows = check("executor", env=without(tmp_path, "jax"))
    assert (passed, statuses(rows)) == (False, {"start": "skip"})
    assert "[executor]" in rows["start"]["note"]
    assert not check("memory", "--only=resume-graph")[0]

    for words, env, advice in [
        ([], without(tmp_path, "torch"), "pip install torch"),
        (["memory", "--only=pause-hots"], {}, "pause-hots matches no check"),
    ]:
        done = cli("check", *words, env=env)
        assert (done.returncode, done.stderr.count("\n")) == (1, 1)
        assert advice in done.stderr

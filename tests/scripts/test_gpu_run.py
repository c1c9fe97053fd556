"""How scripts/gpu_run.py runs a part. What its steps do is for a rehearsal or a GPU to show."""

import os
import re
import subprocess
import sys

import psutil

from scripts import gpu_run
from scripts.gpu_run import Step
from tests.jobs import ROOT
from tests.servers import wait_until


def outcomes(results):
    return [(line.split()[0], line.partition(" s  ")[2]) for line in results.verdicts]


def is_running(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def test_a_part_goes_on_after_a_failure_and_a_hang_and_keeps_all_output(tmp_path, monkeypatch):
    monkeypatch.setattr(gpu_run, "GRACE_SECONDS", 0.1)
    steps = [
        Step("fails", 100, "echo result; echo cause >&2; exit 3"),
        Step("hangs", 2, "trap '' INT; sleep 600 & echo pid=$!; wait"),
        Step("works", 100, "echo figure"),
    ]
    results = gpu_run.run_part("1", ["true"], steps, tmp_path, os.environ, 100)
    assert not results.passed
    assert outcomes(results) == [
        ("setup", "passed"),
        ("fails", "FAILED with 3"),
        ("hangs", "TIMED OUT"),
        ("works", "passed"),
    ]
    text = (tmp_path / "part-1.txt").read_text()
    assert re.search("=== fails\nresult\n.*=== works\nfigure\n.*=== Part 1\nsetup", text, re.DOTALL)
    assert "=== fails\ncause\n" in (tmp_path / "part-1.log").read_text()
    wait_until(lambda: not is_running(int(re.search(r"pid=(\d+)", text)[1])))


def test_nothing_runs_without_its_environment(tmp_path):
    results = gpu_run.run_part("1", ["false"], [Step("a", 1, "true")], tmp_path, os.environ, 100)
    assert (results.passed, outcomes(results)) == (False, [("setup", "FAILED with 1")])


def test_every_gpu_test_and_benchmark_is_in_a_step_and_all_that_steps_name_exists():
    words = {word for steps in gpu_run.PARTS.values() for s in steps for word in s.command.split()}
    named = {word for word in words if word.startswith("tests/")}
    named |= {word.replace(".", "/") + ".py" for word in words if word.startswith("tests.")}
    files = [*ROOT.glob("tests/gpu/test_*.py"), *ROOT.glob("tests/benchmarks/gpu_*.py")]
    assert {str(path.relative_to(ROOT)) for path in files} <= named
    assert [name for name in named if not (ROOT / name).exists()] == []


def test_steps_are_chosen_by_part_or_by_name(tmp_path):
    assert gpu_run.choose([]) == gpu_run.PARTS
    assert gpu_run.choose(["2"]) == {"2": gpu_run.PARTS["2"]}
    chosen = [step.name for steps in gpu_run.choose(["bench"]).values() for step in steps]
    assert chosen == ["bench-link", "bench-executor", "bench-agent"]
    command = [sys.executable, gpu_run.__file__, tmp_path, "4"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert (done.returncode, "no part or step is called 4" in done.stderr) == (2, True)

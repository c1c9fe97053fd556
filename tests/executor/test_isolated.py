"""Runs the isolated_*.py files in a process of their own.

They call the executor's parts directly and so import torchax, which breaks torch.export for good.
"""

import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.slow
def test_the_parts_that_import_torchax():
    files = sorted(Path(__file__).parent.rglob("isolated_*.py"))
    assert files
    command = [sys.executable, "-m", "pytest", "-q", "--noconftest", "-p", "no:cacheprovider"]
    run = subprocess.run([*command, *files], capture_output=True, text=True)
    assert run.returncode == 0, run.stdout + run.stderr

"""What the key of a compiled program on disk covers."""

import shutil
from pathlib import Path

import jax
import pytest

import tensoryard
from tensoryard.executor.compiler.cache import CompileCache
from tensoryard.executor.compiler.executable import compile_program
from tensoryard.executor.devices.layout import Layout
from tensoryard.store.cache import DiskCache
from tensoryard.store.directory import open_directory
from tests.executor.programs import floats, scaling


@pytest.mark.parametrize(
    "source",
    ["program/specialize.py", "executor/compiler/interpreter.py", "executor/training/steps.py"],
)
def test_a_change_to_the_code_costs_a_compile(source, tmp_path, monkeypatch):
    package = tmp_path / "package"
    ignored = shutil.ignore_patterns("__pycache__", "*.so")
    shutil.copytree(Path(tensoryard.__file__).parent, package, ignore=ignored)
    monkeypatch.setattr(tensoryard, "__file__", str(package / "__init__.py"))
    layout, builds = Layout(jax.devices("cpu")[:1]), []

    def build():
        builds.append(compile_program(scaling(floats(1, 2)), layout))
        return builds[-1]

    def builds_after_a_restart():
        with open_directory(tmp_path / "data", "executor", 1) as directory:
            cache = CompileCache(directory, DiskCache(directory, 2**30, 2**30), layout.device)
            cache.get("ada", "key", layout, build)
        return len(builds)

    assert (builds_after_a_restart(), builds_after_a_restart()) == (1, 1)
    (package / source).write_text((package / source).read_text() + "CHANGED = True\n")
    assert builds_after_a_restart() == 2

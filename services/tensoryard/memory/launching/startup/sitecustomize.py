"""On the path of every Python under `tensoryard run`. It waits for torch to be imported.

The interpreter may be any that the command starts, so this needs only the standard library.
"""

import importlib.machinery
import importlib.util
import sys
from pathlib import Path
from typing import Any


class _AfterTorch:
    """A finder that finds nothing new, but runs `_install` once torch's module has run."""

    searching = False

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name != "torch" or self.searching:
            return None
        self.searching = True
        try:
            spec: Any = importlib.util.find_spec(name)
        finally:
            self.searching = False
        if spec and spec.loader:
            execute = spec.loader.exec_module

            def execute_and_install(module: Any) -> None:
                execute(module)
                sys.meta_path.remove(self)
                _install()

            spec.loader.exec_module = execute_and_install
        return spec


def _install() -> None:
    if importlib.util.find_spec("tensoryard") is None:
        print(
            f"tensoryard run: {sys.executable} cannot import tensoryard, so this process cannot "
            "be paused. Install Tensoryard in that environment.",
            file=sys.stderr,
        )
        return
    from tensoryard.memory.launching import parking

    parking.install()


def _run_the_shadowed_sitecustomize() -> None:
    others = [entry for entry in sys.path if Path(entry) != Path(__file__).parent]
    spec = importlib.machinery.PathFinder.find_spec("sitecustomize", others)
    if spec and spec.loader:
        spec.loader.exec_module(importlib.util.module_from_spec(spec))


sys.meta_path.insert(0, _AfterTorch())
_run_the_shadowed_sitecustomize()

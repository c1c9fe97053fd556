"""Each page's samples run as pasted, in order, and a tutorial's print what it shows."""

import contextlib
import itertools
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from tensoryard.rpc.address import DEFAULT_PORTS
from tests.docs.manual import PAGES, blocks
from tests.jobs import ONE_THREAD, ROOT

SAMPLES = {name: found for name, path in PAGES.items() if (found := blocks(path, "python"))}
INTERPRETERS = {"python": [sys.executable], "sh": ["bash", "-e"]}


@pytest.mark.parametrize("page", SAMPLES)
def test_samples_define_every_name_that_they_use(page):
    """This covers those that need a GPU or a download too."""
    files = [block.code for block in SAMPLES[page] if block.note.startswith("file: ")]
    session = "".join(block.code for block in SAMPLES[page] if block.code not in files)
    for code in [session, *files]:
        ruff = [sys.executable, "-m", "ruff", "check", "--isolated", "--select=F821", "-"]
        done = subprocess.run(ruff, input=code, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr


@pytest.fixture
def run(node, servers, tmp_path):
    """Runs a page's blocks of one language as a script, and returns what that printed."""
    env = os.environ | node.env | ONE_THREAD
    env |= {f"TENSORYARD_{name.upper()}": server.address for name, server in servers.items()}
    env["PATH"] = os.pathsep.join([str(Path(sys.executable).parent), env["PATH"]])
    (tmp_path / "examples").symlink_to(ROOT / "examples")

    def run(page, language):
        script = ""
        for block in blocks(PAGES[page], language):
            if block.note.startswith("file: "):
                (tmp_path / block.note.removeprefix("file: ")).write_text(block.code)
            elif not block.note.startswith("not run: "):
                script += f"# {page}:{block.line}\n{block.code}"
        for name, server in servers.items():
            script = re.sub(rf'"[\w.:/-]+:{DEFAULT_PORTS[name][0]}"', f'"{server.address}"', script)
        (tmp_path / "sample").write_text(script)
        out, err = tmp_path / "stdout", tmp_path / "stderr"
        with out.open("w") as stdout, err.open("w") as stderr:
            options = {"cwd": tmp_path, "env": env, "stdout": stdout, "stderr": stderr}
            process = subprocess.Popen(
                [*INTERPRETERS[language], "sample"], **options, process_group=0
            )
        try:
            assert process.wait() == 0, err.read_text()[-4000:]
        finally:  # A sample that fails can leave its jobs behind.
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
        return out.read_text()

    return run


@pytest.mark.slow
@pytest.mark.parametrize("page", [page for page in SAMPLES if not page.endswith("tutorial.md")])
def test_the_samples_run(page, run):
    run(page, "python")


def pattern(output):
    if output.note != "figures vary":
        return re.escape(output.code)
    figure = r"-?\d+(?:[.,]\d+)*(?: (?:[KMGT]i)?B)?"
    words = [r"\s+".join(map(re.escape, text.split())) for text in re.split(figure, output.code)]
    return rf"\s*{figure}\s*".join(words) + r"\s*"


@pytest.mark.slow
@pytest.mark.parametrize("service", ["memory", "executor", "profiles"])
def test_the_tutorial_prints_what_it_shows(service, run):
    page = f"docs/{service}/tutorial.md"
    for language in INTERPRETERS:
        pairs = itertools.pairwise(blocks(PAGES[page]))
        shown = [b for a, b in pairs if (a.language, b.language) == (language, "text")]
        printed = run(page, language)
        assert re.fullmatch("".join(map(pattern, shown)), printed), printed

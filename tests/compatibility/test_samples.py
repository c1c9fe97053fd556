"""The samples of each release's README and manual, on today's package and servers."""

import gzip
import re
import shlex
import shutil
import sys
import textwrap
from contextlib import ExitStack
from pathlib import Path

import pytest
import typer

from tensoryard.cli.app import app
from tests.compatibility.releases import COMMITS, git, run
from tests.jobs import ONE_THREAD, PROGRAMS, open_node
from tests.profiles.traces import kineto
from tests.servers import running, wait_until

pytestmark = pytest.mark.slow

PORTS = {"agent": 7401, "executor": 7402, "profiles": 7403}
FENCED = re.compile(
    r"(?P<skip><!-- not run: .+ -->\n+)?^(?P<indent> *)```(?P<language>\w*)\n"
    r"(?P<code>(?s:.*?))^(?P=indent)```$",
    re.MULTILINE,
)


def samples(page, language):
    return [
        textwrap.dedent(found["code"])
        for found in FENCED.finditer(page.read_text())
        if found["language"] == language and not found["skip"]
    ]


def shell_sample(page, containing):
    (sample,) = [each for each in samples(page, "sh") if containing in each]
    return sample


def python_pages(commit):
    """For a commit that is missing, the README, so that a test says how to fetch it."""
    found = git("grep", "-l", "^ *```python", commit, "--", "README.md", "docs/*.md").stdout
    return [line.partition(":")[2] for line in found.decode().splitlines()] or ["README.md"]


@pytest.fixture(scope="module")
def node():
    with open_node() as node:
        yield node


@pytest.fixture(scope="module")
def servers(node, tmp_path_factory):
    folder = tmp_path_factory.mktemp("servers")
    with ExitStack() as stack:
        others = [stack.enter_context(running(name, folder)) for name in ("executor", "profiles")]
        yield [node.server, *others]


@pytest.fixture
def paste(release, node, servers, tmp_path):
    """Runs a script in a folder of its own, with our servers in place of the default ones."""
    # The release's setup files import its test modules. Of those only the puppet uses private
    # names, which no release promises.
    shutil.copy(PROGRAMS / "puppet.py", release.root / "tests/programs")
    wait_until(lambda: not node.agent.workloads())  # Several samples name their job "trainer".
    env = {f"TENSORYARD_{server.name.upper()}": server.address for server in servers}
    env |= node.env | ONE_THREAD | {"PYTHONPATH": str(release.root)}

    def paste(script, *interpreter):
        for server in servers:
            script = re.sub(rf"[\w.-]+:{PORTS[server.name]}\b", server.address, script)
        (tmp_path / "sample").write_text(script)
        return run(*interpreter, "sample", cwd=tmp_path, env=env)

    return paste


@pytest.mark.parametrize(
    ("release", "page"),
    [(commit, page) for commit in COMMITS for page in python_pages(commit)],
    indirect=["release"],
    ids=lambda value: value[:7] if value in COMMITS else value,
    scope="session",
)
def test_the_python_of_a_page_runs(release, page, paste):
    setup = release.root / "tests/docs/setup" / f"{Path(page).stem}.py"
    parts = [setup.read_text()] if setup.exists() else []
    blocks = samples(release.root / page, "python")
    assert blocks
    check = f"import tensoryard\nassert not tensoryard.__file__.startswith({str(release.root)!r})"
    paste("\n".join([*parts, *blocks, check]), sys.executable)


def test_the_readme_pauses_its_job(release, paste, node, tmp_path):
    (tmp_path / "examples").symlink_to(release.root / "examples")
    start, *rest = shell_sample(release.root / "README.md", "memory pause").splitlines()
    wait = "until tensoryard memory list | grep -q trainer; do kill -0 $!; sleep 1; done"

    def calls():
        metric = "tensoryard_rpc_requests_total"
        return [node.server.metric(metric, grpc_method=name) or 0 for name in ("Pause", "Resume")]

    before = calls()
    paste("\n".join([start, "trap 'kill $! || true' EXIT", wait, *rest]), "bash", "-e")
    wait_until(lambda: calls() == [count + 1 for count in before])


def test_the_profile_commands_run(release, paste, tmp_path):
    (tmp_path / "trace.json").write_bytes(kineto())
    (tmp_path / "trace.json.gz").write_bytes(gzip.compress(kineto()))
    for folder in ("logs", "before", "after"):
        (tmp_path / folder).mkdir()
        (tmp_path / folder / "worker.pt.trace.json").write_bytes(kineto())
    pages = (release.root / "README.md", release.root / "docs/profiles.md")
    lines = "".join(shell_sample(page, "profile summary") for page in pages).splitlines()
    finite = [line for line in lines if not re.match("tensoryard (serve|profile view)", line)]
    assert "gemm" in paste("\n".join(finite), "bash", "-e")
    assert "gemm" in (tmp_path / "kernels.csv").read_text()


@pytest.mark.skipif(not shutil.which("grpcurl"), reason="needs grpcurl")
def test_the_grpcurl_calls_run(release, paste):
    sample = shell_sample(release.root / "docs/executor.md", "grpcurl")
    loaded = paste(sample[: sample.rindex("grpcurl")], "bash", "-e")
    program_id = re.search(r'"program_?[iI]d": "(\w+)"', loaded)[1]
    three_and_six = "AABAQAAAwEA="
    assert three_and_six in paste(sample.replace("ID FROM THE REPLY", program_id), "bash", "-e")
    assert "ProfileConverter" in paste(
        shell_sample(release.root / "docs/serving.md", "grpcurl"), "bash", "-e"
    )


def test_every_command_line_still_parses(release):
    """This covers those that need a TPU, a bucket or a cluster, or that never end."""
    pages = [release.root / "README.md", *release.root.glob("docs/**/*.md")]
    shell = "".join(sample for page in pages for sample in samples(page, "sh"))
    lines = re.findall(
        r"(?:^|\$\()tensoryard ([^#&)\n]+)", shell.replace("\\\n", " "), re.MULTILINE
    )
    assert lines
    for line in lines:
        command, words = typer.main.get_command(app), shlex.split(line)
        while hasattr(command, "commands"):
            command = command.commands[words.pop(0)]
        command.make_context(line, words)

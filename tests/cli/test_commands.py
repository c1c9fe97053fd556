import json
import sys

import pytest
import typer

from tensoryard.cli.app import app
from tests.jobs import MiB, open_node, run_python
from tests.servers import cli


def commands(command=None):
    command = command or typer.main.get_command(app)
    yield command
    for child in getattr(command, "commands", {}).values():
        yield from commands(child)


def test_every_flag_has_an_environment_variable_and_help():
    flags = [p for command in commands() for p in command.params if p.opts[0].startswith("--")]
    assert len(flags) > 100
    assert not [
        flag.name for flag in flags if not (flag.help and flag.envvar.startswith("TENSORYARD_"))
    ]


def test_importing_and_help_load_nothing_heavy():
    code = """
        import contextlib, io, sys, tensoryard, tensoryard.cli
        sys.argv = ["tensoryard", "--help"]
        with contextlib.suppress(SystemExit), contextlib.redirect_stdout(io.StringIO()):
            tensoryard.cli.main()
        heavy = {"torch", "jax", "grpc", "numpy", "xprof"}
        print(sorted((heavy | {"google.protobuf"}) & set(sys.modules)))
        import tensoryard.memory
        print(sorted(heavy & set(sys.modules)))
    """
    assert run_python(code).split() == ["[]", "[]"]


def test_info_says_what_is_missing_and_how_to_get_it():
    assert json.loads(cli("info", "--json").stdout)["missing"] == dict.fromkeys(
        ["memory", "agent", "executor", "profiles"]
    )
    code = """
        import sys, tensoryard.cli
        sys.modules["xprof"], sys.argv = None, ["tensoryard", "info"]
        tensoryard.cli.main()
    """
    (line,) = [line for line in run_python(code).splitlines() if line.startswith("profiles")]
    assert "Lacks xprof. Run: pip install" in line
    assert "[profiles]" in line


@pytest.fixture
def node():
    with open_node() as node:
        yield node


@pytest.mark.slow
def test_the_memory_commands(node):
    def memory(*words):
        done = cli("memory", *words, env=node.env)
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout) if "--json" in words else " ".join(done.stdout.split())

    assert memory("list") == "No workload is attached."
    job = node.puppet("[bold]a", tags=("weights", "cache"), labels={"k": "v=w"})
    node.puppet("b")
    watch = node.start(sys.executable, "-m", "tensoryard", "memory", "watch", "b", "--json")
    assert len(watch.read()["snapshot"]["workloads"]) == 1

    assert "[bold]a cache paused 1.0 MiB" in memory(
        "pause", "--label=k=v=w", "--tag=cache", "--request-id=r"
    )
    assert memory("operation", "r").startswith("succeeded")
    assert "cache paused 0 B 1.0 MiB host default" in memory("list")
    assert "weights active" in memory("get", f"--pid={job.pid}")
    (resumed,) = memory("resume", "[bold]a", "--json")["results"]
    assert [tag["restored_bytes"] for tag in resumed["report"]["tags"]] == [MiB, 0]
    assert memory("trim", "b") == "Nothing changed."
    assert "Host memory" in memory("devices")

    assert "pause b 1.0 MiB Would free" in memory(
        "reclaim", "host", "1MiB", "--priority=b=-1", "--dry-run"
    )
    preparation = memory("prepare", "b", "--json")["preparation_id"]
    assert "backed up" in memory("stage", preparation, 0)
    assert "b weights paused" in memory("commit", preparation)
    assert watch.read()["changed"]["status"]["state"] == "STATE_PAUSING"
    assert memory("abort", memory("prepare", "b", "--json")["preparation_id"]) == "Aborted."
    assert "b weights active" in memory("swap", f"pid={job.pid}", "b")
    assert node.states() == ["PAUSED", "ACTIVE"]

    for words, message in [
        (["pause"], "never means everything"),
        (["pause", "--label=k"], "KEY=VALUE"),
    ]:
        done = cli("memory", *words, env=node.env)
        assert (done.returncode, done.stderr.count("\n")) == (1, 1)
        assert message in done.stderr

"""What the manual names exists, and what exists is in the manual."""

import re
import shlex
import urllib.request

import pytest
import typer

import tensoryard
from tensoryard import memory
from tensoryard.cli.app import app
from tensoryard.errors import Reason
from tests.docs.manual import PAGES, anchors, blocks, links, prose, rows
from tests.jobs import ROOT, run_python

COMMANDS = typer.main.get_command(app)


@pytest.mark.parametrize("page", PAGES)
def test_links_resolve(page):
    broken = []
    for link in links(PAGES[page]):
        if not re.match(r"\w+:", link):
            name, _, anchor = link.partition("#")
            target = PAGES[page].parent / name if name else PAGES[page]
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(link)
    assert not broken


def test_the_readme_leads_to_every_page():
    linked = {link.partition("#")[0] for link in links(PAGES["README.md"])}
    assert set(PAGES) - linked == {"README.md"}


def test_pages_that_the_source_cites_exist():
    folders = ("deploy", "examples", "native", "protos", "scripts", "services")
    sources = [path for folder in folders for path in (ROOT / folder).rglob("*") if path.is_file()]
    cited = {
        (page.decode(), str(path.relative_to(ROOT)))
        for path in sources
        if "__pycache__" not in path.parts
        for page in re.findall(rb"(?<![\w/])docs/[\w/-]+\.md", path.read_bytes())
    }
    assert cited
    assert not {(page, source) for page, source in cited if page not in PAGES}


def test_the_api_reference_has_every_public_name():
    entries = re.findall(r"^::: (\S+)", "".join(map(prose, PAGES.values())), re.MULTILINE)
    public = {f"tensoryard.{name}" for name in tensoryard.__all__}
    public |= {f"tensoryard.memory.{name}" for name in memory.__all__ if name.islower()}
    assert public - set(entries) == set()


@pytest.mark.slow
def test_the_counts_of_lowerings_are_true():
    # In a process of its own, because importing torchax breaks torch.export.
    counts = run_python("""
        from tensoryard.executor.compiler.lowerings import LOWERINGS, registry
        from torchax.ops.ops_registry import all_aten_ops

        theirs = set(map(str, all_aten_ops))
        print(len(LOWERINGS))
        print(sum(each.function.__module__ == registry.__name__ for each in LOWERINGS.values()))
        print(sum(theirs.isdisjoint({op, op.rpartition(".")[0]}) for op in LOWERINGS))
    """)
    total, borrowed, absent = map(int, counts.split())
    ours, text = total - borrowed, prose(PAGES["docs/executor/models.md"])
    assert f"Of the {total} lowerings, {borrowed} come from torchax and {ours} are ours." in text
    table = re.findall(r"^\| (\d+) \| (?:torchax's|Ours) \|", text, re.MULTILINE)
    assert list(map(int, table)) == [borrowed, absent, ours - absent]


def shell_lines(page):
    """Those of its shell blocks, and its inline code."""
    code = "".join(block.code for block in blocks(PAGES[page], "sh")).replace("\\\n", " ")
    return [*code.splitlines(), *re.findall(r"`([^`\n]+)`", prose(PAGES[page]))]


def unknown_word(words):
    command = COMMANDS
    for word in words:
        flags = {name for each in command.params for name in (*each.opts, *each.secondary_opts)}
        if word == "--":
            break
        if word.startswith("-"):
            if word.partition("=")[0] not in flags | {"--help"}:
                return word
        elif hasattr(command, "commands") and word != "...":
            if not set(word.split("|")) <= set(command.commands):
                return word
            command = command.commands[word.split("|")[0]]
    return None


@pytest.mark.parametrize("page", PAGES)
def test_commands_and_flags_exist(page):
    start, rest = r"(?:^|[(;&|] *|bin/)tensoryard ", r"((?:[^#)&;<>|]|(?<=\w)\|(?=\w))*)"
    found = [text for line in shell_lines(page) for text in re.findall(start + rest, line)]
    assert not {text: word for text in found if (word := unknown_word(shlex.split(text)))}


@pytest.mark.parametrize("page", PAGES)
def test_make_targets_exist(page):
    targets = set(re.findall(r"^([\w-]+):", (ROOT / "Makefile").read_text(), re.MULTILINE))
    found = [re.match(r"make((?: [a-z][\w-]*)+)", line) for line in shell_lines(page)]
    assert {word for match in found if match for word in match[1].split()} - targets == set()


def test_every_flag_of_every_service_is_documented():
    text = "".join(path.read_text() for page, path in PAGES.items() if page != "CHANGELOG.md")
    services = COMMANDS.commands["serve"].commands.values()
    flags = {each.opts[0] for service in services for each in service.params if not each.hidden}
    assert flags - set(re.findall(r"--[a-z-]+", text)) == set()


def test_every_error_reason_is_documented_with_its_status():
    proto = (ROOT / "protos/tensoryard/common/v1/error_reason.proto").read_text()
    declared = re.findall(r"// ([A-Z_]+)\. .*\n(?: *//.*\n)* *ERROR_REASON_(\w+) =", proto)
    documented = {row[0]: row[1] for row in rows(PAGES["docs/reference/errors.md"])}
    assert documented == {reason: status for status, reason in declared}
    assert set(documented) == set(Reason)


def test_every_metric_is_documented_with_its_type(servers):
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    exposed = {}
    for server in servers.values():
        with opener.open(f"http://{server.metrics_address}/metrics") as page:
            found = re.findall(r"# TYPE (tensoryard_\w+) (\w+)", page.read().decode())
        exposed |= {name: kind for name, kind in found if not name.endswith("_created")}
    assert {row[0]: row[1] for row in rows(PAGES["docs/reference/metrics.md"])} == exposed

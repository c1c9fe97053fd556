"""What the manual names exists, and what exists is in the manual."""

import re
import shlex
import urllib.request

import pytest
import typer

from tensoryard.cli.app import app
from tensoryard.errors import Reason
from tests.docs.manual import PAGES, anchors, blocks, links, prose, rows
from tests.jobs import ROOT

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
    linked = {link.partition("#")[0] for link in links(PAGES["README"])}
    assert {str(path.relative_to(ROOT)) for path in PAGES.values()} - linked == {"README.md"}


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
    text = "".join(path.read_text() for path in PAGES.values())
    services = COMMANDS.commands["serve"].commands.values()
    flags = {each.opts[0] for service in services for each in service.params if not each.hidden}
    assert flags - set(re.findall(r"--[a-z-]+", text)) == set()


def test_every_error_reason_is_documented_with_its_status():
    proto = (ROOT / "protos/tensoryard/common/v1/error_reason.proto").read_text()
    declared = re.findall(r"// ([A-Z_]+)\. .*\n(?: *//.*\n)* *ERROR_REASON_(\w+) =", proto)
    documented = {row[0]: row[1] for row in rows(PAGES["errors"])}
    assert documented == {reason: status for status, reason in declared}
    assert set(documented) == set(Reason)


def test_every_metric_is_documented_with_its_type(servers):
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    exposed = {}
    for server in servers.values():
        with opener.open(f"http://{server.metrics_address}/metrics") as page:
            found = re.findall(r"# TYPE (tensoryard_\w+) (\w+)", page.read().decode())
        exposed |= {name: kind for name, kind in found if not name.endswith("_created")}
    assert {row[0]: row[1] for row in rows(PAGES["metrics"])} == exposed

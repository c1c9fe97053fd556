"""A credential that leaves its file stops working, in calls that are open too."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from tensoryard import errors
from tensoryard.rpc.security.reloading import PartlyUsable
from tensoryard.rpc.security.tokens import parse_tokens
from tests.rpc.probe import Change, Download, Probe, Read, Reply, Upload
from tests.rpc.test_security import ALICE, BOB, VIEWER, who
from tests.servers import wait_until

BOTH = f"{ALICE} alice\n{BOB} bob\n"


@pytest.fixture(scope="module")
def guarded(tmp_path_factory):
    folder = tmp_path_factory.mktemp("guarded")
    (folder / "tokens").write_text(BOTH)
    with Probe(folder, f"--token-file={folder}/tokens") as probe:
        yield probe


@pytest.fixture
def tokens(guarded):
    (path := guarded.folder / "tokens").write_text(BOTH)
    wait_until(lambda: who(guarded, Change, token=ALICE) == "alice")
    return path


@pytest.mark.parametrize(
    ("text", "bob"),
    [
        (None, "BAD_CREDENTIAL"),
        (b"", "BAD_CREDENTIAL"),
        (f"# {ALICE} alice\n".encode(), "BAD_CREDENTIAL"),
        (f"{BOB} bob\n{VIEWER} carol readonly\n".encode(), "bob"),
        (f"{BOB} bob\n{VIEWER} caf".encode() + b"\xe9\n", "bob"),
        (f"{ALICE} alice reed\n{BOB} bob\n".encode(), "bob"),
        (f"{ALICE}\n{VIEWER}\n{BOB} bob\n".encode(), "bob"),
        (f"{BOTH}{ALICE} alice read\n".encode(), "bob"),
    ],
    ids=["deleted", "empty", "comment", "typo", "Latin-1", "own typo", "two bare", "twice"],
)
def test_only_tokens_on_sound_lines_stay_in_force(guarded, tokens, text, bob):
    failures = guarded.log_path.read_text().count("reload failed")
    tokens.unlink() if text is None else tokens.write_bytes(text)
    wait_until(lambda: who(guarded, token=ALICE) == "BAD_CREDENTIAL")
    assert (who(guarded, token=BOB), who(guarded, token=VIEWER)) == (bob, "BAD_CREDENTIAL")
    assert guarded.log_path.read_text().count("reload failed") == failures + 1


@pytest.mark.parametrize("line", ["", f"{ALICE} mallory", f"{ALICE} alice metrics"])
def test_open_calls_end_with_their_token_and_others_go_on(guarded, tokens, line, tmp_path):
    over = threading.Event()

    def endless_upload():
        while not over.wait(0.01):
            yield Upload()

    with (
        ThreadPoolExecutor() as threads,
        guarded.channel(token=ALICE) as alice,
        guarded.channel(token=BOB) as bob,
    ):
        spared = bob.download(Download(action="go on"), Reply)
        next(spared)
        calls = [
            threads.submit(list, alice.download(Download(action="go on"), Reply)),
            threads.submit(list, alice.download(Download(action="never check"), Reply)),
            threads.submit(alice.upload, endless_upload, Reply),
            threads.submit(alice.call, Read(action="hold", text=str(tmp_path / "never")), Reply),
        ]
        wait_until(lambda: guarded.in_flight() == 5)
        tokens.write_text(f"{line}\n{BOB} bob\n")
        reasons = {call.exception(60).reason for call in calls}
        over.set()
        assert reasons == {"READ_ONLY_CREDENTIAL" if "metrics" in line else "BAD_CREDENTIAL"}
        assert guarded.in_flight() == 1
        spared.close()
    wait_until(lambda: guarded.in_flight() == 0)


def test_metrics_token_calls_nothing(guarded, tokens):
    tokens.write_text(f"{ALICE} alice metrics\n")
    wait_until(lambda: who(guarded, token=ALICE) != "alice")
    refusal = pytest.raises(errors.PermissionDenied, match="only for /metrics")
    with guarded.channel(token=ALICE) as channel, refusal:
        channel.call(Read(), Reply)


def test_tokens_share_data_only_when_told_to():
    with pytest.raises(PartlyUsable, match=r"lines 1 and 2 .*share all their data.*`default`"):
        parse_tokens(f"{ALICE}\n{BOB}\n".encode())
    named = parse_tokens(f"{ALICE}\n{BOB} default\n".encode())
    assert [principal.name for principal in named.values()] == ["default"] * 2

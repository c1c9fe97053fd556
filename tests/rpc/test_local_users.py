"""Users of one machine, kept apart with no credentials: by servers, and by clients."""

import os
import shutil
import socket
import stat
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from pathlib import Path

import grpc
import pytest

from tensoryard import errors
from tensoryard.rpc.address import Address
from tensoryard.rpc.channel import Channel
from tensoryard.rpc.security import owners
from tensoryard.rpc.security.auth import Authenticator
from tensoryard.rpc.security.listeners import KEY_HEADER
from tests.rpc import wire
from tests.rpc.probe import SERVICE, Change, Download, Probe, Read, Reply, Upload
from tests.users import STRANGER, as_stranger, needs_root

pytestmark = needs_root

TOKEN = "t" * 16
REFUSED = ("UNAUTHENTICATED", "BAD_CREDENTIAL")


@pytest.fixture(params=["netlink", "tables"])
def kernel(request, monkeypatch):
    """Each of the two ways to ask."""
    if request.param == "tables":
        without_netlink(monkeypatch)


def without_netlink(monkeypatch):
    monkeypatch.setattr(owners, "_AF_NETLINK", socket.AF_UNSPEC)
    monkeypatch.setattr(owners, "_idle", [])


@pytest.fixture
def open_folder():
    with tempfile.TemporaryDirectory() as name:
        Path(name).chmod(0o777)
        yield Path(name)


def outcome(address, method=SERVICE.methods[0]):
    with grpc.insecure_channel(address, [("grpc.use_local_subchannel_pool", 1)]) as raw:
        return wire.send(raw, method)


@pytest.mark.parametrize(
    ("bound", "dialled"),
    [("127.0.0.1",) * 2, ("127.0.0.9",) * 2, ("::1",) * 2, ("::ffff:127.0.0.1", "127.0.0.1")],
)
def test_kernel_names_the_owner_only_while_the_socket_is_open(kernel, bound, dialled):
    six = ":" in bound
    family = socket.AF_INET6 if six else socket.AF_INET
    with as_stranger():
        server = socket.create_server((bound, 0), family=family, dualstack_ipv6=six)
    address = dialled, server.getsockname()[1]
    with server:
        with as_stranger(STRANGER + 1):
            client = socket.create_connection(address)
        accepted, peer = server.accept()
        with accepted, client:
            assert owners.listener(address).uid == STRANGER
            assert owners.peer_uid(peer[:2], address) == STRANGER + 1
            assert owners.peer_uid(address, (dialled, 1)) is None  # A listener is no connection.
            client.close()
            assert owners.peer_uid(peer[:2], address) is None
        assert owners.peer_uid(peer[:2], address) is None  # Its TIME_WAIT has uid 0.
    assert owners.listener(address) is None


@pytest.mark.parametrize("listen", ["127.0.0.1:0", "[::1]:0", "localhost:0"])
def test_server_answers_only_its_own_user_and_root(tmp_path, listen):
    with Probe(tmp_path, f"--listen={listen}", uid=STRANGER) as probe:
        for address in map(str, Address.parse(probe.address).resolved):
            assert outcome(address) == ("OK", None)
            with as_stranger():
                assert outcome(address) == ("OK", None)
            with as_stranger(STRANGER + 1):
                methods = (*SERVICE.methods, *wire.REFLECTION.methods)
                assert {outcome(address, method) for method in methods} == {REFUSED}
        with as_stranger(), probe.channel() as own:
            assert own.call(Read(), Reply).text == "default"  # who owns what was stored before
        with probe.channel("grpc://") as root:
            assert root.call(Read(), Reply).text == "default"
        refusal = next(line["error"] for line in probe.logs() if "error" in line)
        assert f"the caller is uid {STRANGER + 1}" in refusal
        assert "--token-file" in refusal


@pytest.mark.skipif(not shutil.which("grpcurl"), reason="grpcurl is not on PATH")
def test_grpcurl_needs_no_flag(probe):
    assert b"probe.Probe" in subprocess.check_output(
        ["grpcurl", "-plaintext", probe.address, "list"]
    )


def test_sharing_is_asked_for(tmp_path):
    (tmp_path / "tokens").write_text(f"{TOKEN} guest\n")
    for flag, principal in ("--insecure", "default"), (f"--token-file={tmp_path}/tokens", "guest"):
        with Probe(tmp_path, flag) as probe, as_stranger(), probe.channel(token=TOKEN) as channel:
            assert channel.call(Change(), Reply).text == principal


def test_unix_socket_is_private_whatever_the_umask(tmp_path, open_folder):
    umask = os.umask(0)
    try:
        with Probe(tmp_path, f"--listen=unix:{open_folder}/s") as probe, probe.channel() as own:
            assert stat.S_IMODE((open_folder / "s").stat().st_mode) == 0o700
            assert own.call(Read(), Reply).text == "default"
            with as_stranger():
                assert outcome(probe.address) == ("UNAVAILABLE", None)
    finally:
        os.umask(umask)


class Recorder(grpc.GenericRpcHandler):
    """A server that has no methods, and notes the token of each call."""

    def __init__(self):
        self.tokens = []

    def service(self, details):
        self.tokens.append(dict(details.invocation_metadata).get("authorization"))


@contextmanager
def strangers_server(address):
    server = grpc.server(ThreadPoolExecutor(1), [recorder := Recorder()])
    with as_stranger():
        port = server.add_insecure_port(address)
    server.start()
    try:
        yield (
            address if address.startswith("unix:") else f"{address.rpartition(':')[0]}:{port}",
            recorder,
        )
    finally:
        server.stop(0).wait()


@pytest.mark.parametrize("listen", ["127.0.0.1:0", "[::1]:0", "localhost:0", "unix:{}/s"])
def test_client_sends_nothing_to_another_users_listener(kernel, listen, open_folder, monkeypatch):
    monkeypatch.setenv("TENSORYARD_TOKEN", TOKEN)
    with strangers_server(listen.format(open_folder)) as (address, recorder):
        with closing(Channel("probe", SERVICE, address, {})) as channel:
            for send in (
                lambda: channel.call(Read(), Reply),
                lambda: channel.upload(lambda: iter([Upload()]), Reply),
                lambda: next(channel.download(Download(), Reply)),
            ):
                with pytest.raises(errors.FailedPrecondition, match=f"uid {STRANGER}.*grpc://"):
                    send()
        assert recorder.tokens == []
        with (
            closing(Channel("probe", SERVICE, f"grpc://{address}", {})) as channel,
            pytest.raises(errors.Unimplemented),
        ):
            channel.call(Read(), Reply)
        assert recorder.tokens == [f"Bearer {TOKEN}"]


def test_localhost_leads_to_our_half_of_a_port(probe):
    port = Address.parse(probe.address).port
    with (
        strangers_server(f"[::1]:{port}") as (_, recorder),
        closing(Channel("probe", SERVICE, f"localhost:{port}", {})) as channel,
    ):
        assert channel.call(Read(), Reply).text == "default"
    assert recorder.tokens == []


def test_client_notices_who_takes_the_port_during_a_restart(tmp_path):
    with Probe(tmp_path) as probe, probe.channel(token=TOKEN) as channel:
        channel.call(Read(), Reply)
        probe.kill()
        with strangers_server(probe.address) as (_, recorder):
            with pytest.raises(errors.FailedPrecondition, match="Another user"):
                channel.call(Read(), Reply)
            assert recorder.tokens == []
        probe.start()
        assert channel.call(Read(), Reply).text == "default"


def test_both_sides_refuse_where_the_system_does_not_tell(probe, monkeypatch):
    without_netlink(monkeypatch)
    monkeypatch.setattr(owners, "_TABLES", (Path("/absent/tcp"),))
    refusal = pytest.raises(errors.FailedPrecondition, match=r"Cannot tell whose.*grpc://")
    with probe.channel() as channel, refusal:
        channel.call(Read(), Reply)

    class Context:
        invocation_metadata = tuple

        def peer(self):
            return "ipv4:127.0.0.1:1"

    auth = Authenticator(Address.parse(probe.address), None, None, insecure=False)
    with pytest.raises(errors.Unauthenticated, match=r"cannot tell.*unix:PATH.*--token-file"):
        auth.identify(Context())


def test_a_key_counts_only_once_the_servers_own_user_has_shown_it(probe):
    def call(key):
        with grpc.insecure_channel(probe.address, [("grpc.use_local_subchannel_pool", 1)]) as raw:
            return raw.unary_unary("/probe.Probe/Read")(b"", metadata=[(KEY_HEADER, key)])

    for key in ("", "short", "a" * 32):
        call(key)
    with as_stranger():
        for key in ("", "short", "b" * 32, "b" * 32):
            with pytest.raises(grpc.RpcError, match="answers only its own user"):
                call(key)


def test_threads_and_forked_children_get_their_own_answers():
    code = """if True:
        import os, socket
        from concurrent.futures import ThreadPoolExecutor
        from tensoryard.rpc.security import owners

        def agree(_):
            with socket.create_server(("127.0.0.1", 0)) as server:
                found = {owners.listener(server.getsockname()) for _ in range(500)}
                return found == {(0, os.fstat(server.fileno()).st_ino)}

        agree(0)
        child = os.fork()
        assert all(ThreadPoolExecutor(3).map(agree, range(3)))
        assert not child or os.wait()[1] == 0
    """
    subprocess.run([sys.executable, "-c", code], check=True, timeout=120)

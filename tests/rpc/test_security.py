import importlib

import grpc
import pytest
import trustme

from tensoryard import errors
from tensoryard.rpc.address import Address
from tensoryard.rpc.security.tokens import Access, Principal, parse_tokens
from tests.rpc import wire
from tests.rpc.probe import Change, Download, Probe, Read, Reply
from tests.servers import running, wait_until

ALICE, BOB, VIEWER = "alice-" + "a" * 20, "bob-" + "b" * 20, "viewer-" + "v" * 20
SERVICES = {
    "agent": ("memory.v1.memory_agent_pb2", "MemoryAgent"),
    "executor": ("executor.v1.executor_pb2", "Executor"),
    "profiles": ("profiles.v1.profile_converter_pb2", "ProfileConverter"),
}


@pytest.fixture
def tokens(tmp_path):
    path = tmp_path / "tokens"
    path.write_text(f"# staff\n{ALICE} alice\n{BOB} bob control\n\n{VIEWER} alice read\n")
    return path


@pytest.mark.parametrize("name", SERVICES)
def test_every_rpc_of_every_service_checks_the_token(name, tmp_path, tokens):
    module, service = SERVICES[name]
    service = importlib.import_module(f"tensoryard.api.{module}").DESCRIPTOR.services_by_name[
        service
    ]
    environment = {"TENSORYARD_AGENT_SOCKET": str(tmp_path / "s")}
    with (
        running(name, tmp_path, f"--token-file={tokens}", env=environment) as server,
        grpc.insecure_channel(server.address) as raw,
    ):
        assert wire.health(raw) == wire.health(raw, service.full_name) == "SERVING"
        for method in (*service.methods, *wire.REFLECTION.methods):
            for header in (None, f"Bearer {ALICE}x", f"Basic {ALICE}", ALICE, "Bearer"):
                outcome = wire.send(raw, method, authorization=header)
                assert outcome == ("UNAUTHENTICATED", "BAD_CREDENTIAL"), method.name
            # A request that cannot be decoded shows who gets in, and runs nothing.
            malformed = ("INVALID_ARGUMENT", "BAD_REQUEST")
            assert wire.send(raw, method, b"\xff", f"bearer {ALICE}") == malformed, method.name
            options = method.GetOptions()
            reads = options.idempotency_level == options.NO_SIDE_EFFECTS
            denied = ("PERMISSION_DENIED", "READ_ONLY_CREDENTIAL")
            expected = malformed if reads or method in wire.REFLECTION.methods else denied
            assert wire.send(raw, method, b"\xff", f"Bearer {VIEWER}") == expected, method.name
        assert not any(token in server.log_path.read_text() for token in (ALICE, VIEWER))


def who(probe, kind=Read, scheme="", **credentials):
    """The caller's principal, or the reason that it was refused."""
    with probe.channel(scheme, **credentials) as channel:
        try:
            return channel.call(kind(), Reply).text
        except errors.Error as error:
            return error.reason


def test_tokens_name_principals_and_rotate(tmp_path, tokens, monkeypatch):
    with Probe(tmp_path, f"--token-file={tokens}", "--log-level=debug") as probe:
        assert [who(probe, token=t) for t in (ALICE, BOB, VIEWER)] == ["alice", "bob", "alice"]
        assert who(probe, Change, token=VIEWER) == "READ_ONLY_CREDENTIAL"
        monkeypatch.setenv("TENSORYARD_TOKEN", BOB + "\n")
        assert who(probe, Change) == "bob"

        tokens.write_text(f"{ALICE}2 alice\n")
        wait_until(lambda: who(probe, token=ALICE + "2") == "alice")
        assert who(probe, token=ALICE) == who(probe, token=BOB) == "BAD_CREDENTIAL"

        tokens.write_text(f"secret-typo\n{ALICE}2 alice\n")
        wait_until(lambda: who(probe) and "reload failed" in probe.log_path.read_text())
        assert who(probe, token=ALICE + "2") == "alice"
        log = probe.log_path.read_text()
        assert not any(token in log for token in (ALICE, BOB, VIEWER, "secret-typo"))


def test_token_file_may_come_from_windows():
    for encoding in ("utf-8-sig", "utf-16"):
        parsed = parse_tokens(f"{ALICE}\r\n\t{BOB}\tbob\tread \r\n".encode(encoding))
        assert list(parsed.values()) == [Principal(), Principal("bob", Access.read)]


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("# nothing\n", "holds no token"),
        ("short alice", "line 1 must start with a token of 16 or more"),
        (f"{ALICE} alice admin", "line 1 must be TOKEN"),
        (f"{ALICE} a\n{ALICE} b", "line 2 stands on an earlier line"),
        (f"{ALICE} read", "line 1 names no principal"),
    ],
)
def test_bad_token_file_is_refused_without_showing_a_token(text, complaint):
    with pytest.raises(ValueError, match=complaint) as caught:
        parse_tokens(text.encode())
    assert ALICE not in str(caught.value)


def issue(authority, folder, label, common_name=None):
    leaf = authority.issue_cert("127.0.0.1", common_name=common_name)
    cert, key, ca = (folder / f"{label}.{suffix}" for suffix in ("crt", "key", "ca"))
    leaf.cert_chain_pems[0].write_to_path(cert)
    leaf.private_key_pem.write_to_path(key)
    authority.cert_pem.write_to_path(ca)
    return cert, key, ca


def test_tls_with_a_token_and_a_certificate_that_rotates(tmp_path, tokens):
    cert, key, ca = issue(trustme.CA(), tmp_path, "old")
    new_cert, new_key, new_ca = issue(trustme.CA(), tmp_path, "new")
    flags = f"--tls-cert={cert}", f"--tls-key={key}", f"--token-file={tokens}"
    with Probe(tmp_path, *flags) as probe, probe.channel(ca=ca, token=BOB) as old_connection:
        assert old_connection.call(Read(), Reply).text == "bob"
        assert who(probe, ca=ca) == "BAD_CREDENTIAL"
        assert who(probe, ca=new_ca, token=BOB) == "UNREACHABLE"
        with probe.channel(token=BOB) as plain, pytest.raises(errors.Unavailable, match="uses TLS"):
            plain.call(Read(), Reply)

        new_cert.replace(cert)  # Half of a rotation leaves the old pair in force.
        wait_until(
            lambda: who(probe, ca=ca, token=BOB) and "reload failed" in probe.log_path.read_text()
        )
        assert who(probe, ca=ca, token=BOB) == "bob"
        new_key.replace(key)
        wait_until(lambda: who(probe, ca=new_ca, token=BOB) == "bob")
        assert old_connection.call(Read(), Reply).text == "bob"


def test_client_certificate_names_the_principal(tmp_path):
    cert, key, ca = issue(trustme.CA(), tmp_path, "server")
    staff = trustme.CA()
    carol_cert, carol_key, staff_ca = issue(staff, tmp_path, "carol", "carol")
    bare_cert, bare_key, _ = issue(staff, tmp_path, "no-common-name")
    other_cert, other_key, _ = issue(trustme.CA(), tmp_path, "other", "carol")
    flags = f"--tls-cert={cert}", f"--tls-key={key}", f"--client-ca={staff_ca}"
    with Probe(tmp_path, *flags) as probe:
        assert who(probe, ca=ca, client_cert=carol_cert, client_key=carol_key) == "carol"
        assert who(probe, ca=ca, client_cert=bare_cert, client_key=bare_key) == "127.0.0.1"
        assert who(probe, ca=ca) == "UNREACHABLE"
        assert who(probe, ca=ca, client_cert=other_cert, client_key=other_key) == "UNREACHABLE"

        with probe.channel(ca=ca, client_cert=carol_cert, client_key=carol_key) as channel:
            stream = channel.download(Download(action="go on"), Reply)
            next(stream)
            staff_ca.write_text("")
            with pytest.raises(errors.Unauthenticated, match="holds no CA"):
                list(stream)
        assert who(probe, ca=ca, client_cert=carol_cert, client_key=carol_key) == "BAD_CREDENTIAL"


@pytest.mark.parametrize(
    ("credentials", "complaint"),
    [
        ({"ca": "absent.pem"}, "Cannot read absent.pem"),
        ({"ca": __file__}, "is not a PEM file"),
        ({"client_cert": __file__}, "go together"),
        ({"token": "two\nlines"}, "one line of ASCII"),
    ],
)
def test_bad_client_credentials_are_named(probe, credentials, complaint):
    with pytest.raises(errors.FailedPrecondition, match=complaint):
        probe.channel(**credentials)


@pytest.mark.parametrize(
    ("text", "local"),
    [
        ("127.0.0.1:1", True),
        ("localhost:1", True),
        ("[::1]:1", True),
        ("unix:/run/x", True),
        ("0.0.0.0:1", False),
        ("[::]:1", False),
        ("localhost.example.com:1", False),
        ("127.0.0.1.example.com:1", False),
    ],
)
def test_only_loopback_and_sockets_are_local(text, local):
    address = Address.parse(text)
    assert (address.is_local, str(address)) == (local, text)


@pytest.mark.parametrize("text", ["", "host", ":80", "[]:80", "h:65536", "http://h:80", "unix:"])
def test_malformed_address_is_refused(text):
    with pytest.raises(errors.InvalidArgument, match="HOST:PORT"):
        Address.parse(text)

"""Who is calling: by bearer token, by client certificate, or by the kernel's word."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import grpc

from tensoryard.errors import Reason, Unauthenticated
from tensoryard.rpc.address import Address
from tensoryard.rpc.security import owners, tls
from tensoryard.rpc.security.listeners import KEY_HEADER
from tensoryard.rpc.security.tokens import Principal, TokenFile

_OWN_USER = Principal()
_KEY_LENGTH, _MAX_KEYS = 32, 4096
_REMEDY = (
    "To share it, start it with --token-file and a token for each user, or with --insecure to "
    "let in everyone."
)


class Authenticator:
    """Names the principal of each call to a server, or refuses the call.

    Attributes:
        listen: The server's address. The server sets it once it knows its port.
        own_user_only: There are no credentials, and `--insecure` has not let everyone in.
    """

    def __init__(
        self, listen: Address, token_file: Path | None, client_ca: Path | None, insecure: bool
    ) -> None:
        self.listen = listen
        self.own_user_only = not (token_file or client_ca or insecure)
        self._tokens = TokenFile(token_file) if token_file else None
        self._client_ca = tls.ClientCa(client_ca) if client_ca else None
        self._insecure = insecure
        self._own_keys: set[str | bytes] = set()

    @property
    def revocable(self) -> bool:
        """Whether a caller who was let in can lose that right during the call."""
        return bool(self._tokens or self._client_ca)

    def identify(self, context: grpc.ServicerContext) -> Principal:
        if self._client_ca:
            self._client_ca.check()
        if self._tokens:
            header = dict(context.invocation_metadata()).get("authorization", "")
            return _token_principal(str(header), self._tokens)
        if self._client_ca:
            return _certificate_principal(context)
        if self.own_user_only and self.listen.port is not None:  # A Unix socket's mode guards it.
            self._check_caller(context)
        return _OWN_USER

    def _check_caller(self, context: grpc.ServicerContext) -> None:
        """A caller's port can pass to someone else, so only a secret can stand for an answer."""
        key = dict(context.invocation_metadata()).get(KEY_HEADER, "")
        if key in self._own_keys:
            return
        _check_user(owners.peer_uid(*_ends(context.peer(), self.listen)))
        if len(key) == _KEY_LENGTH and context.is_active():
            if len(self._own_keys) >= _MAX_KEYS:
                self._own_keys.clear()
            self._own_keys.add(key)

    def may_read_names(
        self, authorization: str, peer: owners.Endpoint, local: owners.Endpoint
    ) -> bool:
        """Whether a scraper gets the series that name workloads. Raises for a wrong token."""
        if self._tokens:
            return bool(authorization and _token_principal(authorization, self._tokens))
        if self._insecure and not self._client_ca:
            return True
        uid = owners.peer_uid(peer, local)
        return uid is not None and owners.is_trusted(uid)


def _ends(peer: str, listen: Address) -> tuple[owners.Endpoint, owners.Endpoint]:
    """Both ends of a connection to `listen`, from gRPC's name for the caller's."""
    caller = Address.parse(unquote(peer).partition(":")[2])
    ours = [place.host for place in listen.resolved]
    reached = next((each for each in ours if (":" in each) == (":" in caller.host)), ours[0])
    return (caller.host, caller.port or 0), (reached, listen.port or 0)


def _check_user(uid: int | None) -> None:
    if uid is None:
        cause = "cannot tell which user is calling"
    elif owners.is_trusted(uid):
        return
    else:
        cause = f"the caller is uid {uid}"
    raise Unauthenticated(
        Reason.BAD_CREDENTIAL,
        f"This server answers only its own user (uid {os.geteuid()}) and root, and {cause}. "
        + (_REMEDY if uid else f"For your own use, give it --listen unix:PATH. {_REMEDY}"),
    )


def _token_principal(header: str, tokens: TokenFile) -> Principal:
    scheme, _, token = header.partition(" ")
    if scheme.lower() != "bearer":
        raise Unauthenticated(
            Reason.BAD_CREDENTIAL,
            "This server needs a token. Set TENSORYARD_TOKEN, or send "
            "'authorization: Bearer TOKEN'.",
        )
    if principal := tokens.find(token.strip()):
        return principal
    raise Unauthenticated(
        Reason.BAD_CREDENTIAL,
        "This server does not know the token. It may have been revoked, or be another service's.",
    )


def _certificate_principal(context: grpc.ServicerContext) -> Principal:
    peer: Mapping[str, Any] = context.auth_context()
    for field in ("x509_common_name", "x509_subject_alternative_name"):
        for name in filter(None, peer.get(field, ())):  # A missing common name comes as b"".
            return Principal(name.decode(errors="backslashreplace"))
    raise Unauthenticated(
        Reason.BAD_CREDENTIAL,
        "The client certificate names nobody. Give it a common name or an alternative name.",
    )

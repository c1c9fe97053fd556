"""A server's TLS credentials, which follow their files without a restart."""

import ssl
from pathlib import Path

import grpc

from tensoryard.errors import Reason, Unauthenticated
from tensoryard.rpc.security.reloading import Reloading


class ClientCa:
    """Shuts out every caller while the client CA's file is gone or holds no certificate.

    gRPC cannot be given an empty set of CAs, so its handshake goes on accepting the last one.
    """

    def __init__(self, path: Path) -> None:
        def parse(_: bytes) -> bool:
            ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_verify_locations(path)
            return True

        self._usable = Reloading([path], parse, unusable=False)

    def check(self) -> None:
        if not self._usable.get():
            raise Unauthenticated(
                Reason.BAD_CREDENTIAL,
                "This server trusts no client certificate, for its --client-ca file holds no CA.",
            )


def server_credentials(cert: Path, key: Path, client_ca: Path | None) -> grpc.ServerCredentials:
    def parse(
        cert_pem: bytes, key_pem: bytes, ca_pem: bytes | None = None
    ) -> grpc.ServerCertificateConfiguration:
        # gRPC reports a bad pair only as a failure to bind, so let the ssl module judge it.
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        try:
            context.load_cert_chain(cert, key, password="")
            if client_ca:
                context.load_verify_locations(client_ca)
        except ssl.SSLError as error:
            raise ValueError(
                f"expected PEM certificates and the matching unencrypted key ({error.reason})."
            ) from None
        return grpc.ssl_server_certificate_configuration([(key_pem, cert_pem)], ca_pem)

    files = Reloading([cert, key, *([client_ca] if client_ca else [])], parse)
    current = files.get()

    def fetch() -> grpc.ServerCertificateConfiguration | None:
        nonlocal current
        previous, current = current, files.get()
        return None if current is previous else current

    return grpc.dynamic_ssl_server_credentials(
        current,
        fetch,  # type: ignore[arg-type]  # None is gRPC's word for "unchanged"
        require_client_authentication=client_ca is not None,
    )

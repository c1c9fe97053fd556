"""A client's check that the local listener which it is about to write to in plain is its own."""

import os
import secrets
from collections.abc import Callable
from dataclasses import dataclass, field

from tensoryard.errors import FailedPrecondition, Reason
from tensoryard.rpc.address import Address
from tensoryard.rpc.security import owners

# The metadata key of a `Listener.key`.
KEY_HEADER = "tensoryard-client-key"


@dataclass(frozen=True)
class Listener:
    """One listening socket, as a `Channel` found it. A restarted server has another.

    Attributes:
        unchanged: A quick test that it still holds the address. After a no, find it again.
        key: A secret for this listener alone. A server that has asked the kernel about one call
            knows the next by it.
    """

    address: Address
    owner: owners.Owner
    unchanged: Callable[[], bool] = field(compare=False)
    key: str = field(default_factory=lambda: secrets.token_hex(16), compare=False, repr=False)


def find_own(address: Address) -> Listener | None:
    """The listener of this user or root at a local address, or None if nobody listens there."""
    stranger = None
    for place in address.resolved:
        try:
            owner = _owner(place)
        except OSError as error:
            cause = f"Cannot tell whose listener is at {address} ({error.strerror})"
            raise _refusal(cause, address) from None
        if owner and owners.is_trusted(owner.uid):
            return Listener(place, owner, _watch(place, owner))
        stranger = owner or stranger
    if stranger:
        raise _refusal(f"Another user (uid {stranger.uid}) listens at {address}", address)
    return None


def _owner(address: Address) -> owners.Owner | None:
    if address.port is not None:
        return owners.listener((address.host, address.port))
    try:
        file = os.stat(address.host)  # noqa: PTH116  # Making a Path takes longer than this call.
    except FileNotFoundError:
        return None
    return owners.Owner(file.st_uid, file.st_ino)


def _watch(address: Address, owner: owners.Owner) -> Callable[[], bool]:
    if address.port is not None:
        return owners.watch((address.host, address.port), owner)

    def unchanged() -> bool:
        try:
            return _owner(address) == owner
        except OSError:
            return False

    return unchanged


def _refusal(cause: str, address: Address) -> FailedPrecondition:
    return FailedPrecondition(
        Reason.BAD_CONFIGURATION,
        f"{cause}, so nothing was sent. If you trust it with your data and token, write "
        f"grpc://{address}, or grpcs://{address} if it has TLS.",
    )

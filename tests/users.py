"""A second local user, for tests that run as root."""

import encodings.idna  # noqa: F401  # Sockets load it on first use, and the stranger may not.
import os
from contextlib import contextmanager

import pytest

STRANGER = 54321

needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root can act as a second user")


@contextmanager
def as_stranger(uid=STRANGER):
    """Every thread acts as another user, who owns the sockets and files that are made meanwhile."""
    os.seteuid(uid)
    try:
        yield
    finally:
        os.seteuid(0)

"""The bounds on sessions, which take too long to reach through a server."""

import jax
import pytest

from tensoryard import errors
from tensoryard.executor.devices.layout import Layout
from tensoryard.executor.runner import Runner
from tensoryard.executor.state.budget import Budget
from tensoryard.executor.state.sessions import MAX_SESSIONS, Sessions
from tests.executor.programs import floats, spec


def sessions_in(budget_bytes, **options):
    layout = Layout(jax.devices("cpu")[:1])
    return Sessions(layout, Runner(None, Budget(budget_bytes, None)), 4, idle_seconds=10, **options)


def write(sessions, principal, name):
    with sessions.use(principal, name) as session:
        return session.write("", spec(), [floats(1)], call=None)


def test_a_session_expires_unless_it_is_used_and_frees_its_room():
    now = [0.0]
    sessions = sessions_in(12, clock=lambda: now[0])
    used, busy, idle = (write(sessions, "ada", name) for name in ("used", "busy", "idle"))
    with pytest.raises(errors.ResourceExhausted, match="has 12 B, of which sessions hold 12 B"):
        write(sessions, "bob", "")

    with sessions.use("ada", "busy") as session:
        now[0] = 9
        with sessions.use("ada", "used"):
            pass
        now[0] = 10
        sessions.expire()
        assert session.get(busy).array == 1
    write(sessions, "bob", "")
    with sessions.use("ada", "used") as session:
        assert session.get(used).array == 1
    with sessions.use("ada", "idle") as session, pytest.raises(errors.StateLost):
        session.get(idle)


def test_a_principal_has_a_limited_number_of_sessions():
    sessions = sessions_in(2**20)
    for number in range(MAX_SESSIONS):
        write(sessions, "ada", str(number))
    with pytest.raises(errors.ResourceExhausted, match="sessions, the limit"):
        write(sessions, "ada", "one more")
    write(sessions, "bob", "0")
    sessions.close("ada", "0")
    write(sessions, "ada", "one more")

import logging

import pytest


@pytest.fixture(scope="session", autouse=True)
def _quiet_tracing():
    """pytest captures this logger, which makes torch describe every tensor that it traces."""
    logging.getLogger("torch.__trace").disabled = True

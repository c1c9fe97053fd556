import logging
import os

import pytest

# Nothing may probe for a TPU or a cloud's metadata address, and the developer's own
# servers and tokens stay out of the tests.
os.environ["JAX_PLATFORMS"] = "cpu"
for name in [name for name in os.environ if name.startswith("TENSORYARD_")]:
    del os.environ[name]


@pytest.fixture(scope="session", autouse=True)
def _data_home(tmp_path_factory):
    """Private executors keep snapshots in the user's data folder, and slices their secret."""
    os.environ["XDG_DATA_HOME"] = str(tmp_path_factory.mktemp("data-home"))


@pytest.fixture(scope="session", autouse=True)
def _quiet_tracing():
    """pytest captures this logger, which makes torch describe every tensor that it traces."""
    logging.getLogger("torch.__trace").disabled = True

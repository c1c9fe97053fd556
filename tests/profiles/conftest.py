import subprocess
import sys
import warnings

import pytest

from tensoryard import ProfilesClient
from tensoryard.errors import ProfileWarning
from tests.servers import running

_RECORD_JAX = """
import sys
import jax, jax.numpy as jnp

def layer(x):
    return jnp.tanh(x @ x).sum()

step, x = jax.jit(layer), jnp.ones((128, 128))
step(x).block_until_ready()
with jax.profiler.trace(sys.argv[1]):
    for number in range(3):
        with jax.profiler.StepTraceAnnotation("train", step_num=number):
            step(x).block_until_ready()
"""


@pytest.fixture(autouse=True)
def _quiet_profile_warnings():
    """Most traces here are too bare to give none."""
    warnings.simplefilter("ignore", ProfileWarning)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with running("profiles", tmp_path_factory.mktemp("server"), "--retention=30d") as server:
        yield server


@pytest.fixture(scope="module")
def client(server):
    with ProfilesClient(server.address) as client:
        yield client


@pytest.fixture
def write(tmp_path):
    def write(data, name="trace"):
        (tmp_path / name).write_bytes(data)
        return tmp_path / name

    return write


@pytest.fixture(scope="session")
def jax_logdir(tmp_path_factory):
    folder = tmp_path_factory.mktemp("jax")
    subprocess.run([sys.executable, "-c", _RECORD_JAX, folder], check=True)
    return folder

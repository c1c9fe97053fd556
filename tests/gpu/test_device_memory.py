"""One user can fill the GPU. This needs all of it, so nothing may run beside it."""

import torch

import tensoryard
from tests.gpu.hardware import EXECUTOR_ENV, PLATFORM, REAL
from tests.jobs import MiB, refused
from tests.servers import running

PIECES = 64


def test_one_session_fills_the_device_and_is_then_refused_with_no_harm(tmp_path):
    total = torch.cuda.get_device_properties(0).total_memory if REAL else 256 * MiB
    flags = [f"--platform={PLATFORM}", *[f"--device-memory={total}"] * (not REAL)]
    env = {"JAX_PLATFORMS": EXECUTOR_ENV["JAX_PLATFORMS"]}
    with (
        running("executor", tmp_path, *flags, env=env) as server,
        tensoryard.connect(server.address) as tpu,
    ):
        rows, held = total // PIECES // 4096, []
        make = tpu.load(lambda row: row.repeat(rows, 1)).options(keep=True)
        with refused("OUT_OF_MEMORY"):
            held.extend(make(torch.full((1, 1024), float(n))) for n in range(PIECES + 1))
        assert sum(piece.nbytes for piece in held) >= 0.92 * total
        held.pop().release()
        extremes = tpu.load(lambda x: (x.min(), x.max()))
        found = [tuple(map(float, extremes(piece))) for piece in held]
        assert found == [(n, n) for n in range(len(held))]

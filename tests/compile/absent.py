"""Layouts of hardware that is not there. They trace and compile, and run nothing."""

import math

import jax
from jax.experimental import topologies

from tensoryard.executor.devices import layout

jax.config.update("jax_enable_x64", True)  # as the executor does when it finds its devices
jax.config.update("jax_num_cpu_devices", 8)

# An H100 SXM, from NVIDIA's data sheet. With more memory than it has, so that XLA's estimate is of
# the program as we wrote it, and not as XLA would rematerialize it to make it fit.
_H100_DEVICE = {
    "core_count": 132,
    "fpus_per_core": 128,
    "clock_rate_ghz": 1.98,
    "device_memory_size": 800 * 2**30,
    "memory_bandwidth": 3_352_320_000_000,
    "l2_cache_size": 50 * 2**20,
    "threads_per_warp": 32,
    "threads_per_block_limit": 1024,
    "threads_per_core_limit": 2048,
    "registers_per_block_limit": 65536,
    "registers_per_core_limit": 65536,
    "shared_memory_per_block": 48 * 1024,
    "shared_memory_per_block_optin": 227 * 1024,
    "shared_memory_per_core": 228 * 1024,
    "block_dim_limit_x": 2**31 - 1,
    "block_dim_limit_y": 65535,
    "block_dim_limit_z": 65535,
    "cuda_compute_capability": "{ major: 9 }",
}
_H100 = f"""
    platform_name: "CUDA"
    device_description_str: "NVIDIA H100 80GB HBM3"
    dnn_version_info {{ major: 9 minor: 12 }}
    gpu_device_info {{ {" ".join(f"{name}: {value}" for name, value in _H100_DEVICE.items())} }}
"""
# Choosing among kernels means timing them on a card.
_NO_TUNING = {"xla_gpu_autotune_level": 0, "xla_gpu_enable_triton_gemm": False}


class _Absent(layout.Layout):
    def __init__(self, devices, mesh):
        sizes = (mesh.data, mesh.fsdp, mesh.tensor) if mesh else (1, 1, 1)
        super().__init__(devices[: math.prod(sizes)], sizes)

    def trace(self, function, arguments, results, donate):
        jitted = jax.jit(
            function, out_shardings=results or self.replicated, donate_argnums=tuple(donate)
        )
        return jitted.trace(*self._placed(arguments))


class H100(_Absent):
    """XLA's real compiler for up to 8 cards. It needs JAX's CUDA plug-in and `ptxas`."""

    def __init__(self, mesh=None):
        found = topologies.get_topology_desc("", "cuda", target_config=_H100, topology="1x1x8")
        super().__init__(found.devices, mesh)
        self.platform = "absent"  # cuDNN builds its kernels only on a card.

    def compile(self, function, arguments, results=None, donate=()):
        lowered = self.trace(function, arguments, results, donate).lower()
        return layout.Compiled(None, lowered.compile(layout.COMPILER_OPTIONS | _NO_TUNING))


class Lowering(_Absent):
    """Stops at StableHLO, which needs no plug-in, and keeps that in `text`."""

    def __init__(self, mesh=None, platform="tpu"):
        super().__init__(jax.devices(), mesh)
        self.platform = platform

    def compile(self, function, arguments, results=None, donate=()):
        target = "cuda" if self.platform == "gpu" else self.platform
        lowered = self.trace(function, arguments, results, donate).lower(
            lowering_platforms=(target,)
        )
        self.text = lowered.as_text()
        return layout.Compiled(None, self)

    def memory_analysis(self):
        return None

"""A stand-in for NVIDIA's driver, runtime and NVML, on which the real CUDA build of torch runs.

"Device" memory is host memory. Copies work and kernels do not, though two are imitated: torch's
fill of int64 tensors, and our checksum. It is strict where a real GPU would punish a mistake:
copies wait until they are synchronized, fresh memory holds garbage, unmapped memory faults, and
sizes, contexts and capacity are checked. Processes with the same FAKE_CUDA_LEDGER share the two
devices. No figure from it says anything about a GPU's speed.

`python -m tests.fake_cuda COMMAND...` builds it and runs a command on it.
"""

"""A slice of several hosts, behind one endpoint.

Every host must run the same XLA programs in the same order. Host 0 does all the serving. Its
`slice_layout` has the `leader` repeat each compile, transfer and run to the other hosts over a
`link`. A `follower` knows nothing of models: it compiles StableHLO, holds its shards and runs what
it is told to. `joining` brings them together, after a `handshake` over their shared secret.

A host is known by its `--host-index`. JAX knows it by a process index, which a TPU assigns itself.
"""

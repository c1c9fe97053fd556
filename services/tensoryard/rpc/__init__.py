"""What every service and client shares.

A call leaves a client through `channel`, which picks the transport, adds the token and retries.
On loopback, each side asks the kernel who the other is (`owners`).
It enters a process started by `server`, where `dispatch` authenticates it (`auth`), admits it,
decodes it and hands it to the servicer with its `call`. An error travels back through `status`.
"""

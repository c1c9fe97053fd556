"""What every service and client shares.

A call leaves a client through `channel`, which picks the transport, adds the token and retries.
It enters a process started by `server`, where `dispatch` authenticates it (`security`), admits it,
decodes it and hands it to the servicer with its `call`. An error travels back through `status`.
Calls that ask for the same work share it through `single_flight`.
"""

"""The Executor service, and the only importer of jax and torchax.

`service` opens it, and `servicer` translates its RPCs. `programs` checks and stores what is loaded.
`Execute` takes its inputs from a session in `state`, and hands the program to the `runner`. That
has the `compiler` build it for these shapes, waits for room in the budget, and runs it on the
`devices`. `training`, `generation` and `profiling` serve the other RPCs, through the same runner.
"""

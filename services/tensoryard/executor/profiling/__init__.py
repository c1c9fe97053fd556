"""Looking inside programs. `servicer` gives a program's costs, and starts and stops a `capture`
of real runs, from which `capture_filter` drops all that is not its owner's.
"""

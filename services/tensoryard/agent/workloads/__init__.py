"""Who is here. A workload dials `connections`, which learns its `identity` and `names` and enters
it in the `roster`, as `checkpoints` does for other processes. `selection` chooses among them.
"""

"""A `job` goes in, `pool` gives it to a `worker`, and one of its `tasks` writes a result file."""

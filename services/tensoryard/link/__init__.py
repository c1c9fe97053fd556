"""Sockets that carry `frames`: from a workload to its agent (`protocol`), and between hosts."""

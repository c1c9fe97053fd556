"""Framed sockets: from a workload to its agent, and between the hosts of a slice."""

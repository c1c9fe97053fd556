"""The worker processes that read traces."""

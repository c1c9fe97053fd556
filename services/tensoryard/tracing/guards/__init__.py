"""What notices that a trace would be wrong, or has gone stale."""

"""What the executor holds between calls, and the memory budget that bounds it."""

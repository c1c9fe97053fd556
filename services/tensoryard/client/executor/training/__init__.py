"""`tpu.trainer()`: batches go to the executor, and losses, weights and snapshots come back."""

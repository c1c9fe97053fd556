"""`tpu.trainer()`, its steps and its snapshots."""

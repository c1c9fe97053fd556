"""`tpu.analyze()` and `tpu.profile()`."""

"""`tpu.generate()` and `tpu.stream()`."""

"""`tpu.load(model)` and calls of what it returns."""

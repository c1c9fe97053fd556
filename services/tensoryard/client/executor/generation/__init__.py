"""`tpu.generate()` and `tpu.stream()`: prompts and settings go out, and tokens stream back."""

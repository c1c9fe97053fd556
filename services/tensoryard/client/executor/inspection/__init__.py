"""`tpu.analyze()` turns a program into costs and tips, and `tpu.profile()` calls into a trace."""

"""Tensors enter a tag by `adoption`, or by being made in one of the `regions`. `reloading` keeps
what a discarded module could not load again.
"""

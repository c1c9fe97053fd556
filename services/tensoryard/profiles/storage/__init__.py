"""Traces on their way in, at rest, and the results made from them."""

"""The ways in which tensors come to be in a tag."""

"""The devices of one host or many, and how tensors lie on them."""

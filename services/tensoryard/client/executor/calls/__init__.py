"""`tpu.load(model)`: a call's arguments go to an `Execute` RPC, and its result comes back."""

"""Generating tokens. `servicer` hands a request to `bursts`, which runs `loop` on the device, a
few tokens at a time. The loop chooses each token with `sampling`.
"""

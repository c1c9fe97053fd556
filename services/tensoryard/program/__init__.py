"""The wire format, which the client and the executor both import. It needs neither jax nor torchax.

`tensors` turns tensors into bytes and back. `validate` checks a `Program` before anything is
allocated for it, `specialize` fixes its dynamic sizes for a call, and `graph` reads its nodes.
`decoding` checks a request to generate.
"""

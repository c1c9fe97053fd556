"""An upload passes through `intake` into `drafts`, where `sniff` may refuse it, and `catalog`
then keeps it. `results` caches what jobs make from it.
"""

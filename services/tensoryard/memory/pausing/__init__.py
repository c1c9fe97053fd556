"""A pause or resume (`changes`) waits at the `gate` until the program's leases have ended, and
raises the `guard` that keeps torch off the memory until it is back.
"""

"""From a `Program` to an executable, and the cache of those."""

"""The notebook's client of the executor. `connection` is the way in."""

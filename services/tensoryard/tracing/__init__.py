"""From torch code to a `Program`, on the client."""

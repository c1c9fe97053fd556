"""Who is at the other end of a connection, and the files that say who may be."""

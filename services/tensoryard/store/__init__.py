"""What services keep on disk.

`directory` opens a versioned data directory and gives each principal a folder in it. `atomic`
writes files that are whole or absent after a crash. `blobs` keeps traces under their hashes until
they are deleted. `cache` keeps weights and executables for as long as there is room. `sweeper`
is the thread with which a service removes what has expired.
"""

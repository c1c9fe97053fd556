"""`tensoryard run`: makes a program pausable with no change to it."""

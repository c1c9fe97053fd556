"""Pausing and resuming, and keeping the program off its memory in between."""

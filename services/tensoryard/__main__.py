"""Runs the command as `python -m tensoryard`."""

from tensoryard.cli import main

main()

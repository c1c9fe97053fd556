"""The client of the profile converter, with its diffs and its report."""

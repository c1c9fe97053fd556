"""Checks that see a model around a trace, and refuse a program that would be wrong or stale."""

"""Generating tokens, in a loop that stays on the device."""

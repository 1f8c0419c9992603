"""Runners: executables that run a .pte with no Python."""

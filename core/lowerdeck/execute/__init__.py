"""Runs a .pte on this machine."""

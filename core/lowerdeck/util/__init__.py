"""Helpers that know nothing of compilers."""

"""Lowers planned methods to a program, and plans again until that program is right."""

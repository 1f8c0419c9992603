"""Turns the user's model and choices into exported programs that are fit to lower."""

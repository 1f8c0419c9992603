"""Turns a .pte into C that needs no heap and no interpreter. Nothing here knows a board."""

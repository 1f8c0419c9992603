"""Lowers one method. `sequence.py` lists the passes, and `planning.py` runs them."""

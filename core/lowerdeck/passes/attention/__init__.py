"""The passes for attention and its cache."""

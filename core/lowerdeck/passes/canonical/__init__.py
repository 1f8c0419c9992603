"""The passes that bring a graph to canonical form and simplify it."""

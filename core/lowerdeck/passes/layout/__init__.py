"""The passes that add, move and cancel permutes and reshapes."""

"""Checks an emitted program against PyTorch, and finds the cause when it is wrong."""

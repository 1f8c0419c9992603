"""The processor beside the target: its kernels, and the graph of calls that it runs."""

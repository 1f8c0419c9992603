"""The passes for tensors whose length depends on the data."""

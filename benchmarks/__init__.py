"""Stock ExecuTorch and Lowerdeck side by side. Run it with `scripts/bench`."""

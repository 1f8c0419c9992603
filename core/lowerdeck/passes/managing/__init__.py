"""The pass manager, with its checks and its support for ExecuTorch's own passes."""

"""Lowerdeck as one step of ExecuTorch's own flow, for a build that keeps the rest of it."""

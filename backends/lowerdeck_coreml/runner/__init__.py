"""Core ML's builds: its part in the host runner."""
